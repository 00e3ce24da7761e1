"""`overlapse fit`: a model for each GPU, collective, precision and topology in some tables."""

import contextlib
import textwrap
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from overlapse.core.collectives import bus_factor, format_size
from overlapse.core.errors import NoResultError, OverlapseError
from overlapse.core.files import cache_folder
from overlapse.core.machine import cores
from overlapse.core.runs import RESULTS_MARK
from overlapse.core.sources import Paths
from overlapse.core.version import __version__
from overlapse.latency import store
from overlapse.latency.curve import Array, Curve, Key
from overlapse.latency.regressor_settings import Settings, Table
from overlapse.latency.samples import FEWEST_SIZES, KEY, MOST_GB_S, Progress, files_in, gather

_MOST_THREADS = 8
_DISAGREEMENT = 1.25
_LEAP = 1.5
_MOST_ROWS = 10_000  # Of a table. More cost time, and the error is the noise long before.


def fit(
    paths: Paths,
    collective: str | None = None,
    search: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> store.Fitted:
    if threads is not None and threads < 1:
        raise OverlapseError(f"threads must be 1 or more, not {threads}")
    say = progress or (lambda _: None)
    samples = gather(paths, collective, say)
    given = {} if search else {t: r for t, r in samples.settings.items() if r.binding}
    groups = [(Key._make(key), rows) for key, rows in samples.rows.groupby(KEY)]
    groups = [(key._replace(nodes=int(key[3]), gpus_per_node=int(key[4])), r) for key, r in groups]
    say(f"Fitting {len(groups)} curve{'s' * (len(groups) > 1)} to {len(samples.rows):,} rows")
    from overlapse.latency import selection  # Predicting needs neither scikit-learn nor XGBoost.

    def one(key: Key, rows: pd.DataFrame) -> tuple[Curve, Settings]:
        tables = {table: _thinned(part) for table, part in _tables(key, rows).items()}
        if (kept := sum(map(len, tables.values()))) < len(rows):
            say(f"{key}: fitting {kept:,} of its {len(rows):,} rows, from all of its range")
        own = {
            table: found
            for table, part in tables.items()
            if (found := given.get(table) or (part["pooled"].all() and given.get(table.pooled)))
        }
        if len(own) == len(tables):
            parts = [(own[table], *_columns(part)) for table, part in tables.items()]
            if all(part["size_bytes"].nunique() >= FEWEST_SIZES for part in tables.values()):
                return selection.fit_as_set(key, parts), own
        curve, tree = selection.fit_curve(key, *_columns(pd.concat(tables.values()).sort_index()))
        return curve, dict.fromkeys(tables, tree) | own

    curves, settings, notes = [], Settings(), list(samples.notes)
    with _pool(threads) as pool:
        jobs = [pool.submit(one, *group) for group in groups]
        for done, (job, (key, rows)) in enumerate(zip(jobs, groups, strict=True), 1):
            curve, own = job.result()
            curves.append(msgspec.structs.replace(curve, rows=len(rows)))
            settings |= own
            notes += _doubts(curve, rows, own) + _doubts_above(curve)
            say(f"[{done}/{len(groups)}] {key}: {curve.model}")
    if given and not any(table in given or table.pooled in given for table in settings):
        table, regressor = next(iter(given.items()))
        notes.append(
            f"{regressor.origin}: no settings match a table; these are for {table.file_name}"
        )
    for table, regressor in list(settings.items()):
        # overlapse scales between topologies instead, so the pooled table borrows its settings.
        borrowed = regressor._replace(error=None, binding=False)
        settings.setdefault(table.pooled, samples.settings.get(table.pooled, borrowed))
    return store.Fitted(curves, notes, samples, settings)


@contextlib.contextmanager
def _pool(threads: int | None) -> Iterator[ThreadPoolExecutor]:
    """scikit-learn swaps the process's warning filters as it works, which threads can leave empty.

    It then complains of that for every tree. So the filters are restored, and other warnings wait.
    """
    pool = ThreadPoolExecutor(threads or min(cores(), _MOST_THREADS))
    with warnings.catch_warnings(record=True) as caught, threadpool_limits(1):
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)
    for one in caught:
        if "sklearn.utils.parallel.delayed" not in str(one.message):
            warnings.warn_explicit(one.message, one.category, one.filename, one.lineno)


