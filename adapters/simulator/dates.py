"""A column of instants: seconds, or dates and times in one spelling."""

from __future__ import annotations

import re
from contextlib import suppress
from datetime import date, datetime, time
from functools import lru_cache
from typing import Final

from apportion.adapters.simulator.table import Row, Table
from apportion.core.time import HOUR, SECOND

_SPLIT: Final = re.compile(
    r"(?P<date>.+?)(?:(?:T|,? +)(?P<hour>\d{1,2})(?P<rest>:\d\d(?::\d\d(?:[.,]\d+)?)?) ?(?P<half>[AP]M)?"
    r" ?(?P<zone>Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)?)?",
    re.IGNORECASE,
)
_NUMERIC: Final = re.compile(r"[+-]?[\d.,' \u00a0\u202f]*([eE][+-]?\d+)?")
_CLEAR: Final = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y")
_NAMED: Final = ("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y")
_DAY_FIRST: Final = (*_CLEAR, *_NAMED, "%d/%m/%Y", "%d/%m/%y", "%d-%m-%Y")
_MONTH_FIRST: Final = (*_CLEAR, *_NAMED, "%m/%d/%Y", "%m/%d/%y", "%m-%d-%Y")
_SPREADSHEET_DAYS: Final = (40_000, 55_000)
"""The numbers by which a spreadsheet knows the days of 2009 to 2050."""


def read_instants(table: Table, column: str) -> list[int]:
    """Nanoseconds for each row. Dates count from the earliest of them."""
    first = next((row.cells[column] for row in table), "")
    if _NUMERIC.fullmatch(first) and not _read_date(first, _CLEAR):
        return _read_seconds(table, column)
    first_rows: dict[str, Row] = {}
    moments, zoned = [], set()
    for row in table:
        day, since_midnight, has_zone = table.read(row, column, _split)
        zoned.add(has_zone)
        if len(zoned) > 1:
            raise table.cell_error(row, column, "is unlike the times above it: all need a time zone, or none")
        first_rows.setdefault(day, row)
        moments.append((day, since_midnight))
    midnights = {text: day.toordinal() * 24 * HOUR for text, day in _read_days(table, column, first_rows).items()}
    instants = [midnights[day] + since_midnight for day, since_midnight in moments]
    earliest = min(instants)
    return [instant - earliest for instant in instants]


def _read_seconds(table: Table, column: str) -> list[int]:
    instants = [table.elapsed(row, column) for row in table]
    low, high = min(instants, default=0) // SECOND, max(instants, default=0) // SECOND
    if _SPREADSHEET_DAYS[0] <= low <= high <= min(_SPREADSHEET_DAYS[1], low + 1000) and not table.is_sample:
        for row, instant in zip(table, instants, strict=True):
            if instant % SECOND:
                cause = "may be a spreadsheet's number for a date; format the column as dates, or count seconds from 0"
                raise table.cell_error(row, column, cause)
    return instants


def _read_days(table: Table, column: str, first_rows: dict[str, Row]) -> dict[str, date]:
    """One date such as 31/01/2024 settles the order of day and month for the whole column, and a sample may lack it."""
    readings: dict[tuple[str, ...], dict[str, date]] = {_DAY_FIRST: {}, _MONTH_FIRST: {}}
    for text, row in first_rows.items():
        for formats in list(readings):
            if day := _read_date(text, formats):
                readings[formats][text] = day
            else:
                del readings[formats]
        if not readings:
            raise table.cell_error(row, column, "is neither seconds nor a date, or not of the kind above it")
    days, *rivals = readings.values()
    for text, row in first_rows.items():
        if any(rival[text] != days[text] for rival in rivals) and not table.is_sample:
            raise table.cell_error(row, column, "may have the day or the month first; write year-month-day")
    return days


@lru_cache(maxsize=4096)
def _read_date(text: str, formats: tuple[str, ...]) -> date | None:
    for spelling in formats:
        with suppress(ValueError):
            return datetime.strptime(text, spelling).date()
    return None


def _split(text: str) -> tuple[str, int, bool]:
    """The day as it is written, the nanoseconds since it began (in UTC, with a zone), and whether there is a zone."""
    if len(text) > 64 or not (match := _SPLIT.fullmatch(text)):
        raise ValueError("is neither seconds nor a date and time")
    day, hours, rest, half, zone = match.groups("")
    hour = int(hours or 0)
    if half and hour <= 12:
        hour = hour % 12 + (12 if half.upper() == "PM" else 0)
    try:
        clock = time.fromisoformat(f"{hour:02}{rest or ':00'}{'Z' if zone.isalpha() else zone}")
    except ValueError:
        raise ValueError("has no valid time of day") from None
    seconds = (hour * 60 + clock.minute) * 60 + clock.second
    if offset := clock.utcoffset():
        seconds -= int(offset.total_seconds())
    return day, seconds * SECOND + clock.microsecond * 1000, bool(zone)
