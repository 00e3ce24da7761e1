"""The link from a notebook to its report."""

import html
import os
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from overlapse.core.errors import OverlapseError
from overlapse.core.runs import Run, shown


@dataclass(frozen=True, repr=False)
class ReportLink:
    file: Path

    def __repr__(self) -> str:
        return f"The report is {shown(self.file)}, with its tables and figures beside it."

    def _repr_html_(self) -> str:
        """A browser starts from the notebook's folder, which need not be the working one."""
        notebook = Path(os.environ.get("JPY_SESSION_NAME", ""))
        start = notebook.parent if notebook.is_absolute() else Path.cwd()
        target, text = quote(os.path.relpath(self.file, start)), html.escape(shown(self.file))
        return f'Open the report: <a href="{target}">{text}</a>. Its tables are beside it as CSV.'


def report_link(folder: str | os.PathLike[str]) -> ReportLink:
    """What a notebook shows as a link to a folder's report, as in `report_link(x.save())`."""
    if not (file := Run(folder).report_file).is_file():
        raise OverlapseError(f"{shown(file.parent)} has no report yet: call save() first")
    return ReportLink(file)
