"""A column of instants: seconds, or dates and times in one spelling."""

from __future__ import annotations

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from functools import lru_cache, partial
from typing import Final

from apportion.adapters.simulator import cells
from apportion.adapters.simulator.table import Table
from apportion.core.time import SECOND

_SPLIT: Final = re.compile(
    r"(?P<date>.+?)(?:(?:T|,? +)(?P<hour>\d{1,2})(?P<rest>:\d\d(?::\d\d(?:[.,]\d+)?)?) ?(?P<half>[AP]M)?"
    r" ?(?P<zone>Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)?)?",
    re.IGNORECASE,
)
_NUMERIC: Final = re.compile(r"[+-]?[\d.,' \u00a0\u202f]*([eE][+-]?\d+)?")
_CLEAR: Final = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y")
_NAMED: Final = ("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y")
_DAY_FIRST: Final = ("%d/%m/%Y", "%d/%m/%y", "%d-%m-%Y")
_MONTH_FIRST: Final = ("%m/%d/%Y", "%m/%d/%y", "%m-%d-%Y")
_EPOCH: Final = datetime(1970, 1, 1, tzinfo=UTC)
_SPREADSHEET_DAYS: Final = (40_000, 55_000)
"""The numbers by which a spreadsheet knows the days of 2009 to 2050."""


def read_instants(table: Table, column: str) -> list[int]:
    """Nanoseconds for each row. Dates count from the earliest of them."""
    first = next((row.cells[column] for row in table), "")
    if _NUMERIC.fullmatch(first) and not _read_date(first, _CLEAR):
        return _read_seconds(table, column)
    order, *rivals = _possible_orders(table, column)
    instants, zoned = [], set()
    for row in table:
        text = row.cells[column]
        moment = table.read(row, column, partial(_read_moment, formats=order))
        zoned.add(moment.tzinfo is not None)
        if len(zoned) > 1:
            raise table.error(row.line, f"{column} {cells.quoted(text)}: either every time needs a time zone, or none")
        if any(_read_date(_split(text)["date"], rival) != moment.date() for rival in rivals):
            cause = "may have the day or the month first; write year-month-day"
            raise table.error(row.line, f"{column} {cells.quoted(text)} {cause}")
        instants.append((moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1) * 1000)
    earliest = min(instants)
    return [instant - earliest for instant in instants]


def _read_seconds(table: Table, column: str) -> list[int]:
    instants = [table.elapsed(row, column) for row in table]
    low, high = min(instants, default=0) // SECOND, max(instants, default=0) // SECOND
    if _SPREADSHEET_DAYS[0] <= low <= high <= min(_SPREADSHEET_DAYS[1], low + 1000):
        for row, instant in zip(table, instants, strict=True):
            if instant % SECOND:
                cause = "may be a spreadsheet's number for a date; format the column as dates, or count seconds from 0"
                raise table.error(row.line, f"{column} {cells.quoted(row.cells[column])} {cause}")
    return instants


def _possible_orders(table: Table, column: str) -> list[tuple[str, ...]]:
    """One date such as 31/01/2024 settles the order of day and month for the whole column."""
    orders: list[tuple[str, ...]] = [_CLEAR + _NAMED + _DAY_FIRST, _CLEAR + _NAMED + _MONTH_FIRST]
    for row in table:
        day = table.read(row, column, _split)["date"]
        orders = [order for order in orders if _read_date(day, order)]
        if not orders:
            text = cells.quoted(row.cells[column])
            raise table.error(row.line, f"{column} {text} is neither seconds nor a date, or not of the kind above it")
    return orders


def _split(text: str) -> re.Match[str]:
    if len(text) > 64 or not (match := _SPLIT.fullmatch(text)):
        raise ValueError("is neither seconds nor a date and time")
    return match


@lru_cache(maxsize=4096)
def _read_date(text: str, formats: tuple[str, ...]) -> date | None:
    for spelling in formats:
        with suppress(ValueError):
            return datetime.strptime(text, spelling).date()
    return None


def _read_moment(text: str, formats: tuple[str, ...]) -> datetime:
    match = _split(text)
    day = _read_date(match["date"], formats)
    assert day is not None, "the formats were chosen to fit every row"
    hour = int(match["hour"] or 0)
    if match["half"] and hour <= 12:
        hour = hour % 12 + (12 if match["half"].upper() == "PM" else 0)
    zone = match["zone"] or ""
    try:
        clock = time.fromisoformat(f"{hour:02}{match['rest'] or ':00'}{'Z' if zone.isalpha() else zone}")
    except ValueError:
        raise ValueError("has no valid time of day") from None
    return datetime.combine(day, clock)
