"""Reading a rank's Python stacks from outside, so that it may hold the GIL or be stopped.

The rank hands its watcher a read-only descriptor of its own memory. Reading runs no code in the
rank and sends it no signal. Where CPython keeps each field differs between versions, so the rank
finds that out by looking for values that it knows.
"""

import ctypes
import os
import struct
import sys
import threading
from dataclasses import dataclass
from types import CodeType

Stack = list[tuple[str, int, str]]  # File, line and function, from the innermost.

MOST_FRAMES = 200
_MOST_THREADS = 256
_MOST_TEXT = 2**20
_TAG_BITS = 7  # From Python 3.14, a frame's pointer to its code has flags in these.
# These have been the same in every version since 3.11.
_TYPE, _LENGTH, _TEXT_KIND, _BYTES, _FRAME_DATA = 8, 16, 32, 32, 24
_OTHER_THREADS = (0, 8)


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Two addresses in a process, and the offsets of the fields that lead from there to stacks."""

    thread: int
    code_type: int
    to_frame: list[int]  # Pointers to follow from a thread's state to its innermost frame.
    thread_id: int
    code: int
    caller: int
    instruction: int
    file: int
    function: int
    first_line: int
    line_table: int
    bytecode: int = CodeType.__basicsize__
    ascii_text: int = sys.getsizeof("") - 1
    other_text: int = sys.getsizeof("\xe9" * 2) - 3


def _words(memory: int, address: int, count: int) -> list[int]:
    try:
        return list(memoryview(os.pread(memory, 8 * count, address)).cast("Q"))
    except (OSError, OverflowError, TypeError):  # It was no pointer.
        return []


def own_layout(memory: int) -> Layout:
    """For the calling thread. Raises ValueError in a Python that is built otherwise."""
    thread = ctypes.PYFUNCTYPE(ctypes.c_size_t)(("PyThreadState_Get", ctypes.pythonapi))()

    def data(depth: int) -> int:
        return _words(memory, id(sys._getframe(depth + 1)) + _FRAME_DATA, 1)[0]

    def path_to_frame() -> list[int]:
        """Each read is made here, since a call would make another frame the innermost."""
        own = data(0)
        state = list(memoryview(os.pread(memory, 256, thread)).cast("Q"))
        if own in state:
            return [8 * state.index(own)]
        for place, pointer in enumerate(state):  # Up to 3.12, a record on the C stack holds it.
            try:
                record = list(memoryview(os.pread(memory, 16, pointer)).cast("Q"))
            except (OSError, OverflowError, TypeError):
                continue
            if own in record:
                return [8 * place, 8 * record.index(own)]
        raise ValueError("the thread's state leads to no frame")

    def in_frame() -> tuple[int, int, int]:
        code = in_frame.__code__
        fields = _words(memory, data(0), 9)
        start = id(code) + CodeType.__basicsize__
        within = [0 <= field - start < len(code.co_code) for field in fields]
        plain = [field & ~_TAG_BITS for field in fields]
        return 8 * plain.index(id(code)), 8 * fields.index(data(1)), 8 * within.index(True)

    code, caller, instruction = in_frame()
    known = in_frame.__code__
    fields = os.pread(memory, CodeType.__basicsize__, id(known))
    return Layout(
        thread=thread,
        code_type=id(CodeType),
        to_frame=path_to_frame(),
        thread_id=8 * _words(memory, thread, 32).index(threading.get_native_id()),
        code=code,
        caller=caller,
        instruction=instruction,
        file=fields.index(struct.pack("Q", id(known.co_filename))),
        function=fields.index(struct.pack("Q", id(known.co_name))),
        first_line=4 * list(memoryview(fields).cast("i")).index(known.co_firstlineno, 8),
        line_table=fields.index(struct.pack("Q", id(known.co_linetable))),
    )


class Stacks:
    """A process that runs on while it is read gives an empty stack now and then."""

    def __init__(self, memory: int, layout: Layout) -> None:
        self._memory, self._at = memory, layout

    def main(self) -> Stack:
        """Of the thread that called `init_process_group`."""
        return self._stack(self._at.thread)

    def others(self) -> dict[int, Stack]:
        """By the kernel's id of each thread."""
        found = {}
        for link in _OTHER_THREADS:
            thread = self._at.thread
            for _ in range(_MOST_THREADS):
                if not (thread := self._word(thread + link)):
                    break
                if stack := self._stack(thread):
                    found[self._word(thread + self._at.thread_id)] = stack
        return found

    def _stack(self, thread: int) -> Stack:
        at, frame, stack = self._at, thread, []
        for offset in at.to_frame:
            frame = self._word(frame + offset)
        try:
            for _ in range(MOST_FRAMES):
                if not frame:
                    break
                code = self._word(frame + at.code) & ~_TAG_BITS
                is_code = self._word(code + _TYPE) == at.code_type
                if is_code and (file := self._text(code + at.file)) != "<shim>":
                    place = self._word(frame + at.instruction) - code - at.bytecode
                    stack.append((file, self._line(code, place), self._text(code + at.function)))
                frame = self._word(frame + at.caller)
        except (OSError, OverflowError, ValueError, LookupError, struct.error):
            return []
        return stack

    def _word(self, address: int) -> int:
        return next(iter(_words(self._memory, address, 1)), 0)

    def _content(self, holder: int, offset: int, width: int = 1) -> bytes:
        if (size := width * self._word(holder + _LENGTH)) > _MOST_TEXT:
            raise ValueError("no text is there any more")
        return os.pread(self._memory, size, holder + offset)

    def _text(self, pointer: int) -> str:
        text = self._word(pointer)
        flags = self._word(text + _TEXT_KIND)
        width, is_ascii = flags >> 2 & 7, flags & 64
        start = self._at.ascii_text if is_ascii else self._at.other_text
        encoding = {1: "latin-1", 2: "utf-16", 4: "utf-32"}[width]
        return self._content(text, start, width).decode(encoding, errors="replace")

    def _line(self, code: int, place: int) -> int:
        (first,) = struct.unpack("i", os.pread(self._memory, 4, code + self._at.first_line))
        table = self._content(self._word(code + self._at.line_table), _BYTES)
        lines = (lambda: None).__code__.replace(co_linetable=table, co_firstlineno=first).co_lines()
        return int(next((n for start, end, n in lines if n and start <= place < end), first))
