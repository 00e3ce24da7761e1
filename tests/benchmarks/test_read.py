"""Reading nccl-tests and rccl-tests, from printed runs with known contents and from real files."""

import gzip
import html
import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from overlapse import OverlapseError, read_benchmarks
from overlapse.benchmarks.read import COLUMNS, read_with_notes
from overlapse.cli import main
from printed_runs import EXAMPLES, SHARED, TRAITS, Printed, needs_shared

RUN = Printed()
PUBLIC = SHARED / "benchmarks"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("read")

    def read(text, collective=None, name="job.out"):
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_with_notes(folder / name, collective)

    return read


def timings(table):
    return list(zip(table["size_bytes"], table["in_place"], table["time_us"], strict=True))


def test_a_negative_bandwidth_says_nothing_of_the_rank_count(read):
    table, _ = read("16 4 float sum -1 123.79 0.00 -1 0 78.84 0.00 0.00 0\n", "all_reduce")
    assert table["ranks"].isna().all() and "unknown rank count" in table["problem"][0]


@pytest.mark.parametrize("layout", ["2.0", "2.13", "2.17", "2.19"])
@pytest.mark.parametrize("collective", TRAITS)
def test_every_collective_in_every_layout(read, collective, layout):
    run = Printed(collective, layout=layout)
    twins = collective in ("scatter", "gather") and layout < "2.17"
    table, notes = read(run.text(), collective if twins else None)
    assert tuple(table.columns[: len(COLUMNS)]) == COLUMNS
    assert timings(table) == run.expected
    assert table["busbw_gb_s"].mean() == pytest.approx(run.average, abs=0.005)
    facts = table[["collective", "ranks", "nodes", "dtype", "problem"]].drop_duplicates()
    assert facts.to_numpy().tolist() == [[collective, 4, 1, "fp32", ""]]
    assert table["wrong"].iloc[0] == 0
    assert notes == []


@pytest.mark.parametrize(
    ("run", "choices"),
    [
        (Printed("gather"), "scatter or gather"),
        (Printed("all_to_all", checked=False), "all_gather or all_to_all"),
        (Printed("send_recv", ranks=2, checked=False), "all_reduce or send_recv"),
    ],
)
def test_ambiguous_rows_are_kept_until_something_settles_them(read, run, choices):
    table, notes = read(run.text())
    assert timings(table) == run.expected
    assert set(table["collective"]) == {"unknown"}
    assert set(table["problem"]) == {f"ambiguous collective: {choices}"}
    assert "--collective" in notes[0]
    for settled, _ in (
        read(run.text(), run.collective),
        read(run.text(), name=f"{run.program}.txt"),
        read("\n0: ".join([f"+ srun -l ./{run.program} -b 8", *run.lines()])),
        read(table.to_csv(index=False), run.collective),
    ):
        assert set(settled["collective"]) == {run.collective}
        assert set(settled["problem"]) == {""}


def test_neither_an_option_nor_a_name_overrules_the_rows(read):
    table, notes = read(RUN.text(), "all_gather", name="broadcast.txt")
    assert set(table["collective"]) == {"all_reduce"}
    assert "not taken as all_gather" in notes[0]
    with pytest.raises(
        OverlapseError, match=r"unknown collective 'allsum'\. Choose from: all_reduce"
    ):
        read(RUN.text(), "allsum")


@given(
    collective=st.sampled_from(sorted(TRAITS)),
    layout=st.sampled_from(["2.0", "2.13", "2.19"]),
    ranks=st.integers(2, 12),
    host=st.sampled_from(["node1", "0f3a99c1", "e7", "10-0-0-1"]),
    prefix=st.sampled_from(["", " 0: ", "[1,0]<stdout>:", "[0] ", "> ", "2026-01-02T03:04:05Z "]),
    between=st.sampled_from(["", "[1,0]<stdout>:", "INFO", "WARN"]),
)
def test_launchers_and_debug_lines_change_nothing(
    read, collective, layout, ranks, host, prefix, between
):
    run = Printed(collective, ranks, layout, host=host)
    if "<" in between:
        prefix = between
    between = {
        "INFO": f"{host}:77:78 [0] NCCL INFO 4 8 16 32\n{host}:77:79 [1] NCCL INFO Connected\n",
        "WARN": f"\n[2026-01-02 03:04:05] {host}:77:78 [0] net.cc:9 NCCL WARN retry 1 2 3 4\n",
    }.get(between, between)
    text = "".join(prefix + line for line in run.text(between).splitlines(keepends=True))
    table, _ = read(text, collective)
    assert timings(table) == run.expected
    assert set(zip(table["ranks"], table["problem"], strict=True)) == {(ranks, "")}


