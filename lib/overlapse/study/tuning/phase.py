"""Phase 4: a policy chosen by step time, confirmed on fresh blocks and verified in a new launch."""

import shlex
from pathlib import Path

import pandas as pd

from overlapse.core.collectives import format_size
from overlapse.core.stats import Ratio
from overlapse.plugin.policy_file import parse_policy, write_policy
from overlapse.plugin.settings import Policy, Setting
from overlapse.results import pairs
from overlapse.results.base import Figures, Tables
from overlapse.study import replay
from overlapse.study.parameters import TuningParameters
from overlapse.study.phase import Phase
from overlapse.tuner.describe import changes, in_a_line, in_words, tuned_things
from overlapse.tuner.figures import search_figure, speedups_figure

_CANDIDATE = "candidate.conf"
_WINNER = "The search's winner. The run's policy.conf holds it only if it was confirmed."
_DDP_BUCKET_BYTES = 25 * 2**20
_STAGES = {
    "control": ("confirm", "default again"),
    "confirmation": ("confirm", "policy"),
    "new launch": ("verify", "policy"),
}


class Tuning(Phase[TuningParameters]):
    """Searches for the policy that shortens the proxy's step. `save` also writes policy.conf.

    Tables: search, speedup, calls, samples. Figures: search, speedup. A `workload` file is replayed
    in place of the layers, and adds the table and the figure replay.
    """

    _name = "tuner"
    _title = "Tuner"
    _question = "Which policy makes the step shortest, and does it hold on fresh samples?"
    _layer_limit = (
        "The policy was found for this proxy on this machine. A step with more or less compute "
        "beside its collectives may need another."
    )
    _caveats = (
        "The search's times are rough, because its blocks are short and some policies get only "
        "one. Rely on the confirmation and the new launch.",
    )
    _optional_figures = ("replay", "search")
    _parameter_type = TuningParameters
    _task = "overlapse.study.tuning.in_ranks:tune"

    @property
    def policy(self) -> Policy:
        """The winner if it passed every check, and otherwise the default."""
        self._check_ready()
        return Policy() if self._objection() else self._candidate()

    def _save_more(self) -> None:
        notes = [f"Tuned on {self.hardware}.", self._answer()["speedup"]]
        write_policy(self._run.policy_file, self.policy, notes=notes)
        if self._candidate() != Policy():
            write_policy(self._candidate_file, self._candidate(), notes=[_WINNER, *notes])

    @property
    def _candidate_file(self) -> Path:
        return self._run.folder(self._name) / _CANDIDATE

    def _launches(self) -> None:
        super()._launches()
        confirmed = self._speedups().get("confirmation")
        if confirmed and confirmed.wins:
            candidate = self._candidate_file
            write_policy(candidate, self._candidate())
            verify = "overlapse.study.tuning.in_ranks:verify"
            self._launch(verify, candidate, policy_file=str(candidate))

    def _section_limits(self) -> list[str]:
        return [*(replay.LIMITS if self._p.workload else [self._layer_limit]), *self._caveats]

    def _candidate(self) -> Policy:
        return parse_policy(self._rows("choice")["policy"][0].encode())

    def _times(self, stage: str) -> pd.DataFrame:
        rows = self._rows(stage)
        return rows if rows.empty else pairs.by_block(rows, "setting", "step_ms")

    def _speedups(self) -> dict[str, Ratio]:
        return {
            name: pairs.ratio(times, "default", arm)
            for name, (stage, arm) in _STAGES.items()
            if arm in (times := self._times(stage))
        }

    def _objection(self) -> str | None:
        """Why the default is kept, if it is."""
        speedups = self._speedups()
        if self._search().empty:
            return "the step leaves no other policy to try"
        if "confirmation" not in speedups:
            return "nothing in the search beat it"
        for stage in ("confirmation", "new launch"):
            if not speedups[stage].wins:
                return f"in the {stage} the search's winner ran {speedups[stage]} as fast"
        if not self._calls()["agrees"].all():
            return "NCCL's log shows that the policy was not applied as written"
        return None

    def _tables(self) -> Tables:
        return replay.tables(self._replayed, self._times("confirm")) | {
            "speedup": self._speedup,
            "search": self._search,
            "calls": self._calls,
            "samples": self._samples,
        }

    def _figures(self) -> Figures:
        blocks = {
            name: list(times["default"] / times[arm])
            for name, (stage, arm) in _STAGES.items()
            if arm in (times := self._times(stage))
        }
        figures = replay.figures(self._replayed, self._times("confirm"), self.hardware)
        figures["speedup"] = lambda: speedups_figure(self._speedups(), blocks, self.hardware)
        if len(self._search()):
            winner = str(self._candidate())
            figures["search"] = lambda: search_figure(self._search(), winner, self.hardware)
        return figures

    def _samples(self) -> pd.DataFrame:
        names = {"search": "search", "confirm": "confirmation", "verify": "new launch"}
        stages = [self._rows(key).assign(stage=name) for key, name in names.items()]
        samples = pd.concat([rows for rows in stages if not rows.empty], ignore_index=True)
        return samples.rename(columns={"setting": "policy"})

    def _speedup(self) -> pd.DataFrame:
        rows = []
        for name, gain in self._speedups().items():
            stage, arm = _STAGES[name]
            medians = self._times(stage).median()
            rows.append(
                {"stage": name, "blocks": gain.blocks, "default_ms": medians["default"]}
                | {"step_ms": medians[arm], **pairs.columns("speedup", gain)}
            )
        return pd.DataFrame(rows)

    def _search(self) -> pd.DataFrame:
        table = pairs.by_policy(self._rows("search").rename(columns={"setting": "policy"}))
        return table.assign(in_words=table["policy"].map(in_words))

    def _calls(self) -> pd.DataFrame:
        """For each call of a step in the new launch: what was meant, and what NCCL logged."""
        logged: dict[str, list[Setting]] = {"policy": [], "default": []}
        for row in self._rows("log").to_dict("records"):
            fields = {name: row[name] for name in ("algorithm", "protocol", "channels")}
            logged[row["setting"]].append(Setting(**fields))
        meant = [Setting(**fields) for fields in self._rows("choice")["calls"][0]]
        rows = [
            (number, str(want), str(used), str(default), _agrees(want, used, default))
            for number, (want, used, default) in enumerate(
                zip(meant, *logged.values(), strict=False), 1
            )
        ]
        return pd.DataFrame(rows, columns=["call", "intended", "nccl_ran", "default_ran", "agrees"])

    def _in_words(self, policy: Policy) -> str:
        return " ".join(changes(policy, per_step=True)) or "The default."

    def _lead(self) -> str:
        what = replay.stand_in(self._p, self._replayed, self._times("confirm"))
        if objection := self._objection():
            return (
                f"Tuning found no policy that makes the step faster on {self.hardware}: "
                f"{objection}. {what}"
            )
        gain = self._speedups()["new launch"].value
        before_ms = self._times("verify")["default"].median()
        return (
            f"Tuning {tuned_things(self.policy)} made the step {gain:.3f}x as fast, from "
            f"{before_ms:.3g} ms to {before_ms / gain:.3g} ms, on {self.hardware}. {what}"
        )

    def _best(self) -> str:
        """Why this section's winner may not be another section's."""
        if self._objection():
            return "The tuner keeps the default, since it confirmed no gain on fresh blocks."
        how = "The tuner compares bucket sizes in longer blocks"
        if self.policy.rules:
            how = (
                "The tuner leaves the bucket size alone here, and can give each call of a step its "
                "own setting. It uses longer blocks"
            )
        return (
            f"{how}, and confirms its winner twice. It chose {in_a_line(self.policy)}. This is "
            "the result to rely on."
        )

    def _answer(self) -> dict[str, str]:
        objection = self._objection()
        speedup = f"Keep the default: {objection}."
        if not objection:
            speedup = f"{self._speedups()['new launch']}, measured in a new launch."
        policy = self.policy
        answer = {"setting": self._in_words(policy), "speedup": speedup, "best": self._best()}
        if policy.rules:
            answer["use"] = "plugin"
        elif policy.bucket_bytes:
            answer |= {"use": "bucket", "bucket_cap_mb": f"{policy.bucket_bytes / 2**20:g}"}
        if self._p.workload and (policy.rules or self._second_chance()):
            file = shlex.quote(str(self._run.policy_file if policy.rules else self._candidate_file))
            answer["Next, test it on the job"] = f"overlapse tune --start {file} -- COMMAND"
        if (bucket_bytes := policy.bucket_bytes) and self._p.size:
            answer["note"] = f"The proxy's default is buckets of {format_size(self._p.size)}."
            if bucket_bytes < _DDP_BUCKET_BYTES:
                del answer["use"]
                answer["note"] += (
                    f" DDP's own are {format_size(_DDP_BUCKET_BYTES)}, so this is no reason to "
                    "make a job's smaller."
                )
        return answer | {"cost": pairs.communication_cost(self._times("confirm"))}

    def _findings(self) -> list[str]:
        speedups, search, calls = self._speedups(), self._search(), self._calls()
        if objection := self._objection():
            findings = [f"Keep the default: {objection}.", *self._second_chance()]
        else:
            findings = [
                f"{self._in_words(self.policy)} The gain holds on fresh samples.",
                f"On fresh blocks the policy is {speedups['confirmation']} as fast as the default. "
                f"Loaded from its file in a new launch, it is {speedups['new launch']} as fast.",
            ]
            if (cost := pairs.ratio(self._times("confirm"), "default", "compute alone")).wins:
                share = pairs.share_saved(speedups["confirmation"]) / pairs.share_saved(cost)
                findings.append(f"It removes {share:.0%} of what communication costs the step.")
        if len(search):
            findings.append(
                f"The search tried {len(search)} policies in {search['steps'].sum():,.0f} steps. "
                f"Its winner: {in_a_line(self._candidate())}."
            )
        findings += replay.findings(self._replayed, self._times("confirm"))
        if len(calls):
            findings.append(
                f"NCCL's own log agrees with the policy on {calls['agrees'].sum()} of the step's "
                f"{len(calls)} calls."
            )
        elif "new launch" in speedups and self._machine.backend == "nccl":
            findings.append("This NCCL logs no choices, so its log cannot confirm the policy.")
        control = speedups["control"]
        alarm = control.wins or control.high < 1
        findings.append(
            f"As a control, the default was timed against itself, which gave {control}. "
            + (
                "That is a false difference, which one run in twenty shows by chance."
                if alarm
                else "As it should, that shows no difference."
            )
        )
        return findings

    def _second_chance(self) -> list[str]:
        """A winner that only tied on stand-in kernels can still win beside the job's own."""
        ran = [gain for stage, gain in self._speedups().items() if stage != "control"]
        undecided = any(not gain.wins for gain in ran) and all(gain.high >= 1 for gain in ran)
        if not (self._p.workload and undecided and self._candidate().rules):
            return []
        return [
            "A replay can understate a gain, and the search's winner did not lose. To test it on "
            f"the job itself, give {self._name}/{_CANDIDATE} to `overlapse tune --start`."
        ]


def _agrees(meant: Setting, used: Setting, default: Setting) -> bool:
    if (meant.algorithm, meant.protocol) != (used.algorithm, used.protocol):
        return False
    if meant.channels is None:  # NCCL's count, which depends on the algorithm and the protocol.
        return used == default or (used.algorithm, used.protocol) != (
            default.algorithm,
            default.protocol,
        )
    return abs((used.channels or 0) - meant.channels) <= 1  # NCCL rounds the split of a buffer.
