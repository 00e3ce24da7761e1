"""The regressors notebook, executed on the table that ships with it."""

import json
import re
from pathlib import Path

import pandas as pd
import pytest
from test_regress import SIZES, rows, true_us

from overlapse import LatencyModel, OverlapseError, Regressors, run_study


@pytest.mark.slow
def test_the_notebook_runs_on_public_names_and_leaves_a_model_and_a_report(tmp_path):
    cells = json.loads((Path(__file__).parents[2] / "notebooks/regressors.ipynb").read_text())
    code = "\n".join("".join(cell["source"]) for cell in cells["cells"] if "outputs" in cell)
    assert re.findall(r"from (\S+) import", code) == ["overlapse"] and "._" not in code

    out = run_study("regressors", parameters={"counts": 16}, out=tmp_path) / "regressors"
    errors = pd.read_csv(out / "error-by-count.csv").set_index("model")["error_pct"]
    assert errors["overlapse, adaptive"] < 3 and errors["overlapse"] < errors["rforest"]
    report = (tmp_path / "report.html").read_text()
    assert "ranks sharing one GPU (NVIDIA H200)" in report and report.count("<img") == 4
    assert ">Fitted 20" in report and "nothing of links between GPUs" in report
    redrawn = Regressors(from_run=tmp_path, out=tmp_path / "again").save() / "report.html"
    assert "came with overlapse" in report and "came with overlapse" in redrawn.read_text()
    assert list(LatencyModel.load(out / "model.json").curves["gpu"]) == ["NVIDIAH200-shared"]


@pytest.mark.slow
def test_other_tables_are_drawn_and_redrawn_but_never_mixed(tmp_path):
    rows(sizes=SIZES[-6:], gpu="NVIDIAH10080GBHBM3").to_csv(table := tmp_path / "times.csv")
    first = Regressors(paths=table, counts=4, out=tmp_path / "run")
    assert first.hardware == "NVIDIA H100 80GB HBM3"
    points = first.figure("fits").axes[0].lines[-1]
    assert points.get_ydata() == pytest.approx(true_us(SIZES[-6:], 2, 4))
    assert "came with overlapse" not in (first.save() / "report.html").read_text()
    with pytest.raises(OverlapseError, match="with other parameters"):
        Regressors(paths=table, counts=5, out=tmp_path / "run")
    table.unlink()
    again = Regressors(from_run=tmp_path / "run", out=tmp_path / "again")
    assert (again.hardware, again.findings()) == (first.hardware, first.findings())
    with pytest.raises(OverlapseError, match="unknown parameter 'ranks'"):
        Regressors(ranks=2)
