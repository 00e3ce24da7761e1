"""Naming the host's pauses in a recording. PyTorch's profiler shows them only as gaps."""

import contextlib
import gc
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch

# Unlike record_function it calls no operator, which a dispatch mode or a compiler would see.
_Span = torch._C._profiler._RecordFunctionFast


@contextlib.contextmanager
def pauses_named() -> Iterator[None]:
    """Annotate garbage collections, `torch.save` and `logging`, by names that `trace` knows.

    The replaced functions are inner ones, so a script can neither hold nor pickle them.
    """
    collecting = _Span("garbage collection")

    def collection(phase: str, about: dict[str, int]) -> None:
        if about["generation"]:  # The youngest is quick, and collected all the time.
            collecting.__enter__() if phase == "start" else collecting.__exit__(None, None, None)

    def saving(open_file: Callable[..., Any]) -> Callable[..., Any]:
        @contextlib.contextmanager
        def opened(*arguments: Any, **named: Any) -> Iterator[Any]:
            with _Span("torch.save"), open_file(*arguments, **named) as file:
                yield file

        return opened

    def logs(call_handlers: Callable[..., Any]) -> Callable[..., Any]:
        def called(logger: logging.Logger, record: logging.LogRecord) -> None:
            with _Span("logging"):
                call_handlers(logger, record)

        return called

    with (
        wrapped(torch.serialization, "_open_zipfile_writer", saving),
        wrapped(logging.Logger, "callHandlers", logs),
    ):
        gc.callbacks.append(collection)
        try:
            yield
        finally:
            gc.callbacks.remove(collection)


@contextlib.contextmanager
def wrapped(owner: object, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    if (original := getattr(owner, name, None)) is None:
        yield
        return
    setattr(owner, name, ours := wrap(original))
    try:
        yield
    finally:
        if getattr(owner, name) is ours:  # Else somebody has wrapped it since, and calls ours.
            setattr(owner, name, original)
