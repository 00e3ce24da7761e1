"""The baseline of the recorded study, `example`, which ships as raw samples without its CSVs."""

import pandas as pd

from overlapse.benchmarks.rows import Reading
from overlapse.core.collectives import IN_PLACE
from overlapse.core.files import read_lines
from overlapse.core.machine import Machine
from overlapse.core.runs import EXAMPLE, Run

SAMPLES = Run(EXAMPLE).packed_samples_file("baseline")


def read() -> Reading:
    entry = Run(EXAMPLE).parts()["baseline"]
    machine = Machine.from_json(entry["machine"])
    blocks = [r["rows"] for r in read_lines(SAMPLES) if r["key"].startswith("block ")]
    table = pd.DataFrame({"block": n, **row} for n, rows in enumerate(blocks, 1) for row in rows)
    return Reading(
        table=table.assign(
            ranks=machine.ranks,
            nodes=machine.nodes,
            dtype=entry["parameters"]["dtype"],
            in_place=table["collective"].isin(IN_PLACE),
            gpu=machine.device_name,
            device_name=machine.device_name,
            hardware=machine.label,
        )
    )
