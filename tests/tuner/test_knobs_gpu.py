"""The knobs on real NCCL, which is the first library in OVERLAPSE_TEST_NCCL or else torch's."""

import re
from pathlib import Path

import pytest
from test_gpu import _loopback, attached  # noqa: F401
from test_habits import JOBS, check, ranks_for, run_jobs

from overlapse import TunedJob
from processes import torchrun

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(200)]

FULL_JOB = Path(__file__).with_name("full_job.py")
GREEDY = "knob,fsdp_keep_units,999\nknob,fsdp_prefetch,2\nallreduce,0,-1,tree,any,-1,-1,-1\n"


def filled(done):
    print(done.stderr)
    return float(re.search(r"filled (0\.\d+)", done.stdout)[1])


def test_jobs_see_the_same_losses_norms_and_weights():
    Path("empty.conf").touch()
    names = [name for name in JOBS if ranks_for(name) == 2]
    results = run_jobs(names, 2, lambda command: attached(["apply", "empty.conf"], command))
    for name in names:
        check(name, results[name])


def test_a_job_that_fills_the_gpu_is_tuned_without_taking_memory():
    done = attached(["tune", "--out=run", "--budget=60"], torchrun(FULL_JOB, "full", 70))
    assert filled(done) > 0.945
    assert "fsdp_keep_units is left alone, since the job has too little free memory" in done.stderr
    tried = TunedJob("run").table("search")["policy"]
    assert len(tried) > 1
    assert not tried.str.contains("fsdp|/").any()


def test_a_job_that_fills_the_gpu_gets_only_what_fits_of_a_policy():
    Path("policy.conf").write_text(GREEDY)
    done = attached(["apply", "policy.conf"], torchrun(FULL_JOB, "full", 20))
    assert filled(done) > 0.945
    assert "In force: default." in done.stderr


def test_memory_is_given_back_to_a_job_that_grows():
    Path("policy.conf").write_text(GREEDY)
    done = attached(["apply", "policy.conf"], torchrun(FULL_JOB, "filling", 130))
    assert filled(done) > 0.945
    assert re.search(r"apply: In force: fsdp_keep_units=999.*has shrunk", done.stderr, re.DOTALL)


def test_a_sudden_large_batch_finds_the_memory_that_it_would_have_alone():
    Path("policy.conf").write_text("knob,fsdp_keep_units,999")
    done = attached(["apply", "policy.conf"], torchrun(FULL_JOB, "sudden", 130))
    assert re.search(r"apply: In force: fsdp_keep_units=999.*has shrunk", done.stderr, re.DOTALL)
