"""Regressor folders, their settings and vidur's tables: what is read, written and left alone."""

import ast
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.ensemble import RandomForestRegressor
from test_regress import SIZES, rows
from xgboost import XGBRegressor

from overlapse import LatencyModel, OverlapseError, fit_latency
from overlapse.cli import main
from overlapse.latency import regressor_settings, vidur
from overlapse.latency.regressor_settings import Regressor, Table

SHAPES = np.arange(1, 7) * 2**20
TIMES = 20 + SHAPES / 1024
SETTINGS = "Function,Precision,Nodes,GPUsPerNode,Best_model,Best_config\n"
VIDUR = (
    ",time_stats.all_reduce.mean,time_stats.all_reduce.median,num_workers,size,collective,"
    "devices_per_node\n"
)


def write_table(folder, name="X100_allgather_large_fp16_2_4.csv", times=TIMES):
    table = pd.DataFrame({"shape": SHAPES, "nodes": 2, "GPUsPerNode": 4, "dur(us)": times})
    table.to_csv(folder / name, index=False)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def times_of(model):
    return model.predict("all_gather", nodes=2, gpus_per_node=4, size_bytes=SHAPES * 2 * 8)[
        "time_us"
    ].to_numpy()


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "nccl").mkdir()
    write_table(folder)
    return folder


def test_the_saved_folder_is_in_the_guides_layout(folder, tmp_path):
    write_table(folder, "X100_allgather_large_fp16.csv", TIMES * 1.001)
    (folder / "X100_allgather_large_fp16_2_4.pkl").write_bytes(b"never opened")
    out = tmp_path / "model"
    assert main(["fit", str(folder), "--out", str(out)]) == 0
    name = "X100_allgather_large_fp16_2_4.csv"
    pd.testing.assert_frame_equal(table := pd.read_csv(out / name), pd.read_csv(folder / name))
    settings = pd.read_csv(out / "X100.csv")
    assert list(settings["Nodes"]) == [2, 0] and set(settings["Function"]) == {"allgather_large"}
    kind = {"xgboost": XGBRegressor, "rforest": RandomForestRegressor}[settings["Best_model"][0]]
    trees = kind(**ast.literal_eval(settings["Best_config"][0]), n_jobs=1)
    assert trees.fit(table[["shape"]], TIMES).score(table[["shape"]], TIMES) > 0.8
    assert times_of(LatencyModel.load(out)) == pytest.approx(TIMES, rel=1e-3)
    # Its own unedited settings do not tie the next fit to trees.
    assert list(fit_latency(out).curves["model"]) == ["piecewise"]
    write_table(out, times=TIMES * 2)
    with pytest.warns(UserWarning, match="have changed"):
        LatencyModel.load(out)


def test_settings_are_honoured_but_never_beyond_the_range(folder):
    config = {"n_estimators": 3, "max_depth": 1}
    (folder / "X100.csv").write_text(f'{SETTINGS}allgather_large,fp16,2,4,xgboost,"{config}"\n')
    with pytest.warns(UserWarning, match="--search"):
        model = fit_latency(folder)
    expected = XGBRegressor(**config, n_jobs=1).fit(SHAPES[:, None], TIMES).predict(SHAPES[:, None])
    assert times_of(model) == pytest.approx(expected, rel=1e-5)
    far = model.predict("all_gather", nodes=2, gpus_per_node=4, size_bytes=2**25 * 16)["time_us"][0]
    assert far == pytest.approx(20 + 2**15, rel=0.01)
    assert times_of(fit_latency(folder, search=True)) == pytest.approx(TIMES, rel=1e-3)


def test_tables_of_a_replaced_model_stay_and_are_named(tmp_path, capsys):
    for nodes in (2, 4):
        rows(nodes, 4, sizes=SIZES[-6:]).to_csv(table := tmp_path / "times.csv")
        assert main(["fit", str(table), "--out", str(tmp_path / "m"), "--overwrite"]) == 0
    assert capsys.readouterr().err.count("also holds X100_allreduce_fp16_2_4.csv, which") == 1
    assert (tmp_path / "m/X100_allreduce_fp16_2_4.csv").exists()


