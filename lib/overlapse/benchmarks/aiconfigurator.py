"""aiconfigurator's table of collectives, nccl_perf.txt.

Its collector divides the size that it gives nccl-tests by the element's bytes, so `message_size`
counts the whole buffer's elements. `latency` is in milliseconds, and of the run out of place.
"""

import numpy as np
import pandas as pd

from overlapse.benchmarks import columns
from overlapse.benchmarks.columns import unless_blank
from overlapse.benchmarks.rows import CUT_SHORT, File, Reading
from overlapse.core.collectives import COLLECTIVES, collective_named
from overlapse.core.delimited import Record, unguarded
from overlapse.core.dtypes import dtype_of
from overlapse.core.errors import NoResultError

_NEEDED = ("op_name", "nccl_dtype", "num_gpus", "message_size", "latency")


def read(file: File) -> Reading | None:
    sheet = columns.find(file.text, _NEEDED, ("device", "version"), count="message_size")
    if sheet is None:
        return None
    if not len(sheet):
        raise NoResultError("it is a table of aiconfigurator with a header and no row")
    element_bytes = sheet.each("nccl_dtype", lambda record, name: _element(record, name)[1])
    table = pd.DataFrame(
        {
            "collective": sheet.each("op_name", _collective),
            "ranks": sheet.wholes("num_gpus", 1),
            "dtype": sheet.each("nccl_dtype", lambda record, name: _element(record, name)[0]),
            "size_bytes": sheet.wholes("message_size") * element_bytes.astype(float),
            "in_place": False,
            "time_us": np.round(1e3 * sheet.numbers("latency"), 9),
        }
    )
    for theirs, ours in (("device", "gpu"), ("version", "nccl")):
        if theirs in sheet.cells:
            table[ours] = sheet.each(theirs, unless_blank(lambda r, n: unguarded(r.cells[n])))
    return Reading(notes=[CUT_SHORT] * sheet.cut_short, table=table)


def _collective(record: Record, name: str) -> str:
    if (collective := collective_named(record.cells[name])) is None:
        raise record.error(name, f"and must be one of {', '.join(COLLECTIVES)}")
    return collective


def _element(record: Record, name: str) -> tuple[str, int]:
    dtype, size = dtype_of(record.cells[name])
    if size is None:
        raise record.error(name, "and must be an element type, such as half or int8")
    return dtype, size
