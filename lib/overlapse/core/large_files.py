"""Files that may not fit in memory: a long log, or a checkpoint in a folder of results."""

import contextlib
from collections.abc import Generator, Iterator
from pathlib import Path

from overlapse.core import sources
from overlapse.core.errors import NoResultError, OverlapseError
from overlapse.core.files import decoded, too_large
from overlapse.core.log_lines import is_in_log

BLOCK_BYTES = 2**18
_MOST_BYTES = 2**30  # In which to look for the first line of a log.
# A tenth of random bytes are these. Logs hold the others: colours, backspaces and runs of zeros.
_NOT_TEXT = bytes([*range(1, 7), *range(14, 27), *range(28, 32)])
_MOST_NOT_TEXT = 0.02


def is_small(path: Path) -> bool:
    """Whether to read it whole. A pipe must be, since it can be read only once."""
    if not path.is_file():
        return True
    with contextlib.closing(_blocks(path)) as blocks:
        return not (next(blocks, b"") and next(blocks, b""))


def text_blocks(path: Path) -> Iterator[str]:
    """The text in blocks that end with a line, where a block holds the end of one."""
    rest, searched, is_log = b"", 0, False
    for block in _blocks(path):
        end = block.rfind(b"\n") + 1 or block.rfind(b"\r") + 1 or len(block)
        text, rest = decoded(rest + block[:end]), block[end:]
        if not (is_log := is_log or is_in_log(text)):
            _check_is_text(block)
            if (searched := searched + len(block)) > _MOST_BYTES:
                raise too_large(path, _MOST_BYTES)
        yield text
    yield decoded(rest)


def _check_is_text(block: bytes) -> None:
    odd = len(block) - len(block.translate(None, _NOT_TEXT))
    if odd > _MOST_NOT_TEXT * BLOCK_BYTES:
        raise NoResultError(
            "it is binary data, such as a checkpoint. If it is an archive or a workbook, "
            "unpack it, or save it as text or CSV"
        )


def _blocks(path: Path) -> Generator[bytes, None, None]:
    # A log that was rotated while it was open starts with zeros, which would pass for UTF-32.
    try:
        if path.is_file():
            with path.open("rb") as file:
                if file.peek(4)[:4] == bytes(4):
                    yield from iter(lambda: file.read(BLOCK_BYTES), b"")
                    return
        yield from sources.blocks(path, BLOCK_BYTES)
    except OSError as error:
        raise OverlapseError(f"{path} cannot be read: {error.strerror}") from None
    except sources.Unreadable as error:
        raise OverlapseError(f"{path} {error}") from None
