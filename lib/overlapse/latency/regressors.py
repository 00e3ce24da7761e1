"""The regressors notebook: latency models of some tables, and how good they are."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from overlapse.core.adaptive import Chooser
from overlapse.core.errors import OverlapseError
from overlapse.core.files import write_whole
from overlapse.core.machine import Machine
from overlapse.core.parameters import Parameters, in_notebook, parameter, path, several, whole
from overlapse.core.runs import Run, is_example
from overlapse.latency import figures
from overlapse.latency.curve import Key
from overlapse.latency.fit import fit
from overlapse.latency.model import LatencyModel
from overlapse.latency.samples import FEWEST_SIZES, KEY, described
from overlapse.latency.selection import ensemble, fit_curve
from overlapse.results.base import Figures, Results, Tables
from overlapse.results.csv_export import csv_text

_EXAMPLE = Path(__file__).parents[1] / "data" / "latency"
_EXAMPLE_RECORDED = "2026-12-25"
_ROWS = "fitted.csv"
_NEARLY = 1.25
_EVEN, _ADAPTIVE = "overlapse", "overlapse, adaptive"


@dataclass(frozen=True, kw_only=True)
class RegressorParameters(Parameters):
    paths: tuple[str, ...] | None = parameter(
        None,
        several(path),
        """Runs, benchmark output, a regressor folder or vidur's tables: ["runs/a", "b.out"].""",
    )
    collective: str | None = parameter(
        None, str, "For files whose rows could be of several collectives."
    )
    counts: tuple[int, ...] = parameter(
        (4, 8, 16, 32),
        several(whole(FEWEST_SIZES, 1000)),
        "The numbers of sizes to try each curve with.",
    )


class Regressors(Results):
    """Fits `paths` as `fit_latency` does, with the search. By default it fits a shipped table.

    Tables: curves, residuals, error-by-count. Figures: fits, residuals, candidates, error-by-count.
    """

    _name = "regressors"
    _title = "Latency models"
    _question = "How long does a size take that was not measured, and how many must be measured?"
    _caveats = (
        "Errors are against single measurements, so they include their noise. With few sizes, "
        "they are themselves noisy.",
        "A protocol switch above the largest size cannot be foreseen.",
    )
    _parameter_type = RegressorParameters
    _source: Run | None = None
    __signature__ = RegressorParameters.signature()

    def __init__(self, **parameters: Any) -> None:
        self._p = asked = RegressorParameters.of(parameters)
        paths: Any = asked.paths or _EXAMPLE
        if is_example(asked.from_run):  # Its recorded run is the table that it fits by default.
            self._p, paths = asked.as_saved({}), _EXAMPLE
        elif asked.from_run is not None:
            self._source = source = Run.existing(asked.from_run)
            if self._name not in source.parts():
                raise OverlapseError(f"{source.path} holds no {self._name} run")
            self._p = asked.as_saved(source.parts()[self._name]["parameters"])
            paths = source.path / self._name / _ROWS
        self._model = LatencyModel(fit(paths, self._p.collective, search=True))
        for note in self._model.notes:
            print(f"Note: {note}", flush=True)
        rows = self._model.samples
        self._rows = rows.assign(ranks=rows["nodes"] * rows["gpus_per_node"])
        recorded = _EXAMPLE_RECORDED if paths is _EXAMPLE else None
        if self._source:
            recorded = self._source.parts()[self._name]["machine"].get("recorded")
        ranks = int(self._rows["ranks"].max())
        self._machine = Machine(backend="auto", ranks=ranks, recorded=recorded)
        self._folder = Run.writable(asked.out) if asked.out else None
        was = self._folder and self._folder.parts().get(self._name)
        if was and was["parameters"] != self._p.measured():
            raise OverlapseError(
                f"{self.out} already holds a {self._name} run with other parameters. "
                "Choose another folder."
            )

    @classmethod
    def from_notebook(cls, namespace: Mapping[str, Any]) -> Self:
        """Take the parameters from a notebook's `globals()`."""
        return cls(**in_notebook(namespace, RegressorParameters.names()))

    @property
    def model(self) -> LatencyModel:
        return self._model

    @property
    def out(self) -> Path:
        """The run folder. For an opened run, that one until `save` has made a copy."""
        return (self._folder or self._source or self._run).path

    @cached_property
    def hardware(self) -> str:
        return "; ".join(dict.fromkeys(map(described, self._rows["device_name"].unique())))

    def save(self) -> Path:
        """Write the model, tables, figures and report to the run folder, and return the folder."""
        folder = self._run.folder(self._name)
        write_whole(folder / _ROWS, csv_text(self._rows.drop(columns="source")))
        self._model.save(folder / "model.json", overwrite=True)
        self._enter_in_manifest("complete", self._p.measured())
        return self._save_section()

    def _section_limits(self) -> list[str]:
        limits = super()._section_limits()
        if self._rows["device_name"].str.endswith("-shared").any():
            limits.append("Times from ranks that share a GPU say nothing of links between GPUs.")
        return limits

    def _tables(self) -> Tables:
        return {
            "curves": lambda: self._model.curves,
            "residuals": lambda: _residuals(self._model),
            "error-by-count": lambda: _error_by_count(self._model, self._p.counts),
        }

    def _figures(self) -> Figures:
        table, label = self.table, self.hardware
        return {
            "fits": lambda: figures.fits(_continued(self._model), table("residuals"), label),
            "residuals": lambda: figures.residuals(table("residuals"), label),
            "candidates": lambda: figures.candidates(table("curves"), label),
            "error-by-count": lambda: figures.error_by_count(table("error-by-count"), label),
        }

    def _answer(self) -> dict[str, str]:
        curve = self._model.curves.to_dict("records")[0]
        model = shlex.quote(str(self._run.path / self._name / "model.json"))
        options = "--gpu {gpu} --collective {collective} --dtype {dtype} --nodes {nodes} "
        options += "--gpus-per-node {gpus_per_node} --bytes {max_bytes}"
        return {"Next, ask the model": f"overlapse predict {model} {options.format_map(curve)}"}

    def _findings(self) -> list[str]:
        errors, by_count = self._model.curves["error_pct"], self.table("error-by-count")
        findings = [
            f"The fitted model predicts the time of a size that was not measured to within "
            f"{errors.median():.1f}% on average."
        ]
        if len(errors) > 1:
            findings[0] += (
                f" That is the median of {len(errors)} curves, and the worst is "
                f"{errors.max():.1f}% off."
            )
        for curve in self._model.curves.to_dict("records"):
            name = "{collective} {dtype} {nodes}x{gpus_per_node}".format_map(curve)
            rows = by_count[by_count["curve"] == f"{curve['gpu']} {name}"]
            if self._rows["gpu"].nunique() > 1:
                name += f" on {described(curve['gpu'])}"
            finding = (
                f"{name}: from {curve['rows']:,} timings, the {curve['model']} model is "
                f"{curve['error_pct']:.1f}% off at sizes left out of the fit."
            )
            ours = rows[rows["model"].isin([_EVEN, _ADAPTIVE])]
            trees = rows.drop(ours.index)
            if len(trees):
                good = ours[ours["error_pct"] <= _NEARLY * ours["error_pct"].min()]
                few = good.sort_values(["sizes", "error_pct"]).iloc[0]
                tree = trees.sort_values("error_pct").iloc[0]
                how = "evenly" if few["model"] == _EVEN else "adaptively"
                finding += (
                    f" Measuring only {few['sizes']} sizes, chosen {how}, gives an error of "
                    f"{few['error_pct']:.1f}%. The best plain tree model has an error of "
                    f"{tree['error_pct']:.1f}%, from {tree['sizes']} sizes."
                )
            findings.append(finding)
        return findings


