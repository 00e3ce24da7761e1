"""`overlapse trace --no-report` beside a peer, as whole processes on the same files.

    python benchmarks/trace_speed.py kineto TRACE --peer TRACELENS_CHECKOUT
    python benchmarks/trace_speed.py dense TRACE --peer TRACELENS_CHECKOUT
    python benchmarks/trace_speed.py inspector LOG --peer perf_summary_exporter.py

The input is one rank's real file, repeated to the wanted size and copied to every rank. `dense`
keeps only the events of its collectives. Times are medians, and the tools take turns.
"""

import argparse
import contextlib
import gzip
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

TRACELENS = """
import os, sys
from TraceLens import NcclAnalyser
pool = {"use_multiprocessing": True} if os.environ.get("POOL") else {}
analyser = NcclAnalyser(sys.argv[1:], len(sys.argv) - 1, **pool)
analyser.build_df_long()
calls = analyser.build_df_nccl_implicit_sync_cat()
analyser.build_df_summary_nccl_implicit_sync_cat().to_csv("summary.csv")
calls.to_csv("collectives.csv")
"""
COUNTERS = re.compile(r'("(?:ts|id|correlation|External id)": )([0-9]+)')
INSPECTOR_COUNTERS = re.compile(r'("(?:coll_sn|dump_timestamp_us|\w+_ts)":)([0-9]+)')
EVENT = re.compile(r"\n  \{\n.*?\n  \}", re.DOTALL)


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mib: float


def read(path: Path) -> str:
    data = path.read_bytes()
    return (gzip.decompress(data) if path.suffix == ".gz" else data).decode()


def write_kineto(source: Path, paths: list[Path], size_bytes: float, dense: bool) -> None:
    """Repeat a trace in Kineto's own layout, with time and ids running on, as one group."""
    text, ranks = read(source), len(paths)
    text = re.sub(r'"(world_size|pg_size|Group size)": \d+', rf'"\1": {ranks}', text)
    text = re.sub(r'("(?:ranks|Process Group Ranks)": "?)\[.*?\]', rf"\1{[*range(ranks)]}", text)
    first = text.index("[", text.index('"traceEvents"')) + 1
    found = list(EVENT.finditer(text, first))
    if not found:
        sys.exit(f"{source} is not laid out as Kineto writes it")
    events = [m[0] for m in found if not dense or re.search("nccl|record_param_comms", m[0])]
    parts = COUNTERS.split(",".join(events))
    numbers = [int(number) for number in parts[2::3]]
    times = [n for key, n in zip(parts[1::3], numbers, strict=True) if key == '"ts": ']
    period = max(times) - min(times) + 100_000
    repeats = max(1, round(size_bytes / sum(map(len, events))))
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(path.open("w")) for path in paths]
        for rank, file in enumerate(files):
            file.write(re.sub(r'"rank": \d+', f'"rank": {rank}', text[:first]))
        for repeat in range(repeats):
            parts[2::3] = [str(number + repeat * period) for number in numbers]
            body = "," * (repeat > 0) + "".join(parts)
            for file in files:
                file.write(body)
        for file in files:
            file.write(text[found[-1].end() :])


def write_inspector(source: Path, paths: list[Path], size_bytes: float) -> None:
    """Repeat a log's collectives as one group, with time and sequence numbers running on."""
    text = "".join(line for line in read(source).splitlines(True) if "coll_perf" in line)
    text = re.sub(r'"n_ranks":\d+', f'"n_ranks":{len(paths)}', text)
    parts = INSPECTOR_COUNTERS.split(text)
    keys, numbers = parts[1::3], [int(number) for number in parts[2::3]]
    times = [n for key, n in zip(keys, numbers, strict=True) if key != '"coll_sn":']
    counted = re.findall(r'"id":("\w+").*"coll":("\w+")', text)  # NCCL numbers each apart.
    per_line = map(counted.count, counted)
    period = max(times) - min(times) + 100_000
    steps = [next(per_line) if key == '"coll_sn":' else period for key in keys]
    bodies = []
    for repeat in range(max(1, round(size_bytes / len(text)))):
        parts[2::3] = [str(n + repeat * step) for n, step in zip(numbers, steps, strict=True)]
        bodies.append("".join(parts))
    for rank, path in enumerate(paths):
        path.write_text(re.sub(r'"(rank|pid)":\d+', rf'"\1":{rank}', "".join(bodies)))


