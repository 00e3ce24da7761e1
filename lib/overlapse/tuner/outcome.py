"""What a tuned job came to, from its log. It needs only the standard library."""

import shlex
from pathlib import Path
from typing import Any

from overlapse.core.collectives import format_size
from overlapse.core.errors import OverlapseError
from overlapse.core.files import read_lines
from overlapse.core.runs import Run
from overlapse.core.stats import Ratio
from overlapse.plugin.policy_file import read_policy
from overlapse.plugin.settings import Policy
from overlapse.tuner.describe import changes, script_lines
from overlapse.tuner.knobs.reduce_once import ReduceOnce
from overlapse.tuner.online.journal import DECISIONS, PART

BLOCK = {"step": int, "steps": int, "stage": str, "policy": str}
TIMES = ("step_ms", "total_ms", "own_ms")
_OTHER_FIGURES = ("default_ms", "memory_bytes", "switch_bytes", "most_steps")
DECISION = {"step": int, "event": str, "text": str}
VERDICTS = ("adopt", "keep", "revert")
_LITTLE = 1.03
_TOO_FEW = "were too few to confirm a policy."
_STEADY_MS = 500  # In shorter blocks, the clock that one policy sets carries over to the next.


def _records(path: Path, fields: dict[str, type]) -> list[dict[str, Any]]:
    records = read_lines(path)
    for number, record in enumerate(records, 1):
        figures = [record.get(name) for name in (*TIMES, *_OTHER_FIGURES)]
        speedup = record.get("speedup", dict.fromkeys(Ratio.__annotations__, 1))
        if not (
            all(isinstance(record.get(name), kind) for name, kind in fields.items())
            and isinstance(speedup, dict)
            and speedup.keys() == Ratio.__annotations__.keys()
            and all(isinstance(v, int | float | None) for v in [*figures, *speedup.values()])
        ):
            raise OverlapseError(f"{path}, record {number}: damaged, or not from overlapse tune")
    return records


