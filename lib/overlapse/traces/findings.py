"""The answers to the report's questions, in sentences computed from the tables."""

import re
import shutil
import sys
import textwrap
from typing import Any

import numpy as np
import pandas as pd

from overlapse.core.collectives import format_size
from overlapse.traces.job import listing
from overlapse.traces.overlap import BESIDE_SHARE
from overlapse.traces.steps import PARTS

# A rank is named only if it causes this many times its even share of the waiting, or most of it.
_STRAGGLER_EXCESS = 2
_STRAGGLER_SHARE = 0.75
_NOTABLE_WAIT = 0.02  # Of the time in calls.
_UNSEEN_WAIT = 0.2  # Of the traced time.
_ALIKE = 1.05  # Sizes within this ratio, such as those of DDP's buckets, are told as one.
_SHOWN_RANKS = 16
LIMITS = (
    "A call's time is its shortest over the ranks. It still holds any wait for a free SM.",
    "The rank with the shortest time is taken to have come last. In a one-way call, such as a "
    "broadcast or a send, the ranks' start times decide.",
    "Profiling slows the host, which can expose communication that is otherwise hidden.",
)
KERNEL_LIMITS = (
    "A saving is an upper bound for the traced steps, with all else unchanged. Savings can "
    "overlap, so they do not add up.",
    "Hidden and exposed time count whole calls, with their waiting.",
    f"A kernel is beside a collective if one covers {BESIDE_SHARE:.0%} of it. Kernels are the same "
    "if name, grid and block are, though their inputs may differ.",
)
PLUGIN_LIMITS = (
    "NCCL's plugins see an all-to-all as its sends and receives. These run at once, so their "
    "times add up to more than the call took.",
)
BASELINE_LIMITS = (
    "The baseline is matched by collective, ranks and size. That it ran on the same GPUs and "
    "links is not checked.",
)


def duration(time_us: float) -> str:
    if abs(time_us) >= 1e6:
        return f"{time_us / 1e6:,.1f} s"
    return f"{time_us / 1e3:.3g} ms" if abs(time_us) >= 999.5 else f"{time_us:.3g} µs"


def describe(row: Any) -> str:
    """A row of the summary, such as "all_gather of 8 MiB bfloat16 on 4 ranks"."""
    words = [row.collective]
    if pd.notna(row.size_bytes):
        about = "about " * (getattr(row, "sizes", 1) > 1)
        words.append(f"of {about}{format_size(row.size_bytes)}")
    elif pd.notna(part_bytes := getattr(row, "part_bytes", None)):
        words.append(f"of {format_size(part_bytes or 0)} a rank")
    words += [row.dtype, f"on {row.ranks} ranks" if pd.notna(row.ranks) else ""]
    return " ".join(filter(None, words))


def rank_labels(ranks: pd.DataFrame) -> list[str]:
    shared = ranks["rank"].duplicated(keep=False)
    return [
        process if pd.isna(rank) else f"rank {rank} ({process})" if twice else f"rank {rank}"
        for rank, process, twice in zip(ranks["rank"], ranks["process"], shared, strict=True)
    ]


def short_name(kernel: str) -> str:
    name = re.sub(r"^void |\(anonymous namespace\)::|at::native::", "", kernel)
    return name if len(name) <= 48 else f"{name[:45]}..."


def alike(table: pd.DataFrame, by: str) -> pd.DataFrame:
    """A summary or a baseline with near-equal sizes in one row, the largest `by` first."""
    keys = ["collective", "dtype", "ranks"]
    table = table.sort_values([*keys, "size_bytes"], ignore_index=True)
    kinds, sizes = table.groupby(keys, dropna=False).ngroup(), table["size_bytes"].astype(float)
    firsts, first = np.zeros(len(table), int), 0
    for row, (kind, size) in enumerate(pairs := list(zip(kinds, sizes, strict=True))):
        if kind != pairs[first][0] or not size <= _ALIKE * pairs[first][1]:
            first = row
        firsts[row] = first
    grouped = table.groupby(firsts)
    joined = grouped.first().assign(sizes=grouped.size(), count=grouped["count"].sum())
    joined[by] = grouped[by].sum(min_count=1)
    for name in table.columns.intersection(["mean_busbw_gb_s", "time_us", "idle_us"]):
        total, count = table[name] * table["count"], table[name].notna() * table["count"]
        joined[name] = total.groupby(firsts).sum() / count.groupby(firsts).sum()
    return joined.sort_values(by, ascending=False, kind="stable", ignore_index=True)


