"""The commands that need no ranks, and what a user's mistake looks like."""

import os
import signal
import subprocess
import sys

import pytest

from overlapse.cli import main
from overlapse.study.notebooks import find_notebook
from processes import OVERLAPSE, overlapse

# A job that moves to another folder, as launchers do, and then loads the tuner as NCCL would.
JOB = """
import os, sys
from nccl_caller import Communicator
os.chdir("/")
answer = Communicator(os.environ["NCCL_TUNER_PLUGIN"]).call("all_reduce", 1024)
print(answer.algorithm, answer.protocol, answer.channels, *sys.argv[1:])
sys.exit(7)
"""


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {
        "good.conf": "allreduce,0,-1,tree,ll,4,-1,-1\n",
        "bad.conf": "allreduce,0,-1,tree,ll,4,-1,-1\nallreduce,0,-1,tree,ll,400,-1,-1\n",
        "other.ipynb": "{}",
        "damaged/manifest.json": '{"format": 1, "par',
        "newer/manifest.json": '{"format": 99, "parts": {}}',
        "empty/manifest.json": '{"format": 1, "parts": {}}',
        "mine/policy.conf": "# My own.\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run basline", "unknown notebook 'basline'. Choose from baseline,"),
        ("run missing.ipynb", "cannot read missing.ipynb"),
        ("run other.ipynb", "is not a copy of baseline"),
        ("run -p blcks 4", "Did you mean 'blocks'?"),
        ("run --ranks two", "parameter ranks: expected a whole number"),
        ("run --rnaks=2", "unknown arguments: --rnaks=2"),
        ("run --out good.conf", "cannot make the folder"),
        ("run --out mine", "its policy.conf would be overwritten"),
        ("run --out damaged", "manifest.json is damaged"),
        ("run --from missing", "there is no run folder missing. Looked in"),
        ("run --from .", "it has no manifest.json"),
        ("run --from damaged", "manifest.json is damaged"),
        ("run --from newer", "it needs a newer overlapse"),
        ("run --from empty", "holds no finished notebook"),
        ("run tuner --from empty", "holds no finished"),
        ("run --from empty -p blocks 4", "redrawn with its own parameters"),
        ("apply good.conf", "put the command after --"),
        ("apply missing.conf -- touch started", "policy missing.conf: cannot be read"),
        ("apply bad.conf -- touch started", "policy bad.conf: line 2: channels '400'"),
        ("apply good.conf -- no-such-program", "cannot run 'no-such-program'"),
        ("apply good.conf -- train.py", "Put its launcher first"),
        ("apply good.conf -- A=1 true", "put `env` first"),
        ("init good.conf", "cannot copy the notebooks"),
    ],
)
def test_a_mistake_gets_one_message_and_status_2_and_changes_nothing(
    tmp_path, capfd, words, message
):
    before, handler = contents(tmp_path), signal.getsignal(signal.SIGTERM)
    try:
        assert main(words.split()) == 2
    finally:
        signal.signal(signal.SIGTERM, handler)
    (line,) = capfd.readouterr().err.splitlines()
    assert line.startswith("overlapse: ")
    assert message in line
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_a_mistake_found_inside_a_notebook_looks_the_same():
    done = overlapse("run", "baseline", "--nccl-library", "missing.so")
    assert done.returncode == 2
    (line,) = done.stderr.splitlines()
    assert line.startswith("overlapse: nccl_library: ")


def test_apply_runs_a_job_under_the_policy_and_passes_its_status_on():
    done = overlapse("apply", "good.conf", "--", sys.executable, "-c", JOB, "--", "--help")
    assert (done.returncode, done.stdout) == (7, "tree ll 4 -- --help\n")
    assert done.stderr == "overlapse: the job failed with status 7.\n"


def test_apply_says_that_advice_on_buckets_is_for_the_script(tmp_path):
    (tmp_path / "buckets.conf").write_text(f"# bucket_bytes {3 * 2**20}\n")
    done = overlapse("apply", "buckets.conf", "--", "true")
    assert done.returncode == 0 and "bucket_cap_mb=3." in done.stderr


def test_a_command_in_quotes_is_named_as_such(capfd):
    assert main(["apply", "good.conf", "--", "torchrun train.py"]) == 2
    assert "without quotes" in capfd.readouterr().err


def test_apply_takes_a_run_folder_for_its_policy():
    done = overlapse("apply", "mine", "--", "printenv", "NCCL_TUNER_POLICY_FILE")
    assert done.stdout.endswith("mine/policy.conf\n")


def test_tune_says_when_the_command_itself_failed():
    done = overlapse("tune", "--", sys.executable, "missing.py")
    assert done.returncode == 2
    assert "the job failed" in done.stderr and "PYTHONPATH" not in done.stderr


def test_apply_passes_a_signal_on():
    job = [sys.executable, "-uc", "import time; print('started'); time.sleep(600)"]
    command = [*OVERLAPSE, "apply", "good.conf", "--", *job]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as applied:
        applied.stdout.readline()
        applied.terminate()
    assert applied.returncode == -signal.SIGTERM


def test_plugin_prints_only_a_path_that_a_job_script_can_export():
    printed = overlapse("plugin").stdout.removesuffix("\n")
    variables = {
        "NCCL_TUNER_PLUGIN": printed,
        "NCCL_TUNER_CONFIG_FILE": os.path.abspath("good.conf"),
    }
    job = subprocess.run(
        [sys.executable, "-c", JOB], env=os.environ | variables, capture_output=True
    )
    assert job.stdout == b"tree ll 4\n"


def test_init_copies_notebooks_that_are_then_used_and_never_overwritten(tmp_path):
    assert overlapse("init", ".").returncode == 0
    copy = tmp_path / "phase4-tuner/tuner.ipynb"
    assert find_notebook("tuner").path == find_notebook(str(copy)).path == copy
    copy.write_text("edited")
    again = overlapse("init", ".")
    assert (again.returncode, copy.read_text()) == (2, "edited")
    assert "already holds phase1-baseline" in again.stderr
