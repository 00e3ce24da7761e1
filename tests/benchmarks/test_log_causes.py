"""`read` on the output of failing and slow jobs, and on tables as people paste them."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from overlapse import read_benchmarks, read_nccl_log
from overlapse.cli import main
from printed_runs import Printed

CASES = Path(__file__).parents[1] / "data" / "cases"
SOCKETS = ("Using network Socket", "Channel 00/0 : 0[0] -> 1[0] [send] via NET/Socket/0")
STAGED = "Channel 00/0 : 1[0] -> 0[0] [receive] via NET/IB/0"
SHARED_MEMORY = "Channel 00 : 0[0] -> 1[1] via SHM/direct/direct"
COMPLETION = "NET/IB: Got completion from peer 10.0.0.{}<{}> with status={} opcode=0 len={}"


def info(*messages, host="a1"):
    return "".join(f"{host}:7:7 [0] NCCL INFO {message}\n" for message in messages)


def warn(*messages, host="a1"):
    return "".join(f"\n{host}:7:9 [0] net.cc:12 NCCL WARN {message}\n" for message in messages)


def variable(name, value):
    return f"{name} set by environment to {value}."


@pytest.fixture
def saved(tmp_path):
    def saved(text):
        (tmp_path / "job.out").write_text(text)
        return tmp_path / "job.out"

    return saved


@pytest.mark.parametrize(
    ("case", "first", "later"),
    [
        ("socket-cause", "sockets on pod-0 and pod-1 (over eth0), because libibverbs.so", []),
        ("staged-network", "off for mlx5_0 and mlx5_1 on ib-1 and ib-2, so 2 of 2 one-way", []),
        ("tuner-idle", "aside on 2 of 2 ranks, because it is not available for g5.48xlarge", []),
        ("old-links", "Ranks 1 -> 2 and 3 -> 0", ["IPC (2 one-way pairs), SHM (2 one-way pairs)"]),
        (
            "watchdog",
            "Rank 2, on node node-a",
            ["Ranks 0, 1 and 3 timed out after 600 s", "2.20.5"],
        ),
        ("status-report", "Ranks 10 and 11, on node 192.0.2.32", ["up to number 2209"]),
        ("rccl-log", "2.20.5 (RCCL)", ["Transports P2P/IPC (4 one-way pairs)\n"]),
        ("nccl-log", "plugin Libfabric", ["Failed to initialize NET plugin", "20      ring"]),
        (
            "many-warnings",
            "on gpu-a09 got no answer from 192.0.2.61 (completion error 12)",
            ["(Recv) (14x) on gpu-a09\nWarning    NET/IB : Got async event : port error (1x) on"],
        ),
    ],
)
def test_a_log_leads_with_its_cause(capsys, case, first, later):
    assert main(["read", str(CASES / case / "*.[lt]*")]) == 0
    printed, complaints = capsys.readouterr()
    assert not complaints
    assert first in printed.splitlines()[0]
    assert [printed.count(text) for text in later] == [1] * len(later)


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("failed-benchmark", "Error while creating shared memory segment /dev/shm/nccl-Qa81xK"),
        ("failed-benchmark", "shared memory in /dev/shm on box-3"),
        ("untyped-rows", "MSCCL++"),
    ],
)
def test_a_file_with_no_result_says_why(capsys, case, cause):
    assert main(["read", str(CASES / case)]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "causes"),
    [
        (info(variable("NCCL_IB_DISABLE", 1), *SOCKETS), ["because NCCL_IB_DISABLE=1 is set"]),
        (info("NET/IB : No device found.", *SOCKETS), ["no active InfiniBand or RoCE adapter"]),
        (
            info(variable("NCCL_IB_HCA", "mlx4"), "NET/IB : No device found.", *SOCKETS),
            ["no active adapter matches NCCL_IB_HCA=mlx4"],
        ),
        (warn("NET/OFI aws-ofi-nccl initialization failed") + info(*SOCKETS), ["aws-ofi-nccl"]),
        (info("NET/OFI Selected Provider is tcp (found 1 nics)", STAGED), ["offered only TCP"]),
        (
            info(*SOCKETS) + info("Using network IB", host="b2"),
            ["different networks: Socket on a1, IB on b2", "sockets on a1. The log does not say"],
        ),
        (
            info("GPU Direct RDMA Disabled for GPU 1a000 / HCA 0 (distance 7 > 4)", STAGED),
            ["on a1, where an adapter is too far"],
        ),
        (info(variable("NCCL_NET_GDR_LEVEL", "LOC"), STAGED), ["NCCL_NET_GDR_LEVEL=LOC is set"]),
        (info(f"{STAGED}/GDRDMA") + info(STAGED, host="b2"), ["RDMA is off on b2,"]),
        (info(variable("NCCL_P2P_DISABLE", 1), SHARED_MEMORY), ["NCCL_P2P_DISABLE=1 is set"]),
        (
            info(
                variable("NCCL_TUNER_PLUGIN", "x.so"), "TUNER/Plugin: Using internal tuner plugin."
            ),
            ["could not load the tuner x.so on a1"],
        ),
        (
            info("Bootstrap : Using eth0:10.0.0.2<0>", host="b2")
            + warn(COMPLETION.format(2, 40, 5, 0), COMPLETION.format(2, 41, "RETRY(12)", 8)),
            ["on a1 got no answer from 10.0.0.2 (b2)"],
        ),
        (
            warn("socketProgress: Connection closed by remote peer b2<5>")
            + warn("Cuda failure 2 'out of memory'", host="b2"),
            ["ran out of GPU memory on b2"],
        ),
        (warn("socketProgress: Connection closed by remote peer b2<5>"), ["connection to b2."]),
        (
            "[rank0]: ncclRemoteError: A call failed.\n[rank0]: Last error:\n"
            "[rank0]: socketProgress: Connection closed by remote peer b2<5>\n"
            "[rank3]: torch.OutOfMemoryError: CUDA out of memory.\n",
            ["Rank 3 ended with torch.OutOfMemoryError: CUDA out of memory."],
        ),
        (
            "ncclInvalidUsage: Invalid usage.\nLast error:\nDuplicate GPU detected : rank 0\n",
            ["Two ranks chose the same GPU."],
        ),
        ("[rank1]: ncclSystemError: System call failed.\n", ["does not say why"]),
        (
            warn("Failed to open libibverbs.so[.1]", "Something new")
            + "a1: Test NCCL failure common.cu:9 'internal error'\n",
            ["first warning on a1 was: Something new"],
        ),
        (
            info("Using network IB") + "E1 api.py:8] failed (exitcode: -9) local_rank: 2 (pid: 8)",
            ["Local rank 2 ended with SIGKILL"],
        ),
        (warn("Cuda failure 1 'invalid argument'").replace("net.cc", "nvls.cc"), ["NVSwitch on"]),
        (info("group.cc:64 -> 1 [Async thread]"), ["failed on a1 (unhandled cuda error), and"]),
        (
            "b2: ncclSystemError: No.\nb2: Last error:\nb2: Bootstrap : no socket interface found",
            ["no network interface on b2"],
        ),
        ("[Rank 4] NCCL watchdog thread terminated with exception: CUDA error: x", ["Rank 4 end"]),
        # Nothing is wrong with these.
        (info("NET/IB : No device found.", SOCKETS[0], "comm 0x1 rank 0 nRanks 2 nNodes 1 x"), []),
        (info(f"{STAGED}/GDRDMA", "Channel 00/0 : 0[0] -> 1[0] [send] via NET/IB/0"), []),
        (warn("NET/IB : mlx5_0:1 Got async event : client reregistration"), []),
        (warn("socketPollConnect: connect to b2<5> returned refused, retrying (1/34)"), []),
    ],
)
def test_each_kind_of_cause(saved, text, causes):
    findings = read_nccl_log(saved(text)).findings()
    assert len(findings) == len(causes), findings
    assert all(cause in finding for cause, finding in zip(causes, findings, strict=True)), findings


@pytest.mark.parametrize(
    ("counts", "is_sound"),
    [((1, 2, 3), True), ((1, 2), False), ((1, 3, 2), False), ((1, 2, 4), False)],
    ids=["alike", "fewer", "reordered", "another size"],
)
def test_a_rank_whose_calls_differ_is_named(saved, capsys, counts, is_sound):
    call = (
        "AllReduce: opCount 0 sendbuff 0x1 recvbuff 0x1 count {} datatype 7 op 0 root 0 "
        "comm 0xa [nranks=4] stream (nil)"
    )
    text = "".join(
        info(
            f"comm 0xa rank {rank} nranks 4 cudaDev 0 busId 1 commId 0x5 - Init COMPLETE",
            *map(call.format, counts if rank == 2 else (1, 2, 3)),
            host=f"h{rank}",
        )
        for rank in range(4)
    )
    assert main(["read", str(saved(text))]) == 0
    assert capsys.readouterr().out.startswith("NCCL  " if is_sound else "Rank 2, on node h2")


def test_a_failure_comes_before_the_time_outs_that_it_caused(saved, capsys):
    text = warn("NET/IB : Got async event : port error") + (CASES / "watchdog/job.log").read_text()
    assert main(["read", str(saved(text))]) == 0
    failure, verdict, *_ = capsys.readouterr().out.split("\n\n")
    assert failure.startswith("A network adapter on a1 reported a fault")
    assert verdict.startswith("Rank 2")


def test_warnings_are_alike_whatever_their_peer_but_not_whatever_their_code(saved):
    text = warn(*(COMPLETION.format(n, n, 12, n) for n in range(30)), COMPLETION.format(1, 1, 4, 1))
    log = read_nccl_log(saved(warn(COMPLETION.format(7, 9, 12, 9), host="b2") + text))
    assert list(log.warnings.values()) == [31, 1]
    assert list(log.warning_hosts.values()) == [["a1", "b2"], ["a1"]]
    assert "from 10.0.0.7, " in log.findings()[0]


def test_messages_that_share_a_line_are_both_read(saved):
    log = read_nccl_log(saved(info("Using network IB").rstrip() + info(STAGED)))
    assert (log.network, list(log.transports["transport"])) == ("IB", ["NET/IB"])


def test_a_slow_benchmark_leads_with_its_cause_also_from_a_pipe(capsys):
    reader, writer = os.pipe()
    os.write(writer, (info("NET/IB : No device found.", *SOCKETS) + Printed().text()).encode())
    os.close(writer)
    assert main(["read", f"/dev/fd/{reader}"]) == 0
    os.close(reader)
    printed = capsys.readouterr().out
    assert printed.startswith(f"In /dev/fd/{reader}:\nNCCL fell back to TCP sockets on a1")
    assert "Bus bandwidth averages" in printed


def test_tables_of_other_programs_and_pasted_ones():
    def at(case, size, column):
        table = read_benchmarks(CASES / case).query("size_bytes == @size and not in_place")
        return list(table[column])

    assert at("side-by-side", 2**25, "time_us") == [261.7, 384.2]
    assert at("trimmed-runs", 2**29, "busbw_gb_s") == [225.86, 36.69]
    assert at("side-by-side", 2**25, "run") == at("trimmed-runs", 2**29, "run") == [1, 2]
    assert at("latency-table", 2**23, "time_us") == [51.95, 34.51]
    assert at("latency-table", 2**23, "busbw_gb_s")[0] == pytest.approx(282.6, abs=0.05)


def runs_of(path):
    return [
        (list(zip(r["size_bytes"], r["in_place"], r["time_us"], strict=True)), {*r["problem"]})
        for _, r in read_benchmarks(path).groupby("run")
    ]


@pytest.mark.parametrize("join", ["{:130} | {}", "{:130}{}", "{}\t{}"])
@pytest.mark.parametrize("ranks", [(2, 4), (4, 2)])
def test_whole_outputs_of_unequal_length_side_by_side(saved, join, ranks):
    runs = [Printed(ranks=ranks[0], layout="2.17"), Printed("all_gather", ranks[1], "2.17")]
    left, right = ([*run.lines(), "", ""][:14] for run in runs)
    text = "\n".join(map(join.format, left, right))
    assert runs_of(saved(text)) == [(run.expected, {""}) for run in runs]


def test_a_table_that_lost_its_line_ends(saved):
    assert runs_of(saved(" ".join(Printed().lines()))) == [(Printed().expected, {""})]


def test_cycles_are_one_run_and_a_spliced_run_is_two(saved):
    first = Printed()
    second = replace(first, slowness=2)
    cycles = [*first.lines()[:-2], *first.lines()[-6:]]
    assert runs_of(saved("\n".join(cycles))) == [(first.expected * 2, {""})]
    spliced = runs_of(saved("\n".join([*first.lines()[:-2], *second.lines()[-6:]])))
    assert [rows for rows, _ in spliced] == [first.expected, second.expected]


def test_mixed_rows_with_no_heading_are_dealt_to_their_runs(saved):
    rows = ("".join(Printed().pieces(size)) for size in (64, 128, 256, 64, 512, 128, 256, 512))
    table = read_benchmarks(saved("\n".join(rows)))
    assert list(table.groupby("run").size()) == [8, 8]
    assert table["problem"].str.contains("interleaved: 2 runs").all()
