"""Communication that is not a plain NCCL collective, and who waits for whom in it."""

import json
from pathlib import Path

import pytest
from test_trace_matching import rows

from made_traces import call, compute, inspector_line, shared, write_job
from overlapse import OverlapseError, TraceAnalysis
from overlapse.traces.readers.kernel_names import other_collective

CASES = Path(__file__).parents[1] / "data" / "cases"
OVERLAP = "comm_us", "overlap_pct", "compute_us"


def test_deepep_is_communication():
    analysis = TraceAnalysis(CASES / "moe-kernels")
    assert rows(analysis, *OVERLAP, table="ranks") == [(8000, 25, 6000)] * 2
    assert rows(analysis, "collective", "count", "total_us", table="summary") == [
        ("moe_combine", 4, 4000),
        ("moe_dispatch", 4, 3600),
        ("moe_notify", 4, 400),
    ]
    (problem,) = analysis.problems()
    assert "known only by their kernels' names" in problem


def test_custom_all_reduces_are_communication():
    analysis = TraceAnalysis(CASES / "custom-kernels")
    assert rows(analysis, *OVERLAP, "span_us", table="ranks") == [(1000, 0, 1500, 2500)] * 2
    assert rows(analysis, "collective", "count", table="summary") == [("all_reduce", 10)]


@pytest.mark.parametrize(
    ("kernel", "collective"),
    [
        ("void deep_ep::internode_ll::dispatch<true, 7168>(void*)", "moe_dispatch"),
        ("void deep_ep::intranode::cached_notify_combine<8>(void**)", "moe_notify"),
        ("void hybrid_ep::combine_kernel<hybrid_ep::warp_group<0, 0>>", "moe_combine"),
        ("void sglang::cross_device_reduce_2stage<half, 8>(int)", "all_reduce"),
        ("_ZN5aiter26cross_device_reduce_1stageIDF16bLi8EEEv", "all_reduce"),
        ("void tensorrt_llm::kernels::oneShotAllReduceKernel<half, 8>(Params)", "all_reduce"),
        ("void (anonymous namespace)::multimem_all_gather_kernel<16>(char*)", "all_gather"),
        ("c10d::symmetric_memory::barrier_kernel(unsigned int**, int)", "barrier"),
        ("void deep_ep::layout::get_dispatch_layout<256, 4, 8>(long const*)", ""),
        ("triton_poi_fused_all_reduce_mul_3", ""),
        ("void softmax<BlockAllReduce<float>>(float*)", ""),
        ("void at::native::vectorized_gather_kernel<16, long>(char*)", ""),
        ("void flash::flash_fwd_splitkv_combine_kernel<4>(Params)", ""),
        ("SmallReduceKernel", ""),
    ],
)
def test_kernels_are_told_by_their_names(kernel, collective):
    assert other_collective(kernel) == collective


def test_a_replay_spends_other_libraries_calls_as_compute(tmp_path):
    dispatch = compute(100, 50, "void deep_ep::intranode::dispatch<8>(int4*)")
    events = [compute(0, 100), dispatch, call(150, 20)]
    workload = TraceAnalysis(write_job(tmp_path, events, events)).workload()
    (program,) = workload.programs
    assert len(program.calls()) == 1 and sum(op.time_us for op in program.computes()) == 150


def test_a_jax_trace_is_named():
    with pytest.raises(OverlapseError, match="is a trace of JAX"):
        TraceAnalysis(CASES / "foreign-profile")


def test_nccl2_batches_are_sends_and_receives():
    analysis = TraceAnalysis(CASES / "nccl2")
    assert not analysis.problems()
    columns = "collective", "size_bytes", "count", "mean_time_us", "mean_busbw_gb_s"
    assert rows(analysis, *columns, table="summary") == [
        ("all_reduce", 4 << 20, 2, 200, pytest.approx(20.97, abs=0.01)),
        ("send_recv", 2 << 20, 2, 100, pytest.approx(20.97, abs=0.01)),
        ("send_recv", 1 << 20, 1, 80, pytest.approx(13.11, abs=0.01)),
    ]


def test_nccl2_shares_numbers_between_parts_and_swaps_a_gather_of_lists(tmp_path):
    events = [call(50 * n, 9, count=n, more={"Seq": 1, "External id": n}) for n in (1, 2)]
    events.append(call(200, 9, "all_gather", 2000, out=1000, more={"Seq": 2}))
    analysis = TraceAnalysis(write_job(tmp_path, events, events))
    assert rows(analysis, "size_bytes", "ranks_seen") == [(4, 2), (8, 2), (8000, 2)]
    assert not analysis.problems()