def measure(command: list[str], scratch: Path, environment: dict[str, str]) -> Cost:
    """The peak is the larger of one process's own and the sampled sum over its children."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder, tempfile.TemporaryFile() as output:
        started, peak = time.perf_counter(), 0
        child = subprocess.Popen(
            command, cwd=folder, env=os.environ | environment, stdout=output, stderr=output
        )
        watched, looks = psutil.Process(child.pid), 0
        while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
            if (looks := looks + 1) % 20 == 0:
                with contextlib.suppress(psutil.Error):
                    family = [watched, *watched.children(recursive=True)]
                    peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.01)
        wall_s, (_, child.returncode, usage) = time.perf_counter() - started, ended
        if child.returncode:
            output.seek(0)
            sys.exit(f"{command[0]} failed:\n{output.read()[-2000:].decode(errors='replace')}")
    return Cost(wall_s, usage.ru_utime + usage.ru_stime, max(peak / 2**20, usage.ru_maxrss / 1024))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("case", choices=["kineto", "dense", "inspector"])
    parser.add_argument("source", type=Path, help="one rank's real trace or log")
    parser.add_argument("--peer", type=Path, help="default: time overlapse alone")
    parser.add_argument("--peer-python", default=sys.executable, help="has the peer's packages")
    parser.add_argument(
        "--peer-pool", action="store_true", help="also time TraceLens with use_multiprocessing"
    )
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--megabytes", type=float, default=100, help="for each rank")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--inputs", type=Path, help="a folder that keeps the generated files")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        name = f"{options.case}-{options.source.name}-{options.ranks}x{options.megabytes:g}"
        folder = (options.inputs or Path(scratch)).absolute() / name
        suffix = "log" if options.case == "inspector" else "json"
        paths = [folder / f"rank{rank}.{suffix}" for rank in range(options.ranks)]
        if not folder.exists():
            folder.mkdir(parents=True)
            if options.case == "inspector":
                write_inspector(options.source, paths, options.megabytes * 1e6)
            else:
                write_kineto(
                    options.source, paths, options.megabytes * 1e6, options.case == "dense"
                )

        ours = [sys.executable, "-m", "overlapse", "trace", str(folder), "--out=out", "--no-report"]
        tools: dict[str, tuple[list[str], dict[str, str]]] = {"overlapse": (ours, {})}
        if options.peer:
            peer, python = str(options.peer.absolute()), options.peer_python
            if options.case == "inspector":
                tools["exporter"] = [python, peer, "--input_dir", str(folder)], {}
            else:
                command = [python, "-c", TRACELENS, *map(str, paths)]
                tools["TraceLens"] = command, {"PYTHONPATH": peer}
                if options.peer_pool:
                    tools["its pool"] = command, {"PYTHONPATH": peer, "POOL": "1"}
        costs: dict[str, list[Cost]] = {tool: [] for tool in tools}
        for _ in range(options.repeats):
            for tool, (command, environment) in tools.items():
                costs[tool].append(measure(command, Path(scratch), environment))
        print(f"{options.ranks} ranks, {sum(p.stat().st_size for p in paths) / 1e6:.0f} MB in all")

    medians = [Cost(*map(statistics.median, zip(*runs, strict=True))) for runs in costs.values()]
    print(f"{'':12}{'wall_s':>10}{'cpu_s':>10}{'peak_mib':>10}")
    for tool, cost in zip(costs, medians, strict=True):
        print(f"{tool:12}{cost.wall_s:10.2f}{cost.cpu_s:10.2f}{cost.peak_mib:10.0f}")
        if tool != "overlapse":
            ratios = (theirs / own for own, theirs in zip(medians[0], cost, strict=True))
            print(f"{'  ratio':12}" + "".join(f"{ratio:9.1f}x" for ratio in ratios))


if __name__ == "__main__":
    main()
