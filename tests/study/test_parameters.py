"""Parameters are checked, wherever they come from, before anything is measured."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from overlapse import Baseline, OverlapseError, run_study
from overlapse.core.collectives import bus_factor, parse_size
from overlapse.core.parameters import read_mapping
from overlapse.study.notebooks import NOTEBOOKS, find_notebook, init
from overlapse.study.run import measuring_plan


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("layer", 4, "unknown parameter 'layer'. Did you mean 'layers'?"),
        ("zzz", 4, "unknown parameter 'zzz'. There are: backend, "),
        ("layers", "many", "parameter layers: expected a whole number from 1 to 512, not 'many'"),
        ("layers", 2.5, "parameter layers: expected a whole number"),
        ("layers", True, "parameter layers: expected a whole number"),
        ("layers", None, "parameter layers: expected a whole number"),
        ("ranks", 1, "parameter ranks: expected a whole number from 2"),
        ("size", "4MB", "could count in 1000s or 1024s: write 4MiB"),
        ("size", "1,024", "parameter size: '1,024' can be read two ways"),
        ("size", "1.024", "parameter size: '1.024' is not a whole number of bytes"),
        ("size", 100, "parameter size: expected a multiple of 16 bytes"),
        ("min_size", "1GiB", "parameter min_size (1 GiB) is above max_size (1 MiB)"),
        ("search_seconds", "nan", "parameter search_seconds: expected a number above 0"),
        ("search_seconds", "1,500", "can be read two ways: write 1500 or 1.500"),
        ("stall_seconds", "1e30", "parameter stall_seconds: expected a number above 0"),
        ("channels", "2,65", "parameter channels: expected a whole number from 1 to 64"),
        ("channels", [], "parameter channels: expected at least one value"),
        ("backend", "mpi", "parameter backend: expected one of auto, nccl, gloo"),
        ("mps", "maybe", "parameter mps: expected true or false"),
    ],
)
def test_a_mistake_for_any_notebook_stops_the_study_before_the_first(
    tmp_path, name, value, message
):
    with pytest.raises(OverlapseError) as refusal:
        run_study(parameters={"max_size": "1MiB", name: value})
    assert message in str(refusal.value)
    assert list(tmp_path.iterdir()) == []


def test_a_parameter_of_a_notebook_that_is_not_run_is_unknown():
    with pytest.raises(OverlapseError, match="unknown parameter 'layers'"):
        run_study("baseline", parameters={"layers": 4})


def test_the_python_api_checks_its_arguments_too(tmp_path):
    with pytest.raises(OverlapseError, match="Did you mean 'blocks'"):
        Baseline(block=4)
    assert list(tmp_path.iterdir()) == []


def test_papermill_alone_cannot_slip_in_an_unknown_parameter(tmp_path):
    from overlapse.study.execute import execute

    with pytest.raises(OverlapseError, match="unknown parameter 'blcks'"):
        execute(find_notebook("baseline").path, tmp_path / "copy.ipynb", {"blcks": 4})
    assert [path.name for path in tmp_path.iterdir()] == ["copy.ipynb"]


def test_text_from_a_command_line_becomes_values():
    texts = {"layers": "010", "size": "1.5 MiB", "channels": "[2, 4, 2]", "mps": "No"}
    values = vars(find_notebook("iteration-proxy").parameter_type.of(texts | {"ranks": "none"}))
    assert [values[name] for name in (*texts, "ranks")] == [10, 3 * 2**19, (2, 4), False, None]


def test_a_decimal_comma_and_semicolons_are_taken():
    parameters = find_notebook("iteration-proxy").parameter_type
    values = parameters.of({"stall_seconds": "90,5", "channels": "2; 4", "mps": " off"})
    assert (values.stall_seconds, values.channels, values.mps) == (90.5, (2, 4), False)
    assert parameters.of({"size": "1,5 MiB"}).size == 3 * 2**19


def test_the_parameter_cells_are_written_from_the_declarations():
    tool = Path(__file__).parents[2] / "tools/parameter_cells.py"
    done = subprocess.run([sys.executable, tool, "--check"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebooks_parameter_cell_and_presets_match_its_class(name):
    notebook = find_notebook(name)
    cells = json.loads(notebook.path.read_text())["cells"]
    (cell,) = (cell for cell in cells if "parameters" in cell["metadata"].get("tags", []))
    assigned, parameters = {}, notebook.parameter_type
    exec("".join(cell["source"]), {}, assigned)
    assert sorted(assigned) == sorted(parameters.names())
    assert parameters.of(assigned) == parameters() == parameters.of(notebook.preset("quick"))
    assert parameters.of(notebook.preset("full")) != parameters()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("blocks: 4\nblocks: 8\n", "line 2: blocks is set twice"),
        ("blocks: [4\n", "is not valid YAML"),
        ("blocks = 4\n", "must hold lines of the form 'name: value'"),
        ("baseline:\n  blocks: 4\n", "line 1: expected a value or a list of values"),
        ("blocks: 1:30\n", "parameter blocks: expected a whole number"),
        ("blokcs: 4\n", "Did you mean 'blocks'?"),
    ],
)
def test_a_bad_preset_in_an_edited_copy_is_named(tmp_path, text, message):
    preset = init(tmp_path) / "phase1-baseline/params/quick.yml"
    preset.write_text(text)
    with pytest.raises(OverlapseError) as refusal:
        run_study(preset="quick")
    assert str(refusal.value).startswith(str(preset))
    assert message in str(refusal.value)
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_a_preset_reads_the_same_however_it_was_saved(tmp_path, encoding):
    text = "# 5 µs\r\nBlocks:\t010\r\nchannels:\xa0[2, 4]\r\nsize:\r\n"
    (tmp_path / "quick.yml").write_bytes(text.encode(encoding))
    expected = {"blocks": "010", "channels": ["2", "4"], "size": None}
    assert read_mapping(tmp_path / "quick.yml") == expected


def test_sizes_and_bus_bandwidth_follow_nccl_tests():
    assert [parse_size(size) for size in (8, "8K", "8M", "8g")] == [8, 2**13, 2**23, 2**33]
    collectives = ("all_reduce", "all_gather", "reduce_scatter", "broadcast")
    assert [bus_factor(name, 8) for name in collectives] == [1.75, 0.875, 0.875, 1]


@pytest.mark.parametrize("text", ["blocks: 5", "blocks: 2"])
def test_an_edited_preset_that_is_not_asked_for_gets_a_note(tmp_path, capsys, text):
    preset = init(tmp_path) / "phase1-baseline/params/quick.yml"
    preset.write_text(text)
    assert not any(measuring_plan([], None, {}).values())
    (note,) = capsys.readouterr().out.splitlines()
    assert str(preset) in note and "--preset quick" in note