def test_a_table_in_place_of_a_path_is_refused():
    with pytest.raises(OverlapseError, match="takes paths"):
        fit_latency(rows())


def test_nothing_is_overwritten_unasked(folder, capsys):
    (folder / "X100.csv").write_text(
        f"{SETTINGS}allgather_large,fp16,2,4,rforest,{{'n_estimators': 5}}\n"
    )
    before, command = contents(folder), ["fit", str(folder), "--out", str(folder)]
    assert main(command) == 0
    assert before.items() < (after := contents(folder)).items()
    assert main(command) == 2 and "--overwrite" in capsys.readouterr().err
    assert contents(folder) == after
    assert main([*command, "--overwrite"]) == 0
    (mine := folder / "mine.json").write_text("{}")
    assert main([*command[:3], str(mine), "--overwrite"]) == 2 and mine.read_text() == "{}"
    assert main([*command[:3], str(folder / "X100.csv")]) == 2


def test_a_folder_is_fitted_on_first_use_and_again_when_it_changes(folder):
    before, said = contents(folder), []
    assert times_of(LatencyModel.load(folder, progress=said.append)) == pytest.approx(TIMES, 1e-3)
    assert said and contents(folder) == before
    said.clear()
    assert times_of(LatencyModel.load(folder, progress=said.append)) == pytest.approx(TIMES, 1e-3)
    assert not said
    write_table(folder, times=2 * TIMES)
    assert times_of(LatencyModel.load(folder)) == pytest.approx(2 * TIMES, rel=1e-3)


@pytest.mark.parametrize(
    ("model", "config", "message"),
    [
        ("xgboost", "open('ran', 'w')", "must be plain values"),
        ("xgboost", "{'max_depth': open('ran', 'w')}", "must be plain values"),
        ("xgboost", "{'depth': 3}", "unknown field `depth`.* of xgboost are .*max_depth"),
        ("xgboost", "{'max_depth': 'deep'}", "Best_config is refused"),
        ("rforest", "{'max_depth': -1}", "Best_config is refused"),
        ("rforest", "{'n_estimators': 1000000}", "<= 10000 - at .*n_estimators"),
        ("rforest", "{'n_estimators': True}", "got `bool` - at .*n_estimators"),
        ("rforest", "{'max_depth': [3]}", "got `array` - at .*max_depth"),
        ("svm", "{}", "xgboost or rforest"),
    ],
)
def test_bad_settings_are_named_and_never_run(folder, monkeypatch, model, config, message):
    monkeypatch.chdir(folder)
    (folder / "X100.csv").write_text(f'{SETTINGS}allgather_large,fp16,2,4,{model},"{config}"\n')
    with pytest.raises(OverlapseError, match=rf"X100.csv. line 2.*{message}"):
        fit_latency(folder)
    assert not (folder / "ran").exists()


@given(
    st.dictionaries(
        st.sampled_from(["max_depth", "max_features", "ccp_alpha", "bootstrap"]),
        st.none() | st.booleans() | st.integers(0, 99) | st.floats(0, 1) | st.just("sqrt"),
        min_size=2,
    ),
    st.booleans(),
)
def test_settings_read_back_the_same(config, binding):
    table = Table("X100", "p2p", "bf16", 2, 1)
    text = regressor_settings.text_of({table: Regressor("rforest", config, 0.25, "", binding)})
    found = regressor_settings.read(text, Path("X100.csv"))[table]
    assert found._replace(origin="") == ("rforest", config, 0.25, "", binding)
    assert regressor_settings.read(text.replace("{", "{'n_estimators': 7, "), Path())[table].binding


@pytest.mark.parametrize(
    "text",
    ['{"max_depth": null, "ccp_alpha": 0.5}', "{'max_depth': None, 'ccp_alpha': np.float64(0.5)}"],
)
def test_settings_as_other_programs_print_them(text):
    row = f"{SETTINGS.replace(',', ';')}allreduce;fp16;1;2;rforest;{text}\n"
    found = regressor_settings.read(row, Path("A1.5.csv"))
    assert found[Table("A1.5", "allreduce", "fp16", 1, 2)].config == {
        "max_depth": None,
        "ccp_alpha": 0.5,
    }


