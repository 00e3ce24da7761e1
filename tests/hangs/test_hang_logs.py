"""`overlapse hang` on a job's output, NCCL's debug log and NCCL's status report."""

import json
from pathlib import Path

import pytest
from made_dumps import mesh, save

from overlapse import HangAnalysis

CASES = Path(__file__).parents[1] / "data" / "cases"
STATUS = (CASES / "status-report" / "status.txt").read_text()
SECOND_LINES = {
    "2.1": "",
    "2.4": "[PG {group} Rank {place}] Exception (either an error or timeout) detected by watchdog "
    "at work: {n}, last enqueued NCCL work: {n}, last completed NCCL work: {done}.",
    "2.11": "[PG ID {group} PG GUID {group}(tp) Rank {place}]  failure detected by watchdog at "
    "work sequence id: {n} PG status: last enqueued work: {n}, last started work: -1, "
    "last completed work: {done}",
}


@pytest.fixture
def hang_of(tmp_path):
    def analyse(*texts):
        for number, text in enumerate(texts):
            (tmp_path / f"part{number}.log").write_text(text)
        return HangAnalysis([tmp_path / f"part{number}.log" for number in range(len(texts))])

    return analyse


def named(hang):
    return hang.culprits, hang.suspects


def timeout(rank, n=7, operation="ALLREDUCE", size=64, group=0, place=None, torch="2.11"):
    place = rank if place is None else place
    start = "[E ProcessGroupNCCL.cpp:475] " if torch == "2.1" else f"[rank{rank}]:[E314 09:41:12] "
    sizes = "" if torch == "2.1" else f"NumelIn={size}, NumelOut={size}, "
    return (
        f"{start}[Rank {place}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={n}, "
        f"OpType={operation}, {sizes}Timeout(ms)=600000) ran for 600029 milliseconds before timing "
        f"out.\n{start}{SECOND_LINES[torch].format(group=group, place=place, n=n, done=n - 1)}\n"
    )


def test_the_watchdog_case():
    hang = HangAnalysis(CASES / "watchdog" / "job.log")
    assert named(hang) == ([], [2])
    first, second = hang.findings()[:2]
    assert first.startswith("Rank 2, on node node-a, is the one to look at: it reported nothing")
    assert second.startswith(
        "Ranks 0, 1 and 3 timed out after 600 s in all-reduce number 4127 (6,553,600 elements)"
    )


@pytest.mark.parametrize("torch", SECOND_LINES)
def test_each_versions_lines(hang_of, torch):
    text = "".join(timeout(rank, torch=torch) for rank in (3, 0, 1))
    assert named(hang_of(text + text)) == ([], [2])
    labelled = "".join(f" 0: \x1b[36m{line}\x1b[0m\r\n" for line in text.splitlines())
    assert named(hang_of(labelled)) == ([], [2])


def test_a_rank_that_timed_out_in_another_group_only_waits(hang_of):
    text = timeout(0) + timeout(1) + timeout(3, n=90, group=2, place=1)
    text += "[rank3]:[E314] Stack trace of the failed collective: \n"
    text += "#0 all_reduce from /env/torch/distributed/distributed_c10d.py:3174\n"
    text += "#1 forward from /job/model.py:12\n"
    hang = hang_of(text)
    assert named(hang) == ([], [2])
    assert hang.table("ranks")["script_line"][3] == "/job/model.py:12 in forward"


def test_timeouts_that_differ_and_that_agree(hang_of):
    usual = timeout(0) + timeout(1) + timeout(3)
    assert named(hang_of(usual + timeout(2, size=65))) == ([2], [])
    assert named(hang_of(usual + timeout(2, operation="_ALLGATHER_BASE"))) == ([2], [])
    assert named(hang_of(usual + timeout(2, n=6))) == ([], [2])
    assert "No rank is to blame" in repr(hang_of(usual + timeout(2, size=2**64 - 1)))
    transfers = timeout(0, 4, "SEND") + timeout(1, 9, "COALESCED") + timeout(2, 3, "RECV")
    assert named(hang_of(transfers)) == ([], [])


