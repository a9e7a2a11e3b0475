"""The Standard Workload Format of the Parallel Workloads Archive."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from decimal import Decimal
from functools import cache
from itertools import islice
from typing import Final

from apportion.adapters.simulator import cells, screening
from apportion.adapters.simulator.files import TextFile, as_lines
from apportion.adapters.simulator.trace import ANONYMOUS, InputError, Job, Trace
from apportion.core.resources import Resources

PROCESSORS: Final = "processors"
MAX_PROCESSORS: Final = 10**9

_FIELDS: Final = 18
_MEANING: Final = {
    1: "job",
    2: "submit time",
    4: "run time",
    5: "processors given",
    8: "processors asked for",
    9: "estimate",
    12: "user",
}
_MACHINE: Final = re.compile(r";\s*(MaxProcs|MaxNodes)\s*:\s*(\d{1,9})\b", re.IGNORECASE)
_STARTS_LIKE_A_JOB: Final = re.compile(r"\s*(-?\d+(\.\d*)?\s+){4}")

_PLAIN_FIELDS: Final = {
    **dict.fromkeys((1, 12), rf"\S{{1,{cells.MAX_NAME}}}"),
    **dict.fromkeys((2, 4, 9), r"\d{1,11}(?:\.\d{1,20})?"),
    **dict.fromkeys((5, 8), screening.whole(9)),
}
_PLAIN_JOB: Final = r"[ \t]+".join(
    rf"(?:{_PLAIN_FIELDS[position]}|-1(?:\.0+)?)" if position in _PLAIN_FIELDS else r"\S+"
    for position in range(1, _FIELDS + 1)
)
_ANY_LINE: Final = rf"[^\r\n]*{screening.LINE_END}"
_PLAIN_LINE: Final = rf"[ \t]*(?:(?:;|{_PLAIN_JOB}){_ANY_LINE}|{screening.LINE_END})"


def is_swf(file: TextFile) -> bool:
    """Whether the first line that is not a comment is a job, or there is a header that gives the machine's size."""
    for line in islice(file.lines(), 1000):
        text = line.strip()
        if _MACHINE.match(text):
            return True
        if text and not text.startswith(";"):
            return bool(_STARTS_LIKE_A_JOB.match(line))
    return False


def read_swf(file: TextFile) -> Trace:
    odd = screening.odd_rows(file.data, 0, _PLAIN_LINE, _ANY_LINE)
    _read_lines(file.source, ((number, as_lines(line).read()) for number, line in odd))  # Only for its errors.
    return _read_lines(file.source, enumerate(file.lines(), 1))


def _read_lines(source: str, lines: Iterable[tuple[int, str]]) -> Trace:
    trace = Trace()
    sizes: dict[str, int] = {}
    processors = cache(lambda count: Resources.from_base({PROCESSORS: count}))
    for number, line in lines:
        fields = line.split()
        if fields and not fields[0].startswith(";"):
            try:
                job = _read_job(fields, processors)
            except ValueError as error:
                raise InputError(source, number, str(error)) from None
            if isinstance(job, Job):
                trace.jobs.append(job)
            else:
                trace.skipped[job] += 1
        elif match := _MACHINE.match(line.strip()):
            sizes[match[1].lower()] = int(match[2])
    if size := sizes.get("maxprocs") or sizes.get("maxnodes"):
        trace.machine = processors(size)
    return trace


def _read_job(fields: list[str], processors: Callable[[int], Resources]) -> Job | str:
    """The job, or why it is skipped."""
    if len(fields) < _FIELDS:
        raise ValueError(f"a job has {_FIELDS} fields, but this line has {len(fields)}")

    def read(position: int, convert: Callable[[int | Decimal], int]) -> int | None:
        text = fields[position - 1]
        try:
            value = -1 if text == "-1" else cells.number(text)
            return None if value == -1 else convert(value)
        except ValueError as error:
            raise ValueError(f"field {position} ({_MEANING[position]}) {cells.quoted(text)} {error}") from None

    submit, duration = read(2, cells.as_nanoseconds), read(4, cells.as_nanoseconds)
    count = read(5, _as_count) or read(8, _as_count)
    estimate = read(9, cells.as_nanoseconds)
    for position in (1, 12):
        if len(fields[position - 1]) > cells.MAX_NAME:
            raise ValueError(f"field {position} ({_MEANING[position]}) is longer than {cells.MAX_NAME} characters")
    if not count:
        return "no number of processors"
    if duration is None:
        return "no run time"
    if submit is None:
        return "no submit time"
    return Job(
        name=fields[0],
        submit=submit,
        duration=duration,
        resources=processors(count),
        user=ANONYMOUS if fields[11] == "-1" else fields[11],
        estimate=estimate or None,
    )


def _as_count(value: int | Decimal) -> int:
    return cells.whole(value, 0, MAX_PROCESSORS)
