"""A job learns the same under forced switches of every knob, whatever its script does besides."""

import json
import os
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from processes import torchrun

pytestmark = pytest.mark.slow

JOB = Path(__file__).with_name("habits_job.py")
KNOBS = {
    "ddp": {"ddp_bucket_mb", "ddp_bucket_views", "reduce_once"},
    "fsdp": {"fsdp_keep_units", "fsdp_hold_units", "fsdp_prefetch", "reduce_once"},
}
KNOBS["hsdp"] = KNOBS["fsdp"]
_OF_BOTH = (
    "no-accumulation+average+checkpoint",
    "no-sync+evaluation+recompute",
    "short+scaler+average+checkpoint",
    "short+hand-clip+recompute+reentrant",
    "long+two-forwards+reads-late+evaluation",
)
# For each job: the knobs that its habits rule out, with words from the reason that is given.
JOBS = {f"{kind}+{habits}": {} for kind in ("ddp", "fsdp") for habits in _OF_BOTH} | {
    "ddp+buffers+hook+short": {},
    "ddp+fp16-hook": {},
    "ddp+keeps-late+no-accumulation": {},
    "fsdp+closure+foreach": {},
    "fsdp+crowded+recompute+perturbs-late": {},
    "ddp+unused+keeps-gradients": {
        "reduce_once": "find_unused_parameters",
        "ddp_bucket_views": "keeps its gradient tensors",
    },
    "ddp+reads+zeroes": {
        "reduce_once": "uses its gradients between micro-batches",
        "ddp_bucket_views": "keeps its gradient tensors",
    },
    "ddp+stateful-hook+no-accumulation": {"PyTorch's schedule": "comm hook"},
    "ddp+static-graph+no-accumulation": {"PyTorch's schedule": "static_graph"},
    "ddp+compiled+no-accumulation": {"PyTorch's schedule": "torch.compile"},
    "fsdp+bf16+looks-at-weights+perturbs-late": {},
    "fsdp+bf16-sums+perturbs": {
        "reduce_once": "less precision",
        "fsdp_hold_units": "changes weights between micro-batches",
    },
    "hsdp+short+scaler": {},
}


def run_jobs(names, ranks, launch):
    """`launch` runs a command. A job that was never reached has no result."""
    with TemporaryDirectory() as out:
        Path(out, "habits.json").write_text("{}")
        launch(torchrun(JOB, out, *names, ranks=ranks))
        return json.loads(Path(out, "habits.json").read_text())


@cache
def on_gloo(ranks):
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    names = [name for name in JOBS if ranks_for(name) == ranks]
    return run_jobs(names, ranks, lambda command: subprocess.run(command, env=variables))


def ranks_for(name):
    return 4 if name.startswith("hsdp") else 2


def check(name, result):
    assert max(result["errors"].values()) < (2**-8 if "16" in name else 1e-4), result["errors"]
    assert result["refusals"].keys() == JOBS[name].keys()
    assert all(words in result["refusals"][knob] for knob, words in JOBS[name].items())
    knobs = set() if "PyTorch's schedule" in JOBS[name] else KNOBS[name.partition("+")[0]]
    if "no-accumulation" in name or "no-sync" in name:
        knobs = knobs - {"reduce_once"}
    assert set(result["used"]) == knobs - JOBS[name].keys()


@pytest.mark.parametrize("name", JOBS)
def test_a_job_sees_the_same_losses_norms_and_weights(name):
    check(name, on_gloo(ranks_for(name))[name])
