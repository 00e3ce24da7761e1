"""How much of a call is transfer, and how much is waiting for which rank.

No rank ends an all-reduce before the last has begun it. So the shortest time is the transfer, the
rank that had it came last, and no common clock is needed. In a one-way call, such as a broadcast or
a send, a rank can hand over its data and leave before the others come, so start times decide.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from overlapse.core.collectives import OPERATIONS
from overlapse.traces.job import Job
from overlapse.traces.matching import Matches
from overlapse.traces.readers.calls import Places, Times

_ROOTS = {name: known.root for name, known in OPERATIONS.items() if known.root}
_SLACK_US = 10  # The profiler's own error between GPUs.


class Waiting(NamedTuple):
    # For each collective:
    time_us: Times  # Without waiting.
    wait_us: Times  # Over all its ranks.
    last: Places  # The process that they waited for, or -1.
    # For each call:
    own_us: Times  # Its wait for its own partners.
    kernel_us: Times  # That of its kernel, which may serve several sends and receives.


def waiting(job: Job, matches: Matches) -> Waiting:
    of, time_us = matches.collective_of, job.calls["time_us"]
    count = int(of.max(initial=-1)) + 1
    timed = np.bincount(of, np.isfinite(time_us), count)[of] > 1
    transfer_us = _each(np.fmin, time_us, of, count)
    own_us = np.where(timed, time_us - transfer_us[of], np.nan)
    last = _each(np.fmax, np.where(own_us == 0, job.process_of, np.nan), of, count)
    kernel_us = own_us.copy()

    one_way = np.array([bool(k.role) or k.collective in _ROOTS for k in job.kinds], bool)
    places = np.flatnonzero(one_way[job.calls["kind"]] & timed & np.isfinite(time_us))
    if len(places):
        calls = _one_way(job, matches, places)
        own_us[places], kernel_us[places] = calls["own_us"], calls["kernel_us"]
        longest = calls.sort_values("own_us", na_position="first").groupby("call").tail(1)
        last[longest["call"]] = longest["awaited"]
        transfers = calls.groupby("call")["transfer_us"].max()
        transfer_us[transfers.index] = transfers

    known = np.bincount(of, np.isfinite(own_us), count) > 0
    wait_us = np.where(known, np.bincount(of, np.nan_to_num(own_us), count), np.nan)
    last_process = np.where(wait_us > 0, last, -1).astype(np.int64)
    return Waiting(transfer_us, wait_us, last_process, own_us, kernel_us)


def _each(how: np.ufunc, values: Times, of: Places, count: int) -> Times:
    found = np.full(count, np.nan)
    how.at(found, of, values)
    return found


def _one_way(job: Job, matches: Matches, places: Places) -> pd.DataFrame:
    """For each of these calls: its waits, for whom, and the transfer time if it is a witness."""
    process, kinds = job.process_of[places], job.kind_table.take(job.calls["kind"][places])
    calls = pd.DataFrame(
        {
            "call": matches.collective_of[places],
            "process": process,
            "start": job.calls["start_us"][places] + matches.offsets_us[process],
            "time": job.calls["time_us"][places],
            "role": kinds["role"].to_numpy(),
            "root": kinds["collective"].map(_ROOTS).to_numpy(),
        }
    )
    calls = _by_duration(calls.assign(end=calls["start"] + calls["time"]))
    if job.format.has_kernels:  # NCCL's plugins see a call's start late.
        timed = _by_start(calls[_clocks_agree(calls)])
        calls.loc[timed.index, timed.columns] = timed
    return calls


def _by_duration(calls: pd.DataFrame) -> pd.DataFrame:
    """Without a common clock, take the time of a rank that has to stay for the data."""
    times = calls.groupby("call")["time"]
    witness = np.select(
        [calls["root"] == "sends", calls["root"] == "receives"],
        [times.rank("first") == 2, times.rank("first", ascending=False) == 1],
        calls["role"] != "send",
    ).astype(bool)
    transfer = calls["time"].where(witness)
    beyond = calls["time"] - transfer.groupby(calls["call"]).transform("max")
    # Only a sender that outlasts its receiver has surely waited, and for that rank.
    sure = (calls["role"] != "") & (beyond.groupby(calls["call"]).transform("min") >= 0)
    awaited = calls["process"].where(witness).groupby(calls["call"]).transform("max")
    wait = beyond.where(sure)
    return calls.assign(own_us=wait, kernel_us=wait, awaited=awaited, transfer_us=transfer)


def _clocks_agree(calls: pd.DataFrame) -> NDArray[np.bool_]:
    """Data cannot arrive before it is sent."""
    sent = calls["start"].where(calls["role"] == "send").groupby(calls["call"]).transform("max")
    early = (calls["role"] == "recv") & (calls["end"] + _SLACK_US < sent)
    return ~np.asarray(calls["call"].isin(calls.loc[early, "call"]))


def _by_start(calls: pd.DataFrame) -> pd.DataFrame:
    """A rank waits for the latest one that came before it left."""
    calls = calls.sort_values("end")
    arrivals = calls[["call", "start", "process"]].sort_values("start")
    met = pd.merge_asof(
        calls[["call", "end"]], arrivals, left_on="end", right_on="start", by="call"
    )
    own = met["start"].to_numpy() - calls["start"]
    kernel = own.groupby([calls["process"], calls["start"], calls["time"]]).transform("max")
    return pd.DataFrame(
        {
            "own_us": own,
            "kernel_us": kernel,
            "awaited": met["process"].to_numpy(float),
            "transfer_us": (calls["time"] - kernel).round(3).where(calls["role"] != "send"),
        }
    )
