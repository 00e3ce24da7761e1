import gzip
import io
import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import papermill
import pytest

from made_traces import call, compute, shared, write_job
from overlapse import NcclAnalyser, OverlapseError, TraceAnalysis
from overlapse.cli import main
from overlapse.results.csv_export import csv_pieces
from overlapse.traces.analysis import EXAMPLE


@pytest.mark.parametrize("source", [None, "captures/nccl-2.30.7/kineto"])
def test_the_capture_and_the_sample_trimmed_from_it(source):
    analysis = TraceAnalysis(shared(source) if source else EXAMPLE)
    calls = analysis.table("collectives")
    assert calls["complete"].all()
    assert (calls["collective"] != "send_recv").sum() == 42
    gathers = calls[calls["collective"] == "all_gather"]
    assert gathers["size_bytes"].tolist() == [8_392_704] * 18
    assert gathers["time_us"].mean() == pytest.approx(84.361, abs=5e-4)
    assert analysis.table("ranks").set_index("rank")["caused_wait_us"].idxmax() == 2
    assert any("The straggler is rank 2" in finding for finding in analysis.findings())
    assert analysis.table("calls").groupby("step").size().to_dict() == {1: 56, 2: 56, 3: 56}
    assert analysis.problems() == []


def test_the_plugins_captures_are_kept_apart_and_agree():
    analysis = TraceAnalysis(shared("captures/nccl-2.28.9"), all_ranks=True)
    calls = analysis.table("collectives").query("collective != 'send_recv'")
    inspector, example = (calls[calls["format"] == name] for name in ("inspector", "example"))
    assert len(inspector) == 52
    assert inspector.query("ranks_seen < ranks")["ranks_seen"].tolist() == [2]
    keys = ["collective", "ranks", "size_bytes"]
    assert inspector.groupby(keys).size().equals(example.groupby(keys).size())
    ranks = analysis.table("ranks")
    assert ranks.loc[ranks.groupby("format")["caused_wait_us"].idxmax(), "rank"].tolist() == [1, 1]


def test_the_example_profiler_tells_no_group_size_and_hides_its_overflow():
    analysis = TraceAnalysis(shared("traces/plugin_generated/example_2.30.7_overflow"))
    gather = analysis.table("collectives").query("collective == 'all_gather'").iloc[0]
    assert gather[["ranks", "size_bytes", "busbw_gb_s"]].isna().all()
    assert gather[["ranks_seen", "part_bytes"]].tolist() == [4, 2**20]
    assert "pool overflowed" in analysis.problems()[0]


def test_dlrm_has_its_sizes_and_the_overlap_of_holistic_trace_analysis():
    analysis, reference = (
        TraceAnalysis(shared("traces/param/dlrm_kineto")),
        shared("traces/reference"),
    )
    sizes = pd.read_csv(reference / "dlrm_kineto.recovered_sizes.csv")
    expected = sizes["input_elements"] * sizes["input_type"].map(
        {"float": 4, "int": 4, "long int": 8}
    )
    assert analysis.table("calls")["size_bytes"].tolist() == expected.tolist()
    assert analysis.table("collectives")["ranks_seen"].tolist() == [8] * 8
    overlap = pd.read_csv(reference / "dlrm_kineto.hta_git.overlap.csv")["comp_comm_overlap_pctg"]
    assert analysis.table("ranks")["overlap_pct"].tolist() == pytest.approx(list(overlap), abs=0.01)


def test_the_command_loads_neither_torch_nor_plotting(tmp_path):
    script = (
        "import sys; from overlapse.cli import main; assert main(sys.argv[1:]) == 0; "
        "assert not {'torch', 'matplotlib'} & set(sys.modules)"
    )
    words = ["trace", EXAMPLE, "--out", tmp_path, "--no-report"]
    subprocess.run([sys.executable, "-c", script, *words], check=True)
    assert len(pd.read_csv(tmp_path / "collectives.csv")) == 48
    assert not (tmp_path / "report.html").exists()

    timeline = json.loads(gzip.decompress((tmp_path / "timeline.json.gz").read_bytes()))
    events = pd.DataFrame(timeline["traceEvents"])
    names = events.query("name == 'process_name'")["args"].str["name"]
    assert names.tolist() == [f"rank {rank}" for rank in range(4)]
    calls = events.query("name == 'all_gather bf16'")
    ends = (calls["ts"] + calls["dur"]).groupby(calls["args"].str["call"])
    assert ends.size().tolist() == [4] * 18
    assert (ends.max() - ends.min()).max() < 200
    assert events["ts"].min() >= 0


