"""A notebook in a live kernel, driven as JupyterLab drives it: Run All, stop, and restart."""

import contextlib
import os
import sys
from pathlib import Path

import nbformat
import psutil
import pytest
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

from overlapse.core.files import read_lines
from overlapse.core.runs import Run
from overlapse.launch.detect import python_environment
from overlapse.study.notebooks import find_notebook
from processes import alive, wait_until

pytestmark = pytest.mark.slow
BACKENDS = ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)]
NCCL_LIBRARY = os.environ.get("OVERLAPSE_TEST_NCCL", "").partition(os.pathsep)[0] or None


class Manager(KernelManager):
    argv = (sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}")
    kernel_spec = KernelSpec(argv=argv, language="python")


class Kernel:
    def __init__(self, folder):
        self.manager, self.started = Manager(), []
        self.manager.start_kernel(cwd=str(folder), env=python_environment())
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(180)

    def run_all(self, cells):
        """Queue the cells. After an error the kernel drops the rest, as it does for JupyterLab."""
        self._last = [self.client.execute(cell) for cell in cells][-1]

    def shown(self):
        """Wait for the last cell, and return the lines that the cells printed or failed with."""
        lines = []
        while True:
            message = self.client.get_iopub_msg(timeout=300)
            content = message["content"]
            lines += [*content.get("text", "").splitlines(), *content.get("traceback", [])]
            is_last = message["parent_header"].get("msg_id") == self._last
            if is_last and content.get("execution_state") == "idle":
                return lines

    def note_processes(self):
        """The ranks, their guards, and on a shared GPU the MPS daemon. Returns its folder."""
        self.started = psutil.Process(self.manager.provisioner.pid).children(recursive=True)
        environments = []
        for process in self.started:
            with contextlib.suppress(psutil.Error):
                environments.append(process.environ())
        assert {"0", "1"} <= {variables.get("RANK") for variables in environments}
        return {v.get("CUDA_MPS_PIPE_DIRECTORY") for v in environments if "RANK" in v}.pop()

    def left(self):
        return alive(process.pid for process in self.started)

    def kill_and_restart(self):
        """The last resort of JupyterLab's Restart, which lets the kernel clean up nothing."""
        self.manager.provisioner.process.kill()
        self.manager.restart_kernel(now=True)
        self.client.wait_for_ready(180)


@pytest.fixture
def kernel(tmp_path):
    kernel = Kernel(tmp_path)
    yield kernel
    kernel.client.stop_channels()
    kernel.manager.shutdown_kernel(now=True)
    wait_until(lambda: not kernel.left(), 60)


def assert_mps_has_gone(folder, run):
    """Unless the user runs a daemon of their own, a launch on a shared GPU has one to itself."""
    if run.parts()["baseline"]["machine"]["mps"] and "CUDA_MPS_PIPE_DIRECTORY" not in os.environ:
        assert folder and not Path(folder).exists()


@pytest.mark.parametrize("backend", BACKENDS)
def test_run_all_resumes_after_the_stop_button_and_after_a_restart(kernel, tmp_path, backend):
    """The run has more blocks than it will ever finish, so each stop comes in mid-measurement."""
    notebook = nbformat.read(find_notebook("baseline").path, 4)
    cells = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    edits = {"backend": backend, "collectives": "all_reduce", "max_size": "4KiB", "blocks": 10**6}
    edits["nccl_library"] = NCCL_LIBRARY if backend == "nccl" else None
    cells[0] += "".join(f"\n{name} = {value!r}" for name, value in edits.items())

    def blocks():
        records = [r for path in tmp_path.glob("runs/*/*/samples.jsonl") for r in read_lines(path)]
        return [record for record in records if record["key"].startswith("block")]

    def measure_more():
        kept = blocks()
        kernel.run_all(cells)
        wait_until(lambda: len(blocks()) > len(kept))
        assert blocks()[: len(kept)] == kept
        return kernel.note_processes()

    kernel.run_all([cells[0] + "\nblcks = 4", cells[1]])
    assert kernel.shown() == ["OverlapseError: unknown parameter 'blcks'. Did you mean 'blocks'?"]

    mps = measure_more()
    kernel.manager.interrupt_kernel()
    first, *progress, last = kernel.shown()
    (run,) = map(Run, tmp_path.glob("runs/*"))
    assert first.startswith("Measuring on") and not any("Traceback" in line for line in progress)
    assert last.startswith(f"Stopped. The samples so far are kept in runs/{run.path.name}. To res")
    assert kernel.left() == []
    assert_mps_has_gone(mps, run)

    mps = measure_more()
    kernel.kill_and_restart()
    wait_until(lambda: not kernel.left(), 60)
    assert_mps_has_gone(mps, run)

    mps = measure_more()
    kernel.manager.interrupt_kernel()
    assert any(line.startswith("Resuming on") for line in kernel.shown())
    assert kernel.left() == []
    assert_mps_has_gone(mps, run)
    assert list(tmp_path.glob("runs/*")) == [run.path]
    keys = [record["key"] for record in blocks()]
    assert keys == [f"block {n + 1} of {10**6}" for n in range(len(keys))]
