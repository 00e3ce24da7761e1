"""`compare` on traces, tuned jobs and benchmarks."""

import io
import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from made_traces import call, compute, event, inspector_line, write_job
from overlapse import Comparison, OverlapseError, TraceAnalysis, compare
from overlapse.cli import main
from overlapse.comparing.intervals import change
from overlapse.comparing.step_comparison import GPU_SPREAD
from overlapse.core.runs import unprofiled_beside
from overlapse.results import style
from overlapse.traces.analysis import EXAMPLE
from printed_runs import EXAMPLES

DATA = Path(__file__).parents[1] / "data"
LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"


def job(
    folder, steps=6, loader=(0, 0), gemm=7000, reduce=1000, count=1000, scale=1, seed=0, noise=50
):
    """Two ranks load, run two kernels and reduce. A step takes 10 ms, give or take 0.5%."""
    chance, ranks, now = np.random.default_rng(seed), ([], []), 0.0
    for step in range(steps):
        gemm_us, norm_us = round(scale * (gemm + chance.normal(0, noise))), round(scale * 2000)
        end = now + max(loader) + gemm_us + norm_us + reduce
        for events, load_us in zip(ranks, loader, strict=True):
            start = now + load_us
            ready = start + gemm_us + norm_us
            kernels = [
                compute(start, gemm_us),
                compute(start + gemm_us, norm_us, "norm"),
                call(ready, end - ready, count=count, more={"Seq": step}),
            ]
            for link, kernel in enumerate(kernels, 3 * step):
                kernel["args"]["correlation"] = link
                events.append(event("cuda_runtime", "cudaLaunchKernel", start, 0, correlation=link))
            events += [
                event("user_annotation", f"ProfilerStep#{step}", now, end - now, 1),
                event("user_annotation", LOADER, now, load_us, 1),
                event("cuda_runtime", "cudaDeviceSynchronize", start, end - start, 1),
                *kernels,
            ]
        now = end
    return write_job(folder, *ranks)


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    return job(tmp_path_factory.mktemp("healthy"), seed=1)


def said(comparison):
    return " ".join(comparison.findings())


@pytest.mark.parametrize(
    ("planted", "part", "words"),
    [
        ({"gemm": 8000}, "compute", "By kernel: gemm +"),
        ({"loader": (1000, 1000)}, "idle", "By cause: the input pipeline +1 ms"),
        ({"loader": (0, 1000)}, "idle", "now wait for rank 1"),
        ({"reduce": 2000, "count": 2000}, "transfer", "all_reduce +1 ms (1 ms to 2 ms, 3.906 KiB"),
    ],
)
def test_a_tenth_more_is_found_with_its_cause(healthy, tmp_path, planted, part, words):
    comparison = compare(healthy, job(tmp_path, **planted))
    assert comparison.verdict == "slower" and words in said(comparison)
    assert "host too slow" not in said(comparison)
    table = comparison.table("changes")
    step, parts = table.iloc[0], table[table["kind"] == "part"]
    assert step["change_pct"] == pytest.approx(10, abs=0.5)
    assert step["change_low_us"] < 1000 < step["change_high_us"]
    for _, own in parts.groupby("process"):
        assert own["change_us"].sum() == pytest.approx(step["change_us"], abs=0.01)
    assert (own["name"].iloc[0], own["verdict"].iloc[0]) == (part, "slower")
    back = compare(tmp_path, healthy)
    assert back.verdict == "faster" and said(back).startswith("Faster by 9.")


def test_another_launch_of_one_job_is_the_same(healthy, tmp_path):
    """A t-test on its steps would call this launch slower."""
    comparison = compare(healthy, job(tmp_path, steps=40, scale=1.02))
    assert comparison.verdict == "same" and len(comparison.findings()) == 1


def test_a_tenth_that_is_not_ruled_out_is_not_the_same(healthy, tmp_path):
    noisy = job(tmp_path, steps=4, gemm=7450, noise=600)
    step = compare(healthy, noisy).table("changes").iloc[0]
    assert step["change_low_us"] < 0 < 1000 < step["change_high_us"]
    assert step["verdict"] == "unclear"


