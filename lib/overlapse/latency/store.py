"""A model on disk: one JSON file, alone or in a regressor folder of estimate-train-time."""

import hashlib
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import pandas as pd

from overlapse.benchmarks.sampling_tables import COLUMNS, SHAPE_IS_A_SHARE
from overlapse.core.claims import claimed
from overlapse.core.dtypes import ELEMENT_BYTES
from overlapse.core.errors import OverlapseError
from overlapse.core.files import read_text, write_together
from overlapse.latency import regressor_settings
from overlapse.latency.curve import Curve
from overlapse.latency.regressor_settings import Settings, Table
from overlapse.latency.samples import MODEL_FILE, TABLE_NAME, Samples

FORMAT = 1
_KIND = "overlapse latency model"
_MOST_BYTES = 2**28
_PRECISIONS = ("fp16", "bf16", "fp32", "fp64")  # That a table's name can give.


class _Header(msgspec.Struct):
    kind: str
    format: int


class _Stored(_Header):
    curves: Annotated[list[Curve], msgspec.Meta(min_length=1)]
    notes: list[str]
    tables: str = ""  # The digest of the tables that were beside it.


class Fitted(NamedTuple):
    curves: list[Curve]
    notes: list[str]
    # What it was fitted on, and the settings that each table should have. A loaded one has neither.
    samples: Samples | None = None
    settings: Settings = {}  # noqa: RUF012