def test_a_copy_of_the_default_group_has_all_ranks(hang_of):
    usual = "".join(timeout(rank, group=1) for rank in (0, 1, 3))
    assert "No rank is to blame" in repr(hang_of(usual + timeout(2, group=1)))
    assert named(hang_of(usual + timeout(2, n=8, group=1))) == ([], [2])


def test_a_line_that_is_cut_or_wrapped_makes_no_mismatch(hang_of):
    usual, last = timeout(0) + timeout(1), timeout(2)
    for end in range(last.index("SeqNum"), last.index("ran for")):
        assert hang_of(f"{usual}{last[:end]}\n{last[end:]}").culprits == []


def test_a_rank_that_is_told_to_dump_says_how_far_it_got(hang_of):
    told = (
        "[rank2]:[E703] [PG ID 0 PG GUID 0(default_pg) Rank 2] Received a dump signal due to a "
        "collective timeout from  rank 0 and we will try our best to dump the debug info. "
        "Last enqueued NCCL work: 6, last completed NCCL work: 6.This is most likely caused by\n"
        "[rank2]:[E703] Could not acquire GIL within 300 ms on exit, possible GIL induced hang\n"
    )
    hang = hang_of(timeout(0) + timeout(1) + told)
    assert named(hang) == ([2], [])
    assert "Rank 2 had a thread that would not release the GIL." in hang.findings()
    assert named(hang_of(timeout(0) + timeout(1, group=1, place=0) + told)) == ([], [2])


def test_a_rank_that_died_is_at_fault_and_those_that_followed_are_not(hang_of):
    raised = (
        "[rank2]: Traceback (most recent call last):\n"
        '[rank2]:   File "/job/train.py", line 31, in main\n'
        "[rank2]: ValueError: bad batch\n"
        "[rank1]: RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer\n"
    )
    hang = hang_of(raised + timeout(0))
    assert named(hang) == ([2], [])
    assert "raised `ValueError: bad batch`" in repr(hang)
    assert "It is at /job/train.py:31 in main." in repr(hang)

    summary = (
        "  host      : node7\n  rank      : {0} (local_rank: {0})\n  exitcode  : {1} (pid: 5)\n"
    )
    ends = timeout(0) + summary.format(0, -6) + summary.format(1, -9)
    assert "Rank 1, on node node7, is at fault: it was killed by SIGKILL" in repr(hang_of(ends))
    assert (
        hang_of("Unable to shutdown process 5 via 15, forcefully exiting via 9\n" + ends).culprits
        == []
    )


def test_only_the_last_start_of_a_restarted_job_counts(hang_of):
    first = timeout(0) + timeout(1) + timeout(3) + "E0314 failed (exitcode: -6) local_rank: 0\n"
    hang = hang_of(first + "".join(timeout(rank, n=500) for rank in (2, 0, 3)))
    assert named(hang) == ([], [1])
    assert "several starts" in hang.limits()[0]


def test_a_log_fills_in_for_a_missing_dump(tmp_path):
    job = mesh(1, 4)
    dumps = job.with_program(1, job.programs[1][:5]).dumps()
    save([dumps[0], None, dumps[2], None], tmp_path)
    assert named(HangAnalysis(tmp_path)) == ([], [1, 3])
    (tmp_path / "job.log").write_text(timeout(3, n=2, size=1))
    assert named(HangAnalysis(tmp_path)) == ([], [1])


