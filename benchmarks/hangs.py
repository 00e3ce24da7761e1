"""Whether `overlapse watch` names the rank behind a hang, and how soon, on real gloo jobs.

    python benchmarks/hangs.py
    python benchmarks/hangs.py gil stop --ranks 8 --nodes 2 --repeats 3

Each job has one kind of fault, on a rank chosen at random, or one healthy pause of three times the
stall limit. `late_s` runs from the fault to the verdict, less that limit. A verdict counts as right
only if it names the planted ranks and no other, both as printed and as `overlapse hang` reads the
saved evidence. With --nodes, that many watchers on this machine each start a torchrun.
"""

import argparse
import contextlib
import csv
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

JOB = Path(__file__).absolute().with_name("jobs") / "hanging.py"
OVERLAPSE = [sys.executable, "-m", "overlapse"]
HANGS = (
    *("sleep", "lock", "spin", "gil", "gil_in_thread", "stop", "loader", "stop,lock"),
    *("skip", "extra", "operation", "order", "send", "new_group"),
)
FAILURES = ("kill", "error", "leave")  # On gloo the other ranks then fail too, and do not hang.
PAUSES = ("writing", "save_checkpoint", "scoring", "tracing", "child", "everyone")
NAMED = r"^Ranks? ([\d, and-]+?)(?:, on nodes? .*?,)? (?:is|are) (?:at fault|the ones? to look at)"
VERDICT = re.compile(r"overlapse: the job (hangs|failed)")


class Case(NamedTuple):
    kind: str
    ranks: int
    planted: list[int]


class Result(NamedTuple):
    case: Case
    named: list[int]
    late_s: float | None
    is_right: bool
    output: str


def commands(case: Case, options: argparse.Namespace) -> list[list[str]]:
    pause = f"--pause={3 * options.stall_seconds}"
    job = [str(JOB), case.kind, ",".join(map(str, case.planted)), pause]
    if options.fork:
        return [[sys.executable, *job, f"--fork={case.ranks}"]]
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={options.nodes}", *place]
    each = f"--nproc-per-node={case.ranks // options.nodes}"
    return [[*torchrun, each, f"--node-rank={node}", *job] for node in range(options.nodes)]


def ranks_in(text: str) -> set[int]:
    runs = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {rank for low, high in runs for rank in range(int(low), int(high or low) + 1)}


def saved_verdict(folder: str) -> set[int]:
    saved = map(str, Path(folder).glob("*/hang-*"))
    table = subprocess.run([*OVERLAPSE, "hang", "--csv", *saved], capture_output=True, text=True)
    rows = csv.DictReader(table.stdout.splitlines())
    return {int(row["rank"]) for row in rows if row["verdict"] in ("culprit", "suspect")}


def run(case: Case, options: argparse.Namespace) -> Result:
    watch = [*OVERLAPSE, "watch", f"--stall-seconds={options.stall_seconds}", "--kill"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    reading, writing = os.pipe()
    with tempfile.TemporaryDirectory() as out, contextlib.ExitStack() as running:
        limit = ["timeout", "-k", "40", str(options.limit)]
        nodes = [
            running.enter_context(
                subprocess.Popen(
                    [*limit, *watch, f"--out={out}/{node}", "--", *command],
                    env=environment,
                    stdout=writing,
                    stderr=writing,
                )
            )
            for node, command in enumerate(commands(case, options))
        ]
        os.close(writing)
        with open(reading, errors="replace") as pipe:
            lines = [(time.time(), line) for line in pipe]
        statuses = [node.wait() for node in nodes]
        output = "".join(line for _, line in lines)
        named = ranks_in(" ".join(re.findall(NAMED, output, re.MULTILINE)))
        if case.kind in PAUSES:
            is_right = not any(statuses) and not VERDICT.search(output)
            return Result(case, sorted(named), None, is_right, output)
        if case.kind in FAILURES:
            named |= ranks_in(" ".join(re.findall(r"failed with status \d+: rank (\d+)", output)))
        agrees = case.kind in ("error", "leave") or saved_verdict(out) == named
    began = re.search(r"begins at (\S+)", output)
    told = next((when for when, line in lines if VERDICT.search(line)), None)
    late_s = told - float(began[1]) - options.stall_seconds if began and told else None
    is_right = agrees and named == set(case.planted) and late_s is not None and late_s < 10
    return Result(case, sorted(named), late_s, is_right, output)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="*", default=[*HANGS, *FAILURES, *PAUSES])
    parser.add_argument("--ranks", type=int, nargs="+", default=[4, 8])
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--stall-seconds", type=float, default=5)
    parser.add_argument("--limit", type=float, default=300, help="seconds for a job")
    parser.add_argument("--jobs", type=int, default=1, help="how many run at once")
    parser.add_argument("--fork", action="store_true", help="a quicker start than torchrun's")
    parser.add_argument("--logs", type=Path, help="a folder for each job's output")
    options = parser.parse_args()
    chance = random.Random(options.seed)
    cases = [
        Case(kind, ranks, chance.sample(range(ranks), kind.count(",") + 1))
        for ranks in options.ranks * options.repeats
        for kind in options.kinds
    ]
    print(f"{'kind':16}{'ranks':>6}{'planted':>10}{'named':>14}{'late_s':>8}")
    right = 0
    with ThreadPoolExecutor(options.jobs) as pool:
        for number, result in enumerate(pool.map(lambda case: run(case, options), cases)):
            (kind, ranks, planted), right = result.case, right + result.is_right
            late = "" if result.late_s is None else f"{result.late_s:.1f}"
            row = f"{kind:16}{ranks:6}{planted!s:>10}{result.named!s:>14}{late:>8}"
            print(row + "  WRONG" * (not result.is_right), flush=True)
            if options.logs:
                options.logs.mkdir(parents=True, exist_ok=True)
                (options.logs / f"{number}-{kind}-{ranks}.log").write_text(result.output)
    print(f"{right} of {len(cases)} right")
    return int(right < len(cases))


if __name__ == "__main__":
    sys.exit(main())
