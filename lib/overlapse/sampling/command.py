"""`sample` and `merge`."""

import argparse
import signal
import sys
from pathlib import Path

from overlapse.core.collectives import format_size
from overlapse.core.commands import Commands
from overlapse.launch import cluster_options
from overlapse.launch.cluster_options import check_options, slurm_resources
from overlapse.sampling.parts import PartFiles


def _sample(arguments: argparse.Namespace) -> int:
    from overlapse.launch.slurm.jobs import requeue_when_warned
    from overlapse.sampling.sample import SampleParameters, run_sampling

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    given = vars(arguments)
    options = {n: given[n] for n in SampleParameters.names() if given.get(n) is not None}
    configs = [*arguments.configs, *arguments.config_path]
    check_options(arguments)
    if arguments.on == "slurm":
        from overlapse.sampling.slurm import sampling_on_slurm

        limits = {"nodes": 2, "gpus": 8} if arguments.plan else {}
        resources = slurm_resources(arguments, **limits)
        sampling_on_slurm(
            configs, options, resources, dry_run=arguments.dry_run, detach=arguments.detach
        )
        return 0
    requeue_when_warned(arguments.out or ".", "sampling_data/*.csv")
    try:
        sampled = run_sampling(configs, SampleParameters.of(options))
    except KeyboardInterrupt:
        print("Stopped. The same command resumes the sweep.", file=sys.stderr)
        raise
    for files, *_ in sampled:
        print(_summary(files))
    return 0


def _summary(files: PartFiles) -> str:
    account = files.account()
    planned, skipped, details = account.planned, account.skipped, account.rows
    sizes = f"{len(planned - skipped)} sizes"
    rest = f"; {len(skipped)} do not fit in memory" if skipped else ""
    if (outcome := account.outcome) is None:
        return f"{files.table}: {sizes}{rest}"
    lines = [
        f"{files.table}: {len(planned & files.times().keys())} of {sizes}{rest}",
        f"  Estimated mean error at the others: {outcome.error_pct:.1f}%",
    ]
    if not outcome.reached:
        lines[-1] += (
            f", above the {outcome.max_error_pct:g}% asked for. Raise --max-sizes to go on, "
            "or start again with more --iterations if the timings are noisy."
        )
    for *shapes, factor in outcome.switches:
        before, after = (
            format_size(details[shape]["size_bytes"]) if shape in details else f"{shape} elements"
            for shape in shapes
        )
        lines.append(f"  Switch between {before} and {after}: the time steps by {factor - 1:+.0%}")
    return "\n".join(lines)


def _merge(arguments: argparse.Namespace) -> int:
    from overlapse.sampling.merge import merge_and_print

    merge_and_print(Path(arguments.folder), arguments.out, arguments.partial)
    return 0


def add(command: Commands) -> None:
    sample = command(
        _sample,
        "time a collective over many sizes, for a latency model",
        "overlapse sample allreduce --dtype bf16 --parts 4 --part 1",
    )
    flag = sample.add_argument
    flag(
        "configs",
        nargs="*",
        metavar="CONFIG",
        help="a YAML file, or allreduce, allreduce_large, allgather_large, "
        "reducescatter_large or p2p",
    )
    flag("--config_path", action="append", default=[], metavar="CONFIG", help="the same as CONFIG")
    flag("--dtype", "--precision", metavar="fp16|bf16|fp32", help="default: fp16")
    flag("--adaptive", action="store_true", help="time only the sizes that a model most needs")
    flag("--max-error-pct", metavar="P", help="with --adaptive, stop at this error (default: 2)")
    flag("--max-sizes", metavar="N", help="with --adaptive, stop at this many (default: 32)")
    flag("--parts", metavar="N", help="split the sizes among N runs")
    flag("--part", metavar="I", help="which of them this is (default: 1, the first)")
    flag("--plan", action="store_true", help="1x2, 1x4, 1x8, 2x1, 2x2 and 2x4, as far as possible")
    flag("--timer", metavar="fast|profiler", help="default: fast")
    flag("--warmup", metavar="N", help="untimed calls before each size")
    flag(
        "--iterations", metavar="N", help="timed calls of each size (default: the config's active)"
    )
    flag("--out", metavar="DIR", help="where sampling_data and sampling_log go (default: here)")
    flag("--ranks", metavar="N", help="default: one for each GPU, and at least two")
    flag("--backend", metavar="nccl|gloo", help="default: NCCL if there is a GPU")
    flag("--nccl-library", metavar="FILE", help="a libnccl.so.2 in place of torch's")
    cluster_options.add_options(sample, "slurm")

    merge = command(
        _merge,
        "join the parts of sweeps into a regressor folder",
        "overlapse merge . --out regressors/MyCluster/nccl",
    )
    merge.add_argument("folder", metavar="DIR", help="sampling_data, or the folder that holds it")
    merge.add_argument("--out", metavar="DIR", help="default: regressors/nccl beside sampling_data")
    merge.add_argument("--partial", action="store_true", help="also write tables that have gaps")
