"""What the columns of the tables mean. A column has the same name in every table."""

import re
from collections.abc import Iterable, Mapping

from overlapse.results.sentences import as_html

_WHAT_RAN = {
    "collective": "The operation, such as `all_reduce`.",
    "size_bytes": "The size of the whole buffer, as nccl-tests counts it.",
    "dtype": "The type of the elements.",
    "in_place": "Whether the result overwrites the input.",
    "redop": "How a reduction combines values, such as `sum`.",
    "root": "The rank that a broadcast starts from, or a reduce ends on.",
    "rank": "The process's number in the job, from 0.",
    "ranks": "How many ranks take part.",
    "nodes": "How many machines the ranks are on.",
    "gpus_per_node": "How many ranks each machine has.",
    "gpu": "The GPU's name.",
    "device_name": "The GPU's name. It ends in `-shared` if the ranks shared one.",
    "hardware": "Where the times were measured.",
    "nccl": "NCCL's version.",
    "setting": "What was forced, as algorithm/protocol/channels. `default` leaves it to NCCL.",
    "algorithm": "The route that data takes between the ranks, such as `ring` or `tree`.",
    "protocol": "How ranks signal that data has arrived: `ll`, `ll128` or `simple`.",
    "channels": "How many parallel parts NCCL splits a call into. Each occupies one SM.",
    "policy": "The settings and knobs under which the steps ran.",
    "in_words": "The policy, in words.",
    "workload": "The training step that was timed.",
    "status": "`ok`, or why the setting was not timed.",
    "wrong": "How many elements of the result were wrong.",
    "source": "The file that the row was read from.",
    "run": "Which run in that file, from 1.",
    "problem": "Why the row cannot be trusted. Empty if it can.",
}
_TIMES = {
    "block": "The round of measurement. Rows of one block were timed together, in a random order.",
    "blocks": "How many blocks the figure rests on.",
    "calls": "How many calls were timed.",
    "call": "The call's number, in the order of launch.",
    "count": "How many calls there were.",
    "step": "The training step's number.",
    "steps": "How many training steps ran.",
    "time_us": "The time of one call.",
    "median_us": "The median time of a call that is timed by itself.",
    "p95_us": "The 95th percentile of that time.",
    "rank_spread_us": "The slowest rank's median less the fastest rank's.",
    "step_ms": "The time of one step.",
    "default_ms": "The time of one step under the default.",
    "algbw_gb_s": "Algorithm bandwidth: size over time, in 10⁹ bytes a second.",
    "busbw_gb_s": "Bus bandwidth: `algbw_gb_s` scaled so that it compares with the link's speed.",
    "speedup": "The default's time over this one's. Above 1 is faster.",
    "slowdown": "The time beside other work over the time without it. Above 1 is slower.",
    "idle_us": "The time of the same call on an idle device.",
}
_STUDY = {
    "default_ran": "The setting that NCCL chose when left to itself.",
    "default_channels": "The number of channels that NCCL chose.",
    "best": "The fastest setting, chosen on half of the blocks.",
    "loss": "The default's time over the best setting's, on the other half of the blocks.",
    "peak_busbw_gb_s": "The highest bus bandwidth at any size.",
    "latency_us": "The fixed cost of a call, in the fit time = latency + size / bandwidth.",
    "model_algbw_gb_s": "The bandwidth in that fit.",
    "model_error_pct": "The median error of that fit.",
    "half_bandwidth_bytes": "The size from which a call gets half of the peak bandwidth.",
    "what": "The kind of link.",
    "found": "What this machine has.",
    "stress": "How much of the time other work ran: `idle`, `low`, `medium` or `high`.",
    "stress_kind": "`compute` is matrix products, and `memory` streams one buffer into another.",
    "stress_source": "`stream` runs inside the rank, and `process` in another process.",
    "stressor": "The kind and the source of the other work, in words.",
    "load_pct": "The share of the time for which the other work really ran.",
    "work_ms": "The time of one piece of the other work, beside the collective.",
    "work_alone_ms": "The time of that piece by itself.",
    "work_slowdown": "`work_ms` over `work_alone_ms`: what the collective costs the work.",
    "time_s": "The time since the first reading.",
    "utilisation_pct": "The share of the time in which any kernel ran, according to NVML.",
    "clock_mhz": "The clock of the GPU's SMs.",
    "power_w": "The power that the GPU drew.",
    "part": "Which part of the step was timed.",
    "traced_ms": "Its time in the job's trace.",
    "replay_ms": "Its time in the replay.",
    "when": "`before` or `after` the call.",
    "element": "The place in the rank's buffer.",
    "value": "The number in that place.",
}
_TUNING = {
    "stage": "What the tuner was doing, such as searching or confirming its choice.",
    "intended": "The setting that the policy asks for.",
    "nccl_ran": "The setting that NCCL logged under the policy.",
    "agrees": "Whether NCCL ran what the policy asks for.",
    "event": "What the tuner decided, such as `adopt` or `keep`.",
    "text": "The decision as a sentence.",
    "total_ms": "The time of all the block's steps.",
    "own_ms": "The host time that overlapse itself used in the block.",
    "method": "The way in which the policy was chosen.",
    "worst_speedup": "The method's lowest speed-up on any workload.",
    "behind_oracle_pct": "How much longer its steps take than those of the oracle's policy.",
    "cost_removed_pct": "The share of communication's cost to the step that the policy removes.",
    "settled_step": "The step at which the search ended.",
    "learning_host_ms": "The host time that the tuner used until then.",
    "settled_host_pct": "The share of the host's time that it used afterwards.",
    "lost_ms": "The time lost against running the oracle's policy from the first step.",
    "lost_pct": "That time as a share of the oracle's.",
    "payback_step": "The step from which tuning has saved more time than it cost.",
}
_MODELS = {
    "curve": "The GPU, collective, type and topology that one model covers.",
    "model": "The kind of model.",
    "chosen_by": "How that kind was chosen.",
    "rows": "How many timings it was fitted to.",
    "sizes": "How many message sizes were used.",
    "min_bytes": "The smallest size that was measured.",
    "max_bytes": "The largest size that was measured.",
    "error_pct": "The mean error at sizes that were left out of the fit.",
    "low_us": "The lower end of the interval for one new measurement.",
    "high_us": "The upper end of that interval.",
    "basis": "What the figure rests on, such as a measured size or an interpolation.",
    "measured_us": "The time that was measured.",
    "residual_pct": "How far the measured time lies above the model's.",
}
_COMPARING = {
    "name": "The run that the row belongs to.",
    "reference_us": "The time of the same call in the first run.",
    "difference_us": "`time_us` less `reference_us`.",
    "ratio": "This time over the one that it is compared with. Above 1 is slower.",
    "repeats": "How many repeats this run has.",
    "reference_repeats": "How many repeats the first run has.",
    "interval_from": "Whether the repeats are whole runs, or the blocks of one run.",
}
MEANINGS = _WHAT_RAN | _TIMES | _STUDY | _TUNING | _MODELS | _COMPARING
_FAMILIES = {
    r"(.+)_low": "The lower end of the 95% interval of `{}`.",
    r"(.+)_high": "The upper end of the 95% interval of `{}`.",
    r"used_(.+)": "The `{}` that NCCL logged.",
    r"mean_(.+)": "The mean of the calls' `{}`.",
    r"min_(.+)": "The lowest of the calls' `{}`.",
    r"max_(.+)": "The highest of the calls' `{}`.",
    r"(.+)_error_pct": "The `error_pct` of the {} model.",
}


class Meanings(dict[str, str]):
    """A dict that a notebook shows as a table."""

    def _repr_html_(self) -> str:
        cell = '<td style="text-align: left">{}</td>'.format
        rows = (cell(as_html(f"`{name}`")) + cell(as_html(text)) for name, text in self.items())
        return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"


def explained(names: Iterable[str], own: Mapping[str, str]) -> Meanings:
    """`own` are one result's meanings. A column that came from a user's file has none."""
    return Meanings({name: own.get(name) or _meaning(name) for name in names})


def _meaning(name: str) -> str:
    found = ((re.fullmatch(pattern, name), text) for pattern, text in _FAMILIES.items())
    return MEANINGS.get(name) or next((text.format(m[1]) for m, text in found if m), "")
