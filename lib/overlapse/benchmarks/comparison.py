"""Two or more runs or benchmark files, side by side."""

import math
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from overlapse.benchmarks.difference import Sample, difference
from overlapse.benchmarks.figures import FIGURES, describe, draw
from overlapse.benchmarks.read import read_with_notes
from overlapse.benchmarks.stalls import stalled
from overlapse.core.collectives import format_size
from overlapse.core.errors import OverlapseError
from overlapse.core.runs import is_example
from overlapse.core.sources import Paths
from overlapse.results.base import Figures, Results, Tables

_EXAMPLES = Path(__file__).parents[1] / "data" / "benchmarks"
# What makes two timings of one size comparable, and what a file that is silent on it means.
_CONDITIONS: dict[str, Any] = {
    "setting": "default",
    "stress": "idle",
    "stressor": "",
    "collective": "unknown",
    "dtype": "unknown",
    "ranks": 0,
    "nodes": 0,
    "in_place": True,
    "redop": "sum",
    "root": 0,
}


class Comparison(Results):
    """How much longer each of several runs takes than the first, size by size.

    `runs` lists run folders or anything else that `read_benchmarks` reads, or maps names to them.
    An entry with several files or runs in it counts them as repeats. None is a small example.
    `only` keeps the rows with these values, as in {"setting": "default"}.

    Tables: summary, differences, samples. Figures: time, bandwidth, ratio. A `ratio` is the time
    over the first run's. Its 95% interval is empty without repeats.
    """

    def __init__(
        self,
        runs: str | Sequence[Paths] | Mapping[str, Paths] | None = None,
        *,
        collective: str | None = None,
        only: Mapping[str, Any] | None = None,
    ) -> None:
        self._notes: list[str] = []
        sides = {name: self._load(name, paths, collective) for name, paths in _named(runs).items()}
        self._names = list(sides)
        samples = pd.concat(sides.values(), ignore_index=True)
        for name, silent in _CONDITIONS.items():
            samples[name] = samples[name].fillna(silent) if name in samples else silent
        samples = _selected(samples, only or {}, self._names)
        # A condition with one value in each run is not matched on: it is what is being compared.
        counts = samples.groupby("name")[list(_CONDITIONS)].nunique()
        self._conditions = [name for name in _CONDITIONS if counts[name].max() > 1]
        self._samples = _with_repeats(samples, self._conditions)
        self._stalls = _stalls(self._samples)
        self._differences, self._summary, self._overall = self._compare()

    def __repr__(self) -> str:
        return f"{', '.join(self._names[1:])} against {self._names[0]}"

    @property
    def hardware(self) -> str:
        known = self._samples.reindex(columns=["hardware", "gpu", "ranks"]).drop_duplicates()
        labels = [
            label if pd.notna(label) else f"{ranks} x {gpu if pd.notna(gpu) else 'unnamed device'}"
            for label, gpu, ranks in known.to_numpy()
        ]
        return "; ".join(dict.fromkeys(labels))

    def _tables(self) -> Tables:
        return {
            "summary": lambda: self._summary,
            "differences": lambda: self._differences,
            "samples": lambda: self._samples.drop(columns=["cell", "launch", "repeat"]),
        }

    def _figures(self) -> Figures:
        return {name: partial(self._figure, name) for name in FIGURES}

    def _figure(self, name: str) -> Figure:
        table = self._differences if name == "ratio" else self._samples
        if self._conditions:  # Leave out what only one run measured.
            table = table.merge(self._summary[self._conditions].drop_duplicates())
        return draw(name, table, self._names, self._conditions, self.hardware)

    def _findings(self) -> list[str]:
        findings = []
        for name, overall in self._overall.items():
            cells = self._differences[self._differences["name"] == name].sort_values("ratio")
            interval = (
                "no interval, since they were not both repeated"
                if math.isnan(overall["ratio_low"])
                else f"95% interval {overall['ratio_low']:.3f} to {overall['ratio_high']:.3f}"
            )
            findings.append(
                f"{name} takes {overall['ratio']:.3f}x the time of {self._names[0]}, as a "
                f"geometric mean over {len(cells):,} shared points ({interval}). The ratio runs "
                f"from {self._point(cells.iloc[0])} to {self._point(cells.iloc[-1])}."
            )
            if tested := int(cells["ratio_low"].count()):
                findings.append(
                    f"Of the {tested:,} points with an interval, {name} is slower at "
                    f"{(cells['ratio_low'] > 1).sum()} and faster at "
                    f"{(cells['ratio_high'] < 1).sum()}. Chance alone would give one in twenty."
                )
        if self._stalls.any():
            counts = self._stalls.groupby(self._samples["name"], sort=False).agg(["sum", "size"])
            shares = [f"{n:,} of {of:,} in {name}" for name, n, of in counts.itertuples()]
            findings.append(
                "Timings that a stall of the host has spoilt are left out of the ratios: "
                f"{', '.join(shares)}."
            )
        return [*findings, *self._contrasts(), *self._notes]

    def _limits(self) -> list[str]:
        limits = [
            "The runs were not interleaved, so a ratio holds everything that differed between "
            "them: clocks, neighbours and versions as well as the change of interest."
        ]
        bases = set(self._differences["interval_from"])
        if "no repeats" in bases:
            limits.append(
                "Without repeats on both sides, a difference cannot be told from noise. List "
                "several runs under each name to get intervals."
            )
        if "blocks" in bases:
            limits.append(
                "Intervals from blocks show the noise within a run. Whole runs differ by more."
            )
        return limits

    def save(self, out: str | os.PathLike[str]) -> Path:
        """Write the tables, the figures and `comparison.html` to a folder, and return it."""
        return self._save_comparison(out, ("summary", "differences"), {}, [])

    def _load(self, name: str, paths: Paths, collective: str | None) -> pd.DataFrame:
        table, notes = read_with_notes(paths, collective)
        flagged = table.loc[table["problem"] != "", "problem"]
        sound = table[(table["problem"] == "") & (table["size_bytes"] > 0)]
        causes = "; ".join(flagged.unique()) or "every size is 0"
        if sound.empty:
            raise OverlapseError("\n".join([f"{name} has no usable row: {causes}", *notes]))
        self._notes += notes
        if len(flagged):
            self._notes.append(f"{len(flagged)} rows of {name} are left out: {causes}.")
        return sound.assign(name=name)

    def _compare(self) -> tuple[pd.DataFrame, pd.DataFrame, dict[str, dict[str, Any]]]:
        samples: dict[str, dict[int, list[Sample]]] = {name: {} for name in self._names}
        fields = self._samples[["name", "cell", "launch", "repeat", "time_us"]]
        fields = fields.assign(time_us=fields["time_us"].mask(self._stalls), stall=self._stalls)
        usual = fields.groupby(["name", "cell", "launch"])["time_us"].transform("median")
        fields["time_us"] = fields["time_us"].fillna(usual)
        for name, *rest in fields.itertuples(index=False):
            samples[name].setdefault(rest[0], []).append(Sample(*rest))
        columns = [*self._conditions, "size_bytes"]
        cells = self._samples.groupby("cell")[columns].first()
        reference, differences, summary, overall = samples[self._names[0]], [], [], {}

        def between(name: str, shared: Sequence[int]) -> dict[str, Any]:
            # A mean over several cells needs whole blocks, so there a stall keeps its place.
            ours, theirs = (
                [s for c in shared for s in x[c] if len(shared) > 1 or not s.stall]
                for x in (samples[name], reference)
            )
            return difference(ours, theirs)

        for name in self._names[1:]:
            shared = cells.loc[sorted(samples[name].keys() & reference.keys())].assign(name=name)
            if shared.empty:
                raise OverlapseError(
                    f"{name} and {self._names[0]} have no point in common: none agrees in "
                    f"{', '.join(columns)}. Narrow them with `only`."
                )
            overall[name] = between(name, list(shared.index))
            ratios = pd.DataFrame([between(name, [cell]) for cell in shared.index], shared.index)
            differences.append(shared[["name", *columns]].join(ratios))
            for values, rows in shared.groupby(["name", *self._conditions], sort=False):
                group = dict(zip(["name", *self._conditions], values, strict=True))
                summary.append(group | {"sizes": len(rows)} | between(name, list(rows.index)))
        by_size = pd.concat(differences, ignore_index=True)
        gap = by_size["time_us"] - by_size["reference_us"]
        by_size.insert(list(by_size).index("ratio"), "difference_us", gap)
        return by_size, pd.DataFrame(summary).drop(columns=["time_us", "reference_us"]), overall

    def _point(self, row: "pd.Series[Any]") -> str:
        where = describe({name: row[name] for name in self._conditions})
        size = format_size(row["size_bytes"])
        ratio = format(row["ratio"], ".2f" if row["ratio"] >= 0.1 else ".2g")
        return f"{ratio}x at {size}{f' ({where})' if where else ''}"

    def _contrasts(self) -> list[str]:
        """Say what else differs, lest it be taken for the change of interest."""
        sentences = []
        device = self._samples.reindex(columns=["gpu", "device_name"]).astype("string")
        samples = self._samples.assign(gpu=device["gpu"].fillna(device["device_name"]))
        for column in [*_CONDITIONS, "gpu", "nccl"]:
            if column in samples and column not in self._conditions:
                rows = samples[["name", column]].dropna().drop_duplicates()
                if rows[column].nunique() > 1:
                    values = ", ".join(
                        name if value == name else f"{value or 'none'} in {name}"
                        for name, value in rows.to_numpy()
                    )
                    sentences.append(f"They differ in {column}: {values}.")
        return sentences