def by_rank(steps: pd.DataFrame) -> pd.DataFrame:
    """Each rank's mean step."""
    grouped = steps.groupby(["rank", "process"], dropna=False, sort=False)
    return grouped[["step_us", *PARTS]].mean().reset_index()


def step(steps: pd.DataFrame, unprofiled_us: float | None) -> str:
    mean, ranks = steps[["step_us", *PARTS]].mean(), steps["process"].nunique()
    parts = ", ".join(
        f"{name.lower()} {duration(mean[part])} ({mean[part] / (mean['step_us'] or 1):.0%})"
        for part, name in PARTS.items()
    )
    count, of_ranks = round(len(steps) / ranks), f"{ranks:,} rank{'s' * (ranks > 1)}"
    if steps["step"].isna().all():
        return (
            "The traces mark no steps (call the profiler's step()), so a whole recording counts as "
            f"one. It takes {duration(mean['step_us'])}, as a mean of {of_ranks}: {parts}."
        )
    over = f"{count:,} step{'s' * (count > 1)} on {of_ranks}"
    after = f" Without the profiler it took {duration(unprofiled_us)}." if unprofiled_us else ""
    return f"A step takes {duration(mean['step_us'])}, as a mean of {over}: {parts}.{after}"


def printed(steps: pd.DataFrame, sentences: list[str]) -> list[str]:
    """For a terminal, with the parts of each rank's step after the sentence on the step."""
    if sys.stdout.isatty():
        width = min(100, shutil.get_terminal_size().columns)
        look = {"subsequent_indent": "  ", "break_long_words": False, "break_on_hyphens": False}
        sentences = [textwrap.fill(text, width, **look) for text in sentences]  # type: ignore[arg-type]
    if steps.empty:
        return sentences
    ranks = by_rank(steps)
    table = (ranks[["step_us", *PARTS]] / 1000).set_axis(rank_labels(ranks))
    shown = table.iloc[sorted(np.argsort(ranks["wait_us"].to_numpy())[:_SHOWN_RANKS])]
    text = shown.rename(columns=lambda name: name.replace("_us", "_ms")).to_string(
        float_format="{:.2f}".format
    )
    more = [f"These {len(shown)} of {len(table):,} ranks wait least. steps.csv has all."]
    lines = []
    for sentence in sentences:
        lines += [sentence, *[""] * sentence.startswith(("Cause", "Nothing", "`overlapse tune`"))]
        if sentence.startswith(("A step takes", "The traces mark no steps")):
            lines += ["", text, *more * (len(shown) < len(table)), ""]
    return lines


def costliest(summary: pd.DataFrame) -> list[str]:
    timed = alike(summary[summary["total_us"] > 0], "total_us")
    if timed.empty:
        return ["No call has a time." if len(summary) else "The traces hold no communication."]
    sentences = []
    for place, row in enumerate(timed.head(3).itertuples()):
        count, total_us, busbw = timed.iloc[place][["count", "total_us", "mean_busbw_gb_s"]]
        speed = f", at a mean bus bandwidth of {busbw:.3g} GB/s" if pd.notna(busbw) else ""
        sentences.append(
            f"{describe(row)} takes a total of {duration(total_us)} in {count:,} "
            f"call{'s' * int(count > 1)}, {total_us / timed['total_us'].sum():.0%} of all "
            f"collectives' time{speed}."
        )
    return sentences


