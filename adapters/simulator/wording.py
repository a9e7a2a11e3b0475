"""A run's figures in words, for the terminal and the report alike."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Final

from apportion.adapters.simulator.summary import Figures, Summary

COLUMNS: Final = ("jobs", "mean wait", "median", "95th pct", "longest", "utilisation", "preempted", "lost work")

_REASONS: Final = {
    "QueueFull": "a queue is at its maximum",
    "LimitReached": "a user or group is at its limit",
    "TooManyApplications": "too many applications run",
    "NoNodeHasRoom": "no node has room",
    "NoDeviceHasRoom": "no single device has room",
    "NoRoomForGang": "no room for the whole gang",
    "BehindClaim": "free room is kept for a job ahead",
    "AwaitingTurn": "another gang is gathering",
    "": "not sampled",
}


def reason_label(code: str) -> str:
    return _REASONS.get(code, code)


def seconds(value: float) -> str:
    return f"{value:,.0f} s" if value >= 100 or value == int(value) else f"{value:.3g} s"


def unit_of(kind: str) -> tuple[str, int]:
    """The label under which a type's numbers are shown, and what they are divided by."""
    return ("memory (GiB)", 1 << 30) if kind == "memory" else (kind, 1)


def figures_row(figures: Figures, resource: str) -> list[str]:
    """In the order of `COLUMNS`."""
    waits = (figures.mean_wait, figures.median_wait, figures.p95_wait, figures.max_wait)
    lost = figures.lost_work.get(resource, 0) / unit_of(resource)[1] / 3600
    return [
        f"{figures.jobs:,}",
        *map(seconds, waits),
        f"{figures.utilisation:.1%}",
        f"{figures.preemptions:,}",
        f"{lost:,.1f} h",
    ]


def queue_rows(queue: str, summaries: Mapping[str, Summary]) -> Iterator[list[str]]:
    """One for each run that used the queue: the queue, on the first only, then the run's name and its figures."""
    label = queue
    for name, summary in summaries.items():
        if queue in summary.queues:
            yield [label, name, *figures_row(summary.queues[queue], summary.resource)]
            label = ""


def remarks(summary: Summary) -> list[str]:
    """What the table of figures leaves unsaid."""
    lines = [f"{summary.jobs:,} ran, {summary.skipped:,} skipped, {summary.rejected:,} rejected"]
    lines += [f"{count:,} skipped: {cause}" for cause, count in summary.skipped_by_cause.items()]
    lines += [
        f"{cause.jobs:,} rejected, such as job {cause.first_job!r}: {cause.message}"
        for cause in summary.rejected_by_cause
    ]
    lines.append(f"utilisation: {_shares(summary.utilisation_by_resource)}")
    if summary.preemptions:
        lines.append(f"lost work is in hours of one {unit_of(summary.resource)[0]}")
    return lines


def _shares(by_resource: Mapping[str, float]) -> str:
    ordered = sorted(by_resource.items(), key=lambda item: -item[1])
    return ", ".join(f"{kind} {share:.1%}" for kind, share in ordered)
