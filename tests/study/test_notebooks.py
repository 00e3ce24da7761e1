"""What a reader of the notebooks meets: stored results, cells on other data, and plain errors."""

import json
import re
import shutil
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import pandas as pd
import pytest

import overlapse
from overlapse import Baseline, OverlapseError, TraceAnalysis, TrainingJob, Tuning
from overlapse.core.runs import Run
from overlapse.study.notebooks import FOLDERS

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests/data/stored/1"
NOTEBOOKS = {path.stem: path for folder in FOLDERS for path in (ROOT / folder).glob("*.ipynb")}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def code_cells(name):
    cells = json.loads(NOTEBOOKS[name].read_text(encoding="utf-8"))["cells"]
    return [cell for cell in cells if cell["cell_type"] == "code"]


def run_cells(name, edit=("", ""), **parameters):
    """All but the saving, without a kernel. The parameters are set as papermill sets them."""
    first, *rest = ("".join(c["source"]).replace(*edit) for c in code_cells(name) if runs(c))
    injected = "".join(f"\n{key} = {value!r}" for key, value in parameters.items())
    namespace = {"In": []}
    matplotlib.use("agg")
    with matplotlib.rc_context(), pd.option_context("display.max_colwidth", 50):
        for source in (first, f"# Parameters{injected}", *rest):
            namespace["In"].append(source)
            exec(source, namespace)
            plt.close("all")  # As Jupyter does after each cell.
    return namespace


def runs(cell):
    return "save" not in cell["metadata"].get("tags", [])


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebook_is_stored_small_with_recorded_results_and_no_path(name):
    cells = code_cells(name)
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert all(cell["execution_count"] for cell in cells if runs(cell)), "run `make notebooks`"
    assert "are recorded" in "".join(outputs[0]["data"]["text/markdown"])
    assert [output.get("data", {}).pop("image/png", 0) for output in outputs] != [0] * len(outputs)
    assert not re.search(r'"error"|"stderr"|[" \'>]/(tmp|home|root|work|usr)/', json.dumps(outputs))
    assert NOTEBOOKS[name].stat().st_size < 250_000
    code = "\n".join("".join(cell["source"]) for cell in cells)
    assert not re.search(r"\._[^_]|overlapse\.", code)  # Only public names.


def test_the_cells_take_benchmark_files_that_have_no_default_and_time_no_work():
    for level, slowdown in (("idle", 1), ("high", 3)):
        rows = {"collective": "all_reduce", "ranks": 2, "size_bytes": [2**10, 2**20]}
        pd.DataFrame(rows | {"time_us": [10 * slowdown, 90]}).to_csv(f"{level}.csv", index=False)
    assert run_cells("baseline", paths=["ring=idle.csv"])["setting"] == "ring"
    time_us = run_cells("contention", paths=["idle.csv", "high.csv"])["time_us"]
    assert list(time_us["high"] / time_us["idle"]) == [3, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("baseline", 'pivot_table("time_us"', 'pivot_table("busbw_gb_s"'),
        ("collectives-tour", 'x="time_us"', 'x="busbw_gb_s"'),
        ("iteration-proxy", 'hue="protocol"', 'hue="algorithm"'),
        ("regressors", "**asked", '**{**asked, "gpus_per_node": 8}'),
        ("trace-analysis", 'groupby("rank")', 'groupby("step")'),
    ],
)
def test_an_edit_that_a_notebook_suggests_works(name, old, new):
    assert any(old in "".join(cell["source"]) for cell in code_cells(name))
    run_cells(name, (old, new), **({} if name == "trace-analysis" else {"from_run": "example"}))


def test_the_largest_differences_keep_the_columns_that_tell_their_rows_apart():
    shown = run_cells("compare-runs", ("largest.loc", "shown = largest.loc"))["shown"]
    assert not shown.loc[:, :"size_bytes"].duplicated().any()


def test_the_proxys_cell_and_its_findings_give_one_cost_of_communication():
    cells = run_cells("iteration-proxy", from_run="example")
    found = re.search(r"ms step \((\d+)%\)", " ".join(cells["proxy"].findings()))
    assert int(found[1]) == pytest.approx(cells["cost_pct"].median(), abs=2)


@pytest.mark.parametrize(("name", "typed"), [("trace-analysis", "path"), ("compare-runs", "run")])
def test_a_mistyped_parameter_does_not_pass_for_the_sample(name, typed):
    with pytest.raises(OverlapseError, match=f"parameter '{typed}'. Did you mean '{typed}s'"):
        run_cells(name, **{typed: "mine"})


