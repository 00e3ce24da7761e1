"""`overlapse tune` and `overlapse apply` on real gloo ranks under torchrun."""

import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import switching
from overlapse import LaunchError, OverlapseError, Policy, TunedJob, mark_step, report_latency, tune
from overlapse.launch.wrap import local_ranks
from processes import EXAMPLES, OVERLAPSE, TORCHRUN, alive, overlapse, torchrun, wait_until

pytestmark = pytest.mark.slow

HERE = Path(__file__).parents[1]
JOB = HERE / "gloo_job.py"


@pytest.fixture(autouse=True)
def _loopback(monkeypatch, tmp_path):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.chdir(tmp_path)


def events(out):
    return list(TunedJob(out).table("decisions")["event"])


def losses(output):
    return re.findall(r"loss (\S+)", output)


@pytest.mark.parametrize(
    ("example", "knob"), [("train_ddp.py", "ddp_bucket"), ("train_fsdp2.py", "fsdp_keep")]
)
def test_an_unchanged_script_on_gloo_has_its_knobs_tried(example, knob):
    assert "import overlapse" not in (EXAMPLES / example).read_text()
    command = torchrun(EXAMPLES / example, "--steps=24", "--log-every=1")
    done = overlapse("tune", "--out", "run", "--budget=200", "--", *command)
    assert done.returncode == 0, done.stderr
    assert len(done.stdout.splitlines()) == len(losses(done.stdout)) == 24
    assert re.search("24 steps were too few|Nothing in the search beat", done.stderr)  # By noise.
    job = TunedJob("run")
    assert job.policy == Policy()
    assert job.table("search")["policy"].str.startswith(knob).any()
    assert job.table("samples")["steps"].sum() == 23
    assert job.table("samples")["step_ms"].min() > 0
    assert "not tuned, because this job uses gloo" in Path("run/report.html").read_text()


def test_a_reported_latency_is_tuned_and_survives_a_dying_rank():
    done = overlapse("tune", "--out=run", "--budget=200", "--", *torchrun(JOB, "latency", "die"))
    assert done.returncode == 1
    assert "NCCL would hang" not in done.stderr
    job = TunedJob("run")
    assert job.exit_status == 1
    assert "8ch for all_reduce" in str(job.policy)
    assert "on fresh steps of this job" in Path("run/report.html").read_text()

    applied = overlapse("apply", "run/policy.conf", "--", *torchrun(JOB))
    assert applied.returncode == 0, applied.stderr
    assert re.search(r"step 12 channels \[8, 8, 8, 8, 8, [08]\]", applied.stdout)
    assert "the policy matched 1380 of rank 0's 1380 collectives" in applied.stderr

    assert overlapse("run", "--from", "run", "--out", "again").returncode == 0
    assert TunedJob("again").findings() == job.findings()
    assert "on fresh steps of this job" in Path("again/report.html").read_text()


def test_a_restarted_job_goes_on_from_its_policy():
    job = tune(torchrun("--max-restarts=1", JOB, "latency", "die"), out="run", budget=200)
    assert job.exit_status == 0
    decided = [event for event in events("run") if event in ("start", "search", "adopt")]
    assert decided == ["start", "search", "adopt", "start", "adopt"]
    assert job.table("decisions")["step"].is_monotonic_increasing


def test_two_nodes_with_accumulation_two_optimizers_and_skipped_steps():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    nodes = [
        subprocess.Popen(
            [*OVERLAPSE, "tune", "--out=run", "--budget=200", "--", *TORCHRUN, "--nnodes=2",
             f"--node-rank={node}", "--master-addr=127.0.0.1", f"--master-port={port}", JOB],
            stderr=subprocess.PIPE,
            text=True,
        )
        for node in range(2)
    ]  # fmt: skip
    said = [node.communicate()[1] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], said
    assert "report.html" in said[0]
    assert "Rank 0 writes it" in said[1]
    job = TunedJob("run")
    assert job.findings()[1] == "The job made 226 steps and ended with status 0."
    assert len(job.table("search")) > 3


def test_four_ranks_with_subgroups_switch_200_times_alike(plugin_path, tmp_path):
    command = torchrun(HERE / "switching.py", tmp_path, 440, ranks=4)
    subprocess.run(command, env=os.environ | {"NCCL_TUNER_PLUGIN": str(plugin_path)}, check=True)
    switching.check(tmp_path)


@pytest.mark.parametrize("command", [["tune", "--out=run", "--start"], ["apply"]])
def test_a_rank_with_another_policy_stops_the_job_before_it_trains(command):
    Path("ours.conf").write_text("allreduce,0,-1,ring,simple,4,-1,-1\n")
    Path("theirs.conf").write_text("allreduce,0,-1,ring,simple,8,-1,-1\n")
    done = overlapse(*command, "ours.conf", "--", *torchrun(JOB, "other-policy", "theirs.conf"))
    assert done.returncode == 1
    assert "before any tuned collective ran: the ranks differ in their policy" in done.stderr
    assert "trains" not in done.stdout


def test_non_blocking_communicators_freeze_the_starting_policy():
    Path("start.conf").write_text("allreduce,0,-1,any,any,5,-1,-1\n")
    command = torchrun(JOB, "non-blocking", ranks=1)
    done = overlapse("tune", "--out=run", "--start=start.conf", "--", *command)
    assert "non-blocking. The policy is frozen: 5 channels" in done.stderr
    assert "step 230 channels [5, 5, 5, 5, 5, 5]" in done.stdout
    assert "search" not in events("run")


