"""A user's own job in a notebook: a model defined in a cell, or a script."""

import json
import os
import signal
import sys
import threading
from pathlib import Path

import pytest

from overlapse import LaunchError, OverlapseError, TrainingJob, TunedJob
from overlapse.study.execute import execute
from processes import alive, wait_until

ROOT = Path(__file__).parents[2]
NCCL_LIBRARY = os.environ.get("OVERLAPSE_TEST_NCCL", "").partition(os.pathsep)[0] or None


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.chdir(tmp_path)


def executed(notebook, **parameters):
    execute(ROOT / notebook, Path("done.ipynb"), parameters)
    cells = json.loads(Path("done.ipynb").read_text())["cells"]
    return json.dumps([cell.get("outputs") for cell in cells])


@pytest.mark.slow
def test_the_notebooks_profile_tune_and_compare_a_model_from_a_cell():
    small = {"budget": 60, "profile_steps": 3, "reduce_once": False}
    shown = executed("notebooks/your-job.ipynb", wrap="fsdp2", backend="gloo", out="job", **small)
    assert "CPU, gloo, 2 ranks" in shown and shown.count("image/png") >= 2
    assert "repeated gathers" in shown and 'href=\\"job/tuned/report.html\\"' in shown
    tuned = TunedJob("job/tuned")
    assert "fsdp_hold_units=3" in set(tuned.table("search")["policy"])
    assert {"adopt", "keep"} & set(tuned.table("decisions")["event"])
    assert tuned.table("samples")["stage"].iloc[-1] == "settled"
    steps = TrainingJob(from_run="job").profile(tuned=True).table("steps")
    assert list(steps["rank"]) == [0, 0, 0, 1, 1, 1]

    assert "image/png" in executed("phase4-tuner/schedule.ipynb", from_run="job", out="copy")
    assert Path("copy/tuned/policy.conf").read_text() == Path("job/tuned/policy.conf").read_text()


@pytest.mark.gpu
@pytest.mark.slow
def test_on_a_gpu_the_notebook_finds_the_repeated_reductions_and_removes_them():
    assert "NCCL" in executed("notebooks/your-job.ipynb", nccl_library=NCCL_LIBRARY, out="job")
    job = TrainingJob(from_run="job")
    assert "repeated reductions" in set(job.profile().table("causes")["cause"])
    before, after = (job.profile(tuned).table("collectives") for tuned in (False, True))
    if "reduce_once" in dict(job.tune().policy.knobs):
        assert after["size_bytes"].sum() < before["size_bytes"].sum() / 3


def step(model, optimizer, device):
    pass


def locked(lock):
    return lambda model, optimizer, device: lock


@pytest.mark.parametrize(
    ("arguments", "parameters", "message"),
    [
        ((), {}, "give a model and a step function, or a script"),
        ((object, lambda model: None), {}, "step must take three arguments"),
        ((object, locked(threading.Lock())), {}, "cannot be sent to the ranks.*lock"),
        ((object, step, object()), {}, "optimizer must be a function that makes one"),
        ((object, step), {"warp": "ddp"}, "Did you mean 'wrap'"),
        ((), {"script": "train.py --lr 1"}, "there is no train.py. Looked in"),
        ((), {"script": "sh 'a"}, "parameter script: cannot split"),
        ((), {"script": " "}, "parameter script: the command is empty"),
        ((), {"script": "true", "wrap": "fsdp2"}, "wrap is only for a model"),
        ((), {"script": "true", "ranks": 2}, "starts its own ranks"),
        ((), {"script": "true", "out": ROOT}, "is not empty"),
        ((), {"from_run": "runs/a"}, "holds no saved TrainingJob. Looked in"),
        ((), {"from_run": "example", "script": "a.py"}, "set script back to None"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(tmp_path, arguments, parameters, message):
    with pytest.raises(OverlapseError, match=message):
        TrainingJob(*arguments, **parameters)
    assert list(tmp_path.iterdir()) == []


def test_a_script_that_fails_or_never_trains_says_why():
    Path("fail.py").write_text("import yaml\nyaml.safe_load(0)")
    job = TrainingJob(script=[sys.executable, "fail.py"], backend="gloo", out="job")
    with pytest.raises(
        LaunchError, match=r"(?s)status 1.*job/before.log.*line 2.*no attribute"
    ) as failure:
        job.profile()
    assert str(failure.value).count("File ") == 1  # Only the user's own frames.
    with pytest.raises(OverlapseError, match=r"call tune\(\) first"):
        job.profile(tuned=True)
    Path("fail.py").write_text("")
    with pytest.raises(LaunchError, match=r"no process called init_process_group"):
        job.profile()


@pytest.mark.slow
def test_a_script_that_is_too_short_to_profile_is_told_how_long_it_must_be():
    Path("short.py").write_text(
        "import torch\n"
        "torch.distributed.init_process_group('gloo')\n"
        "torch.optim.SGD(torch.nn.Linear(1, 1).parameters()).step()\n"
        "torch.distributed.destroy_process_group()\n"
    )
    with pytest.raises(LaunchError, match=r"too early to be profiled\. Give it over 22 steps"):
        TrainingJob(script="short.py", backend="gloo").profile()


@pytest.mark.slow
def test_a_rank_that_is_killed_is_named_in_place_of_the_launchers_traceback():
    script = (
        "import os, torch.distributed as d\nd.init_process_group('gloo')\nos.kill(os.getpid(), 9)"
    )
    Path("abort.py").write_text(script)
    with pytest.raises(LaunchError, match="the job failed with status 1") as failure:
        TrainingJob(script="abort.py", backend="gloo", out="job").profile()
    assert "ChildFailedError" not in str(failure.value)


def test_a_stop_ends_the_job_and_says_what_is_kept():
    def stop_once_it_runs():
        wait_until(lambda: Path("pid").exists() and Path("pid").read_text())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    job = TrainingJob(script="sh -c 'echo $$ > pid; exec sleep 600'", backend="gloo", out="job")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Thread(target=stop_once_it_runs, daemon=True).start()
        with pytest.raises(KeyboardInterrupt, match=r"Stopped.*kept in job.*run this cell again"):
            job.tune()
    finally:
        signal.signal(signal.SIGINT, before)
    assert alive([int(Path("pid").read_text())]) == []
