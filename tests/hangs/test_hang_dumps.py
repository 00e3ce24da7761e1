"""`overlapse hang` on flight-recorder dumps: real ones from gloo, and modelled ones of NCCL."""

import gzip
import io
import json
import os
import pickle
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from made_dumps import START_NS, MadeJob, Op, mesh, save

from overlapse import HangAnalysis, OverlapseError
from overlapse.cli import main


def stopped(job, rank, calls):
    return job.with_program(rank, job.programs[rank][:calls])


def judged(*paths):
    hang = HangAnalysis(paths)
    return hang.culprits, hang.suspects


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gloo")
    script = Path(__file__).with_name("gloo_hangs.py")
    subprocess.run([sys.executable, script, folder], check=True, timeout=500)
    return folder


@pytest.mark.slow
def test_real_hangs_on_gloo(real):
    expected = {
        "stops": (5, "absent", "never arrived at all-reduce number"),
        "operation": (1, "mismatch", "called broadcast (1 fp32 element) as call number 2"),
        "pair": (3, "mismatch", "where rank 2 called all-reduce"),
        "order": (2, "order", "while rank 0 waits in all-gather number 4"),
    }
    for name, (rank, fault, words) in expected.items():
        for kind in ("json", "pickle"):
            ranks = HangAnalysis(real / name / kind).table("ranks").set_index("rank")
            assert [*ranks.loc[rank, ["verdict", "fault"]]] == ["culprit", fault]
            assert set(ranks.drop(rank)["verdict"]) == {"waiting"}
            assert words in ranks.loc[rank, "reason"]
        assert all("gloo_hangs.py:" in line for line in ranks.drop(rank)["script_line"])
    assert "Its last call on record is all-reduce number 5" in repr(
        HangAnalysis(real / "stops/json")
    )

    late = real / "timeout"  # Gloo counts a call that timed out as finished.
    assert judged(late / "pickle") == judged(late / "job.log") == ([], [0])
    assert judged(late / "pickle", late / "job.log") == ([0], [])
    assert judged(*(real / "stops/pickle").glob("trace_[!5]")) == ([], [5])


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize("only_active", [False, True])
def test_waits_are_followed_across_groups(tmp_path, capsys, as_json, only_active):
    dumps = stopped(mesh(2, 4, ahead=3), 5, 15).dumps(only_active=only_active)
    assert main(["hang", str(save(dumps, tmp_path, as_json)), "--no-report"]) == 0
    answer, waits, advice = capsys.readouterr().out.split("\n\n")
    call = "all-reduce number 10 (256 fp32 elements) of group 5 (ranks 4 and 5)"
    assert answer.startswith(f"Rank 5 is at fault: it never arrived at {call}.")
    line = "" if as_json else ", at /job/train.py:40 in step"
    assert f"Rank 4 only waits for rank 5 in {call}{line}." in waits
    assert "Ranks 0, 2 and 6 only wait for rank 4 in reduce-scatter number 5" in waits
    assert advice.startswith("What to try:\n- Find what rank 5 did")


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        (Op("0", "broadcast"), "broadcast (64 fp32 elements)"),
        (Op("0", "all_reduce", 65), "all-reduce (65 fp32 elements)"),
        (Op("0", "all_reduce", dtype="BFloat16"), "all-reduce (64 bf16 elements)"),
    ],
)
def test_a_mismatch_needs_a_majority(tmp_path, odd, words):
    usual = [Op("0", "all_reduce")]
    dumps = MadeJob({"0": [0, 1, 2]}, [usual, [odd], usual]).dumps()
    assert f"Rank 1 is at fault: it called {words}" in repr(
        HangAnalysis(save(dumps, tmp_path / "3"))
    )
    pair = MadeJob({"0": [0, 1]}, [usual, [odd]]).dumps()
    assert judged(save(pair, tmp_path / "2")) == ([], [0, 1])


def test_all_to_all_sizes_may_differ_and_the_network_is_nobodys_fault(tmp_path):
    programs = [[Op("0", "all_to_all", 10 + rank)] for rank in range(3)]
    hang = HangAnalysis(save(MadeJob({"0": [0, 1, 2]}, programs).dumps(), tmp_path))
    assert hang.findings()[0].startswith("No rank is to blame. All members have arrived")
    assert set(hang.table("ranks")["verdict"]) == {"waiting"}