def _named(runs: str | Sequence[Paths] | Mapping[str, Paths] | None) -> dict[str, Paths]:
    if runs is None or is_example(runs):
        return {name: _EXAMPLES / f"{name}.txt" for name in ("all_reduce", "all_gather")}
    if isinstance(runs, str | os.PathLike):  # As from papermill's -p.
        runs = [part.strip() for part in os.fspath(runs).split(",")]
    if not isinstance(runs, Sequence | Mapping) or len(runs) < 2:
        raise OverlapseError(f"runs must name two or more run folders or files, not {runs!r}")
    if isinstance(runs, Mapping):
        return {str(name): paths for name, paths in runs.items()}
    entries = [[run] if isinstance(run, str | os.PathLike) else list(run) for run in runs]
    parts = [Path(entry[0] if entry else "").absolute().parts for entry in entries]
    for depth in range(1, max(map(len, parts)) + 1):  # The shortest endings that tell them apart.
        if len(names := dict.fromkeys("/".join(part[-depth:]) for part in parts)) == len(parts):
            return dict(zip(names, entries, strict=True))
    raise OverlapseError("runs names the same path twice")


def _selected(samples: pd.DataFrame, only: Mapping[str, Any], names: list[str]) -> pd.DataFrame:
    if not isinstance(only, Mapping):
        raise OverlapseError(f"only must map columns to values, and is {only!r}")
    for column, value in only.items():
        if column not in samples:
            raise OverlapseError(f"only: {column!r} is none of {', '.join(samples.columns)}")
        kept = samples[samples[column].isin(value if isinstance(value, list | tuple) else [value])]
        if emptied := [name for name in names if name not in set(kept["name"])]:
            have = samples.loc[samples["name"] == emptied[0], column].unique()[:20]
            raise OverlapseError(
                f"only: {emptied[0]} has no {column} of {value!r}, but {', '.join(map(str, have))}"
            )
        samples = kept
    return samples


def _with_repeats(samples: pd.DataFrame, conditions: list[str]) -> pd.DataFrame:
    """Number the cells, and say of which launch and which block in it each row is."""
    samples = samples.assign(cell=samples.groupby([*conditions, "size_bytes"]).ngroup())
    # A run folder is one run, whichever of its notebooks took the sample.
    folder = samples["source"].str.replace(r"(baseline|contention)/samples\.csv$", "", regex=True)
    samples["launch"] = folder + " " + samples["run"].astype(str)
    block = samples.groupby(["name", "source", "run", "cell"]).cumcount()  # nccl-tests' cycles.
    if "block" in samples:
        block = samples["block"].fillna(block)
    samples["repeat"] = samples["source"] + " " + block.astype(str)
    return samples


def _stalls(samples: pd.DataFrame) -> "pd.Series[bool]":
    """As the study finds them: on an idle device, and in its own timings, which count `calls`."""
    found = pd.Series(False, samples.index)
    if "calls" in samples:
        idle = samples[samples["calls"].notna() & (samples["stress"] == "idle")]
        for _, sweep in idle.groupby(["name", "source", "run"], dropna=False):
            found[sweep.index] = stalled(sweep, ["cell"])
    return found