@pytest.mark.parametrize(
    "paste",
    [
        lambda text: f"Is 3 GB/s slow for 8 float values?\n```\n{text}```\nThanks, 1 2 3 4\n",
        lambda text: f"<p>Mine:</p><pre>{html.escape(text)}</pre>",
        lambda text: "<pre>" + "".join(f"[1,0]<stdout>:{x}" for x in text.splitlines(True)),
        lambda text: "".join(f"<div><span>{x}</span></div>" for x in text.splitlines()),
        lambda text: f"Sampled: <p><script><![x if a<b\n{text}<p>",
        lambda text: text.replace(" ", "&nbsp;").replace("\n", "<br>"),
        lambda text: json.dumps({"cells": [{"outputs": [{"text": text.splitlines(True)}]}]}),
        lambda text: re.sub(" +", " ", text.replace("#", "")),
        lambda text: "".join(f"{n}: {line}" for n, line in enumerate(text.splitlines(True))),
        lambda text: text.replace("float", "\x1b[31mfloat\x1b[0m"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.replace(" ", "\xa0").encode("utf-8-sig"),
        lambda text: text.replace(" ", "\xa0").encode("cp1252"),
        lambda text: "50%|███".encode()[:-1] + b"\x81\n" + text.encode(),
        lambda text: "\0" * 64 + text,  # As a log that was emptied while its job wrote to it.
        lambda text: gzip.compress(text.encode()),
    ],
)
def test_pasted_text(read, paste):
    table, _ = read(paste(RUN.text()))
    assert timings(table) == RUN.expected
    assert set(table["problem"]) == {""}


@pytest.mark.parametrize("collective", ["all_reduce", "reduce_scatter"])
def test_bare_rows_show_their_collective_and_rank_count(read, collective):
    run = Printed(collective, ranks=8)
    table, _ = read("\n".join(line for line in run.lines() if line[0] != "#"))
    assert timings(table) == run.expected
    assert set(zip(table["collective"], table["ranks"], strict=True)) == {(collective, 8)}


@given(share=st.floats(0, 1), form=st.sampled_from(["2.0", "2.13", "2.19", "json"]))
def test_a_file_cut_anywhere_gives_only_true_rows_and_says_so(read, share, form):
    text = RUN.json() if form == "json" else replace(RUN, layout=form).text()
    end = re.search("Out of bounds|out_of_bounds", text).start()
    try:
        table, _ = read(text[: int(share * end)])
    except OverlapseError as error:
        assert "holds no result" in str(error)
    else:
        assert timings(table) == RUN.expected[: len(table)]
        assert table["problem"].str.contains("truncated").all()


@given(
    text=st.sampled_from([RUN.text(), RUN.json(), Printed("gather", layout="2.0").text()]),
    place=st.floats(0, 1),
    removed=st.integers(0, 30),
    added=st.sampled_from(["", "0", "9" * 25, "nan", "-", "\n", " ", '"', "1e99", "null", "N/A"]),
)
def test_damage_never_crashes_or_passes_a_contradiction(read, text, place, removed, added):
    start = int(place * len(text))
    try:
        table, _ = read(text[:start] + added + text[start + removed :])
    except OverlapseError as error:
        assert "job.out" in str(error) or "too large" in str(error)
    else:
        for row in table[table["problem"] == ""].itertuples():
            exact = row.size_bytes / row.time_us / 1e3
            assert row.algbw_gb_s == pytest.approx(exact, rel=0.01, abs=0.01)


def test_runs_after_a_cut_off_one_keep_their_own_rows(read):
    second, third = Printed("broadcast", ranks=2), Printed("all_gather", layout="2.17")
    died = [*RUN.lines()[:7], "node1: Test NCCL failure common.cu:9 'unhandled system error / '"]
    table, notes = read("\n".join([*RUN.lines()[:-3], *second.lines(), *died, *third.lines()]))
    runs = dict(list(table.groupby("run")))
    assert [timings(runs[n]) for n in runs] == [RUN.expected[:-2], second.expected, third.expected]
    assert [rows["problem"].iloc[0][:9] for rows in runs.values()] == ["truncated", "", ""]
    assert notes[0].endswith("run 3 failed before its first row (unhandled system error)")


def test_processes_that_never_met_are_one_rank_runs(read):
    runs = [Printed(ranks=1, layout="2.17", slowness=n) for n in (1, 2, 3)]
    turns = list(zip(*(run.lines() for run in runs), strict=True))
    table, _ = read("\n".join(line for turn in turns for line in turn))
    assert [timings(rows) for _, rows in table.groupby("run")] == [run.expected for run in runs]
    assert table["problem"].str.match("one rank.*interleaved: 3 runs").all()
    labelled, _ = read("\n".join(f"{n}: {line}" for t in turns for n, line in enumerate(t)))
    assert timings(labelled) == timings(table)
    assert set(labelled["problem"]) == {"one rank: nothing was communicated"}


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (Printed(wrong=7).text(), "failed validation"),
        (Printed(wrong=7).json(), "failed validation"),
        (Printed(wrong=1, layout="2.0").text(), "failed validation"),
        (RUN.text().replace("".join(RUN.pieces(RUN.sizes[-1])), "..."), "truncated or edited"),
    ],
    ids=["text", "json", "old", "elided"],
)
def test_unsound_runs_are_flagged_in_every_row(read, text, problem):
    assert read(text)[0]["problem"].str.startswith(problem).all()


