"""A JSON array of objects, decoded a block at a time in any layout.

A block is cut where two objects seem to meet. The cut needs no trust: text that starts at an
element and decodes as an array once closed must also end at one. When it does not decode, strings
and brackets are counted to find the true boundaries. Every byte passes through the decoder.
"""

import bisect
import re
import string
from collections.abc import Iterator
from typing import Generic, TypeVar

import msgspec
import numpy as np

from overlapse.core.sources import Unreadable, check_length

T = TypeVar("T")

MOST_DAMAGED = 100_000
FAULTS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_MEETING = re.compile(rb"\}\s*,\s*\{")
_LEAD = re.compile(rb"\s*,?\s*")
_ARRAY_END = re.compile(rb"\}\s*,?\s*\]")
_CONTROL = bytes.maketrans(bytes(range(32)), b" " * 32)
_NOT_FINITE = re.compile(rb'(" *: *)-?(?:inf|nan|Infinity|NaN)(?= *[,}])')
# The example profiler of NCCL 2.28.3 to 2.29.2 leaves the quotes off these two values.
_UNQUOTED = re.compile(rb'("(?:datatype|Stream)" *: *)([\w()]+)')
_TOKEN = (string.ascii_letters + string.digits + "+-.\\").encode()
_STEP = np.zeros(256, np.int8)
_STEP[list(b"{[")], _STEP[list(b"}]")] = 1, -1
_MARKS = (_STEP != 0) | (np.arange(256) == ord('"'))
_CAREFUL_BYTES = 2**12  # How much is tried at once after damage. It doubles with each success.


def is_array(head: bytes) -> bool:
    return re.match(rb"\[\s*(?:[{\]]|\Z)", head) is not None


def mend(text: bytes) -> bytes:
    """Valid JSON from what profilers are known to write in its place."""
    text = text.translate(_CONTROL).decode(errors="replace").encode()
    return _UNQUOTED.sub(rb'\1"\2"', _NOT_FINITE.sub(rb"\1null", text))


class Elements(Generic[T]):
    """Lists of elements, from text that starts after the array's opening bracket."""

    def __init__(self, kind: type[T], start: bytes, rest: Iterator[bytes]) -> None:
        self._decoder = msgspec.json.Decoder(list[kind], strict=False)  # type: ignore[valid-type]
        self._text, self._rest = start, rest
        self._fault = ""
        self.damaged = 0
        self.first_fault = ""
        self.tail = b""  # What follows the array, once it has been read.

    def __iter__(self) -> Iterator[list[T]]:
        window = 2**30
        while True:
            self._drop(0)
            if self._text.startswith(b"]"):
                return self._finish()
            part = self._text[:window]
            cut = _last_meeting(part)
            found = self._decode(memoryview(part)[:cut]) if cut else None
            if found is None:
                cut, found = self._sound_start(part)
            if found:
                yield found
                self._drop(cut)
                window = min(2 * window, 2**30)
                if len(self._text) < _CAREFUL_BYTES:
                    self._extend()
            elif not self._unfinished(part) and self._skip(cut):
                window = _CAREFUL_BYTES
            elif len(part) < len(self._text):
                window *= 2
            elif not self._extend():
                raise Unreadable("is truncated: it ends inside its list of events")

    def _drop(self, length: int) -> None:
        if length:
            self._text = self._text[length:]
        elif lead := _LEAD.match(self._text):
            self._text = self._text[lead.end() :]

    def _extend(self) -> bool:
        """At least double the text, so that a long record costs linear time."""
        check_length(self._text)
        parts, wanted = [self._text], len(self._text)
        while wanted >= 0 and (block := next(self._rest, b"")):
            parts.append(block)
            wanted -= len(block)
        self._text = b"".join(parts)
        return len(parts) > 1

    def _finish(self) -> None:
        while self._extend():
            pass
        self.tail = self._text[1:]

    def _decode(self, text: bytes | memoryview, end: bytes = b"]") -> list[T] | None:
        text = b"".join((b"[", text, end))
        try:
            return self._decoder.decode(text)
        except FAULTS:
            try:
                return self._decoder.decode(mend(text))
            except FAULTS as error:
                self._fault = "nested too deeply" if type(error) is RecursionError else str(error)
                return None

    def _sound_start(self, text: bytes) -> tuple[int, list[T] | None]:
        """The leading elements that decode, and their end; or else the first one's end."""
        ends = _element_ends(text)
        if ends and (found := self._decode(text[: ends[-1]])):
            return ends[-1], found
        sound = bisect.bisect(ends, False, key=lambda end: self._decode(text[:end]) is None)
        if sound:
            return ends[sound - 1], self._decode(text[: ends[sound - 1]])
        return (ends[0] if ends else 0), None

    def _unfinished(self, text: bytes) -> bool:
        """Whether the first element may only be cut short. The decoder says so of sound text."""
        self._decode(text.rstrip(_TOKEN), end=b"")
        return "truncated" in self._fault

    def _skip(self, end: int) -> bool:
        """Pass over a damaged first element, if its end is in sight."""
        fault = re.sub(r" \(byte \d+\)|\$\[\d+\]\.?", "", self._fault)
        # Counting cannot be trusted where quotes are amiss, so the next meeting bounds the loss.
        if not (end and _is_json(self._text[:end])):
            meeting = _MEETING.search(self._text)
            if not meeting and not self._extend():
                meeting = _ARRAY_END.search(self._text)
                if not meeting:
                    raise Unreadable(f"is truncated or damaged at its end ({fault})")
            if not meeting:
                return True
            end = meeting.start() + 1
        self._drop(end)
        self.damaged += 1
        self.first_fault = self.first_fault or fault
        if self.damaged > MOST_DAMAGED:
            raise Unreadable(f"has over {MOST_DAMAGED:,} damaged events ({self.first_fault})")
        return True


def _is_json(text: bytes) -> bool:
    try:
        msgspec.json.decode(mend(text), type=msgspec.Raw)
    except FAULTS:
        return False
    return True


def _last_meeting(text: bytes) -> int:
    close = len(text)
    for _ in range(32):
        if (close := text.rfind(b"}", 0, close)) < 0:
            break
        if _MEETING.match(text, close):
            return close + 1
    return 0


def _element_ends(text: bytes) -> list[int]:
    """The offset after each whole element, up to the array's end."""
    codes = np.frombuffer(text.replace(b"\\\\", b"  ").replace(b'\\"', b"  "), np.uint8)
    places = np.flatnonzero(_MARKS[codes])
    marks = codes[places]
    steps = np.where(np.cumsum(marks == ord('"')) % 2, 0, _STEP[marks])
    depth = np.cumsum(steps)
    inside = np.minimum.accumulate(depth) >= 0
    ends: list[int] = (places[inside & (depth == 0) & (steps < 0)] + 1).tolist()
    return ends