class Outcome:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.decisions = _records(run.path / PART / DECISIONS, DECISION)
        self.blocks = _records(run.saved_samples_file(PART), BLOCK)

    def events(self, *names: str) -> list[dict[str, Any]]:
        return [decision for decision in self.decisions if decision["event"] in names]

    @property
    def steps(self) -> int:
        ends = [block["step"] + block["steps"] for block in self.blocks]
        return int(max([0, *ends, *(decision["step"] for decision in self.decisions)]))

    @property
    def steps_made(self) -> str:
        """A rank 0 that is killed has logged only the blocks that it finished."""
        has_counted = [d["event"] for d in self.events("start", "end")][-1:] == ["end"]
        return f"{self.steps} steps" if has_counted else f"at least {self.steps} steps"

    @property
    def failure(self) -> str:
        entry = self._run.parts()[PART]
        return str((entry.get("exit_status") and entry.get("failure")) or "")

    def answer(self) -> dict[str, str]:
        """The closing lines by their labels, for the terminal and the top of the report."""
        return self.salvage() if self.failure else self._result()

    def salvage(self) -> dict[str, str]:
        """Of a job that failed: the policy that it had confirmed by then, if any."""
        if [d["event"] for d in self.events(*VERDICTS)][-1:] != ["adopt"]:
            return {}
        lines = self._result()
        kept = {label: lines[label] for label in ("Changes", "To use it") if label in lines}
        return {"Before it failed": f"It had confirmed a policy: {lines['Speed-up']}"} | kept

    def _result(self) -> dict[str, str]:
        policy = read_policy(self._run.policy_file)
        last = self.events(*VERDICTS)[-1:]
        adopted = last[0] if last and last[0]["event"] == "adopt" else {}
        lines = {"Speed-up": self._gain(adopted) if adopted else self._no_gain(policy)}
        if before_ms := adopted.get("default_ms"):
            after_ms = before_ms / adopted["speedup"]["value"]
            lines["Step time"] = f"{before_ms:.4g} ms before, {after_ms:.4g} ms after."
        if policy.variables and (probes := self.events("probe")):
            lines["At launch"] = f"{probes[-1]['text']} It comes on top of any speed-up above."
        lines["Changes"] = "\n".join(changes(policy))
        if policy.knobs and (taken := adopted.get("memory_bytes")) is not None:
            more = f"Up to {format_size(taken)} more a rank."
            lines["Memory"] = more if taken else "No more than without the policy."
            if brief := adopted.get("switch_bytes"):
                lines["Memory"] += f" Setting it takes {format_size(brief)} for one step."
        if lines["Changes"]:
            file = shlex.quote(str(self._run.policy_file))
            lines["To use it"] = f"overlapse apply {file} -- COMMAND"
        lines["Or in the script"] = "\n".join(script_lines(policy))
        advice = self.events("advice")[-1:]
        if advice and advice[0]["speedup"]["value"] >= 1.01:
            lines["To gain more"] = f"{advice[0]['text']} Tune with --reduce-once."
            lines["Or add"] = ReduceOnce().lines(1)
        elif self._found_little(adopted) and not policy.variables:
            lines["Why so little"] = "The step's time may lie elsewhere, such as in its input."
            lines["Next"] = "overlapse profile -- COMMAND"
        if lines["Speed-up"].endswith(_TOO_FEW):
            ends = [
                d["step"] + d["most_steps"] for d in self.events("search") if d.get("most_steps")
            ]
            steps = f"up to {ends[-1]}" if ends else "a few hundred"
            lines["To finish"] = f"Tune it for longer: that takes {steps} steps."
        notes = [d["text"] for d in self.events("note") if d["step"] == 0 or " left " in d["text"]]
        lines["Note"] = "\n".join(dict.fromkeys(notes))
        return {label: text for label, text in lines.items() if text}

    def _found_little(self, adopted: dict[str, Any]) -> bool:
        if adopted:
            return bool(adopted["speedup"]["value"] < _LITTLE)
        return [d["event"] for d in self.events(*VERDICTS)[-1:]] == ["keep"]

    def _gain(self, adopted: dict[str, Any]) -> str:
        text = f"{Ratio(**adopted['speedup'])}, on fresh steps of this job."
        if later := [d for d in self.events("recheck") if d["step"] > adopted["step"]]:
            text += f" The latest re-check gave {later[-1]['speedup']['value']:.3f}x."
        trials = [b["total_ms"] or 0 for b in self.blocks if b["stage"] == "confirm"]
        on_gpu = self._run.parts()[PART]["machine"].get("gpu")
        if on_gpu and trials and (trial_ms := sorted(trials)[len(trials) // 2]) < _STEADY_MS:
            text += (
                f" Its trials were {trial_ms:.0f} ms long, so on a GPU at its power limit the gain "
                "that lasts may be smaller."
            )
        return text

    def _no_gain(self, policy: Policy) -> str:
        told = self.events(*VERDICTS, "search", "freeze", "stop")
        if not told and not self.events("step"):
            return (
                "None measured, since no step was ever seen: no torch optimizer stepped outside a "
                "fully compiled graph, and the script did not call overlapse.mark_step()."
            )
        keep = "The starting policy stays" if policy.rules or policy.knobs else "Keep the default"
        if policy == Policy(variables=policy.variables) != Policy():
            keep = "Use only the launch-time variables"
        if told and told[-1]["event"] == "revert" and (policy.rules or policy.knobs):
            return f"Not measured for the policy as it is now. {told[-1]['text']}"
        if told and told[-1]["event"] != "search":
            return f"{keep}. {told[-1]['text'].replace(' from here on', '')}"
        met = max([0, *(block["step"] for block in self.blocks)])
        if len([d for d in self.events("missed") if d["step"] > met]) > 1:
            return f"{keep}: the ranks stopped ending their steps together after step {met}."
        if self.steps_made.startswith("at least"):
            return f"{keep}: no policy was confirmed in the steps that were logged."
        return f"{keep}: the job's {self.steps} steps {_TOO_FEW}"
