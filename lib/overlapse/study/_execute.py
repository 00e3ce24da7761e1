"""Executing one notebook with papermill, so that an interrupt leaves no process behind."""

import contextlib
import json
import logging
import os
import re
import signal
import sys
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import papermill
import psutil
from nbclient.exceptions import DeadKernelError

from overlapse._errors import LaunchError, OverlapseError
from overlapse.launch._detect import PROBE_CACHE, python_environment


@contextlib.contextmanager
def kernels() -> Iterator[None]:
    """Make "python3" this interpreter, whatever kernels the user has registered."""
    with tempfile.TemporaryDirectory(prefix="overlapse-") as folder:
        spec = Path(folder, "kernels/python3/kernel.json")
        spec.parent.mkdir(parents=True)
        argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        argv += ["--IPKernelApp.log_level=ERROR", "--HistoryManager.enabled=False"]
        variables = {PROBE_CACHE: folder, "PYTHONPATH": python_environment().get("PYTHONPATH", "")}
        spec.write_text(
            json.dumps(
                {"argv": argv, "display_name": "Python 3", "language": "python", "env": variables}
            )
        )
        before = os.environ.get("JUPYTER_PATH")
        os.environ["JUPYTER_PATH"] = os.pathsep.join(filter(None, [folder, before]))
        try:
            yield
        finally:
            del os.environ["JUPYTER_PATH"]
            if before is not None:
                os.environ["JUPYTER_PATH"] = before


def execute(source: Path, target: Path, parameters: Mapping[str, Any]) -> None:
    """Run a notebook, showing what it prints, and save the executed copy even if it fails."""
    logging.getLogger("papermill").setLevel(logging.ERROR)
    others = set(psutil.Process().children())
    # In the main thread papermill would answer Ctrl-C by killing the kernel in mid clean-up.
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(
            papermill.execute_notebook,
            *(str(path).replace("{", "{{").replace("}", "}}") for path in (source, target)),
            parameters=dict(parameters),
            kernel_name="python3",
            progress_bar=False,
            stdout_file=sys.stdout,
            autosave_cell_every=0,
        )
        try:
            done.result()
        except KeyboardInterrupt:
            _interrupt(done, others)
            raise
        except DeadKernelError:
            raise LaunchError(
                f"the kernel of {source.name} died. The samples so far are kept."
            ) from None
        except papermill.PapermillExecutionError as error:
            if error.ename == "OverlapseError":
                raise OverlapseError(error.evalue) from None
            if error.ename == "LaunchError":
                raise LaunchError(error.evalue) from None
            detail = re.sub(r"\x1b\[[0-9;]*m", "", f"{error.ename}: {error.evalue}")
            raise LaunchError(f"{source.name} failed with {detail}\nSee {target}") from None


def _interrupt(done: Any, others: set[psutil.Process]) -> None:
    """Interrupt the running cell, which ends its ranks. Between cells a kernel ignores that."""
    started: set[psutil.Process] = set()
    for attempt in range(40):
        for kernel in set(psutil.Process().children()) - others:
            with contextlib.suppress(psutil.Error):
                started.update(kernel.children(recursive=True))
                kernel.send_signal(signal.SIGINT if attempt < 30 else signal.SIGKILL)
        if wait([done], timeout=1).done:
            break
    psutil.wait_procs(list(started), timeout=30)
