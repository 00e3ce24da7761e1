"""CSV as programs and spreadsheets save it. A number that could be read two ways is an error."""

import csv
import io
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from overlapse.core.errors import OverlapseError

_BLANK = ("", "nan", "na", "n/a", "#n/a", "<na>", "null", "none", "-")
_PLAIN = re.compile(r"[-+]?(?:[0-9]{1,30}\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]{1,2})?")
_SPACE = re.compile(r"(?<=\d)[ '\u2019\u202f](?=\d{3})")
_GROUPED = r"[-+]?[1-9][0-9]{{0,2}}(?:[{1}][0-9]{{3}})+(?:[{0}][0-9]+)?"
# Each decimal mark, the thousands mark that goes with it, and a number that has the latter.
_MARKS = [(a, b, re.compile(_GROUPED.format(a, b))) for a, b in ((".", ","), (",", "."))]
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_MOST_TITLE_LINES, _TOP_CHARACTERS = 100, 2**18
_MOST_LINES, _LONGEST_LINE = 2_000_000, 100_000
# Where a cell may begin, to a spreadsheet that splits at semicolons or tabs.
_FORMULA = re.compile(r"^(?=\s*[-+=@])|(?<=[;\t\n])(?=[ \"]*[-+=@])")
_GUARD = re.compile(r"^'(?=\s*[-+=@])|(?<=[;\t\n])'(?=[ \"]*[-+=@])")


