"""report.html: one file that opens offline, with the answer first."""

import base64
import json
import shlex
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field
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
from overlapse.results.columns import explained
from overlapse.results.csv_export import csv_text
from overlapse.results.sentences import as_html, command_html
from overlapse.results.style import caption, png
from overlapse.results.terms import terms_in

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
_TUNE = "overlapse tune --out tuned -- torchrun --nproc-per-node 2 train.py"
_LONGEST_TABLE = 2000
_SECTION = "section.json"


@dataclass(frozen=True, kw_only=True)
class Section:
    title: str
    question: str
    findings: list[str]  # In a run's report, the first is set as the question's answer.
    limits: list[str]
    # For the top of the report, by a key of `_LABELS` or by a label of its own. A label that
    # starts with "Next" is for a command. "best" says what this section calls best, and why.
    answer: dict[str, str]
    tables: dict[str, pd.DataFrame]
    figures: dict[str, Figure]
    lead: str = ""  # The report's opening: the result in plain sentences.
    meanings: dict[str, str] = field(default_factory=dict)  # Of columns, as in `Results._meanings`.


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
            f"The samples{which} came with overlapse, and say nothing about this machine."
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
    own = {
        label: text
        for label, text in lines.items()
        if label[0].isupper() and not label.startswith("Next")
    }
    return _next_commands(sections, bool(recorded)) | known | own


def _next_commands(sections: list[dict[str, Any]], recorded: bool) -> dict[str, str]:
    """The first section's, or else the step from a study to the reader's own job."""
    first: dict[str, Any] = sections[0] if sections else {"name": "", "answer": {}}
    found = {label: text for label, text in first["answer"].items() if label.startswith("Next")}
    if found or first["name"] == "tune":
        return found
    extra = first["name"] in ("evaluation", "collectives-tour")  # A plain `run` leaves these out.
    command = f"overlapse run {first['name']}" if extra else "overlapse run"
    here = {"Next, measure here": command} if recorded else {}
    return here | {"Next, tune your job": _TUNE}


def _lead(sections: list[dict[str, Any]]) -> str:
    """The first section's opening, or else its answer to its question."""
    first = sections[0] if sections else {"findings": []}
    return str(first.get("lead") or " ".join(first["findings"][:1]))


def summary(run: Run) -> str:
    """The answer and the files, for a terminal."""
    lines = answer(run) | {"Report": str(run.report_file)}
    if run.policy_file.exists():
        lines["Policy"] = str(run.policy_file)
    ahead = {label: lines.pop(label) for label in list(lines) if label.startswith("Next")}
    return f"{textwrap.fill(_lead(_sections(run)), 100)}\n\n{labelled(lines | ahead)}"


def _table(file: str, table: pd.DataFrame, meanings: Mapping[str, str]) -> dict[str, Any]:
    """A table for the page, whose CSV is at `file`. Shortening it drops no collective."""
    shown, shortened = table.head(_LONGEST_TABLE), ""
    extent = f"{len(table):,} row{'s' * (len(table) > 1)}"
    if len(shown) < len(table):
        which = "the first"
        if "collective" in table:
            groups = table.groupby("collective", dropna=False, observed=True)
            each = _LONGEST_TABLE // groups.ngroups
            shown, which = groups.head(each), f"the first {each:,} of each collective"
        extent = f"{len(shown):,} of {extent}"
        shortened = f"Shortened to {extent}: {which}."
    about = {"name": Path(file).stem, "file": file, "extent": extent, "shortened": shortened}
    shown = shown.dropna(axis="columns", how="all")
    if "in_words" in shown:  # The CSV keeps the name too, by which other tables know a policy.
        shown["policy"] = shown.pop("in_words")
    return about | {"markup": _markup(shown), "columns": explained(shown.columns, meanings)}


def _figure(title: str, words: str, image: bytes) -> dict[str, str]:
    return {"title": title, "caption": words, "image": base64.b64encode(image).decode()}


def _markup(table: pd.DataFrame) -> str:
    table = table.rename_axis(columns=None)
    table = table.astype({name: float for name in table if table[name].dtype == "Int64"})
    if "size_bytes" in table:
        table["size_bytes"] = table["size_bytes"].map(format_size, na_action="ignore")
    return table.rename(columns={"size_bytes": "size"}).to_html(
        index=False,
        border=0,
        na_rep="",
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
        part, captions = section["name"], section.get("captions", {})
        section["figures"] = [
            _figure(title, captions.get(title, ""), (run.path / part / f"{name}.png").read_bytes())
            for name, title in section["figures"].items()
        ]
        files = [f"{part}/{name}.csv" for name in section["tables"] if name != "samples"]
        meanings = section.get("meanings", {})
        section["tables"] = [
            _table(file, pd.read_csv(run.path / file).drop(columns="hardware"), meanings)
            for file in files
        ]
        machine = Machine.from_json(section["entry"]["machine"])
        section["done"] = _done(section["name"], machine)
        limits += machine.limits
    drawn = {section["name"] for section in sections}
    text = _render(
        _lead(sections),
        answer(run),
        sections,
        name=run.path.name,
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
    """A report of one section that belongs to no run. The keys of its answer are the labels.

    It links to each table as NAME.csv, in the page's own folder.
    """
    shown = {
        "name": "results",
        "figures": [
            _figure(str(figure.get_label()), caption(figure), pngs[key])
            for key, figure in section.figures.items()
        ],
        "tables": [
            _table(f"{key}.csv", rows, section.meanings)
            for key, rows in section.tables.items()
            if len(rows)
        ],
        "entry": {"hardware": hardware, "parameters": details},
    }
    sections = [vars(section) | shown]
    return _render(section.lead, section.answer, sections, name=name, limits=notes, alone=True)


def _render(
    lead: str, answer: dict[str, str], sections: list[dict[str, Any]], **values: Any
) -> str:
    template = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True
    ).from_string(Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8"))
    prose = [lead, *answer, *answer.values()]
    for section in sections:
        prose += [*section["findings"], *(figure["caption"] for figure in section["figures"])]
    values |= {"lead": lead, "answer": answer, "sections": sections}
    terms = terms_in(" ".join(prose))
    markup = {"as_html": as_html, "command_html": command_html}
    return template.render(version=__version__, terms=terms, **markup, **values)
