import json
import random
import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from made_traces import call, compute, described, document, event, inspector_line, write_job
from overlapse import TraceAnalysis
from overlapse.traces.overlap import Union


def rows(analysis, *columns, table="collectives"):
    found = analysis.table(table)[list(columns)].astype(object)
    return [tuple(row) for row in found.where(found.notna(), None).to_numpy()]


@pytest.mark.parametrize(
    ("name", "count", "out", "collective", "factor"),
    [
        ("allreduce", 1000, 1000, "all_reduce", 1.5),
        ("allreduce_coalesced", 1000, 1000, "all_reduce", 1.5),
        ("_allgather_base", 250, 1000, "all_gather", 0.75),
        ("all_gather", 250, 250, "all_gather", 0.75),
        ("allgather_into_tensor_coalesced", 250, 1000, "all_gather", 0.75),
        ("reduce_scatter", 1000, 250, "reduce_scatter", 0.75),
        ("all_to_allv", 1000, 1000, "all_to_all", 0.75),
        ("broadcast", 1000, 1000, "broadcast", 1),
        ("reduce", 1000, 1000, "reduce", 1),
        ("gather", 250, 1000, "gather", 0.75),
        ("scatter", 1000, 250, "scatter", 0.75),
    ],
)
def test_sizes_and_bandwidths_are_those_of_nccl_tests(
    tmp_path, name, count, out, collective, factor
):
    ranks = [[call(10 - dur, dur, name, count, range(4), out=out)] for dur in (5, 4, 2, 9)]
    analysis = TraceAnalysis(write_job(tmp_path, *ranks))
    columns = "collective", "size_bytes", "time_us", "algbw_gb_s", "busbw_gb_s", "wait_us"
    assert rows(analysis, *columns, "last_rank") == [(collective, 4000, 2, 2, 2 * factor, 12, 2)]
    assert analysis.table("ranks")["caused_wait_us"].tolist() == [0, 0, 12, 0]


@pytest.mark.parametrize("numbered", [True, False])
def test_a_lost_call_shifts_nothing(tmp_path, numbered):
    calls = [
        call(1000 * n, dur, more={"Seq": n} if numbered else {})
        for n, dur in enumerate([100, 500, 300])
    ]
    analysis = TraceAnalysis(write_job(tmp_path, calls[:2], calls[1:]))
    assert rows(analysis, "time_us", "ranks_seen") == [(100, 1), (500, 2), (300, 1)]
    assert analysis.table("collectives")["busbw_gb_s"].isna().tolist() == [True, False, True]
    assert "2 of 3 calls were not recorded by all their ranks" in analysis.problems()[0]


@given(seed=st.integers(0, 2**32), skew_us=st.sampled_from([0, 300, 5000, 1e7]))
def test_calls_pair_up_despite_losses_and_different_clocks(tmp_path_factory, seed, skew_us):
    chance, ranks, expected, now = random.Random(seed), [[], [], []], [], 0
    offsets = [chance.uniform(-skew_us, skew_us) for _ in ranks]
    for _ in range(40):
        now += chance.uniform(900, 1400)
        count, times = chance.choice([10, 10, 20]), [chance.randrange(20, 800) for _ in ranks]
        seen = [rank for rank in range(3) if chance.random() > 0.1]
        for rank in seen:
            end = 1e8 + now + offsets[rank] + chance.uniform(-3, 3)
            ranks[rank].append(call(end - times[rank], times[rank], count=count, members=range(3)))
        expected += [(min(times[rank] for rank in seen), len(seen))] if seen else []
    analysis = TraceAnalysis(write_job(tmp_path_factory.getbasetemp() / "pairs", *ranks))
    assert sorted(rows(analysis, "time_us", "ranks_seen")) == sorted(expected)


def test_drifting_clocks_are_followed(tmp_path):
    starts = np.cumsum(np.random.default_rng(0).uniform(5e4, 1e5, 200)).tolist()
    ranks = [[call(start * rate, 30) for start in starts] for rate in (1, 1 + 2e-5)]
    analysis = TraceAnalysis(write_job(tmp_path, ranks[0], ranks[1][1:]))
    assert analysis.table("collectives")["ranks_seen"].tolist() == [1] + [2] * 199


