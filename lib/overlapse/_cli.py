"""The `overlapse` command. Each subcommand imports what it needs, so that --help is quick."""

import argparse
import signal
import sys
from collections.abc import Callable, Sequence

from overlapse._errors import LaunchError, OverlapseError
from overlapse._version import __version__
from overlapse.online._options import STRATEGIES, Effort


def _run(arguments: argparse.Namespace) -> int:
    from overlapse._runs import Run
    from overlapse.report._html import summary
    from overlapse.study._run import run_study

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    named = {"ranks": arguments.ranks, "nccl_library": arguments.nccl_library}
    folder = run_study(
        arguments.notebooks,
        preset=arguments.preset,
        parameters=dict(arguments.parameters) | {k: v for k, v in named.items() if v is not None},
        out=arguments.out,
        from_run=arguments.from_run,
    )
    print(f"\n{summary(Run(folder))}")
    return 0


def _tune(arguments: argparse.Namespace) -> int:
    from overlapse.study._tune import tune_command

    names = ("budget", "searches", "recheck", "strategy", "seed")
    effort = Effort(**{name: getattr(arguments, name) for name in names})
    status, _ = tune_command(
        arguments.command,
        effort,
        arguments.out,
        arguments.start,
        arguments.ranks_per_gpu,
        arguments.nccl_library,
    )
    return status


def _apply(arguments: argparse.Namespace) -> int:
    from overlapse.launch._attach import run_attached

    ended = run_attached(
        arguments.command,
        policy_file=arguments.policy,
        ranks_per_gpu=arguments.ranks_per_gpu,
        nccl_library=arguments.nccl_library,
    )
    if ended.status == 0 and not ended.joined:
        print(
            "overlapse: no process here called init_process_group, so nothing checked that all "
            "ranks hold this policy.",
            file=sys.stderr,
        )
    return ended.status


def _plugin(arguments: argparse.Namespace) -> int:
    from overlapse.tuner._build import plugin_path

    print(plugin_path())
    return 0


def _init(arguments: argparse.Namespace) -> int:
    from overlapse.study._notebooks import init

    folder = init(arguments.folder)
    print(f"Copied the notebooks to {folder}. There, `overlapse run` and `jupyter lab` use them.")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="overlapse", description="Measure NCCL beside compute, and tune it for step time."
    )
    parser.add_argument("--version", action="version", version=f"overlapse {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(
        action: Callable[[argparse.Namespace], int],
        does: str,
        example: str,
        usage: str | None = None,
    ) -> argparse.ArgumentParser:
        name = action.__name__.lstrip("_")
        added = commands.add_parser(
            name,
            help=does,
            description=f"{does[0].upper()}{does[1:]}.",
            epilog=f"example:\n  {example}",
            usage=usage and f"overlapse {name} {usage}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        added.set_defaults(action=action, name=name, takes_command=bool(usage))
        return added

    run = command(
        _run,
        "run the study, and leave a report and a policy",
        "overlapse run tuner -p size 25MiB -p products 2 --out runs/25mib",
    )
    run.add_argument(
        "notebooks",
        nargs="*",
        metavar="NOTEBOOK",
        help="baseline, contention, iteration-proxy, tuner (default: these four), evaluation, "
        "or an .ipynb",
    )
    run.add_argument(
        "--preset", choices=["quick", "full"], help="default: as in the notebooks, quick"
    )
    run.add_argument(
        "-p",
        "--parameter",
        dest="parameters",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "VALUE"),
        help="set a parameter in every notebook that has it",
    )
    run.add_argument("--ranks", metavar="N", help="default: one for each GPU, and at least two")
    run.add_argument("--nccl-library", metavar="FILE", help="a libnccl.so.2 in place of torch's")
    run.add_argument(
        "--out", metavar="DIR", help="default: new, under ./runs; a stopped run resumes"
    )
    run.add_argument(
        "--from", dest="from_run", metavar="RUN", help="redraw a run without measuring"
    )

    tune = command(
        _tune,
        "tune an unchanged training command while it trains",
        "overlapse tune --out runs/job -- torchrun --nproc-per-node 8 train.py",
        "[options] -- COMMAND",
    )
    tune.add_argument("--out", metavar="DIR", help="default: new, under ./runs")
    tune.add_argument("--start", metavar="POLICY", help="keep this policy if it beats the default")
    for name, unit, meaning in (
        ("budget", "STEPS", "the most steps for one search and its confirmation"),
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
    apply.add_argument("policy", metavar="POLICY", help="a policy.conf, or NVIDIA's CSV format")
    for job in (tune, apply):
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
    init = command(_init, "copy the notebooks out for editing", "overlapse init my-study")
    init.add_argument("folder", metavar="DIR")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    split = words.index("--") if "--" in words else len(words)
    parser = _parser()
    arguments, extra = parser.parse_known_args(words[:split] or ["--help"])
    arguments.command = words[split + 1 :]
    try:
        if arguments.takes_command and not arguments.command:
            raise OverlapseError(
                f"put the command after --, as in: overlapse {arguments.name} ... -- torchrun ..."
            )
        if extra := extra + ([] if arguments.takes_command else arguments.command):
            raise OverlapseError(
                f"unknown arguments: {' '.join(extra)}. See overlapse {arguments.name} --help."
            )
        status: int = arguments.action(arguments)
    except OverlapseError as error:
        print(f"overlapse: {error}", file=sys.stderr)
        return 1 if isinstance(error, LaunchError) else 2
    except KeyboardInterrupt:
        return 130
    return status