def spread(sizes: pd.Series, count: int) -> pd.Series:
    """Which rows are of the sizes nearest to `count` even steps of the logarithm."""
    distinct = np.unique(sizes)
    wanted = np.linspace(np.log(distinct[0]), np.log(distinct[-1]), count)
    return sizes.isin(distinct[np.abs(np.log(distinct) - wanted[:, None]).argmin(axis=1)])


def adaptively(
    sizes: pd.Series, times: pd.Series, max_sizes: int, max_error_pct: float = 0
) -> pd.Series:
    """Which rows are of the sizes that adaptive sampling would ask for, if these were its times."""
    known, timed = times.groupby(sizes).median(), dict[int, float]()
    chooser = Chooser(known.index.tolist(), max_error_pct, max_sizes)
    while (size := chooser.next(timed)) is not None:
        timed[size] = known[size]
    return sizes.isin(timed)


def _residuals(model: LatencyModel) -> pd.DataFrame:
    """Each fitted row beside the model's answer. They flatter it, since it has seen them."""
    parts = []
    for key, rows in model.samples.groupby(KEY):
        rows = rows.sort_values("size_bytes")
        answers = _answers(model, Key._make(key), rows["size_bytes"])
        parts.append(answers.assign(measured_us=rows["time_us"].to_numpy()))
    table = pd.concat(parts, ignore_index=True)
    return table.assign(residual_pct=100 * (table["measured_us"] / table["time_us"] - 1))


def _continued(model: LatencyModel, reach: int = 4) -> pd.DataFrame:
    """Each curve from its smallest size to `reach` times its largest."""
    parts = []
    for curve in model.curves.to_dict("records"):
        sizes = np.geomspace(curve["min_bytes"], reach * curve["max_bytes"], 400).round()
        parts.append(_answers(model, Key._make(curve[name] for name in KEY), pd.Series(sizes)))
    return pd.concat(parts, ignore_index=True)


def _error_by_count(model: LatencyModel, counts: Sequence[int]) -> pd.DataFrame:
    """Fit each curve to a few of its sizes, and take the mean error on the others."""
    found = []
    for key, rows in model.samples.groupby(KEY):
        sizes, times = (rows[name].to_numpy(float) for name in ("size_bytes", "time_us"))
        for count, adaptive in product(sorted(counts), (False, True)):
            seen = (
                adaptively(rows["size_bytes"], rows["time_us"], count)
                if adaptive
                else spread(rows["size_bytes"], count)
            ).to_numpy()
            used = len(np.unique(sizes[seen]))
            if not FEWEST_SIZES <= used <= 0.75 * len(np.unique(sizes)):
                continue
            curve, _ = fit_curve(Key._make(key), sizes[seen], times[seen])
            answers = {_ADAPTIVE if adaptive else _EVEN: curve.estimate(sizes[~seen]).time_us}
            if not adaptive:
                for name in ("rforest", "xgboost"):
                    answers[name] = ensemble(name, {}, sizes[seen], times[seen], sizes[~seen])
            for name, answer in answers.items():
                error = 100 * np.abs(answer / times[~seen] - 1).mean()
                found.append((str(curve.key), used, name, error))
    table = pd.DataFrame(found, columns=["curve", "sizes", "model", "error_pct"])
    return table.drop_duplicates(["curve", "sizes", "model"], ignore_index=True)


def _answers(model: LatencyModel, key: Key, sizes: pd.Series) -> pd.DataFrame:
    return model.predict(size_bytes=sizes, **key._asdict()).assign(curve=str(key))
