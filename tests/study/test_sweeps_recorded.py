"""Tables, findings and figures of the recorded study, whose samples have a real GPU's faults."""

import json
import math
from types import SimpleNamespace

import pytest

from overlapse import Baseline, Contention, IterationProxy
from overlapse.benchmarks.stalls import CELL
from overlapse.core.files import read_lines
from overlapse.ranks.sampler import Cell, Sampler


@pytest.fixture(scope="module")
def baseline():
    return Baseline(from_run="example")


def test_a_loss_agrees_with_the_medians_in_spite_of_stalls(baseline):
    choices = baseline.table("choices")
    medians = baseline.table("summary").set_index(CELL).sort_index()["time_us"]
    for row in choices.itertuples():
        own = medians[row.collective, row.size_bytes]
        assert row.loss == pytest.approx(own["default"] / own[row.best], rel=0.03)
    assert [text for text in baseline.findings() if "count as stalls" in text]


def test_the_default_never_loses_to_the_setting_that_it_ran(baseline):
    summary = baseline.table("summary").set_index(CELL).sort_index()
    used = summary[["used_algorithm", "used_protocol", "used_channels"]].apply(tuple, axis=1)
    lost = baseline.table("choices").query("best != 'default'")
    assert len(lost)
    for row in lost.itertuples():
        own = used[row.collective, row.size_bytes]
        assert own["default"] != own[row.best]


def test_the_setting_that_the_default_ran_shows_no_speedup(baseline):
    summary = baseline.table("summary").query("status == 'ok'")
    same = [*CELL[:2], "used_algorithm", "used_protocol", "used_channels"]
    defaults = summary.query("setting == 'default'")[same].dropna()
    twins = summary.query("setting != 'default'").merge(defaults)
    assert twins["speedup"].count() > 100
    assert twins["speedup"].dropna().between(0.97, 1.02).all()


def test_a_setting_that_a_stall_left_with_few_calls_is_not_compared(tmp_path):
    file = Baseline(from_run="example", out=tmp_path).save() / "baseline/samples.jsonl"
    records, cell = read_lines(file), ("all_reduce", 2**18, "ring/ll")
    for row in (row for record in records for row in record["rows"] if "calls" in row):
        if tuple(map(row.get, CELL)) == cell:
            row |= {"calls": 3, "time_us": row["time_us"] / 2}
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    baseline = Baseline(from_run=tmp_path)
    assert math.isnan(baseline.table("summary").set_index(CELL)["speedup"].to_dict()[cell])
    (finding,) = [text for text in baseline.findings() if text.startswith("Not compared")]
    assert "default: ring/ll for all_reduce of 256 KiB. A stall" in finding


def test_a_lead_that_the_blocks_cannot_confirm_is_counted(baseline):
    doubtful = baseline.table("choices").query("loss > 1.05 and loss_low <= 1")
    assert len(doubtful)
    assert [text for text in baseline.findings() if f"At {len(doubtful)} more" in text]


def test_only_a_confirmed_loss_is_coloured(baseline):
    shades = baseline.figure("loss").axes[0].images[0].get_array()
    confirmed = baseline.table("choices").query("loss_low > 1")["loss"]
    assert len(confirmed) < (baseline.table("choices")["loss"] > 1).sum()
    assert sorted(shades[shades > 1].compressed()) == sorted(confirmed)


def test_a_small_message_that_takes_fewer_channels_is_not_called_unavailable(baseline):
    (finding,) = [text for text in baseline.findings() if "not timed" in text.lower()]
    assert "fewer channels than asked" in finding and "4ch up to" in finding


def test_a_stall_on_the_idle_device_hides_no_slowdown():
    contention = Contention(from_run="example")
    idle = contention.table("samples").query("stress == 'idle'").groupby(CELL)["time_us"]
    stalled = (idle.max() / idle.median()).loc[lambda ratios: ratios > 4].index
    rows = contention.table("summary").query("stress == 'high'").set_index(CELL).loc[stalled]
    assert len(rows)
    assert (rows["slowdown"] / (rows["time_us"] / rows["idle_us"])).median() > 0.97
    assert [text for text in contention.findings() if "count as stalls" in text]


def test_overlap_that_is_slower_than_no_overlap_is_pointed_out():
    proxy = IterationProxy(from_run="example")
    parts = proxy.table("parts").set_index("part")["step_ms"]
    assert parts["overlapped"] > parts["in series"]
    assert [text for text in proxy.findings() if text.startswith("Overlap does harm")]


def test_settings_too_slow_for_the_figure_are_counted():
    proxy = IterationProxy(from_run="example")
    axes, steps = proxy.figure("bandwidth-and-step").axes[0], proxy.table("settings")
    top = axes.get_ylim()[1]
    assert steps.set_index("setting")["step_ms"]["default"] < top < steps["step_ms"].max()
    assert f"{(steps['step_ms'] > top).sum()} slower" in axes.get_title("left")


@pytest.mark.parametrize(
    ("tries_us", "calls"), [([10], 40), ([600, 900, 700, 10], 40), ([900, 400, 800, 900], 10)]
)
def test_stalled_tries_do_not_shorten_a_cells_timings(tries_us, calls):
    tries = iter(tries_us)
    sampler = SimpleNamespace(rank=SimpleNamespace(slowest=list), time_us=lambda *_: next(tries))
    assert Sampler.calls_for(sampler, 4, Cell("all_reduce", 2**19), 40) == calls
