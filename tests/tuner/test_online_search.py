"""The online tuner's decisions, on step times whose best policy is known."""

import math
import random
import statistics
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelled_job import MIB, Job
from overlapse import Policy, Rule, Setting
from overlapse.tuner.search.evidence import Budget, Round, Standings
from overlapse.tuner.search.space import Buckets
from overlapse.tuner.search.strategies import Outcome, confirm, race, win_so_far

TRIALS = ("channels", "refine", "epsilon-greedy", "confirm")


def channels(count):
    return Policy([Rule(collective="all_reduce", setting=Setting(channels=count))])


@pytest.mark.parametrize("lag", [0, 40])
@pytest.mark.parametrize("best", [2, 6, 12])
def test_finds_few_channels_for_hidden_calls_and_spares_the_last(plugin_path, best, lag):
    with Job(plugin_path, lag=lag, noise=0.005) as job:
        job.model = {"best": best, "gain": 0.3}
        answers = job.run(560)
    assert [answer.channels for answer in answers] == [best] * 5 + [0]
    assert job.events == ["search", "adopt"]
    assert job.decisions[-1][0] <= 500


@pytest.mark.parametrize("strategy", ["elimination", "epsilon-greedy"])
@pytest.mark.parametrize(("budget", "lag"), [(60, 0), (60, 45), (200, 10), (500, 45)])
def test_trials_stay_within_the_budget(plugin_path, strategy, budget, lag):
    with Job(plugin_path, budget=budget, lag=lag, noise=0.1, strategy=strategy) as job:
        job.run(budget + 200)
    trials = [block for block in job.blocks if block["stage"] in TRIALS]
    assert max((block["step"] + block["steps"] for block in trials), default=0) <= budget
    assert trials or budget < 2 * lag  # The first times come too late for a trial.
    assert job.session.plan.stage == "settled"


def test_loses_less_time_than_epsilon_greedy(plugin_path):
    def total_ms(strategy):
        with Job(plugin_path, strategy=strategy) as job:
            job.model = {"best": 8}
            job.run(500)
        return sum(job.true_ms)

    assert total_ms("elimination") < 0.95 * total_ms("epsilon-greedy")


def test_keeps_the_default_when_nothing_is_better(plugin_path):
    with Job(plugin_path) as job:
        job.model = {"best": 32, "gain": 0}
        answers = job.run(520)
    assert job.events == ["search", "keep"]
    assert {answer.channels for answer in answers} == {0}


def test_confirmation_holds_false_wins_under_5_percent_on_drifting_noise():
    chance, wins, trials = random.Random(0), 0, 500
    for _ in range(trials):
        outcome, drift = Outcome(confirm(channels(4), 30, 3)), 0.0
        for round_ in outcome:
            round_.times = {}
            for policy in chance.sample(round_.policies, 2):
                drift = 0.9 * drift + chance.gauss(0.002, 0.02)
                round_.times[policy] = math.exp(drift + chance.gauss(0, 0.01))
        wins += outcome.result.wins
    assert wins <= 0.05 * trials


def cut_short(job, pairs):
    """Run until the confirmation, which noise keeps from ending, has timed that many pairs."""
    while sum(block["stage"] == "confirm" for block in job.blocks) < 2 * pairs:
        job.run(1)
    assert job.events == ["search"]


@pytest.mark.parametrize(("pairs", "events"), [(3, ["end"]), (4, ["adopt", "end"])])
def test_a_job_that_ends_in_its_confirmation_keeps_a_plain_win(plugin_path, pairs, events):
    with Job(plugin_path, noise=0.06) as job:
        job.model = {"gain": 1}
        cut_short(job, pairs)
        job.session.close()
    assert job.events == ["search", *events]
    assert bool(job.director.incumbent.rules) == ("adopt" in events)


def test_a_job_that_fails_in_its_confirmation_adopts_nothing(plugin_path):
    with Job(plugin_path, noise=0.06) as job, pytest.raises(MemoryError):
        job.model = {"gain": 1}
        cut_short(job, 4)
        try:
            raise MemoryError
        finally:
            job.session.close()
    assert job.events == ["search", "end"]


def test_a_confirmation_that_is_cut_short_holds_false_wins_under_5_percent():
    chance, policy, wins = random.Random(0), channels(4), 0
    for _ in range(500):
        rounds = [Round("confirm", [Policy(), policy], 3) for _ in range(chance.randint(4, 10))]
        for round_ in rounds:
            round_.times = {one: math.exp(chance.gauss(0, 0.05)) for one in round_.policies}
        wins += bool(win_so_far(rounds, policy))
    assert wins <= 25


def test_checkpoints_and_evaluations_are_left_out(plugin_path):
    with Job(plugin_path, noise=0.005) as job:
        for _ in range(20):
            job.run(25, stall_ms=lambda step: 500 * (step % 17 == 16))
            job.communicator.call("all_gather", 64 * MIB)
            job.device.run(3)
    times = [block["step_ms"] for block in job.blocks if block["policy"] == "default"]
    assert max(filter(None, times)) < 1.05 * statistics.median(filter(None, times))
    assert job.events == ["search", "adopt"]


