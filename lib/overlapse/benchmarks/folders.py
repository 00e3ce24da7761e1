"""Which files of a folder to read, and which rows in them only repeat another file's."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from overlapse.benchmarks import recorded
from overlapse.core import sources
from overlapse.core.runs import EXAMPLE, RESULTS_MARK
from overlapse.results.csv_export import float_cells

SAMPLES = ("baseline/samples.csv", "contention/samples.csv")
MODEL_FILE = "overlapse-model.json"
_OF_AN_ANALYSIS = re.compile(
    r"(collectives|calls|causes|summary|ranks|groups|steps|slowdown|baseline)\.csv|"
    r".*\.png|timeline\.json\.gz|report\.html|(workload|trace-analysis)\.json"
)


def files_of(path: Path) -> list[Path]:
    """The files to read for a path. A folder with none stands for itself, to be explained."""
    calls = path / "collectives.csv"
    return _files_in(path) or [calls if (path / RESULTS_MARK).exists() and calls.exists() else path]


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if path == EXAMPLE:
        return [recorded.SAMPLES]
    if (path / "manifest.json").is_file():
        return [path / name for name in SAMPLES if (path / name).is_file()] or [path]
    if any(path.glob("samples.jsonl*")) and (path / "samples.csv").is_file():
        return [path / "samples.csv"]
    entries = sources.inside(path)
    if (path / RESULTS_MARK).is_file():  # Its times are a job's, and may be set against these.
        entries = [entry for entry in entries if not _OF_AN_ANALYSIS.fullmatch(entry.name)]
    elif not entries:
        return [path]
    return [file for entry in entries for file in _files_in(entry)]


def repeated(
    table: pd.DataFrame, files: list[Path], file_of: NDArray[np.int64]
) -> NDArray[np.bool_]:
    """Marks the runs in exports and in models' tables of which another file has every row.

    An export is a table whose rows name another file as their source. It may have been made in
    another folder, so only the last part of that name counts. A model's tables name no source.
    """
    source_of, names = pd.factorize(table["source"])
    is_export = np.zeros(len(files), bool)
    own_names = pd.Index(names).get_indexer(pd.Index([str(file) for file in files]))
    is_export[file_of[source_of != own_names[file_of]]] = True
    is_fitted = np.array([file.with_name(MODEL_FILE).is_file() for file in files]) & ~is_export
    marks = np.zeros(len(table), bool)
    if len(files) == 1 or not (is_export | is_fitted).any():
        return marks

    figures = table[["ranks", "size_bytes"]].astype(float)
    figures["time_us"] = float_cells(table["time_us"].to_numpy())  # As an export rounds it.
    short = np.array([Path(name).name.removesuffix(".gz") for name in names], object)
    timings = _hashes(figures)
    rows = _hashes(pd.DataFrame({"t": timings, "name": short[source_of], "run": table["run"]}))
    runs = _hashes(pd.DataFrame({"file": file_of, "source": source_of, "run": table["run"]}))

    def mark(judged: NDArray[np.bool_], keys: NDArray[np.uint64], among: NDArray[np.bool_]) -> None:
        is_known = pd.Series(keys[judged]).isin(keys[among])
        marks[judged] = is_known.groupby(runs[judged]).transform("all")

    kept = ~is_export[file_of]
    for file in sorted(np.flatnonzero(is_export), key=lambda file: -np.sum(file_of == file)):
        mark(file_of == file, rows, kept)
        kept |= file_of == file
    mark(is_fitted[file_of], timings, ~is_fitted[file_of] & ~marks)
    return marks


def _hashes(table: pd.DataFrame) -> NDArray[np.uint64]:
    return np.asarray(pd.util.hash_pandas_object(table, index=False), np.uint64)
