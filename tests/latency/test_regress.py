"""Latency models: what they learn from made-up clusters with a known truth, and real ones."""

import importlib
import io
import json
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from overlapse import LatencyModel, OverlapseError, fit_latency
from overlapse.cli import main
from overlapse.core.adaptive import switches
from overlapse.latency.curve import Key
from overlapse.latency.piecewise import piecewise, tail
from overlapse.latency.regressors import adaptively
from overlapse.latency.samples import gather
from overlapse.latency.selection import fit_curve

ROOT = Path(__file__).parents[2]
PUBLISHED = ROOT.parent / "shared/data/latency"
SIZES = 2 ** np.arange(10, 29, 2)


def true_us(sizes, nodes, gpus):
    ranks, gb_s = nodes * gpus, 200 if nodes == 1 else 20
    return 10 * np.log2(ranks) + np.asarray(sizes) * 2 * (ranks - 1) / ranks / gb_s / 1e3


def rows(nodes=2, gpus=4, sizes=SIZES, **columns):
    known = {"collective": "all_reduce", "gpu": "X100", "dtype": "fp16", "nodes": nodes}
    known |= {"ranks": nodes * gpus, "size_bytes": sizes, "time_us": true_us(sizes, nodes, gpus)}
    return pd.DataFrame(known | columns)


def fitted(folder, *tables):
    pd.concat(tables).to_csv(folder / "times.csv", index=False)
    return fit_latency(folder / "times.csv")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    fitted(folder, rows(2, 4), rows(8, 4)).save(folder / "model.json")
    return folder / "model.json"


@pytest.fixture(scope="module")
def model(saved):
    return LatencyModel.load(saved)


def test_a_line_is_recovered_inside_its_range_and_on_both_sides(model):
    sizes = [8, 1024, 3_000_000, 2**28, 2**32]
    table = model.predict("all_reduce", nodes=2, gpus_per_node=4, size_bytes=sizes)
    assert list(table) == ["size_bytes", "time_us", "low_us", "high_us", "basis"]
    assert table["time_us"].to_numpy() == pytest.approx(true_us(sizes, 2, 4), rel=0.005)
    assert list(table["basis"] == "measured range") == [False, True, True, True, False]
    width = table["high_us"] / table["low_us"]
    assert width[4] > 1.05 * width[3]


@pytest.mark.parametrize("nodes", [4, 32])
def test_another_node_count_is_scaled_from_the_same_links(model, nodes):
    table = model.predict("all_reduce", nodes=nodes, gpus_per_node=4, size_bytes=SIZES)
    assert table["time_us"].to_numpy() == pytest.approx(true_us(SIZES, nodes, 4), rel=0.01)
    assert set(table["basis"]) == {"another topology"}


def test_other_gpus_per_node_are_less_sure_than_other_node_counts(model):
    near, far = (
        model.predict("all_reduce", nodes=n, gpus_per_node=g, size_bytes="1G").iloc[0]
        for n, g in ((4, 4), (2, 8))
    )
    assert far["high_us"] / far["low_us"] > 2 * near["high_us"] / near["low_us"]


@settings(max_examples=40)
@given(st.integers(2, 4096), st.integers(1, 16), st.lists(st.integers(1, 2**50), min_size=1))
def test_answers_are_ordered_and_never_fall_with_size(model, nodes, gpus, sizes):
    table = model.predict("all_reduce", nodes=nodes, gpus_per_node=gpus, size_bytes=sorted(sizes))
    assert (table["low_us"] > 0).all() and np.isfinite(table["high_us"]).all()
    assert (table["low_us"] <= table["time_us"]).all()
    assert (table["time_us"] <= table["high_us"]).all()
    assert (table["time_us"].pct_change().dropna() > -1e-3).all()


@settings(max_examples=50)
@given(st.lists(st.tuples(st.integers(1, 2**40), st.floats(0.1, 1e8)), min_size=4, max_size=90))
def test_the_piecewise_model_falls_only_at_a_switch_whatever_the_rows(pairs):
    sizes, times = np.array(sorted([*pairs, (2**41, 5.0)]), float).T
    medians = pd.Series(times).groupby(sizes).median()
    steps = [medians.index[after] for after, _ in switches(list(medians.index), list(medians))]
    for stiffness in (0.003, 10):
        values = piecewise(sizes, times, sizes, stiffness)
        falls = sizes[1:][np.diff(values) < -1e-9 * values[1:]]
        assert (values > 0).all() and set(falls) <= set(steps)
    assert min(tail(sizes, times)) >= 0


