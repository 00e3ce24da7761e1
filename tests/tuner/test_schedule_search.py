"""The search over knobs and its memory guard, on step times and memory that come from formulas."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelled_job import MIB, Job
from overlapse import Policy, Rule, Setting
from overlapse.tuner.online.director import Director
from overlapse.tuner.online.memory import Headroom
from overlapse.tuner.online.messages import News
from overlapse.tuner.online.observed import Observed
from overlapse.tuner.search.schedules import Offer, Survey

GIB = 2**30
OFFERS = {
    "fsdp_hold_units": Offer([8], [n * GIB for n in range(1, 9)], 0),
    "reduce_once": Offer([1], [4 * GIB], 0),
    "fsdp_prefetch": Offer([2], [GIB, 2 * GIB], 0),
}


class Schedule:
    """Each held unit saves 2% of a 100 ms step, reducing once 10%, and prefetching costs 3%."""

    passes, between_steps, on_cpu, why = 0, True, False, ""

    def __init__(self, free_gib):
        self.free_gib, self.knobs, self.most_bytes = free_gib, {}, 0

    def factor(self):
        held, once = self.knobs.get("fsdp_hold_units", 0), "reduce_once" in self.knobs
        return (
            10 * (1 - 0.02 * held) * (1 - 0.1 * once) * (1 + 0.03 * ("fsdp_prefetch" in self.knobs))
        )

    def use(self, policy, *_):
        self.knobs = dict(policy.knobs)
        self.most_bytes = max(self.most_bytes, self.survey().memory_bytes(self.knobs))

    def survey(self):
        return Survey(4, refusals={"all": self.why}) if self.why else Survey(4, OFFERS)

    def headroom(self):
        return Headroom(self.free_gib * GIB, self.free_gib * GIB)

    def refusal(self):
        return self.why * bool(self.knobs)

    def collectives(self):
        return 0

    def take_pauses(self):
        return []

    def end_step(self):
        pass

    observe = stop_observing = end_step


def tuned(plugin_path, free_gib=60, **options):
    return Job(plugin_path, schedule=Schedule(free_gib), noise=0.005, lag=1, budget=None, **options)


@pytest.mark.parametrize("seed", range(3))
def test_knobs_and_channels_are_found_within_200_steps_and_the_gain_is_true(plugin_path, seed):
    with tuned(plugin_path, seed=seed) as job:
        job.model = {"best": 8}
        answers = job.run(260)
    assert job.events == ["search", "adopt", "advice"]
    assert job.decisions[1][0] <= 200
    assert job.schedule.knobs == {"fsdp_hold_units": 8}
    assert answers[0].channels == 8
    adopted, advice = job.figures[1:]
    assert adopted["speedup"].value == pytest.approx(job.true_ms[0] / job.true_ms[-1], abs=0.02)
    assert adopted["default_ms"] == pytest.approx(job.true_ms[0], rel=0.02)
    assert adopted["memory_bytes"] == 8 * GIB
    assert advice["speedup"].value == pytest.approx(1 / 0.9, abs=0.02)
    assert "95% interval" in job.decisions[2][2]


@pytest.mark.parametrize("allowed", [False, True])
def test_gradients_are_reduced_once_only_if_that_is_allowed(plugin_path, allowed):
    with tuned(plugin_path, reduce_once=allowed) as job:
        job.run(260)
    assert any("reduce_once=1" in block["policy"] for block in job.blocks) == allowed
    assert ("reduce_once" in job.schedule.knobs) == allowed


def test_as_many_units_are_held_as_fit_in_half_the_headroom(plugin_path):
    with tuned(plugin_path, free_gib=6) as job:
        job.run(260)
    assert job.schedule.knobs == {"fsdp_hold_units": 3}
    assert job.schedule.most_bytes == 3 * GIB
    assert "cut from 8 to 3, since the job has too little free memory" in job.decisions[0][2]


def test_a_full_job_gets_channels_and_no_knob_or_other_algorithm(plugin_path):
    with tuned(plugin_path, free_gib=-1) as job:
        answers = job.run(260)
    assert answers[0].channels == 4
    assert job.schedule.most_bytes == 0
    assert not any("/" in block["policy"] for block in job.blocks)


@pytest.mark.parametrize("when", [12, 60, 130, 300])
@pytest.mark.parametrize("left", [-1, 4])
def test_memory_is_given_back_whenever_headroom_shrinks(plugin_path, when, left):
    with tuned(plugin_path) as job:
        job.run(when)
        job.schedule.free_gib = left
        job.run(25)
        job.schedule.most_bytes = 0
        job.run(300)
    assert job.schedule.most_bytes <= max(0, left) * GIB
    assert job.session.plan.stage == "settled"


def test_knobs_that_become_unsafe_are_undone(plugin_path):
    with tuned(plugin_path) as job:
        job.run(260)
        job.schedule.why = "the job uses torch.compile"
        job.run(300)
    assert job.schedule.knobs == {}
    assert any("left alone, since the job uses torch.compile" in d[2] for d in job.decisions)


def test_apply_waits_for_the_observed_steps_and_keeps_the_same_guards(plugin_path):
    rule = Rule(collective="all_reduce", setting=Setting(algorithm="tree", channels=4))
    policy = Policy([rule], knobs={"fsdp_hold_units": 8, "ddp_bucket_mb": 50})
    with tuned(plugin_path, start=policy, director=Director) as job:
        assert (job.run(7)[0].algorithm, job.schedule.knobs) == ("ring", {})
        assert (job.run(30)[0].algorithm, job.schedule.knobs) == ("tree", {"fsdp_hold_units": 8})
        job.schedule.free_gib = 4
        job.run(25)
    assert job.schedule.knobs == {"fsdp_hold_units": 2}
    assert job.events == ["note", "apply", "revert"]
    assert "ddp_bucket_mb is left alone, since it does not apply" in job.decisions[0][2]


def test_ranks_that_differ_get_no_knob_and_the_fullest_counts():
    job = Observed(Policy(), channels_only=False)
    rooms = (Headroom(9 * GIB, MIB), Headroom(GIB, 5 * GIB))
    job.hear([News(survey=Survey(n, OFFERS), headroom=rooms[n - 3], passes=n) for n in (3, 4)])
    assert (job.survey.offers, job.headroom, job.level) == ({}, (GIB, MIB), False)
    assert "the ranks differ" in job.left_out({"reduce_once": 1})[0]


@given(st.dictionaries(st.sampled_from(list(OFFERS)), st.integers(1, 20)), st.integers(-2, 16))
def test_what_is_fitted_fits_and_is_cut_only_for_want_of_room(knobs, room_gib):
    survey = Survey(4, OFFERS)
    fitted = survey.fitted(knobs, room_gib * GIB, 0)
    assert survey.memory_bytes(fitted) <= max(0, room_gib) * GIB
    assert all(value <= knobs[name] for name, value in fitted.items())
    assert fitted == knobs or survey.memory_bytes(knobs) > room_gib * GIB
