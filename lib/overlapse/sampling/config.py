"""Sampling configs in estimate-train-time's layout: one operation over a range of sizes."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec

from overlapse.benchmarks.sampling_tables import COLUMNS, operation_in
from overlapse.core.collectives import OPERATIONS, collective_named
from overlapse.core.errors import OverlapseError, unknown_name
from overlapse.core.parameters import read_mapping

SHIPPED = Path(__file__).parents[1] / "data" / "sampling"
Configs = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
_MOST_SIZES = 100_000
_FUNCTIONS = {name.replace("_", ""): name for name in OPERATIONS}
# These steer the layout's own tool, and say nothing that overlapse does not know.
_UNUSED = ("module_name", "targets", "first_n_column", "shapes")
_Elements = Annotated[int, msgspec.Meta(ge=1, le=2**40)]  # Of a rank's input.
_Calls = Annotated[int, msgspec.Meta(ge=0, le=10_000)]


class SamplingConfig(msgspec.Struct, kw_only=True):
    collective: str = msgspec.field(name="function_name")  # One of ours, or p2p.
    kernel: str = msgspec.field(name="kernel_name", default="")  # Labels the files.
    starts: _Elements
    steps: _Elements
    ends: _Elements
    operators: str = "add"
    warmup_shapes: _Elements | None = None
    wait: _Calls = 4
    warmup: _Calls = 6
    active: Annotated[int, msgspec.Meta(ge=1, le=10_000)] = 10

    def __post_init__(self) -> None:
        function, self.operators = self.collective, self.operators.lower()
        self.collective = _FUNCTIONS.get(re.sub(r"[-_ ]", "", function.lower()), "")
        if not self.collective:
            raise OverlapseError(f"function_name {function!r} is none of {', '.join(_FUNCTIONS)}")
        self.kernel = kernel = self.kernel or self.collective.replace("_", "")
        if not re.fullmatch(r"[A-Za-z0-9][\w-]{0,63}", kernel, re.ASCII):
            raise OverlapseError(
                f"kernel_name {kernel!r} goes into file names: use letters and digits"
            )
        if (named := operation_in(kernel)[1]) not in (None, collective_named(function)):
            raise OverlapseError(
                f"kernel_name {kernel!r} goes into file names, so the times of {function} would be "
                f"read as those of {named}. Change it, or leave it out"
            )
        if self.operators != "add" and not self.operators.startswith("mul"):
            raise OverlapseError(f"operators is {self.operators!r}, and must be add or mul")
        for key, least in (("steps", 1 + (self.operators != "add")), ("ends", self.starts)):
            if (value := getattr(self, key)) < least:
                raise OverlapseError(f"{key} must be a whole number from {least}, not {value}")
        if (count := len(self.shapes)) > _MOST_SIZES:
            raise OverlapseError(f"that makes {count} sizes, and the limit is {_MOST_SIZES}")

    @property
    def shapes(self) -> Sequence[int]:
        if self.operators == "add":
            return range(self.starts, self.ends + 1, self.steps)
        return [shape for n in range(41) if (shape := self.starts * self.steps**n) <= self.ends]


def shipped_configs() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yml"))


def read_configs(names: Configs, plan: bool) -> dict[str, SamplingConfig]:
    """By the names given. A plan that names none takes all that are shipped."""
    names = [names] if isinstance(names, str | os.PathLike) else list(names)
    if not names and not plan:
        raise OverlapseError(f"name a config file, or one of {', '.join(shipped_configs())}")
    configs = [(os.fspath(name), read_config(name)) for name in names or shipped_configs()]
    kernels = [config.kernel for _, config in configs]
    if twice := [kernel for kernel in kernels if kernels.count(kernel) > 1]:
        raise OverlapseError(f"two configs have the kernel_name {twice[0]}, and so the same files")
    return dict(configs)


def read_config(name: str | os.PathLike[str]) -> SamplingConfig:
    """From a file, or from the name of a config that ships with overlapse."""
    path = Path(name).expanduser()
    spelt = {re.sub("[-_]", "", config): config for config in shipped_configs()}
    if not path.is_file() and (config := spelt.get(re.sub("[-_]", "", str(name).lower()))):
        path = SHIPPED / f"{config}.yml"
    elif not path.exists():
        raise OverlapseError(
            f"{name} is neither a file nor a shipped config: {', '.join(shipped_configs())}"
        )
    values = read_mapping(path, _UNUSED)
    try:
        columns = values.pop("columns_name", None) or COLUMNS
        if [str(name).strip().lower() for name in columns] != [name.lower() for name in COLUMNS]:
            raise OverlapseError(f"columns_name must be {', '.join(COLUMNS)}, or be left out")
        values = {key: _single(key, value) for key, value in values.items()}
        return msgspec.convert(values, SamplingConfig)
    except OverlapseError as error:
        raise OverlapseError(f"{path}: {error}") from None
    except msgspec.ValidationError as error:
        key = re.findall(r"(\w+)`", str(error))[-1]  # Its messages end with the field.
        if key not in values:
            raise OverlapseError(f"{path}: {key} is missing") from None
        expected = "a whole number" + "".join(re.findall(r" [<>]= \d+", str(error)))
        raise OverlapseError(f"{path}: {key} must be {expected}, not {values[key]!r}") from None


def _single(key: str, value: Any) -> str | int:
    """The layout writes most values as lists of one."""
    if key not in SamplingConfig.__struct_encode_fields__:
        raise unknown_name("key", key, [*SamplingConfig.__struct_encode_fields__, "columns_name"])
    items = value if isinstance(value, list) else [value]
    if len(items) != 1:
        raise OverlapseError(f"{key} has {len(items)} entries, and a collective has one size")
    if items[0] is None:
        raise OverlapseError(f"{key} is missing")
    text: str = items[0].strip()
    digits = re.fullmatch(r"([0-9][0-9_]{0,19})(?:\.0)?", text)
    is_text = key in ("function_name", "kernel_name", "operators")
    return int(digits[1].replace("_", "")) if digits and not is_text else text
