"""report.html: one file that opens offline, with the answer first."""

import base64
import json
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from overlapse.core.collectives import format_size
from overlapse.core.errors import labelled
from overlapse.core.files import read_text, write_json, write_whole
from overlapse.core.machine import Machine
from overlapse.core.runs import Run
from overlapse.core.version import __version__
from overlapse.plugin.settings import Policy
from overlapse.results.csv_export import csv_text
from overlapse.results.sentences import as_html
from overlapse.results.style import caption, png

_ORDER = (
    "tune",
    "tuner",
    "evaluation",
    "iteration-proxy",
    "contention",
    "baseline",
    "collectives-tour",
    "regressors",
)
_LABELS = {
    "recorded": "Recorded",
    "hardware": "Hardware",
    "cost": "Cost of communication",
    "setting": "Chosen policy",
    "speedup": "Speed-up",
    "evaluation": "Evaluation",
    "use": "To use it",
    "note": "Note",
}
_LONGEST_TABLE = 500
_SECTION = "section.json"


@dataclass(frozen=True, kw_only=True)
class Section:
    title: str
    question: str
    findings: list[str]
    limits: list[str]
    answer: dict[str, str]  # For the top of the report: cost, setting, speedup, and how to use it.
    tables: dict[str, pd.DataFrame]
    figures: dict[str, Figure]


def policy_answer(policy: Policy, speedup: str) -> dict[str, str]:
    answer = {"setting": str(policy), "speedup": speedup}
    if policy.rules:
        answer["use"] = "plugin"
    elif policy.bucket_bytes:
        answer |= {"use": "bucket", "bucket_cap_mb": f"{policy.bucket_bytes / 2**20:g}"}
    return answer


def save_section(run: Run, part: str, section: Section, hardware: str) -> None:
    """Write a part's results as files in its folder, and put the report together from all such."""
    folder = run.folder(part)
    for name, table in section.tables.items():
        write_whole(folder / f"{name}.csv", csv_text(table.assign(hardware=hardware)))
    for name, figure in section.figures.items():
        write_whole(folder / f"{name}.png", png(figure))
    names = {
        "tables": [name for name, table in section.tables.items() if len(table)],
        "figures": {name: figure.get_label() for name, figure in section.figures.items()},
        "captions": {figure.get_label(): caption(figure) for figure in section.figures.values()},
    }
    write_json(folder / _SECTION, vars(section) | names)
    write_report(run)


def _sections(run: Run) -> list[dict[str, Any]]:
    parts = run.parts()
    return [
        json.loads(read_text(run.path / name / _SECTION)) | {"name": name, "entry": parts[name]}
        for name in _ORDER
        if name in parts and (run.path / name / _SECTION).exists()
    ]


def answer(run: Run) -> dict[str, str]:
    """The run's answer, by label. An earlier section's word on a subject comes first."""
    sections = _sections(run)
    lines: dict[str, str] = {}
    for section in reversed(sections):
        lines |= section["answer"]
    labels = dict.fromkeys(section["entry"]["hardware"] for section in sections)
    lines["hardware"] = "; ".join(labels)
    if recorded := [s["name"] for s in sections if s["entry"]["machine"].get("recorded")]:
        which = "" if len(recorded) == len(sections) else f" for {', '.join(recorded)}"
        lines["recorded"] = (
            f"The samples{which} came with overlapse. To measure this machine, leave out --from."
        )
    if "tuner" in recorded:  # Its policy is for another machine.
        lines.pop("use", None)
    if lines.get("use") == "plugin":
        lines["use"] = (
            'export NCCL_TUNER_PLUGIN="$(overlapse plugin)" '
            f"NCCL_TUNER_CONFIG_FILE={shlex.quote(str(run.policy_file))}"
        )
    elif lines.get("use") == "bucket":
        lines["use"] = f"DistributedDataParallel(model, bucket_cap_mb={lines['bucket_cap_mb']})"
    known = {label: lines.pop(key) for key, label in _LABELS.items() if key in lines}
    return known | {label: text for label, text in lines.items() if label[0].isupper()}


def summary(run: Run) -> str:
    """The answer and the files, for a terminal."""
    lines = answer(run) | {"Report": str(run.report_file)}
    if run.policy_file.exists():
        lines["Policy"] = str(run.policy_file)
    return labelled(lines)


def _table(table: pd.DataFrame) -> str:
    table = table.dropna(axis="columns", how="all").rename_axis(columns=None)
    table = table.astype({name: float for name in table if table[name].dtype == "Int64"})
    if "size_bytes" in table:
        table["size_bytes"] = table["size_bytes"].map(format_size, na_action="ignore")
    return table.rename(columns={"size_bytes": "size"}).to_html(
        index=False,
        border=0,
        na_rep="",
        max_rows=_LONGEST_TABLE,
        float_format=lambda value: f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}",
    )


def _done(name: str, machine: Machine) -> str:
    """What happened at the time that the manifest gives."""
    if name == "regressors":
        return "Fitted"
    return "Read from files" if machine.source else "Measured"


def write_report(run: Run) -> Path:
    sections, limits = _sections(run), []
    for section in sections:
        folder = run.path / section["name"]
        section["images"] = {
            title: base64.b64encode((folder / f"{name}.png").read_bytes()).decode()
            for name, title in section["figures"].items()
        }
        section["tables"] = {
            name: _table(pd.read_csv(folder / f"{name}.csv").drop(columns="hardware"))
            for name in section["tables"]
            if name != "samples"
        }
        machine = Machine.from_json(section["entry"]["machine"])
        section["done"] = _done(section["name"], machine)
        limits += machine.limits
    drawn = {section["name"] for section in sections}
    text = _render(
        name=run.path.name,
        answer=answer(run),
        sections=sections,
        limits=list(dict.fromkeys(limits)),
        unfinished=[name for name in run.parts() if name not in drawn],
    )
    write_whole(run.report_file, text)
    return run.report_file


def page(
    name: str,
    section: Section,
    pngs: dict[str, bytes],
    hardware: str,
    notes: list[str],
    details: dict[str, str],
) -> str:
    """A report of one section that belongs to no run. The keys of its answer are the labels."""
    images = {
        figure.get_label(): base64.b64encode(pngs[key]).decode()
        for key, figure in section.figures.items()
    }
    shown = {
        "name": "results",
        "images": images,
        "captions": {figure.get_label(): caption(figure) for figure in section.figures.values()},
        "tables": {key: _table(table) for key, table in section.tables.items() if len(table)},
        "entry": {"hardware": hardware, "parameters": details},
    }
    return _render(
        name=name, answer=section.answer, sections=[vars(section) | shown], limits=notes, alone=True
    )


def _render(**values: Any) -> str:
    template = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True
    ).from_string(Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8"))
    return template.render(version=__version__, as_html=as_html, **values)
