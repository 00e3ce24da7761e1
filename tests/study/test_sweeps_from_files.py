"""The baseline and the contention notebook on other people's benchmark files."""

import math
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from overlapse import Baseline, Contention, OverlapseError, run_study
from overlapse.study.baseline import latency_and_bandwidth, size_reaching
from overlapse.study.sweep_figures import telemetry

PUBLISHED = Path(__file__).parents[3] / "shared/data/benchmarks/cs244c"
published = pytest.mark.skipif(not PUBLISHED.exists(), reason="needs CS244C-Research's files")


def table_file(path, time_us, ranks=2):
    sizes = [4**n for n in range(4, 15)]
    rows = {"collective": "all_reduce", "ranks": ranks, "dtype": "fp32", "size_bytes": sizes}
    pd.DataFrame(rows | {"time_us": list(map(time_us, sizes))}).to_csv(path, index=False)
    return str(path)


@pytest.mark.slow
def test_labelled_files_become_settings_in_an_executed_notebook(tmp_path):
    ring = table_file(tmp_path / "a.csv", lambda size: 20 + size / 1e5)
    tree = table_file(tmp_path / "b.csv", lambda size: 10 + size / 5e4)
    files = [ring, f"ring={ring}", f"Tree={tree}"]
    out = run_study("baseline", parameters={"paths": files}, out=tmp_path / "run") / "baseline"
    model = pd.read_csv(out / "model.csv").iloc[0]
    assert (model.latency_us, model.model_algbw_gb_s) == pytest.approx((20, 100))
    assert model.hardware == "2 x unnamed device, from 2 files"
    choices = pd.read_csv(out / "choices.csv").set_index("size_bytes")
    assert list(choices["best"] == "tree") == list(choices.index < 1e6)
    assert choices["loss_low"].isna().all()
    assert {"loss.png", "ring-and-tree.png"} <= {path.name for path in out.glob("*.png")}

    redrawn = Baseline(from_run=out.parent, out=tmp_path / "again")
    assert "gradient buckets of 8 MiB or more" in " ".join(redrawn.findings())


def test_a_report_of_files_claims_neither_our_measuring_nor_our_method(tmp_path):
    idle, high = (table_file(tmp_path / f"{level}.csv", math.sqrt) for level in ("idle", "high"))
    for phase in (
        Baseline(paths=[idle], out=tmp_path / "run"),
        Contention(paths=[idle, high], out=tmp_path / "run"),
    ):
        phase.measure()
        (limit,) = phase.limits()
        assert "read from files" in limit
        report = (phase.save() / "report.html").read_text()
    assert report.count(">Read from files 20") == 2
    assert ">Measured " not in report and "Limits:" not in report


def test_parameters_select_rows_and_what_is_left_out_or_changed_is_told(tmp_path):
    files = [f"auto={table_file(tmp_path / f'{n}.csv', math.sqrt, n)}" for n in (1, 2)]
    baseline = Baseline(paths=files, max_size="1KiB", out=tmp_path)
    samples = baseline.measure()
    assert list(zip(samples["size_bytes"], samples["setting"], strict=True)) == [
        (256, "default"),
        (1024, "default"),
    ]
    assert "1.csv are left out: one rank" in " ".join(baseline.findings())
    table_file(tmp_path / "2.csv", math.log)
    with pytest.raises(OverlapseError, match="other contents in its files"):
        Baseline(paths=files, max_size="1KiB", out=tmp_path)


def test_files_that_cannot_be_compared_are_refused(tmp_path):
    two, four = (table_file(tmp_path / f"{n}.csv", math.sqrt, n) for n in (2, 4))
    for gpu in ("A100", "H200"):
        pd.read_csv(two).assign(gpu=gpu).to_csv(tmp_path / f"{gpu}.csv", index=False)
    for phase, files, reason in [
        (Baseline, [tmp_path / "A100.csv", tmp_path / "H200.csv"], r"gpu \(A100, H200\)"),
        (Baseline, [two, four], "differ in ranks"),
        (Contention, [two], "does not say its stress"),
        (Contention, [f"high={two}"], "needs an idle file"),
    ]:
        with pytest.raises(OverlapseError, match=reason):
            phase(paths=files, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_no_folder_is_made_before_there_is_something_to_keep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    baseline = Baseline(paths=[table_file("a.csv", math.sqrt)])
    for too_soon in (baseline.findings, baseline.save):
        with pytest.raises(OverlapseError, match="call measure"):
            too_soon()
    assert not Path("runs").exists()
    baseline.measure()
    with pytest.raises(OverlapseError, match=r"no finished tuner run\. It has: baseline"):
        run_study(Path("tuner"), from_run=baseline.out)
    assert list(Path("runs").absolute().iterdir()) == [baseline.out]


@published
def test_one_rank_runs_are_never_shown_as_bandwidth(tmp_path):
    path = PUBLISHED / "phase1-baseline/a100-8gpu/results/baseline_auto.out"
    with pytest.raises(OverlapseError, match="no usable row"):
        Baseline(paths=[str(path)], out=tmp_path)


@published
def test_the_published_a100_runs_give_their_known_peak_and_slowdown(tmp_path):
    idle = PUBLISHED / "phase1-baseline/a100-8gpu-new/results/results_8gpu_allreduce.txt"
    baseline = Baseline(paths=[str(idle)], out=tmp_path)
    baseline.measure()
    assert "peaks at 167.53 GB/s at 128 MiB" in baseline.findings()[0]
    stressed = PUBLISHED.glob("phase2-contention/*a100*/**/*.txt")
    contention = Contention(paths=[f"idle={idle}", *map(str, stressed)], out=tmp_path)
    contention.measure()
    assert "1.18x, 21.04x and 37.00x its idle time" in contention.findings()[1]
    assert "10.75x and 17.14x." in contention.findings()[1]
    assert "all_reduce of 128 MiB takes 17.1x as long" in contention.findings()[0]
    assert (contention.save() / "report.html").exists()


@given(st.floats(1, 500), st.floats(0.5, 900))
def test_the_model_recovers_a_latency_and_a_bandwidth(latency_us, gb_s):
    curve = pd.DataFrame({"size_bytes": [2**n for n in range(3, 41)]})
    curve["time_us"] = latency_us + curve["size_bytes"] / gb_s / 1e3
    curve["algbw_gb_s"] = curve["size_bytes"] / curve["time_us"] / 1e3
    fit = latency_and_bandwidth(curve)
    assert (fit["latency_us"], fit["model_algbw_gb_s"]) == pytest.approx(
        (latency_us, gb_s), rel=1e-3
    )
    assert size_reaching(curve, 0.5) == pytest.approx(latency_us * gb_s * 1e3, rel=0.02)


def test_telemetry_has_a_row_for_each_stress():
    rows = {
        "stress": ["idle", "high"],
        "stress_kind": [None, "compute"],
        "utilisation_pct": [3, 99],
    }
    rest = {"stress_source": [None, "stream"], "clock_mhz": 1980, "power_w": 90}
    axes = telemetry(pd.DataFrame(rows | rest), "").axes[0]
    names = [tick.get_text() for tick in axes.get_yticklabels()]
    assert names == ["idle", "high: compute-bound, in the same process"]
    assert axes.get_legend()
    drawn = [dots.get_offsets().tolist() for dots in axes.collections[::2]]
    assert drawn == [[[3, 0]], [[99, 1]]]
