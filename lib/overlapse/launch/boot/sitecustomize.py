"""Python imports this at start-up in every process of a command that overlapse wraps.

It arranges for overlapse to be loaded if the process calls `init_process_group`, and for no signal
to be passed on that the job already has. A job may start any Python, so this file keeps to old
syntax and to the standard library.
"""

import _signal  # type: ignore[import-not-found]
import binascii
import contextlib
import functools
import importlib.machinery
import importlib.util
import json
import os
import sys
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_C10D = "torch.distributed.distributed_c10d"
_HOOKS = {  # The variable that a command sets, and its code for a rank.
    "_OVERLAPSE_OPTIONS": "overlapse.tuner.online.join",
    "_OVERLAPSE_PROFILE": "overlapse.capture.in_ranks",
    "_OVERLAPSE_WATCH": "overlapse.hangs.watch.in_ranks",
}
_RANKS = {  # A launcher's names for the rank, and for the rank on its node.
    "RANK": "LOCAL_RANK",
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_LOCAL_RANK",
    "PMI_RANK": "MPI_LOCALRANKID",
}


def _unpack() -> None:
    """Put back the variables that a launcher dropped on the way to this node (launch/wrap.py)."""
    carried = json.loads(binascii.a2b_base64(os.environ["PYTHON_OVERLAPSE"]))
    if any(name in carried and name not in os.environ for name in _HOOKS):
        for name, value in carried.items():
            os.environ.setdefault(name, value)


def _give_receipts(wrapper: int, pipe: int, inode: int) -> None:
    """Tell overlapse of each signal that is handled here (launch/signals.py).

    The script is given back the handlers that it set.
    """
    install, installed = _signal.signal, _signal.getsignal

    def handle(handler: Any, number: int, frame: Any) -> Any:
        with contextlib.suppress(OSError):  # The script may have forked, or closed the pipe.
            if os.getppid() == wrapper and os.fstat(pipe).st_ino == inode:
                os.write(pipe, b"job %d\n" % number)
        return handler(number, frame)

    def own(handler: Any) -> Any:
        return handler.args[0] if getattr(handler, "func", None) is handle else handler

    def set_handler(number: int, handler: Any) -> Any:
        noted = functools.partial(handle, handler) if callable(handler) else handler
        return own(install(number, noted))

    _signal.signal, _signal.getsignal = set_handler, lambda number: own(installed(number))
    if callable(installed(_signal.SIGINT)):
        set_handler(_signal.SIGINT, installed(_signal.SIGINT))


def _load(name: str, spec: Any) -> None:
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


def _load_overlapse() -> None:
    """The copy that started the job, which the job's own Python need not have installed."""
    if "overlapse" not in sys.modules:
        init = os.path.join(os.path.dirname(os.path.dirname(_HERE)), "__init__.py")
        _load("overlapse", importlib.util.spec_from_file_location("overlapse", init))


def _hooks() -> Any:
    if sys.version_info < (3, 11):  # noqa: UP036
        if _ACTIVE != ["_OVERLAPSE_WATCH"]:
            sys.exit("overlapse: the training script needs Python 3.11 or later")
        return []
    _load_overlapse()
    return [importlib.import_module(_HOOKS[variable]) for variable in _ACTIVE]


def _patch(c10d: Any) -> None:
    init, destroy = c10d.init_process_group, c10d.destroy_process_group

    @functools.wraps(init)
    def init_process_group(*arguments: Any, **keywords: Any) -> Any:
        for hook in _hooks():
            hook.prepare()
        result = init(*arguments, **keywords)
        for hook in _hooks():
            hook.join()
        return result

    @functools.wraps(destroy)
    def destroy_process_group(group: Any = None) -> Any:
        if group is None or group is c10d.GroupMember.WORLD:
            destroyed = [hook.leave() for hook in reversed(_hooks())]
            if any(destroyed):
                return None
        return destroy(group)

    c10d.init_process_group, c10d.destroy_process_group = init_process_group, destroy_process_group


class _Finder:
    """Patches the module as it is imported, before `torch.distributed` copies its names."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = name == _C10D and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec:
            return None
        execute = spec.loader.exec_module

        def exec_module(module: Any) -> None:
            execute(module)
            _patch(module)

        spec.loader.exec_module = exec_module
        return spec


def _start() -> None:
    sharing = max((json.loads(os.environ[variable])["sharing"] for variable in _ACTIVE), key=len)
    for rank, local_rank in reversed(list(_RANKS.items())):  # torchrun's come last, and count.
        if sharing and local_rank in os.environ:
            os.environ[local_rank] = "0"  # Scripts ask for cuda:LOCAL_RANK, and there is one GPU.
            if sharing["sharing"] == "sockets":
                os.environ["NCCL_HOSTID"] = "overlapse-rank-" + os.environ[rank]
    sys.meta_path.insert(0, _Finder())


def _chain() -> None:
    """Run the sitecustomize that this one hides, if there is one."""
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _HERE]
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if hidden:
        _load("sitecustomize", hidden)


if "PYTHON_OVERLAPSE" in os.environ:
    _unpack()
if os.environ.get("_OVERLAPSE_RECEIPTS", "").partition(" ")[0] == str(os.getppid()):
    _give_receipts(*map(int, os.environ["_OVERLAPSE_RECEIPTS"].split()))
_ACTIVE = [variable for variable in _HOOKS if variable in os.environ]
if _ACTIVE:
    _start()
_chain()
