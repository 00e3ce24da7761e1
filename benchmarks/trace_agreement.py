"""Compute and idle time by overlapse and by HolisticTraceAnalysis (HTA), on the same traces.

    python benchmarks/trace_agreement.py FOLDER ... --peer-python PYTHON_WITH_HTA

It prints the largest difference of a rank, in points. `as reported` takes our share of the steps.
`same span` takes it of the time from a rank's first kernel to its last, as HTA does.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd

from overlapse import TraceAnalysis

HTA = """
import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1], include_last_profiler_step=True)
analysis.get_temporal_breakdown(visualize=False).to_csv(sys.argv[2])
"""


def differences(folder: Path, python: str) -> dict[str, float]:
    with tempfile.NamedTemporaryFile() as file:
        subprocess.run([python, "-c", HTA, folder, file.name], check=True, capture_output=True)
        theirs = pd.read_csv(file.name).sort_values("rank")
    analysis = TraceAnalysis(folder)
    ours = analysis.table("steps").groupby("process", sort=False).sum(numeric_only=True)
    step_us, span_us = ours["step_us"].to_numpy(), analysis.table("ranks")["span_us"].to_numpy()
    compute_us, idle_us = ours["compute_us"].to_numpy(), ours["idle_us"].to_numpy()
    shares = {
        ("as reported", "compute"): compute_us / step_us,
        ("as reported", "idle"): idle_us / step_us,
        ("same span", "compute"): compute_us / span_us,
        ("same span", "idle"): (idle_us - (step_us - span_us)) / span_us,
    }
    return {
        (how, part): abs(100 * share - theirs[f"{part}_time_pctg"].to_numpy()).max()
        for (how, part), share in shares.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--peer-python", default=sys.executable, help="has HTA")
    options = parser.parse_args()
    rows = {folder.name: differences(folder, options.peer_python) for folder in options.folders}
    print(pd.DataFrame(rows).T.round(2).to_string())


if __name__ == "__main__":
    main()
