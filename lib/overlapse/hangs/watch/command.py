"""`watch`."""

import argparse

from overlapse.core.commands import Commands
from overlapse.hangs.watch.options import add_arguments


def _watch(arguments: argparse.Namespace) -> int:
    from overlapse.hangs.watch.wrap import watch

    names = ("stall_seconds", "kill", "out", "ranks_per_gpu", "nccl_library")
    return watch(arguments.command, **{n: getattr(arguments, n) for n in names}).exit_status


def add(command: Commands) -> None:
    watch = command(
        _watch,
        "run a command, and name the rank behind a hang",
        "overlapse watch --stall-seconds 120 -- torchrun --nproc-per-node 8 train.py",
        "[options] -- COMMAND",
    )
    add_arguments(watch)
    watch.add_argument(
        "--out", metavar="DIR", help="a hang's evidence goes to a new folder here (default: ./runs)"
    )
    watch.add_argument(
        "--ranks-per-gpu",
        type=int,
        metavar="N",
        help="let N ranks share one GPU (default: with one GPU, torchrun's --nproc-per-node)",
    )
    watch.add_argument("--nccl-library", metavar="FILE", help="a libnccl.so.2 in place of torch's")
