"""Parsing the command line, and turning errors into one message and an exit status."""

import argparse
import functools
import importlib
import sys
from collections.abc import Sequence

from overlapse.core.commands import Commands
from overlapse.core.errors import LaunchError, OverlapseError, missing_package, not_installed
from overlapse.core.version import __version__

_FEATURES = (
    "overlapse.study.command",
    "overlapse.tuner.command",
    "overlapse.benchmarks.command",
    "overlapse.capture.command",
    "overlapse.traces.command",
    "overlapse.hangs.command",
    "overlapse.comparing.command",
    "overlapse.hangs.watch.command",
    "overlapse.sampling.command",
    "overlapse.latency.command",
    "overlapse.doctor.command",
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="overlapse", description="Measure NCCL beside compute, and tune it for step time."
    )
    parser.add_argument("--version", action="version", version=f"overlapse {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for feature in _FEATURES:
        importlib.import_module(feature).add(Commands(commands))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    split = words.index("--") if "--" in words else len(words)
    parser = _parser()
    arguments, extra = parser.parse_known_args(words[:split] or ["--help"])
    arguments.command = words[split + 1 :]
    try:
        spared = any(getattr(arguments, n) is not None for n in arguments.in_place_of_command)
        if arguments.takes_command and not (arguments.command or spared):
            raise OverlapseError(
                f"put the command after --, as in: overlapse {arguments.name} ... -- torchrun ..."
            )
        if extra := extra + ([] if arguments.takes_command else arguments.command):
            raise OverlapseError(
                f"unknown arguments: {' '.join(extra)}. See overlapse {arguments.name} --help."
            )
        action = functools.partial(arguments.action, arguments)
        if arguments.takes_command:
            from overlapse.launch.signals import end_as_the_job

            action = functools.partial(end_as_the_job, action, own_process=argv is None)
        status: int = action()
    except OverlapseError as error:
        print(f"overlapse: {error}", file=sys.stderr)
        return 1 if isinstance(error, LaunchError) else 2
    except ModuleNotFoundError as error:
        if not (package := missing_package(error)):
            raise
        print(f"overlapse: {not_installed(package)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return status