def test_vidurs_tables_are_in_bytes_and_milliseconds(tmp_path):
    (folder := tmp_path / "a40_box").mkdir()
    lines = [f"{i},9,{i / 4},8,{i * 2**20},all_reduce,4\n" for i in range(1, 6)]
    (folder / "all_reduce.csv").write_text(VIDUR + "".join(lines))
    answer = fit_latency(tmp_path).predict(
        "all_reduce", nodes=2, gpus_per_node=4, size_bytes="3M", gpu="a40_box"
    )
    assert (
        answer["time_us"][0] == pytest.approx(750, 1e-3) and answer["basis"][0] == "measured range"
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("0,1,1,8,2048,all_reduce,3", "does not divide"),
        ("0,1,1,8,2048,send_recv,4", "no column time_stats.send_recv.median"),
        ("0,1,1,8,2048,all_gather,4", "only all_reduce and send_recv"),
        ("0,1,fast,8,2048,all_reduce,4", "must be a number"),
    ],
)
def test_a_bad_row_of_vidur_is_named(row, message):
    with pytest.raises(OverlapseError, match=f"line 2.*{message}"):
        vidur.read(f"{VIDUR}{row}\n", Path("box/all_reduce.csv"))


def test_files_with_nothing_to_fit_are_explained(tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("hello")
    write_table(tmp_path, times=0.2)
    assert main(["fit", str(tmp_path), "--out", str(tmp_path / "model")]) == 2
    said = capsys.readouterr().err
    assert "notes.txt holds no result" in said and "impossible" in said
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("run", "cause"), [("study", "a curve needs 4 sizes"), ("tuned", "overlapse run baseline")]
)
def test_a_run_folder_that_gives_no_model_is_called_one(run, cause, capsys):
    folder = Path(__file__).parents[1] / "data/stored/1" / run
    asked = ["--collective=all_reduce", "--nodes=1", "--gpus-per-node=2", "--bytes=1M"]
    assert main(["predict", str(folder), *asked]) == 2
    message = capsys.readouterr().err
    assert message.startswith(f"overlapse: {folder} is a run folder, not a latency model")
    assert cause in message
    assert "overlapse sample" in message
    assert main(["predict", str(folder / "manifest.json"), *asked]) == 2
    assert "overlapse fit TABLES" in capsys.readouterr().err


def test_a_run_of_the_regressors_notebook_names_its_model(folder, tmp_path):
    fit_latency(folder).save(tmp_path / "run/regressors/model.json")
    (tmp_path / "run/manifest.json").write_text('{"format": 1, "parts": {}}')
    with pytest.raises(OverlapseError, match=r"name its model, .*regressors/model\.json"):
        LatencyModel.load(tmp_path / "run")


def test_a_trace_analysis_is_not_fitted_unasked(folder):
    (folder / "trace-analysis.json").write_text("{}")
    with pytest.raises(OverlapseError, match="is a trace analysis, not a latency model"):
        LatencyModel.load(folder)


def test_no_name_becomes_a_formula_in_the_settings(tmp_path):
    rows = [
        f"{source},all_reduce,2,1,fp16,{shape},{time},{gpu}"
        for source, gpu in (("X_=cmd()_fp16.csv", "X"), ("y", "-A1"))
        for shape, time in zip(SHAPES, TIMES, strict=True)
    ]
    header = "source,collective,ranks,nodes,dtype,size_bytes,time_us,gpu"
    (tmp_path / "rows.csv").write_text("\n".join([header, *rows]))
    fit_latency(tmp_path / "rows.csv").save(tmp_path / "out")
    assert set(pd.read_csv(tmp_path / "out/X.csv")["Function"]) == {"cmd"}
    assert set(pd.read_csv(tmp_path / "out/A1.csv")["GPU"]) == {"A1"}
