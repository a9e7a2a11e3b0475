"""One HTML page for one or more runs, which loads nothing from anywhere. Needs the extra `plots`."""

from __future__ import annotations

import base64
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from html import escape
from importlib.resources import files
from typing import Final

from matplotlib.figure import Figure

from apportion.adapters.simulator import wording
from apportion.adapters.simulator.outcome import Outcome
from apportion.adapters.simulator.plots import BINS, MAX_PANELS, Plots, draw
from apportion.adapters.simulator.summary import Summary, summarise

_MAX_RESOURCES: Final = 4
_MAX_ROWS: Final = 200
_POLICY: Final = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def render_report(title: str, setting: str, runs: Mapping[str, Outcome]) -> str:
    """`runs` are of one trace on the same nodes, by name, each made with `observe=True`."""
    summaries = {name: summarise(outcome) for name, outcome in runs.items()}
    style = files("apportion.adapters.simulator").joinpath("report.css").read_text(encoding="utf-8")
    parts = [
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        f"{_tag('title', f'{title}: apportion simulate')}\n<style>\n{style}</style>\n</head>\n<body>",
        _tag("h1", title),
        _tag("p", setting),
        *_overview(summaries),
        *(_sections(runs, summaries) if any(outcome.attempts for outcome in runs.values()) else ()),
        "</body>\n</html>\n",
    ]
    return "\n".join(parts)


def _overview(summaries: Mapping[str, Summary]) -> Iterator[str]:
    yield _table(
        ("configuration", *wording.COLUMNS),
        [[(name, *wording.figures_row(summary, summary.resource)) for name, summary in summaries.items()]],
        labels=1,
    )
    yield '<div class="runs">'
    for name, summary in summaries.items():
        items = "".join(_tag("li", remark) for remark in wording.remarks(summary))
        yield f"<div>{_tag('h3', name)}<ul>{items}</ul></div>"
    yield "</div>"


def _sections(runs: Mapping[str, Outcome], summaries: Mapping[str, Summary]) -> Iterator[str]:
    busiest = max(summaries.values(), key=lambda summary: summary.utilisation)
    plots = Plots(runs, busiest.resource)
    shares = busiest.utilisation_by_resource
    kinds = sorted(filter(shares.__getitem__, shares), key=lambda kind: -shares[kind])[:_MAX_RESOURCES]

    yield _tag("h2", "Use over time")
    yield _tag("p", f"From the first submission. Each of the {BINS} steps is the mean over its stretch of time.")
    for kind in kinds:
        yield _image(partial(plots.use, kind), f"Use of {kind} over time, stacked by queue")

    yield _tag("h2", "Use against guarantees and maxima")
    unit = wording.unit_of(busiest.resource)[0]
    yield _tag("p", f"In {unit}, for the {MAX_PANELS} largest queues at most. Use above a guarantee is borrowed.")
    yield _image(plots.use_against_quotas, "Use over time of each queue, with its guarantee and maximum")

    yield _tag("h2", "Distribution of waits")
    yield _tag("p", "A job's wait is all the time between its submission and its end in which it did not run.")
    yield _image(plots.waits, "The share of each queue's jobs that waited no longer than a given time")

    yield _tag("h2", "Time spent waiting, by reason")
    if any(summary.max_wait for summary in summaries.values()):
        yield _tag("p", _sampling(runs) + (" Each run has its own scale." if len(runs) > 1 else ""))
        yield _image(plots.reasons, "Hours of waiting in each queue, by reason")
    else:
        yield _tag("p", "No job waited.")

    yield _tag("h2", "Preemptions")
    if any(summary.preemptions for summary in summaries.values()):
        yield _tag("p", "By the queue of the victim. A preempted job starts again from the beginning.")
        yield _image(plots.preemptions, "Preemptions and lost work over time, by queue")
    else:
        yield _tag("p", "No job was preempted.")

    yield _tag("h2", "Queues")
    queues = sorted({queue for summary in summaries.values() for queue in summary.queues})
    if len(queues) > _MAX_ROWS:
        yield _tag("p", f"The first {_MAX_ROWS} of {len(queues):,}; --json gives them all.")
    groups = [list(wording.queue_rows(queue, summaries)) for queue in queues[:_MAX_ROWS]]
    yield _table(("queue", "configuration", *wording.COLUMNS), groups, labels=2)


def _sampling(runs: Mapping[str, Outcome]) -> str:
    seen = [outcome.observations for outcome in runs.values() if outcome.observations]
    if all(observations.complete for observations in seen):
        return "The scheduler was asked for its reasons at every instant at which something changed."
    counts = " and ".join(f"{observations.samples:,}" for observations in seen)
    return f"The length of each bar is exact. Its split is an estimate, from {counts} samples of the waiting jobs."


def _tag(name: str, text: str) -> str:
    return f"<{name}>{escape(text)}</{name}>"


def _image(plot: Callable[[], Figure], description: str) -> str:
    return f'<img alt="{escape(description)}" src="data:image/svg+xml;base64,{base64.b64encode(draw(plot)).decode()}">'


def _table(header: Sequence[str], groups: Iterable[Iterable[Sequence[str]]], *, labels: int) -> str:
    """The first `labels` cells of a row name it."""

    def row(cells: Sequence[str]) -> str:
        return f"<tr>{''.join(_tag('th' if at < labels else 'td', cell) for at, cell in enumerate(cells))}</tr>"

    bodies = "\n".join(f"<tbody>{''.join(map(row, group))}</tbody>" for group in groups)
    return f'<div class="wide"><table><thead>{row(header)}</thead>\n{bodies}</table></div>'
