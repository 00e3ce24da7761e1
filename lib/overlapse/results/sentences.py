"""Findings as a notebook shows them. This loads no plotting."""

import html
import re


def as_html(sentence: str) -> str:
    """Escaped, with what stands between backticks set as code."""
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", html.escape(sentence))


def command_html(command: str) -> str:
    """Escaped, with its options marked, since a browser would break a line at their hyphens."""
    return re.sub(r"(?<= )--[\w-]+", r"<span>\g<0></span>", html.escape(command))


class Sentences(list[str]):
    """A list that a notebook shows as bullet points."""

    def _repr_html_(self) -> str:
        return "<ul>" + "".join(f"<li>{as_html(line)}</li>" for line in self) + "</ul>"
