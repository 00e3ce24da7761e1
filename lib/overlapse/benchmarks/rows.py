"""What every benchmark reader takes and returns, and the words that they share."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import pandas as pd

UNKNOWN = "unknown"
NO_TIME = "no valid time"
CUT_SHORT = "its last line is cut short, and is left out"
AMBIGUOUS = "ambiguous collective"

Count = Annotated[int, msgspec.Meta(ge=1, le=2**24)]  # Of ranks, nodes or GPUs.
Amount = Annotated[int, msgspec.Meta(ge=0, le=2**53)]  # Of bytes or elements.
JSON_FAULTS = (ValueError, OverflowError, RecursionError, msgspec.ValidationError)


class File(NamedTuple):
    path: Path
    text: str
    collective: str | None  # The one that the user named, for rows that could be of several.


@dataclass
class Reading:
    """Rows under the names of the `read` table's columns, and what the user should be told."""

    rows: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    table: pd.DataFrame | None = None  # In place of `rows`, for a format that can have millions.
    has_log: bool = False  # Whether the file also has lines that `read_nccl_log` takes.


Reader = Callable[[File], Reading | None]  # None if the file is not of its format.


def json_fault(error: Exception) -> str:
    """Why a benchmark's JSON cannot be used, in the file's own terms."""
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    if isinstance(error, json.JSONDecodeError):
        return f"its JSON is not valid near {error.doc[max(0, error.pos - 20) : error.pos + 20]!r}"
    return re.sub(r"Object missing required field `(\w+)`", r"it lacks '\1'", str(error))


def flaws(ranks: int | None, failed: object, *more: object) -> str:
    """The problems that any format can have, and then its own."""
    one_rank = ranks == 1 and "one rank: nothing was communicated"
    return problems(one_rank, failed and "failed validation", *more)


def problems(*found: object) -> str:
    """The `problem` cell, from the causes that apply."""
    return "; ".join(dict.fromkeys(cause for cause in found if isinstance(cause, str) and cause))