def test_results_are_replaced_only_when_asked(tmp_path, capsys):
    write_job(tmp_path, [call(0, 5)], [call(0, 5)])
    words = ["trace", str(tmp_path), "--out", str(tmp_path), "--no-report"]
    (tmp_path / "summary.csv").write_text("mine")
    assert main([*words, "--overwrite"]) == 2
    assert (tmp_path / "summary.csv").read_text() == "mine"
    (tmp_path / "summary.csv").unlink()
    assert main(words) == 0
    assert main(words) == 2
    assert "--overwrite" in capsys.readouterr().err
    (tmp_path / "report.html").write_text("stale")
    assert main([*words, "--overwrite"]) == 0
    assert capsys.readouterr().err == ""
    assert not (tmp_path / "report.html").exists()
    (tmp_path / "trace-analysis.json").write_text('{"format": 99}')
    assert main([*words, "--overwrite"]) == 2
    assert "newer overlapse" in capsys.readouterr().err


def test_text_from_a_trace_stays_text(tmp_path):
    name = '=1+1,"<script>$\\frac$'
    kernels = [compute(ts, 5, name) for ts in (0, 10, 20, 100, 110, 120)]
    events = [*kernels, call(100, 50, name, dtype=name, group=name)]
    job = write_job(tmp_path / "job", events, events)
    (job / "<script>.txt").write_text("notes")
    report = (TraceAnalysis(job).save(tmp_path / "out") / "report.html").read_text()
    assert "<script" not in report
    assert "&lt;script&gt;.txt" in report
    assert "://" not in report
    assert pd.read_csv(tmp_path / "out/collectives.csv")["group"].tolist() == [f"'{name}"]


def test_the_csv_writer_agrees_with_pandas():
    table = TraceAnalysis().table("calls")
    texts = b"".join(csv_pieces(table)).decode(), table.to_csv(index=False)
    pd.testing.assert_frame_equal(*(pd.read_csv(io.StringIO(text)) for text in texts))


def test_a_trace_without_collectives_has_empty_tables(tmp_path):
    analysis = TraceAnalysis(write_job(tmp_path / "job", [compute(0, 5)]))
    assert "no communication" in (analysis.save(tmp_path / "out") / "report.html").read_text()
    assert pd.read_csv(tmp_path / "out/summary.csv").empty
    with pytest.raises(OverlapseError, match="no data for the figure 'cost'"):
        analysis.figure("cost")


@pytest.mark.slow
def test_the_notebook_runs_on_the_sample(tmp_path):
    notebook = Path(__file__).parents[2] / "notebooks" / "trace-analysis.ipynb"
    done = papermill.execute_notebook(
        notebook, None, {"out": str(tmp_path / "out")}, progress_bar=False
    )
    shown = [output.get("data", {}) for cell in done.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in data for data in shown) == 2
    assert len(list((tmp_path / "out").glob("*.png"))) >= 6
    assert "The straggler is rank 2" in (tmp_path / "out" / "report.html").read_text()


