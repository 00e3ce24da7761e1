"""Intervals, and how often they call a win on noise like a real machine's."""

import math
import random
import re

import pandas as pd
import pytest

from overlapse.benchmarks.stalls import stall_limit, stalled
from overlapse.core.stats import paired_ratio, t_critical
from overlapse.ranks.blocks import shuffled
from overlapse.results.pairs import by_block, communication_cost, held_out_best, ratio

TRIALS = 1000


def noise(chance):
    """Factors on successive steps: a clock ramp, a slow wave, correlated jitter and rare stalls."""
    ramp, phase, jitter, step = chance.uniform(0, 0.5), chance.uniform(0, 7), 0.0, 0
    while True:
        step, jitter = step + 1, 0.95 * jitter + chance.gauss(0, 0.01)
        stall = 0.5 if chance.random() < 0.01 else 0
        yield math.exp(ramp * 0.995**step + 0.05 * math.sin(phase + step / 60) + jitter + stall)


def measure(costs, trial, *, blocks=16, steps=10, order=shuffled):
    factors, times = noise(random.Random(trial)), {name: [] for name in costs}
    for block in range(blocks):
        for name in order(list(costs), trial, f"block {block}"):
            times[name].append(costs[name] * sum(next(factors) for _ in range(steps)) / steps)
    return times


def speedups(true_speedup, **how):
    runs = (measure({"default": true_speedup, "tuned": 1}, n, **how) for n in range(TRIALS))
    return [paired_ratio(times["default"], times["tuned"]) for times in runs]


def share(flags):
    flags = list(flags)
    return sum(flags) / len(flags)


@pytest.mark.parametrize("blocks", [4, 16])
def test_false_wins_stay_under_five_percent(blocks):
    assert share(ratio.wins for ratio in speedups(1, blocks=blocks)) <= 0.05


def test_the_same_noise_fools_a_fixed_order():
    ratios = speedups(1, order=lambda names, *_: names)
    assert share(ratio.wins for ratio in ratios) > 0.05


def test_a_real_win_is_found_and_its_interval_holds_the_truth():
    ratios = speedups(1.05)
    assert share(ratio.wins for ratio in ratios) > 0.95
    assert 0.93 < share(ratio.low < 1.05 < ratio.high for ratio in ratios) < 0.97


def test_the_luckiest_of_many_equal_settings_is_no_win():
    costs = dict.fromkeys(["default", *"abcdefghijklmno"], 1)
    tables = (pd.DataFrame(measure(costs, n, blocks=8, steps=4)) for n in range(TRIALS))
    assert share(held_out_best(table)[1].wins for table in tables) <= 0.05


def stalling(costs, trial):
    """Short timings on an idle GPU: steady, but one in twenty takes up to ten times as long."""
    chance = random.Random(trial)

    def factor():
        return chance.gauss(1, 0.01) * (chance.uniform(1, 10) if chance.random() < 0.05 else 1)

    return pd.DataFrame(
        {name: [cost * factor() for _ in range(16)] for name, cost in costs.items()}
    )


def as_samples(times):
    rows = times.rename_axis("block").reset_index().melt("block", None, "setting", "time_us")
    return rows.assign(collective="all_reduce", size_bytes=1024)


def without_stalls(times):
    samples = as_samples(times)
    return by_block(samples[~stalled(samples)], "setting", "time_us").sort_index()


def test_stalls_in_half_of_the_blocks_are_found():
    samples = as_samples(pd.DataFrame({"default": [27, 27.1, 10, 10.1], "a": [7, 7.1, 7, 7]}))
    assert list(samples[stalled(samples)]["time_us"]) == [27, 27.1]


@pytest.mark.parametrize("scatter", [0.002, 0.02, 0.1])
def test_a_machines_own_scatter_is_not_taken_for_stalls(scatter):
    chance = random.Random(0)
    times = {name: [chance.gauss(1, scatter) for _ in range(16)] for name in range(20)}
    samples = as_samples(pd.DataFrame(times))
    assert 1 + 4 * scatter < stall_limit(samples) <= 1.5
    assert not stalled(samples).any()


def test_two_blocks_far_apart_bound_nothing():
    ratio = paired_ratio([3.8, 1.4], [1, 1], confidence=1 - 0.05 / 123)
    assert (ratio.low, ratio.high, ratio.wins) == (0, math.inf, False)


@pytest.mark.slow
def test_leaving_out_stalls_uncovers_a_real_win_and_adds_no_false_one():
    real = [stalling({"default": 1.2, "a": 1}, n) for n in range(300)]
    assert share(held_out_best(times)[1].wins for times in real) < 0.6
    assert share(held_out_best(without_stalls(times))[1].wins for times in real) > 0.95
    equal = (stalling(dict.fromkeys(["default", *"abcd"], 1), n) for n in range(300))
    assert share(held_out_best(without_stalls(times))[1].wins for times in equal) <= 0.05


def test_times_with_no_block_in_common_prove_nothing():
    assert not ratio(pd.DataFrame({"a": [9, None], "b": [None, 1]}), "a", "b").wins


def test_the_default_against_itself_is_no_win():
    times = measure({"default": 1}, 0)["default"]
    ratio = paired_ratio(times, times)
    assert (ratio.value, ratio.low, ratio.high, ratio.wins) == (1, 1, 1, False)


def test_one_block_proves_nothing():
    ratio = paired_ratio([2.0], [1.0])
    assert (ratio.value, ratio.wins) == (2, False)


def test_an_interval_worked_by_hand():
    ratio = paired_ratio([math.exp(0.1), math.exp(0.2), math.exp(0.3)], [1, 1, 1])
    margin = 4.3027 * 0.1 / math.sqrt(3)
    expected = [math.exp(0.2 + side * margin) for side in (-1, 0, 1)]
    assert [ratio.low, ratio.value, ratio.high] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("freedom", "confidence", "expected"),
    [
        (1, 0.95, 12.706),
        (2, 0.95, 4.303),
        (15, 0.95, 2.131),
        (120, 0.95, 1.980),
        (7, 0.99, 3.499),
        (1, 0.9999, 6366.2),
    ],
)
def test_critical_values_match_the_tables(freedom, confidence, expected):
    assert t_critical(freedom, confidence) == pytest.approx(expected, rel=1e-3)


def test_the_cost_of_communication_follows_the_paired_blocks_under_a_drift():
    default = [80, 81, 82, 90, 95]
    alone = [78, 72, 81.5, 81, 86]  # Its median is only 1 ms below the default's.
    times = pd.DataFrame({"default": default * 4, "compute alone": alone * 4})
    text = communication_cost(times)
    cost_ms, step_ms, _, ratio = map(float, re.findall(r"\d+\.?\d*", text)[:4])
    assert step_ms / (step_ms - cost_ms) == pytest.approx(ratio, abs=1e-3)
    assert ratio > 1.06
