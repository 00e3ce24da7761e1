"""What `tune` says at the end, from the log of a real job with another last verdict."""

import json
import shutil
from pathlib import Path

import pytest

from overlapse import TunedJob
from overlapse.core.runs import Run
from overlapse.tuner.outcome import Outcome

STORED = Path(__file__).parents[1] / "data/stored/2/tuned"


def closing_lines(folder, policy, event, speedup, **figures):
    shutil.copytree(STORED, folder)
    (folder / "policy.conf").write_text(policy)
    log = folder / "tune/decisions.jsonl"
    decisions = [json.loads(line) for line in log.read_text().splitlines()]
    (verdict,) = (decision for decision in decisions if decision["event"] == "adopt")
    verdict["event"], verdict["speedup"]["value"] = event, speedup
    verdict |= figures
    log.write_text("".join(json.dumps(decision) + "\n" for decision in decisions))
    return Outcome(Run(folder)).answer()


@pytest.mark.parametrize(
    ("policy", "event", "speedup", "points"),
    [
        ("", "keep", 1.0, True),
        ("knob,fsdp_keep_units,12", "adopt", 1.01, True),
        ("knob,fsdp_keep_units,12", "adopt", 1.17, False),
        ("variable,NCCL_MIN_NCHANNELS,8", "keep", 1.0, False),
        ("", "search", 1.0, False),
    ],
)
def test_it_points_to_profile_where_a_search_found_little(tmp_path, policy, event, speedup, points):
    lines = closing_lines(tmp_path / "run", policy, event, speedup)
    assert ("overlapse profile -- COMMAND" in lines.values()) == points


def test_a_job_that_was_too_short_is_told_how_long_to_run(tmp_path):
    lines = closing_lines(tmp_path / "run", "", "search", 1, step=9, most_steps=191)
    assert "too few to confirm a policy" in lines["Speed-up"]
    assert lines["To finish"] == "Tune it for longer: that takes up to 200 steps."
    assert (
        "overlapse profile" not in (TunedJob(tmp_path / "run").save() / "report.html").read_text()
    )


def test_a_rehearsed_gain_comes_with_the_flag_and_a_line_for_each_wrapper(tmp_path):
    lines = closing_lines(tmp_path / "run", "", "advice", 1.3)
    assert lines["To gain more"].endswith("Tune with --reduce-once.")
    ddp, no_sync, fsdp2, set_sync = lines["Or add"].splitlines()
    assert ddp.startswith("# Under DDP") and "no_sync()" in no_sync
    assert fsdp2.startswith("# Under FSDP2") and "set_requires_gradient_sync" in set_sync


@pytest.mark.parametrize(("steps", "told"), [(1, False), (50, True)])
def test_the_settled_step_time_is_told_only_from_several_steps(tmp_path, steps, told):
    log = shutil.copytree(STORED, tmp_path / "run") / "tune/samples.jsonl"
    blocks = [b for b in map(json.loads, log.read_text().splitlines()) if b["stage"] != "settled"]
    blocks.append(blocks[-1] | {"stage": "settled", "steps": steps, "step_ms": 77.0})
    log.write_text("".join(json.dumps(block) + "\n" for block in blocks))
    assert any("a step took 77 ms" in f for f in TunedJob(tmp_path / "run").findings()) == told


def test_the_memory_of_new_buckets_is_told(tmp_path):
    taken = {"memory_bytes": 0, "switch_bytes": 2**31}
    lines = closing_lines(tmp_path / "run", "knob,ddp_bucket_mb,100", "adopt", 1.1, **taken)
    assert lines["Memory"].endswith("Setting it takes 2 GiB for one step.")
