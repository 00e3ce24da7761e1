"""Over generated jobs, faults and losses of evidence, no innocent rank is ever a culprit."""

import random
from dataclasses import replace

import pytest
from made_dumps import Op, mesh

from overlapse.hangs import verdict
from overlapse.hangs.blame import blame
from overlapse.hangs.evidence import Job
from overlapse.hangs.flight_recorder import add_dump

FAULTS = ("stops", "skips", "adds", "swaps", "operation", "size", "dtype", "gpu", "network")


def any_job(chance):
    shape = chance.choice(
        [(1, 4, 1), (2, 2, 1), (4, 2, 1), (2, 4, 1), (2, 2, 2), (2, 1, 4), (1, 3, 3)]
    )
    backend = chance.choice(["nccl", "nccl", "gloo"])
    options = {
        "ahead": chance.choice([0, 3, 12]),
        "batched": chance.random() < 0.5,
        "timing": chance.random() < 0.3,
    }
    return mesh(*shape, steps=6, backend=backend, **(options if backend == "nccl" else {}))


def with_fault(job, fault, chance):
    """The job, and the rank at fault."""
    rank = chance.randrange(len(job.programs))
    program = job.programs[rank]
    at = chance.randrange(len(program) // 6, len(program) // 2)
    before, (op, following), after = program[:at], program[at : at + 2], program[at + 2 :]
    if fault == "network":
        return replace(job, broken=(op.group, 1)), None
    if fault == "gpu":
        return replace(job, stuck_gpus={rank: at}), rank
    changed = {
        "skips": [following],
        "adds": [Op(op.group, "broadcast"), op, following],
        "swaps": [following, op],
        "operation": [Op(op.group, "all_to_all"), following],
        "size": [op._replace(elements=7), following],
        "dtype": [op._replace(dtype="Half"), following],
    }
    return job.with_program(
        rank, before + changed[fault] + after if fault in changed else before
    ), rank


def diagnose(dumps):
    job = Job()
    for rank, dump in enumerate(dumps):
        if dump:
            add_dump(job, rank, dump)
    return blame(job)


def case(seed, fault, whole):
    chance = random.Random(f"{fault} {seed}")
    job = any_job(chance)
    while fault == "gpu" and job.backend == "gloo":
        job = any_job(chance)
    job, guilty = with_fault(job, fault, chance)
    if whole:
        return job, guilty, job.dumps()
    only_active = job.backend == "nccl" and chance.random() < 0.5
    dumps = job.dumps(ring=chance.choice([4, 10, 30, 2000]), only_active=only_active)
    for rank in chance.sample(range(len(dumps)), chance.choice([0, 0, 1, 2])):
        dumps[rank] = None
    return job, guilty, dumps


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("whole", [True, False], ids=["whole", "lossy"])
def test_no_innocent_rank_is_a_culprit(fault, whole):
    for seed in range(25):
        _, guilty, dumps = case(seed, fault, whole)
        found = diagnose(dumps)
        assert set(found.culprits) <= {guilty}, f"seed {seed}: {verdict.text(found)}"
        assert not [rank for rank in found.culprits if dumps[rank] is None]


@pytest.mark.parametrize("fault", FAULTS[:7])
def test_whole_dumps_of_like_ranks_name_the_culprit_alone(fault):
    for seed in range(25):
        job, guilty, dumps = case(seed, fault, whole=True)
        is_pipeline = any(op.peer is not None for op in job.programs[0])
        if not is_pipeline and job.run() != [len(program) for program in job.programs]:
            found = diagnose(dumps)
            assert (found.culprits, found.suspects) == ([guilty], []), f"seed {seed}"


def test_two_ranks_that_stop_are_both_named_from_unfinished_entries():
    for seed in range(30):
        chance = random.Random(seed)
        shape = chance.choice([(2, 2, 4), (2, 4, 2), (4, 2, 2), (2, 8, 1)])
        job = mesh(*shape, ahead=chance.choice([0, 5, 30]), batched=chance.random() < 0.5)
        chosen = chance.sample(range(16), 2)
        for rank in chosen:
            step = len(job.programs[rank]) // 4
            job = job.with_program(rank, job.programs[rank][: step + chance.randrange(step)])
        done, found = job.run(), diagnose(job.dumps(only_active=True))
        stopped = {rank for rank in chosen if done[rank] == len(job.programs[rank])}
        assert {*found.culprits, *found.suspects} == stopped, f"seed {seed}"


def test_a_job_that_ended_well_shows_no_hang():
    for seed in range(25):
        chance = random.Random(seed)
        job = any_job(chance)
        only_active = job.backend == "nccl" and chance.random() < 0.5
        assert not diagnose(job.dumps(chance.choice([4, 30, 2000]), only_active)).hung, seed
