"""Whether `compare` finds a 10% slowdown and its cause, and calls launches of one job the same.

    python benchmarks/compare_jobs.py --out runs/compared

A job of two gloo ranks is launched under `overlapse profile`, by turns as it is, with a loader that
takes a tenth of the step, and with an eleventh layer. Then every pair of launches is compared.
Started again, it goes on where it stopped.
"""

import argparse
import itertools
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

from overlapse import compare

SCRIPT = Path(__file__).with_name("jobs") / "slowed.py"
SKIP, AFTER = 5, 66  # Steps before and after the recording.
CAUSES = {"loader": "input pipeline", "layer": "aten::mm"}  # As the findings must name them.


def launch(folder: Path, steps: int, loader_ms: float = 0, extra_layers: int = 0) -> None:
    if not (folder / "steps.csv").exists():
        profile = ["overlapse", "profile", f"--skip={SKIP}", f"--steps={steps}", "--no-report"]
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        job = map(str, [SCRIPT, SKIP + steps + AFTER, loader_ms, extra_layers])
        variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        subprocess.run(
            [sys.executable, "-m", *profile, f"--out={folder}", "--", *torchrun, *job],
            env=os.environ | variables,
            check=True,
            capture_output=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, default=Path("runs/compared"))
    parser.add_argument("--launches", type=int, default=12)
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    names = ["healthy", *CAUSES]
    folders = {n: [options.out / f"{n}-{k}" for k in range(options.launches)] for n in names}
    for healthy, loader, layer in zip(*folders.values(), strict=True):
        launch(healthy, options.steps)
        steps = compare(*folders["healthy"][:1] * 2).table("steps")
        launch(loader, options.steps, loader_ms=steps["step_us"].mean() / 10_000)
        launch(layer, options.steps, extra_layers=1)

    same = [pair for own in folders.values() for pair in itertools.combinations(own, 2)]
    print("One job, one launch a side:", dict(Counter(compare(*pair).verdict for pair in same)))
    halves = [(own[0::2], own[1::2]) for own in folders.values()]
    print("One job, half of its launches a side:", [compare(*pair).verdict for pair in halves])
    for name, cause in CAUSES.items():
        found = [compare(*pair) for pair in itertools.product(folders["healthy"], folders[name])]
        named = sum(cause in " ".join(one.findings()) for one in found)
        verdicts = dict(Counter(one.verdict for one in found))
        print(f"\n{name}, one launch a side: {verdicts}. The cause is named in {named}.")
        print("All launches:", *compare(folders["healthy"], folders[name]).findings(), sep="\n  ")


if __name__ == "__main__":
    main()
