"""Loading a pickle that came from elsewhere, without letting it run code."""

import io
import pickle
import re
from typing import Any

from overlapse.core.sources import Unreadable

# The pickle opcodes that build plain data, less those of any length. An index into the memo
# is bounded, since the unpickler would reserve memory up to it.
_PLAIN = re.compile(
    rb"(?:[hqK\x80].|[}\]()Nasetu\x85-\x89\x94]|M..|[Jj]....|r..[\0-\x3f]\0"
    rb"|(?:[G\x95]|\x8a\x08).{8})*+",
    re.S,
)
_LENGTH_BYTES = {b"X": 4, b"\x8c": 1, b"\x8a": 1, b"B": 4, b"C": 1}
_CODE = b"cRib\x81\x82\x83\x84\x92\x93oPQ"


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError("only plain data is loaded")


def unpickled(data: bytes) -> Any:
    """The lists, dicts, strings and numbers of a pickle. Anything else is refused unread."""
    at = 0
    while (plain := _PLAIN.match(data, at)) and (opcode := data[plain.end() : plain.end() + 1]):
        at = plain.end() + 1
        if opcode == b".":
            try:
                return _DataOnly(io.BytesIO(data)).load()
            except (pickle.PickleError, ValueError, TypeError, AttributeError, LookupError):
                raise Unreadable("is a damaged pickle") from None
            except (EOFError, OverflowError, MemoryError):  # A frame longer than the file.
                break
        if opcode in _CODE:
            raise Unreadable("is a pickle of Python objects, which could run code, and no dump")
        if width := _LENGTH_BYTES.get(opcode):
            at += width + int.from_bytes(data[at : at + width], "little")
        elif len(data) - at > 8:
            raise Unreadable("is a damaged pickle")
        else:
            break
    raise Unreadable("is cut short: its pickle has no end")