def no_formula(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    if not isinstance(value, str):
        return value
    # Python 3.11's csv leaves a lone \r unquoted, and it would end the row.
    return _FORMULA.sub("'", value.replace("\r\n", "\n").replace("\r", "\n"))


def unguarded(text: str) -> str:
    """The text as it was before it went into one of our CSVs."""
    return _GUARD.sub("", text)


def _key(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower().replace("µ", "u").replace("\u03bc", "u"))


def _readings(cell: str) -> dict[str, Decimal]:
    """A cell's value under each decimal mark that makes a number of it."""
    text, readings = _SPACE.sub("", cell.lower()), {}
    for mark, group, grouped in _MARKS:
        bare = text.replace(group, "") if group in text and grouped.fullmatch(text) else text
        if group not in bare and _PLAIN.fullmatch(digits := bare.replace(mark, ".")):
            readings[mark] = Decimal(digits)
    return readings


@dataclass(frozen=True)
class Record:
    line: int
    cells: dict[str, str]
    decimals: dict[str, str | None]  # Each column's decimal mark, where it shows.

    def error(self, name: str, expected: str) -> OverlapseError:
        return OverlapseError(f"line {self.line}: {name} is {self.cells[name]!r}, {expected}")

    def blank(self, name: str) -> bool:
        return self.cells.get(name, "").lower() in _BLANK

    def number(self, name: str) -> float:
        return float(self._exact(name, whole=False))

    def whole(self, name: str, least: int = 0) -> int:
        value = self._exact(name, whole=True)
        if int(value.as_tuple().exponent) > 0:
            raise self.error(name, "which may have lost digits; save the column as whole numbers")
        if value != value.to_integral_value() or not least <= value < 2**53:
            raise self.error(name, f"and must be a whole number, at least {least}")
        return int(value)

    def truth(self, name: str) -> bool:
        if (value := _TRUTH.get(self.cells[name].lower().removesuffix(".0"))) is None:
            raise self.error(name, "and must be True or False")
        return value

    def _exact(self, name: str, whole: bool) -> Decimal:
        readings = _readings(self.cells[name])
        values = set(readings.values())
        if len(values) > 1 and (mark := self.decimals[name]):
            return readings[mark]
        if len(values) > 1 and whole:
            values = {value for value in values if value == value.to_integral_value()}
        if len(values) > 1:
            remedy = "save it with no thousands mark, or with four decimals"
            raise self.error(name, f"which can be read two ways; {remedy}")
        if not values:
            raise self.error(name, "and must be a number")
        return values.pop()


@dataclass(frozen=True)
class Sheet:
    columns: list[str]
    records: list[Record]
    cut_short: bool  # The last line stops before its last cell, and is left out.


def find(
    text: str, needed: Collection[str], known: Collection[str] = (), *, counts: Collection[str] = ()
) -> Sheet | None:
    """The table under the first line that names the `needed` columns, in whatever spelling.

    The delimiter is the one that gives these columns. `counts` are columns of whole numbers.
    """
    spelt = {_key(name): name for name in (*needed, *known)}
    top = _lines(text[:_TOP_CHARACTERS])
    for index in range(min(len(top), _MOST_TITLE_LINES)):
        for delimiter in ",;\t|":
            cells, height = _heading([line[:20_000] for line in top[index : index + 5]], delimiter)
            header = [spelt.get(_key(cell), cell.strip()) for cell in cells]
            if set(needed) <= set(header):
                try:
                    return _sheet(_within_limits(text), index + height, header, delimiter, counts)
                except csv.Error as error:
                    raise OverlapseError(f"this is not valid CSV: {error}") from None
    return None


def _lines(text: str) -> list[str]:
    return io.StringIO(text.replace("\xa0", " ").replace("\0", ""), newline=None).readlines()


def _within_limits(text: str) -> list[str]:
    if max(text.count("\n"), text.count("\r")) > _MOST_LINES:
        raise OverlapseError(f"it has over {_MOST_LINES:,} lines, the limit for a table; split it")
    lines = _lines(text)
    for number, line in enumerate(lines, 1):
        if len(line) > _LONGEST_LINE:
            raise OverlapseError(
                f"line {number} has over {_LONGEST_LINE:,} characters, the limit for a table; "
                "check that its line ends are there"
            )
    return lines


def _heading(lines: list[str], delimiter: str) -> tuple[list[str], int]:
    """The first row's cells, and how many lines it takes: a spreadsheet lets a title wrap."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        return next(reader), reader.line_num
    except csv.Error:
        return next(csv.reader(lines[:1], delimiter=delimiter, skipinitialspace=True)), 1


def _check_quotes(lines: list[str], first: int, delimiter: str) -> None:
    """A stray quote would make one cell of all the rows that follow."""
    try:
        next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        raise OverlapseError(f"line {first} opens a quote that does not close; remove it") from None


def _sheet(
    lines: list[str], start: int, header: list[str], delimiter: str, counts: Collection[str]
) -> Sheet:
    columns = [name for name in header if name and not name.startswith("Unnamed: ")]
    if twice := [name for name in columns if columns.count(name) > 1]:
        raise OverlapseError(f"line {start}: the column {twice[0]} appears twice")
    width = header.index(columns[-1]) + 1
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    rows, cut_short, line = [], False, start
    for raw in reader:
        before, line = line, start + reader.line_num
        if line - before > 1:
            _check_quotes(lines[before:line], before + 1, delimiter)
        cells = [cell.strip() for cell in raw]
        if not "".join(cells).strip("-:`\x1a") or (cells[0][:1] == "#" and len(cells) < width):
            continue
        if [_key(cell) for cell in cells] == [_key(name) for name in header]:
            continue  # Files joined end to end.
        if line == len(lines) and not lines[-1].endswith("\n") and len(cells) < width:
            cut_short = True
        elif len(cells) < width or any(cells[len(header) :]):
            raise OverlapseError(f"line {line} has {len(cells)} cells, under {width} columns")
        else:
            rows.append((line, {n: c for n, c in zip(header, cells, strict=False) if n in columns}))
    marked = {n: {row[n] for _, row in rows if "," in row[n] or "." in row[n]} for n in columns}
    decimals = _decimal_marks(marked, delimiter, counts)
    return Sheet(columns, [Record(line, row, decimals) for line, row in rows], cut_short)


def _decimal_marks(
    columns: dict[str, set[str]], delimiter: str, counts: Collection[str]
) -> dict[str, str | None]:
    """The mark that a column's own numbers allow, or else all numbers, or else the counts."""
    with_comma = (cell for cells in columns.values() for cell in cells if "," in cell)
    if delimiter == "," and not any(map(_readings, with_comma)):
        return dict.fromkeys(columns, ".")
    own = {name: _certain(map(_readings, cells)) for name, cells in columns.items()}
    in_table = set().union(*own.values()) or _certain(
        [mark for mark, value in _readings(cell).items() if value == value.to_integral_value()]
        for name in counts
        for cell in columns.get(name, ())
    )
    shown = {name: marks or in_table for name, marks in own.items()}
    return {name: min(marks) if len(marks) == 1 else None for name, marks in shown.items()}


def _certain(allowed: Iterable[Collection[str]]) -> set[str]:
    """The marks of those numbers that allow only one, as 2214,381 and 1,048,576 do."""
    return {mark for marks in allowed if len(marks) == 1 for mark in marks}
