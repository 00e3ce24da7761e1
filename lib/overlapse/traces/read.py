"""Finding trace files, and telling their formats apart by content."""

import contextlib
import glob
import itertools
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from overlapse.core.errors import OverlapseError
from overlapse.core.runs import PROFILE_MARK, RESULTS_MARK, located, where_looked
from overlapse.core.sources import BLOCK_BYTES, Paths, Unreadable, blocks
from overlapse.traces.parallel_read import read_each
from overlapse.traces.readers import example_profiler, inspector, kineto
from overlapse.traces.readers.calls import Trace

# A file is of the first that recognises it.
FORMATS = (
    inspector.FORMAT,
    example_profiler.FORMAT,
    kineto.FORMAT,  # It takes any JSON object, so it stays last.
)
PROGRESS = logging.getLogger("overlapse.traces")
_SNIFFED_BYTES = 2**16
_XLA = re.compile(rb'"name":\s*"/(?:device:[GT]PU:\d|host:CPU)|"hlo_module"\s*:')
_OTHERS = {
    rb"\APK\x03\x04": "is a zip archive: unpack it first",
    rb"\A[\s\S]{257}ustar": "is a tar archive: unpack it first",
    rb"\A(?:\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d)": "is compressed, and not by gzip: unpack it first",
    rb"\A\x80[\x02-\x05]": "is a pickle, such as a flight recorder's dump, and no trace",
    rb"\Aversion https://git-lfs": "is a Git LFS pointer: fetch its content with git lfs pull",
    rb'"traceEvents"|"cat": "COLL"': "has other text before its JSON: remove that",
    rb"out-of-place": "is nccl-tests output, and no trace: give it as the baseline",
    rb" NCCL (?:INFO|WARN|ATTN) ": "is an NCCL_DEBUG log, which has no timings",
}


def read_trace(path: Path, block_bytes: int = BLOCK_BYTES) -> Trace:
    with contextlib.closing(blocks(path, block_bytes)) as rest:
        seen: list[bytes] = []
        size = 0
        while size < _SNIFFED_BYTES and (block := next(rest, b"")):
            if block := block if seen else block.lstrip():
                seen.append(block)
                size += len(block)
        head = b"".join(seen)[:_SNIFFED_BYTES]
        if not head:
            raise Unreadable("is empty")
        if _XLA.search(head):
            raise Unreadable(
                "is a trace of JAX or TensorFlow (XLA), which overlapse does not read. To see its "
                "NCCL calls, run the job under overlapse profile --with inspector"
            )
        for known in FORMATS:
            if known.recognises(head):
                return known.read(path, itertools.chain(seen, rest))
    for pattern, cause in _OTHERS.items():
        if re.search(pattern, head):
            raise Unreadable(cause)
    raise Unreadable("is no trace of PyTorch, NCCL Inspector or NCCL's example profiler")


def read_traces(paths: Paths) -> tuple[list[Trace], list[str]]:
    """The traces, and a sentence for each path that gave none. No trace at all is an error."""
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    named: dict[str, Path | str] = {}  # Each file once, or why a path names none.
    for text in map(located, given):
        if not (files := list(_files(text))):
            absent = f"does not exist.{where_looked(text)}"
            named[text] = f"{text} {'holds no file.' if os.path.isdir(text) else absent}"
        for path in files:
            named.setdefault(os.path.realpath(path), path)
    files = [path for path in named.values() if isinstance(path, Path)]
    results = read_each(_trace_or_why, files, lambda path: PROGRESS.info("Reading %a", str(path)))
    read = dict(zip(files, results, strict=True))
    found = [read[entry] if isinstance(entry, Path) else entry for entry in named.values()]
    traces = [trace for trace in found if isinstance(trace, Trace)]
    skipped = [why for why in found if isinstance(why, str)]
    if not traces:
        more = [f"and {len(skipped) - 20} more."] if len(skipped) > 20 else []
        causes = [*skipped[:20], *more] or ["no path was given."]
        raise OverlapseError("\n  ".join(["no trace could be read:", *causes]))
    return traces, skipped


def _trace_or_why(path: Path) -> Trace | str:
    try:
        return read_trace(path)
    except Unreadable as error:
        return f"{path} {error}."


def _files(text: str) -> Iterator[Path]:
    text = os.path.expanduser(text)
    for match in [text] if os.path.lexists(text) else sorted(glob.glob(text, recursive=True)):
        if not os.path.isdir(match):
            yield Path(match)
            continue
        for folder, folders, names in os.walk(match):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            if PROFILE_MARK in names and _is_profile(Path(folder, PROFILE_MARK)):
                folders[:], names = [name for name in folders if name != "debug"], []
            if RESULTS_MARK in names:
                names = [name for name in names if not _is_result(name)]
            found = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
            yield from (path for path in found if path.is_file())


def _is_profile(mark: Path) -> bool:
    """Users call their own traces profile.json too."""
    with contextlib.suppress(OSError), mark.open("rb") as file:
        return bool(re.match(rb'\{\s*"format": \d+,\s*"overlapse":', file.read(64)))
    return False


def _is_result(name: str) -> bool:
    ours = (RESULTS_MARK, "timeline.json.gz", "workload.json")
    return name in ours or name.endswith((".csv", ".png", ".html"))
