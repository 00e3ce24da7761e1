"""`overlapse profile` on real NCCL. Some tests need NVIDIA's plugins, built under NCCL_PATH.

Unless a test tries each libnccl in OVERLAPSE_TEST_NCCL, it runs on the first, or else on torch's.
"""

import os
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest

from overlapse import profile, profile_patterns
from overlapse.capture.options import PATTERNS
from overlapse.capture.run import _PROGRAM
from overlapse.launch.detect import detect
from processes import EXAMPLES, torchrun

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]
plugins = pytest.mark.skipif("NCCL_PATH" not in os.environ, reason="needs the plugins in NCCL_PATH")

LIBRARIES = [*filter(None, os.environ.get("OVERLAPSE_TEST_NCCL", "").split(":")), None]
LIBRARY = LIBRARIES[0]
MPIRUN = ["mpirun", "--allow-run-as-root", "--bind-to", "none", "-np", "2", sys.executable]
CALLS = {"all-reduce": 3, "ring": 2, "streams": 2, "interleaved": 4}  # In a step, if not one.


@pytest.fixture(autouse=True)
def _loopback(monkeypatch, tmp_path):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "OMPI_MCA_oob_tcp_if_include"):
        monkeypatch.setenv(name, "lo")
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def two_ranks():
    """The launcher, and the options that go with it."""
    sharing = 2 if detect(ranks=2, nccl_library=LIBRARY).sharing else None
    launcher = MPIRUN if shutil.which("mpirun") else torchrun()
    return launcher, {"ranks_per_gpu": sharing, "nccl_library": LIBRARY, "report": False}


@pytest.mark.parametrize("library", LIBRARIES)
def test_torchs_profiler_and_nccls_log_see_the_same_buckets(library):
    command = torchrun(EXAMPLES / "train_ddp.py", "--tokens=1024", "--steps=7")
    result = profile(command, tools="torch,debug", out="run", nccl_library=library, report=False)
    print(*result.problems(), sep="\n")
    assert (result.exit_status, result.captured) == (0, ["torch", "debug"])
    traced = result.analysis.table("collectives").query("collective == 'all_reduce'")
    logged = result.log.calls.query("collective == 'all_reduce'")
    assert (traced["ranks_seen"] == 2).all()
    assert (logged["calls"] * logged["size_bytes"]).sum() / 7 == traced["size_bytes"].sum() / 3


def test_the_window_is_bounded_in_a_job_without_an_optimizer():
    command = torchrun(Path(__file__).with_name("inference_job.py"))
    result = profile(command, out="run", nccl_library=LIBRARY, report=False)
    assert (result.exit_status, result.captured) == (0, ["torch"])
    assert "only its beginning" in result.problems()[0]
    assert 0 < len(result.analysis.table("collectives")) < 10_000


@plugins
def test_all_four_tools_see_the_same_buckets_of_ddp():
    command = torchrun(EXAMPLES / "train_ddp.py", "--tokens=2048", "--steps=7")
    result = profile(command, tools="all", out="run", nccl_library=LIBRARY)
    print(*result.problems(), *result.findings(), sep="\n")
    assert (result.exit_status, result.captured) == (0, ["torch", "inspector", "example", "debug"])
    calls = result.analysis.table("collectives").query("collective == 'all_reduce'")
    assert (calls["ranks_seen"] == 2).all() and (calls["busbw_gb_s"] > 0).all()
    sizes = calls.groupby("format")["size_bytes"].sum()
    gradients = sizes["kineto"] / 3  # It records three of the seven steps.
    assert gradients > 10**9
    assert sizes["inspector"] == sizes["example"] == 7 * gradients
    logged = result.log.calls.query("collective == 'all_reduce'")
    assert (logged["calls"] * logged["size_bytes"]).sum() == 7 * gradients


@plugins
@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_pattern_gives_its_calls(two_ranks, pattern):
    launcher, options = two_ranks
    table = profile_patterns(pattern, tools="torch,inspector,debug", launcher=launcher, **options)
    ((_, status, _, note, folder),) = table.values
    if status == "unavailable":
        pytest.skip(note)
    assert status == "captured"
    calls = pd.read_csv(f"{folder}/collectives.csv").query("format == 'kineto'")
    assert (calls["ranks_seen"] == 2).all()
    assert len(calls) == 3 * CALLS.get(pattern, 1)


@plugins
def test_the_example_profiler_follows_the_patterns(two_ranks):
    launcher, options = two_ranks
    result = profile([*launcher, _PROGRAM, *PATTERNS[1:-1]], tools="example", **options)
    print(*result.problems(), sep="\n")
    calls = result.analysis.table("collectives")
    assert result.exit_status == 0
    assert set(calls["collective"]) == {"all_reduce", "send_recv"}
    assert (calls["ranks_seen"] == 2).all()
