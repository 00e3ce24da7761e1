"""What the baseline and the contention notebook share: tables, checks and benchmark files."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from overlapse.benchmarks.read import read_with_notes
from overlapse.benchmarks.stalls import CELL
from overlapse.core.collectives import IN_PLACE, bus_factor, format_size
from overlapse.core.errors import OverlapseError
from overlapse.core.machine import Machine
from overlapse.plugin.settings import main_setting
from overlapse.study.parameters import SweepParameters

USED = ["status", "used_algorithm", "used_protocol", "used_channels", "wrong"]


def with_bandwidths(table: pd.DataFrame, ranks: int) -> pd.DataFrame:
    algbw = table["size_bytes"] / table["time_us"] / 1e3
    names = table["collective"] if "collective" in table else pd.Series("all_reduce", table.index)
    factors = names.map(lambda name: bus_factor(name, ranks))
    return table.assign(algbw_gb_s=algbw, busbw_gb_s=algbw * factors)


def under_main_setting(table: pd.DataFrame) -> pd.DataFrame:
    return table[table["setting"] == main_setting(table["setting"])]


def described(samples: pd.DataFrame, machine: Machine, dtype: str | None) -> pd.DataFrame:
    """With the columns that `overlapse read` gives other tools' rows."""
    known = {"dtype": dtype, "in_place": samples["collective"].isin(IN_PLACE)}
    known |= {"device_name": machine.device_name}
    known = {name: value for name, value in known.items() if name not in samples}
    return with_bandwidths(
        samples.assign(ranks=machine.ranks, nodes=machine.nodes, **known), machine.ranks
    )


def check_findings(checks: pd.DataFrame, skipped: pd.DataFrame | None = None) -> list[str]:
    findings = []
    unavailable = checks["status"] == "unavailable"
    used = checks.reindex(columns=USED).astype(str)
    pair = used["used_algorithm"] + "/" + used["used_protocol"]
    narrower = unavailable & (pair == checks["setting"].str.rpartition("/")[0])
    for rows, words in (
        (checks["status"] == "wrong", "they gave WRONG results"),
        (unavailable & ~narrower, "NCCL does not run them here"),
    ):
        if names := list(checks.loc[rows, "setting"].unique()):
            findings.append(f"Not timed at some sizes, since {words}: {', '.join(names)}.")
    if narrower.any():
        largest = checks[narrower].groupby(checks["setting"].str.rpartition("/")[2], sort=False)
        ends = [f"{name} up to {format_size(n)}" for name, n in largest["size_bytes"].max().items()]
        findings.append(
            "NCCL gives small messages fewer channels than asked, so these channel counts were "
            f"not timed: {', '.join(ends)}."
        )
    if skipped is not None and len(skipped):
        first = format_size(skipped["size_bytes"].min())
        findings.append(f"Sizes from {first} up were skipped: they do not fit in memory.")
    return findings


def cut_short(samples: pd.DataFrame) -> "pd.Series[bool]":
    """Settings with under half the default's calls, though they are not that much slower.

    A stall hit the tries that set their count of calls, and fewer calls can come out faster each.
    """
    cells = samples.groupby(CELL)[["calls", "time_us"]].transform("median")
    sizes = [samples[name] for name in CELL[:2]]
    default = cells.where(samples["setting"] == "default").groupby(sizes).transform("max")
    share = cells / default
    return (share["calls"] < 0.5) & (share["calls"] * share["time_us"] < 0.5)


def import_files(
    asked: SweepParameters, column: str, label: Callable[[str | None, Path], str]
) -> tuple[Machine, list[dict[str, Any]]]:
    """Benchmark files as a notebook's samples. An entry is a path, or LABEL=PATH.

    `label` gives each file's value of `column`. Runs with one label count as its blocks. The last
    record holds notes on what was left out.
    """
    tables, notes = [], []
    for entry in asked.paths or ():
        name, _, path = ("", "", entry) if Path(entry).exists() else entry.rpartition("=")
        table, own_notes = read_with_notes(path)
        notes += own_notes
        if name or column not in table:
            table[column] = [label(name or None, Path(source)) for source in table["source"]]
        tables.append(table)
    rows = _sound(_selected(pd.concat(tables, ignore_index=True), asked), notes)
    rows["setting"] = rows["setting"].fillna("default") if "setting" in rows else "default"
    cell = list(dict.fromkeys([*CELL, column]))
    blocks = rows.groupby(cell).cumcount() + 1
    kept = rows[[*cell, "dtype", "in_place", "time_us", "source"]]
    records = [
        {"key": f"block {number}", "rows": json.loads(block.to_json(orient="records"))}
        for number, block in kept.groupby(blocks)
    ]
    for shared, count in rows.groupby(column)["source"].nunique().items():
        if count > 1:
            notes.append(f"{count} files are taken together as {shared}. Label those that differ")
    records.append({"key": "notes", "rows": [{"text": f"{note}."} for note in notes]})
    sources = list(rows["source"].unique())
    gpus = list(rows["gpu"].dropna().unique()) if "gpu" in rows else []
    machine = Machine(
        backend="auto",
        ranks=int(rows["ranks"].iloc[0]),
        nodes=int(rows["nodes"].fillna(1).iloc[0]),
        gpu=gpus[0] if gpus else None,
        source=Path(sources[0]).name if len(sources) == 1 else f"{len(sources)} files",
    )
    return machine, records


def _selected(table: pd.DataFrame, asked: SweepParameters) -> pd.DataFrame:
    keep = table["size_bytes"].between(asked.min_size or 0, asked.max_size or 2**63 - 1)
    if asked.collectives:
        keep &= table["collective"].isin(asked.collectives)
    if asked.dtype:
        keep &= table["dtype"] == asked.dtype
    if not keep.any():
        raise OverlapseError("no row of these files has the collectives, dtype and sizes asked for")
    return table[keep]


def _sound(table: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    """The rows that can be trusted and compared: out of place where there are both."""
    problems = table["problem"].where(table["collective"] != "unknown", "its collective is unknown")
    for (source, problem), rows in table[problems != ""].groupby(["source", problems]):
        notes.append(f"{len(rows)} rows of {source} are left out: {problem}")
    table = table[(problems == "") & (table["size_bytes"] > 0)]
    if table.empty:
        raise OverlapseError(f"these files hold no usable row: {'; '.join(problems.unique())}")
    for name in table.columns.intersection(["ranks", "nodes", "dtype", "gpu", "device_name"]):
        if len(values := table[name].dropna().unique()) > 1:
            how = " (the parameter dtype picks one)" * (name == "dtype")
            raise OverlapseError(
                f"these files differ in {name} ({', '.join(map(str, values))}). Give one kind at "
                f"a time{how}, or compare them with compare-runs."
            )
    in_place = table["in_place"].fillna(False).astype(bool)
    only_in_place = in_place.groupby([table["source"], table["collective"]]).transform("all")
    return table[~in_place | only_in_place].copy()