def test_slow_rows_do_not_move_the_curve(tmp_path):
    sizes = 2 ** np.arange(8, 30)
    table = rows(sizes=sizes)
    table.loc[[0, 6, 15], "time_us"] *= [500, 8, 3]
    answer = fitted(tmp_path, table).predict(
        "all_reduce", nodes=2, gpus_per_node=4, size_bytes=sizes
    )
    assert answer["time_us"].to_numpy() == pytest.approx(true_us(sizes, 2, 4), rel=0.03)


def test_a_few_sizes_keep_a_switch_to_a_faster_protocol(tmp_path):
    sizes = 2 ** np.arange(8, 30)
    times = true_us(sizes, 2, 4) * np.where(sizes > 2**20, 0.15, 1)
    answer = fitted(tmp_path, rows(sizes=sizes, time_us=times)).predict(
        "all_reduce", nodes=2, gpus_per_node=4, size_bytes=sizes
    )
    assert answer["time_us"].to_numpy() == pytest.approx(times, rel=0.01)


def test_dense_samples_reveal_a_faster_protocol_and_the_noise(tmp_path):
    random = np.random.default_rng(0)

    def measure(count):
        sizes = random.integers(2**20, 2**26, count)
        times = true_us(sizes, 2, 4) * np.where(sizes > 2**25, 0.5, 1)
        return rows(sizes=sizes, time_us=times * random.lognormal(0, 0.02, count))

    model, fresh = fitted(tmp_path, measure(500)), measure(3000)
    assert model.curves["model"][0] != "piecewise"  # Which cannot fall.
    answer = model.predict("all_reduce", nodes=2, gpus_per_node=4, size_bytes=fresh["size_bytes"])
    assert (answer["time_us"] / fresh["time_us"] - 1).abs().mean() < 0.03
    assert 0.85 < fresh["time_us"].between(answer["low_us"], answer["high_us"]).mean() < 0.95
    far = model.predict("all_reduce", nodes=2, gpus_per_node=4, size_bytes=2**28)["time_us"][0]
    assert far == pytest.approx(true_us(2**28, 2, 4) / 2, rel=0.1)


def test_adaptive_sizes_that_agree_by_chance_still_give_a_90_percent_interval():
    random, sizes, covered = np.random.default_rng(1), np.arange(320, 2049) * 2.0**17, []
    for _ in range(8):
        # As on real links: mostly within a percent, with a long tail.
        times = true_us(sizes, 2, 4) * np.exp(0.008 * random.standard_t(3, len(sizes)))
        seen = adaptively(pd.Series(sizes), pd.Series(times), 32, 2).to_numpy()
        curve, _ = fit_curve(Key("X100", "all_reduce", "fp16", 2, 4), sizes[seen], times[seen])
        _, low, high = curve.estimate(sizes[~seen])
        covered.append(np.mean((low <= times[~seen]) & (times[~seen] <= high)))
    assert 0.88 < np.mean(covered) < 0.97


def test_a_faster_protocol_is_allowed_for_until_each_ranks_share_is_large(tmp_path):
    model = fitted(tmp_path, rows(2, 4), rows(128, 4))  # Up to 32 MiB a rank, and 0.5 MiB.
    few, many = (
        model.predict("all_reduce", nodes=nodes, gpus_per_node=4, size_bytes="1G").iloc[0]
        for nodes in (2, 128)
    )
    assert few["low_us"] > 0.85 * few["time_us"]
    assert many["low_us"] < 0.6 * many["time_us"] and many["high_us"] < 1.1 * many["time_us"]


def test_a_long_table_is_fitted_on_a_part_that_keeps_its_ends_and_its_noise(tmp_path, monkeypatch):
    monkeypatch.setattr("overlapse.latency.fit._MOST_ROWS", 500)
    sizes, said = np.r_[2 ** np.arange(8, 20), np.arange(1, 4001) * 2**20], []
    times = true_us(sizes, 2, 4) * np.random.default_rng(0).lognormal(0, 0.02, len(sizes))
    rows(sizes=sizes, time_us=times).to_csv(tmp_path / "times.csv", index=False)
    model = fit_latency(tmp_path / "times.csv", progress=said.append)
    assert [line.split()[0] for line in said[:3]] == ["Reading", "Checking", "Fitting"]
    assert "fitting 500 of its 4,012 rows" in said[3]
    assert list(model.curves.loc[0, ["rows", "min_bytes", "max_bytes"]]) == [4012, 256, sizes[-1]]
    answer = model.predict("all_reduce", nodes=2, gpus_per_node=4, size_bytes=sizes)
    assert answer["time_us"].to_numpy() == pytest.approx(true_us(sizes, 2, 4), rel=0.06)
    assert 0.86 < pd.Series(times).between(answer["low_us"], answer["high_us"]).mean() < 0.95


