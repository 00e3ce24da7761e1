"""`overlapse whatif`, on a made-up cluster whose times are known."""

import io
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_regress import fitted, rows, true_us

from overlapse import LatencyModel, OverlapseError, TraceAnalysis
from overlapse.cli import main
from overlapse.workloads.workload import Call, Compute, Program, Wait, Workload
from overlapse.workloads.workload_file import write_workload

MIB = 2**20


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tables = [rows(1, 2), rows(2, 2), rows(2, 1, collective="send_recv")]
    fitted(folder, *tables).save(folder / "model.json")
    return folder / "model.json"


@pytest.fixture(scope="module")
def model(saved):
    return LatencyModel.load(saved)


def call(number, group, collective="all_reduce", **more):
    known = {"dtype": "fp16", "size_bytes": 16 * MIB, "traced_us": 50} | more
    return Call(id=number, group=group, collective=collective, **known)


def data_parallel(collective="all_reduce"):
    """One bucket beside 500 us of compute, and one after it."""
    first, last = call(1, "all"), call(2, "all", collective, dtype="fp32", size_bytes=MIB)
    ops = (first, Compute(matmul_us=500), Wait(ids=(1,)), last)
    return Workload(groups={"all": (0, 1)}, programs=(Program(ranks=(0, 1), ops=ops),))


def grid(pipeline=False):
    """Four ranks: pairs of neighbours, and pairs across them."""
    groups = {"in0": (0, 1), "in1": (2, 3), "out0": (0, 2), "out1": (1, 3)}
    programs = []
    for rank in range(4):
        peer = {"send_to": rank + 2} if rank < 2 else {"receive_from": rank - 2}
        across = {"collective": "send_recv", **peer} if pipeline else {}
        ops = (call(1, f"in{rank // 2}"), call(2, f"out{rank % 2}", **across))
        programs.append(Program(ranks=(rank,), ops=ops))
    return Workload(groups=groups, programs=tuple(programs))


def spans(step):
    return {row.group[:-1]: (row.nodes, row.gpus_per_node) for row in step.calls.itertuples()}


@pytest.mark.parametrize("at", [(1, 2), (2, 2), (8, 2)])
def test_a_step_is_its_compute_and_the_calls_that_it_does_not_hide(model, at):
    step = model.predict_step(data_parallel(), nodes=at[0], gpus_per_node=at[1])
    first, last = true_us([16 * MIB, MIB], *at)
    summary = step.summary.set_index("part")
    expected = [first + last, max(0, first - 500) + last, max(first, 500) + last]
    assert list(summary["time_us"]) == pytest.approx(expected, rel=0.01)
    assert list(summary["traced_us"]) == [100, 50, 550]
    assert "all_reduce of fp32 is timed as the same bytes of fp16." in step.notes
    assert any("scaled from other topologies" in note for note in step.notes) == (at == (8, 2))


def test_added_ranks_go_to_the_data_parallel_groups(model):
    assert spans(model.predict_step(grid(), nodes=2, gpus_per_node=2)) == {
        "in": (1, 2),
        "out": (2, 1),
    }
    assert spans(model.predict_step(grid(), nodes=4, gpus_per_node=4)) == {
        "in": (1, 2),
        "out": (4, 2),
    }
    assert spans(model.predict_step(grid(), nodes=4, gpus_per_node=4, grow="in0")) == {
        "in": (2, 4),
        "out": (2, 1),
    }
    assert spans(model.predict_step(grid(pipeline=True), nodes=4, gpus_per_node=4)) == {
        "in": (2, 4),
        "out": (2, 1),
    }
    alone = model.predict_step(grid(), nodes=1, gpus_per_node=2).calls.set_index("group")
    assert alone.loc["out0", ["time_us", "basis"]].tolist() == [0, "one rank"]


def stages(count, width, *more):
    """A pipeline whose stages each sum over `width` ranks, and then make `more` calls across."""
    ranks = count * width
    groups = {f"dp{n}": tuple(range(n * width, (n + 1) * width)) for n in range(count)}
    groups |= {f"pp{n}": tuple(range(n, ranks, width)) for n in range(width)}
    programs = []
    for rank in range(ranks):
        across = f"pp{rank % width}"
        ops = [call(1, across, "send_recv", receive_from=rank - width)] * (rank >= width)
        ops += [Wait(ids=(1,))] * (rank >= width)
        ops += [call(2, across, "send_recv", send_to=rank + width)] * (rank + width < ranks)
        ops += [call(3, f"dp{rank // width}")] * (width > 1)
        ops += [call(4, across, name, size_bytes=4) for name in more]
        programs.append(Program(ranks=(rank,), ops=tuple(ops)))
    return Workload(groups=groups, programs=tuple(programs))


