"""Benchmark files of every format that overlapse knows, as one table."""

import math
import os
import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from overlapse.benchmarks import (
    aiconfigurator,
    folders,
    nccl_tests,
    nccl_tests_json,
    own_tables,
    rccl_tests,
    recorded,
    sampling_tables,
)
from overlapse.benchmarks.nccl_log import causes_in
from overlapse.benchmarks.rows import NO_TIME, UNKNOWN, File, Reader, Reading, flaws, problems
from overlapse.core import large_files, log_lines, sources
from overlapse.core.collectives import bus_factor, known_collective
from overlapse.core.dtypes import ELEMENT_BYTES
from overlapse.core.errors import NoResultError, OverlapseError
from overlapse.core.sources import Paths

# Each file is offered to these in turn. Text comes last, since it is found inside anything.
READERS: list[Reader] = [
    rccl_tests.read,
    nccl_tests_json.read,
    sampling_tables.read,
    aiconfigurator.read,
    own_tables.read,
    nccl_tests.read,
]
COLUMNS = (
    *("source", "run", "collective", "ranks", "nodes", "dtype", "size_bytes", "in_place"),
    *("time_us", "algbw_gb_s", "busbw_gb_s", "wrong", "problem"),
)
_FILE = "\0file"  # A column that no table can have.
_HEAD = 2**16  # Characters of a large file in which the readers look for their formats.
# What shows a benchmark further in: its heading, its last line, or a key of its JSON.
_BANDWIDTH = re.compile(r'bus(?:bw\s+(?:error|#wrong)|Bw"|_bw"| bandwidth\s+:)')
_MOST_CAUSES = 10
_ONLY_A_LOG = "it is an NCCL_DEBUG log, which has no timings; read_nccl_log reads it"
# Other programs' output, which is named and not read.
_FOREIGN = {
    "the output of MSCCL++'s mscclpp-test": r"Initializing MSCCL\+\+|#\s+size\s+count\s+time\s",
    "the output of an OSU micro-benchmark": r"(?m)^# OSU .* Test",
    "the output of DeepSpeed's communication benchmarks": r"Size \(Bytes\)\s+Description\s+Dur",
    "the output of PARAM's communication benchmark": r"COMMS-RES",
    "the output of nvbandwidth": r"nvbandwidth Version",
    "the output of perftest, such as ib_write_bw": r"#bytes\s+#iterations",
    "aiconfigurator's table of an all-reduce that is not NCCL's": r"allreduce_dtype\W+num_gpus",
}


class Found(NamedTuple):
    table: pd.DataFrame | None
    notes: list[str]
    logs: list[Path]  # NCCL_DEBUG logs with no benchmark in them.
    with_logs: Sequence[Path] = ()  # Benchmarks with NCCL's lines or errors among theirs.
    left_out: Mapping[Path, str] = {}  # The note on each file that holds no result.


def read_benchmarks(paths: Paths, *, collective: str | None = None) -> pd.DataFrame:
    """Read nccl-tests' text or JSON, rccl-tests' JSON, sampling tables and overlapse's own CSVs.

    `paths` names files, folders, run folders or patterns. `collective` settles rows that could be
    of several. There is a row for each size and placement, and its `problem` is empty when it is
    sound. A file or run that holds no result is left out with a warning, unless all are.
    """
    table, notes = read_with_notes(paths, collective)
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return table


def read_with_notes(paths: Paths, collective: str | None = None) -> tuple[pd.DataFrame, list[str]]:
    """The table, and what `read_benchmarks` would warn of."""
    found = survey(paths, collective)
    notes = found.notes + [f"{path} holds no result: {_ONLY_A_LOG}" for path in found.logs]
    if found.table is None:
        raise nothing_read(notes)
    return found.table, notes


def nothing_read(causes: list[str]) -> NoResultError:
    more = [f"and {len(causes) - _MOST_CAUSES} more"] * (len(causes) > _MOST_CAUSES)
    return NoResultError("\n".join(causes[:_MOST_CAUSES] + more))