def test_the_first_use_of_an_algorithm_is_not_timed(plugin_path):
    with Job(plugin_path, noise=0.005) as job:
        job.run(500)
    searched = [block for block in job.blocks if block["stage"] == "refine"]
    tree = [block["steps"] for block in searched if "tree/simple" in block["policy"]]
    assert tree[0] == 4
    assert set(tree[1:]) <= {3}


def test_other_collectives_bring_back_the_default_and_a_new_search(plugin_path):
    with Job(plugin_path, budget=300, recheck=100, noise=0.005) as job:
        job.run(320)
        job.sizes, job.model = [64 * MIB] * 4, {"best": 12, "gain": 0.3}
        job.run(450)
    events = [event for event in job.events if event != "recheck"]
    assert events == ["search", "adopt", "revert", "search", "adopt"]
    assert job.director.incumbent.rules[-1].setting == Setting(channels=12)


def test_a_winner_that_starts_to_lose_is_dropped(plugin_path):
    with Job(plugin_path, budget=300, recheck=200, searches=1, noise=0.005) as job:
        job.run(700)
        assert "recheck" in job.events
        assert job.director.incumbent.rules
        job.model = {"best": 4.6, "gain": 0}
        answers = job.run(400)
    assert job.events[-2:] == ["revert", "note"]
    assert {answer.channels for answer in answers} == {0}


def test_a_much_slower_step_is_judged_without_waiting_for_a_recheck(plugin_path):
    with Job(plugin_path, budget=200, recheck=0, searches=1, noise=0.005) as job:
        job.run(3400)
        job.model = {"best": 16, "gain": 0}
        job.run(3400)
    assert "revert" in job.events
    assert job.director.incumbent == Policy()


@pytest.mark.parametrize(("count", "events"), [(4, ["adopt"]), (1, ["revert", "search", "adopt"])])
def test_a_starting_policy_is_kept_only_if_it_wins(plugin_path, count, events):
    with Job(plugin_path, start=channels(count)) as job:
        assert job.run(1)[0].channels == count
        job.run(520)
    assert job.events == events


def test_set_up_calls_that_would_shift_positions_rule_them_out(plugin_path):
    with Job(plugin_path, noise=0.005) as job:
        job.communicator.call("all_reduce", 4 * MIB)
        job.run(500)
    assert job.director.incumbent.rules
    assert not any(rule.position for rule in job.director.incumbent.rules)


def test_steps_of_changing_size_are_still_tuned(plugin_path):
    chance = random.Random(0)
    with Job(plugin_path, noise=0.005) as job:
        for _ in range(520):
            job.sizes = [4 * MIB] * chance.randrange(6, 30)
            job.run(1)
    assert job.events == ["search", "adopt"]


@given(st.lists(st.floats(1, 3), min_size=2, max_size=12), st.randoms(use_true_random=False))
def test_standings_recover_costs_from_a_chain_of_drifting_rounds(costs, chance):
    policies, rounds = [channels(n + 1) for n in range(len(costs))], []
    for pair in pairwise(zip(policies, costs, strict=True)):
        drift = chance.uniform(1, 2)
        rounds.append(Round("", [], 1, {policy: cost * drift for policy, cost in pair}))
    fitted = Standings(rounds).cost
    ratios = [math.exp(fitted[policy] - fitted[policies[0]]) for policy in policies]
    assert ratios == pytest.approx([cost / costs[0] for cost in costs], rel=1e-3)


def test_a_policy_that_causes_stalls_is_not_adopted(plugin_path):
    with Job(plugin_path, noise=0.005) as job:
        job.run(520, lambda step: 15 * (step % 3 == 0 and job.session.plan.policy != Policy()))
    assert job.events == ["search", "keep"]


def test_a_new_judgement_after_a_long_quiet_gets_the_whole_budget(plugin_path):
    with Job(plugin_path, lag=2, recheck=0, noise=0.02) as job:
        job.model = {"gain": 0.05}
        job.run(4000)
        job.run(4500, lambda step: 5)
    assert job.events == ["search", "adopt", "note", "adopt"]
    assert job.decisions[3][0] - job.decisions[2][0] >= 6 * 2 * 3


def test_channels_only_forces_no_algorithm_or_protocol(plugin_path):
    with Job(plugin_path, channels_only=True) as job:
        job.run(500)
    assert job.events == ["search", "adopt"]
    assert not any("/" in block["policy"] for block in job.blocks)


def test_a_trial_lapses_when_the_steps_end_and_the_collectives_go_on(plugin_path):
    with Job(plugin_path) as job:
        while job.session.plan.policy == Policy():
            job.run(1)
        later = [job.communicator.call("all_reduce", 4 * MIB).channels for _ in range(200)]
    assert later[0] > 0
    assert not any(later[4 * 3 * 6 :])


def test_on_cpu_one_noisy_step_does_not_put_the_best_bucket_out():
    def choice(seed):
        chance, budget = random.Random(seed), Budget(300)
        true_ms = {None: 64, 1: 59, 2: 55, 3: 51, 4: 45}
        outcome = Outcome(race(Buckets([1, 2, 3, 4]), budget, 300, 1))
        for round_ in outcome:
            round_.times = {
                p: true_ms[p.bucket_bytes] * chance.lognormvariate(0, 0.2) for p in round_.policies
            }
            budget.spent += len(round_.policies)
        return outcome.result.bucket_bytes

    assert sum(choice(seed) == 4 for seed in range(40)) >= 36