def test_base_times_put_ranks_on_one_clock(tmp_path):
    bases = [1_790_000_000 * 10**9, 1_790_000_000 * 10**9 + 1_000_000]
    job = write_job(tmp_path, [call(0, 100), call(1000, 500)], [call(0, 400)], bases=bases)
    analysis = TraceAnalysis(job)
    assert rows(analysis, "time_us", "ranks_seen", "start_us") == [(100, 1, 0), (400, 2, 1000)]


@pytest.mark.parametrize("addressed", [True, False])
def test_a_transfer_between_two_members_shifts_nothing(tmp_path, addressed):
    members = range(3)
    send = call(0, 30, "send", members=members, more={"Dst Rank": 1} if addressed else {})
    recv = call(10, 20, "recv", members=members, more={"Src Rank": 0} if addressed else {})
    late = [call(200 - dur, dur, members=members) for dur in (100, 50, 120)]
    analysis = TraceAnalysis(write_job(tmp_path, [send, late[0]], [recv, late[1]], [late[2]]))
    assert rows(analysis, "collective", "ranks", "ranks_seen", "time_us", "last_rank") == [
        ("send_recv", 2, 2, 20, 1),
        ("all_reduce", 3, 3, 50, 1),
    ]


def test_a_sender_that_runs_ahead_keeps_its_order(tmp_path):
    sends = [call(100 * n, 50 + n, "send") for n in range(4)]
    receives = [call(210 + 100 * n, 60 + 5 * n, "recv") for n in range(4)]
    analysis = TraceAnalysis(write_job(tmp_path, sends, receives))
    pairs = analysis.table("calls").groupby("call")["time_us"].agg(list)
    assert pairs.tolist() == [[50, 60], [51, 65], [52, 70], [53, 75]]
    assert rows(analysis, "time_us", "wait_us") == [(60, 0), (65, 0), (70, 0), (75, 0)]