def survey(paths: Paths, collective: str | None = None, first: Sequence[Reader] = ()) -> Found:
    """`first` are offered each file before the usual readers are."""
    asked = None if collective is None else known_collective(collective)
    readings: dict[Path, Reading] = {}
    notes, logs, left_out = [], [], {}
    files: dict[str, Path] = {}  # Each once, however it is spelt or linked.
    for file in (file for given in sources.named(paths) for file in folders.files_of(given)):
        files.setdefault(os.path.realpath(file), file)
    for path in files.values():
        try:
            reading = _read(path, asked, [*first, *READERS])
        except NoResultError as error:
            named = str(error).startswith(str(path))
            left_out[path] = str(error) if named else f"{path} holds no result: {error}"
            notes.append(left_out[path])
            continue
        if reading is None:
            logs.append(path)
            continue
        own = reading.notes + _strange_types(reading)
        notes += [f"{path}: {note}" for note in dict.fromkeys(own)]
        if reading.rows or reading.table is not None:
            readings[path] = reading
    with_logs = [path for path, reading in readings.items() if reading.has_log]
    return Found(_table(readings, notes) if readings else None, notes, logs, with_logs, left_out)


def _strange_types(reading: Reading) -> list[str]:
    named = {row.get("dtype") for row in reading.rows}
    if reading.table is not None and "dtype" in reading.table:
        named.update(reading.table["dtype"].unique())
    strange = sorted({name for name in named if name} - {*ELEMENT_BYTES, UNKNOWN})[:_MOST_CAUSES]
    return [f"{name[:40]!r} is no known element type; its rows keep that name" for name in strange]


def _read(path: Path, collective: str | None, readers: Sequence[Reader]) -> Reading | None:
    """None for an NCCL_DEBUG log."""
    if path == recorded.SAMPLES:
        return recorded.read()
    if path.is_dir():
        raise NoResultError(
            f"this run has no {' or '.join(folders.SAMPLES)}. Only those two notebooks time "
            "collectives by size. Measure one with `overlapse run baseline`, or redraw it "
            "with --from"
            if (path / "manifest.json").is_file()
            else "the folder is empty"
        )
    try:
        if not large_files.is_small(path) and _is_only_a_log(path, collective, readers):
            return None
        text = sources.text_of(path)
    except OverlapseError as error:  # Whatever cannot be opened is left out, like a foreign file.
        raise NoResultError(str(error)) from None
    try:
        for reader in readers:
            if reading := reader(File(path, text, collective)):
                return reading
    except NoResultError as error:
        raise NoResultError(_foreign(text) or f"{error}{_causes_in(path, text)}") from None
    except OverlapseError as error:
        named = str(error).startswith(str(path))
        raise OverlapseError(str(error) if named else f"{path}: {error}") from None
    if log_lines.is_in_log(text):
        return None
    raise NoResultError(_what_it_is(text))


def _is_only_a_log(path: Path, collective: str | None, readers: Sequence[Reader]) -> bool:
    """Look through a large file without keeping it. One that holds nothing of ours is an error."""
    blocks = large_files.text_blocks(path)
    start, is_log = next(blocks), False
    try:
        if any(reader(File(path, start[:_HEAD], collective)) for reader in readers):
            return False
    except OverlapseError:
        return False
    for block in chain([start], blocks):
        if " minBytes " in block or _BANDWIDTH.search(block):
            return False
        is_log = is_log or log_lines.is_in_log(block)
    if not is_log:
        raise NoResultError(_what_it_is(start))
    return True


def _causes_in(path: Path, text: str) -> str:
    """What the log lines of a benchmark with no row add, each on a line of its own."""
    causes = causes_in(path) if log_lines.is_in_log(text) else []
    lines = [cause.paragraph(quoted=True) for cause in causes]
    lines += ["`overlapse read --log` shows the rest of its log."] * ("NCCL INFO " in text)
    return "".join(f"\n{line}" for line in lines)


def _foreign(text: str) -> str | None:
    name = next((name for name, sign in _FOREIGN.items() if re.search(sign, text[:_HEAD])), None)
    return name and (
        f"it is {name}, which is not read. Save its figures as a CSV with the columns "
        "collective, ranks, size_bytes and time_us"
    )


def _what_it_is(text: str) -> str:
    if foreign := _foreign(text):
        return foreign
    first = text.strip().partition("\n")[0].strip()
    if not first:
        return "it is empty"
    if first.startswith("version https://git-lfs"):
        return "it is only a pointer to a file in Git LFS; fetch that with `git lfs pull`"
    if re.search(r"bytes\s+N\s+type", text):
        return "it is from nccl-tests 1.0, and only 2.0 and later are read"
    if first.startswith("<"):
        return "it is XML or HTML, with no table of nccl-tests in it"
    if re.match(r'[\s\[]*{\s*["}]', text):
        return "it is JSON, but not from nccl-tests or rccl-tests"
    if re.fullmatch(r"[-+.\deE\s]+", text):
        return "it is a list of numbers, with no sizes or collective"
    if re.fullmatch(r'[\w ()%/."]+([,;\t][\w ()%/."]+)+', first) and len(first) < 300:
        return (
            f"its columns are {first}; a table needs size_bytes, time_us and ranks, "
            f"or {', '.join(sampling_tables.COLUMNS)}"
        )
    return "it has no line that nccl-tests or rccl-tests prints, and no table of sizes and times"