def test_odd_optimizers_and_a_child_with_its_own_group_leave_the_steps_right():
    command = [sys.executable, HERE / "odd_job.py"]
    job = tune(command, out="run", budget=60)
    assert job.findings()[1] == "The job made 90 steps and ended with status 0."
    assert events("run").count("start") == 1
    assert "search" in events("run")

    with pytest.raises(OverlapseError, match="--resume goes on"):
        tune(command, out="run")
    resumed = tune([*command, "compiled"], out="run", resume=True)
    assert resumed.findings()[1] == "The job made 95 steps and ended with status 0."


def test_a_job_without_steps_says_so():
    done = overlapse("tune", "--out=run", "--", *torchrun(JOB, "no-steps", ranks=1))
    assert done.returncode == 0
    assert "no step was ever seen" in done.stderr
    assert "no step was ever seen" in Path("run/report.html").read_text()


def test_a_cancelled_job_leaves_a_report_and_no_process():
    command = torchrun(EXAMPLES / "train_ddp.py", "--steps=1000000")
    with subprocess.Popen([*OVERLAPSE, "tune", "--out=run", "--", *command]) as running:
        wait_until(Path("run/tune/samples.jsonl").exists)
        children = [child.pid for child in psutil.Process(running.pid).children(recursive=True)]
        assert TunedJob("run").exit_status is None
        running.send_signal(signal.SIGTERM)
    assert TunedJob("run").exit_status == running.returncode != 0
    assert Path("run/report.html").exists()
    assert alive(children) == []


def test_a_command_without_ranks_keeps_its_output_status_and_sitecustomize(monkeypatch, tmp_path):
    Path("sitecustomize.py").write_text("import builtins; builtins.own = 'kept'")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}")
    command = [sys.executable, "-c", "print(own); raise SystemExit(7)"]
    done = overlapse("tune", "--out=run", "--", *command)
    assert (done.returncode, done.stdout) == (7, "kept\n")
    assert "no process here called init_process_group" in done.stderr
    assert not Path("run").exists()
    with pytest.raises(LaunchError, match="ended with status 7"):
        tune(command)


@pytest.mark.parametrize(
    ("words", "variables", "reason"),
    [
        (["--budget=5"], {}, "budget must be a whole number of at least 60"),
        (["--start=missing.conf"], {}, "missing.conf: cannot be read"),
        (["--skip=ddp_buckets_mb"], {}, "Did you mean 'ddp_bucket_mb'"),
        (["--start=typo.conf"], {}, "policy typo.conf: unknown knob 'keep'"),
        (["--start=two.conf"], {}, "reduce_once can be at most 1"),
        (["--ranks-per-gpu=0"], {}, "ranks_per_gpu must be"),
        (["--out=used"], {}, "policy.conf would be overwritten"),
        (["--start=registered.conf"], {}, "depends on whether a buffer is registered"),
    ],
)
def test_mistakes_stop_before_the_command_runs(words, variables, reason):
    Path("typo.conf").write_text("knob,keep,1")
    Path("two.conf").write_text("knob,reduce_once,2")
    Path("used").mkdir()
    Path("used/policy.conf").touch()
    Path("registered.conf").write_text("allreduce,0,-1,ring,simple,4,-1,-1,-1,1\n")
    done = overlapse("tune", *words, "--", "touch", "ran", env=os.environ | variables)
    assert done.returncode == 2
    assert reason in done.stderr
    assert not Path("ran").exists()


def test_nccl_2_27_3_finds_the_plugin_by_name(plugin_path):
    script = (
        "import ctypes, os, pathlib, sys; from overlapse.plugin.environment import show_to_nccl;"
        "show_to_nccl(pathlib.Path(sys.argv[1]), '2.27.3'); name = os.environ['NCCL_TUNER_PLUGIN'];"
        "print(name, bool(ctypes.CDLL(name).ncclTunerPlugin_v4))"
    )
    said = subprocess.check_output([sys.executable, "-c", script, plugin_path], text=True)
    assert said == "libnccl-tuner-overlapse.so True\n"


def test_apply_warns_of_overriding_variables():
    Path("policy.conf").write_text("allreduce,0,-1,ring,simple,4,-1,-1\n")
    done = overlapse("apply", "policy.conf", "--", "true", env=os.environ | {"NCCL_ALGO": "Ring"})
    assert "NCCL_ALGO=Ring is set and overrides overlapse" in done.stderr


def test_marks_do_nothing_outside_tune_but_still_check_their_input():
    assert mark_step() is report_latency(1.5) is None
    for bad in (0, -1, float("nan"), "3"):
        with pytest.raises(OverlapseError, match="latency_ms"):
            report_latency(bad)


@pytest.mark.parametrize(
    ("line", "ranks"),
    [
        ("torchrun --nproc-per-node 2 train.py", 2),
        ("torchrun --nnodes=1 --nproc_per_node=4 train.py", 4),
        ("torchrun --nnodes 2 --nproc-per-node 2 train.py", 1),
        ("torchrun --nproc-per-node gpu train.py", 1),
    ],
)
def test_the_rank_count_is_read_from_torchrun(line, ranks):
    assert local_ranks(line.split()) == ranks
