"""Executing one notebook with papermill, so that an interrupt leaves no process behind."""

import contextlib
import logging
import re
import signal
import sys
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import IO, Any

import papermill
import psutil
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager

from overlapse.core.errors import LaunchError, OverlapseError
from overlapse.core.files import cannot_write, is_full
from overlapse.launch.detect import python_environment


def _own_kernel(log: IO[bytes], target: Path) -> type[AsyncKernelManager]:
    """This interpreter, whatever kernels the user has registered.

    Its errors go to `log`, since on a busy machine it often prints some as it shuts down.
    """
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    argv += ["--IPKernelApp.log_level=ERROR", "--HistoryManager.enabled=False"]
    variables = {"PYTHONPATH": python_environment().get("PYTHONPATH", "")}
    variables["JPY_SESSION_NAME"] = str(target.absolute())  # Links start from there.

    class Manager(AsyncKernelManager):
        kernel_spec = KernelSpec(argv=argv, language="python", env=variables)

        async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
            await super().start_kernel(**options, stderr=log)

    return Manager


def execute(source: Path, target: Path, parameters: Mapping[str, Any]) -> None:
    """Run a notebook, showing what it prints, and save the executed copy even if it fails."""
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    others = set(psutil.Process().children())
    # In the main thread papermill would answer Ctrl-C by killing the kernel in mid clean-up.
    with tempfile.TemporaryFile() as log, ThreadPoolExecutor(1) as pool:
        done = pool.submit(
            papermill.execute_notebook,
            *(str(path).replace("{", "{{").replace("}", "}}") for path in (source, target)),
            parameters=dict(parameters),
            kernel_name="python3",
            kernel_manager_class=_own_kernel(log, target),
            progress_bar=False,
            stdout_file=sys.stdout,
            autosave_cell_every=0,
        )
        try:
            done.result()
        except OSError as error:  # papermill saves the copy after every cell.
            if not is_full(error):
                raise
            raise cannot_write(target, error) from None
        except RuntimeError as error:  # The kernel died, or never answered.
            log.seek(0)
            last_words = log.read().decode(errors="replace").strip().splitlines()[-15:]
            lines = [f"the kernel of {source.name} stopped: {error}", *last_words]
            raise LaunchError("\n".join([*lines, "The samples so far are kept."])) from None
        except papermill.PapermillExecutionError as error:
            if error.ename == "OverlapseError":
                raise OverlapseError(error.evalue) from None
            if error.ename == "LaunchError":
                raise LaunchError(error.evalue) from None
            detail = re.sub(r"\x1b\[[0-9;]*m", "", f"{error.ename}: {error.evalue}")
            raise LaunchError(f"{source.name} failed with {detail}\nSee {target}") from None
        finally:
            if not done.done():  # Ctrl-C, or Modal's cancellation.
                _interrupt(done, others)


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