def _table(readings: dict[Path, Reading], notes: list[str]) -> pd.DataFrame:
    files, table = list(readings), _joined(readings)
    file_of = table.pop(_FILE).to_numpy()
    further = [name for name in table if name not in COLUMNS and table[name].notna().any()]
    table = table.reindex(columns=[*COLUMNS, *further])
    own_names = np.array([str(file) for file in files], object)[file_of]
    defaults: dict[str, Any] = {"source": own_names, "run": 1, "dtype": UNKNOWN, "problem": ""}
    for name, usual in defaults.items():
        table[name] = np.where(table[name].isna(), usual, table[name].to_numpy(object))
    table = _typed(table)
    _complete(table)
    if (repeated := folders.repeated(table, files, file_of)).any():
        notes += [
            f"{files[file]}: {count:,} row{'s' * (count > 1)} left out: already in another file"
            for file, count in Counter(file_of[repeated].tolist()).items()
        ]
        table = table[~repeated].reset_index(drop=True)
        table = _typed(table.drop(columns=[n for n in further if table[n].isna().all()]))
    return table


def _joined(readings: dict[Path, Reading]) -> pd.DataFrame:
    """Neighbouring files' rows become a table together, since there may be thousands of files."""
    parts = []
    for as_rows, alike in groupby(enumerate(readings.values()), lambda item: bool(item[1].rows)):
        if as_rows:
            rows = [row | {_FILE: file} for file, reading in alike for row in reading.rows]
            parts.append(pd.DataFrame(rows, dtype=object).astype({_FILE: int}))
        else:
            parts += [r.table.assign(**{_FILE: n}) for n, r in alike if r.table is not None]
    return pd.concat(parts, ignore_index=True)


def _typed(table: pd.DataFrame) -> pd.DataFrame:
    # Plain types where nothing is missing, since NumPy and scikit-learn refuse the nullable ones.
    kinds = dict.fromkeys(("run", "ranks", "nodes", "size_bytes", "root"), ("int64", "Int64"))
    kinds |= {"wrong": ("Int64", "Int64"), "in_place": ("bool", "boolean")}
    kinds |= dict.fromkeys(("time_us", "algbw_gb_s", "busbw_gb_s"), ("float64", "float64"))
    counts = [name for name in kinds if name in table and kinds[name][1] == "Int64"]
    if any((table[name].astype(float).abs() >= 2**63).any() for name in counts):
        raise OverlapseError("a size or count in these files is too large to be real")
    chosen = {name: kinds[name][int(table[name].hasnans)] for name in kinds if name in table}
    return table.astype(chosen).infer_objects()


def _complete(table: pd.DataFrame) -> None:
    """Work out the bandwidths and problems that a table of bare times leaves unsaid."""
    table["time_us"] = time_us = table["time_us"].replace(math.inf, math.nan)
    timed = time_us > 0
    algbw = table["algbw_gb_s"].fillna((table["size_bytes"] / time_us / 1e3).where(timed))
    kinds = pd.DataFrame(
        {
            "collective": table["collective"],
            "ranks": table["ranks"].fillna(0),
            "failed": table["wrong"].fillna(0) != 0,
            "timed": timed,
        }
    )
    kind_of = kinds.groupby(list(kinds), sort=False).ngroup().to_numpy()
    factors, causes = [], []
    for collective, ranks, failed, is_timed in kinds.drop_duplicates().itertuples(index=False):
        known = is_timed and ranks and collective != UNKNOWN
        factors.append(bus_factor(collective, ranks) if known else math.nan)
        found = flaws(ranks, failed, not is_timed and NO_TIME)
        causes.append(problems(not ranks and "unknown rank count", found))
    table["algbw_gb_s"] = algbw
    table["busbw_gb_s"] = table["busbw_gb_s"].fillna(algbw * np.array(factors)[kind_of])
    table["problem"] = table["problem"].mask(
        table["problem"] == "", np.array(causes, object)[kind_of]
    )
