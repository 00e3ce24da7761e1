"""The answers to the report's questions, in sentences computed from the tables."""

import re
from typing import Any

import pandas as pd

from overlapse.core.collectives import format_size
from overlapse.traces.job import listing
from overlapse.traces.overlap import BESIDE_SHARE, FEWEST_RUNS

# A rank is named only if it causes this many times its even share of the waiting, or most of it.
_STRAGGLER_EXCESS = 2
_STRAGGLER_SHARE = 0.75
_NOTABLE_WAIT = 0.02  # Of the time in calls.
_UNSEEN_WAIT = 0.2  # Of the traced time.
LIMITS = (
    "A call's time is its shortest over the ranks. It still holds any wait for a free SM.",
    "The rank with the shortest time is taken to have come last. In a one-way call, such as a "
    "broadcast or a send, the ranks' start times decide.",
    "Profiling slows the host, which can expose communication that is otherwise hidden.",
)
KERNEL_LIMITS = (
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
        words.append(f"of {format_size(row.size_bytes)}")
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


def costliest(summary: pd.DataFrame) -> list[str]:
    timed = summary[summary["total_us"] > 0]
    if timed.empty:
        return ["No call has a time." if len(summary) else "The traces hold no communication."]
    sentences = []
    for place, row in enumerate(timed.head(3).itertuples()):
        count, total_us, busbw = timed.iloc[place][["count", "total_us", "mean_busbw_gb_s"]]
        speed = f", at a mean bus bandwidth of {busbw:.3g} GB/s" if pd.notna(busbw) else ""
        sentences.append(
            f"{describe(row)} takes {duration(total_us)} in {count:,} call{'s' * int(count > 1)}, "
            f"{total_us / timed['total_us'].sum():.0%} of all collectives' time{speed}."
        )
    return sentences


def overlap(ranks: pd.DataFrame) -> str:
    known = ranks[ranks["overlap_pct"].notna()]
    if ranks["exposed_us"].isna().all():
        return "Unknown: only PyTorch's traces hold the compute kernels."
    if known.empty:
        return "There is no communication to hide."
    hidden = 1 - known["exposed_us"].sum() / known["comm_us"].sum()
    spread = f" ({known['overlap_pct'].min():.1f}% to {known['overlap_pct'].max():.1f}% by rank)"
    return (
        f"Compute hides {hidden:.1%} of the communication{spread * (len(known) > 1)}. "
        f"{duration(known['exposed_us'].mean())} a rank is exposed, "
        f"{known['exposed_us'].sum() / known['span_us'].sum():.0%} of the traced time."
    )


def slowdown(table: pd.DataFrame) -> str:
    if table.empty:
        return f"No kernel ran {FEWEST_RUNS} times alone and as often beside a collective."
    alone_us, worst = (table["alone_us"] * table["count_beside"]).sum(), table.iloc[0]
    sentence = (
        f"Beside a collective, kernels take {1 + table['extra_us'].sum() / alone_us:.2f}x their "
        f"time alone ({table['count_beside'].sum():,} runs of {len(table):,} "
        f"kernel{'s' * (len(table) > 1)})."
    )
    if worst["extra_us"] > 0:
        sentence += (
            f" {short_name(worst['kernel'])} loses the most: {duration(worst['extra_us'])} over "
            f"all ranks, at {worst['slowdown']:.2f}x."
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
    known = table[table["idle_us"].notna()]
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
            f"{duration(known['extra_us'].iloc[0])}, at {known['slowdown'].iloc[0]:.2f}x."
        )
    return sentence