def test_groups_of_different_sizes_stay_apart(tmp_path):
    pairs = [
        call(0, 10, members=(r - r % 2, r - r % 2 + 1), group=str(1 + r // 2)) for r in range(4)
    ]
    ranks = [[pair, call(50, 20, members=range(4))] for pair in pairs]
    analysis = TraceAnalysis(write_job(tmp_path, *ranks))
    assert sorted(rows(analysis, "ranks", "count", table="summary")) == [(2, 2), (4, 1)]


def test_one_file_of_eight_gives_no_bandwidth_and_no_blame(tmp_path):
    analysis = TraceAnalysis(write_job(tmp_path, [call(0, 9, members=range(8))], world_size=8))
    columns = "ranks", "ranks_seen", "time_us", "busbw_gb_s", "wait_us", "last_rank"
    assert rows(analysis, *columns) == [(8, 1, 9, None, None, None)]
    assert "no PyTorch trace of rank 1-7 of 8" in analysis.problems()[0]


def test_coalesced_kernels_take_their_calls_from_the_host(tmp_path):
    def events(rank):
        peers = {"send": {"Dst Rank": 1 - rank}, "recv": {"Src Rank": 1 - rank}}
        counts = {"send": 100 + rank, "recv": 101 - rank}
        host = [(name, described(name, counts[name]) | peers[name]) for name in peers]
        host += [("allreduce", described(count=count)) for count in (5, 6)]
        starts = (0, 10, 100, 110)
        found = [
            event("cpu_op", "record_param_comms", ts, 5, 1, **args)
            for ts, (_, args) in zip(starts, host, strict=True)
        ]
        for link, ts in enumerate((20, 120)):
            found += [
                event("user_annotation", "nccl:coalesced", ts, 9, 1),
                event("cuda_runtime", "hipExtLaunchKernel", ts + 1, 2, "1", correlation=link),
                event("kernel", "rccl_main_kernel(x)", ts + 10, 40 + rank, correlation=link),
            ]
        return found

    analysis = TraceAnalysis(write_job(tmp_path, events(0), events(1)))
    assert rows(analysis, "collective", "size_bytes", "ranks_seen", "time_us") == [
        ("send_recv", 400, 2, 41),
        ("send_recv", 404, 2, 40),
        ("all_reduce", 44, 2, 40),
    ]
    assert analysis.table("ranks")["comm_us"].tolist() == [80, 82]


def test_a_call_that_runs_as_two_kernels_counts_once(tmp_path):
    parts = [call(12 * n, 10, more={"External id": 5, "correlation": n}) for n in range(2)]
    assert rows(TraceAnalysis(write_job(tmp_path, parts, parts)), "time_us") == [(22,)]


def test_copies_are_left_out_and_later_windows_are_kept(tmp_path):
    write_job(tmp_path, [call(0, 10)], [call(0, 10)])
    shutil.copy(tmp_path / "99.json", tmp_path / "copy.json")
    for rank in range(2):
        (tmp_path / f"later{rank}").write_text(json.dumps(document([call(9000, 7)], rank)))
    (tmp_path / "other").write_text(json.dumps(document([call(0, 1)], 5, world_size=8)))
    analysis = TraceAnalysis(tmp_path)
    assert rows(analysis, "time_us", "ranks_seen") == [(10, 2), (7, 2)]
    assert [problem.split(" is left out")[0] for problem in analysis.problems()] == [
        str(tmp_path / "copy.json"),
        str(tmp_path / "other"),
    ]


def test_inspector_matches_by_collective_and_number(tmp_path):
    first = [(0, 0, 9), (0, 3, 30), (0, 0, 8, "AllGather"), (0, 1, 6, "Send", 10, 2, 1)]
    second = [(1, 0, 4, "AllGather"), (1, 3, 20), (1, 1, 5, "Recv", 10, 2, 0)]
    for name, records in enumerate((first, second)):
        (tmp_path / str(name)).write_text("".join(inspector_line(*r) for r in records))
    analysis = TraceAnalysis(tmp_path)
    assert rows(analysis, "collective", "size_bytes", "time_us", "ranks_seen") == [
        ("all_reduce", 1000, 9, 1),
        ("all_reduce", 1000, 20, 2),
        ("all_gather", 2000, 4, 2),
        ("send_recv", 10, 5, 2),
    ]
    assert "show 2 collectives that no rank recorded" in analysis.problems()[0]
    assert analysis.table("ranks")[["overlap_pct", "exposed_us"]].isna().all(axis=None)


def test_inspector_transfers_stay_unpaired_after_a_loss(tmp_path):
    for rank, (name, numbers) in enumerate((("Send", (1, 3)), ("Recv", (1, 2)))):
        lines = [inspector_line(rank, sn, 5, name, peer=1 - rank) for sn in numbers]
        (tmp_path / name).write_text("".join(lines))
    assert TraceAnalysis(tmp_path).table("collectives")["ranks_seen"].tolist() == [1] * 4


def test_overlap_and_the_slowdown_beside_a_collective(tmp_path):
    alone = [compute(20 * n, 10) for n in range(3)]
    beside = [compute(100 + 20 * n, 15) for n in range(3)]
    others = [compute(170, 5, grid=(1, 1, 1)), event("gpu_memcpy", "Memcpy DtoD", 180, 10)]
    events = [*alone, *beside, *others, call(100, 100)]
    analysis = TraceAnalysis(write_job(tmp_path, events, events))
    assert rows(analysis, "comm_us", "overlap_pct", "exposed_us", table="ranks")[0] == (100, 50, 50)
    columns = "kernel", "count_alone", "count_beside", "slowdown", "extra_us"
    assert rows(analysis, *columns, table="slowdown") == [("gemm", 6, 6, 1.5, 30)]


SPANS = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 12)), max_size=8)


@given(SPANS, SPANS)
def test_unions_agree_with_counting(spans, probes):
    def arrays(pairs):
        start, length = np.array(pairs, float).reshape(-1, 2).T
        return start, start + length

    covered = {tick for start, length in spans for tick in range(start, start + length)}
    union = Union(*arrays(spans))
    assert union.total == len(covered)
    expected = [len(covered & set(range(start, start + length))) for start, length in probes]
    assert union.within(*arrays(probes)).tolist() == expected


def test_the_baseline_is_interpolated_and_never_extrapolated(tmp_path):
    calls = [call(1000 * n, 60, count=count) for n, count in enumerate((250, 500, 5000))]
    samples = [(1000, 10, "idle"), (4000, 40, "idle"), (1000, 99, "high"), (1000, 99, "high")]
    table = pd.DataFrame(samples, columns=["size_bytes", "time_us", "stress"])
    table.assign(collective="all_reduce", ranks=2).to_csv(tmp_path / "idle.csv", index=False)
    job = write_job(tmp_path / "job", calls, calls)
    found = TraceAnalysis(job, baseline=tmp_path / "idle.csv").table("baseline")
    assert found["slowdown"].tolist() == pytest.approx([6, 3, np.nan], nan_ok=True)
    assert found["basis"].tolist() == ["measured", "interpolated", "outside the baseline's sizes"]