def overlap(ranks: pd.DataFrame) -> str:
    known = ranks[ranks["overlap_pct"].notna()]
    if known.empty:
        return "There is no communication to hide."
    hidden = 1 - known["exposed_us"].sum() / known["comm_us"].sum()
    low, high = (f"{share:.1f}%" for share in known["overlap_pct"].agg(["min", "max"]))
    spread = f" ({low} to {high} by rank)" * (low != high)
    return f"Compute hides {hidden:.1%} of the time in collectives{spread}."


def slowdown(table: pd.DataFrame) -> str:
    alone_us, worst = (table["alone_us"] * table["count_beside"]).sum(), table.iloc[0]
    sentence = (
        f"Beside a collective, kernels take {1 + table['extra_us'].sum() / alone_us:.2f}x their "
        f"time alone ({table['count_beside'].sum():,} runs of {len(table):,} "
        f"kernel{'s' * (len(table) > 1)})."
    )
    if worst["extra_us"] > 0:
        sentence += (
            f" {short_name(worst['kernel'])} loses the most: {duration(worst['extra_us'])} over "
            f"all ranks and steps, at {worst['slowdown']:.2f}x."
        )
    return sentence


def straggler(ranks: pd.DataFrame, missing: list[int], unseen_wait_us: float) -> str:
    """`missing` ranks have no trace. The others seem to wait `unseen_wait_us` each for them."""
    caused = ranks["caused_wait_us"]
    if missing:
        return _straggler_among_some(ranks, missing, unseen_wait_us)
    if caused.isna().all():
        return "Unknown: no call was timed on two ranks."
    if not caused.sum() > _NOTABLE_WAIT * ranks["comm_us"].sum():
        return "No rank waits for another."
    label, share = rank_labels(ranks)[int(caused.argmax())], caused.max() / caused.sum()
    amount = f"{share:.0%} of the {duration(caused.sum())} that all ranks together wait"
    if share >= min(_STRAGGLER_SHARE, _STRAGGLER_EXCESS / caused.count()):
        return f"The straggler is {label}: it causes {amount}."
    return f"No rank stands out: {label} causes the most, {amount}."


def _straggler_among_some(ranks: pd.DataFrame, missing: list[int], unseen_wait_us: float) -> str:
    caused = ranks["caused_wait_us"].fillna(0)
    absent = f"rank{'s' * (len(missing) > 1)} {listing(missing)}"
    traced_us = ranks["span_us"].fillna(ranks["comm_us"]).mean()
    if unseen_wait_us > max(caused.sum() / len(ranks), _UNSEEN_WAIT * traced_us):
        return (
            f"The late rank is probably one without a trace ({absent}): even in the last traced "
            f"rank to come, calls took {duration(unseen_wait_us)} longer than like calls need. "
            "Profile every rank to name it."
        )
    if not caused.sum() > 0:
        return f"Unknown: to name a late rank, profile {absent} too."
    return (
        f"Of the {len(ranks)} traced ranks, {rank_labels(ranks)[int(caused.argmax())]} keeps the "
        f"others waiting most: {caused.max() / caused.sum():.0%} of {duration(caused.sum())}. "
        f"The late rank may also be one without a trace ({absent})."
    )


def idle_speed(table: pd.DataFrame) -> str:
    known = alike(table[table["idle_us"].notna()], "extra_us")
    if known.empty:
        return "The baseline has none of these collectives at their size and number of ranks."
    idle_us = (known["idle_us"] * known["count"]).sum()
    sentence = (
        f"The {known['count'].sum():,} calls that the baseline covers take "
        f"{1 + known['extra_us'].sum() / idle_us:.2f}x their idle time."
    )
    if known["extra_us"].iloc[0] > 0:
        sentence += (
            f" {describe(next(known.itertuples()))} loses the most: "
            f"{duration(known['extra_us'].iloc[0])} in all, at "
            f"{known['time_us'].iloc[0] / known['idle_us'].iloc[0]:.2f}x."
        )
    return sentence
