"""The traces of a real gloo job reach the same tables as NCCL's."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from made_traces import call, compute, event, write_job
from overlapse import TraceAnalysis

STEP = {  # Collective, ranks and bytes, and how often a step of the job calls it.
    ("all_reduce", 4, 40): 1,
    ("all_reduce", 4, 80): 2,
    ("all_reduce", 4, 120): 1,
    ("all_reduce", 2, 308): 4,
    ("broadcast", 4, 4800): 1,
    ("reduce", 4, 4800): 1,
    ("all_gather", 4, 19200): 1,
    ("reduce_scatter", 4, 1600): 1,
    ("all_to_all", 4, 4800): 1,
    ("gather", 4, 19200): 1,
    ("scatter", 4, 19200): 1,
    ("send_recv", 2, 4800): 1,
    ("all_reduce", 4, 0): 1,
}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gloo")
    script = Path(__file__).with_name("every_gloo_call.py")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, script, folder], check=True, env=environment, timeout=300)
    return folder


def test_every_call_is_matched_with_its_group_size_and_step(job):
    analysis = TraceAnalysis(job / "shapes")
    table, calls = analysis.table("collectives"), analysis.table("calls")
    found = Counter(zip(table["collective"], table["ranks"], table["size_bytes"], strict=True))
    assert found == {kind: 2 * count for kind, count in STEP.items()}
    assert table["complete"].all() and (table["ranks_seen"] == table["ranks"]).all()
    assert set(calls.query("size_bytes == 308")["members"]) == {"[0, 1]", "[2, 3]"}
    assert calls.groupby("call")["step"].nunique().eq(1).all() and set(calls["step"]) == {0, 1}
    assert analysis.hardware.startswith("CPU, gloo")


def test_without_shapes_the_calls_are_still_counted(job):
    table = TraceAnalysis(job / "bare").table("collectives")
    whole = table.query("collective == 'all_reduce' and ranks_seen == 4")
    assert len(whole) == 10 and (table["collective"] == "reduce_scatter").sum() == 2


def test_profile_tells_the_groups_of_a_grid_apart(job):
    analysis = TraceAnalysis(job / "torch")
    found = Counter(analysis.table("calls").drop_duplicates("call")["members"])
    assert found == {"[0, 1]": 1, "[2, 3]": 1, "[0, 2]": 2, "[1, 3]": 2}
    assert not analysis.problems()


def gloo(name, ts, dur, tid=1):
    launch = event("cpu_op", f"c10d::{name}", ts, 1, 1)
    return [launch, event("user_annotation", f"gloo:{name}", ts + 1, dur, tid)]


def test_a_send_that_is_awaited_late_does_not_hide_waiting(tmp_path):
    first = [*gloo("send", 0, 2000), *gloo("recv", 100, 1000)]
    second = [*gloo("recv", 0, 50), *gloo("send", 1050, 50)]
    steps = TraceAnalysis(write_job(tmp_path, first, second)).table("steps")
    assert steps["wait_us"].iloc[0] == 950


def test_like_calls_that_run_at_once_are_matched_in_order(tmp_path):
    spans = [[(100 * n, 50), (100 * n + 2, 45 + 10 * rank)] for rank in range(2) for n in range(3)]
    late = [(400, 60), (402, 5)], [(400, 30), (420, 40)]
    ranks = [
        [
            e
            for own in [*spans[3 * n : 3 * n + 3], late[n]]
            for s in own
            for e in gloo("all_reduce", *s)
        ]
        for n in range(2)
    ]
    assert set(TraceAnalysis(write_job(tmp_path, *ranks)).table("collectives")["ranks_seen"]) == {2}


def test_gloo_beside_a_gpu(tmp_path):
    gloo = event("user_annotation", "gloo:all_reduce", 0, 100, **{"Input Dims": [[8]]})
    alone = TraceAnalysis(write_job(tmp_path / "a", *[[gloo, compute(0, 25)]] * 2))
    assert list(alone.table("ranks")["overlap_pct"]) == [25, 25]
    both = TraceAnalysis(write_job(tmp_path / "b", *[[gloo, call(0, 25)]] * 2))
    assert list(both.table("collectives")["time_us"]) == [25]
    assert "leave out 1 of gloo's" in both.problems()[0]
