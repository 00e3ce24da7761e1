"""What a reader of report.html gets."""

import html
import re
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest

import overlapse
from overlapse.cli import _parser
from overlapse.results.report import Section, page
from overlapse.results.terms import TERMS

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests/data/stored"


def read(folder):
    return html.unescape((folder / "report.html").read_text())


def opening(report):
    return re.search(r'<p class="lead">(.*?)</p>', report)[1]


def next_commands(report):
    found = re.findall(r'<dt>Next.*\n\s*<dd><code class="command">overlapse (.*)</code>', report)
    found = [re.sub("</?span>", "", command) for command in found]
    words = [shlex.split(command.partition(" -- ")[0]) for command in found]
    return [_parser().parse_args(own).name for own in words]


def page_with(table):
    empty = {"findings": [], "limits": [], "answer": {}, "figures": {}}
    section = Section(title="T", question="Q?", tables={"long": table}, **empty)
    return page("name", section, {}, "CPU", [], {})


@pytest.mark.slow
def test_a_study_opens_with_the_gain_the_hardware_the_proxy_and_what_to_run(tmp_path):
    iteration = overlapse.IterationProxy(from_run="example", out=tmp_path)
    iteration.save()
    assert "is a proxy" in opening(read(tmp_path))
    tuning = overlapse.Tuning(from_run="example", out=tmp_path)
    report = read(tuning.save())

    gain = tuning.table("speedup").set_index("stage")["speedup"]["new launch"]
    for words in ("NCCL's settings", f"{gain:.3f}x", tuning.hardware, "is a proxy"):
        assert words in opening(report)
    assert next_commands(report) == ["run", "tune"]
    assert "the first 11 of a step's 12 all-reduces" in report.partition("<section")[0]
    assert iteration.findings()[0].startswith("No. ")
    assert f'<p class="reply">{iteration.findings()[0]}</p>' in report

    why = report.partition("different settings as best")[2].partition("<section")[0]
    assert iteration.table("settings").dropna(subset="channels")["setting"].iloc[0] in why
    assert "It chose" in why
    assert len(re.findall(r"<figcaption><b>.+?</b> \w", report)) == report.count("<img") == 6
    files = re.findall(r'href="([^#][^":]*)"', report)
    assert files and all((tmp_path / file).is_file() for file in files)
    assert "default for the last" not in report
    assert "<dt><code>speedup_low</code></dt>" in report
    assert "<dt>Channel</dt>" in report and "<dt>Knob</dt>" not in report


def test_a_tuned_job_opens_with_its_gain_and_how_to_apply_it(tmp_path):
    job = overlapse.TunedJob(shutil.copytree(STORED / "2/tuned", tmp_path / "tuned"))
    report = read(job.save())
    assert "1.172x as fast, from 149.5 ms to 127.5 ms" in opening(report)
    assert next_commands(report) == ["apply"]

    axes = job.figure("search").axes[0]
    labels = {tick.get_position()[1]: tick.get_text() for tick in axes.get_yticklabels()}
    assert len(set(labels.values())) == len(job.table("search"))
    assert axes.get_legend().get_texts()[0].get_text() == "winner"
    assert labels[axes.collections[0].get_offsets()[0][1]].splitlines() == [
        "fsdp_keep_units=12",
        "2 channels for every reduce-scatter but the last",
        "2 channels for every all-gather but the first",
    ]


def test_a_shortened_table_says_so_keeps_every_collective_and_links_to_its_csv():
    names = ["first"] * 1500 + ["middle"] * 1500 + ["last"] * 1500
    report = page_with(pd.DataFrame({"collective": names}))
    assert "Shortened to 1,998 of 4,500 rows: the first 666 of each collective." in report
    assert report.count("<td>middle</td>") == 666
    assert 'href="long.csv"' in report
    whole = page_with(pd.DataFrame({"collective": names[:1552]}))
    assert whole.count("<td>") == 1552 and "Shortened" not in whole


def test_the_glossary_defines_the_reports_terms_in_the_same_words():
    glossary = (ROOT / "docs/glossary.md").read_text()
    assert [term for term, words in TERMS.items() if f"| {term} | {words}" not in glossary] == []


def test_a_recorded_extra_names_the_command_that_measures_it(tmp_path):
    tour = overlapse.CollectivesTour(from_run="example", out=tmp_path)
    tour.measure()
    tour.save()
    assert ">overlapse run collectives-tour<" in read(tmp_path)
