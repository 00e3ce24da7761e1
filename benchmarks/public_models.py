"""What `tune` and `apply` gain on plain scripts for public models, with two ranks.

    python benchmarks/public_models.py --out runs/public [--nccl-library FILE] [JOB ...]

Each job is tuned under default options. Then the bare script and `apply` are launched by turns and
timed by the script's own clock, beside the best settings by hand and the limit without a link. It
needs transformers and accelerate. Started again, it goes on where it stopped. Without a GPU it runs
one small job on gloo.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, geometric_mean

from overlapse.core.files import read_lines
from overlapse.core.machine import Machine
from overlapse.launch.detect import detect, shared_probe
from overlapse.launch.shared_gpu import gpu_environment
from overlapse.plugin.policy_file import read_policy

SCRIPTS = Path(__file__).with_name("jobs")
TCP_BY_HAND = {"NCCL_MIN_NCHANNELS": 8, "NCCL_SOCKET_NTHREADS": 1, "NCCL_NSOCKS_PERTHREAD": 1}
TOGETHER, LAUNCH_SECONDS, MOST_TUNED_STEPS = 10, 150, 600


@dataclass(frozen=True)
class Job:
    group: str
    model: str
    parallel: str
    tokens: int
    micro_batches: int
    hand: str  # The best settings that were found by hand.
    steps: int  # To time: about three seconds' worth.

    @property
    def name(self) -> str:
        times = f"-x{self.micro_batches}" * (self.micro_batches > 1)
        return f"{self.model}-{self.parallel}-{self.tokens}{times}{'-tcp' * (self.group == 'TCP')}"

    @property
    def tunes(self) -> list[str]:
        return ["tune", "tune-once"] if self.group == "accumulation" else ["tune"]


JOBS = [
    Job("plain", "llama", "ddp", 2048, 1, "buckets", 40),
    Job("plain", "llama", "ddp", 4096, 1, "buckets", 30),
    Job("plain", "gpt2", "ddp", 8192, 1, "buckets", 30),
    Job("plain", "llama", "fsdp2", 4096, 1, "keep", 30),
    Job("plain", "gpt2", "fsdp2", 8192, 1, "keep", 30),
    Job("accumulation", "llama", "ddp", 4096, 4, "buckets", 7),
    Job("accumulation", "llama", "fsdp2", 4096, 4, "keep hold", 7),
    Job("accumulation", "gpt2", "fsdp2", 4096, 4, "keep hold", 8),
    Job("TCP", "gpt2", "ddp", 8192, 1, "", 15),
    Job("TCP", "gpt2", "fsdp2", 8192, 1, "keep prefetch", 15),
    Job("Trainer", "gpt2", "trainer", 4096, 2, "buckets", 20),
]
CPU_JOBS = [Job("accumulation", "small", "fsdp2", 16, 4, "keep hold", 40)]


@dataclass
class Launch:
    job: Job
    arm: str
    turn: Path
    wrapper: list[object] = field(default_factory=list)
    options: list[object] = field(default_factory=list)
    variables: dict[str, int] = field(default_factory=dict)

    def start(self, machine: Machine) -> None:
        job, trainer = self.job, self.job.parallel == "trainer"
        shutil.rmtree(self.turn, ignore_errors=True)
        self.turn.mkdir(parents=True)
        # Ranks with different host ids talk over loopback TCP.
        shell = "LOCAL_RANK=0 " * bool(machine.sharing) + "NCCL_HOSTID=$RANK " * (
            job.group == "TCP"
        )
        command = [
            *self.wrapper,
            *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
            *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
            *("--no-python", "sh", "-c", f'{shell}exec "$@"', "sh", sys.executable),
            SCRIPTS / ("train_with_trainer.py" if trainer else "train.py"),
            *([] if trainer else ["--parallel", job.parallel]),
            *("--model", job.model, "--tokens", job.tokens, "--micro-batches", job.micro_batches),
            *("--turn", self.turn, "--steps", job.steps, *self.options),
        ]
        variables = os.environ | {name: str(value) for name, value in self.variables.items()}
        with open(self.turn / "log", "w") as log:
            self.process = subprocess.Popen(
                list(map(str, command)), env=variables, stdout=log, stderr=log
            )

    def wait_until(self, *files: str) -> None:
        deadline = time.monotonic() + LAUNCH_SECONDS
        while not all((self.turn / name).exists() for name in files):
            self._end_if_tuned()
            if self.process.poll() is not None:
                break
            if time.monotonic() > deadline:
                sys.exit(f"{self.turn} took too long")
            time.sleep(0.05)
        if self.process.poll():
            sys.exit(f"{self.turn} failed:\n{(self.turn / 'log').read_text()[-3000:]}")

    def _end_if_tuned(self) -> None:
        last = self.turn / "last-step"
        if self.arm in self.job.tunes and not last.exists():
            advises = self.arm == "tune" and self.job.group == "accumulation"
            blocks = read_lines(self.turn / "run/tune/samples.jsonl")
            if any(block["stage"] == "settled" for block in blocks):
                last.write_text(str(blocks[-1]["step"] + 3 * blocks[-1]["steps"] + 4))
            elif ends := decisions(self.turn, *(["advice"] if advises else ["adopt", "keep"])):
                last.write_text(str(ends[0]["step"] + 4))


def decisions(turn: Path, *events: str) -> list[dict]:
    return [d for d in read_lines(turn / "run/tune/decisions.jsonl") if d["event"] in events]


def take_turns(launches: list[Launch], machine: Machine) -> None:
    """Start the launches together, and let one at a time train."""
    with gpu_environment(machine) as variables, contextlib.ExitStack() as stack:
        before = dict(os.environ)
        stack.callback(lambda: (os.environ.clear(), os.environ.update(before)))
        os.environ.update(variables, GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")
        for launch in launches:
            launch.start(machine)
            stack.callback(launch.process.wait)
            stack.callback(launch.process.terminate)
        for launch in launches:
            launch.wait_until("ready-0", "ready-1")
        for launch in launches:
            began = time.monotonic()
            (launch.turn / "go").touch()
            launch.wait_until("done-0", "done-1")
            print(f"{launch.job.name} {launch.arm}: {time.monotonic() - began:.0f} s", flush=True)
        for launch in launches:
            launch.wait_until("never")


def overlapse(machine: Machine, *words: object) -> list[object]:
    library = ["--nccl-library", machine.nccl_library] if machine.nccl_library else []
    return [sys.executable, "-m", "overlapse", *words, *library, "--"]


def tune(jobs: list[Job], out: Path, machine: Machine) -> None:
    launches = []
    for job in jobs:
        for arm in job.tunes:
            if not ((turn := out / job.name / arm) / "done-0").exists():
                words = ["tune", "--out", turn / "run", *["--reduce-once"] * (arm == "tune-once")]
                options = ["--steps", MOST_TUNED_STEPS]
                launches.append(Launch(job, arm, turn, overlapse(machine, *words), options))
    for first in range(0, len(launches), TOGETHER):
        take_turns(launches[first : first + TOGETHER], machine)


def timed_launches(job: Job, out: Path, machine: Machine, rounds: int) -> list[Launch]:
    folder, launches = out / job.name, []
    for number in range(rounds):
        launches.append(Launch(job, "bare", folder / f"bare-{number}"))
        for arm, tuned in zip(("apply", "apply-once"), job.tunes, strict=False):
            wrapper = overlapse(machine, "apply", folder / tuned / "run")
            launches.append(Launch(job, arm, folder / f"{arm}-{number}", wrapper))
    phases = ["as is", *["once"] * (job.group == "accumulation"), "no link"]
    options = ["--hand", *job.hand.split(), "--phases", *phases]
    variables = TCP_BY_HAND if job.group == "TCP" else {}
    between = [Launch(job, "hand", folder / "hand", [], options, variables)]
    # `tune` prints its gain over the step with the probed variables.
    if variables := dict(read_policy(folder / "tune/run").variables):
        between.append(Launch(job, "variables", folder / "variables", variables=variables))
    middle = len(launches) // rounds
    return launches[:middle] + between + launches[middle:]


def time_jobs(jobs: list[Job], out: Path, machine: Machine, rounds: int) -> None:
    """A job that was cut short is timed anew, so that its launches are neighbours in time."""
    batch: list[Launch] = []
    for job in jobs:
        launches = timed_launches(job, out, machine, rounds)
        if not all((launch.turn / "result.json").exists() for launch in launches):
            batch += launches
        if batch and (len(batch) > TOGETHER or job == jobs[-1]):
            take_turns(batch, machine)
            batch = []


def row_of(job: Job, out: Path) -> dict[str, float]:
    def times(arm: str, phase: str = "as is") -> list[float]:
        files = sorted((out / job.name).glob("*/result.json"))
        own = [file for file in files if file.parent.name.rstrip("-0123456789") == arm]
        return [json.loads(file.read_text())["step_ms"][phase] for file in own]

    def ms(arm: str, phase: str = "as is") -> float:
        return fmean(times(arm, phase) or [float("nan")])

    def printed(arm: str, *events: str) -> float:
        last = decisions(out / job.name / arm, *events)[:1]
        return last[0]["speedup"]["value"] if last and last[0]["event"] != "keep" else 1.0

    bare, base = ms("bare"), ms("variables") if ms("variables") > 0 else ms("bare")
    row = {"bare_ms": bare, "apply": bare / ms("apply"), "by_hand": bare / ms("hand")}
    each = [a / b for a, b in zip(times("bare"), times("apply"), strict=False)]
    row |= {"rounds": len(each), "least": min(each), "most": max(each)}
    row |= {"no_link": bare / ms("hand", "no link"), "printed": printed("tune", "adopt", "keep")}
    row["remeasured"] = base / ms("apply")
    row["settled_at"] = decisions(out / job.name / "tune", "adopt", "keep")[0]["step"]
    if job.group == "accumulation":
        row |= {"once": bare / ms("apply-once"), "once_by_hand": bare / ms("hand", "once")}
        row["once_printed"] = printed("tune-once", "adopt", "keep")
        row["once_advised"] = row["printed"] * printed("tune", "advice")
    return row


def report(jobs: list[Job], out: Path) -> None:
    import pandas as pd

    done = [job for job in jobs if (out / job.name / "apply-0/result.json").exists()]
    if done:
        table = pd.DataFrame({(job.group, job.name): row_of(job, out) for job in done}).T
        gains = table[
            table.columns.intersection(["apply", "by_hand", "no_link", "once", "once_by_hand"])
        ]
        print(table.round(3).to_string(na_rep=""), "\nGeometric means", sep="\n")
        means = gains.groupby(level=0, sort=False).agg(lambda c: geometric_mean(c.fillna(1)))
        print(means.where(gains.groupby(level=0).count() > 0).round(3).to_string(na_rep=""))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("jobs", nargs="*", help="default: all")
    parser.add_argument("--out", type=Path, default=Path("runs/public"))
    parser.add_argument("--nccl-library")
    parser.add_argument("--rounds", type=int, default=2, help="launches of each arm; 0 only tunes")
    parser.add_argument("--report", action="store_true", help="only print what has been measured")
    options = parser.parse_args()
    out, known = options.out.absolute(), {job.name: job for job in JOBS + CPU_JOBS}
    if unknown := set(options.jobs) - known.keys():
        parser.error(f"unknown job {unknown.pop()}. Choose from: {', '.join(known)}")
    with contextlib.nullcontext() if options.report else shared_probe():
        if not options.report:
            machine = detect(ranks=2, nccl_library=options.nccl_library)
            print(machine.label, flush=True)
            jobs = [known[name] for name in options.jobs] or (JOBS if machine.gpu else CPU_JOBS)
            tune(jobs, out, machine)
            time_jobs(jobs if options.rounds else [], out, machine, options.rounds)
    report(list(known.values()), out)


if __name__ == "__main__":
    main()
