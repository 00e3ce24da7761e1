"""Why a step is slow: each cause with its evidence, the most that it costs, and a remedy."""

import os
from collections import Counter
from functools import cached_property
from statistics import fmean, median_high
from typing import Annotated, Any

import msgspec
import numpy as np
import pandas as pd

from overlapse.core.collectives import format_size
from overlapse.core.errors import OverlapseError
from overlapse.core.files import read_text
from overlapse.core.runs import unprofiled_beside
from overlapse.traces.findings import duration, short_name
from overlapse.traces.job import listing
from overlapse.traces.losses import Losses
from overlapse.traces.readers.calls import Times, Trace
from overlapse.traces.readers.kineto_host import PAUSES
from overlapse.traces.remedies import CAUSES, ON_CPU, ON_GPU, cause_title
from overlapse.traces.steps import Steps

COLUMNS = {
    "cause": "What slows the step.",
    "ranks": "The ranks that it is on, such as 0-3. Empty if it is on all.",
    "saving_us": "The most that removing it would shorten a step by.",
    "saving_pct": "That saving as a share of the traced step.",
    "evidence": "What the traces show of it.",
    "remedy": "What to do about it.",
}
WORTH_TUNING = 0.05  # Of the step.
_INFLATED = 1.25  # Where the profiler slows a step by more, its savings may exceed a usual step.
_NEAR = 8  # Steps after a recording, which are near enough in time to show what the profiler cost.
_SLOWER = CAUSES["slower kernels"].least  # It must show as measured, not only by an estimate.
_OTHER_KERNELS = 0.25  # Of a rank's extra compute, in kernels that others lack: it has more work.
_PATTERNS = ("repeated reductions", "repeated gathers", "small buckets")
_TRANSFERS = ("link", "exposed gather", "communication", "untraced ranks")
_CALLS = (*_PATTERNS, *_TRANSFERS, "unused parameters", "bubbles", "other libraries")
_HOST = (*PAUSES, "allocator", "pause", "sync", "host")


