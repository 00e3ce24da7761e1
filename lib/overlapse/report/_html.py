"""report.html: one file that opens offline, with the answer first."""

import base64
import json
import shlex
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from overlapse._collectives import format_size
from overlapse._files import read_text, write_whole
from overlapse._machine import Machine
from overlapse._runs import Run
from overlapse._version import __version__
from overlapse.report._sections import SECTION_FILE

_ORDER = ("tune", "tuner", "evaluation", "iteration-proxy", "contention", "baseline")
_LABELS = {
    "hardware": "Hardware",
    "cost": "Cost of communication",
    "setting": "Chosen policy",
    "speedup": "Speed-up",
    "evaluation": "Evaluation",
    "use": "To use it",
    "note": "Note",
}
_LONGEST_TABLE = 500


def _sections(run: Run) -> list[dict[str, Any]]:
    parts = run.parts()
    return [
        json.loads(read_text(run.path / name / SECTION_FILE)) | {"name": name, "entry": parts[name]}
        for name in _ORDER
        if name in parts and (run.path / name / SECTION_FILE).exists()
    ]


def answer(run: Run) -> dict[str, str]:
    """The run's answer, by label. An earlier section's word on a subject comes first."""
    sections = _sections(run)
    lines: dict[str, str] = {}
    for section in reversed(sections):
        lines |= section["answer"]
    labels = dict.fromkeys(section["entry"]["hardware"] for section in sections)
    lines["hardware"] = "; ".join(labels)
    if lines.get("use") == "plugin":
        lines["use"] = (
            'export NCCL_TUNER_PLUGIN="$(overlapse plugin)" '
            f"NCCL_TUNER_CONFIG_FILE={shlex.quote(str(run.policy_file))}"
        )
    elif lines.get("use") == "bucket":
        lines["use"] = f"DistributedDataParallel(model, bucket_cap_mb={lines['bucket_cap_mb']})"
    return {label: lines[key] for key, label in _LABELS.items() if key in lines}


def summary(run: Run) -> str:
    """The answer and the files, for a terminal."""
    lines = answer(run) | {"Report": str(run.report_file)}
    if run.policy_file.exists():
        lines["Policy"] = str(run.policy_file)
    width = max(map(len, lines))
    return "\n".join(f"{label:{width}}  {text}" for label, text in lines.items())


def _table(path: Path) -> str:
    table = pd.read_csv(path).drop(columns="hardware").dropna(axis="columns", how="all")
    if "size_bytes" in table:
        table["size_bytes"] = table["size_bytes"].map(format_size)
    return table.rename(columns={"size_bytes": "size"}).to_html(
        index=False,
        border=0,
        na_rep="",
        max_rows=_LONGEST_TABLE,
        float_format=lambda value: f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}",
    )


def write_report(run: Run) -> Path:
    sections, limits = _sections(run), []
    for section in sections:
        folder = run.path / section["name"]
        section["images"] = {
            title: base64.b64encode((folder / f"{name}.png").read_bytes()).decode()
            for name, title in section["figures"].items()
        }
        section["tables"] = {
            name: _table(folder / f"{name}.csv") for name in section["tables"] if name != "samples"
        }
        limits += Machine.from_json(section["entry"]["machine"]).limits
    template = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True
    ).from_string(Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8"))
    drawn = {section["name"] for section in sections}
    text = template.render(
        name=run.path.name,
        answer=answer(run),
        sections=sections,
        limits=list(dict.fromkeys(limits)),
        unfinished=[name for name in run.parts() if name not in drawn],
        version=__version__,
    )
    write_whole(run.report_file, text)
    return run.report_file