def nccl_log(rank, calls, size=4):
    start = f"node{rank // 2}:{100 + rank}:{100 + rank} [0] NCCL INFO"
    lines = [f"{start} comm 0x{rank}a rank {rank} nranks {size} commId 0xbeef - Init COMPLETE"]
    lines += [
        f"{start} {name}: opCount {n:x} sendbuff 0x1 recvbuff 0x1 count 64 datatype {dtype} op 0 "
        f"root {root} comm 0x{rank}a [nranks={size}] stream 0x2"
        for n, (name, dtype, root) in enumerate(calls)
    ]
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize(
    ("last", "verdicts", "words"),
    [
        ([("Broadcast", 7, 0)], ([], []), "No hang shows"),
        ([], ([], [2]), "is behind, having launched up to number 3"),
        ([("AllGather", 7, 0)], ([2], []), "Rank 2, on node node1, is at fault: it called all-g"),
        ([("Broadcast", 9, 0)], ([2], []), "(64 bf16 elements, root 0) as call number 4"),
        ([("Broadcast", 7, 2)], ([2], []), "root 2"),
    ],
)
def test_ranks_whose_logged_calls_differ(hang_of, last, verdicts, words):
    start = [("AllReduce", 7, 0)] * 3
    logs = [nccl_log(r, start + (last if r == 2 else [("Broadcast", 7, 0)])) for r in range(4)]
    for hang in (hang_of(*logs), hang_of("".join(logs))):
        assert named(hang) == verdicts
        assert words in repr(hang)


def test_calls_without_the_start_of_their_log_are_not_compared(hang_of):
    logs = [nccl_log(rank, [("AllReduce", 7, 0)] * (2 + rank)) for rank in range(2)]
    hang = hang_of(*(log.partition("\n")[2] for log in logs))
    assert named(hang) == ([], [])
    assert "were not compared" in hang.limits()[0]


def test_the_status_report_case(hang_of):
    hang = hang_of(STATUS)
    assert named(hang) == ([], [10, 11])
    assert hang.findings()[0].startswith(
        "Ranks 10 and 11, on node 192.0.2.32, are the ones to look at: each is behind, having "
        "launched up to number 2209, while the other 14 have launched all-reduce number 2210"
    )
    assert named(hang_of(STATUS, STATUS)) == ([10, 11], [])
    assert not hang_of(STATUS + STATUS.replace("22", "23")).hung
    assert named(hang_of(STATUS[STATUS.index("#0-0") :])) == ([], [10, 11])


def test_where_most_are_behind_the_few_ahead_are_suspects_too(hang_of):
    ahead = STATUS.replace("2209", "2211")
    hang = hang_of(ahead, ahead)
    assert hang.culprits == []
    assert "Ranks 10 and 11" in hang.findings()[0]


def test_a_status_report_with_a_lost_process(hang_of):
    process = "process 51872 on node 192.0.2.32"
    lost = STATUS[: STATUS.index("#0-0")] + (
        "#0-0 (5b1e07c3a94d2f68) INCOMPLETE\n  Missing communicator data from 1 rank\n"
        f"  Rank 10 -- GPU 2 managed by {process}\n"
    )
    assert named(hang_of(lost)) == ([], [10])
    dead = f"\nDEAD\n  1 job process is considered dead\n  {process.capitalize()} managing GPU 2\n"
    assert named(hang_of(lost + dead)) == ([10], [])


def test_ranks_of_a_smaller_communicator_are_not_taken_for_global_ones(hang_of):
    hang = hang_of(STATUS.replace("16       16\n", "32       32\n"))
    assert named(hang) == ([], [])
    assert "rank 10 (process 51872 on node 192.0.2.32)" in hang.findings()[0]


def test_a_json_status_report_is_followed_across_communicators(hang_of):
    def communicator(name, counts):
        ranks = [
            {
                "rank": place,
                "host": "10.0.0.1",
                "pid": 100 + rank,
                "collective_counts": {"AllReduce": n},
            }
            for place, (rank, n) in enumerate(counts.items())
        ]
        return {"hash": name, "size": len(ranks), "ranks": ranks, "missing_ranks": []}

    found = [communicator("0x1", {0: 5, 1: 5, 2: 4, 3: 4}), communicator("0x2", {2: 9, 3: 8})]
    report = {"nccl_version": "2.29.1", "communicators_count": 2, "communicators": found}
    assert named(hang_of("OK\n" + json.dumps(report, indent=2))) == ([], [3])