def batch(ts, dur, sends, receives):
    sizes = {"In split size": str(sends), "Out split size": str(receives), "Seq": 7}
    return call(ts, dur, "batch_op_issue", sum(sends), range(3), out=sum(receives), more=sizes)


def test_a_pipeline_without_peers_is_paired_by_timing(tmp_path):
    """The middle stage waits for the last, in a kernel that also receives from the first."""
    stages = [batch(0, 30, [10], [])], [batch(0, 540, [10], [10])], [batch(500, 40, [], [10])]
    analysis = TraceAnalysis(write_job(tmp_path, *stages))
    assert rows(analysis, "ranks_seen") == [(2,), (2,)]
    assert rows(analysis, "waited_us", "caused_wait_us", table="ranks") == [
        *((0, 0), (500, 0), (0, 500))
    ]
    assert rows(analysis, "time_us") == [(40,), (40,)]


def test_inspector_dumps_are_no_damage_and_their_drops_are_counted(tmp_path):
    analysis = TraceAnalysis(CASES / "inspector")
    assert not analysis.problems()
    columns = "size_bytes", "count", "mean_time_us"
    assert rows(analysis, *columns, table="summary") == [(16 << 20, 6, 215)]
    assert set(rows(analysis, "algorithm", "protocol")) == {("ring", "simple")}
    records = [json.loads(line) for line in next(CASES.glob("inspector/*/*.log")).open()]
    records[0]["dump_stats"]["coll_dropped_total"] = 2
    records[4]["dump_stats"] |= {"coll_dropped_total": 5, "p2p_dropped_total": 1}
    (tmp_path / "log").write_text("\n".join(map(json.dumps, records)))
    assert "Inspector dropped 6 calls" in TraceAnalysis(tmp_path).problems()[0]


WAITS = "time_us", "wait_us", "last_rank"


@pytest.mark.parametrize(
    ("name", "spans", "expected"),
    [
        ("broadcast", [(0, 5), (0, 100), (0, 100)], (100, 0, None)),  # The root leaves early.
        ("broadcast", [(900, 5), (0, 1000), (0, 1000)], (100, 1800, 0)),  # It is late.
        ("broadcast", [(0, 5), (0, 100), (900, 20)], (100, 0, None)),  # Nobody waits for a leaf.
        ("reduce", [(0, 1000), (0, 5), (900, 5)], (100, 900, 2)),
    ],
)
def test_leaving_a_one_way_call_early_is_not_coming_late(tmp_path, name, spans, expected):
    ranks = [[call(*span, name, members=range(3), more={"Seq": 1})] for span in spans]
    assert rows(TraceAnalysis(write_job(tmp_path, *ranks)), *WAITS) == [expected]


@pytest.mark.parametrize("skew_us", [0, 400])
def test_a_late_sender_is_found_whatever_the_clocks(tmp_path, skew_us):
    def events(shift, *transfer):
        together = [call(shift + 2000 * n, 1000, more={"Seq": n}) for n in range(1, 9)]
        return [call(shift + transfer[0], *transfer[1:]), *together]

    job = write_job(tmp_path, events(0, 900, 5, "send"), events(skew_us, 0, 1000, "recv"))
    assert rows(TraceAnalysis(job), *WAITS)[0] == (100, 900, 0)


def test_without_start_times_a_root_or_a_sender_is_not_blamed(tmp_path):
    for rank, (name, time_us) in enumerate((("Send", 5), ("Recv", 100))):
        lines = inspector_line(rank, 1, time_us, name, peer=1 - rank)
        (tmp_path / name).write_text(lines + inspector_line(rank, 0, time_us, "Broadcast"))
    assert rows(TraceAnalysis(tmp_path), *WAITS) == [(100, None, None)] * 2


def said(analysis):
    return " ".join(analysis.findings())


def test_a_straggler_is_not_named_from_some_of_the_ranks(tmp_path):
    def events(late_us):
        spans = [(late_us, 5000 - late_us), (6000, 100)]
        return [call(*span, members=range(4)) for span in spans]

    some = said(TraceAnalysis(write_job(tmp_path / "a", events(0), events(300), world_size=4)))
    assert "straggler is" not in some and "probably one without a trace (ranks 2-3)" in some
    some = said(TraceAnalysis(write_job(tmp_path / "b", events(0), events(4900), world_size=4)))
    assert "rank 1 keeps the others waiting" in some and "may also be one without" in some


def test_the_straggler_of_the_four_rank_capture():
    folder = shared("captures/nccl-2.30.7/kineto")
    assert "rank 2" in said(TraceAnalysis(folder))
    assert "one without a trace (ranks 2-3)" in said(TraceAnalysis(folder / "rank[01]*"))
