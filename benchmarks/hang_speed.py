"""The time and memory of `overlapse hang` on a large job's dumps, beside merely loading them.

    python benchmarks/hang_speed.py [--ranks 1024] [--entries 2000]

The dumps are made up by the tests' model of a job: tensor parallel over 8 ranks and data parallel
over the rest, in which one rank stops. Each entry has a stack of 30 frames.
"""

import argparse
import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "hangs"))
import made_dumps

LOAD = """
import gc, json, pathlib, pickle, sys
gc.disable()
for path in pathlib.Path(sys.argv[1]).iterdir():
    (json.loads if path.suffix else pickle.loads)(path.read_bytes())
"""


def write(folder: Path, ranks: int, entries: int, as_json: bool) -> int:
    """Each rank's last few calls are modelled, after a past that fills its ring."""
    job, culprit = made_dumps.mesh(8, ranks // 8, steps=2, ahead=5), ranks // 3
    frames = [{"name": f"f{n}", "filename": f"/job/m{n}.py", "line": n} for n in range(30)]
    for rank, dump in enumerate(job.with_program(culprit, job.programs[culprit][:9]).dumps()):
        own = dump["entries"]
        ring = [own[n % 7] for n in range(entries - len(own))] + own
        ring = [e | {"record_id": 5000 + n, "frames": list(frames)} for n, e in enumerate(ring)]
        dump = dump | {"entries": ring}  # Not kept: a child's peak of memory starts at ours.
        if as_json:
            (folder / f"rank_{rank}.json").write_text(json.dumps(made_dumps.in_json(dump)))
        else:
            (folder / f"rank_{rank}").write_bytes(pickle.dumps(dump, 2))
    return culprit


def measure(*words: object) -> tuple[float, float, float, str]:
    """Seconds on the clock and on the CPU, the peak of memory in MB, and the output."""
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.PIPE, text=True)
    output = child.stdout.read()
    usage = os.wait4(child.pid, 0)[2]
    cpu = usage.ru_utime + usage.ru_stime
    return time.perf_counter() - start, cpu, usage.ru_maxrss / 1000, output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--entries", type=int, default=2000)
    arguments = parser.parse_args()
    print("format   files_gb  wall_s  cpu_s  peak_mb  cpu_over_loading")
    for kind in ("pickle", "json"):
        with tempfile.TemporaryDirectory() as scratch:
            (folder := Path(scratch, "dumps")).mkdir()
            culprit = write(folder, arguments.ranks, arguments.entries, kind == "json")
            size = sum(path.stat().st_size for path in folder.iterdir()) / 1e9
            loading = measure("-c", LOAD, folder)[1]
            wall, cpu, peak, output = measure("-m", "overlapse", "hang", folder, "--out", scratch)
            assert output.startswith(f"Rank {culprit} is at fault"), output
            print(f"{kind:8} {size:8.2f} {wall:7.1f} {cpu:6.1f} {peak:8.0f} {cpu / loading:17.2f}")


if __name__ == "__main__":
    main()
