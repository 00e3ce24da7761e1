"""Whether `trace` names a cause that was planted in a real job, and what removing it saves.

    python benchmarks/planted_causes.py --out runs/planted [--nccl-library FILE] [CASE ...]
    python benchmarks/planted_causes.py --out runs/planted --report

Two ranks run each job with its cause and without, by turns and with no profiler, which gives the
true saving. Then the job with the cause is recorded as `overlapse profile` does it. The gloo jobs
want 6 idle cores for each launch. On a GPU, each rank has half of the SMs, so that one rank's pause
does not speed up the other. Started again, it goes on where it stopped.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median

from jobs.planted_cases import CASES, Case

from overlapse.core.machine import cores
from overlapse.launch.detect import detect
from overlapse.launch.shared_gpu import gpu_environment

SCRIPT = Path(__file__).with_name("jobs") / "planted.py"
TOLERANCE, LEAST_SHARE = 0.25, 0.1  # Of a stated saving, and of the step for it to be scored.
# Fresh memory costs a page fault for each page, which would make the steps uneven.
ON_CPU = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**32)}
ON_CPU["CUDA_VISIBLE_DEVICES"] = ""


def launch(cases: list[Case], out: Path, seconds: float, variables: dict[str, str]):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    words = [SCRIPT, out, cases[0].healthy.backend, seconds, *(case.name for case in cases)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | variables
    return subprocess.Popen([*torchrun, *map(str, words)], env=environment)


def capture(cases: list[Case], out: Path, seconds: float, nccl_library: str | None) -> None:
    left = [case for case in cases if not (out / case.name / "times.json").exists()]
    gloo, nccl = ([c for c in left if c.healthy.backend == name] for name in ("gloo", "nccl"))
    shares = min(len(gloo), max(1, (cores() - 4) // 6))
    with contextlib.ExitStack() as stack:
        launches = [launch(gloo[n::shares], out, seconds, ON_CPU) for n in range(shares)]
        if nccl and (machine := detect(ranks=2, nccl_library=nccl_library)).gpu:
            print(machine.label, flush=True)
            variables = stack.enter_context(gpu_environment(machine))
            # This variable would override each group's own number of channels.
            variables["NCCL_MAX_NCHANNELS"] = variables.pop("NCCL_MAX_CTAS", "32")
            variables["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] = "50"
            launches.append(launch(nccl, out, seconds, variables))
        for running in launches:
            running.wait()


def judge(case: Case, folder: Path) -> dict[str, object]:
    from overlapse import TraceAnalysis

    times = json.loads((folder / "times.json").read_text())
    baseline = folder / "baseline.csv"
    analysis = TraceAnalysis(folder / "torch", baseline=baseline if baseline.exists() else None)
    causes, step_ms = analysis.table("causes"), median(times["planted"])
    row = {"step_ms": step_ms, "traced_ms": analysis.table("steps")["step_us"].mean() / 1000}
    top, ranks, saving_us = "", "", float("nan")
    if len(causes):
        top, ranks, saving_us = causes.iloc[0][["cause", "ranks", "saving_us"]]
    row |= {"top": top, "ranks": ranks, "named": (top, ranks) == (case.cause, case.ranks)}
    row["stated_ms"] = saving_us / 1000
    if case.cause:
        row["saved_ms"] = saved_ms = step_ms - median(times["removed"])
        if row["named"] and saved_ms > LEAST_SHARE * step_ms:
            row["error"] = saving_us / 1000 / saved_ms - 1
    return row


def report(cases: list[Case], out: Path) -> None:
    import pandas as pd

    done = [case for case in cases if (out / case.name / "times.json").exists()]
    for title, chosen in {
        "Healthy": [case for case in done if not case.cause],
        "Used to write the rules": [case for case in done if case.cause and not case.held_out],
        "Written after the rules": [case for case in done if case.cause and case.held_out],
    }.items():
        if chosen:
            table = pd.DataFrame([judge(c, out / c.name) for c in chosen], [c.name for c in chosen])
            print(f"\n{title}\n{table.round(2).to_string(na_rep='')}")
            print(f"Right: {table['named'].sum()} of {len(table)}.")
            if "error" in table:
                near = (table["error"].abs() <= TOLERANCE).sum()
                print(f"Saving within {TOLERANCE:.0%}: {near} of {table['error'].count()}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", help="default: all")
    parser.add_argument("--out", type=Path, default=Path("runs/planted"))
    parser.add_argument("--nccl-library")
    parser.add_argument("--seconds", type=float, default=3600, help="start no job after so long")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--capture", action="store_true", help="only measure and record")
    only.add_argument("--report", action="store_true", help="only judge what has been recorded")
    options = parser.parse_args()
    known = {case.name: case for case in CASES}
    if unknown := set(options.cases) - known.keys():
        parser.error(f"unknown case {unknown.pop()}. Choose from: {', '.join(known)}")
    cases, out = [known[name] for name in options.cases or known], options.out.absolute()
    if not options.report:
        capture(cases, out, options.seconds, options.nccl_library)
    if not options.capture:
        report(cases, out)


if __name__ == "__main__":
    main()
