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
    for seed in range(40):
        _, guilty, dumps = case(seed, fault, whole)
        found = diagnose(dumps)
        assert set(found.culprits) <= {guilty}, f"seed {seed}: {verdict.text(found)}"
        assert not [rank for rank in found.culprits if dumps[rank] is None]
