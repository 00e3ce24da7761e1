"""One small study through `overlapse run` on gloo, and what can be done with its folder."""

import json
import os
import re
import shutil

import pandas as pd
import pytest

from overlapse import Baseline, OverlapseError, Policy, Tuning, read_policy
from processes import overlapse

pytestmark = pytest.mark.slow

NAMES = ["baseline", "contention", "iteration-proxy", "tuner"]
# Many small all-reduces and next to no compute, so that larger buckets have much to gain.
SMALL = {
    "backend": "gloo",
    "max_size": "16KiB",
    "stress_matrix_size": 64,
    "layers": 16,
    "matrix_size": 16,
    "size": "1KiB",
    "search_seconds": 1,
    "blocks": 6,
    "block_ms": 30,
}
SECRET = "not-for-a-manifest"


def text_of(path):
    return path.read_text(encoding="utf-8")


def parts(run):
    return json.loads(text_of(run / "manifest.json"))["parts"]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    run = tmp_path_factory.mktemp("study") / "my {first} run"
    words = [word for pair in SMALL.items() for word in ("-p", *pair)]
    variables = os.environ | {"A_TOKEN": SECRET, "NCCL_BUFFSIZE": "1048576"}
    done = overlapse(
        "run", "--preset", "quick", *words, "--out", run.name, cwd=run.parent, env=variables
    )
    assert done.returncode == 0, done.stderr
    return run, done


@pytest.fixture
def run(study):
    return study[0]


def test_the_command_ends_with_the_answer(study):
    run, done = study
    assert re.search(r"^Hardware +CPU, gloo, 2 ranks$", done.stdout, re.MULTILINE)
    assert str(run / "report.html") in done.stdout
    assert "Traceback" not in done.stderr


def test_the_manifest_has_resolved_parameters_and_only_nccls_variables(run):
    assert list(parts(run)) == NAMES
    for part in parts(run).values():
        assert part["status"] == "complete"
        assert (part["parameters"]["ranks"], part["parameters"]["blocks"]) == (2, 6)
        assert part["machine"]["torch"] and part["machine"]["cpu"]
        assert part["nccl_variables"]["NCCL_BUFFSIZE"] == "1048576"
    assert not any(SECRET.encode() in p.read_bytes() for p in run.rglob("*") if p.is_file())


@pytest.mark.parametrize("name", NAMES)
def test_every_notebook_is_kept_executed_with_its_figures_and_labelled_tables(run, name):
    cells = json.loads(text_of(run / name / f"{name}.ipynb"))["cells"]
    code = [cell for cell in cells if cell["cell_type"] == "code"]
    outputs = [output for cell in code for output in cell["outputs"]]
    assert all(cell["execution_count"] for cell in code)
    assert [o for o in outputs if o["output_type"] == "error" or o.get("name") == "stderr"] == []
    shown = sum("image/png" in output.get("data", {}) for output in outputs)
    assert shown >= 1 and len(list((run / name).glob("*.png"))) >= 2
    assert 'href="../report.html"' in "".join(outputs[-1]["data"]["text/html"])
    assert set(pd.read_csv(run / name / "samples.csv")["hardware"]) == {"CPU, gloo, 2 ranks"}


def test_the_baseline_has_checked_sums_and_bandwidths_that_follow_from_its_times(run):
    table = pd.read_csv(run / "baseline/summary.csv")
    assert list(table["size_bytes"]) == [1024, 4096, 16384] * 3
    assert set(zip(table["status"], table["wrong"], strict=True)) == {("ok", 0)}
    expected = table["size_bytes"] / table["time_us"] / 1e3
    expected[table["collective"] != "all_reduce"] /= 2  # The bus factors of two ranks.
    assert list(table["busbw_gb_s"]) == pytest.approx(list(expected))