def on_cpu(folder, layers, layer_us):
    shapes, events = {"Input Dims": [[8, 8]]}, []
    for step in range(4):
        start, busy_us = step * (layers * layer_us + 100), layers * layer_us
        events += [
            event("user_annotation", f"ProfilerStep#{step}", start, busy_us + 100, 1),
            event("user_annotation", "gloo:all_reduce", start + busy_us, 100, 2),
        ]
        starts = range(start, start + busy_us, layer_us)
        events += [event("cpu_op", "aten::mm", ts, layer_us, 1, **shapes) for ts in starts]
    folder.mkdir()
    for rank in range(2):
        info = {"distributedInfo": {"backend": "gloo", "rank": rank, "world_size": 2}}
        (folder / f"{rank}.json").write_text(json.dumps(info | {"traceEvents": events}))
    return folder


def test_on_a_cpu_more_work_is_slower_and_a_busier_machine_is_not(tmp_path):
    before = on_cpu(tmp_path / "before", 10, 1000)
    more = compare(before, on_cpu(tmp_path / "more", 11, 1000))
    assert more.verdict == "slower" and "aten::mm +1 ms (10 ms to 11 ms, 10 to 11 runs" in said(
        more
    )
    busier = compare(before, on_cpu(tmp_path / "busier", 10, 1300))
    assert busier.verdict == "unclear" and "take 1.30x as long" in said(busier)


def test_more_work_is_named_also_where_the_machine_hides_its_cost(tmp_path):
    before = on_cpu(tmp_path / "before", 10, 1000)
    hidden = compare(before, on_cpu(tmp_path / "after", 11, 900))
    assert said(hidden).startswith("No change shows, but there are too few steps to rule out")
    assert "aten::mm 10 to 11. If each run takes as long as before, the step changes by +1 ms" in (
        said(hidden)
    )


def test_a_gain_that_hides_a_loss_is_told(healthy, tmp_path):
    comparison = compare(healthy, job(tmp_path, gemm=6000, loader=(1000, 1000)))
    assert comparison.verdict == "same" and "the input pipeline +1 ms" in said(comparison)


def test_repeated_launches_show_a_change_that_one_cannot(tmp_path):
    for side, scale in (("old", 1), ("new", 1.025)):
        for n in range(3):
            job(tmp_path / f"{side}-{n}", scale=scale, seed=n)
    assert compare(tmp_path / "old-0", tmp_path / "new-0").verdict == "same"
    repeated = compare(tmp_path / "old-*", tmp_path / "new-*")
    assert repeated.verdict == "slower" and "in 3 and 3 launches" in said(repeated)


def test_the_verdict_rests_on_the_steps_that_profile_timed_without_the_profiler(tmp_path):
    for name, loader_us, step_us in (
        ("old", 0, 10**4),
        ("new", 1000, 10**4),
        ("slow", 1000, 11_000),
    ):
        (tmp_path / name).mkdir()
        for trace in job(tmp_path / name / "torch", 3, (loader_us,) * 2).iterdir():
            times = {"step_us": [step_us + n for n in range(8)]}
            unprofiled_beside(trace).parent.mkdir(exist_ok=True)
            unprofiled_beside(trace).write_text(json.dumps(times))
    assert compare(tmp_path / "old", tmp_path / "new").verdict == "same"
    words = said(compare(tmp_path / "old", tmp_path / "slow"))
    assert words.startswith("Slower by 10.0%") and "8 and 8 steps without the profiler" in words
    assert "Under the profiler it is +1 ms" in words and "By cause: the input pipeline" in words


def test_a_folder_for_each_node_is_one_launch(healthy, tmp_path):
    for path in healthy.iterdir():
        (tmp_path / path.stem).mkdir()
        shutil.copy(path, tmp_path / path.stem)
    comparison = compare(healthy, tmp_path / "*")
    assert "launches" not in said(comparison) and comparison.verdict == "same"
    assert not comparison.problems()


def test_an_analysis_stands_for_its_traces(healthy, tmp_path):
    assert compare(healthy, TraceAnalysis(healthy).save(tmp_path, report=False)).verdict == "same"


def test_two_real_steps_are_too_few_and_other_hardware_is_named():
    comparison = compare(DATA / "ddp", EXAMPLE)
    assert comparison.verdict == "unclear" and said(comparison).startswith("Too few steps to tell")
    assert "The hardware differs" in said(comparison)


def simulated(chance, launches, steps, noise, correlation, ratio=1.0):
    """Launches that differ by 1.5%, of correlated steps with a rare stall."""
    shocks = chance.normal(0, noise, (launches, steps))
    for n in range(1, steps):
        shocks[:, n] = correlation * shocks[:, n - 1] + (1 - correlation**2) ** 0.5 * shocks[:, n]
    stalls = 10 * noise * (chance.random(shocks.shape) < 0.02)
    return list(ratio * np.exp(chance.normal(0, 0.015, (launches, 1)) + shocks + stalls))


