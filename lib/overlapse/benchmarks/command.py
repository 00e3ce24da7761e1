"""`read`."""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

from overlapse.core.commands import Commands, inert, show
from overlapse.core.errors import NoResultError, OverlapseError


def _read(arguments: argparse.Namespace) -> int:
    has_pipe = any(Path(path).is_fifo() for path in arguments.paths)
    text, notes = _output_of_copies(arguments) if has_pipe else _output(arguments)
    text = text.rstrip("\n")  # Or `show` would hold a third copy of a long table.
    show(text)
    for note in notes:
        print(f"overlapse: {note}", file=sys.stderr)
    return 0


def _output_of_copies(arguments: argparse.Namespace) -> tuple[str, list[str]]:
    """Several readers open each file, and a pipe can be read only once."""
    with tempfile.TemporaryDirectory() as scratch:
        arguments.paths = [_copy_if_pipe(path, scratch) for path in arguments.paths]
        try:
            text, notes = _output(arguments)
        except OverlapseError as error:
            raise type(error)(str(error).replace(scratch, "")) from None
    return text.replace(scratch, ""), [note.replace(scratch, "") for note in notes]


def _copy_if_pipe(name: str, scratch: str) -> str:
    """The copy has the pipe's own path, below the scratch folder."""
    if not Path(name).is_fifo():
        return name
    copy = Path(scratch + os.path.abspath(name))
    try:
        copy.parent.mkdir(parents=True, exist_ok=True)
        with open(name, "rb") as pipe, copy.open("ab") as file:
            shutil.copyfileobj(pipe, file)
    except OSError as error:
        raise OverlapseError(f"cannot copy {name} to a temporary file: {error.strerror}") from None
    return str(copy)


def _output(arguments: argparse.Namespace) -> tuple[str, list[str]]:
    from overlapse.benchmarks.listing import benchmark_listing, causes_listing, log_listing
    from overlapse.benchmarks.nccl_log import causes_in, log_with_notes
    from overlapse.benchmarks.read import Found, nothing_read, survey
    from overlapse.hangs.read import explain
    from overlapse.results.csv_export import csv_text

    paths = arguments.paths
    found = Found(None, [], paths) if arguments.log else survey(paths, arguments.collective)
    table, notes, logs, log = found.table, found.notes, found.logs, None
    if table is not None and arguments.csv:
        notes += [f"{path} is left out: it is an NCCL_DEBUG log; use --log" for path in logs]
        return csv_text(table), notes
    try:
        log, unread = log_with_notes(logs) if logs else (None, [])
    except NoResultError as error:
        unread = [str(error)]
    if log and arguments.csv:
        return csv_text(log.calls), notes + unread

    # Blaming ranks reads the files again, so a sound log and a folder of benchmarks are spared it.
    suspects = [*logs] if not log or log.hang_signs else []
    suspects += found.left_out if table is None or suspects else []
    hang, used = explain(suspects) if suspects else ("", [])
    if hang and arguments.csv:
        raise OverlapseError("these files show a hang. For its CSV, use `overlapse hang --csv`")
    answered = {found.left_out.get(path) for path in used}
    notes = [note for note in notes if note not in answered] + (unread if log or not hang else [])
    if table is None and not log and not hang:
        raise nothing_read(notes)
    texts = [
        log_listing(log, hang) if log else inert(hang),
        causes_listing({path: causes_in(path) for path in found.with_logs}),
        "" if table is None else benchmark_listing(table),
    ]
    return "\n\n".join(filter(None, texts)), notes


def add(command: Commands) -> None:
    read = command(
        _read,
        "explain a job's NCCL log, or show benchmark output as one table",
        "overlapse read slurm-*.out runs/full --csv > all.csv",
    )
    read.add_argument(
        "paths",
        nargs="+",
        metavar="FILE",
        help="output of nccl-tests or rccl-tests, a CSV of samples, an NCCL_DEBUG log, "
        "a run folder, or a folder of any of these",
    )
    read.add_argument("--csv", action="store_true", help="print only CSV")
    read.add_argument(
        "--collective", metavar="C", help="the collective, for rows that could be of several"
    )
    read.add_argument(
        "--log", action="store_true", help="show the NCCL_DEBUG lines, even of a benchmark's output"
    )
