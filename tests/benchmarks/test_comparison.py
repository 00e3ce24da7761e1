"""Comparing runs: the ratios, where intervals come from, and the notebook."""

import json
import math
import random
import re
from pathlib import Path

import pandas as pd
import pytest

from overlapse import Comparison, OverlapseError
from overlapse.benchmarks.difference import Sample, difference
from overlapse.study.execute import execute
from printed_runs import EXAMPLES, Printed


@pytest.fixture
def saved(tmp_path):
    def saved(name, *runs):
        (tmp_path / name).write_text("".join(run.text() for run in runs))
        return tmp_path / name

    return saved


def folder(path, slowdown):
    rng = random.Random(path.name)
    rows = [
        {"collective": "all_reduce", "dtype": "fp32", "ranks": 4, "nodes": 1, "in_place": True}
        | {"size_bytes": size, "setting": "default", "stress": stress, "block": block, "calls": 9}
        | {"stressor": "" if stress == "idle" else "compute"}
        | {"time_us": 50 * rng.uniform(0.99, 1.01) * (slowdown if stress == "high" else 1)}
        for size in Printed().sizes
        for stress in ("idle", "high")
        for block in range(6)
    ]
    (path / "contention").mkdir(parents=True)
    (path / "manifest.json").write_text("{}")
    pd.DataFrame(rows).to_csv(path / "contention" / "samples.csv", index=False)
    return path


@pytest.mark.parametrize("slownesses", [(2,), (2, 2), (1.9, 2, 2.1)])
def test_no_interval_unless_both_sides_are_repeated(saved, slownesses):
    others = [Printed(slowness=slowness) for slowness in slownesses]
    comparison = Comparison([saved("a.out", *[Printed()] * len(others)), saved("b.out", *others)])
    for name in ("differences", "summary"):
        table = comparison.table(name)
        assert list(table["ratio"]) == pytest.approx([2] * len(table), rel=2e-3)
        assert table[["ratio_low", "ratio_high"]].isna().all(axis=None)
    assert "no interval" in comparison.findings()[0]


@pytest.mark.parametrize("seed", range(5))
def test_stalls_on_an_idle_device_do_not_pass_for_a_difference(tmp_path, seed):
    runs = [folder(tmp_path / name, 1) for name in "ab"]
    table = pd.read_csv(file := runs[1] / "contention/samples.csv")
    hit = table.groupby(["stress", "size_bytes"]).sample(2, random_state=seed).index
    table.loc[hit, "time_us"] *= 8
    table.to_csv(file, index=False)
    comparison = Comparison(runs)
    for name in ("differences", "summary"):
        idle, high = (comparison.table(name).query(f"stress == '{s}'") for s in ("idle", "high"))
        assert list(idle["ratio"]) == pytest.approx([1] * len(idle), abs=0.02)
        assert (idle["ratio_high"] < 1.04).all()
        assert list(high["ratio"]) == pytest.approx([2] * len(high), rel=0.02)  # Contention.
    assert set(comparison.table("differences").query("stress == 'idle'")["repeats"]) == {4}
    counts = f"0 of {len(table)} in a, {len(hit) // 2} of {len(table)} in b."
    assert any(finding.endswith(counts) for finding in comparison.findings())
    assert comparison.table("samples")["time_us"].max() == pytest.approx(table["time_us"].max())


def test_a_slow_cycle_of_another_tool_is_no_stall(saved):
    new = saved("new.out", *(Printed(slowness=n) for n in (1, 1, 8)))
    summary = Comparison([saved("old.out", Printed()), new]).table("summary")
    assert list(summary["ratio"]) == pytest.approx([2] * len(summary), rel=2e-3)


def test_repeated_runs_give_welchs_interval(saved):
    old = [saved(f"old{n}.out", Printed(slowness=n)) for n in (10, 11, 12)]
    new = saved("new.out", *(Printed(slowness=2 * n) for n in (10, 11, 12)))
    row = Comparison({"old": old, "new": new}).table("differences").iloc[-1]
    # Equal spreads, so four degrees of freedom, whose 97.5% point is 2.776.
    margin = 2.776 * pd.Series([10, 11, 12]).map(math.log).std() * math.sqrt(2 / 3)
    expected = [2 * math.exp(-margin), 2 * math.exp(margin)]
    assert list(row[["ratio_low", "ratio_high"]]) == pytest.approx(expected, rel=1e-3)
    assert list(row[["repeats", "reference_repeats", "interval_from"]]) == [3, 3, "runs"]


