"""Notebook parameters: checked by name, type and range before anything is measured."""

import ast
import dataclasses
import inspect
import math
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from overlapse.core.collectives import parse_size
from overlapse.core.errors import OverlapseError, unknown_name
from overlapse.core.files import read_text
from overlapse.core.machine import Machine

Check = Callable[[Any], Any]
_MOST_BYTES = 2**16
_MOST_NAMES = 200  # Aliases could give every name the same long list.


def parameter(default: Any, check: Check, means: str = "", *, stored: bool = True) -> Any:
    """A parameter's one declaration. `means` is its comment in the notebook's first cell.

    The value passes through `check`, and may be None only if the default is. A default that depends
    on the machine is a function of the parameters and the machine, and is None until `resolved`.
    One that does not shape the samples is not `stored`, and may differ when a run resumes.
    """
    rule = default if callable(default) else None
    metadata = {"check": check, "means": means, "stored": stored, "rule": rule}
    return dataclasses.field(default=None if rule else default, metadata=metadata)


# papermill and command lines hand over text, so each check also takes its own type spelt out.


def whole(low: int, high: int = 10**9) -> Check:
    def check(value: object) -> int:
        if isinstance(value, str) and re.fullmatch(r"\s*-?[0-9]{1,18}\s*", value):
            value = int(value)
        if type(value) is not int or not low <= value <= high:
            limits = f"of at least {low}" if high == 10**9 else f"from {low} to {high}"
            raise OverlapseError(f"expected a whole number {limits}, not {value!r}")
        return value

    return check


def _with_point(value: Any) -> Any:
    """A number with a decimal comma and perhaps a unit, as Python writes it."""
    if not (isinstance(value, str) and re.fullmatch(r"\s*[0-9]+,[0-9]+\s*[A-Za-z]*\s*", value)):
        return value
    if re.match(r"\s*[1-9][0-9]{0,2},[0-9]{3}(?![0-9])", value):
        raise OverlapseError(
            f"{value!r} can be read two ways: write {value.replace(',', '')} "
            f"or {value.replace(',', '.')}"
        )
    return value.replace(",", ".")


def positive(value: object) -> float:
    value = _with_point(value)
    try:
        number = float(value) if type(value) in (int, float, str) else math.nan  # type: ignore[arg-type]
    except (ValueError, OverflowError):
        number = math.nan
    if not 0 < number <= 10**9:
        limit = " and at most 1e9" if number > 0 else ""
        raise OverlapseError(f"expected a number above 0{limit}, not {value!r}")
    return number


def size(value: Any) -> int:
    """Sizes are whole multiples of 16 bytes, which every type and NCCL's alignment divide."""
    size_bytes = parse_size(_with_point(value))
    if size_bytes % 16 or not 0 < size_bytes <= 2**36:
        raise OverlapseError(f"expected a multiple of 16 bytes up to 64 GiB, not {value!r}")
    return size_bytes


def switch(value: object) -> bool:
    words = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
    if str(value).strip().lower() not in words:
        raise OverlapseError(f"expected true or false, not {value!r}")
    return words[str(value).strip().lower()]


def path(value: object) -> str:
    if type(value) is int:  # papermill reads a folder called 2026 as a number.
        return str(value)
    if not isinstance(value, str | os.PathLike) or not str(value):
        raise OverlapseError(f"expected a path, not {value!r}")
    return str(value)


def one_of(*names: str) -> Check:
    def check(value: object) -> str:
        if str(value).strip().lower() not in names:
            raise OverlapseError(f"expected one of {', '.join(names)}, not {value!r}")
        return str(value).strip().lower()

    return check


def several(each: Check) -> Check:
    def check(value: object) -> tuple[Any, ...]:
        if isinstance(value, str):
            parts = re.split("[,;]", value.strip(" []()"))
            value = [item.strip(" '\"") for item in parts if item.strip()]
        items = value if isinstance(value, list | tuple) else [value]
        if not items:
            raise OverlapseError("expected at least one value")
        return tuple(dict.fromkeys(map(each, items)))

    return check