class Causes:
    """A step lasts as long as the rank that needs longest by itself, without waiting for others.

    So a cause saves what that longest time would shrink by, if every rank got back what it loses.
    The arrays here have a value for each row of the table of steps.
    """

    def __init__(self, steps: Steps, baseline: pd.DataFrame, slowdown: pd.DataFrame) -> None:
        self._steps, tables = steps.table, steps.tables
        keys = ["collective", "dtype", "ranks", "size_bytes"]
        calls = tables.collectives[[*keys, "time_us", "complete"]].assign(idle_us=np.nan)
        calls["by_name"] = tables.of_kind("by_name", tables.first).astype(bool)
        tunable = calls["time_us"][~calls["by_name"]].sum() / (calls["time_us"].sum() or 1)
        self._beside_us = tunable * max(0.0, slowdown["extra_us"].sum()) / len(self._steps)
        if len(baseline):
            idle = calls[keys].merge(baseline[[*keys, "idle_us"]], "left", keys)
            calls["idle_us"] = idle["idle_us"].to_numpy()
        calls = calls.drop(columns="ranks").astype({"size_bytes": float})
        columns = {str(name): column.to_numpy() for name, column in calls.items()}
        self._losses = [
            Losses(
                line, {n: c[tables.matches.collective_of[line.places]] for n, c in columns.items()}
            )
            for line in steps.timelines
        ]
        self._rows = [(own, n) for own in self._losses for n in range(len(own.line.numbers))]
        self._place = np.array([own.line.place for own, _ in self._rows])
        turn = self._steps.groupby(["process", "step"], dropna=False).cumcount()
        self._step = pd.factorize(self._steps["step"].fillna(-1) * len(turn) + turn)[0]
        self._by_step = np.argsort(self._step, kind="stable")
        self._firsts = np.flatnonzero(np.diff(self._step[self._by_step], prepend=-1))
        self.step_us = float(self._steps["step_us"].mean())
        self._on_cpu = steps.timelines[0].trace.on_cpu
        self._other_kernels: Counter[str] = Counter()

        self._each_step_us = self._over_ranks(self._steps["step_us"].to_numpy(), np.maximum)
        self._missing_ranks = bool(tables.job.missing_ranks)
        after_us = [us for line in steps.timelines for us in unprofiled_times(line.trace)[:_NEAR]]
        self.unprofiled_us = fmean(after_us) if after_us else None
        self._usual_us = median_high(after_us or [np.inf])  # A pause must not pass for overhead.
        is_inflated = self.step_us > _INFLATED * self._usual_us
        self._a_step = "of a profiled step" if is_inflated else "a step"
        # The first step begins with an empty queue, and holds the profiler's own start.
        later = np.array([n > 0 or len(own.line.numbers) < 3 for own, n in self._rows])
        self._later = self._over_ranks(later.astype(float), np.minimum) > 0

        wait_us = self._joined("wait_us")
        self._mutual_us = self._over_ranks(
            wait_us, np.minimum
        )  # For each step: what all ranks wait.
        self._mutual = self._mutual_us[self._step] / wait_us.clip(min=1e-9)
        self._own_us = self._steps["step_us"].to_numpy() - wait_us - self._joined("slowed_us")

    def _over_ranks(self, values: Times, how: np.ufunc) -> Times:
        """A value for each step."""
        reduced: Times = how.reduceat(values[self._by_step], self._firsts)
        return reduced

    def _joined(self, name: str) -> Times:
        return np.concatenate([getattr(own, name) for own in self._losses])

    def _typical(self, each_step: Times, judged: str) -> float:
        if judged == "later" and self._later.any():
            each_step = each_step[self._later]
        return float(np.median(each_step) if judged == "median" else each_step.mean())

    @cached_property
    def _overhead_us(self) -> float:
        """What the profiler adds to a step, at least."""
        traced_us = np.quantile(
            self._over_ranks(self._steps["step_us"].to_numpy(), np.minimum), 0.5, method="lower"
        )
        return max(0.0, float(traced_us) - self._usual_us)

    def _column(self, table: str, cause: str) -> Times:
        found = (getattr(own, table).get(cause, np.zeros(len(own.wait_us))) for own in self._losses)
        return np.concatenate(list(found))

    @cached_property
    def recorded(self) -> dict[str, Times]:
        """What each cause takes under the profiler."""
        lost = {cause: self._column("lost", cause) for cause in CAUSES}
        for cause in _CALLS:
            # Each needless call is also one more place at which to wait.
            blamed = "jitter" if cause in (*_TRANSFERS, "other libraries") else cause
            lost[blamed] += self._mutual * self._column("waited", cause)
        return lost | self._extra_compute()

    @cached_property
    def lost(self) -> dict[str, Times]:
        lost = dict(self.recorded)
        # The profiler slows only the host, so the device would not be without work for that long.
        real_us = (self._joined("starved_us") - self._overhead_us).clip(min=0)
        lost |= {cause: np.minimum(lost[cause], real_us) for cause in _HOST}
        # That time is in the short gaps between operators, also those that prepare calls.
        lost["host"] = self._column("lost", "host")
        gaps = {cause: self._column("preparing", cause) for cause in _CALLS} | {
            "host": lost["host"]
        }
        added = (self._overhead_us / np.sum([*gaps.values()], axis=0).clip(min=1e-9)).clip(max=1)
        lost |= {cause: lost[cause] - added * gap_us for cause, gap_us in gaps.items()}
        return lost

    def _extra_compute(self) -> dict[str, Times]:
        measured_us = (self._steps["compute_us"] - self._steps["copy_us"]).to_numpy()
        compute_us = measured_us - self._joined("slowed_us")
        more, slower = np.zeros((2, len(compute_us)))
        for rows in np.split(self._by_step, self._firsts[1:]):
            middle = rows[np.argsort(compute_us[rows])[(len(rows) - 1) // 2]]
            late = rows[compute_us[rows] - compute_us[middle] > 0.02 * self.step_us]
            usual = self._rows[middle][0].work_in(self._rows[middle][1]) if len(late) else {}
            for row in late:
                extra_us, (own, step) = compute_us[row] - compute_us[middle], self._rows[row]
                other: Counter[str] = Counter()
                for kind, (count, time_us) in own.work_in(step).items():
                    other[kind[0]] += int(time_us * max(0, 1 - usual.get(kind, (0,))[0] / count))
                if other.total() >= _OTHER_KERNELS * extra_us:
                    more[row] = extra_us
                    self._other_kernels += other
                elif measured_us[row] - measured_us[middle] > _SLOWER * self.step_us:
                    slower[row] = extra_us
        # A rank that is slower in one step, and another in the next, is noise.
        always = pd.Series(slower).groupby(self._place).quantile(0.25, "lower")
        return {"more work": more, "slower kernels": slower * (always[self._place].to_numpy() > 0)}

    def _saving_us(self, lost: Times, judged: str = "median") -> float:
        each = self._over_ranks(self._own_us, np.maximum) - self._over_ranks(
            self._own_us - lost, np.maximum
        )
        # Where ranks are late by turns, one's loss can also be the cause of the others' waiting.
        each = np.minimum(each + self._mutual_us, self._over_ranks(lost, np.maximum))
        return self._typical(each, judged)

    @cached_property
    def table(self) -> pd.DataFrame:
        rows = []
        for name, cause in CAUSES.items():
            if (lost := self.lost[name]).any():
                saving_us = self._saving_us(lost, cause.judged)
                step_us = self._typical(self._each_step_us, cause.judged)
                if saving_us > cause.least * step_us:
                    ranks, words = self._evidence(name, lost)
                    texts = (text.format_map(words) for text in (cause.evidence, cause.remedy))
                    share = 100 * saving_us / step_us
                    rows.append((name, ranks, round(saving_us, 3), share, *texts))
        table = pd.DataFrame(rows, columns=list(COLUMNS))
        return table.sort_values("saving_us", ascending=False, ignore_index=True)

    def _evidence(self, name: str, lost: Times) -> tuple[str, dict[str, Any]]:
        """The ranks that it is on, unless that is all, and the words for its sentences."""
        by_rank, judged = pd.Series(lost).groupby(self._place).mean(), CAUSES[name].judged
        own = self._place == by_rank.idxmax()
        worst = self._rows[int(np.argmax(np.where(own, lost, -1)))][0]
        hit = self._steps["rank"][np.isin(self._place, by_rank.index[by_rank >= by_rank.max() / 2])]
        everywhere = name in (*_CALLS, "jitter") or len(hit) == len(lost) or hit.isna().any()
        count = round(self._column("counts", name)[own].mean())
        profiler = "The profiler itself widens these gaps."
        if self._overhead_us:
            profiler = f"That leaves out the {duration(self._overhead_us)} which the profiler adds."
        words = (ON_CPU if self._on_cpu else ON_GPU) | {
            "lost": duration(self._typical(self._over_ranks(lost, np.maximum), judged)),
            "least": duration(self._typical(self._over_ranks(lost, np.minimum), judged)),
            "count": f"{count:,}",
            "times": f"{count:,} times" if count > 1 else "once",
            "profiler": profiler,
            "steps": f"{np.count_nonzero(lost[own] > lost[own].max() / 10)} of {own.sum()} steps",
            "kernel": short_name(
                max(self._other_kernels, key=self._other_kernels.__getitem__, default="")
            ),
        }
        return "" if everywhere else listing(sorted(set(hit))), words | _details(name, worst)

    def answers(self) -> dict[str, str]:
        """A paragraph for each cause, the largest first."""
        answers = {}
        for number, row in enumerate(self.table.to_dict("records"), 1):
            ranks = row["ranks"]
            where = f" on rank{'s' * (not ranks.isdecimal())} {ranks}" if ranks else ""
            answers[f"Cause {number}"] = (
                f"{cause_title(row['cause'], self._on_cpu)}{where}. "
                f"Removing it saves up to {duration(row['saving_us'])} {self._a_step} "
                f"({row['saving_pct']:.0f}%). {row['evidence']} {row['remedy']}"
            )
        return answers or {
            "Causes": "Nothing stands out: no cause takes a notable share of the step."
        }

    @property
    def ranks_wait(self) -> bool:
        """Whether the waiting for one rank is a notable share of the step, or cannot be told."""
        table = self.table
        return bool(
            ((table["ranks"] != "") | table["cause"].isin(["untraced ranks", "jitter"])).any()
        )

    def tuning(self) -> str:
        """Whether `tune` is worth running."""
        transfer_us = self._joined("transfer_us") - self._column("lost", "other libraries")
        calls_us = np.sum([self.lost[cause] for cause in (*_PATTERNS, *_TRANSFERS)], axis=0)
        most_us = self._saving_us(np.maximum(transfer_us, calls_us) + self._beside_us)
        share = most_us / self._typical(self._each_step_us, "median")
        saving = f"{duration(most_us)} {self._a_step} ({share:.0%})"
        most = f"free communication would save at most {saving}"
        if share < WORTH_TUNING:
            return f"`overlapse tune` is not worth running: {most}."
        if self._missing_ranks:
            return (
                f"`overlapse tune` may be worth running: {most}, but that includes any waiting for "
                "ranks without a trace."
            )
        others = self.table[~self.table["cause"].isin([*_PATTERNS, *_TRANSFERS])]
        after = ", once the larger cause is gone" * bool((others["saving_us"] > most_us).any())
        return f"`overlapse tune` is worth running{after}: {most}. Tuning gains a part of that."


class _Unprofiled(msgspec.Struct):
    step_us: list[Annotated[float, msgspec.Meta(gt=0, lt=1e15)]]


def unprofiled_times(trace: Trace) -> list[float]:
    """Of the steps that `profile` timed after its recording, if it did."""
    if not os.path.isfile(path := unprofiled_beside(trace.path)):
        return []
    try:
        return msgspec.json.decode(read_text(path), type=_Unprofiled).step_us
    except msgspec.DecodeError as error:
        raise OverlapseError(f"{path} is damaged ({error}). Delete it.") from None


def _details(cause: str, own: Losses) -> dict[str, str]:
    """What one rank's trace adds to the evidence."""
    line, kinds = own.line, own.line.trace.host_kinds
    if len(host := line.during(cause)):
        name = kinds[np.bincount(host["kind"], host["time_us"]).argmax()].name
        reads = np.count_nonzero(line.step_of(line.during("read")["start_us"]) >= 0)
        return {
            "name": "the DataLoader" if "DataLoader" in name else short_name(name),
            "reads": ", as for .item() or an `if` on a tensor" * bool(reads),
        }
    if (marks := own.marked.get(cause)) is not None:
        sizes, time_us, idle_us = (
            own.calls[n][marks] for n in ("size_bytes", "time_us", "idle_us")
        )
        sizes = sizes[np.isfinite(sizes)]
        size, largest = (
            format_size(int(how(sizes))) if len(sizes) else "unknown size"
            for how in (np.median, np.max)
        )
        return {"size": size, "largest": largest, "ratio": f"{time_us.sum() / idle_us.sum():.1f}x"}
    pause_us, start_us = own.longest_pause
    label, following = own.label_at(start_us + pause_us / 2), own.kernel_after(start_us)
    where = f" within {short_name(label)}" if label else ""
    where += f" before {short_name(following)}" if following else ""
    shaped = any(kind.shape for kind in line.trace.kernel_kinds)
    return {
        "pause": f"{duration(pause_us)} at a time{where}",
        "shapes": "" if shaped else ", though the trace has no shapes to show their inputs' size",
    }
