"""Python imports this at start-up in every process under `overlapse tune` or `overlapse apply`.

It only arranges for overlapse to be loaded if the process calls `init_process_group`. A job may
start any Python, so this file keeps to old syntax and to the standard library.
"""

import functools
import importlib.machinery
import importlib.util
import json
import os
import sys
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_C10D = "torch.distributed.distributed_c10d"


def _load(name: str, spec: Any) -> None:
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


def _overlapse() -> Any:
    """The copy that started the job, which the job's own Python need not have installed."""
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("overlapse: the training script needs Python 3.11 or later")
    if "overlapse" not in sys.modules:
        init = os.path.join(os.path.dirname(os.path.dirname(_HERE)), "__init__.py")
        _load("overlapse", importlib.util.spec_from_file_location("overlapse", init))
    return importlib.import_module("overlapse.online._join")


def _patch(c10d: Any) -> None:
    init, destroy = c10d.init_process_group, c10d.destroy_process_group

    @functools.wraps(init)
    def init_process_group(*arguments: Any, **keywords: Any) -> Any:
        _overlapse().prepare()
        result = init(*arguments, **keywords)
        _overlapse().join()
        return result

    @functools.wraps(destroy)
    def destroy_process_group(group: Any = None) -> Any:
        if group is None or group is c10d.GroupMember.WORLD:
            _overlapse().leave()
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
    sharing = json.loads(os.environ["_OVERLAPSE_OPTIONS"])["sharing"]
    if sharing and "LOCAL_RANK" in os.environ:
        os.environ["LOCAL_RANK"] = "0"  # Scripts ask for cuda:LOCAL_RANK, and there is one GPU.
        if sharing["sharing"] == "sockets":
            os.environ["NCCL_HOSTID"] = "overlapse-rank-" + os.environ["RANK"]
    sys.meta_path.insert(0, _Finder())


def _chain() -> None:
    """Run the sitecustomize that this one hides, if there is one."""
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _HERE]
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if hidden:
        _load("sitecustomize", hidden)


if "_OVERLAPSE_OPTIONS" in os.environ:
    _start()
_chain()
