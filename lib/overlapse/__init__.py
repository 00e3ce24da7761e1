"""Measure NCCL beside compute, and tune it for step time.

The names in `__all__` are the public API. They load on first use, so that importing overlapse
loads neither torch nor plotting.
"""

import importlib
from typing import TYPE_CHECKING, Any

from overlapse._version import __version__ as __version__

if TYPE_CHECKING:
    from overlapse._errors import LaunchError, OverlapseError
    from overlapse._settings import Policy, Position, Rule, Setting
    from overlapse.formats._policy import read_policy, write_policy
    from overlapse.study._baseline import Baseline
    from overlapse.study._contention import Contention
    from overlapse.study._iteration import IterationProxy
    from overlapse.study._run import run_study
    from overlapse.study._tuning import Tuning
    from overlapse.tuner._build import plugin_path

_HOMES = {
    "_errors": ("LaunchError", "OverlapseError"),
    "_settings": ("Policy", "Position", "Rule", "Setting"),
    "formats._policy": ("read_policy", "write_policy"),
    "study._baseline": ("Baseline",),
    "study._contention": ("Contention",),
    "study._iteration": ("IterationProxy",),
    "study._run": ("run_study",),
    "study._tuning": ("Tuning",),
    "tuner._build": ("plugin_path",),
}

__all__ = [
    "Baseline",
    "Contention",
    "IterationProxy",
    "LaunchError",
    "OverlapseError",
    "Policy",
    "Position",
    "Rule",
    "Setting",
    "Tuning",
    "plugin_path",
    "read_policy",
    "run_study",
    "write_policy",
]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"overlapse.{home}"), name)
    raise AttributeError(f"module 'overlapse' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