def fitted_once(folder: Path, progress: Progress | None) -> store.Fitted:
    """The model of a folder of tables. It is cached outside the folder, under their digest."""
    if (folder / RESULTS_MARK).exists():
        raise OverlapseError(
            f"{folder} is a trace analysis, not a latency model. Name what `overlapse fit` wrote."
        )
    files = [path for path in files_in(folder) if path.is_file()]
    name = f"{__version__}-{store.FORMAT}-{store.digest(files, folders=True)[:32]}.json"
    cached = cache_folder() / "regressors" / name
    with contextlib.suppress(OverlapseError):
        return store.read(cached)
    try:
        model = fit(folder, progress=progress)
    except NoResultError as error:
        if (own := folder / "regressors" / "model.json").is_file():
            raise OverlapseError(f"{folder} is a run folder; name its model, {own}") from None
        what = "is a run folder, not a" if (folder / "manifest.json").is_file() else "holds no"
        causes = textwrap.indent(str(error), "  ")
        raise OverlapseError(
            f"{folder} {what} latency model. Nor can one be fitted to it:\n{causes}\n"
            "Name what `overlapse fit` wrote, or measure times to fit: overlapse sample allreduce"
        ) from None
    for note in model.notes:
        warnings.warn(note, stacklevel=3)
    with contextlib.suppress(OverlapseError, OSError):  # With no cache, it is only slower.
        cached.unlink(missing_ok=True)
        store.write(cached, model, overwrite=False)
    return model


def _tables(key: Key, rows: pd.DataFrame) -> dict[Table, pd.DataFrame]:
    return {
        Table(key.gpu, str(function), key.dtype, key.nodes, key.gpus_per_node): part
        for function, part in rows.groupby("function")
    }


def _thinned(rows: pd.DataFrame) -> pd.DataFrame:
    """Single timings stay as they are, since the interval is for one. Means would narrow it."""
    if len(rows) <= _MOST_ROWS:
        return rows
    random = np.random.default_rng(0)  # Even steps could fall in with a pattern in the sizes.
    shuffled = random.permutation(len(rows))
    sizes, firsts = np.unique(rows["size_bytes"].to_numpy(float)[shuffled], return_index=True)
    # Some follow the octaves, so that both ends and every sparse stretch are kept.
    octaves = np.searchsorted(sizes, np.geomspace(sizes[0], sizes[-1], _MOST_ROWS // 5))
    spread = np.unique(firsts[octaves])
    others = np.setdiff1d(np.arange(_MOST_ROWS), spread)[: _MOST_ROWS - len(spread)]
    return rows.iloc[np.sort(shuffled[np.union1d(spread, others)])]


def _columns(rows: pd.DataFrame) -> tuple[Array, Array]:
    return rows["size_bytes"].to_numpy(float), rows["time_us"].to_numpy(float)


def _doubts(curve: Curve, rows: pd.DataFrame, settings: Settings) -> list[str]:
    notes = []
    if curve.chosen_by != "settings" and any(regressor.binding for regressor in settings.values()):
        notes.append(
            f"{curve.key}: its settings are not used, since some of its tables have none "
            f"or fewer than {FEWEST_SIZES} sizes"
        )
    error, possible = curve.errors[curve.model], curve.errors["piecewise"]
    if error > _DISAGREEMENT * possible + 0.01:
        notes.append(
            f"{curve.key}: its settings give an error of {error:.1%} where {possible:.1%} is "
            "possible; fit with --search to choose again"
        )
    sizes, times = _columns(rows)
    ratios = pd.Series(times / np.interp(sizes, curve.sizes, curve.times), rows["source"])
    levels = ratios.groupby(level=0).median()
    if levels.max() > _DISAGREEMENT * levels.min():
        notes.append(
            f"{curve.key}: times in {levels.idxmax()} are {levels.max() / levels.min():.1f} times "
            f"those in {levels.idxmin()}; if they were measured differently, fit them apart"
        )
    return notes


def _doubts_above(curve: Curve) -> list[str]:
    """The continuation rests on the last few timings, and one alone can mislead it."""
    key, last = curve.key, curve.sizes[-1]
    leap = (curve.tail_us + curve.tail_us_per_byte * last) / curve.times[-1]
    factor = bus_factor(key.collective, key.ranks)
    if curve.tail_us_per_byte * 1e3 * max(MOST_GB_S.values()) < factor:
        return [
            f"{key}: its sizes, up to {format_size(last)}, show no bandwidth; larger ones may take "
            "far longer than predicted, so measure some"
        ]
    few_near_the_end = curve.sizes[-FEWEST_SIZES] < last / 2
    if few_near_the_end and not 1 / _LEAP < leap < _LEAP:
        return [
            f"{key}: the time at {format_size(last)} is {leap:.1f} times what smaller sizes "
            "suggest; larger ones are predicted from it, so measure some"
        ]
    return []
