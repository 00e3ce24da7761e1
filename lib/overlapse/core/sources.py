"""From the paths that a user names to each file's contents, unpacked if it is gzipped."""

import codecs
import contextlib
import glob
import itertools
import json
import os
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path

from overlapse.core import runs
from overlapse.core.errors import NoResultError, OverlapseError
from overlapse.core.files import decoded, too_large

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
BLOCK_BYTES = 2**18  # A block and the objects made from it stay in the processor's cache.
LARGEST_RECORD_BYTES = 2**26
# Traces and logs shrink 10 to 40 times under gzip, and a run of one byte about 1000 times.
LARGEST_EXPANSION = 500
_MOST_BYTES = 2**30
_CONTAINERS = {
    b"PK\x03\x04": "a zip archive, workbook or Word file; unpack it, or save it as text or CSV",
    b"\xd0\xcf\x11\xe0": "an Office file; save it as text or CSV",
    b"%PDF": "a PDF; save it as text",
    b"\x89PNG": "a picture",
    b"\x7fELF": "a program",
}


class Unreadable(OverlapseError):
    """Why a file cannot be used, in words that follow its name."""


def named(paths: Paths) -> list[Path]:
    """The files and folders meant, each once. Patterns are expanded, as no shell did in Python."""
    if hasattr(paths, "columns"):
        raise OverlapseError(
            "this takes paths, not a table: save it with to_csv, and name that file"
        )
    found: list[Path] = []
    for name in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = str(runs.EXAMPLE) if runs.is_example(name) else runs.located(name)
        matches = [path] if os.path.exists(path) else sorted(glob.glob(path, recursive=True))
        if not matches:
            raise OverlapseError(
                f"cannot read {os.fspath(name)!r}: there is no such file.{runs.where_looked(name)}"
            )
        found += map(Path, matches)
    if not found:
        raise OverlapseError("name at least one file")
    return list(dict.fromkeys(found))


def inside(folder: Path) -> list[Path]:
    """What a folder holds, less hidden files and links to other folders."""
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise OverlapseError(f"cannot read {folder}: {error.strerror}") from None
    return [
        entry
        for entry in entries
        if entry.name[0] != "." and (entry.is_file() or (entry.is_dir() and not entry.is_symlink()))
    ]


def text_of(path: Path) -> str:
    """The whole of a file."""
    parts: list[bytes] = []
    room = _MOST_BYTES
    try:
        with contextlib.closing(_unpacked(path, 2**20)) as rest:
            for block in rest:
                if not parts and block[:4] in _CONTAINERS:
                    raise NoResultError(f"it is {_CONTAINERS[block[:4]]}")
                room -= len(block)
                if room < 0 or (not parts and path.stat().st_size > _MOST_BYTES):
                    raise too_large(path, _MOST_BYTES)
                parts.append(block)
    except Unreadable as error:
        raise OverlapseError(f"{path} {error}") from None
    parts = [b"".join(parts)]  # Frees the blocks.
    return decoded(parts[0])


def blocks(path: Path, block_bytes: int = BLOCK_BYTES) -> Generator[bytes, None, None]:
    """A JSON file of any size, as blocks of UTF-8."""
    with contextlib.closing(_unpacked(path, block_bytes)) as rest:
        first = b""
        while len(first) < 4 and (block := next(rest, b"")):
            first += block
        found: Iterator[bytes] = itertools.chain([first], rest)
        if (encoding := json.detect_encoding(first)) != "utf-8":
            found = map(str.encode, codecs.iterdecode(found, encoding, "replace"))
        yield from filter(None, found)


def _unpacked(path: Path, block_bytes: int) -> Generator[bytes, None, None]:
    from isal import igzip, isal_zlib

    try:
        with path.open("rb") as file:
            if file.peek(2)[:2] != b"\x1f\x8b":
                yield from iter(lambda: file.read(block_bytes), b"")
                return
            room = max(LARGEST_RECORD_BYTES, LARGEST_EXPANSION * path.stat().st_size)
            with igzip.IGzipFile(fileobj=file) as packed:
                while block := packed.read(block_bytes):
                    if (room := room - len(block)) < 0:
                        raise Unreadable(
                            f"unpacks to over {LARGEST_EXPANSION} times its size, the limit. "
                            "If it is the file that you mean, gunzip it first"
                        )
                    yield block
    except EOFError:
        raise Unreadable("is truncated: its gzip stream ends early") from None
    except (igzip.BadGzipFile, isal_zlib.error) as error:  # type: ignore[misc]
        raise Unreadable(f"is a damaged gzip file ({error})") from None
    except OSError as error:
        raise Unreadable(f"cannot be read: {error.strerror}") from None


def check_length(record: bytes) -> None:
    if len(record) > LARGEST_RECORD_BYTES:
        raise Unreadable(f"has a record over {LARGEST_RECORD_BYTES // 2**20} MiB, the limit")
