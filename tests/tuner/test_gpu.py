"""Real NCCL. OVERLAPSE_TEST_NCCL may list more libnccl files, with colons between them.

The plugin is tried on torch's own NCCL and on each of those. All else runs on the first listed.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import switching
from overlapse import Baseline, Contention, TunedJob, sample_latency
from overlapse.launch.detect import detect
from overlapse.launch.shared_gpu import gpu_environment
from overlapse.plugin import nccl_debug
from processes import EXAMPLES, overlapse, torchrun

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]

HERE = Path(__file__).parents[1]
LIBRARIES = [*filter(None, os.environ.get("OVERLAPSE_TEST_NCCL", "").split(":")), None]


@pytest.fixture(autouse=True)
def _loopback(monkeypatch, tmp_path):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.chdir(tmp_path)


def attached(words, command, library=LIBRARIES[0], **variables):
    words = [*words, *(["--nccl-library", library] if library else [])]
    done = overlapse(*words, "--", *command, env=os.environ | variables)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("library", LIBRARIES)
def test_nccls_own_log_agrees_with_the_policy(library, tmp_path):
    Path("policy.conf").write_text(
        "allreduce,4MiB,4MiB,tree,simple,2,-1,-1,-1,-1,last of 4\nallreduce,0,-1,ring,ll,1,-1,-1\n"
    )
    log = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,TUNING"}
    log["NCCL_DEBUG_FILE"] = f"{tmp_path}/nccl-%p.log"
    attached(["apply", "policy.conf"], torchrun(HERE / "nccl_job.py", "plain", 3), library, **log)
    text = "".join(path.read_text() for path in tmp_path.glob("nccl-*.log"))
    print(re.findall(r"NCCL version \S+", text)[:1], nccl_debug.tuner_plugin(text))
    ran = [(c.algorithm, c.protocol, c.channels) for c in nccl_debug.choices(text)]
    assert ran == ([("ring", "ll", 1)] * 3 + [("tree", "simple", 2)]) * 3


def test_four_ranks_with_subgroups_switch_200_times_alike(tmp_path):
    Path("empty.conf").touch()
    attached(["apply", "empty.conf"], torchrun(HERE / "switching.py", tmp_path, 440, ranks=4))
    switching.check(tmp_path)


@pytest.mark.parametrize("example", ["train_ddp.py", "train_fsdp2.py"])
def test_the_loss_curve_is_that_of_an_untuned_run(example):
    words = [EXAMPLES / example, "--tokens=1024", "--steps=70", "--log-every=1"]
    tuned = attached(["tune", "--out=run", "--budget=100"], torchrun(*words)).stdout
    assert len(TunedJob("run").table("search")) > 2

    machine = detect(ranks=2, nccl_library=LIBRARIES[0])
    shared = "LOCAL_RANK=0 " * bool(machine.sharing)
    shared += "NCCL_HOSTID=$RANK " * (machine.sharing == "sockets")
    plain = torchrun("--no-python", "sh", "-c", f'{shared}exec "$@"', "sh", sys.executable, *words)
    with gpu_environment(machine) as variables:
        untuned = subprocess.check_output(plain, env=os.environ | variables, text=True)
    ours, theirs = ([float(n) for n in re.findall(r"loss (\S+)", out)] for out in (tuned, untuned))
    print("largest difference:", max(abs(a / b - 1) for a, b in zip(ours, theirs, strict=True)))
    assert len(ours) == 70
    assert ours == pytest.approx(theirs, rel=2**-8)  # The rounding of bf16.


def test_a_whole_search_never_waits_for_the_device():
    attached(["tune", "--out=run", "--budget=100"], torchrun(HERE / "nccl_job.py", "no-sync", 600))
    assert "settled" in set(TunedJob("run").table("samples")["stage"])


def test_workers_can_be_forked_during_a_search():
    attached(["tune", "--out=run"], torchrun(HERE / "nccl_job.py", "workers", 60))
    assert TunedJob("run").table("samples")["steps"].sum() > 40


@pytest.mark.parametrize(
    ("mode", "why"), [("graph", "CUDA graphs"), ("non-blocking", "non-blocking")]
)
def test_the_policy_freezes(mode, why):
    done = attached(["tune", "--out=run"], torchrun(HERE / "nccl_job.py", mode, 60))
    assert re.search(f"freeze: overlapse only measures.*{why}", done.stderr)
    last = TunedJob("run").table("samples").iloc[-1]
    assert (last["stage"], last["policy"]) == ("frozen", "default")


def test_all_nine_collectives_are_right_and_the_defaults_choices_are_seen():
    small = {"max_size": "1MiB", "size_factor": 32, "channels": [2], "blocks": 4}
    baseline = Baseline(collectives="all", nccl_library=LIBRARIES[0], out="run", **small)
    assert baseline.measure()["collective"].nunique() == 9
    assert baseline.table("summary")["wrong"].sum() == 0
    assert (baseline.table("choices")["default_ran"] != "").all()
    assert "NCCL's transports" in set(baseline.table("topology")["what"])


def test_every_kind_of_stress_is_timed_in_both_directions():
    small = {"min_size": "4MiB", "max_size": "4MiB", "blocks": 4, "nccl_library": LIBRARIES[0]}
    contention = Contention(stress_sources=["stream", "process"], out="run", **small)
    contention.measure()
    assert contention.table("summary").dropna(subset="work_slowdown")["stressor"].nunique() == 4
    assert (contention.table("telemetry")["power_w"] > 0).any()


@pytest.mark.parametrize("timer", ["fast", "profiler"])
def test_dense_sampling_times_every_size(timer):
    rows = sample_latency("p2p", parts=40, timer=timer, nccl_library=LIBRARIES[0])
    assert len(rows) == 7
    assert (rows["time_us"] > 0).all()
