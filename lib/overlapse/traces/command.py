"""`trace`."""

import argparse
import atexit
import gc
import re
import sys

from overlapse.core.commands import Commands, inert, show

_SHOWN_ROWS = 12
_SHOWN = (
    *("collective", "dtype", "ranks", "size_bytes", "count"),
    *("total_us", "mean_time_us", "mean_busbw_gb_s"),
)


def _ranks(text: str) -> list[int]:
    parts = [
        re.fullmatch(r"([0-9]{1,6})(?:-([0-9]{1,6}))?", part.strip()) for part in text.split(",")
    ]
    if not all(parts):
        raise argparse.ArgumentTypeError(f"{text!r} is no list of ranks, such as 0-3,8")
    return [n for p in filter(None, parts) for n in range(int(p[1]), int(p[2] or p[1]) + 1)]


def _trace(arguments: argparse.Namespace) -> int:
    # Reading makes no cycles, and looking for them among pandas' objects takes a tenth of a run.
    gc.disable()
    try:
        return _analyse(arguments)
    finally:
        atexit.register(gc.freeze)
        gc.enable()


def _analyse(arguments: argparse.Namespace) -> int:
    import logging

    from overlapse.traces.analysis import TraceAnalysis, fewer, workload_lines
    from overlapse.traces.findings import printed
    from overlapse.traces.folder import REPORT, Folder
    from overlapse.traces.read import PROGRESS

    if arguments.out is not None:
        Folder(arguments.out, arguments.overwrite)  # Refuse before the long part.
    if sys.stderr.isatty():
        PROGRESS.addHandler(logging.StreamHandler())
        PROGRESS.setLevel(logging.INFO)
    paths = arguments.paths if len(arguments.paths) > 1 else arguments.paths[0]
    analysis = TraceAnalysis(paths, baseline=arguments.baseline, all_ranks=arguments.all_ranks)
    saved = analysis.save(
        arguments.out,
        report=arguments.report,
        overwrite=arguments.overwrite,
        step=arguments.step,
        ranks=arguments.ranks,
    )
    for problem in fewer(analysis.problems()):
        print(f"overlapse: warning: {inert(problem)}", file=sys.stderr)

    lines = [repr(analysis), "", *printed(analysis.table("steps"), analysis.findings()), ""]
    summary = analysis.table("summary")
    if len(summary):
        columns = [*_SHOWN, *["format"] * (summary["format"].nunique() > 1)]
        shown = summary.groupby("format").head(_SHOWN_ROWS)[columns]
        lines += [
            "Totals over the trace:",
            shown.astype({"ranks": float, "size_bytes": float}).to_string(
                index=False,
                na_rep="",
                float_format=lambda v: f"{v:.0f}" if v >= 1000 or v.is_integer() else f"{v:.4g}",
            ),
            *[f"and {len(summary) - len(shown):,} more in summary.csv"]
            * (len(summary) > len(shown)),
            "",
        ]
    where = f"Report: {saved / REPORT}" if arguments.report else f"Tables: {saved}"
    lines.append(where)
    if arguments.report or arguments.step is not None:
        lines += workload_lines(analysis, saved, arguments.step)
    show(inert("\n".join(lines)))
    return 0


def add(command: Commands) -> None:
    trace = command(
        _trace,
        "say where a traced step's time goes, and why",
        "overlapse trace profiles/ --baseline runs/idle --out analysis",
    )
    trace.add_argument(
        "paths",
        nargs="+",
        metavar="PATH",
        help="files, folders or patterns: PyTorch, NCCL Inspector or example-profiler traces",
    )
    trace.add_argument("--out", metavar="DIR", help="default: new, under ./runs")
    trace.add_argument(
        "--baseline",
        action="append",
        metavar="PATH",
        help="a run folder or nccl-tests output from idle GPUs; may be repeated",
    )
    trace.add_argument(
        "--all-ranks",
        action="store_true",
        help="no rank's file is missing, so count the ranks of the example profiler's groups",
    )
    trace.add_argument(
        "--no-report", dest="report", action="store_false", help="only tables and the timeline"
    )
    trace.add_argument(
        "--step",
        type=int,
        metavar="N",
        help="the ProfilerStep to draw, and for workload.json; default: a typical one",
    )
    trace.add_argument(
        "--ranks", type=_ranks, metavar="LIST", help="the ranks to draw it for, such as 0-3,8"
    )
    trace.add_argument("--overwrite", action="store_true", help="replace an analysis in DIR")