def test_intervals_cover_the_truth_although_a_runs_samples_move_together():
    rng = random.Random(0)

    def side(runs, spread, time_us):
        drifts = [rng.lognormvariate(0, spread) for _ in range(runs)]
        return [
            Sample(cell, str(run), str(block), time_us * drift * rng.lognormvariate(0, 0.01))
            for run, drift in enumerate(drifts)
            for block in range(3)
            for cell in range(2)
        ]

    found = [difference(side(4, 0.2, 30), side(6, 0.05, 10)) for _ in range(1000)]
    assert 930 <= sum(one["ratio_low"] < 3 < one["ratio_high"] for one in found) <= 980


def test_run_folders_are_matched_by_condition_with_intervals_from_blocks(tmp_path, saved):
    comparison = Comparison([folder(tmp_path / "a", 2), folder(tmp_path / "b", 3)])
    summary = comparison.table("summary").set_index("stress")
    assert summary["ratio"].to_dict() == pytest.approx({"idle": 1, "high": 1.5}, rel=0.01)
    assert set(summary["interval_from"]) == {"blocks"}
    assert summary.loc["high", "ratio_low"] > 1.4
    assert "within a run" in comparison.limits()[-1]
    titles = [axes.get_title("left") for axes in comparison.figure("ratio").axes]
    assert titles == ["idle", "high, compute"]
    beside_a_file = Comparison([tmp_path / "a", saved("c.out", Printed())]).table("summary")
    assert beside_a_file[["stress", "in_place", "sizes"]].to_numpy().tolist() == [["idle", True, 4]]


def test_a_cpu_run_beside_a_gpus_file_is_told_apart():
    on_cpu = Path(__file__).parents[1] / "data/stored/1/study"
    findings = " ".join(Comparison({"cpu": on_cpu, "gpu": EXAMPLES / "all_reduce.txt"}).findings())
    assert "They differ in gpu: CPU-gloo in cpu, NVIDIA H200 in gpu." in findings
    assert "0.00x" not in findings
    reverse = Comparison({"gpu": EXAMPLES / "all_reduce.txt", "cpu": on_cpu}).findings()
    assert re.search(r"to \d{2,}\.\d\dx at", " ".join(reverse))


def test_what_is_left_out_and_what_else_differs_is_said(saved):
    other = saved("b.out", Printed(layout="2.0"), Printed(wrong=1, slowness=9))
    findings = Comparison([saved("a.out", Printed("reduce")), other]).findings()
    assert "They differ in collective: reduce in a.out, all_reduce in b.out." in findings
    assert "8 rows of b.out are left out: failed validation." in findings


def test_mistakes(saved):
    good = saved("good.out", Printed())
    for runs, only, cause in [
        ([good], None, "two or more"),
        ([good, good], None, "same path twice"),
        ([good, saved("alone.out", Printed(ranks=1))], None, "no usable row: one rank"),
        ([good, saved("odd.out", Printed(ranks=3))], None, "no point in common"),
        (None, {"colour": 1}, "'colour' is none of"),
        (None, {"setting": "tree/ll"}, "no setting of 'tree/ll', but default"),
    ]:
        with pytest.raises(OverlapseError, match=cause):
            Comparison(runs, only=only)


@pytest.mark.slow
def test_the_notebook_runs_on_its_example(tmp_path):
    notebook = Path(__file__).parents[2] / "notebooks" / "compare-runs.ipynb"
    execute(notebook, tmp_path / "done.ipynb", {"out": str(tmp_path)})
    done = (tmp_path / "done.ipynb").read_text()
    outputs = [output for cell in json.loads(done)["cells"] for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
    assert len(list(tmp_path.glob("*.png"))) == 3
    assert "comparison-summary.csv" in (tmp_path / "comparison.html").read_text()
    ratio = pd.read_csv(tmp_path / "comparison-differences.csv")["ratio"].map(math.log).mean()
    assert f"all_gather takes {math.exp(ratio):.3f}x the time of all_reduce" in done
