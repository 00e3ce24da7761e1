"""Analysing a capture's folder, on the machine that ran the job or on another."""

import json
from pathlib import Path

import msgspec

from overlapse.benchmarks.nccl_log import NcclLog, read_nccl_log
from overlapse.capture.passes import FORMAT
from overlapse.capture.result import LOG_TABLE, Outcome, Profile, files_of
from overlapse.core.errors import OverlapseError
from overlapse.core.files import read_text, write_json, write_whole
from overlapse.core.runs import PROFILE_MARK
from overlapse.results.csv_export import csv_text
from overlapse.results.sentences import Sentences
from overlapse.traces.analysis import TraceAnalysis

_SHOWN_CHOICES = 3


class _Manifest(msgspec.Struct):
    format: int
    outcome: Outcome | None = None


class _Analysis(TraceAnalysis):
    """With what only the capture knows."""

    def __init__(self, files: list[Path], outcome: Outcome, problems: list[str]) -> None:
        self._of_capture = problems
        super().__init__(files, all_ranks=outcome.all_ranks)
        self._shared_gpu = outcome.shared_gpu

    def problems(self) -> list[str]:
        return Sentences([*self._of_capture, *super().problems()])


def captures_in(path: str) -> list[Path]:
    """A capture's folder, or that of each pattern in it."""
    folder = Path(path).expanduser().absolute()
    marks = [*folder.glob(PROFILE_MARK)] or sorted(folder.glob(f"*/{PROFILE_MARK}"))
    if not marks:
        raise OverlapseError(f"{folder} is not from overlapse profile: it has no {PROFILE_MARK}")
    return [mark.parent for mark in marks]


def analyse(folder: Path, report: bool, strict: bool = False) -> Profile:
    """Files that cannot be read or written are an error if `strict`, and else a problem."""
    text = read_text(folder / PROFILE_MARK)
    outcome = _outcome(folder, text)
    result = outcome.profile(folder)
    for step in (lambda: _read_log(result), lambda: _read_traces(result, outcome, report)):
        try:
            step()
        except OverlapseError as error:
            if strict:
                raise
            result._problems.append(str(error))
    result._findings += _log_findings(result.log) if result.log else []
    if result.analysis:
        result._problems = result.analysis.problems()
    said = {"findings": result.findings(), "problems": result.problems()}
    write_json(folder / PROFILE_MARK, json.loads(text) | said)
    return result


def _outcome(folder: Path, text: str) -> Outcome:
    try:
        manifest = msgspec.convert(json.loads(text), _Manifest)  # A path may be no UTF-8.
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        mark = folder / PROFILE_MARK
        raise OverlapseError(f"{mark} is damaged or not from overlapse: {error}") from None
    if manifest.format > FORMAT:
        raise OverlapseError(f"{folder} has format {manifest.format}: it needs a newer overlapse")
    if not manifest.outcome:
        raise OverlapseError(
            f"the capture in {folder} was killed, or is from an earlier overlapse. "
            f"`overlapse trace {folder}` analyses its traces."
        )
    return manifest.outcome


def _read_log(result: Profile) -> None:
    if "debug" in result.captured:
        result.log = read_nccl_log(result.out / "debug")
        write_whole(result.out / LOG_TABLE, csv_text(result.log.calls))


def _read_traces(result: Profile, outcome: Outcome, report: bool) -> None:
    if outcome.traced:
        # A tool's folder that a copy has lost is given as it is, so that the analysis names it.
        files = [f for t in outcome.traced for f in files_of(result.out, t) or [result.out / t]]
        result.analysis = _Analysis(files, outcome, result._problems)
        result._findings += result.analysis.findings()
        result.analysis.save(result.out, report=report, overwrite=True)


def _log_findings(log: NcclLog) -> list[str]:
    links = ", ".join(log.transports["transport"])
    kinds = log.calls.assign(total=log.calls["calls"] * log.calls["size_bytes"])
    lines = [
        f"NCCL {log.version or 'of an unknown version'} logged {kinds['calls'].sum():,} calls of "
        f"a rank{f', over {links}' if links else ''}. {LOG_TABLE} has its choice for each kind."
    ]
    largest = kinds.dropna(subset=["total", "algorithm"]).nlargest(_SHOWN_CHOICES, "total")
    for kind in largest.to_dict("records"):
        setting = "/".join(name for name in (kind["algorithm"], kind["protocol"]) if name)
        channels = f" on {kind['channels']} channels" if kind["channels"] else ""
        lines.append(
            f"{kind['collective']} of {kind['size_bytes']:,} bytes ran as {setting}{channels}."
        )
    warned = [f"NCCL warned: {text}" for text in list(log.warnings)[:_SHOWN_CHOICES]]
    return [*log.findings(), *lines, *warned]
