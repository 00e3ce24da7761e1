"""A policy in words."""

import pytest

from overlapse.plugin.policy_file import parse_policy
from overlapse.plugin.settings import Setting, everywhere
from overlapse.tuner.describe import briefs, changes, in_a_line, policy_named

ROW = "allreduce,4194304,8388607,any,any,{},-1,-1,-1,-1,{}"
CALLS = "all-reduces of 4 MiB to 8 MiB"
FOUR = "allreduce,4194304,8388607,any,any,4,-1,-1"


def policy_of(*rows):
    return parse_policy("\n".join(rows).encode())


@pytest.mark.parametrize(
    ("rows", "sentences", "line"),
    [
        ([], "", "default"),
        ([FOUR], f"Use 4 channels for all {CALLS}.", "4 channels for every all-reduce"),
        (
            [ROW.format(-1, "last of 12"), FOUR],
            f"Use 4 channels for the first 11 of every 12 {CALLS}, which run beside compute. "
            "Leave the last one to NCCL.",
            "4 channels for every all-reduce but the last",
        ),
        (
            [ROW.format(32, "1 of 12"), FOUR],
            f"Use 4 channels for the last 11 of every 12 {CALLS}, which run beside compute. "
            "Use 32 channels for the first one.",
            "4 channels for every all-reduce but the first; 32 channels for the first all-reduce",
        ),
        (
            [ROW.format(-1, "2-3 of 12"), FOUR],
            f"Leave calls 2 to 3 of every 12 {CALLS} to NCCL. "
            f"Use 4 channels for the other {CALLS}.",
            "4 channels for every all-reduce but calls 2 to 3",
        ),
        (
            [ROW.format(8, "last of 12")],
            f"Use 8 channels for the last of every 12 {CALLS}.",
            "8 channels for the last all-reduce",
        ),
        (
            [ROW.format(4, "last of 12"), FOUR],
            f"Use 4 channels for all {CALLS}.",
            "4 channels for every all-reduce",
        ),
        ([ROW.format(-1, "last of 1")], "", "default"),  # It only marks the step's end.
        (
            ["knob,ddp_bucket_mb,400", "allgather,1024,-1,ring,ll,1,-1,-1"],
            "Reduce gradients in buckets of 400 MiB. Use the ring algorithm, the ll protocol and "
            "1 channel for all all-gathers of 1 KiB or more.",
            "ddp_bucket_mb=400; ring/ll on 1 channel for every all-gather",
        ),
        (["# bucket_bytes 3145728"], "Reduce gradients in buckets of 3 MiB.", "buckets of 3 MiB"),
    ],
)
def test_a_policy_is_told_in_sentences_and_in_a_line(rows, sentences, line):
    policy = policy_of(*rows)
    assert " ".join(changes(policy)) == sentences
    assert in_a_line(policy) == line
    assert policy_named(str(policy)) == policy


def test_policies_that_differ_only_in_size_are_told_apart():
    larger = policy_of("allreduce,8388608,16777215,any,any,4,-1,-1")
    names = map(str, (policy_of(FOUR), larger, everywhere(Setting(channels=2))))
    assert briefs(list(names)) == [
        ["4 channels for every all-reduce of 4 MiB to 8 MiB"],
        ["4 channels for every all-reduce of 8 MiB to 16 MiB"],
        ["2 channels for every call"],
    ]