def test_sizes_that_show_no_bandwidth_leave_the_interval_open(tmp_path):
    with pytest.warns(UserWarning, match="up to 256 B, show no bandwidth"):
        model = fitted(tmp_path, rows(sizes=2 ** np.arange(3, 9), time_us=30.0))
    answer = model.predict("all_reduce", nodes=2, gpus_per_node=4, size_bytes="1G")
    assert answer["low_us"][0] < true_us(2**30, 2, 4) < answer["high_us"][0]


def test_large_sizes_close_together_leave_the_latency_open(tmp_path):
    sizes = np.linspace(100e6, 101e6, 5).astype(int)
    times = true_us(sizes, 2, 4) * [1.004, 1.003, 1, 0.999, 0.998]
    answer = fitted(tmp_path, rows(sizes=sizes, time_us=times)).predict(
        "all_reduce", nodes=2, gpus_per_node=4, size_bytes=1024
    )
    assert answer["low_us"][0] < true_us(1024, 2, 4) < answer["high_us"][0]


def test_one_slow_timing_among_few_leaves_the_interval_of_its_own_order(tmp_path):
    table = rows()
    table["time_us"] *= np.random.default_rng(0).lognormal(0, 0.01, len(table))
    table.loc[3, "time_us"] *= 3
    answer = fitted(tmp_path, table).predict(
        "all_reduce", nodes=2, gpus_per_node=4, size_bytes=SIZES
    )
    assert 1.5 < (answer["high_us"] / answer["time_us"]).max() < 10


def test_a_slow_last_timing_is_named_since_larger_sizes_rest_on_it(tmp_path):
    table = rows(sizes=2 ** np.arange(10, 28))
    table.loc[17, "time_us"] *= 10
    with pytest.warns(UserWarning, match="the time at 128 MiB is 10.0 times"):
        fitted(tmp_path, table)


def test_the_measurement_to_take_is_never_too_small_to_fit(model):
    for size, advice in ((4, "per node, with"), ("1G", "per node, at sizes up to 1 GiB, with")):
        with pytest.raises(OverlapseError, match=advice):
            model.predict("all_reduce", nodes=1, gpus_per_node=4, size_bytes=size)


def test_impossible_rows_and_other_conditions_are_left_out_and_named(tmp_path):
    table = rows(setting="default")
    table.loc[9, "time_us"] = 50
    forced = rows(setting="Tree/LL", time_us=9e5)
    with pytest.warns(UserWarning) as caught:
        model = fitted(tmp_path, table, forced, rows(1, 1, time_us=5), rows(4, 4, SIZES[:2]))
    said = "\n".join(str(warning.message) for warning in caught)
    for cause in ("over 1000 GB/s", "one rank", "needs 4 sizes", "setting, default is fitted"):
        assert cause in said
    assert list(model.flagged.query("nodes == 2")["size_bytes"]) == [2**28]
    answer = model.predict("all_reduce", nodes=2, gpus_per_node=4, size_bytes=2**28)
    assert answer["time_us"][0] == pytest.approx(true_us(2**28, 2, 4), rel=0.01)


def test_the_logs_of_a_sweep_are_passed_over(tmp_path):
    rows().to_csv(tmp_path / "times.csv", index=False)
    (tmp_path / "sampling_log").mkdir()
    (tmp_path / "sampling_log/part.txt").write_text("Kernel: allreduce_fp16")
    samples = gather(tmp_path)
    assert (len(samples.rows), samples.notes) == (len(SIZES), [])


