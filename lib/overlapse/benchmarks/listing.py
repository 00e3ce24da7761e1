"""Benchmarks and NCCL's log, laid out for a terminal."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from overlapse.benchmarks.log_failures import Cause, listed, on
from overlapse.benchmarks.nccl_log import NcclLog
from overlapse.core.collectives import format_size
from overlapse.core.commands import inert

_ALWAYS = ("size_bytes", "in_place", "time_us", "algbw_gb_s", "busbw_gb_s", "wrong")
_MOST_WARNINGS = 10


def _cell(value: Any) -> str:
    if pd.isna(value) or value == "":
        return "-"
    if isinstance(value, float):
        return f"{value:.2f}" if abs(value) >= 0.1 or not value else f"{value:.2g}"
    return str(value)


def _text(table: pd.DataFrame) -> str:
    return table.astype(object).map(_cell).to_string(index=False)


def benchmark_listing(table: pd.DataFrame) -> str:
    """A table for each run, under a line with whatever all its rows have in common."""
    parts = []
    for (source, run), rows in table.groupby(["source", "run"], sort=False):
        cells = rows.drop(columns=["source", "run", *_ALWAYS]).astype(object).map(_cell)
        common = {name: cells[name].iloc[0] for name in cells if cells[name].nunique() == 1}
        facts = [f"{n} {value}" for n, value in common.items() if value != "-" and n != "problem"]
        lines = [f"{source}, run {run}", ", ".join(facts)]
        if common.get("problem", "-") != "-":
            lines.append(f"PROBLEM: {common['problem']}")
        lines.append(_text(rows.drop(columns=["source", "run", *common])))
        sound = rows[(rows["problem"] == "") & rows["busbw_gb_s"].notna()]
        if len(sound) > 1 and "collective" in common:
            peak = sound.sort_values("busbw_gb_s").iloc[-1]
            place = {"True": " in place", "False": " out of place"}.get(str(peak["in_place"]), "")
            lines.append(
                f"Bus bandwidth averages {sound['busbw_gb_s'].mean():.2f} GB/s, and peaks at "
                f"{peak['busbw_gb_s']:.2f} GB/s at {format_size(peak['size_bytes'])}{place}."
            )
        parts.append("\n".join(lines))
    return inert("\n\n".join(parts))


def causes_listing(found: Mapping[Path, list[Cause]]) -> str:
    """What the log lines among benchmarks' rows show, once for files that show the same."""
    files = defaultdict(list)
    for path, causes in found.items():
        if causes:
            files["\n".join(cause.paragraph(quoted=True) for cause in causes)].append(str(path))
    return inert("\n\n".join(f"In {listed(paths)}:\n{text}" for text, paths in files.items()))


def log_listing(log: NcclLog, hang: str = "") -> str:
    """The causes first, then the warnings that show them, the set-up and the calls.

    `hang` is the verdict on the ranks. It follows any failure, which may be why they hung.
    """
    failures, others = (
        "\n".join(c.paragraph(quoted=False) for c in log.causes if (c.kind == "failure") == first)
        for first in (True, False)
    )
    is_explained = bool(hang) or any(cause.kind != "slow" for cause in log.causes)
    parts = [failures, hang, others, _warnings(log), _set_up(log), _calls(log, not is_explained)]
    return inert("\n\n".join(filter(None, parts)))


def _warnings(log: NcclLog) -> str:
    """Those that a cause rests on are never the ones left out."""
    quoted = {quote for cause in log.causes for quote in cause.quotes}
    shown = sorted(log.warnings, key=lambda text: text not in quoted)[:_MOST_WARNINGS]
    lines = [
        f"{'Warning':<11}{text} ({count}x){on(log.warning_hosts[text])}"
        for text, count in log.warnings.items()
        if text in shown
    ]
    if more := len(log.warnings) - len(shown):
        lines.append(f"{'':<11}and {more} more kinds; `read_nccl_log` in Python has them all")
    return "\n".join(lines)


def _set_up(log: NcclLog) -> str:
    transports = [
        f"{row.transport} ({row.pairs} one-way pair{'s' * (row.pairs != 1)})"
        for row in log.transports.itertuples()
    ]
    library = " (RCCL)" if log.library == "RCCL" else ""
    facts = {
        "NCCL": f"{log.version}{library}" if log.version else "the version is not logged",
        "Network": log.network,
        "Transports": ", ".join(transports) or "none logged",
        "Tuner": log.tuner,
        "Variables": " ".join(f"{name}={value}" for name, value in log.variables.items()),
    }
    if log.causes and not (log.version or log.network or transports or log.variables):
        return ""
    return "\n".join(f"{name:<11}{value}" for name, value in facts.items() if value)


def _calls(log: NcclLog, with_hints: bool) -> str:
    calls, lines = log.calls, []
    if len(calls):
        lines.append(_text(calls if calls["size_bytes"].hasnans else calls.iloc[:, :-1]))
    if not with_hints:
        return "\n".join(lines)
    if calls["dtype"].isna().all():
        lines.append("No call is logged. For calls, add COLL to NCCL_DEBUG_SUBSYS.")
    if calls["algorithm"].isna().all():
        lines.append("No choice is logged. Rank 0 logs them with TUNING in NCCL_DEBUG_SUBSYS.")
    return "\n".join(lines)
