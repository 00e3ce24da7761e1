import gc
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

gc.set_threshold(100_000)  # As sitecustomize.py does for the processes that tests start.

# A shell starts a background command with these ignored, which the jobs of tests would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile(
    "thorough", settings.get_profile("quick"), derandomize=False, max_examples=10_000
)
settings.load_profile("quick")  # For a longer search: pytest --hypothesis-profile thorough


@cache
def _has_gpu():
    if shutil.which("nvidia-smi") is None:
        return False
    check = "import torch; assert torch.cuda.is_available()"
    return subprocess.run([sys.executable, "-c", check], capture_output=True).returncode == 0


def pytest_collection_modifyitems(items):
    """Files of slow tests go first, so that no worker is left alone with one at the end."""
    slow = Counter(item.path for item in items if item.get_closest_marker("slow"))
    items.sort(key=lambda item: -slow[item.path])


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _has_gpu():
        pytest.skip("needs an NVIDIA GPU and a CUDA build of torch")


@pytest.fixture(scope="session", autouse=True)
def _environment(tmp_path_factory):
    """Keep out the user's cache, tuner, job and accounts. Let ranks import from this folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("_OVERLAPSE_PROBE_CACHE", str(tmp_path_factory.mktemp("probe")))
        paths = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
        patch.setenv("PYTHONPATH", os.pathsep.join(filter(None, paths)))
        theirs = ("NCCL_TUNER_", "SLURM", "SBATCH_", "MODAL_", "OVERLAPSE_SETUP")
        for name in [name for name in os.environ if name.startswith(theirs)]:
            patch.delenv(name)
        yield


@pytest.fixture(scope="session")
def plugin_path(_environment):
    """The compiled plugin."""
    from overlapse import plugin_path

    return plugin_path()


@pytest.fixture(scope="session")
def isolation():
    """A check for namespaces and some programs. Tests skip without them, but in CI they fail."""

    def check(*programs):
        path = f"{os.environ['PATH']}:/usr/sbin"
        missing = [
            name for name in ("unshare", "ip", *programs) if not shutil.which(name, path=path)
        ]
        if missing:
            reason = f"needs {', '.join(missing)}, which .ci/run installs"
        elif subprocess.run(
            ["unshare", "--net", "--mount", "true"], capture_output=True
        ).returncode:
            reason = "needs root, to make network and mount namespaces"
        else:
            return
        (pytest.fail if os.environ.get("OVERLAPSE_TEST_CLUSTERS") else pytest.skip)(reason)

    return check
