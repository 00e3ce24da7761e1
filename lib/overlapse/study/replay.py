"""A workload file in place of the layers of the iteration proxy or the tuner."""

import os

import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure

from overlapse.core.collectives import format_size
from overlapse.core.errors import OverlapseError
from overlapse.core.runs import located, where_looked
from overlapse.results import style
from overlapse.results.base import Figures, Tables
from overlapse.study.parameters import StepParameters
from overlapse.workloads.buckets import main_call
from overlapse.workloads.workload import Workload
from overlapse.workloads.workload_file import read_workload

_FAITHFUL = 0.1
_FAR_OFF = "too far off to trust that results carry over to the job"
LIMITS = (
    "Matrix products and additions stand in for the job's kernels. They are sized to take the "
    "workload's compute time, so only what communication adds to that is a test of the replay.",
    "A policy counts calls from the job's start, and a trace does not show the calls made during "
    "set-up, so the counts may be off. "
    "`overlapse tune --start policy.conf` checks the policy on the job itself.",
)


def stand_in(p: StepParameters, workload: Workload | None, times: pd.DataFrame) -> str:
    """What the timed step is, so that nobody takes its gain for their job's."""
    if workload:
        ratio = _table(workload, times)["ratio"].iloc[0]
        doubt = f" The replay takes {ratio:.2f}x as long as the traced step, which is {_FAR_OFF}."
        return (
            "That step is a replay of your job's trace, with real collectives and stand-in "
            "compute. The job itself may gain more or less."
        ) + doubt * bool(abs(ratio - 1) > _FAITHFUL)
    return (
        f"That step is a proxy, not a real model: {p.layers} layers of matrix products, each "
        f"followed by an all-reduce of {format_size(p.size)}. Your own job will gain more or less, "
        "and needs a policy of its own."
    )


def read_step(path: str, ranks: int | None) -> Workload:
    if not os.path.exists(file := located(path)):
        raise OverlapseError(f"cannot read {path}: there is no such file.{where_looked(path)}")
    workload = read_workload(file)
    if ranks not in (None, workload.ranks):
        raise OverlapseError(
            f"{path} is a step of {workload.ranks} ranks, and its sizes and groups do not fit "
            f"{ranks}. Leave out the parameter ranks."
        )
    if main_call(workload) is None:
        raise OverlapseError(
            f"{path} has nothing to tune: NCCL asks a tuner only about reductions, all-gather "
            "and broadcast"
        )
    return workload


# These compare a replay with its trace, and give nothing without a workload. `times` has a row for
# each block, with the columns default and compute alone.


def tables(workload: Workload | None, times: pd.DataFrame) -> Tables:
    return {"replay": lambda: _table(workload, times)} if workload else {}


def figures(workload: Workload | None, times: pd.DataFrame, hardware: str) -> Figures:
    if not workload:
        return {}
    return {"replay": lambda: _figure(_table(workload, times), workload.hardware, hardware)}


def findings(workload: Workload | None, times: pd.DataFrame) -> list[str]:
    if not workload:
        return []
    step, compute = _table(workload, times).to_dict("records")
    lines = [f"The replay's step takes {step['replay_ms']:.2f} ms."]
    if workload.traced_us:
        lines = [
            f"The replay's step takes {step['replay_ms']:.2f} ms, and the traced one took "
            f"{step['traced_ms']:.2f} ms: a ratio of {step['ratio']:.3f}."
            + f" That is {_FAR_OFF}."
            * (abs(step["ratio"] - 1) > _FAITHFUL),
            f"Its kernels were sized to take the workload's {compute['traced_ms']:.2f} ms "
            f"alone, and took {compute['replay_ms']:.2f} ms. Communication adds "
            f"{step['replay_ms'] - compute['replay_ms']:.2f} ms to that, against an estimated "
            f"{step['traced_ms'] - compute['traced_ms']:.2f} ms in the trace.",
        ]
    return lines + [f"From the workload: {note}" for note in workload.notes]


def _table(workload: Workload, times: pd.DataFrame) -> pd.DataFrame:
    compute_us = max(sum(c.time_us for c in p.computes()) for p in workload.programs)
    table = pd.DataFrame(
        {
            "part": ["step", "compute alone"],
            "traced_ms": pd.Series([workload.traced_us, compute_us], dtype=float) / 1e3,
            "replay_ms": list(times[["default", "compute alone"]].median()),
        }
    )
    return table.assign(ratio=table["replay_ms"] / table["traced_ms"])


def _figure(table: pd.DataFrame, traced_on: str, hardware: str) -> Figure:
    names = {"traced_ms": "trace", "replay_ms": "replay"}
    rows = table.rename(columns=names).melt("part", list(names.values()), "source", "step_ms")
    rows["part"] = rows["part"].replace("compute alone", "compute alone,\nwhich is calibrated")
    label = f"Trace: {traced_on or 'unknown'}. Replay: {hardware}"
    caption = (
        "The step's two bars test the replay: the closer they are, the better its results should "
        "carry over to the job. The bars for compute alone match by design, because the stand-in "
        "kernels are sized to take the traced time."
    )
    with style.canvas("The replay beside its trace", label, (9, 3), caption=caption) as made:
        figure, axes = made
        colours = [style.GREY, style.ACCENT]
        sns.barplot(rows, x="step_ms", y="part", hue="source", palette=colours, ax=axes)
        for bars in axes.containers:
            axes.bar_label(bars, fmt="%.2f ms", padding=4)
        axes.set(xlabel="Time (ms)", ylabel="")
        axes.margins(x=0.18)
        style.legend_beside(axes)
    return figure
