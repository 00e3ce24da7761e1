"""`tune`, `apply` and `plugin`."""

import argparse
import dataclasses

from overlapse.core.commands import Commands
from overlapse.core.errors import say
from overlapse.hangs.watch.options import add_arguments, watch_of
from overlapse.tuner.options import STRATEGIES, Effort


def _tune(arguments: argparse.Namespace) -> int:
    from overlapse.tuner.tune import tune_command

    effort = Effort(**{f.name: getattr(arguments, f.name) for f in dataclasses.fields(Effort)})
    status, _ = tune_command(
        arguments.command,
        effort,
        watch_of(arguments),
        arguments.out,
        arguments.start,
        arguments.resume,
        arguments.ranks_per_gpu,
        arguments.nccl_library,
    )
    return status


def _apply(arguments: argparse.Namespace) -> int:
    from overlapse.tuner.attach import run_attached

    ended = run_attached(
        arguments.command,
        policy_file=arguments.policy,
        watch=watch_of(arguments),
        ranks_per_gpu=arguments.ranks_per_gpu,
        nccl_library=arguments.nccl_library,
    )
    if ended.status == 0 and not ended.joined:
        say(
            "no process here called init_process_group, so nothing checked that all ranks hold "
            "this policy."
        )
    return ended.status


def _plugin(arguments: argparse.Namespace) -> int:
    from overlapse.plugin.build import plugin_path

    print(plugin_path())
    return 0


def add(command: Commands) -> None:
    tune = command(
        _tune,
        "tune an unchanged training command while it trains",
        "overlapse tune --out runs/job -- torchrun --nproc-per-node 8 train.py",
        "[options] -- COMMAND",
    )
    tune.add_argument("--out", metavar="DIR", help="default: new, under ./runs")
    tune.add_argument("--start", metavar="POLICY", help="keep this policy if it beats the default")
    tune.add_argument("--resume", action="store_true", help="go on with the job in --out, if any")
    tune.add_argument(
        "--channels-only", action="store_true", help="try no other algorithm or protocol"
    )
    tune.add_argument(
        "--reduce-once",
        action="store_true",
        help="with gradient accumulation, allow reducing gradients once a step",
    )
    tune.add_argument(
        "--skip",
        type=lambda names: tuple(names.split(",")),
        default=(),
        metavar="KNOB,...",
        help="leave these knobs of PyTorch's alone",
    )
    tune.add_argument(
        "--no-probe",
        dest="probe",
        action="store_false",
        help="do not probe NCCL's launch-time variables before the job",
    )
    tune.add_argument(
        "--budget",
        type=int,
        metavar="STEPS",
        help="the most steps for one search and its confirmation (default: by the step time)",
    )
    for name, unit, meaning in (
        ("searches", "N", "the most searches; a change of workload starts another"),
        ("recheck", "STEPS", "steps between re-checks of an adopted policy; 0 is never"),
        ("seed", "N", "for the order of trials"),
    ):
        default = getattr(Effort, name)
        tune.add_argument(
            f"--{name}",
            type=int,
            default=default,
            metavar=unit,
            help=f"{meaning} (default: {default})",
        )
    tune.add_argument(
        "--strategy", choices=STRATEGIES, default=Effort.strategy, help="default: %(default)s"
    )

    apply = command(
        _apply,
        "run a command under a saved policy",
        "overlapse apply policy.conf -- torchrun --nproc-per-node 8 train.py",
        "[options] POLICY -- COMMAND",
    )
    apply.add_argument(
        "policy", metavar="POLICY", help="a policy.conf, its run folder, or NVIDIA's CSV format"
    )
    for job in (tune, apply):
        add_arguments(job)
        job.add_argument(
            "--ranks-per-gpu",
            type=int,
            metavar="N",
            help="let N ranks share one GPU (default: with one GPU, torchrun's --nproc-per-node)",
        )
        job.add_argument(
            "--nccl-library", metavar="FILE", help="a libnccl.so.2 in place of torch's"
        )

    command(
        _plugin,
        "print the path of the tuner plugin, building it on first use",
        'export NCCL_TUNER_PLUGIN="$(overlapse plugin)" NCCL_TUNER_CONFIG_FILE=$PWD/policy.conf',
    )
