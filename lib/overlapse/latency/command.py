"""`fit`, `predict` and `whatif`."""

import argparse
import contextlib
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from overlapse.core.collectives import format_size, parse_size
from overlapse.core.commands import Commands, show

if TYPE_CHECKING:
    from overlapse.latency.model import LatencyModel

_WHERE = ("nodes", "gpus_per_node", "gpu")


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextlib.contextmanager
def _warnings_said() -> Iterator[None]:
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always", UserWarning)
        yield
    for note in notes:
        _say(f"overlapse: {note.message}")


def _fit(arguments: argparse.Namespace) -> int:
    from overlapse.latency.fit import fit
    from overlapse.latency.model import LatencyModel
    from overlapse.latency.store import check_free

    check_free(Path(arguments.out).expanduser(), arguments.overwrite)
    fitted = fit(arguments.paths, arguments.collective, arguments.search, arguments.threads, _say)
    model = LatencyModel(fitted)
    for note in model.notes:
        _say(f"overlapse: {note}")
    with _warnings_said():
        model.save(arguments.out, overwrite=arguments.overwrite)
    curves = model.curves.loc[:, :"error_pct"]  # type: ignore[misc]
    for name in ("min_bytes", "max_bytes"):
        curves[name] = curves[name].map(format_size)
    curves = curves.rename(columns={"min_bytes": "from", "max_bytes": "to"})
    show(
        f"{curves.to_string(index=False, float_format='{:.2f}'.format)}\n\n"
        f"error_pct is the mean error on sizes left out of the fit. Saved as {arguments.out}."
    )
    return 0


def _load(path: str) -> "LatencyModel":
    from overlapse.latency.model import LatencyModel

    with _warnings_said():
        return LatencyModel.load(path, progress=_say)


def _predict(arguments: argparse.Namespace) -> int:
    from overlapse.results.csv_export import csv_text

    sizes = [parse_size(size) for size in arguments.bytes]
    model = _load(arguments.model)
    asked = {name: getattr(arguments, name) for name in (*_WHERE, "dtype")}
    table = model.predict(arguments.collective, size_bytes=sizes, **asked)
    if arguments.csv:
        show(csv_text(table))
    else:
        show(
            f"{table.to_string(index=False, float_format='{:.2f}'.format)}\n\n"
            f"low_us to high_us is a 90% interval. From {' and '.join(table.attrs['from'])}."
        )
    return 0


def _whatif(arguments: argparse.Namespace) -> int:
    from overlapse.results.csv_export import csv_text
    from overlapse.workloads.workload_file import read_workload

    workload = read_workload(arguments.workload)
    options = {name: getattr(arguments, name) for name in (*_WHERE, "grow", "keep_traced")}
    model = _load(arguments.model)
    step = model.predict_step(workload, **options)
    for note in step.notes:
        _say(f"overlapse: {note}")
    if arguments.csv:
        show(csv_text(step.calls if arguments.calls else step.summary))
        return 0
    calls = step.calls.assign(size_bytes=step.calls["size_bytes"].map(format_size))
    tables = [*[calls.rename(columns={"size_bytes": "size"})] * arguments.calls, step.summary]
    texts = [table.to_string(index=False, float_format="{:.1f}".format) for table in tables]
    legend = (
        "communication sums the busiest rank's calls; exposed is what calls add to the step.\n"
        "low_us and high_us put every call at that end of its 90% interval."
    )
    show("\n\n".join([*texts, legend]))
    return 0


def _add_target(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("model", metavar="MODEL", help="what overlapse fit wrote, or a folder of tables to fit")
    flag("--nodes", required=True, type=int, metavar="N", help="number of nodes")
    flag("--gpus-per-node", required=True, type=int, metavar="G", help="ranks on each node")
    flag("--gpu", metavar="NAME", help="the GPU, if the model holds several")
    flag("--csv", action="store_true", help="print only CSV")


def add(command: Commands) -> None:
    fit = command(
        _fit, "fit latency models to measured times", "overlapse fit regressors/nccl --out model"
    )
    fit.add_argument(
        "paths",
        nargs="+",
        metavar="PATH",
        help="anything that overlapse read takes, a regressor folder, or vidur's network tables",
    )
    fit.add_argument(
        "--out",
        required=True,
        metavar="MODEL",
        help="a folder, which estimate-train-time can use too, or one file ending in .json",
    )
    fit.add_argument(
        "--overwrite",
        action="store_true",
        help="replace an earlier model, and tables of the same name",
    )
    fit.add_argument(
        "--search", action="store_true", help="choose every model again, whatever {GPU}.csv says"
    )
    fit.add_argument(
        "--collective", metavar="C", help="the collective, for rows that could be of several"
    )
    fit.add_argument(
        "--threads", type=int, metavar="N", help="curves fitted at once (default: cores, up to 8)"
    )

    predict = command(
        _predict,
        "predict a collective's time, with a 90 percent interval",
        "overlapse predict model --collective all_reduce --nodes 2 --gpus-per-node 4 --bytes 1G",
    )
    _add_target(predict)
    predict.add_argument("--collective", required=True, metavar="C", help="such as all_reduce")
    predict.add_argument(
        "--bytes",
        required=True,
        nargs="+",
        action="extend",
        metavar="B",
        help="sizes of the whole buffer, such as 4194304 or 4M",
    )
    predict.add_argument("--dtype", metavar="T", help="the precision, if the model holds several")

    whatif = command(
        _whatif,
        "predict a traced step's communication on another topology or cluster",
        "overlapse whatif model analysis/workload.json --nodes 8 --gpus-per-node 4",
    )
    _add_target(whatif)
    flag = whatif.add_argument
    flag("workload", metavar="WORKLOAD", help="the workload.json that overlapse trace wrote")
    flag("--grow", metavar="GROUP", help="the data-parallel group, which gets the added ranks")
    flag("--keep-traced", action="store_true", help="use traced times where the model has none")
    flag("--calls", action="store_true", help="show each kind of call; with --csv, only those")
