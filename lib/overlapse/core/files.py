"""Reading and writing files. A kill or a full disk leaves nothing half-written that looks whole."""

import contextlib
import errno
import gzip
import json
import os
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from overlapse.core.collectives import format_size
from overlapse.core.errors import OverlapseError

_MOST_SAMPLE_BYTES = 2**30


def read_text(path: Path, most_bytes: int = 2**24) -> str:
    return decoded(_read_bytes(path, most_bytes))


def read_unicode(path: Path) -> str:
    """A file that overlapse wrote, for ranks and wrapped jobs: the standard library reads it."""
    data = _read_bytes(path, 2**24)
    return data.decode(json.detect_encoding(data), errors="replace")


def read_samples(path: Path) -> bytes:
    """A JSON-lines file as it was written, also if it has been gzipped since."""
    return _read_bytes(path, _MOST_SAMPLE_BYTES, packed=path.suffix == ".gz")


def _read_bytes(path: Path, most_bytes: int, packed: bool = False) -> bytes:
    """In pieces, since a single read reserves memory for all that it may return."""
    data = bytearray()
    try:
        with gzip.open(path) if packed else path.open("rb") as file:
            fits = os.fstat(file.fileno()).st_size <= most_bytes  # A pipe's size is 0.
            while fits and (piece := file.read(2**20)):
                data += piece
                fits = len(data) <= most_bytes
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise OverlapseError(f"{path} is a damaged gzip file: {error}") from None
    except OSError as error:
        raise OverlapseError(f"cannot read {path}: {error.strerror}") from None
    if not fits:
        raise too_large(path, most_bytes)
    return bytes(data)


def too_large(path: Path, most_bytes: int) -> OverlapseError:
    return OverlapseError(
        f"{path} is larger than {format_size(most_bytes)}, the limit for such a file. "
        "Check that it is the one that you mean."
    )


def decoded(data: bytes) -> str:
    """Text as editors save it. cp850 takes any bytes, such as a log's cut-off characters.

    The first encoding that fits wins. Detectors that go by statistics misread tables of numbers.
    """
    from bs4 import UnicodeDammit

    # UnicodeDammit passes over UTF-16 that is unmarked or cut short, and warns of an empty text.
    if (encoding := json.detect_encoding(data)).startswith("utf-16") or data in (b"", BOM_UTF8):
        return data.decode(encoding, errors="replace")
    return UnicodeDammit(data, user_encodings=["utf-8", "cp1252", "cp850"]).unicode_markup or ""


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def cannot_write(path: object, error: OSError) -> OverlapseError:
    remedy = ". Free some space, and try again." if is_full(error) else ""
    return OverlapseError(f"cannot write {path}: {error.strerror}{remedy}")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write to, which takes the place of `path` in one step once it is whole."""
    draft = path.parent / f".{path.name}.{os.getpid()}.partial"
    try:
        with draft.open("wb") as file:
            yield file
        draft.replace(path)
    except OSError as error:
        raise cannot_write(path, error) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_whole(path: Path, content: str | bytes) -> None:
    write_together({path: content})


def write_together(files: Mapping[Path, str | bytes]) -> None:
    """No file takes its place until all are written. Then they do, in their order."""
    with contextlib.ExitStack() as drafts:
        for path, content in reversed(list(files.items())):
            file = drafts.enter_context(replacing(path))
            file.write(_encoded(content))
            file.close()


def _encoded(content: str | bytes) -> bytes:
    """A file's name, or JSON, can hold half a character."""
    return content.encode(errors="backslashreplace") if isinstance(content, str) else content


def write_json(path: Path, value: object) -> None:
    write_whole(path, json.dumps(value, indent=2) + "\n")


def append_line(path: Path, record: dict[str, Any]) -> None:
    """Add a record to a JSON-lines file. One that a kill cuts short is skipped on reading."""
    append_text(path, json.dumps(record, separators=(",", ":")) + "\n")


def append_text(path: Path, text: str) -> None:
    """Add all of the text or, on a full disk, none: half a number would pass for a whole one."""
    size = None
    try:
        with path.open("ab") as file:
            size = file.tell()
            file.write(_encoded(text))
    except OSError as error:
        if size is not None:
            with contextlib.suppress(OSError):
                os.truncate(path, size)
        raise cannot_write(path, error) from None


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The whole records of a JSON-lines file; none if it does not exist."""
    try:
        path.stat()
    except FileNotFoundError:
        return []
    except OSError:
        pass  # Reading names the cause.
    *lines, rest = read_samples(path).split(b"\n")
    records = []
    for number, line in enumerate([*lines, rest], 1):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if isinstance(record, dict):
            records.append(record)
        elif line.strip() and number <= len(lines):
            raise OverlapseError(f"{path}, line {number}: damaged, since it is not a JSON object")
    return records


def mend_last_line(path: Path) -> None:
    """Make a JSON-lines file safe to append to, after a kill that may have cut a record short."""
    records = read_lines(path)
    if path.exists() and not path.read_bytes().endswith(b"\n"):
        write_whole(path, "".join(json.dumps(r, separators=(",", ":")) + "\n" for r in records))


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "overlapse"
