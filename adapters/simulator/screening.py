"""Finds the rows of a large file that may be at fault, at a small part of the cost of reading it.

The patterns match cells that are plainly within the limits. They only say where to look first: the readers decide.
They are RE2's, whose time depends on the size of the file alone.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Final

import re2  # type: ignore[import-untyped]

from apportion.adapters.simulator.cells import MAX_NAME
from apportion.adapters.simulator.files import count_line_ends

MAX_ODD_ROWS: Final = 100

LINE_END: Final = r"(?:\r\n?|\n|\z)"
COMMA: Final = r"\x2c"
"""How a pattern writes a comma within a cell, so that it can be told from a separator."""
GROUP: Final = rf"(?:[.{COMMA}' \xa0\x{{202f}}]\d{{3}})"

_FRACTION: Final = rf"(?:[.{COMMA}]\d{{1,20}})?"
_NUMBER: Final = (
    rf"(?:\d{{1,11}}|\d{{1,3}}{GROUP}{{1,2}}|\d\d?{GROUP}{{3}}){_FRACTION}"
    rf"|\d{_FRACTION}[eE](?:\+?0?\d|-\d\d?)"
)
SECONDS: Final = rf"{_NUMBER}|(?:\d{{1,6}}-)?\d{{1,6}}:[0-5]\d:[0-5]\d(?:\.\d{{1,9}})?"
DATE: Final = rf"\w{{1,9}}[-/. ]\w{{1,9}}[-/.{COMMA} ] ?\d{{1,4}}(?:[T{COMMA} ][\w:.+ -]{{1,30}})?"
AMOUNT: Final = rf"{_NUMBER}|\d{{1,15}}|\d{{1,6}}{_FRACTION} ?(?:[mk]|Ki|[MGT]i?)"
NAME: Final = "name"
TEXT: Final = "text"
"""These two stand for any characters, which a row's pattern has to spell out by its own syntax."""


def whole(digits: int) -> str:
    return rf"\d{{1,{digits}}}(?:[.{COMMA}]00?)?"


def csv_cell(content: str, separator: str) -> str:
    """With or without quotes, as the `csv` module reads it."""
    if content in (NAME, TEXT):
        most = "*" if content == TEXT else f"{{0,{MAX_NAME - 1}}}"
        return rf' *(?:[^" \r\n{separator}][^\r\n{separator}]{most}|"(?:[^"]|""){most}"|)'
    bare = content.replace(COMMA, r"\x00") if separator == "," else content
    return rf' *(?:(?:{bare}) *|" *(?:{content}) *")'


def csv_row(contents: Sequence[str], separator: str) -> str:
    """Also matches an empty row."""
    cells = f"[{separator}]".join(csv_cell(content, separator) for content in contents)
    return rf"(?:{cells}(?:[{separator}] *)*|[ {separator}]*){LINE_END}"


def compiled(pattern: str) -> Any:
    options = re2.Options()
    options.max_mem = 64 << 20  # With too little for its automaton, RE2 falls back on a far slower search.
    options.log_errors = False
    return re2.compile(pattern.encode(), options)


def odd_rows(data: bytes, start: int, plain_row: str, any_row: str) -> Iterator[tuple[int, bytes]]:
    """The first row from `start` on, and some that are not plain, each with the number of its line.

    One that does not even match `any_row` comes with all that follows it.
    """
    plain_rows, row = compiled(f"(?:{plain_row})*"), compiled(any_row)
    line, counted = 1, 0
    for _ in range(MAX_ODD_ROWS):
        if start == len(data):
            return
        line, counted = line + count_line_ends(data, counted, start), start
        end = match.end() if (match := row.match(data, start)) else len(data)
        yield line, data[start:end]
        start = plain_rows.match(data, end).end()
