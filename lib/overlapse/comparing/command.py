"""`compare`."""

import argparse
import contextlib
import json
import sys
import textwrap

from overlapse.core.commands import Commands, inert, show
from overlapse.core.errors import OverlapseError


def _compare(arguments: argparse.Namespace) -> int:
    from overlapse.comparing.step_comparison import StepComparison, compare
    from overlapse.results.csv_export import csv_text

    only = dict(map(_condition, arguments.only))
    found = compare(arguments.before, arguments.after, collective=arguments.collective, only=only)
    of_steps = isinstance(found, StepComparison)
    saved = [f"Report: {found.save(arguments.out)}/comparison.html"] if arguments.out else []
    for problem in found.problems() if isinstance(found, StepComparison) else ():
        print(f"overlapse: warning: {inert(problem)}", file=sys.stderr)
    if arguments.csv:
        show(csv_text(found.table("changes" if of_steps else "differences")))
        return 0
    limits = [f"Note: {limit}" for limit in found.limits()[1:2]]
    texts = [*found.findings(), *limits, f"Measured on: {found.hardware}"]
    wrapped = [textwrap.fill(t, 100, break_long_words=False, break_on_hyphens=False) for t in texts]
    show(inert("\n\n".join([*wrapped, *saved])))
    return 0


def _condition(text: str) -> tuple[str, object]:
    column, equals, value = text.partition("=")
    if not equals:
        raise OverlapseError(f"--only takes COLUMN=VALUE, as in setting=default, and not {text!r}")
    with contextlib.suppress(ValueError):
        return column, json.loads(value.lower())
    return column, value


def add(command: Commands) -> None:
    compare = command(
        _compare,
        "say whether a change made the step faster, and what accounts for it",
        "overlapse compare runs/before runs/after --out compared",
    )
    compare.add_argument(
        "before",
        metavar="BEFORE",
        help="traces, a profile, a tuned job, a benchmark or a study run; for repeated launches, "
        "a quoted pattern such as 'runs/old-*'",
    )
    compare.add_argument("after", metavar="AFTER", help="the same, after the change")
    compare.add_argument("--csv", action="store_true", help="print only CSV")
    compare.add_argument("--out", metavar="DIR", help="also write tables and figures there")
    compare.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="COLUMN=VALUE",
        help="of benchmarks, keep only such rows; may be repeated",
    )
    compare.add_argument(
        "--collective", metavar="C", help="the collective of benchmarks that do not name theirs"
    )