def test_times_that_are_not_printed_in_full_come_from_the_bandwidth(read):
    row = "17179869184 2147483648 double sum -1  1.9e+07  0.89  0.89  0"
    assert read(row)[0]["time_us"].item() == pytest.approx(17179869184 / 890)
    on_cpu = RUN.text().replace(" time ", " cputime ").replace(f"{RUN.expected[-1][2]}", "3.00")
    assert read(on_cpu)[0]["time_us"].iloc[-1] == pytest.approx(RUN.expected[-1][2], rel=1e-3)


@pytest.mark.parametrize("spelling", ["bandwidth", "bandwidith"])
def test_json_is_read_without_its_environment(read, spelling):
    run = Printed("gather")
    environment = ["TOKEN=hunter2", 'TRAP="results":[{"size":1}]']
    table, notes = read(f"```json\n{run.json(environment, spelling) * 2}\n```")
    assert timings(table) == run.expected * 2
    facts = table[["run", "collective", "ranks", "nccl", "problem"]].drop_duplicates()
    assert facts.to_numpy().tolist() == [[n, "gather", 4, "2.28.9", ""] for n in (1, 2)]
    assert "hunter2" not in table.to_csv() + "".join(notes)


def test_rccl_json(read):
    records = [
        {"name": "AllGather", "nodes": 2, "ranks": 2, "gpusPerRank": 4, "size": size}
        | {"type": "half", "redop": "none", "inPlace": 1, "time": 8.0}
        | {"algBw": size / 8e3, "busBw": size / 8e3 * 7 / 8, "wrong": wrong}
        for wrong in ("N/A", "3")
        for size in (1024, 2048)
    ]
    lines = "\n".join(map(json.dumps, records))
    for text in (lines, json.dumps(records, indent=1)):
        table, _ = read(text)
        assert table[["run", "size_bytes", "problem"]].to_numpy().tolist() == [
            *([1, 1024, ""], [1, 2048, ""]),
            *([2, 1024, "failed validation"], [2, 2048, "failed validation"]),
        ]
        assert list(table.iloc[0][["collective", "ranks", "dtype"]]) == ["all_gather", 8, "fp16"]
    assert "truncated" in read(lines[:-9])[0]["problem"].iloc[-1]
    with pytest.raises(OverlapseError, match=r"line 1 .* lacks 'time'"):
        read(lines.replace('"time"', '"t"'))


RCCL = {"name": "AllReduce", "nodes": 1, "ranks": 8, "size": 1024, "type": "half", "redop": "sum"}
RCCL |= {"inPlace": 1, "time": 8.0, "algBw": 0.128, "busBw": 0.224, "wrong": "0"}


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[(field, [1]) for field in (*RCCL, "gpusPerRank")],
        *[("name", None), ("name", ""), ("type", 7), ("time", None), ("time", "8,5")],
        *[("time", True), ("ranks", 0), ("ranks", 2.5), ("size", -1), ("size", 10**30)],
        *[("inPlace", 7), ("wrong", "many")],
    ],
)
def test_a_bad_field_of_rccl_json_is_named_with_its_line(read, field, value):
    with pytest.raises(OverlapseError, match=rf"line 2 is no record of rccl-tests: .*\.{field}`"):
        read(f"{json.dumps(RCCL)}\n{json.dumps(RCCL | {field: value})}")