@pytest.mark.parametrize("launches", [(1, 1), (1, 3), (3, 3)])
@pytest.mark.parametrize("steps", [3, 8, 50])
def test_false_alarms_are_rare_and_a_tenth_is_found(launches, steps):
    chance, counts = np.random.default_rng(steps), Counter()

    def differs(*shape, ratio=1.0):
        before = simulated(chance, launches[0], steps, *shape)
        after = simulated(chance, launches[1], steps, *shape, ratio)
        found = change(before, after, GPU_SPREAD, of_ratio=True)
        return found.change_low_us > 0 or found.change_high_us < 0

    for _ in range(100):
        shapes = [(0.002, 0), (0.01, 0.5), (0.05, 0), (0.05, 0.7)]
        counts["alarms"] += sum(differs(*shape) for shape in shapes)
        counts["found"] += differs(0.005, 0.5, ratio=1.1)
    assert counts["alarms"] <= 0.075 * 400 and counts["found"] >= 85


def test_tuned_jobs_are_compared_under_their_policies(tmp_path):
    before = DATA / "stored/2/tuned"
    blocks = shutil.copytree(before, tmp_path / "after") / "tune/samples.jsonl"
    records = [json.loads(line) for line in blocks.read_text().splitlines()]
    slowed = (record | {"step_ms": 1.2 * (record["step_ms"] or 0) or None} for record in records)
    blocks.write_text("".join(json.dumps(record) + "\n" for record in slowed))
    comparison = compare(before, tmp_path / "after")
    assert said(comparison).startswith("Slower by 20.0%") and comparison.figure_names == ["steps"]
    default_ms = np.nanmedian([r["step_ms"] or np.nan for r in records if r["policy"] == "default"])
    assert comparison.table("changes")["before_us"].item() < 0.9 * 1000 * default_ms
    assert "Policy after: " in said(compare(DATA / "stored/1/tuned", before))


def test_benchmarks_and_studies_go_through_the_same_command(capsys):
    files = [str(EXAMPLES / f"{name}.txt") for name in ("all_reduce", "all_gather")]
    assert isinstance(compare(*files), Comparison)
    assert main(["compare", *files, "--csv", "--only", "in_place=False"]) == 0
    table = pd.read_csv(io.StringIO(capsys.readouterr().out))
    assert "in_place" not in table and (table["ratio"] > 0).all()
    assert main(["compare", *[str(DATA / "stored/1/study")] * 2]) == 0
    assert "after takes 1.000x the time of before" in capsys.readouterr().out


def test_the_command_prints_the_answer_first_and_saves(healthy, tmp_path, capsys):
    command = ["compare", str(healthy), str(job(tmp_path / "job", loader=(0, 1000)))]
    assert main([*command, "--out", str(tmp_path / "out")]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("Slower by ") and printed.endswith("out/comparison.html\n")
    assert {path.name for path in (tmp_path / "out").glob("comparison-*")} == {
        f"comparison-{name}.{kind}" for name in ("changes", "steps") for kind in ("csv", "png")
    }
    report = (tmp_path / "out/comparison.html").read_text()
    assert "Slower by " in report and 'href="comparison-changes.csv"' in report
    assert "<dt>Before</dt>" in report and "<dt>Hardware</dt>" in report
    assert main([*command, "--csv"]) == 0
    table = pd.read_csv(io.StringIO(capsys.readouterr().out))
    assert list(table["kind"].unique()) == ["step", "part", "cause", "collective", "kernel"]


def test_columns_and_figures_are_explained(healthy):
    comparison = compare(healthy, healthy)
    assert all(text for n in comparison.table_names for text in comparison.columns(n).values())
    assert all(style.caption(comparison.figure(name)) for name in comparison.figure_names)


def test_what_cannot_be_compared_is_refused(healthy, tmp_path):
    (tmp_path / "log").write_text(inspector_line(0, 0, 5))
    for after, cause in {
        tmp_path / "absent": "absent.*no such file",
        tmp_path / "log": "show no steps",
        DATA / "cases/foreign-profile": "JAX",
        DATA / "stored/2/tuned": "one side is a tuned job",
        EXAMPLES / "all_reduce.txt": "after is a benchmark",
    }.items():
        with pytest.raises(OverlapseError, match=cause):
            compare(healthy, after)
