"""Findings as a notebook shows them. This loads no plotting."""

import html


class Sentences(list[str]):
    """A list that a notebook shows as bullet points."""

    def _repr_html_(self) -> str:
        return "<ul>" + "".join(f"<li>{html.escape(line)}</li>" for line in self) + "</ul>"