def test_utf_16_that_stops_inside_a_character_keeps_its_whole_records(read):
    table, _ = read(f"{json.dumps(RCCL)}\n".encode("utf-16")[:-1])
    assert list(table["time_us"]) == [8]


def test_rccl_json_may_spell_its_numbers_otherwise(read):
    spelt = RCCL | {"ranks": 8.0, "size": "1024", "inPlace": True, "time": "8", "wrong": 0}
    assert read(json.dumps(spelt))[0].equals(read(json.dumps(RCCL))[0])


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"time":20.25', '"time":20,25', "results: its JSON is not valid near .*20,25"),
        ('"time":20.25', '"time":null', r"results: .*out_of_place\.time"),
        ('"size":256', '"size":256.5', r"results: .*\.size"),
        ('"ngpus":4', '"ngpus":0', r"config: .*\.ngpus"),
        ('"hostname"', '"host"', "config: it lacks 'hostname'"),
    ],
)
def test_a_bad_field_of_nccl_tests_json_is_named(read, old, new, cause):
    with pytest.raises(OverlapseError, match=cause):
        read(RUN.json().replace(old, new))


def test_what_c_prints_for_no_number_costs_only_its_row(read):
    text = re.sub(r'"time":20.25,"alg_bw":[\d.]+', '"time":"nan","alg_bw":inf', RUN.json())
    table, _ = read(text.replace('"nwrong":0.0', '"nwrong":0.000000'))
    assert list(table["problem"]) == ["no valid time", *[""] * 7]


def test_the_command(tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("Nothing here.")
    assert main(["read", str(EXAMPLES), str(tmp_path), "--csv"]) == 0
    printed = capsys.readouterr()
    assert printed.out.startswith(",".join(COLUMNS))
    assert len(printed.out.splitlines()) == 1 + 2 * 52
    assert "notes.txt holds no result" in printed.err
    assert main(["read", str(EXAMPLES / "all_gather.txt")]) == 0
    listing = capsys.readouterr().out
    assert "2 ranks sharing one GPU" in listing
    assert "averages 66.39 GB/s, and peaks at 399.02 GB/s at 256 MiB in place" in listing
    for path, cause in (("notes.txt", "holds no result"), ("absent", "no such file")):
        assert main(["read", str(tmp_path / path)]) == 2
        assert cause in capsys.readouterr().err
    with pytest.warns(UserWarning, match="notes.txt holds no result"):
        assert len(read_benchmarks([EXAMPLES / "*.txt", tmp_path])) == 2 * 52


def test_reading_loads_neither_torch_nor_plotting():
    script = (
        "import sys; from overlapse.cli import main; main(sys.argv[1:]); "
        "sys.exit(' '.join({'torch', 'matplotlib', 'seaborn'} & set(sys.modules)) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", script, "read", EXAMPLES], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


@needs_shared
def test_public_files_are_read_or_explained_and_reproduce_their_averages():
    averages = 0
    for path in filter(lambda path: path.is_file(), PUBLIC.rglob("*")):
        text = path.read_text(errors="replace")
        printed = [float(value) for value in re.findall(r"Avg bus bandwidth +: (\S+)", text)]
        try:
            table = read_with_notes(path)[0]
        except OverlapseError as error:
            assert not printed
            assert re.search(r"holds no result: \w+", str(error))
            continue
        assert "unknown" not in set(table["collective"]), path
        assert not table["problem"].str.contains("damaged|edited").any(), path
        if printed:
            means = list(table.groupby("run")["busbw_gb_s"].mean())
            assert means == pytest.approx(printed, rel=1e-3), path
            averages += len(printed)
    assert averages > 300


@needs_shared
def test_the_cs244c_runs():
    def cs244c(name):
        return read_benchmarks(next((PUBLIC / "cs244c").rglob(name)))

    apart = cs244c("baseline_auto.out")
    assert list(apart.groupby("run").size()) == [18] * 8
    assert apart["problem"].str.startswith("one rank").all()
    idle, busy = (
        cs244c(f"results_8gpu_allreduce{end}.txt").query("not in_place").set_index("size_bytes")
        for end in ("", "_contended_high")
    )
    assert idle["busbw_gb_s"].max() == 167.53
    assert round((busy["time_us"] / idle["time_us"])[2**27], 2) == 17.14
