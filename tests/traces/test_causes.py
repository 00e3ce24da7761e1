"""The four parts of a step and the causes of a slow one, on traces whose answer is known."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from made_traces import call, event, shared, write_job
from overlapse import OverlapseError, TraceAnalysis
from overlapse.cli import main
from overlapse.traces.overlap import Union

DDP = Path(__file__).parents[1] / "data" / "ddp"
PARTS = ["compute_us", "transfer_us", "wait_us", "idle_us"]
LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
GRADIENT = "autograd::engine::evaluate_function: torch::autograd::AccumulateGrad"


class Rank:
    """A host that launches onto one stream. Times are in ms."""

    def __init__(self, number):
        self.number, self.events, self.host, self.gpu = number, [], 0.0, 0.0

    def note(self, name, ms=0.0, category="user_annotation", since=None):
        start = self.host if since is None else since
        self.host += ms
        self.events.append(event(category, name, 1000 * start, 1000 * (self.host - start), 1))

    def launch(self, kernel, end=None):
        start, kernel["args"]["correlation"] = max(self.host, self.gpu), len(self.events)
        launch = event("cuda_runtime", "cudaLaunchKernel", 1000 * self.host, 1, 1)
        self.gpu = end or start + kernel["dur"] / 1000
        self.host += 0.002
        timed = kernel | {"ts": 1000 * start, "dur": 1000 * (self.gpu - start)}
        self.events += [launch | {"args": {"correlation": len(self.events)}}, timed]

    def compute(self, ms, grid=8, name="gemm", category="kernel"):
        self.launch(event(category, name, 0, 1000 * ms, grid=[grid]))

    def sync(self):
        self.note("cudaStreamSynchronize", max(0, self.gpu - self.host), "cuda_runtime")


def meet(ranks, ms, name="allreduce", count=2**22, within=GRADIENT, dtype="Float"):
    end = max(max(rank.host, rank.gpu) for rank in ranks) + ms
    for rank in ranks:
        since = rank.host
        rank.launch(call(0, 0, name, count, dtype=dtype), end)
        rank.note(within, since=since, category="cpu_op")


def backward(ranks, ms=1.0, **how):
    for rank in ranks:
        rank.note("DistributedDataParallel.forward", 0.001)
        rank.compute(50)
    meet(ranks, ms, **how)


def job(folder, before=None, work=backward, steps=4, **options):
    """A healthy step computes for 50 ms, and reduces for 1. The host runs a step ahead at most."""
    ranks = [Rank(0), Rank(1)]
    for step in range(steps):
        starts = [rank.host for rank in ranks]
        for rank in ranks:
            before and before(rank, step)
        work(ranks)
        for rank, start in zip(ranks, starts, strict=True):
            rank.note("Optimizer.step#SGD.step", 0.001)
            rank.compute(0.01, name="update")
            rank.host = max(rank.host, rank.gpu - 1)
            rank.note(f"ProfilerStep#{step}", since=start)
    folder.mkdir(exist_ok=True)
    return TraceAnalysis(write_job(folder / "torch", *(rank.events for rank in ranks)), **options)


def top(analysis):
    cause, ranks, saving_us = analysis.table("causes").iloc[0][["cause", "ranks", "saving_us"]]
    return cause, ranks, pytest.approx(saving_us / 1000, rel=0.07)


def pausing(name, ms, ranks=(0, 1), every=1, category="user_annotation"):
    def before(rank, step):
        if rank.number in ranks and step % every == every - 1:
            rank.note(name, ms, category)

    return before


def reading(rank, step):
    """10 ms of Python would be hidden, were it not for the wait before them."""
    rank.compute(20)
    rank.sync()
    rank.host += 10


def looping(rank, step):
    for _ in range(100):
        rank.host += 0.31
        rank.compute(0.01, name="add")


def stalled(rank, step):
    rank.gpu += 20


def test_a_healthy_job_has_no_cause_and_no_straggler(tmp_path):
    analysis = job(tmp_path, lambda rank, step: rank.compute(0.5 * rank.number))
    step, nothing, tuning, *others = analysis.findings()
    assert step.startswith("A step takes 51.5 ms, as a mean of 4 steps on 2 ranks: compute 50.3 ms")
    assert nothing.startswith("Nothing stands out") and analysis.table("causes").empty
    assert "not worth running" in tuning and "at most 1 ms a step (2%)" in tuning
    assert "straggler" not in " ".join(others)


@pytest.mark.parametrize(
    ("before", "expected"),
    [
        (pausing(LOADER, 200), ("input", "", 200)),
        (pausing(LOADER, 30, [1]), ("input", "1", 29)),
        (pausing("get_batch", 30), ("input", "", 29)),
        (pausing("garbage collection", 80, [0], 2, "cpu_op"), ("garbage collection", "0", 40)),
        (pausing("save_checkpoint", 80, [0], 4), ("checkpoint", "0", 20)),
        (
            pausing("torch/serialization.py(9): save", 80, [0], 4, "python_function"),
            ("checkpoint", "0", 20),
        ),
        (pausing("<built-in function print>", 30, [0], 1, "python_function"), ("logging", "0", 29)),
        (pausing("cudaFree", 30, category="cuda_runtime"), ("allocator", "", 29)),
        (pausing("activation_checkpoint", 30, [1]), ("pause", "1", 29)),
        (pausing("entire_frame_compile (dynamo_timed)", 80, every=4), ("compiling", "", 20)),
        (reading, ("sync", "", 10)),
        (looping, ("host", "", 28)),
        (stalled, ("queued kernels", "", 20)),
        (
            lambda rank, _: rank.compute(9, name="Memcpy HtoD", category="gpu_memcpy"),
            ("copies", "", 9),
        ),
        (lambda rank, _: rank.compute(10 + 20 * rank.number), ("slower kernels", "1", 20)),
        (
            lambda rank, _: rank.compute(10 + 20 * rank.number, 9 + rank.number),
            ("more work", "1", 20),
        ),
    ],
)
def test_the_one_cause_is_named_with_its_ranks_and_saving(tmp_path, before, expected):
    analysis = job(tmp_path, before)
    assert top(analysis) == expected and len(analysis.table("causes")) == 1
    assert analysis.findings()[1].startswith("Cause 1: ")
    assert "not worth running" in analysis.findings()[2]
    assert ("The straggler is rank" in analysis.findings()[-1]) == bool(expected[1])


def micro_batches(ranks):
    for _ in range(3):
        backward(ranks, 10)


def test_a_slow_step_does_not_shrink_the_share_of_communication(tmp_path):
    analysis = job(tmp_path, pausing("mine", 400, every=4), micro_batches, steps=5)
    assert "at most 30 ms a step (17%)" in " ".join(analysis.findings())


def test_the_figure_names_causes_as_the_text_does(tmp_path):
    axes = job(tmp_path, looping).figure("causes").axes[0]
    assert axes.get_yticklabels()[0].get_text() == "A host too slow to keep the GPU busy"


def with_no_sync(ranks):
    for rank in ranks * 2:
        rank.note("DistributedDataParallel.forward", 0.001)
        rank.compute(1)
    backward(ranks, 0.3)
    meet(ranks, 0.3), meet(ranks, 0.3)  # As many equal buckets as there are micro-batches.


def gathering(ranks, again=True):
    meet(ranks, 8, "_allgather_base", within="FSDP::all_gather (layers.0)")
    for rank in ranks:
        rank.compute(20)
        rank.note("FSDP::pre_backward (layers.0)", 0.001)
    for _ in range(2 * again):
        meet(ranks, 8, "_allgather_base", within="FSDP::all_gather (layers.0)")
    backward(ranks)


def by_turns(ranks):
    for late in ranks:
        late.compute(15)
        meet(ranks, 0.1, within="mine")
    backward(ranks)


@pytest.mark.parametrize(
    ("work", "expected", "tune"),
    [
        (micro_batches, ("repeated reductions", "", 20), "at most 30 ms"),
        (gathering, ("repeated gathers", "", 16), "at most 25 ms"),
        (lambda ranks: gathering(ranks, False), None, "at most 9 ms"),
        (
            lambda ranks: (backward(ranks), [meet(ranks, 0.5, count=99) for _ in range(20)]),
            ("small buckets", "", 10),
            "at most 11 ms",
        ),
        (
            lambda ranks: (backward(ranks), meet(ranks, 1, count=9, dtype="Int")),
            ("unused parameters", "", 1),
            "not worth",
        ),
        (
            lambda ranks: (meet(ranks, 20, "_allgather_base"), backward(ranks)),
            ("exposed gather", "", 20),
            "is worth",
        ),
        (lambda ranks: backward(ranks, 20), ("communication", "", 20), "is worth"),
        (by_turns, ("jitter", "", 15), "not worth"),
        (with_no_sync, None, "not worth"),
    ],
)
def test_causes_in_the_communication(tmp_path, work, expected, tune):
    analysis = job(tmp_path, work=work)
    assert (
        top(analysis) == expected
        if expected
        else "repeated" not in str(analysis.table("causes")["cause"])
    )
    assert tune in next(text for text in analysis.findings() if text.startswith("`overlapse tune`"))


def test_a_link_is_blamed_only_against_a_baseline(tmp_path):
    rows = {"collective": "all_reduce", "dtype": "fp32", "ranks": 2, "time_us": [2000, 2000]}
    pd.DataFrame(rows | {"size_bytes": [2**20, 2**26]}).to_csv(tmp_path / "idle.csv", index=False)
    analysis = job(tmp_path, work=lambda ranks: backward(ranks, 20), baseline=tmp_path / "idle.csv")
    assert top(analysis) == ("link", "", 18) and "10.0x their time" in analysis.findings()[1]


def test_a_pipeline_has_bubbles(tmp_path):
    def stages(ranks):
        for sender, receiver in (ranks, ranks[::-1]):
            sender.compute(30)
            end = sender.gpu + 0.1
            sender.launch(call(0, 0, "send"), end)
            receiver.launch(call(0, 0, "recv"), end)

    assert top(job(tmp_path, work=stages)) == ("bubbles", "", 30)


def slow_to_gather(ranks):
    for rank in ranks:
        rank.note("FSDP::pre_backward (layers.0)", 0.001)
        rank.note("FSDP::all_gather_copy_out (layers.0)", 30)
    meet(ranks, 0.1, "_allgather_base", within="FSDP::all_gather (layers.0)")
    backward(ranks)


@pytest.mark.parametrize("how", [{"before": looping}, {"work": slow_to_gather}])
def test_what_the_profiler_adds_is_no_cause(tmp_path, how):
    assert len(job(tmp_path, **how).table("causes"))
    (tmp_path / ".unprofiled").mkdir()
    times = tmp_path / ".unprofiled" / "99.json"
    times.write_text(json.dumps({"step_us": [53_000] * 3}))
    step, nothing, *_ = TraceAnalysis(tmp_path / "torch").findings()
    assert "Without the profiler it took 53 ms" in step and "Nothing stands out" in nothing
    times.write_text("{")
    with pytest.raises(OverlapseError, match=r"99\.json is damaged"):
        TraceAnalysis(tmp_path / "torch").findings()


def test_the_parts_and_the_figure_cover_the_whole_step(tmp_path, capsys):
    analysis = job(tmp_path, pausing(LOADER, 200, [1]))
    steps = analysis.table("steps").query("step == 2")[["step_us", *PARTS]] / 1000
    expected = [[250, 50, 1, 199, 0], [250, 50, 1, 0, 199]]
    assert steps.to_numpy() == pytest.approx(np.array(expected), abs=0.1)
    assert analysis.figure("timeline").axes[0].get_xlim() == pytest.approx((0, 250), abs=1.1)
    figure = analysis.timeline(step=1, ranks=[1])
    assert figure.get_label().startswith("Step 1")
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == ["rank 1"]

    words = ["trace", str(tmp_path / "torch"), "--out", str(tmp_path / "out")]
    assert main([*words, "--step=9"]) == main([*words, "--ranks=1-2"]) == 2
    assert main([*words, "--no-report"]) == 0
    out, err = capsys.readouterr()
    assert "no step 9. Choose from: 0-3" in err and "no rank 2. Choose from: 0-1" in err
    assert (
        out.index("A step takes")
        < out.index("rank 1 ")
        < out.index("Cause 1")
        < out.index("all_reduce")
    )
    assert list(pd.read_csv(tmp_path / "out/steps.csv"))[:7] == ["rank", "step", "step_us", *PARTS]
    assert pd.read_csv(tmp_path / "out/causes.csv")["cause"].tolist() == ["input"]


def test_a_real_job_adds_up_and_its_buckets_are_one_finding():
    analysis = TraceAnalysis(DDP)
    steps, ranks = analysis.table("steps"), analysis.table("ranks")
    assert steps[PARTS].sum(axis=1).tolist() == pytest.approx(steps["step_us"].tolist(), abs=0.01)
    totals = steps.groupby("rank").sum(numeric_only=True)
    assert list(totals["transfer_us"] + totals["wait_us"]) == pytest.approx(
        list(ranks["exposed_us"])
    )
    (buckets,) = (text for text in analysis.findings() if "64" in text and "all_reduce" in text)
    assert "about 64 MiB" in buckets and "36 calls" in buckets
    axes = analysis.figure("slowdown").axes[0]
    lost_ms = analysis.table("slowdown")["extra_us"][0] / 1000
    assert axes.patches[0].get_width() == pytest.approx(lost_ms) and "lost" in axes.get_xlabel()


def test_compute_and_idle_are_those_of_holistic_trace_analysis():
    analysis = TraceAnalysis(shared("traces/param/dlrm_kineto"))
    theirs = pd.read_csv(shared("traces/reference") / "dlrm_kineto.hta_git.temporal.csv")
    steps = analysis.table("steps")
    outside_us = steps["step_us"] - theirs["kernel_time(us)"]  # Before and after the kernels.
    assert list(steps["compute_us"] - steps["copy_us"]) == pytest.approx(
        list(theirs["compute_time(us)"]), abs=250
    )
    assert list(steps["idle_us"] - outside_us) == pytest.approx(
        list(theirs["idle_time(us)"]), abs=250
    )


INTERVALS = st.lists(st.tuples(st.integers(0, 20), st.integers(0, 6)), max_size=6)


@given(INTERVALS, INTERVALS)
def test_intervals_combine_as_sets_do(first, second):
    def union(intervals):
        start, length = np.array(intervals, float).reshape(-1, 2).T
        return Union(start, start + length)

    def cells(union):
        return set(np.flatnonzero(union.holds(np.arange(30) + 0.5)))

    a, b = union(first), union(second)
    assert cells(a) == {n for start, length in first for n in range(start, start + length)}
    assert [cells(a & b), cells(a | b), cells(a - b)] == [
        cells(a) & cells(b),
        cells(a) | cells(b),
        cells(a) - cells(b),
    ]
    assert (a - b).total == len(cells(a - b))


def test_a_workload_says_that_its_ranks_shared_a_gpu():
    assert TraceAnalysis().workload().hardware.endswith("4 ranks sharing one GPU")
