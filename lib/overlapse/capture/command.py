"""`profile`."""

import argparse
import textwrap
from typing import TYPE_CHECKING

from overlapse.capture.options import PATTERNS, TOOLS, Window
from overlapse.core.commands import Commands, show
from overlapse.core.errors import OverlapseError, tell
from overlapse.hangs.watch.options import add_arguments

if TYPE_CHECKING:
    from overlapse.capture.result import Profile

_PLANNED = ("tools", "out", "skip", "steps", "nccl_path", "nccl_library", "stall_seconds", "kill")


def _profile(arguments: argparse.Namespace) -> int:
    from overlapse.capture.passes import this_task
    from overlapse.capture.run import plan_of, profile, run_patterns

    if arguments.saved is not None:
        return _analyse_saved(arguments)
    options = {name: getattr(arguments, name) for name in _PLANNED}
    command, ranks_per_gpu, report = arguments.command, arguments.ranks_per_gpu, arguments.report
    if arguments.patterns is not None:
        rows = run_patterns(arguments.patterns, command, plan_of(**options), ranks_per_gpu, report)
        if this_task().number == 0:
            show("\n".join(map(_pattern_lines, rows)))
        return int(any(row["status"] == "failed" for row in rows))
    result = profile(command, **options, ranks_per_gpu=ranks_per_gpu, report=report)
    if this_task().number == 0:
        tell(_summary(result, report, has_run=True))
    return result.exit_status


def _analyse_saved(arguments: argparse.Namespace) -> int:
    from overlapse.capture.analysis import analyse, captures_in

    if arguments.command or arguments.patterns is not None or arguments.out is not None:
        raise OverlapseError(
            "--from analyses a capture in its own folder: leave out --out and what to run"
        )
    for folder in captures_in(arguments.saved):
        show(_summary(analyse(folder, arguments.report, strict=True), arguments.report))
    return 0


def _summary(result: "Profile", report: bool, has_run: bool = False) -> str:
    from overlapse.traces.folder import REPORT

    problems, findings, ending = result.problems(), result.findings(), []
    has_failed = has_run and any(problem.startswith("The job ") for problem in problems[:1])
    if has_failed:  # The first line has said so.
        problems = problems[1:]
    if result.analysis:
        from overlapse.traces.analysis import fewer, workload_lines
        from overlapse.traces.findings import printed

        problems = fewer(problems)
        findings = printed(result.analysis.table("steps"), findings)
    if result.captured:
        lead = ["What was captured before the job failed:"] * has_failed
        ending = ["", *lead, *findings] if findings else []
        ending += ["", f"Captured with {', '.join(result.captured)}: {result.out}"]
    if result.analysis and report:
        ending.append(f"Report: {result.out / REPORT}")
        if "torch" in result.captured:
            ending += workload_lines(result.analysis, result.out)
    return "\n".join([*(f"overlapse: warning: {problem}" for problem in problems), *ending])


def _pattern_lines(row: dict[str, str]) -> str:
    note = row["note"] if row["folder"] else ""
    lines = textwrap.wrap(note, 100, initial_indent="  ", subsequent_indent="  ")
    return "\n".join(
        [f"{row['pattern']:<13}{row['status']:<13}{row['folder'] or row['note']}", *lines]
    )


def add(command: Commands) -> None:
    profile = command(
        _profile,
        "capture a command's traces, and analyse them",
        "overlapse profile --with torch,inspector -- torchrun --nproc-per-node 8 train.py",
        "[options] -- COMMAND\n       overlapse profile [options] --pattern NAMES [-- LAUNCHER]"
        "\n       overlapse profile --from DIR [--no-report]",
    )
    profile.set_defaults(in_place_of_command=("patterns", "saved"))
    profile.add_argument(
        "--with",
        dest="tools",
        default="torch",
        metavar="TOOLS",
        help=f"all, or any of {','.join(TOOLS)} (default: torch); two plugins mean two passes",
    )
    profile.add_argument(
        "--pattern",
        dest="patterns",
        metavar="NAMES",
        help=f"in place of a command: all, or any of {', '.join(PATTERNS)}",
    )
    profile.add_argument(
        "--from", dest="saved", metavar="DIR", help="run nothing, and analyse an earlier capture"
    )
    profile.add_argument("--out", metavar="DIR", help="default: new, under ./runs")
    for name, meaning in (
        ("skip", "steps before torch's profiler starts"),
        ("steps", "steps that it records; 0 is all the rest"),
    ):
        profile.add_argument(
            f"--{name}",
            type=int,
            default=getattr(Window, name),
            metavar="N",
            help=f"{meaning} (default: %(default)s)",
        )
    profile.add_argument(
        "--nccl-path", metavar="DIR", help="where NCCL's plugins were built (default: $NCCL_PATH)"
    )
    profile.add_argument(
        "--ranks-per-gpu",
        type=int,
        metavar="N",
        help="let N ranks share one GPU (default: with one GPU, torchrun's --nproc-per-node)",
    )
    add_arguments(profile)
    profile.add_argument("--nccl-library", metavar="FILE", help="a libnccl.so.2 to preload")
    profile.add_argument(
        "--no-report", dest="report", action="store_false", help="only tables and the timeline"
    )