def test_a_pipeline_that_also_sums_a_norm_keeps_its_stages(model):
    assert spans(model.predict_step(stages(2, 2, "all_reduce"), nodes=4, gpus_per_node=4)) == {
        "dp": (2, 4),
        "pp": (2, 1),
    }


def test_a_narrowed_pipeline_is_one_that_was_traced_so(model):
    narrowed, traced = (
        model.predict_step(stages(4, width), nodes=2, gpus_per_node=4, keep_traced=True)
        for width in (4, 2)
    )
    pd.testing.assert_frame_equal(narrowed.summary, traced.summary)


def test_what_the_reckoning_cannot_follow_is_said(model):
    step = model.predict_step(stages(2, 1), nodes=8, gpus_per_node=2, keep_traced=True)
    assert "No group's collectives take up the change from 2 ranks to 16" in step.notes[0]
    for traced_us, said in ((560, False), (900, True)):
        step = model.predict_step(
            replace(data_parallel(), traced_us=traced_us), nodes=1, gpus_per_node=2
        )
        assert any("come to 550 us" in note for note in step.notes) == said


def test_a_call_with_no_time_at_all_is_never_taken_as_free(model):
    program = Program(ranks=(0, 1), ops=(call(1, "all", "broadcast", traced_us=0),))
    workload = Workload(groups={"all": (0, 1)}, programs=(program,))
    with pytest.raises(OverlapseError, match="have no traced_us"):
        model.predict_step(workload, nodes=1, gpus_per_node=2, keep_traced=True)


@settings(max_examples=15)
@given(st.integers(1, 10**6), st.sampled_from([2, 4, 8]))
def test_answers_are_ordered_on_any_topology(model, nodes, gpus):
    summary = model.predict_step(grid(), nodes=nodes, gpus_per_node=gpus).summary.set_index("part")
    assert summary["time_us"].between(summary["low_us"], summary["high_us"]).all()
    assert 0 < summary["time_us"]["exposed"] <= summary["time_us"]["communication"]


@pytest.mark.parametrize(
    ("at", "options", "message"),
    [
        ((1, 3), {}, "does not scale to 3"),
        ((2, 2), {"grow": "dp"}, "no group 'dp'; choose from in0"),
        ((0, 2), {}, "nodes must be a whole number"),
        ((2, 2), {"gpu": "B200", "keep_traced": True}, "choose from X100"),
    ],
)
def test_a_question_with_no_answer_is_refused(model, at, options, message):
    with pytest.raises(OverlapseError, match=message):
        model.predict_step(grid(), nodes=at[0], gpus_per_node=at[1], **options)


def test_the_command_names_what_to_measure_or_keeps_the_traced_time(saved, tmp_path, capsys):
    write_workload(path := tmp_path / "workload.json", data_parallel("reduce_scatter"))
    command = ["whatif", str(saved), str(path), "--nodes=2", "--gpus-per-node=2"]
    assert main(command) == 2
    assert "Measure reduce_scatter on 2 nodes with 2 GPUs" in capsys.readouterr().err
    assert main([*command, "--keep-traced", "--calls", "--csv"]) == 0
    printed = capsys.readouterr()
    calls = pd.read_csv(io.StringIO(printed.out))
    assert list(calls["time_us"]) == pytest.approx([true_us(16 * MIB, 2, 2), 50], rel=0.01)
    assert "keep their traced time" in printed.err


def test_exposed_time_that_does_not_lengthen_the_step_is_explained(model):
    workload = TraceAnalysis(Path(__file__).parents[1] / "data" / "ddp").workload()
    step = model.predict_step(workload, nodes=1, gpus_per_node=2)
    assert step.summary.set_index("part").loc["exposed", "traced_us"] == 0
    (note,) = [note for note in step.notes if "overlapse trace" in note]
    assert "12.8 ms a rank (15% of the step)" in note and "10.8 ms of it is waiting" in note
