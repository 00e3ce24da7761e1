"""What `overlapse tune` left in a run folder, whether or not the job has ended."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from overlapse.core.errors import OverlapseError
from overlapse.core.machine import Machine
from overlapse.core.runs import Run
from overlapse.core.stats import Ratio
from overlapse.plugin.policy_file import read_policy
from overlapse.plugin.settings import Policy
from overlapse.results import pairs
from overlapse.results.base import Results
from overlapse.tuner.describe import changes, in_words, tuned_things
from overlapse.tuner.figures import job_figure, search_figure
from overlapse.tuner.online.journal import PART
from overlapse.tuner.outcome import BLOCK, DECISION, TIMES, VERDICTS, Outcome

_FEWEST_STEPS = 4  # The time of fewer is too noisy to stand beside the confirmation's.
_SEARCHING = ("schedule", "channels", "refine", "epsilon-greedy")


class TunedJob(Results):
    """A job's run folder. `save` draws its report, also while the job is still running.

    Tables: decisions, search, samples. Figures: steps, and after a search, search.
    """

    _name = PART
    _optional_figures = ("steps", "search")
    _title = "Tuned job"
    _question = "Which policy makes this job's step shortest?"
    _caveats = (
        "The policy was found for this model, batch size and machine. After changing one of them, "
        "check it again with `overlapse tune --start`.",
    )

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        run = Run.existing(folder)
        if PART not in run.parts():
            raise OverlapseError(f"{run.path} holds no job from overlapse tune")
        self._entry = run.parts()[PART]
        self._folder, self.out = run, run.path
        self._machine = Machine.from_json(self._entry["machine"])
        self._outcome = Outcome(run)
        self._decisions, self._events = self._outcome.decisions, self._outcome.events
        blocks = pd.DataFrame(self._outcome.blocks, columns=[*BLOCK, *TIMES])
        self._blocks = blocks.astype(BLOCK | dict.fromkeys(TIMES, float))

    @property
    def policy(self) -> Policy:
        """The one in policy.conf: the last that was confirmed, or else the one to start with."""
        return read_policy(self._run.policy_file)

    @property
    def exit_status(self) -> int | None:
        """The command's; None while it runs, or if overlapse was killed with it."""
        status: int | None = self._entry.get("exit_status")
        return status

    def save(self) -> Path:
        """Write tables and figures to the run folder, renew its report, and return the folder."""
        return self._save_section()

    def _tables(self) -> dict[str, Callable[[], pd.DataFrame]]:
        return {
            "decisions": self._decision_table,
            "search": self._search,
            "samples": lambda: self._blocks,
        }

    def _figures(self) -> dict[str, Callable[[], Figure]]:
        figures: dict[str, Callable[[], Figure]] = {}
        if self._blocks["step_ms"].notna().any():
            marks = {d["step"]: d["event"] for d in self._events(*VERDICTS, "freeze")}
            figures["steps"] = lambda: job_figure(self._blocks, marks, self.hardware)
        if len(self._search()):
            figures["search"] = lambda: search_figure(self._search(), self._winner(), self.hardware)
        return figures

    def _decision_table(self) -> pd.DataFrame:
        rows = [
            {name: decision[name] for name in DECISION}
            | (pairs.columns("speedup", Ratio(**ratio)) if ratio else {})
            for decision in self._decisions
            for ratio in [decision.get("speedup")]
        ]
        return pd.DataFrame(rows, columns=[*DECISION, "speedup", "speedup_low", "speedup_high"])

    def _since_search(self) -> pd.DataFrame:
        """The blocks since the last search began. An earlier one had another workload."""
        since = max([0, *(decision["step"] for decision in self._events("search"))])
        return self._blocks[self._blocks["step"] >= since]

    def _search(self) -> pd.DataFrame:
        blocks = self._since_search()
        table = pairs.by_policy(blocks[blocks["stage"].isin(_SEARCHING)])
        return table.assign(in_words=table["policy"].map(in_words))

    def _winner(self) -> str | None:
        """The policy that the last search sent to be confirmed."""
        sent = self._since_search().query("stage == 'confirm' and policy != 'default'")
        return next(iter(sent["policy"]), None)

    def _adopted(self) -> dict[str, Any]:
        """The decision for the policy that is still in force, if there is one."""
        return next((d for d in self._events(*VERDICTS)[-1:] if d["event"] == "adopt"), {})

    def _lead(self) -> str:
        policy, adopted = self.policy, self._adopted()
        where = f"The job ran on {self.hardware}."
        if self._outcome.failure:
            return f"{self._outcome.failure} {where}"
        if not adopted:
            if policy.variables and not (policy.rules or policy.knobs):
                return (
                    "overlapse chose launch-time variables that make NCCL's collectives faster, "
                    f"and confirmed no further gain while this job trained. {where}"
                )
            return f"overlapse has no confirmed speed-up for this job. {where}"
        gain = adopted["speedup"]["value"]
        times = ""
        if before_ms := adopted.get("default_ms"):
            times = f", from {before_ms:.4g} ms to {before_ms / gain:.4g} ms"
        lead = f"Tuning made this job's step {gain:.3f}x as fast{times}."
        if things := tuned_things(replace(policy, variables=())):
            lead += f" It changed {things}."
        if policy.variables:
            lead += " The gain from NCCL's launch-time variables comes on top of that."
        return f"{lead} {where}"

    def _answer(self) -> dict[str, str]:
        answer = self._outcome.answer()
        use, profile = answer.pop("To use it", ""), answer.pop("Next", "")
        if not (use or self._outcome.failure or "To finish" in answer):
            profile = "overlapse profile -- COMMAND"
        commands = {"Next, use the policy": use, "Next, find what is slow": profile}
        return {label: text for label, text in commands.items() if text} | answer

    def _reply(self) -> str:
        if not (adopted := self._adopted()):
            return self._outcome.answer().get("Speed-up", "The job failed before one was found.")
        return (
            f"The policy adopted at step {adopted['step']} ran {Ratio(**adopted['speedup'])} as "
            f"fast as the default. {' '.join(changes(replace(self.policy, variables=())))}"
        )

    def _findings(self) -> list[str]:
        status, blocks = self.exit_status, self._blocks
        ending = "has not been seen to end" if status is None else f"ended with status {status}"
        findings = [self._reply(), f"The job made {self._outcome.steps_made} and {ending}."]
        findings += [d["text"] for d in self._events("step")[:1]]
        findings += list(dict.fromkeys(d["text"] for d in self._events("note")))[:3]
        for stage, words in (
            ("settled", "Once the tuner had settled on a policy, a"),
            ("frozen", "Once the tuner had stopped switching policies, a"),
        ):
            rows = blocks[(blocks["stage"] == stage) & blocks["step_ms"].notna()]
            if rows["steps"].sum() >= _FEWEST_STEPS:
                text = f"{words} step took {rows['step_ms'].median():.4g} ms."
                # Of the block in which the job ends, only the few watched steps are known.
                if len(whole := rows.drop(blocks.index[-1], errors="ignore")):
                    share = whole["own_ms"].sum() / whole["total_ms"].sum()
                    text += f" overlapse used {share:.2%} of that time on the host."
                findings.append(text)
        if len(search := self._search()):
            findings.append(
                f"The last search tried {len(search)} policies in {search['steps'].sum()} steps."
            )
        findings += [
            f"Step {d['step']}: {d['text']}"
            for d in self._events(*VERDICTS, "probe", "advice", "freeze", "stop")[-5:]
            if d != self._adopted() and d["text"] not in findings[0]
        ]
        if checks := [d["speedup"]["value"] for d in self._events("recheck")]:
            findings.append(
                f"{len(checks)} later checks against the default gave {min(checks):.3f}x to "
                f"{max(checks):.3f}x."
            )
        if missed := self._events("missed"):
            findings.append(
                f"{len(missed)} switches of policy were put off, because the ranks had not reached "
                f"the same call. The last, at step {missed[-1]['step']}: {missed[-1]['text']}"
            )
        return findings
