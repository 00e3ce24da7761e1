"""Make a finished run the one that `example` opens. Then renew the notebooks: `make notebooks`.

    python tools/record_example.py RUN

RUN is a study, a run of the evaluation or the tour, or the folder of a `TrainingJob`. It replaces
only its own parts. Its raw samples are kept, without what names the machine's files or its GPU.
"""

import argparse
import gzip
import json
import os
import re
import sys
from pathlib import Path
from typing import Any

from overlapse.core.errors import OverlapseError
from overlapse.core.files import read_samples, write_together
from overlapse.core.machine import Machine
from overlapse.core.runs import EXAMPLE, Run, make_folder, unprofiled_beside
from overlapse.study.notebooks import STUDY
from overlapse.study.training_job import RECORD, RECORDED
from overlapse.tuner.online.journal import DECISIONS, PART

ALONE = ("evaluation", "collectives-tour")
MOST_BYTES = 2_000_000
_PATH = re.compile(rb"(?<![\w./])/[\w.-]+/[\w./-]*")


def anonymous(entry: dict[str, Any]) -> dict[str, Any]:
    private = {"gpu_uuid": None, "nccl_library": None}
    machine = entry["machine"] | private | {"recorded": entry["started"].partition("T")[0]}
    variables = entry.get("nccl_variables", {})
    return {name: entry[name] for name in ("status", "started", "parameters")} | {
        "hardware": Machine.from_json(machine).label,
        "machine": machine,
        "nccl_variables": {name: value for name, value in variables.items() if "/" not in value},
    }


def study_files(run: Run, target: Run) -> dict[Path, bytes]:
    """The study's four phases are recorded together, so that they describe one machine."""
    parts = run.parts()
    names = [name for name in ALONE if name in parts]
    names = [*STUDY, *names] if parts.keys() & STUDY or not names else names
    if lacking := [name for name in names if parts.get(name, {}).get("status") != "complete"]:
        raise OverlapseError(f"{run.path} holds no finished {', '.join(lacking)}")
    files = {}
    for name in names:
        samples = _checked(read_samples(run.saved_samples_file(name)), f"the {name} samples")
        files[target.packed_samples_file(name)] = gzip.compress(samples, mtime=0)
    entries = target.parts() | {name: anonymous(parts[name]) for name in names}
    return files | {target.manifest_file: _manifest(run, entries)}


def job_files(job: Path, jobs: Path) -> dict[Path, bytes]:
    record, tuned = json.loads((job / RECORD).read_bytes()), Run.existing(job / "tuned")
    entry = anonymous(tuned.parts()[PART]) | {"exit_status": tuned.parts()[PART]["exit_status"]}
    record["hardware"] = entry["hardware"]
    files = {RECORD: _json(record, RECORD), "tuned/manifest.json": _manifest(tuned, {PART: entry})}
    for name in ("policy.conf", f"{PART}/samples.jsonl", f"{PART}/{DECISIONS}"):
        files[f"tuned/{name}"] = _checked((tuned.path / name).read_bytes(), name)
    for path in job.glob("*/torch/*.json.gz"):
        trace = json.loads(gzip.decompress(path.read_bytes()))
        kept = {key: value for key, value in trace.items() if key not in ("host_name", "traceName")}
        text = _checked(json.dumps(kept, separators=(",", ":")).encode(), path.name)
        name = f"{path.parts[-3]}/torch/rank{trace['distributedInfo']['rank']}.json.gz"
        files[name] = gzip.compress(text, mtime=0)
        if (later := unprofiled_beside(path)).exists():
            files[os.path.relpath(unprofiled_beside(Path(name)))] = later.read_bytes()
    return {jobs / record["parameters"]["wrap"] / name: data for name, data in files.items()}


def record(source: Path, target: Path | None) -> int:
    """Returns the bytes written. A refusal leaves the earlier recording as it was."""
    if (source / RECORD).is_file():
        files = job_files(source, target or RECORDED)
    else:
        files = study_files(Run.existing(source), Run(target or EXAMPLE))
    if (size := sum(map(len, files.values()))) >= MOST_BYTES:
        raise OverlapseError(f"it would take {size:,} bytes, and must stay under {MOST_BYTES:,}")
    for path in files:
        make_folder(path.parent)
    write_together(files)
    for traces in {path.parent for path in files if path.parent.name == "torch"}:
        for path in set(traces.iterdir()) - files.keys():  # Of a recording with more ranks.
            path.unlink()
    return size


def _manifest(run: Run, parts: dict[str, Any]) -> bytes:
    return _json(json.loads(run.manifest_file.read_bytes()) | {"parts": parts}, "the manifest")


def _json(value: object, what: str) -> bytes:
    return _checked(json.dumps(value, indent=2).encode() + b"\n", what)


def _checked(text: bytes, what: str) -> bytes:
    if path := _PATH.search(text):
        raise OverlapseError(f"a path of the machine is in {what}: {path[0].decode()}")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("run", metavar="RUN", type=Path)
    parser.add_argument("--to", type=Path, help="default: into the package")
    options = parser.parse_args()
    try:
        size = record(options.run, options.to)
    except OverlapseError as error:
        sys.exit(f"record_example: {error}")
    print(f"Wrote {size:,} bytes to {options.to or EXAMPLE.parent}")


if __name__ == "__main__":
    main()