def test_the_report_opens_offline_with_the_answer_first(run):
    report = text_of(run / "report.html")
    links = re.findall(r"""(?:src=|href=|url\(|@import)["' ]*([^"']{1,20})""", report)
    assert links and all(link.startswith(("#", "data:", *NAMES)) for link in links)
    labels = re.findall(r"<dt>(.*?)</dt>", report.partition("<section")[0])
    assert labels[0] == "Next, tune your job"
    assert labels[1:5] == ["Hardware", "Cost of communication", "Chosen policy", "Speed-up"]
    assert sorted(re.findall(r'<section id="(.*?)"', report)) == NAMES


def test_the_policy_is_the_default_unless_it_won_both_checks(run):
    table = pd.read_csv(run / "tuner/speedup.csv", index_col="stage")
    won = (table["speedup_low"].reindex(["confirmation", "new launch"]) > 1).all()
    assert (read_policy(run / "policy.conf") != Policy()) == won
    assert ("Keep the default" in text_of(run / "report.html")) != won


def test_a_moved_run_is_redrawn_without_measuring(run, tmp_path):
    moved = shutil.copytree(run, tmp_path / "moved")
    done = overlapse("run", "--from", moved, "--out", tmp_path / "again", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert not list((tmp_path / "again").rglob("logs"))
    for path in [run / "policy.conf", *run.glob("*/*.csv"), *run.glob("*/samples.jsonl")]:
        assert text_of(tmp_path / "again" / path.relative_to(run)) == text_of(path)
    assert "redrawn from the saved samples" in text_of(tmp_path / "again/report.html")


def test_samples_of_other_parameters_are_not_mixed_in(run):
    before = text_of(run / "manifest.json"), text_of(run / "baseline/samples.jsonl")
    with pytest.raises(
        OverlapseError, match=r"already holds a baseline run with .*blocks 6, not 9"
    ):
        Baseline(out=run, backend="gloo", max_size="16KiB", block_ms=30, blocks=9)
    assert (text_of(run / "manifest.json"), text_of(run / "baseline/samples.jsonl")) == before


@pytest.mark.parametrize(
    ("confirmation", "new_launch", "bucket_mib", "kept"),
    [(1.2, 1.2, 32, True), (1.2, 1.2, 3, True), (1.0, 1.2, 32, False), (1.2, 1.0, 32, False)],
)
def test_a_winner_is_kept_only_if_both_checks_back_it(
    run, tmp_path, confirmation, new_launch, bucket_mib, kept
):
    def blocks(stage, speedup):
        for number in range(6):
            times = {"policy": (10 + 0.1 * (-1) ** number) / speedup, "compute alone": 5}
            times |= {"default": 10, "default again": 10}
            rows = [{"setting": name, "steps": 1, "step_ms": ms} for name, ms in times.items()]
            yield {"key": f"{stage} {number}", "rows": rows}

    samples = shutil.copytree(run, tmp_path / "edited") / "tuner/samples.jsonl"
    records = [
        *(r for r in map(json.loads, text_of(samples).splitlines()) if "search" in r["key"]),
        {"key": "choice", "rows": [{"policy": f"# bucket_bytes {bucket_mib << 20}", "calls": []}]},
        *blocks("confirm", confirmation),
        *blocks("verify", new_launch),
    ]
    samples.write_text("".join(json.dumps(record) + "\n" for record in records))

    tuning = Tuning(from_run=tmp_path / "edited", out=tmp_path / "again")
    tuning.measure()
    report = text_of(tuning.save() / "report.html")

    assert read_policy(tuning.out) == Policy(bucket_bytes=bucket_mib << 20 if kept else None)
    assert ("Keep the default" in report) == (not kept)
    assert ("bucket_cap_mb=32" in report) == (kept and bucket_mib == 32)
    assert ("no reason to make" in report and "bucket_cap_mb" not in report) == (bucket_mib == 3)
    assert tuning.findings()[-1].endswith("no difference.")  # The default against itself.
