"""What to ask SLURM for, and the batch script that asks it."""

import math
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from overlapse.core.conditions import shaping_variables
from overlapse.core.errors import OverlapseError
from overlapse.core.redaction import fingerprint, is_harmless_sbatch_option, is_harmless_setup
from overlapse.launch.detect import python_environment

SETUP = "OVERLAPSE_SETUP"
_CORES_FOR_A_GPU = 4
_OURS = ("--nodes", "--output", "--error", "--chdir", "--array", "--wrap", "--wait", "--clusters")
_OWN_CORES = re.compile(r"--cpus-per-(task|gpu)=|--tres-per-task=(.*,)?cpu[:=]")
_GPU_RESOURCE = re.compile(r"(?:gres[:/])?gpu(?::(?![0-9]+$)[\w.-]+)?(?:[:=]([0-9]{1,6}))?")


def gpus_in(options: Sequence[str], nodes: int) -> int:
    """How many GPUs sbatch's own options, or its variables for them, ask for on each node."""
    given = {
        f"--{name}": os.environ.get(f"SBATCH_{name.upper().replace('-', '_')}", "")
        for name in ("gres", "tres-per-task", "gpus-per-node", "gpus-per-task", "gpus")
    }
    given |= {
        name: value for name, _, value in (o.partition("=") for o in options) if name in given
    }
    counts = []
    for name, value in given.items():
        items = [f"gpu:{item}" if name.startswith("--gpus") else item for item in value.split(",")]
        count = sum(int(found[1] or 1) for found in map(_GPU_RESOURCE.fullmatch, items) if found)
        counts.append(math.ceil(count / nodes) if name == "--gpus" else count)
    return max(counts)


