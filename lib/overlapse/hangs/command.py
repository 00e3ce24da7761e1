"""`hang`."""

import argparse
import sys

from overlapse.core.commands import Commands, inert, show


def _hang(arguments: argparse.Namespace) -> int:
    from overlapse.hangs import verdict
    from overlapse.hangs.read import fewer, read

    reading = read(arguments.paths, _show_progress if sys.stderr.isatty() else None)
    for problem in fewer(reading.problems):
        print(f"overlapse: left out: {inert(problem)}", file=sys.stderr)
    if not arguments.csv:
        show(verdict.text(reading.diagnosis))  # Before the tables and plotting are loaded.
    saves = arguments.out is not None or (reading.diagnosis.hung and not arguments.csv)
    saves &= arguments.report
    if not (arguments.csv or saves):
        return 0

    from overlapse.hangs.analysis import REPORT, HangAnalysis
    from overlapse.results.csv_export import csv_text

    analysis = HangAnalysis._of(reading)
    if arguments.csv:
        show(inert(csv_text(analysis.table("ranks"))))
    if saves:
        report = analysis.save(arguments.out, overwrite=arguments.overwrite) / REPORT
        print(f"\nReport: {report}", file=sys.stderr if arguments.csv else sys.stdout)
    return 0


def _show_progress(done: int, files: int) -> None:
    line = f"Reading file {done:,} of {files:,}" if done < files else ""
    print(f"\r{line:40}\r", end="", file=sys.stderr, flush=True)


def add(command: Commands) -> None:
    hang = command(
        _hang,
        "name the ranks behind a hang, from the files that the job left",
        "overlapse hang dumps/ job.log",
    )
    hang.add_argument(
        "paths",
        nargs="+",
        metavar="PATH",
        help="files, folders or patterns: flight-recorder dumps, the job's output, NCCL_DEBUG "
        "logs, the report of ncclras, or a folder that `overlapse watch` saved",
    )
    hang.add_argument("--csv", action="store_true", help="print only CSV, a row for each rank")
    where = hang.add_mutually_exclusive_group()
    where.add_argument("--out", metavar="DIR", help="for the report; default: new, under ./runs")
    where.add_argument("--no-report", dest="report", action="store_false", help="write no files")
    hang.add_argument("--overwrite", action="store_true", help="replace a report in DIR")