def digest(
    files: Iterable[Path], folders: bool = False, coming: Mapping[Path, str] | None = None
) -> str:
    """Of names and contents, and with `folders` of the folder's name, which may name the GPU.

    `coming` has the texts of files that are yet to be written.
    """
    total = hashlib.sha256()
    for path in files:
        total.update(repr(path.resolve().parts[-2:] if folders else path.name).encode())
        if coming and path in coming:
            total.update(hashlib.sha256(coming[path].encode()).digest())
            continue
        try:
            with path.open("rb") as file:
                total.update(hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            raise OverlapseError(f"cannot read {path}: {error.strerror}") from None
    return total.hexdigest()


def _tables_digest(folder: Path, coming: Mapping[Path, str] | None = None) -> str:
    return digest(sorted({*folder.glob("*.csv"), *(coming or ())}), coming=coming)


def read(given: Path) -> Fitted:
    path = given / MODEL_FILE if given.is_dir() else given
    text = read_text(path, _MOST_BYTES)
    header = _Header("", 0)
    try:
        header = msgspec.json.decode(text, type=_Header)
        if header == _Header(_KIND, FORMAT):
            stored = msgspec.json.decode(text, type=_Stored)
    except (msgspec.DecodeError, RecursionError) as error:
        if header.kind == _KIND or _KIND in text[:100]:
            raise OverlapseError(f"{path} is damaged ({error}); fit it again") from None
    if header.kind != _KIND:
        is_table = text.lstrip()[:1] not in ("", "{")
        raise OverlapseError(
            f"{path} is not a latency model; make one with: "
            f"overlapse fit {path if is_table else 'TABLES'} --out MODEL"
        )
    if header.format != FORMAT:
        raise OverlapseError(
            f"{path} has format {header.format}, and this overlapse reads {FORMAT}; "
            "upgrade overlapse, or fit it again"
        )
    if given.is_dir() and stored.tables != _tables_digest(given):
        warnings.warn(
            f"the tables in {given} have changed since its model was fitted; "
            f"renew it with: overlapse fit {given} --out {given} --overwrite",
            stacklevel=3,
        )
    return Fitted(stored.curves, stored.notes)


def _model_file(out: Path) -> Path:
    return out if out.suffix.lower() == ".json" and not out.is_dir() else out / MODEL_FILE


def check_free(out: Path, overwrite: bool) -> None:
    """Raise what `write` would, as far as that is known before fitting."""
    path = _model_file(out)
    if blocked := [folder for folder in path.parents if folder.exists() and not folder.is_dir()]:
        raise OverlapseError(
            f"{blocked[0]} is a file; name a folder, or a new file ending in .json"
        )
    if path.exists() and not overwrite:
        raise _exists(path)
    if path.exists() and _KIND not in read_text(path, _MOST_BYTES)[:100]:
        raise OverlapseError(f"{path} is not a latency model, so it is not replaced")


def write(out: Path, fitted: Fitted, overwrite: bool) -> None:
    check_free(out, overwrite)
    path = _model_file(out)
    with claimed(path.parent, path.name if path == out else ""):
        check_free(out, overwrite)  # Another fit may have been faster.
        _write(out, path, fitted, overwrite)


def _write(out: Path, path: Path, fitted: Fitted, overwrite: bool) -> None:
    samples = None if path == out else fitted.samples  # Only a folder has room for the tables.
    files = _folder(out, samples, fitted.settings, overwrite) if samples else {}
    tables = "" if path == out else _tables_digest(out, files)
    model = msgspec.json.encode(_Stored(_KIND, FORMAT, fitted.curves, fitted.notes, tables)) + b"\n"
    write_together({**files, path: model})  # Some of the tables alone would pass for a model.
    if samples and (stale := _other_tables(out, [*files, *samples.files])):
        warnings.warn(
            f"{out} also holds {', '.join(stale)}, which this model was not fitted on. Remove "
            "them, or a fit of that folder will take them in.",
            stacklevel=4,
        )


def _other_tables(out: Path, known: Iterable[Path]) -> list[str]:
    """Tables that an earlier model left. They may be the only copy of some times, so they stay."""
    own = {path.resolve() for path in known}
    tables = (path for path in sorted(out.glob("*.csv")) if TABLE_NAME.match(path.name))
    return [path.name for path in tables if path.resolve() not in own]


def _exists(path: Path) -> OverlapseError:
    return OverlapseError(
        f"{path} exists; choose another --out, or replace it with "
        "--overwrite (overwrite=True in Python)"
    )


def _folder(out: Path, samples: Samples, settings: Settings, overwrite: bool) -> dict[Path, str]:
    """The tables and settings to write. A table that was fitted is never written over."""
    inputs = {path.resolve() for path in samples.files}
    tables = _tables(samples.rows)
    files = {}
    for table, text in tables.items():
        path = out / table.file_name
        if path.resolve() not in inputs:
            if path.exists() and not overwrite and read_text(path, _MOST_BYTES) != text:
                raise _exists(path)
            files[path] = text
    for gpu in dict.fromkeys(table.gpu for table in tables):
        path = out / f"{gpu}.csv"
        try:
            earlier = regressor_settings.read(read_text(path), path) if path.exists() else {}
        except OverlapseError as error:
            raise OverlapseError(f"{path} is in the way: {error}") from None
        new = {table: settings[table] for table in tables if table.gpu == gpu}
        if earlier and not overwrite and any(t.nodes and t not in earlier for t in new):
            raise OverlapseError(
                f"{path} lacks settings for some tables; add them with --overwrite, "
                "or choose another --out"
            )
        rows_now = earlier | new if overwrite or not earlier else earlier
        if {t: r[:2] for t, r in rows_now.items()} != {t: r[:2] for t, r in earlier.items()}:
            files[path] = regressor_settings.text_of(rows_now)
    return files


def _tables(rows: pd.DataFrame) -> dict[Table, str]:
    tables: dict[Table, list[str]] = {}
    for key, own in rows[rows["dtype"].isin(_PRECISIONS)].groupby(list(Table._fields)):
        table = Table._make(key)
        shares = own["collective"].iloc[0] in SHAPE_IS_A_SHARE
        unit = ELEMENT_BYTES[table.dtype] * (table.nodes * table.gpus_per_node if shares else 1)
        own = own[own["size_bytes"] % unit == 0].sort_values("size_bytes", kind="stable")
        columns = (own["size_bytes"] // unit, own["nodes"], own["gpus_per_node"], own["time_us"])
        lines = pd.concat(columns, axis=1).to_csv(index=False, header=False, lineterminator="\n")
        for name in (table, table.pooled) if len(own) else ():
            tables.setdefault(name, [",".join(COLUMNS) + "\n"]).append(lines)
    return {table: "".join(parts) for table, parts in tables.items()}
