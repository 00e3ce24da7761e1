"""What each rank loses in each step, by cause. causes.py turns that into savings and words."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from overlapse.traces.overlap import BESIDE_SHARE, FEWEST_RUNS, Union, spans
from overlapse.traces.readers.calls import Times, split
from overlapse.traces.readers.kineto_host import PAUSES
from overlapse.traces.steps import RankSteps

Marks = NDArray[np.bool_]

SMALL_BYTES, MANY_BUCKETS = 2**20, 16
SLOW_LINK = 2  # Times a call's time in the baseline.
_LAUNCH_US = 15  # From the host's call to the kernel's start on a device that is free.
_MOSTLY = 0.75
_PAUSE_US, _PAUSE_SHARE = 2000, 0.02  # Of the step. A gap is a pause if it is longer than both.


class Losses:
    """Each moment that a rank does not compute goes to the first cause that claims it.

    `calls` has a row for each of the rank's calls: collective, dtype, size_bytes, time_us,
    complete, by_name, and idle_us in the baseline. The results have a value for each step.
    """

    def __init__(self, line: RankSteps, calls: dict[str, NDArray[Any]]) -> None:
        self.line, self.calls = line, calls
        self.lost: dict[str, Times] = {}
        self.counts: dict[str, Times] = {}
        self.waited: dict[str, Times] = {}  # For other ranks, in the calls of a cause.
        self.preparing: dict[
            str, Times
        ] = {}  # The part of a loss that is the host's work on calls.
        self.marked: dict[str, Marks] = {}  # The calls of a cause.
        self.longest_pause = 0.0, 0.0  # Its length and its start.
        self._launched = np.fmin(line.calls["launch_us"], line.calls["start_us"])
        self._work = line.kernels[~line.does("comm")]
        self._unclaimed = np.ones(len(line.calls), bool)

        exposed = line.running("comm") - line.running("compute")
        self._waiting = exposed & line.waiting()
        self._starved = self._held_up_by_host(exposed)
        self._waiting, self._transfer = self._waiting - self._starved, exposed - self._waiting
        self._transfer -= self._starved
        self._moving = self._transfer | self._waiting
        self.wait_us, self.transfer_us = map(line.each_step, (self._waiting, self._transfer))
        self.starved_us, self.slowed_us = line.each_step(self._starved), self._slowed_by_waiting()

        busy = Union(*spans(line.kernels)) | self._starved
        self.lost["queued kernels"] = line.end - line.start - line.each_step(busy)
        self._claim_pauses()
        if len(line.calls):
            self._claim_calls()
        if not line.trace.on_cpu:
            self._claim_copies()
        self._claim_host()

    def _sum_by_step(self, launch_us: Times, values: Times | None = None) -> Times:
        places = self.line.step_of(launch_us) + 1
        return np.bincount(places, values, len(self.line.numbers) + 1)[1:].astype(float)

    def _held_up_by_host(self, exposed: Union) -> Union:
        """When the device has no work queued, and that is not because the host waits for a call."""
        line, work = self.line, self._work
        start, end = spans(work)
        queued = np.clip(work["launch_us"] + _LAUNCH_US, line.start[0], np.inf)
        empty = Union(line.start, line.end) - Union(np.minimum(queued, start), end)
        paused = Union(*spans(line.during(*PAUSES)))
        if line.trace.on_cpu:  # There the script waits for gloo in no span of its own.
            return empty - (exposed - paused)
        gaps = empty - paused
        # A host that goes on just after a call has ended was waiting for it, in whatever way.
        in_call = exposed.within(gaps.start, gaps.end) > _MOSTLY * (gaps.end - gaps.start)
        follows = in_call & ~exposed.holds(gaps.end)
        blocked = Union(gaps.start[follows], gaps.end[follows]) | Union(*spans(line.during("sync")))
        return empty - self._waiting - (exposed & blocked)

    def _slowed_by_waiting(self) -> Times:
        """A call holds its SMs while it waits, so a straggler also slows the others' kernels."""
        line, waiting = self.line, self.line.waiting()
        if line.trace.on_cpu or not waiting.total:
            return np.zeros(len(line.numbers))
        kernels = line.kernels[line.does("compute")]
        kind, time_us, size = kernels["kind"], kernels["time_us"], len(line.trace.kernel_kinds)
        waiting_us = waiting.within(*spans(kernels))
        alone = line.running("comm").within(*spans(kernels)) < 1e-3
        runs = np.bincount(kind[alone], minlength=size)[kind]
        alone_us = np.bincount(kind[alone], time_us[alone], size)[kind] / runs.clip(min=1)
        known = (runs >= FEWEST_RUNS) & (waiting_us > BESIDE_SHARE * time_us)
        if not known.any():
            return np.zeros(len(line.numbers))
        lost = max(0.0, 1 - alone_us[known].sum() / time_us[known].sum())
        return lost * line.each_step(waiting & line.running("compute"))

    def _claim_spans(self, host: NDArray[np.void]) -> Times:
        """The device's time without work during these, and in the kernels that they launched."""
        if not len(host):
            return np.zeros(len(self.line.numbers))
        within = Union(*spans(host))
        held, self._starved = self._starved & within, self._starved - within
        if (own := within.holds(self._work["launch_us"])).any():
            launched, self._work = self._work[own], self._work[~own]
            held |= Union(*spans(launched)) - Union(*spans(self._work)) - self._moving
        return self.line.each_step(held)

    def _claim_pauses(self) -> None:
        # The first two can come within any other, and a checkpoint allocates and logs.
        inner = "compiling", "garbage collection"
        for doing in (*inner, "checkpoint", "input", "logging", "allocator"):
            if len(host := self.line.during(doing)):
                self.lost[doing] = self._claim_spans(host)
                self.counts[doing] = self._sum_by_step(Union(*spans(host)).start)

    def _claim(self, cause: str, marks: Marks, host: NDArray[np.void] | None = None) -> None:
        """These calls' exposed time, and with `host` the work of preparing them."""
        if not (marks := marks & self._unclaimed).any():
            return
        line, own = self.line, Union(*spans(self.line.calls[marks]))
        self.lost[cause] = line.each_step(self._transfer & own)
        self.waited[cause] = line.each_step(self._waiting & own)
        if host is not None:
            self.preparing[cause] = line.each_step(self._starved & Union(*spans(host)))
            self.lost[cause] += self._claim_spans(host)
        self.counts[cause], self.marked[cause] = self._sum_by_step(self._launched[marks]), marks
        self._transfer, self._waiting = self._transfer - own, self._waiting - own
        self._unclaimed &= ~marks

    def _claim_calls(self) -> None:
        calls, launched = self.calls, self._launched
        collective, size_bytes = calls["collective"], calls["size_bytes"].astype(float)
        reduces = (collective == "all_reduce") | (collective == "reduce_scatter")
        gradients = reduces & Union(*spans(self.line.during("gradient", "reduce"))).holds(launched)
        gathers = (collective == "all_gather") & Union(*spans(self.line.during("gather"))).holds(
            launched
        )

        # DDP reduces a map of the parameters that were used, as whole numbers.
        if (maps := gradients & (calls["dtype"] == "int32")).any():
            self._claim("unused parameters", maps, self._ends_of_forward())
        if len(self._updates):
            self._claim_repeated_reductions(gradients & ~maps)
            self._claim_repeated_gathers(gathers)
        small = gradients & self._unclaimed & (size_bytes < SMALL_BYTES)
        if small.sum() >= MANY_BUCKETS * max(1, len(self._updates)):
            self._claim("small buckets", small, self._launching(small))
        self._claim("other libraries", calls["by_name"].astype(bool))
        self._claim("bubbles", collective == "send_recv")
        self._claim("untraced ranks", ~calls["complete"].astype(bool))
        time_us, idle_us = calls["time_us"].astype(float), calls["idle_us"].astype(float)
        self._claim("link", time_us > SLOW_LINK * idle_us)
        if (slow := self.marked.get("link")) is not None:
            extra_us = self._sum_by_step(launched[slow], (time_us - idle_us)[slow])
            self.lost["link"] = np.minimum(self.lost["link"], extra_us)
        self._claim("exposed gather", collective == "all_gather")
        self._claim("communication", self._unclaimed)

    @cached_property
    def _updates(self) -> Times:
        """When the parameters change. Between two such times, they need go round only once."""
        optimizers = self.line.during("optimizer")["start_us"]
        marked = self.line.left[np.isfinite(self.line.left)]
        return optimizers if len(optimizers) else marked

    def _launching(self, marks: Marks) -> NDArray[np.void]:
        host, launched = self.line.during("call"), np.sort(self._launched[marks])
        start, end = spans(host)
        return host[np.searchsorted(launched, start - 1) < np.searchsorted(launched, end)]

    def _ends_of_forward(self) -> NDArray[np.void]:
        """After the model's last kernel, DDP walks the graph to find what it used."""
        host, launches = self.line.during("forward"), np.sort(self._work["launch_us"])
        start, end = spans(host)
        last = np.append(-np.inf, launches)[np.searchsorted(launches, end)] + 1
        host["start_us"] = np.clip(last, start, end)
        host["time_us"] = end - host["start_us"]
        return host

    def _claim_repeated_reductions(self, gradients: Marks) -> None:
        """Those of a forward and backward pass, if a later pass reduces the same again."""
        passes = self.line.during("forward")["start_us"]
        pass_of, sizes = np.searchsorted(passes, self._launched), self.calls["size_bytes"]
        repeated, seen = np.zeros(len(gradients), bool), set()
        for own in reversed(list(split(np.flatnonzero(gradients), pass_of))):
            update = np.searchsorted(self._updates, self._launched[own[0]])
            key = int(update), np.sort(sizes[own].astype(float)).tobytes()
            repeated[own] = key in seen
            seen.add(key)
        host = self.line.during("reduce", "call")
        host = host[np.isin(np.searchsorted(passes, host["start_us"]), pass_of[repeated])]
        packs = Union(*spans(self.line.during("gather"))).holds(host["start_us"])
        self._claim("repeated reductions", repeated, host[~packs])

    def _claim_repeated_gathers(self, gathers: Marks) -> None:
        """By the first backward pass after an update, every parameter has been gathered."""
        backward = self.line.during("backward")["start_us"]
        updates = np.append(-np.inf, self._updates)
        firsts = np.append(backward, np.inf)[np.searchsorted(backward, updates)]

        def again(times: Times) -> Marks:
            return np.asarray(times >= firsts[np.searchsorted(self._updates, times)])

        host = self.line.during("gather")
        self._claim(
            "repeated gathers", gathers & again(self._launched), host[again(host["start_us"])]
        )

    def _claim_copies(self) -> None:
        kinds = self.line.trace.kernel_kinds
        crosses = np.array(
            [k.work == "memory" and ("HtoD" in k.name or "DtoH" in k.name) for k in kinds]
        )
        if (own := crosses[self._work["kind"]]).any():
            alone = Union(*spans(self._work[own])) - Union(*spans(self._work[~own])) - self._moving
            self.lost["copies"] = self.line.each_step(alone)
            self.counts["copies"] = self._sum_by_step(self._work["launch_us"][own])

    def _claim_host(self) -> None:
        """Unblocked, the host would run ahead. If that is not enough, it is too slow."""
        line, starved, syncs = self.line, self._starved, self.line.during("sync")
        starved_us, gaps = line.each_step(starved), starved.end - starved.start
        waits = Union(*spans(syncs)) - Union(*spans(line.during("checkpoint")))
        self.blocked_us = self._sum_by_step(waits.start, waits.end - waits.start)
        self.lost["sync"] = np.minimum(starved_us, self.blocked_us)
        self.counts["sync"] = self._sum_by_step(waits.start)
        long = gaps > max(_PAUSE_US, _PAUSE_SHARE * float(np.median(line.end - line.start)))
        paused_us = line.each_step(Union(starved.start[long], starved.end[long]))
        slow = starved_us > self.blocked_us
        self.lost["pause"], self.lost["host"] = slow * paused_us, slow * (starved_us - paused_us)
        self.counts["pause"] = self._sum_by_step(starved.start[long])
        self.counts["host"] = self._sum_by_step(line.kernels["launch_us"])
        if long.any():
            self.longest_pause = float(gaps.max()), float(starved.start[gaps.argmax()])

    def label_at(self, time_us: float) -> str:
        """The innermost annotation around a time."""
        host = self.line.during("label", "forward", "optimizer")
        start, end = spans(host)
        around = host["kind"][(start <= time_us) & (time_us < end)]
        return self.line.trace.host_kinds[around[-1]].name if len(around) else ""

    def kernel_after(self, time_us: float) -> str:
        kernels = self.line.kernels
        following = kernels["kind"][np.searchsorted(kernels["start_us"], time_us + 1) :]
        return self.line.trace.kernel_kinds[following[0]].name if len(following) else ""

    def work_in(self, step: int) -> dict[tuple[str, str], tuple[int, float]]:
        """The count and total time of each compute kernel, by its name and shape."""
        line = self.line
        kernels = line.kernels[
            line.does("compute") & (line.step_of(line.kernels["launch_us"]) == step)
        ]
        counts, times = (
            np.bincount(kernels["kind"]),
            np.bincount(kernels["kind"], kernels["time_us"]),
        )
        work: dict[tuple[str, str], tuple[int, float]] = {}
        for place in np.flatnonzero(counts):
            key = line.trace.kernel_kinds[place][:2]
            count, time_us = work.get(key, (0, 0.0))
            work[key] = count + int(counts[place]), time_us + float(times[place])
        return work
