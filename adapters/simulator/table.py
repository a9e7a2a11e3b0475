"""A CSV file as people save it: any common separator, a title above the header, empty rows, any letter case."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property
from itertools import islice
from typing import Final, TypeVar

from msgspec import Struct

from apportion.adapters.simulator import cells, screening
from apportion.adapters.simulator.files import TextFile, as_lines
from apportion.adapters.simulator.trace import InputError
from apportion.core.quantities import MAX_TYPES
from apportion.core.resources import Resources

HEADER_WITHIN: Final = 50
MAX_COLUMNS: Final = 256
WIDE_ROWS: Final = 10_000

_SEPARATORS: Final = ",;\t|"
_TOTALS: Final = frozenset({"total", "totals", "grand total", "sum"})
_LIKE_AN_AMOUNT: Final = re.compile(r"[+-]?[\d.,' \u00a0\u202f]+(e[+-]?\d+|[a-z]{1,3})?", re.IGNORECASE)

Value = TypeVar("Value")


class Row(Struct, frozen=True, gc=False):
    line: int
    cells: dict[str, str]
    """By the column's name in lower case, without surrounding space."""


def _looks_like_totals(row: Row) -> bool:
    return next(filter(None, row.cells.values()), "").lower().rstrip(":") in _TOTALS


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
        self._sample: list[Row] | None = None
        self._separator = separator
        self._resources: dict[tuple[str, ...], Resources] = {}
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

    def cell_error(self, row: Row, column: str, problem: str) -> InputError:
        text = row.cells.get(column)
        return self.error(row.line, f"{column} {cells.quoted(text)} {problem}" if text else f"{column} is empty")

    def __iter__(self) -> Iterator[Row]:
        return self._all_rows() if self._sample is None else iter(self._sample)

    @property
    def is_sample(self) -> bool:
        return self._sample is not None

    def sample(self, plain: Mapping[str, str]) -> Table:
        """The same table with only its first row, and some in which a cell is unlike its column's pattern."""
        first = list(islice(self, 1))
        amounts = {column for row in first for column, text in row.cells.items() if _LIKE_AN_AMOUNT.fullmatch(text)}
        contents = [plain.get(key, f"{screening.AMOUNT}|" if key in amounts else screening.TEXT) for key in self._keys]
        plain_row = screening.csv_row(contents, self._separator)
        part = copy(self)
        part._resources = {}  # Its columns of resources may be fewer.
        part._sample = first + [
            row
            for line, text in screening.odd_rows(self.file.data, self._start, plain_row, self._any_row)
            for row in islice(self._rows(as_lines(text), line), 1)
            if not _looks_like_totals(row)  # Only reading can tell whether it is the last.
        ]
        return part

    @cached_property
    def _start(self) -> int:
        """Where the line after the header begins."""
        above = screening.compiled(rf"(?:[^\r\n]*{screening.LINE_END}){{{self.header_line}}}")
        return int(above.match(self.file.data).end())

    @property
    def _any_row(self) -> str:
        cell = screening.csv_cell(screening.TEXT, self._separator)
        return f"(?:{cell}[{self._separator}])*{cell}{screening.LINE_END}"

    def _all_rows(self) -> Iterator[Row]:
        last = None
        for row in self._rows(islice(self.file.lines(), self.header_line, None), self.header_line + 1):
            if last:
                yield last
            last = row
        if last:
            if _looks_like_totals(last):
                raise self.error(last.line, "the last row looks like a row of totals; delete it")
            yield last

    def _rows(self, lines: Iterable[str], first_line: int) -> Iterator[Row]:
        reader = csv.reader(lines, delimiter=self._separator, skipinitialspace=True, strict=True)
        keys, width, line = self._keys, len(self._keys), first_line
        try:
            for written in reader:
                texts = list(map(str.strip, written))
                if any(texts):
                    if len(texts) != width and (len(texts) < width or any(texts[width:])):
                        raise self.error(line, f"the header has {width} columns, but this row has {len(texts)}")
                    yield Row(line, dict(zip(keys, texts, strict=False)))
                line = first_line + reader.line_num
        except csv.Error as error:
            raise self.error(line, f"a quote is misplaced or never closed ({error})") from None

    def read(self, row: Row, column: str, parse: Callable[[str], Value]) -> Value:
        try:
            return parse(row.cells.get(column, ""))
        except ValueError as error:
            raise self.cell_error(row, column, str(error)) from None

    def name(self, row: Row, column: str) -> str:
        return self.read(row, column, cells.name)

    def whole(self, row: Row, column: str, lowest: int, highest: int) -> int:
        return self.read(row, column, lambda text: cells.whole(cells.number(text, self.decimal_mark), lowest, highest))

    def elapsed(self, row: Row, column: str) -> int:
        return self.read(row, column, lambda text: cells.elapsed(text, self.decimal_mark))

    def amount(self, row: Row, column: str, kind: str, *, round_up: bool) -> int:
        """An empty cell is none of it."""
        if not row.cells[column]:
            return 0
        return self.read(row, column, lambda text: cells.amount(kind, text, self.decimal_mark, round_up=round_up))

    def resources(self, row: Row, kinds: Mapping[str, str], *, round_up: bool) -> Resources:
        """`kinds` gives the resource type of each column. Rows that are written alike share one value."""
        written = tuple(map(row.cells.__getitem__, kinds))
        if written not in self._resources:
            amounts = {kind: self.amount(row, column, kind, round_up=round_up) for column, kind in kinds.items()}
            self._resources[written] = Resources(amounts).without_zeros()
        return self._resources[written]

    def resource_columns(self, others: Collection[str], needed: Collection[str]) -> tuple[list[str], list[str]]:
        """Of the columns not in `others`, those of resources, and notes on those that hold only text.

        A column in `needed` is a resource whatever it holds, so that a mistake in it is reported.
        """
        candidates = [column for column in self.columns if column not in others]
        unsure, filled = {column for column in candidates if column not in needed}, set()
        is_wide = len(candidates) > MAX_TYPES  # Then the limit must not wait for the end of a large file.
        for row in islice(self, WIDE_ROWS if is_wide else None) if unsure else ():
            for column in [column for column in unsure if row.cells[column]]:
                filled.add(column)
                if _LIKE_AN_AMOUNT.fullmatch(row.cells[column]):
                    unsure.remove(column)
            if not unsure or len(candidates) - len(unsure) > MAX_TYPES:
                break
        if len(candidates) - len(unsure) > MAX_TYPES:
            raise self.error(self.header_line, f"more than {MAX_TYPES} columns hold resources")
        if len(candidates) - len(unsure & filled) > MAX_TYPES and any(islice(self, WIDE_ROWS, WIDE_ROWS + 1)):
            cause = f"more than {MAX_TYPES} columns hold resources or are empty in the first {WIDE_ROWS:,} rows"
            raise self.error(self.header_line, cause)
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
        separator, cell = self._separator, screening.csv_cell(screening.TEXT, self._separator)
        before = f"(?:{cell}[{separator}\\r\\n])*?"
        marks = set()
        for mark, written in ((".", r"\."), (",", screening.COMMA)):
            fraction = rf"[+-]?(?:\d+|\d{{1,3}}{screening.GROUP}+){written}(?:\d\d?|\d{{4,}})|0{written}\d{{3}}"
            pattern = rf"{before}{screening.csv_cell(fraction, separator)}(?:[{separator}\r\n]|\z)"
            if screening.compiled(pattern).match(self.file.data, self._start):
                marks.add(mark)
        return marks
