"""How commands grow with their input: each at a usual size, and at ten times that.

    python benchmarks/growth.py
    python benchmarks/growth.py log table --against OTHER_CHECKOUT

Each case writes its own input, and runs the command as a whole process. With --against, another
checkout runs on the same input, and the ratios are its figures over ours.
"""

import argparse
import gzip
import json
import random
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from trace_speed import measure, read

CHECKOUT = Path(__file__).absolute().parents[1]
LISTED_RANKS = 30  # PyTorch cuts a longer list in a kernel's args.
FIGURES = ("wall_s", "cpu_s", "peak_mib", "saved_mb")


class Case(NamedTuple):
    usual: int
    unit: str
    write: Callable[[Path, int], None]  # Fills a folder with an input of this size.
    command: str  # {input} is that folder. What the command saves in {out} is weighed.


def write_traces(folder: Path, ranks: int) -> None:
    """The shipped trace's four ranks in turn, with the calls of one group that holds them all."""
    everyone = list(range(ranks))
    listed = (
        everyone if ranks <= LISTED_RANKS else [*everyone[: LISTED_RANKS - 1], "...", ranks - 1]
    )
    traces: list[dict[str, Any]] = []
    for path in sorted((CHECKOUT / "lib/overlapse/data/trace").glob("*.json*")):
        traces.append(trace := json.loads(read(path)))
        trace["traceEvents"] = [e for e in trace["traceEvents"] if is_of_all(e.get("args", {}))]
        for args in (e["args"] for e in trace["traceEvents"] if "Group size" in e.get("args", {})):
            args["Group size"] = ranks
            args["Process Group Ranks"] = f"[{', '.join(map(str, listed))}]"
            if "gather" in args["Collective name"]:
                args["Out msg nelems"] = ranks * args["In msg nelems"]
            elif "scatter" in args["Collective name"]:
                args["In msg nelems"] = ranks * args["Out msg nelems"]
    group = {"pg_name": "0", "pg_size": ranks, "ranks": everyone}
    for rank in everyone:
        info = {"rank": rank, "world_size": ranks, "pg_count": 1, "pg_config": [group]}
        text = json.dumps(traces[rank % len(traces)] | {"distributedInfo": info})
        (folder / f"rank{rank}.json.gz").write_bytes(gzip.compress(text.encode(), 1))


def is_of_all(args: dict[str, Any]) -> bool:
    transfer = args.get("Collective name") in ("send", "recv")
    return args.get("Process Group Name", "0") == "0" and not transfer


def write_log(folder: Path, megabytes: int) -> None:
    """Eight ranks under COLL and TUNING. No two calls have the same number or buffers."""
    chance = random.Random(0)
    names = ("AllGather", "ReduceScatter", "AllReduce")
    step = [(chance.choice(names), chance.randrange(1, 2**24)) for _ in range(100)]
    with (folder / "nccl.log").open("w") as file:
        file.write("node1:7100:7100 [0] NCCL INFO NCCL version 2.30.7+cuda13.0\n")
        for rank in range(8):
            file.write(
                f"node1:{7100 + rank}:{7100 + rank} [{rank}] NCCL INFO comm 0x55d0c8a4{rank}000 "
                f"rank {rank} nranks 8 cudaDev {rank} busId 1 commId 0x5 - Init COMPLETE\n"
            )
        number = 0
        while file.tell() < megabytes * 10**6:
            for name, count in step:
                number, buffer = number + 1, 0x7F0000000000 + 512 * chance.getrandbits(28)
                for rank in reversed(range(8)):
                    writer = f"node1:{7100 + rank}:{7100 + rank} [{rank}] NCCL INFO {name}:"
                    file.write(
                        f"{writer} opCount {number:x} sendbuff {buffer:#x} recvbuff {buffer:#x} "
                        f"count {count} datatype 9 op 0 root 0 comm 0x55d0c8a4{rank}000 "
                        "[nranks=8] stream 0x3e6c2cc0\n"
                    )
                choice = "Algo RING proto SIMPLE channel{Lo..Hi}={0..7}"
                file.write(f"{writer} {2 * count} Bytes -> {choice}\n")


def write_hung_log(folder: Path, megabytes: int) -> None:
    """The same, without rank 0's last call."""
    write_log(folder, megabytes)
    with (folder / "nccl.log").open("r+b") as file:
        start = file.seek(-1000, 2)
        file.truncate(start + file.read().rindex(b"node1:7100:7100 [0]", 0, -150))


def write_table(folder: Path, rows: int) -> None:
    """A sampling table of one curve, in which every size differs."""
    chance = random.Random(0)
    with (folder / "H100_allreduce_fp16_1_4.csv").open("w") as file:
        file.write("shape,nodes,GPUsPerNode,dur(us)\n")
        for row in range(1, rows + 1):
            elements = row * (10**9 // rows)
            file.write(f"{elements},1,4,{(20 + elements / 1e5) * chance.gauss(1, 0.02):.3f}\n")


CASES = {
    "trace": Case(102, "ranks", write_traces, "trace {input} --out {out}"),
    "log": Case(100, "MB", write_log, "read {input}"),
    "hung-log": Case(100, "MB", write_hung_log, "read {input}"),
    "table": Case(100_000, "rows", write_table, "read {input} --csv"),
    "fit": Case(100_000, "rows", write_table, "fit {input} --out {out}"),
}


def run(case: Case, checkout: Path, folder: Path) -> list[float]:
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out")
        words = [word.format(input=folder, out=out) for word in case.command.split()]
        environment = {"PYTHONPATH": str(checkout.absolute() / "lib")}
        cost = measure([sys.executable, "-m", "overlapse", *words], Path(scratch), environment)
        return [*cost, sum(path.stat().st_size for path in out.rglob("*")) / 1e6]


def compare(case: Case, size: int, checkouts: list[Path], repeats: int) -> list[list[float]]:
    """The median figures of each checkout. They take turns."""
    with tempfile.TemporaryDirectory() as folder:
        case.write(Path(folder), size)
        turns = [[run(case, one, Path(folder)) for one in checkouts] for _ in range(repeats)]
    return [
        [statistics.median(figure) for figure in zip(*runs, strict=True)]
        for runs in zip(*turns, strict=True)
    ]


def show(label: str, figures: list[float], over: list[float] | None = None) -> None:
    cells = [f"{figure:.1f}" if figure else "" for figure in figures]
    if over:
        cells = [f"{a / b:.1f}x" if b else "" for a, b in zip(figures, over, strict=True)]
    print(f"{label:28}" + "".join(f"{cell:>10}" for cell in cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", help=f"default: {' '.join(CASES)}")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="another copy of the repo")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()
    if unknown := [name for name in options.cases if name not in CASES]:
        parser.error(f"unknown case {unknown[0]!r}. Choose from: {', '.join(CASES)}")
    if options.against and not (options.against / "lib" / "overlapse").is_dir():
        parser.error(f"--against: {options.against} has no lib/overlapse")

    checkouts = [CHECKOUT, *filter(None, [options.against])]
    print(f"{'':28}" + "".join(f"{name:>10}" for name in FIGURES))
    for name in options.cases or CASES:
        case, ours = CASES[name], []
        usual = max(1, round(case.usual * options.scale))
        for size in (usual, 10 * usual):
            own, *others = compare(case, size, checkouts, options.repeats)
            show(f"{name}, {size:,} {case.unit}", own)
            for other in others:
                show("  the other checkout", other)
                show("  ratio", other, own)
            ours.append(own)
        show("  ten times over usual", ours[1], ours[0])


if __name__ == "__main__":
    main()