def test_a_run_is_fitted_on_its_baseline(tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    for phase, table in (("baseline", rows()), ("contention", rows(stress="idle", time_us=9e5))):
        (tmp_path / phase).mkdir()
        table.to_csv(tmp_path / phase / "samples.csv", index=False)
    assert list(gather(tmp_path).rows["time_us"]) == pytest.approx(true_us(SIZES, 2, 4))


def test_a_run_at_each_rank_count_is_one_machine_and_precisions_stay_apart(tmp_path):
    model = fitted(
        tmp_path,
        rows(2, 4, hardware="8 x NVIDIA X100", device_name="NVIDIA X100"),
        rows(4, 4, hardware="16 x NVIDIA X100", gpu="NVIDIA X100", dtype="fp32"),
    )
    assert set(model.curves["gpu"]) == {"NVIDIAX100"}
    assert (
        "fp32"
        in model.predict("all_reduce", nodes=4, gpus_per_node=4, size_bytes=1024).attrs["from"][0]
    )
    with pytest.raises(OverlapseError, match="fp16, fp32; say which with --dtype"):
        model.predict("all_reduce", nodes=8, gpus_per_node=4, size_bytes=1024)
    chosen = model.predict(
        "all_reduce", nodes=8, gpus_per_node=4, size_bytes=1024, dtype="half", gpu="NVIDIA X100"
    )
    assert "fp16" in chosen.attrs["from"][0]


ASK = "--collective all_reduce --nodes 2 --gpus-per-node 4 --bytes 1M"


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--nodes 1", "Measure all_reduce on 1 node with 4 GPUs per node"),
        ("--collective all_gather", "Measure all_gather on 2 nodes"),
        ("--collective sum", "unknown collective 'sum'"),
        ("--nodes 0", "nodes must be a whole number"),
        ("--nodes 1 --gpus-per-node 1", "communicates nothing"),
        ("--bytes 0", "whole number of bytes"),
        ("--bytes 4MB", "1000s or 1024s"),
        ("--bytes 99999999999999999999T", "whole number of bytes"),
        ("--dtype fp32", "choose from fp16"),
        ("--gpu B200", "choose from X100"),
    ],
)
def test_a_question_with_no_answer_is_refused(saved, capsys, more, message):
    assert main(["predict", str(saved), *ASK.split(), *more.split()]) == 2
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out


@pytest.mark.parametrize("sizes", [[1.5], [float("nan")], [-1], [[1, 2]], [[1], 2], [None], True])
def test_bad_sizes_are_refused(model, sizes):
    with pytest.raises(OverlapseError, match="size"):
        model.predict("all_reduce", nodes=2, gpus_per_node=4, size_bytes=sizes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stored: stored.update(format=2), "has format 2"),
        (lambda stored: stored.pop("kind"), "is not a latency model"),
        (lambda stored: stored["curves"].clear(), "damaged"),
        (lambda stored: stored["curves"][0]["times"].pop(), "unequal length"),
        (lambda stored: stored["curves"][0]["sizes"].reverse(), "do not rise"),
        (lambda stored: stored["curves"][0].update(latency_us=-1), "damaged"),
    ],
)
def test_a_damaged_or_newer_model_is_refused(saved, tmp_path, change, message):
    change(stored := json.loads(saved.read_text()))
    (tmp_path / "model.json").write_text(json.dumps(stored))
    with pytest.raises(OverlapseError, match=message):
        LatencyModel.load(tmp_path / "model.json")


def test_predict_prints_only_csv_and_loads_nothing_heavy(saved, model):
    script = "import sys; from overlapse.cli import main; main(sys.argv[1:]); "
    script += "print(*sys.modules, file=sys.stderr)"
    command = [sys.executable, "-c", script, "predict", saved, *ASK.split(), "8G", "--csv"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    expected = model.predict("all_reduce", nodes=2, gpus_per_node=4, size_bytes=["1M", "8G"])
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(done.stdout)), expected)
    assert not {"torch", "matplotlib", "sklearn", "xgboost"} & set(done.stderr.split())


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="needs the published tables in ../shared/data")
def test_two_published_node_counts_predict_a_third():
    stem = "NVIDIAA100-SXM4-80GB_allgather_large_fp16"
    folder = PUBLISHED / "estimate-train-time/regressors/Perlmutter/nccl"
    truth = pd.read_csv(folder / f"{stem}_8_1.csv")
    model = fit_latency([folder / f"{stem}_2_1.csv", folder / f"{stem}_4_1.csv"])
    answer = model.predict(
        "all_gather", nodes=8, gpus_per_node=1, size_bytes=truth["shape"] * 2 * 8
    )
    assert (answer["time_us"] / truth["dur(us)"] - 1).abs().mean() < 0.05


def test_fitting_in_threads_leaves_the_callers_warning_filters_alone(tmp_path, recwarn):
    sizes = np.arange(1, 201) * 2**16
    pd.concat([rows(nodes, sizes=sizes) for nodes in (1, 2, 3, 4)]).to_csv(tmp_path / "a.csv")
    importlib.import_module("overlapse.latency.fit")  # SciPy adds filters as it loads.
    before, interval = list(warnings.filters), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        fit_latency(tmp_path / "a.csv", threads=4)
    finally:
        sys.setswitchinterval(interval)
    assert warnings.filters == before and not recwarn.list
