"""A CSV file as people save it: any common separator, a title above the header, empty rows, any letter case."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from decimal import Decimal
from functools import cached_property, partial
from itertools import islice
from typing import Final, TypeVar

from msgspec import Struct

from apportion.adapters.simulator import cells
from apportion.adapters.simulator.files import TextFile
from apportion.adapters.simulator.trace import InputError
from apportion.core.quantities import MAX_TYPES
from apportion.core.resources import Resources

HEADER_WITHIN: Final = 50
MAX_COLUMNS: Final = 256

_SEPARATORS: Final = ",;\t|"
_TOTALS: Final = frozenset({"total", "totals", "grand total", "sum"})
_FRACTION: Final = re.compile(r"[+-]?(?:\d+|\d{1,3}(?:[., \u00a0\u202f]\d{3})+)([.,])(?:\d{1,2}|\d{4,})|0([.,])\d{3}")
_LIKE_AN_AMOUNT: Final = re.compile(r"[+-]?[\d.,' \u00a0\u202f]+(e[+-]?\d+|[a-z]{1,3})?", re.IGNORECASE)

Value = TypeVar("Value")


class Row(Struct, frozen=True, gc=False):
    line: int
    cells: dict[str, str]
    """By the column's name in lower case, without surrounding space."""


def find_table(file: TextFile, layouts: Mapping[Value, Collection[str]]) -> tuple[Value, Table]:
    """The first line that has all the columns of one of the layouts is the header."""
    nearest: tuple[float, int | None, list[str]] = (0.4, None, [])
    for line, text in enumerate(islice(file.lines(), HEADER_WITHIN), 1):
        for separator in _SEPARATORS:
            header = [cell.strip() for cell in next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])]
            names = {cell.lower() for cell in header}
            for layout, columns in layouts.items():
                missing = [column for column in columns if column not in names]
                if not missing:
                    return layout, Table(file, separator, line, header)
                if (found := 1 - len(missing) / len(columns)) > nearest[0]:
                    nearest = (found, line, missing)
    if not file.data.strip():
        raise InputError(file.source, None, "the file is empty")
    if nearest[1]:
        raise InputError(file.source, nearest[1], f"the header has no column {' or '.join(map(repr, nearest[2]))}")
    wanted = " and ".join(map(repr, next(iter(layouts.values()))))
    raise InputError(file.source, 1, f"the first {HEADER_WITHIN} lines have no header that names {wanted}")


class Table:
    def __init__(self, file: TextFile, separator: str, header_line: int, header: Sequence[str]) -> None:
        self.file = file
        self.header_line = header_line
        self._separator = separator
        self._shapes: dict[tuple[str, ...], Resources] = {}
        width = max(index for index, cell in enumerate(header, 1) if cell)
        if width > MAX_COLUMNS:
            raise self.error(header_line, f"the header has more than {MAX_COLUMNS} columns")
        self._keys = [cell.lower() for cell in header[:width]]
        self.columns: dict[str, str] = {}
        """The spelling in the header, by the name in lower case. A column with no name is left out."""
        for cell in filter(None, header):
            if cell.lower() in self.columns:
                raise self.error(header_line, f"there are two columns named {cells.quoted(cell)}")
            if len(cell) > cells.MAX_NAME:
                raise self.error(header_line, f"a column's name is longer than {cells.MAX_NAME} characters")
            self.columns[cell.lower()] = cell

    def error(self, line: int | None, cause: str) -> InputError:
        return InputError(self.file.source, line, cause)

    def __iter__(self) -> Iterator[Row]:
        lines = islice(self.file.lines(), self.header_line, None)
        reader = csv.reader(lines, delimiter=self._separator, skipinitialspace=True, strict=True)
        keys, line, held = self._keys, self.header_line + 1, None
        try:
            for raw in reader:
                values = [cell.strip() for cell in raw]
                if any(values):
                    if len(values) < len(keys) or any(values[len(keys) :]):
                        raise self.error(line, f"the header has {len(keys)} columns, but this row has {len(values)}")
                    if held:
                        yield held
                    held = Row(line, dict(zip(keys, values, strict=False)))
                line = self.header_line + reader.line_num + 1
        except csv.Error as error:
            raise self.error(line, f"a quote is misplaced or never closed ({error})") from None
        if held:
            if next(filter(None, held.cells.values()), "").lower().rstrip(":") in _TOTALS:
                raise self.error(held.line, "the last row looks like a row of totals; delete it")
            yield held

    def read(self, row: Row, column: str, parse: Callable[[str], Value]) -> Value:
        text = row.cells.get(column, "")
        try:
            return parse(text)
        except InputError:  # From another row, met in the search for the decimal mark.
            raise
        except ValueError as error:
            problem = f"{cells.quoted(text)} {error}" if text else "is empty"
            raise self.error(row.line, f"{column} {problem}") from None

    def name(self, row: Row, column: str) -> str:
        return self.read(row, column, cells.name)

    def number(self, row: Row, column: str) -> int | Decimal:
        return self.read(row, column, lambda text: cells.number(text, self.decimal_mark))

    def whole(self, row: Row, column: str, lowest: int, highest: int) -> int:
        return self.read(row, column, lambda text: cells.whole(cells.number(text, self.decimal_mark), lowest, highest))

    def elapsed(self, row: Row, column: str) -> int:
        return self.read(row, column, lambda text: cells.elapsed(text, self.decimal_mark))

    def resources(self, row: Row, kinds: Mapping[str, str], *, capacity: bool = False) -> Resources:
        """`kinds` gives the resource type of each column, the same for every row. An empty cell is none of it."""
        texts = tuple([row.cells[column] for column in kinds])
        if texts not in self._shapes:
            parse = partial(cells.amount, round_up=not capacity, decimal_mark=self.decimal_mark)
            given = {kind: self.read(row, at, partial(parse, kind)) for at, kind in kinds.items() if row.cells[at]}
            self._shapes[texts] = Resources(given).without_zeros()
        return self._shapes[texts]

    def resource_columns(self, others: Collection[str], needed: Collection[str]) -> tuple[list[str], list[str]]:
        """Of the columns not in `others`, those of resources, and notes on those that hold only text.

        A column in `needed` is a resource whatever it holds, so that a mistake in it is reported.
        """
        candidates = [column for column in self.columns if column not in others]
        unsure, filled = {column for column in candidates if column not in needed}, set()
        for row in self if unsure else ():
            for column in [column for column in unsure if row.cells[column]]:
                filled.add(column)
                if _LIKE_AN_AMOUNT.fullmatch(row.cells[column]):
                    unsure.remove(column)
            if not unsure:
                break
        if len(candidates) - len(unsure) > MAX_TYPES:
            raise self.error(self.header_line, f"more than {MAX_TYPES} columns hold resources")
        notes = [
            f"{self.file.source}: column {cells.quoted(self.columns[column])} holds no amounts, and is left out"
            for column in candidates
            if column in unsure and column in filled
        ]
        return [column for column in candidates if column not in unsure], notes

    def decimal_mark(self, mark: str) -> str | None:
        if mark == "." and self._separator == ",":
            return "."
        if len(self._decimal_marks) == 1:
            return next(iter(self._decimal_marks))
        # Semicolons are the sign of a locale where a point may set off thousands.
        return "." if mark == "." and self._separator != ";" and not self._decimal_marks else None

    @cached_property
    def _decimal_marks(self) -> set[str]:
        """The marks of the fractions that can be read only one way."""
        texts = (text for row in self for text in row.cells.values() if len(text) <= cells.MAX_DIGITS)
        return {match[1] or match[2] for text in texts if (match := _FRACTION.fullmatch(text))}