@pytest.mark.parametrize("edit", [{"collectives": "all_gather"}, {"max_size": "1MiB"}])
def test_an_edited_parameter_beside_a_saved_run_is_refused(edit):
    with pytest.raises(OverlapseError, match=f"set {next(iter(edit))} back to None"):
        run_cells("baseline", from_run="example", **edit)


@pytest.mark.slow
def test_every_result_opens_example_and_explains_every_column():
    phases = ("Baseline", "Contention", "IterationProxy", "Tuning", "Evaluation", "CollectivesTour")
    results = [getattr(overlapse, name)(from_run="example") for name in phases[2:]]
    results += [getattr(overlapse, name)(from_run=STORED / "study") for name in phases[:2]]
    job = TrainingJob(from_run="example")
    results += [job.tune(), job.profile(), overlapse.Comparison("example")]
    for result in results:
        for name in result.table_names:
            assert [column for column, text in result.columns(name).items() if not text] == [], name
    assert all("recorded 20" in result.hardware for result in (*results[:4], *results[6:8]))


def test_example_is_a_source_for_the_readers_too():
    times = overlapse.read_benchmarks("example")
    assert list(times["time_us"]) == list(Baseline(from_run="example").measure()["time_us"])
    assert times["hardware"].str.contains("sharing one GPU.*recorded").all()
    assert TraceAnalysis("example", baseline="example").table("baseline")["idle_us"].notna().any()


def test_a_table_is_a_plain_dataframe_with_help():
    tuning = Tuning(from_run=STORED / "study")
    table = tuning.table("speedup")
    assert list(table.melt("stage").columns) == ["stage", "variable", "value"]
    assert table.attrs["hardware"] == tuning.hardware
    table["speedup"] = 0
    assert tuning.table("speedup")["speedup"].min() > 0
    assert all(method.__doc__ for method in (tuning.table, tuning.figure, tuning.findings))


def test_a_run_made_in_a_phases_notebook_is_found_from_the_other_folders(tmp_path, monkeypatch):
    shutil.copytree(STORED / "study", "phase1-baseline/runs/a")
    shutil.copytree(ROOT / "lib/overlapse/data/trace", "runs/trace")
    Path("notebooks").mkdir()
    assert Baseline(from_run="runs/a").out.samefile("phase1-baseline/runs/a")
    monkeypatch.chdir("notebooks")
    assert len(overlapse.read_benchmarks("runs/a")) and TraceAnalysis("runs/trace")
    places = rf"Looked in {tmp_path}/notebooks, and for \.\./runs/b, \.\./phase1-baseline/runs/b\."
    for reader in (overlapse.read_benchmarks, TraceAnalysis, overlapse.TunedJob):
        with pytest.raises(OverlapseError, match=places):
            reader("runs/b")
    shutil.copy(STORED / "workload.json", "../runs/trace")
    assert Tuning(workload="runs/trace/workload.json", backend="gloo").parameters["workload"]
    with pytest.raises(OverlapseError, match=places):
        Tuning(workload="runs/b")
    Path("../runs/a").mkdir()
    with pytest.raises(
        OverlapseError, match=r"could be \.\./runs/a or \.\./phase1-baseline/runs/a"
    ):
        Baseline(from_run="runs/a")


def test_only_a_stopped_run_of_the_same_measurement_is_taken_up():
    def stopped(stamp, **parameters):
        earlier = Baseline(backend="gloo", out=f"runs/{stamp}", **parameters)
        earlier._enter_in_manifest("unfinished", earlier.parameters)
        return Run(earlier.out)

    ours, _, finished = (stopped(f"20270101-00000{n}", seed=n % 2) for n in range(3))
    finished.record("baseline", status="complete")
    assert Baseline(backend="gloo").out == ours.path
    assert not any(Baseline(backend="gloo", seed=2).out.iterdir())


def test_the_link_to_the_report_starts_from_the_notebooks_folder(tmp_path, monkeypatch):
    with pytest.raises(OverlapseError, match="no report yet"):
        overlapse.report_link("my run")
    Path("my run").mkdir()
    Path("my run/report.html").touch()
    monkeypatch.setenv("JPY_SESSION_NAME", str(tmp_path / "notebooks/a.ipynb"))
    link = overlapse.report_link("my run")._repr_html_()
    assert '<a href="../my%20run/report.html">my run/report.html</a>' in link
