"""Workload files, and what follows from a workload's dependencies."""

import dataclasses
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from overlapse import OverlapseError
from overlapse.workloads.buckets import bucket_sizes, in_buckets
from overlapse.workloads.workload import step_us, workload_from_json
from overlapse.workloads.workload_file import read_workload, write_workload
from workloads.made_workloads import call, exchange, two_ranks, wait, work

OVERLAPPED = two_ranks([work(100), call(1), work(20), call(2), wait(1, 2), work(5)])


@pytest.mark.parametrize(
    ("workload", "expected_us"),
    [
        (OVERLAPPED, 165),
        (two_ranks([work(100), call(1), work(20), call(2, group="1")]), 150),
        (two_ranks([call(1), wait(1), work(10)], [work(50), call(1)]), 90),
        (two_ranks(exchange(1, True), exchange(0, True)), 30),
    ],
)
def test_a_file_keeps_the_workload_and_the_step_follows_its_dependencies(
    workload, expected_us, tmp_path
):
    write_workload(tmp_path / "w.json", workload)
    assert read_workload(tmp_path / "w.json") == workload
    assert workload_from_json(json.loads(json.dumps(dataclasses.asdict(workload)))) == workload
    assert step_us(workload) == expected_us


def test_a_time_may_come_from_numpy(tmp_path):
    write_workload(tmp_path / "w.json", dataclasses.replace(OVERLAPPED, traced_us=np.float64(170)))
    assert read_workload(tmp_path / "w.json").traced_us == 170


def test_calls_can_be_given_other_times():
    assert step_us(OVERLAPPED, lambda call: 0) == 125
    assert step_us(OVERLAPPED, lambda call: call.size_bytes) == 105 + 2 * 4096


@pytest.mark.parametrize(
    ("workload", "cause"),
    [
        (two_ranks([call(1)], []), "rank 1 never reaches the all_reduce"),
        (two_ranks([call(1)], [call(1, size_bytes=8)]), "4096 bytes of fp32. would meet"),
        (two_ranks(exchange(1, False), exchange(0, False)), "would wait for ever"),
        (
            two_ranks(
                [call(1), wait(1), call(2, group="1")], [call(2, group="1"), wait(2), call(1)]
            ),
            "would wait for ever",
        ),
        (two_ranks([wait(1), call(1)]), "op 1 of rank 0 waits for call 1"),
        (two_ranks([call(1), call(1)]), "repeats the id"),
        (two_ranks([call(1, "all_gather", size_bytes=7)]), "cannot share evenly"),
        (two_ranks([call(1, group="2")]), "group '2'"),
        (two_ranks([call(1, "send_recv")]), "send_to or receive_from"),
        (two_ranks([work(-1), call(1)]), r">= 0.0 - at `\$.programs\[0].ops\[0].matmul_us`"),
        (two_ranks([call(1, size_bytes=2**41)]), r"<= \d+ - at .*size_bytes"),
        (two_ranks([work(1)]), "no call"),
    ],
)
def test_a_workload_that_cannot_run_is_refused(workload, cause, tmp_path):
    head = {"kind": "overlapse workload", "format": 1}
    (tmp_path / "w.json").write_text(json.dumps(head | dataclasses.asdict(workload)))
    with pytest.raises(OverlapseError, match=f"w.json is not a valid workload: .*{cause}"):
        read_workload(tmp_path / "w.json")
    with pytest.raises(OverlapseError, match=cause):
        write_workload(tmp_path / "new.json", workload)
    assert not (tmp_path / "new.json").exists()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format": 1', '"format": 2', "Upgrade overlapse"),
        ("overlapse workload", "trace", "not a workload file"),
        ('"matmuls"', '"matmul"', r"`matmul` - at `\$.programs\[0].ops\[0]`.* matmuls,"),
        ('"ranks"', '"rank"', "unknown field `rank`.* A program has ranks, ops"),
        ('"hardware"', '"machine"', "unknown field `machine`. A workload has hardware"),
        ('"op": "wait", ', "", "one of compute, call, wait"),
        ('"matmuls": 1', '"matmuls": 1, "matmuls": 2', "set twice"),
        ("4096", '"4k"', "size_bytes"),
        ('"wait"', '"sleep"', "one of compute, call, wait"),
        ("\n}", "", "not valid JSON"),
    ],
)
def test_a_slip_in_editing_is_named(old, new, cause, tmp_path):
    write_workload(path := tmp_path / "w.json", OVERLAPPED)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(OverlapseError, match=cause):
        read_workload(path)


@given(
    st.integers(0, 10**6),
    st.sampled_from([None, -1, 10**30, 1.5, float("nan"), "", "\ud800", [], [[]], {}, True]),
)
def test_any_value_anywhere_gives_a_workload_or_one_error(tmp_path_factory, place, value):
    write_workload(path := tmp_path_factory.getbasetemp() / "any-value.json", OVERLAPPED)
    document = json.loads(path.read_text())

    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from places(node[key])

    found = list(places(document))
    node, key = found[place % len(found)]
    node[key] = value
    path.write_text(json.dumps(document))
    try:
        assert step_us(read_workload(path)) >= 0
    except OverlapseError as error:
        assert str(path) in str(error)


def test_buckets_fill_as_ddps_do_and_close_where_any_rank_waits():
    calls = [call(number) for number in range(1, 8)]
    workload = two_ranks([*calls, wait(5)], [*calls[:3], wait(2), *calls[3:]])
    assert bucket_sizes(workload) == [8192, 16384]
    joined = in_buckets(workload, 8192)
    for program in joined.programs:
        assert [(c.id, c.size_bytes) for c in program.calls()] == [
            *((2, 8192), (3, 4096), (5, 8192), (7, 8192))
        ]
    assert in_buckets(workload, 16384).programs[0].ops[-1] == wait(7)
    assert bucket_sizes(two_ranks([call(1), wait(1), call(2)])) == []
