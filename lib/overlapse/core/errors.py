"""The errors that reach users as one message, and wording that messages share."""

import contextlib
import difflib
import os
import shlex
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

_EXTRAS = {"jupyterlab": "[lab]", "modal": "[modal]"}


class OverlapseError(Exception):
    """A mistake in the input or the set-up. The message names the cause and the remedy."""

    def _render_traceback_(self) -> list[str]:
        """IPython and Jupyter show these lines in place of the traceback."""
        return [f"{type(self).__name__}: {self}"]


class LaunchError(OverlapseError):
    """Ranks were started, and one of them failed or hung."""


class NoResultError(OverlapseError):
    """A file holds no measurement. Unlike a damaged one, it can be left out among others."""


class Stopped(KeyboardInterrupt):
    """Ctrl-C or Jupyter's stop button. The message says what is kept, and how to go on."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


@contextlib.contextmanager
def if_stopped(message: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise Stopped(f"Stopped. {message}") from None


def say(text: str) -> None:
    tell(f"overlapse: {text}")


def tell(text: str) -> None:
    """Write to standard error beside a job, for which a closed or full stream is no reason to end.

    What stayed in Python's buffer would turn the process's exit status into 120.
    """
    with contextlib.suppress(OSError, ValueError):
        if sys.stderr is sys.__stderr__:
            os.write(2, f"{text}\n".encode(errors="backslashreplace"))
        else:
            print(text, file=sys.stderr, flush=True)


def first_few(items: Sequence[object], most: int) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more


def labelled(lines: Mapping[str, str]) -> str:
    """Two columns for a terminal. A text may have several lines."""
    width = max(map(len, lines))
    return "\n".join(
        f"{'' if number else label:{width}}  {line}"
        for label, text in lines.items()
        for number, line in enumerate(text.split("\n"))
    )


def unknown_name(kind: str, name: str, known: Collection[str]) -> OverlapseError:
    close = difflib.get_close_matches(str(name).lower(), known, 1)
    there = ", ".join(sorted(known)) or "none"
    hint = f"Did you mean {close[0]!r}?" if close else f"There are: {there}."
    return OverlapseError(f"unknown {kind} {name!r}. {hint}")


def checkout() -> Path | None:
    """The repository that this copy of overlapse runs from, unless it came from a wheel."""
    lib = Path(__file__).parents[2]
    return lib.parent if lib.name == "lib" and lib.with_name("pyproject.toml").exists() else None


def not_installed(package: str) -> str:
    """With the command that adds it. pip reads what it needs from the copy that is here."""
    extra, root = _EXTRAS.get(package, ""), checkout()
    target = ["--editable", f"{root}{extra}"] if root else [f"overlapse{extra}"]
    command = shlex.join([sys.executable, "-m", "pip", "install", *target])
    return f"{package} is not installed. To add it, run:\n  {command}"


def missing_package(error: BaseException) -> str | None:
    """The package that an import did not find. A missing module of our own is a bug instead."""
    name = error.name if isinstance(error, ModuleNotFoundError) else None
    return name if name and name.isidentifier() and name != "overlapse" else None


def no_report(error: Exception, *words: object) -> str:
    """Why the report of a wrapped job is missing, and the overlapse command that draws it.

    No error may change the job's exit status, and a training image can lack any package but
    torch, or hold one that is too old.
    """
    command = shlex.join(["overlapse", *map(str, words)])
    if package := missing_package(error):
        return (
            f"the raw results are saved, but {package} is not installed here. For the report, "
            f"copy the folder to a machine that has all of overlapse, and run:\n  {command}"
        )
    cause = error if isinstance(error, OverlapseError) else f"{type(error).__name__}: {error}"
    return f"the report could not be written: {cause}\nTo draw it, here or elsewhere:\n  {command}"
