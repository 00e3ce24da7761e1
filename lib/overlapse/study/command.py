"""`run` and `init`."""

import argparse
import importlib.util
import signal

from overlapse.core.commands import Commands
from overlapse.core.errors import OverlapseError, not_installed
from overlapse.launch import cluster_options


def _run(arguments: argparse.Namespace) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    cluster_options.check_options(arguments)
    named = {"ranks": arguments.ranks, "nccl_library": arguments.nccl_library}
    parameters = dict(arguments.parameters) | {k: v for k, v in named.items() if v is not None}
    out, from_run = parameters.pop("out", arguments.out), arguments.from_run
    from_run = parameters.pop("from_run", from_run)
    if arguments.on == "local":
        _run_here(arguments, parameters, out, from_run)
    elif from_run is not None:
        raise OverlapseError("redrawing a run measures nothing: leave out --on")
    elif arguments.on == "modal":
        _run_on_modal(arguments, parameters, out)
    else:
        from overlapse.study.run import study_on_slurm

        study = (arguments.notebooks, arguments.preset, parameters, out)
        resources = cluster_options.slurm_resources(arguments)
        study_on_slurm(*study, resources, dry_run=arguments.dry_run, detach=arguments.detach)
    return 0


def _run_here(
    arguments: argparse.Namespace, parameters: dict[str, str], out: str | None, from_run: str | None
) -> None:
    from overlapse.launch.slurm.jobs import requeue_when_warned

    requeue_when_warned(out, "*/samples.jsonl")  # Before the slow imports, as a warning may come.
    from overlapse.core.runs import Run
    from overlapse.results.report import summary
    from overlapse.study.run import run_study

    folder = run_study(
        arguments.notebooks,
        preset=arguments.preset,
        parameters=parameters,
        out=out,
        from_run=from_run,
    )
    print(f"\n{summary(Run(folder))}")


def _run_on_modal(
    arguments: argparse.Namespace, parameters: dict[str, str], out: str | None
) -> None:
    from overlapse.results.report import summary
    from overlapse.study.on_modal import study_on_modal
    from overlapse.study.run import measuring_plan

    rental = cluster_options.modal_rental(arguments)
    plan = measuring_plan(arguments.notebooks, arguments.preset, parameters)
    if run := study_on_modal(plan, out, rental, dry_run=arguments.dry_run, detach=arguments.detach):
        print(f"\n{summary(run)}")


def _init(arguments: argparse.Namespace) -> int:
    from overlapse.study.notebooks import init

    folder = init(arguments.folder)
    print(f"Copied the notebooks to {folder}. There, `overlapse run` and `jupyter lab` use them.")
    if not importlib.util.find_spec("jupyterlab"):
        print(f"Note: {not_installed('jupyterlab')}")
    return 0


def add(command: Commands) -> None:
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
        "collectives-tour, regressors, or an .ipynb",
    )
    run.add_argument(
        "--preset",
        choices=["quick", "full"],
        help="read this file of each params/ folder (default: none, but the notebooks' own values, "
        "which ship as quick's)",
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
        "--from",
        dest="from_run",
        metavar="RUN",
        help="redraw a run without measuring, into --out, which may be RUN itself; "
        "`example` is recorded: the study on an H200, the evaluation and the tour on CPUs",
    )
    cluster_options.add_options(run, "slurm", "modal")

    init = command(_init, "copy the notebooks out for editing", "overlapse init my-study")
    init.add_argument("folder", metavar="DIR")