@dataclass(frozen=True, kw_only=True)
class Resources:
    nodes: int
    time: str
    gpus: int  # On each node. With none, `options` may ask for them in the site's own way.
    gpu_type: str = ""
    ranks: int | None = None  # On all nodes, where that is known.
    partition: str | None = None
    account: str | None = None
    options: Sequence[str] = ()
    setup: str = ""  # Shell code, and the only text that the script runs as such.

    def __post_init__(self) -> None:
        for option in self.options:
            name = option.partition("=")[0]
            if not re.fullmatch(r"--[a-z][a-z-]+", name):
                raise OverlapseError(
                    f"{option!r} is not a long option of sbatch. Write it as in --sbatch=--qos=high"
                )
            if name in _OURS:
                raise OverlapseError(f"overlapse must control sbatch's {name}: leave it out")

    @property
    def gpus_asked(self) -> int:
        """On each node, in whichever way."""
        return max(self.gpus, gpus_in(self.options, self.nodes))

    def __str__(self) -> str:
        count = self.gpus_asked
        gpus = f"{count} {self.gpu_type or 'GPU'}{'s' * (count > 1)}"
        return f"{self.nodes} node{'s' * (self.nodes > 1)}" + (f" x {gpus}" if count else "")

    def flags(self) -> list[str]:
        named = {option.partition("=")[0] for option in self.options}
        gpus = f"{self.gpu_type}:{self.gpus}".lstrip(":")
        flags = [f"--nodes={self.nodes}", "--ntasks-per-node=1", f"--time={self.time}"]
        if self.gpus:
            flags.append(f"--gpus-per-node={gpus}")
        if not any(map(_OWN_CORES.match, self.options)):  # A node's one task holds all its ranks.
            cores = max(_CORES_FOR_A_GPU * max(1, self.gpus_asked), (self.ranks or 0) // self.nodes)
            flags.append(f"--cpus-per-task={cores}")
        if self.partition:
            flags.append(f"--partition={self.partition}")
        if self.account:
            flags.append(f"--account={self.account}")
        if "--no-requeue" not in named:
            flags += ["--requeue", "--signal=B:USR1@90"]
        return [*flags, *self.options]


@dataclass(frozen=True, kw_only=True)
class Batch:
    """One job, or an array of them, that runs `overlapse` with these words."""

    name: str
    words: Sequence[str]
    resources: Resources
    folder: Path  # For its script, its logs and its job's number.
    parts: int = 0  # Makes an array, whose tasks get --part 1 and so on.

    def __post_init__(self) -> None:
        for flag in self.flags():
            if re.search(r"[\x00-\x1f\\]", flag):
                raise OverlapseError(f"sbatch cannot take a backslash or a line break: {flag!r}")

    @property
    def script_file(self) -> Path:
        return self.folder / f"{self.name}.sbatch"

    @property
    def number_file(self) -> Path:
        return self.folder / f"{self.name}.job"

    def log_file(self, job: str) -> Path:
        return self.folder / f"{self.name}-{job}.log"

    def flags(self) -> list[str]:
        logs = f"{self.folder}/{self.name}".replace("%", "%%")
        return [
            f"--job-name=overlapse-{self.name}",
            f"--chdir={Path.cwd()}",
            f"--output={logs}-{'%A_%a' if self.parts else '%j'}.log",
            "--open-mode=append",
            *([f"--array=1-{self.parts}"] if self.parts else []),
            *self.resources.flags(),
        ]

    def script(self) -> str:
        """What SLURM is sent. It may hold secrets, so it is never written or printed."""
        return self._script(self.flags(), [], _word(self.resources.setup))

    def shown_script(self) -> str:
        """The same without secrets, and with all else that tells this job from another."""
        withheld = [one for one in self.resources.options if not is_harmless_sbatch_option(one)]
        notes = [f"Also give sbatch {one.partition('=')[0]}={fingerprint(one)}" for one in withheld]
        notes += [f"Submitted with {name}={value}" for name, value in shaping_variables().items()]
        setup = _word(self.resources.setup)
        if not is_harmless_setup(self.resources.setup):
            notes.append(f"The set-up was {fingerprint(self.resources.setup)}")
            setup = f'"${{{SETUP}:?must hold the code that --setup was given}}"'
        return self._script([flag for flag in self.flags() if flag not in withheld], notes, setup)

    def _script(self, flags: list[str], notes: list[str], setup: str) -> str:
        lines = ["#!/bin/bash", *(f"#SBATCH {_directive(flag)}" for flag in flags)]
        lines += [f"# {note}" for note in notes]
        lines += ["set -e", "trap '' USR1"]  # The warning of the time limit is for overlapse.
        if paths := python_environment().get("PYTHONPATH"):
            lines.append(f"export PYTHONPATH={shlex.quote(paths)}")
        if self.resources.setup:
            lines.append(f"eval {setup}")
            lines.append(f"cd {_word(os.getcwd())}")
        command = " ".join(map(_word, [sys.executable, "-P", "-m", "overlapse", *self.words]))
        part = ' --part "$SLURM_ARRAY_TASK_ID"' if self.parts else ""
        return "\n".join([*lines, f"exec {command}{part}", ""])

    def refusal(self) -> str | None:
        """Why SLURM would not take this job, if it would not."""
        return self._sbatch("--test-only")[1]

    def submit(self) -> str:
        job, refusal = self._sbatch("--parsable")
        if refusal:
            raise OverlapseError(f"SLURM refused the job ({self.resources}): {refusal}")
        return job

    def _sbatch(self, mode: str) -> tuple[str, str | None]:
        # The flags again, since variables such as SBATCH_PARTITION would override the script's.
        done = slurm("sbatch", mode, *self.flags(), stdin=self.script())
        if done.returncode:
            return "", "; ".join(done.stderr.strip().splitlines()[:3]) or "sbatch gave no reason"
        return done.stdout.strip().rpartition("\n")[2].partition(";")[0], None


def slurm(program: str, *words: str, stdin: str = "") -> "subprocess.CompletedProcess[str]":
    if shutil.which(program) is None:
        raise OverlapseError(
            f"{program} was not found. Run this on the cluster's login node; --dry-run needs none."
        )
    command = [program, *words]
    return subprocess.run(command, input=stdin, capture_output=True, errors="surrogateescape")


def _directive(flag: str) -> str:
    """sbatch reads these lines itself: it expands nothing, but splits at spaces and stops at #."""
    name, equals, value = flag.partition("=")
    if re.fullmatch(r"[\w@%+=:,./-]*", value, re.ASCII):
        return flag
    return name + equals + '"' + value.replace('"', '\\"') + '"'


def _word(text: str) -> str:
    """sbatch refuses a script that holds a carriage return."""
    return shlex.quote(text).replace("\r", "'$'\\r''")
