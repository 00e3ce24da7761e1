"""One look for every subcommand."""

import argparse
from collections.abc import Callable
from typing import Any


class Commands:
    def __init__(self, subparsers: Any) -> None:
        self._subparsers = subparsers

    def __call__(
        self,
        action: Callable[[argparse.Namespace], int],
        does: str,
        example: str,
        usage: str | None = None,
    ) -> argparse.ArgumentParser:
        """Add a subcommand named after its action. One with a `usage` takes `-- COMMAND`."""
        name = action.__name__.lstrip("_")
        added: argparse.ArgumentParser = self._subparsers.add_parser(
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