def test_a_call_that_most_members_stay_away_from_convicts_none_of_them(tmp_path):
    job = mesh(1, 4)
    job = job.with_program(0, [*job.programs[0], Op("0", "barrier")])
    hang = HangAnalysis(save(job.dumps(), tmp_path))
    assert hang.culprits == []
    assert hang.findings()[0].startswith("Rank 0 is the one to look at: it entered barrier")
    watched = [dump | {"overlapse": {"condition": "exited"}} for dump in job.dumps()]
    assert judged(save([job.dumps()[0], *watched[1:]], tmp_path)) == ([0], [])


def test_a_transfer_waits_for_its_one_peer(tmp_path):
    job = stopped(mesh(1, 1, 4, batched=True), 2, 5)
    hang = HangAnalysis(save(job.dumps(only_active=True), tmp_path))
    assert hang.culprits == [2]
    reasons = hang.table("ranks")["reason"]
    assert reasons[0].startswith("waits for rank 1 in a receive from rank 1")
    assert reasons[3].startswith("waits for rank 2 in a receive from rank 2")


def test_enqueued_is_not_executed(tmp_path):
    job = mesh(4, 2, ahead=6, stuck_gpus={6: 9})
    assert judged(save(job.dumps(), tmp_path / "blind")) == ([], [])
    assert judged(save(replace(job, timing=True).dumps(), tmp_path / "timed")) == ([6], [])
    failed = replace(job, failed_gpus={6: 1})
    assert judged(save(failed.dumps(only_active=True), tmp_path / "failed")) == ([6], [])
    assert judged(save(stopped(job, 6, 10).dumps(), tmp_path / "crashed")) == ([], [6])


def test_the_one_of_a_pair_that_is_left_in_a_call_may_have_made_the_right_one(tmp_path):
    job = MadeJob({"0": [0, 1]}, [[Op("0", "all_reduce")] * n for n in (4, 3)], failed_gpus={1: 1})
    assert judged(save(job.dumps(only_active=True), tmp_path / "unfinished")) == ([], [1])
    assert judged(save(job.dumps(), tmp_path / "whole")) == ([1], [])


def test_missing_dumps_lower_the_verdict(tmp_path):
    dumps = stopped(mesh(1, 8), 5, 4).dumps()

    def verdicts(*missing):
        kept = [None if rank in missing else dump for rank, dump in enumerate(dumps)]
        table = HangAnalysis(save(kept, tmp_path / str(missing))).table("ranks")
        return table["verdict"][[5, 7]].tolist()

    assert verdicts(7) == ["culprit", "unknown"]
    assert verdicts(5) == ["suspect", "waiting"]
    assert verdicts(5, 7) == ["suspect", "suspect"]
    assert verdicts(2, 3, 4, 5, 6, 7) == ["unknown", "unknown"]


def test_a_wrapped_ring_lowers_the_verdict_unless_its_counters_tell(tmp_path):
    groups, loss = {"0": [0, 1, 2], "1": [2]}, Op("0", "all_reduce")
    job = MadeJob(groups, [[loss] * 2, [loss] * 2, [loss] + [Op("1", "all_reduce")] * 9])
    assert judged(save(job.dumps(ring=5), tmp_path / "nccl")) == ([2], [])
    assert judged(save(replace(job, backend="gloo").dumps(ring=5), tmp_path / "gloo")) == ([], [2])
    hang = HangAnalysis(save(mesh(ahead=12, broken=("1", 1)).dumps(ring=4), tmp_path / "full"))
    assert hang.culprits == hang.suspects == []
    assert "Raise TORCH_FR_BUFFER_SIZE" in hang.limits()[0]


def test_gloos_count_of_completed_calls_can_lag(tmp_path):
    dumps = stopped(mesh(2, 2, backend="gloo"), 0, 13).dumps()
    dumps[0]["pg_status"]["2"]["last_completed_collective"] -= 2
    assert judged(save(dumps, tmp_path)) == ([0], [])


def test_calls_that_an_abort_ended_did_not_finish(tmp_path):
    dumps = stopped(mesh(1, 4), 1, 4).dumps()
    for entry in (entry for dump in dumps for entry in dump["entries"]):
        took = 1000 if entry["retired"] else 601 * 10**9
        entry |= {"state": "completed", "retired": True}
        entry["time_discovered_completed_ns"] = entry["time_created_ns"] + took
    assert judged(save(dumps, tmp_path)) == ([1], [])