@dataclass(frozen=True, kw_only=True)
class Parameters:
    """What every notebook takes."""

    out: str | None = parameter(
        None,
        path,
        "The run folder. None resumes a stopped run in ./runs, or makes a new one.",
        stored=False,
    )
    from_run: str | None = parameter(
        None,
        path,
        'A saved run to open in place of measuring. "example" is a recorded one.',
        stored=False,
    )

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.default is None and str(value).lower() in ("none", "null"):
                value = None
            else:
                try:
                    value = field.metadata["check"](value)
                except OverlapseError as error:
                    raise OverlapseError(f"parameter {field.name}: {error}") from None
            object.__setattr__(self, field.name, value)

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        for name in values:
            if name not in cls.names():
                raise unknown_name("parameter", name, cls.names())
        return cls(**values)

    @classmethod
    def signature(cls) -> inspect.Signature:
        """For `help()` and Jupyter, which would otherwise show only `**parameters`."""
        keyword = partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
        fields = dataclasses.fields(cls)
        return inspect.Signature([keyword(field.name, default=field.default) for field in fields])

    def as_saved(self, values: Mapping[str, Any]) -> Self:
        """A saved run's parameters, with which those that were asked for must agree."""
        saved = self.of(values)
        was, defaults = saved.measured(), type(self)().measured()
        for name, value in self.measured().items():
            if value not in (was[name], defaults[name]):
                raise OverlapseError(
                    f"{self.from_run} was made with {name} {was[name]}, not {value}. A saved run "
                    f"keeps its own parameters. To open it, set {name} back to {defaults[name]}. "
                    "To measure with the new value, set from_run to None."
                )
        return saved

    def measured(self) -> dict[str, Any]:
        """The parameters that shape the samples, as JSON types."""
        return self.as_json([f.name for f in dataclasses.fields(self) if f.metadata["stored"]])

    def as_json(self, names: Collection[str]) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in names}
        return {name: list(v) if isinstance(v, tuple) else v for name, v in values.items()}


@dataclass(frozen=True, kw_only=True)
class LaunchParameters(Parameters):
    """For whatever starts ranks."""

    backend: str = parameter("auto", one_of("auto", "nccl", "gloo"), "auto, nccl or gloo.")
    ranks: int | None = parameter(
        None, whole(2, 4096), "None is one for each GPU, and at least two."
    )
    nccl_library: str | None = parameter(
        None, path, "A libnccl.so.2 to use in place of torch's.", stored=False
    )
    mps: bool = parameter(
        True, switch, "Whether ranks that share a GPU run under CUDA MPS.", stored=False
    )
    stall_seconds: float = parameter(
        120,
        positive,
        "How long ranks may go without progress before the run is ended.",
        stored=False,
    )
    seed: int = parameter(0, whole(0), "For the order within blocks.")

    def defaults_for(self, machine: Machine) -> dict[str, Any]:
        """Files that are read in place of measuring get none: there, None selects every row."""
        rules = {field.name: field.metadata["rule"] for field in dataclasses.fields(self)}
        return {n: rule(self, machine) for n, rule in rules.items() if rule and not machine.source}

    def resolved(self, machine: Machine) -> Self:
        defaults = {"ranks": machine.ranks} | self.defaults_for(machine)
        missing: dict[str, Any] = {n: v for n, v in defaults.items() if getattr(self, n) is None}
        return dataclasses.replace(self, backend=machine.backend, **missing)


def in_notebook(namespace: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """The known names, and whatever else the parameter cells set.

    papermill only warns about a name that the notebook lacks. Its injected cell begins with
    "# Parameters", as ours do, so the kernel's history shows every name that was passed.
    """
    cells = {
        source.partition("\n")[0]: source
        for source in namespace.get("In", [])
        if source.startswith("# Parameters")
    }
    assigned = [
        node.id
        for source in cells.values()
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    ]
    return {name: namespace[name] for name in [*known, *assigned] if name in namespace}


def check_parameters(namespace: Mapping[str, Any], *names: str) -> None:
    """Refuse a mistyped parameter, given a notebook's `globals()` and its parameters' names.

    Any other name that the parameter cell or papermill sets is an error.
    """
    for name in in_notebook(namespace, ()):
        if name not in names:
            raise unknown_name("parameter", name, names)


def read_mapping(path: Path, ignored: Collection[str] = ()) -> dict[str, Any]:
    """A parameter file: YAML, with names and their values.

    Values stay text, for the parameters to convert: YAML would read 010 as 8 and 1:30 as 90.
    """
    import yaml

    text = read_text(path, _MOST_BYTES).replace("\xa0", " ").replace("\t", "  ")
    try:
        document = yaml.compose(text, yaml.BaseLoader)
    except RecursionError:
        raise OverlapseError(f"{path} is nested too deeply: it takes values and lists") from None
    except yaml.YAMLError as error:
        raise OverlapseError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if document is not None and not isinstance(document, yaml.MappingNode):
        raise OverlapseError(f"{path} must hold lines of the form 'name: value'")
    if document and len(document.value) > _MOST_NAMES:
        raise OverlapseError(f"{path} sets over {_MOST_NAMES} names, the limit for such a file")
    values: dict[str, Any] = {}
    for key, node in document.value if document else []:
        where = f"{path}, line {key.start_mark.line + 1}"
        if isinstance(key, yaml.ScalarNode) and key.value.strip().lower() in ignored:
            continue
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if not all(isinstance(item, yaml.ScalarNode) for item in [key, *items]):
            raise OverlapseError(f"{where}: expected a value or a list of values")
        name = key.value.strip().lower()
        if name in values:
            raise OverlapseError(f"{where}: {name} is set twice")
        texts = [None if item.value in ("", "~") else item.value for item in items]
        values[name] = texts if isinstance(node, yaml.SequenceNode) else texts[0]
    return values
