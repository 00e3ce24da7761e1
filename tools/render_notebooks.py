"""Store each notebook with its results, drawn from the recorded runs: `make notebooks`.

    python tools/render_notebooks.py [NOTEBOOK...]

Nothing is measured. A notebook is left as it was if its outputs would name a path of this machine.
"""

import base64
import contextlib
import io
import json
import re
import sys
import tempfile
from pathlib import Path

import nbformat
from nbformat import NotebookNode
from PIL import Image

from overlapse.core.errors import OverlapseError
from overlapse.study.execute import execute
from overlapse.study.notebooks import FOLDERS, shipped

MOST_BYTES = 250_000
LABEL = (
    "**The outputs on this page are recorded.** They were drawn from data that comes with "
    "overlapse, on the hardware that each result names. Run All replaces them."
)
ON_CPU = " These times are from two CPU cores, and only show the method."
_PATH = re.compile(r"(?<![\w./<)])/[\w.-]+/[\w./-]+")
_COLOURS = 96


def small(png: str) -> str:
    """A figure has few colours, and with a palette takes a third of the bytes."""
    image = Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB")
    palette = image.quantize(
        _COLOURS, Image.Quantize.MAXCOVERAGE, kmeans=1, dither=Image.Dither.NONE
    )
    palette.save(buffer := io.BytesIO(), "png", optimize=True)
    return base64.b64encode(buffer.getvalue()).decode()


def stored(output: NotebookNode, notebook: Path) -> NotebookNode:
    data = output.get("data", {})
    text = output.get("text", "") + json.dumps({k: v for k, v in data.items() if k != "image/png"})
    if output.get("name") == "stderr":
        raise OverlapseError(f"{notebook.name} prints a warning: {output.text}")
    if path := _PATH.search(text):
        raise OverlapseError(f"an output of {notebook.name} names a path: {path[0]}")
    if "image/png" in data:
        data["image/png"] = small(data["image/png"])
    return output


def render(path: Path) -> int:
    """Cells tagged `save` are not run, since a visitor could not follow their link."""
    notebook = nbformat.read(path, as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    run = [cell for cell in cells if "save" not in cell.metadata.get("tags", [])]
    (first,) = (cell for cell in cells if "parameters" in cell.metadata.get("tags", []))
    parameters = {"from_run": "example"} if "\nfrom_run = " in first.source else {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        nbformat.write(nbformat.from_dict(notebook | {"cells": run}), path.name)
        with contextlib.redirect_stdout(io.StringIO()):
            execute(Path(path.name), Path("done.ipynb"), parameters)
        outputs = {cell.id: cell.outputs for cell in nbformat.read("done.ipynb", 4).cells}
    for number, cell in enumerate(cells, 1):
        cell.outputs = [stored(output, path) for output in outputs.get(cell.id, [])]
        cell.execution_count = number if cell in run else None
        for output in cell.outputs:
            if "execution_count" in output:
                output.execution_count = number
    label = LABEL + ON_CPU * ("CPU, gloo" in json.dumps(outputs))
    first.outputs = [nbformat.v4.new_output("display_data", {"text/markdown": label})]
    text = nbformat.writes(notebook) + "\n"
    if (size := len(text.encode())) > MOST_BYTES:
        raise OverlapseError(f"{path.name} would take {size:,} bytes, over {MOST_BYTES:,}")
    path.write_text(text, encoding="utf-8")
    return size


def main(names: list[str]) -> None:
    ours = [path for folder in FOLDERS for path in sorted((shipped() / folder).glob("*.ipynb"))]
    for path in [Path(name).absolute() for name in names] or ours:
        try:
            print(f"Wrote {render(path):,} bytes to {path}", flush=True)
        except OverlapseError as error:
            sys.exit(f"render_notebooks: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