def test_old_dumps_accuse_nobody(tmp_path):
    dumps, earlier = stopped(mesh(1, 4), 1, 10).dumps(), mesh(1, 4, steps=1).dumps()
    hang = HangAnalysis(save([*dumps[:3], earlier[3]], tmp_path / "early"))
    assert hang.table("ranks")["verdict"].tolist() == ["waiting", "culprit", "waiting", "unknown"]
    assert "rank 3 is older than the others" in hang.limits()[0]

    both = HangAnalysis([save(dumps, tmp_path / "new"), save(earlier, tmp_path / "old")])
    assert (both.culprits, len(both.problems())) == ([1], 4)

    other_job = mesh(1, 5).dumps()[4]
    for entry in other_job["entries"]:
        entry["time_created_ns"] = START_NS - 48 * 3600 * 10**9
    hang = HangAnalysis(save([*dumps, other_job], tmp_path / "shared"))
    assert (hang.culprits, len(hang.table("ranks"))) == ([1], 4)
    assert "ends 48 hours before another" in hang.problems()[0]


def test_dumps_of_a_recorder_that_was_off_say_how_to_turn_it_on(tmp_path):
    blank = {"version": "2.4", "pg_config": {}, "pg_status": {}, "entries": []}
    assert "TORCH_NCCL_TRACE_BUFFER_SIZE=2000" in repr(HangAnalysis(save([blank] * 2, tmp_path)))


def test_bad_files_are_named_and_the_rest_are_used(tmp_path, capsys):
    class Program:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    dumps = stopped(mesh(1, 4), 1, 4).dumps()
    folder, whole = save(dumps, tmp_path / "dumps"), pickle.dumps(dumps[0])
    (folder / "comm_lib_trace_rank_0").write_bytes(gzip.compress(whole))
    bad = {
        "cut_4": (whole[:-40], "is cut short"),
        "cut_5.json": (json.dumps(dumps[0])[:-9].encode(), "is cut short"),
        "empty_6": (b"", "is empty"),
        "code_7": (pickle.dumps({"entries": [Program()]}), "could run code"),
        "memo_8": (b"\x80\x02}r\xff\xff\xff\x7f" + bytes(9), "damaged pickle"),
        "list_9": (pickle.dumps([1]), "is no flight-recorder dump"),
        "odd_10": (pickle.dumps(dumps[0] | {"entries": [{}]}), "lacks the field 'profiling_name'"),
        "ranks_11": (pickle.dumps({"pg_config": {"0": {"ranks": "range(9)"}}}), "pg_config holds"),
        "nameless": (whole, "gives no rank"),
        "notes.txt": (b"epoch 1\n", "is no flight-recorder dump"),
        "weights.bin": (random.Random(0).randbytes(10**5), "is no flight-recorder dump"),
    }
    for name, (data, _) in bad.items():
        (folder / name).write_bytes(data)
    assert main(["hang", str(folder), "--csv"]) == 0
    out, err = capsys.readouterr()
    table = pd.read_csv(io.StringIO(out))
    assert [*table.columns[:3]] == ["rank", "verdict", "reason"]
    assert table["verdict"].tolist() == ["waiting", "culprit", "waiting", "waiting"]
    assert len(err.splitlines()) == len(bad)
    for name, (_, words) in bad.items():
        assert [line for line in err.splitlines() if f"/{name} " in line and words in line], name
    assert not (tmp_path / "ran").exists()
    with pytest.raises(OverlapseError, match=r"nothing to diagnose: .*empty_6 is empty"):
        HangAnalysis(folder / "empty_6")


def test_the_report(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save(stopped(mesh(2, 2, 4), 5, 15).dumps(), tmp_path / "dumps")
    assert main(["hang", "dumps"]) == 0
    report = Path(capsys.readouterr().out.rpartition("Report: ")[2].strip())
    assert "Rank 5 is at fault" in report.read_text()
    assert 'alt="Who waits for whom"' in report.read_text()
    assert len(pd.read_csv(report.with_name("ranks.csv"))) == 16
    assert main(["hang", "dumps", "--out", str(report.parent)]) == 2
    assert "--overwrite" in capsys.readouterr().err
    hang = HangAnalysis("dumps")
    assert [text.get_text() for text in hang.figure("waits").axes[0].texts][:2] == [
        "Rank 5",
        "never arrived",
    ]
    assert all(all(hang.columns(name).values()) for name in hang.table_names)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_json_dump_reads_the_same_however_an_editor_saved_it(tmp_path, encoding):
    dump = json.loads((Path(__file__).parents[1] / "data/watched-nccl/rank_0.json").read_text())
    dump["overlapse"]["host"] = "nœud"
    text = json.dumps(dump, ensure_ascii=False, indent=1)
    (tmp_path / "rank_0.json").write_text(text, encoding, newline="\r\n")
    assert HangAnalysis(tmp_path).table("ranks")["host"][0] == "nœud"