# From a published FSDP run on 8 ranks: latency, and bandwidths by input size in GiB/s.
GATHER = "_allgather_base", 106_956_800, range(8), "BFloat16", "0", 855_654_400
SCATTER = "_reduce_scatter_base", 855_654_400, range(8), "Float", "0", 106_956_800
PUBLISHED = [
    (GATHER, 6031.856, 33.0284, 28.8999),
    (GATHER, 5916.243, 33.6738, 29.4646),
    (SCATTER, 11649.693, 273.6176, 239.4154),
    (SCATTER, 9934.89, 320.8451, 280.7395),
    (SCATTER, 11638.397, 273.8832, 239.6478),
    (GATHER, 5913.518, 33.6893, 29.4782),
    (GATHER, 6131.004, 32.4943, 28.4325),
    (GATHER, 6012.867, 33.1327, 28.9911),
    (GATHER, 5881.311, 33.8738, 29.6396),
    (GATHER, 6092.666, 32.6988, 28.6114),
]


def test_the_analyser_reproduces_published_rows_under_their_convention(tmp_path):
    def events(rank):
        for n, (kind, latency, *_) in enumerate(PUBLISHED):
            wait = 100 * ((rank + n) % 8)
            yield call(
                20_000 * n - wait, latency + wait, *kind, more={"External id": n + 50 * rank}
            )

    paths = sorted(write_job(tmp_path, *(list(events(rank)) for rank in range(8))).iterdir())
    theirs = NcclAnalyser(paths, 8, convention="input-gib").build_df_nccl()
    measures = ["comm latency (µs)", "algo bw (GB/s)", "bus bw (GB/s)"]
    assert theirs[measures].to_numpy().ravel().tolist() == pytest.approx(
        [value for row in PUBLISHED for value in row[1:]], abs=1e-4
    )
    assert theirs["external_id"].tolist() == list(range(10))
    assert set(theirs["In msg size (MB)"].round(4)) == {204.0039, 3264.0625}

    analyser = NcclAnalyser(paths, 8)
    ours = analyser.build_df_nccl()
    assert ours.loc[0, measures[1:]].tolist() == pytest.approx([283.71, 248.25], abs=0.005)
    summary = analyser.summarize_df_nccl(ours)
    assert summary.iloc[0, :5].tolist() == [
        "_allgather_base",
        pytest.approx(204.0039),
        "BFloat16",
        pytest.approx(5997.066),
        7,
    ]
    assert list(summary.columns[5:8]) == [
        "Total latency (ms)",
        "algo bw (GB/s)_mean",
        "bus bw (GB/s)_mean",
    ]
    with pytest.raises(OverlapseError, match="from 8 ranks"):
        NcclAnalyser(paths, 4)
    with pytest.warns(UserWarning, match="rank 7 of 8|not recorded by all"):
        assert NcclAnalyser(paths[1:], 8).build_df_nccl()["bus bw (GB/s)"].isna().all()


@pytest.mark.parametrize(
    ("column", "gpu", "warned"),
    [
        ("gpu", "NVIDIA A100-SXM4-80GB", True),
        ("device_name", "CPU-gloo", True),
        ("gpu", "NVIDIA H200", False),
        ("device_name", "NVIDIAH200-shared", False),
        ("gpu", None, False),
    ],
)
def test_a_baseline_from_another_gpu_is_named(tmp_path, column, gpu, warned):
    rows = {"collective": "all_gather", "ranks": 4, "size_bytes": [2**20, 2**24], "time_us": 50}
    pd.DataFrame(rows | {"dtype": "bf16", column: gpu}).to_csv(tmp_path / "idle.csv", index=False)
    problems = " ".join(TraceAnalysis(baseline=tmp_path / "idle.csv").problems())
    assert (f"ran on {gpu} and the job on NVIDIA H200" in problems) == warned


def test_a_long_list_of_ranks_is_saved_once(tmp_path):
    members = range(0, 1024, 8)
    events = [call(0, 9, members=members), call(20, 9, members=members), call(40, 9, group="1")]
    analysis = TraceAnalysis(write_job(tmp_path / "job", events, world_size=1024))
    out = analysis.save(tmp_path / "out")
    short, whole = "[0, 8, ..., 1016]", str(list(members))
    assert list(pd.read_csv(out / "calls.csv")["members"]) == [short, short, "[0, 1]"]
    assert pd.read_csv(out / "groups.csv").to_numpy().tolist() == [[0, short, whole]]
    assert analysis.table("calls")["members"][0] == whole
