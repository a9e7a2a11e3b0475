"""One partition as the dashboard shows it. It is surveyed once, and each reader gets the first rows that match."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Sequence, Sized
from functools import partial
from itertools import islice
from typing import Final, TypeVar

from apportion.adapters.http.pacing import aside
from apportion.adapters.http.replies import Json, Refused
from apportion.adapters.http.site import Site
from apportion.core.events import Event, EventKind
from apportion.core.messages import UnitName
from apportion.core.resources import NOTHING, Amounts, Tally, add, as_number, scale_of
from apportion.core.states import AppState
from apportion.core.time import MILLISECOND
from apportion.core.views import ApplicationView, AskView, DescribePartitions, DescribeRecords, NodeView, QueueView

MAX_ROWS: Final = 200
MAX_QUEUE_ROWS: Final = 500
MAX_NODE_ROWS: Final = 60
MAX_MAP_CELLS: Final = 20_000
MAX_KINDS: Final = 6
MAX_UNITS: Final = 64
MAX_NAMES: Final = 3
MAX_TEXT: Final = 300

Row = TypeVar("Row")


class Holding:
    """What one user has in one queue."""

    __slots__ = ("count", "nodes", "queue", "resources", "user")

    def __init__(self, user: str, queue: str) -> None:
        self.user, self.queue = user, queue
        self.count = 0
        self.resources: Tally = {}
        self.nodes: dict[str, None] = {}


class Overview:
    def __init__(self, version: str, queues: Sequence[QueueView], events: list[Event]) -> None:
        self._version = version
        self._queues = sorted(queues, key=lambda queue: queue.spec.path.split("."))
        self._root = queues[0]
        self._kinds = sorted(self._root.max or ())[:MAX_KINDS]
        self._events = events
        self._nodes: list[tuple[NodeView, int]] = []
        self._users: dict[str, str] = {}
        self._waiting: list[tuple[AskView, str, str]] = []
        self._held: dict[tuple[str, str], Holding] = {}
        self._rejected: list[Json] = []

    def add_nodes(self, nodes: Iterable[NodeView]) -> None:
        for node in nodes:
            shares = (100 - 100 * node.free.get(kind, 0) // size for kind, size in node.capacity.items() if size)
            self._nodes.append((node, max(shares, default=0)))

    def add_applications(self, apps: Iterable[ApplicationView]) -> None:
        for app in apps:
            self._users[app.app] = app.user
            for ask in app.asks:
                if ask.state == "pending":
                    self._waiting.append((ask, app.user, app.queue))
                elif ask.state == "allocated":
                    if (holding := self._held.get((app.user, app.queue))) is None:
                        holding = self._held[app.user, app.queue] = Holding(app.user, app.queue)
                    holding.count += 1
                    holding.nodes[ask.node] = None
                    add(holding.resources, ask.ask.resources)

    def add_rejections(self, records: Iterable[ApplicationView], refusals: Iterable[Event]) -> None:
        rows = [
            *((r.finished or 0, r.app, r.user, r.queue, r.rejection) for r in records if r.state is AppState.REJECTED),
            *((event.time_ns, event.name, event.user, event.queue, event.reason) for event in refusals),
        ]
        self._rejected = [
            {"time": time // MILLISECOND, "name": _cut(name), "user": _cut(user), "queue": _cut(queue), "reason": why}
            for time, name, user, queue, why in sorted(rows, key=lambda row: row[0], reverse=True)
        ]

    async def matching(self, search: str) -> Json:
        size = len(self._nodes) + len(self._waiting) + len(self._queues) + len(self._held) + len(self._rejected)
        return await aside(size, lambda: self._matching(search.casefold()))

    def _matching(self, search: str) -> Json:
        def found(rows: Sequence[Row], words: Callable[[Row], Iterable[str]]) -> Sequence[Row]:
            return [row for row in rows if search in "\n".join(words(row)).casefold()] if search else rows

        queues = found(self._queues, lambda queue: (queue.spec.path,))
        waiting = found(self._waiting, lambda row: (row[0].name, row[0].ask.app, *row[1:]))
        nodes = found(self._nodes, lambda row: self._words_of(row[0]))
        if search:
            nodes = sorted(nodes, key=lambda row: row[0].node.casefold() != search)
        held = found(list(self._held.values()), lambda each: (each.user, each.queue, *each.nodes))
        rejected = found(self._rejected, lambda row: (row["name"], row["user"], row["queue"]))
        events = found(self._events, lambda each: (each.kind, each.name, each.app, each.user, each.queue, each.node))
        longest = heapq.nsmallest(MAX_ROWS, waiting, key=lambda row: row[0].created)
        largest = heapq.nlargest(MAX_ROWS, held, key=self._share_of)
        ceilings = self._ceilings()
        overfull = sum(used > 100 for _, used in self._nodes)
        return {
            "version": self._version,
            "problems": [f"Nodes that hold more than their capacity: {overfull:,}"] if overfull else [],
            "summary": self._summary(),
            "queues": _section(self._queues, queues, [self._queue(q, ceilings) for q in queues[:MAX_QUEUE_ROWS]]),
            "waiting": _section(self._waiting, waiting, [_waiter(*row) for row in longest]),
            "nodes": _section(self._nodes, nodes, [self._node(node) for node, _ in nodes[:MAX_NODE_ROWS]]),
            "map": [(_cut(node.node), used, not node.schedulable) for node, used in nodes[:MAX_MAP_CELLS]],
            "held": _section(self._held, held, [_holder(each) for each in largest]),
            "rejected": _section(
                self._rejected, rejected, [row | {"reason": _cut(row["reason"])} for row in rejected[:MAX_ROWS]]
            ),
            "events": _section(self._events, events, [_event(each) for each in islice(reversed(events), MAX_ROWS)]),
        }

    def _words_of(self, node: NodeView) -> Iterable[str]:
        holders = (self._users.get(each.ask.app, "") for each in node.allocations)
        return node.node, *node.attributes.values(), *holders, "" if node.schedulable else "drained"

    def _share_of(self, holding: Holding) -> float:
        capacity = self._root.max or NOTHING
        return max(
            (amount / capacity[kind] for kind, amount in holding.resources.items() if kind in capacity), default=0
        )

    def _summary(self) -> Json:
        root, oldest = self._root, min((ask.created for ask, _, _ in self._waiting), default=None)
        figures = {"used": root.allocated, "capacity": root.max, "pending": root.pending}
        return {
            "resources": [_figures(kind, **figures) for kind in self._kinds],
            "allocations": sum(holding.count for holding in self._held.values()),
            "waiting": len(self._waiting),
            "oldest": None if oldest is None else oldest // MILLISECOND,
            "nodes": len(self._nodes),
            "drained": sum(not node.schedulable for node, _ in self._nodes),
        }

    def _ceilings(self) -> dict[str, Amounts]:
        """The scale of each queue's bars: its own maximum, or else the nearest one above it."""
        ceilings: dict[str, Amounts] = {}
        for queue in self._queues:
            ceilings[queue.spec.path] = {**ceilings.get(queue.spec.parent or "", NOTHING), **(queue.max or NOTHING)}
        return ceilings

    def _queue(self, queue: QueueView, ceilings: dict[str, Amounts]) -> Json:
        spec = queue.spec
        quotas = {"guaranteed": spec.guaranteed or NOTHING, "max": queue.max or NOTHING}
        return {
            "path": spec.path,
            "leaf": spec.is_leaf,
            "configured": spec.configured,
            "draining": spec.draining,
            "policy": "fair" if spec.policy.fair else "fifo",
            "running": queue.running,
            "waiting": queue.waiting,
            "resources": [
                _figures(kind, used=queue.allocated, ceiling=ceilings[spec.path])
                | {name: as_number(kind, quota[kind]) if kind in quota else None for name, quota in quotas.items()}
                for kind in self._kinds
            ],
        }

    def _node(self, node: NodeView) -> Json:
        used = node.capacity - node.free
        return {
            "name": _cut(node.node),
            "labels": _cut(" · ".join(f"{name}={value}" for name, value in node.attributes.items())),
            "drained": not node.schedulable,
            "reserved": bool(node.reservations),
            "resources": [
                _figures(kind, used=used, capacity=node.capacity) | self._units(node, kind)
                for kind in sorted(node.capacity)[:MAX_KINDS]
            ],
        }

    def _units(self, node: NodeView, kind: str) -> Json:
        names = node.units.get(kind, ())
        taken: Counter[UnitName] = Counter()
        holders: dict[UnitName, dict[str, None]] = {}
        for each in node.allocations if names else ():
            for unit in each.units.get(kind, ()):
                taken[unit] += min(each.ask.resources.get(kind, 0), scale_of(kind))
                holders.setdefault(unit, {})[self._users.get(each.ask.app, each.ask.app)] = None
        units = [
            {
                "name": _unit_label(unit, place),
                "used": taken[unit] / scale_of(kind),
                "holders": list(islice(holders.get(unit, ()), MAX_NAMES)),
            }
            for place, unit in enumerate(names[:MAX_UNITS], 1)
        ]
        return {"units": units, "more": len(names) - len(units)}


def _unit_label(unit: UnitName, place: int) -> str:
    """A unit may be an API key, so a long name is shown only by its end. If the end is much of it, its place is."""
    name = str(unit)
    return name if len(name) <= 12 else f"…{name[-4:]}" if len(name) >= 20 else f"#{place}"


async def survey(site: Site, name: str) -> Overview:
    source, memory = site.source, site.memory
    version = memory.version  # Taken first: what happens during the survey must cause another.
    partition = next((view for view in await source.inspect(DescribePartitions()) if view.name == name), None)
    if partition is None:
        raise Refused(404, "Partition not found")
    overview = Overview(version, partition.queues, [event for event in memory.recent() if event.partition == name])
    async for nodes in source.nodes(partition):
        overview.add_nodes(nodes)
    async for apps in source.applications(name, list(partition.applications)):
        await aside(sum(len(app.asks) for app in apps), partial(overview.add_applications, apps))
    records = await source.inspect(DescribeRecords(name))
    refusals = [event for event in memory.refusals() if event.partition == name]
    await aside(len(records), lambda: overview.add_rejections(records, refusals))
    return overview


def _cut(value: object) -> str:
    text = str(value or "")
    return text if len(text) <= MAX_TEXT else text[: MAX_TEXT - 1] + "…"


def _section(everything: Sized, matching: Sequence[object], rows: list[Json]) -> Json:
    return {"total": len(everything), "matching": len(matching), "rows": rows}


def _figures(kind: str, **amounts: Amounts | None) -> Json:
    return {"kind": kind} | {name: as_number(kind, (each or NOTHING).get(kind, 0)) for name, each in amounts.items()}


def _pairs(amounts: Amounts | None) -> list[tuple[str, float]]:
    return [(_cut(kind), as_number(kind, amount)) for kind, amount in sorted((amounts or NOTHING).items())[:MAX_KINDS]]


def _waiter(ask: AskView, user: str, queue: str) -> Json:
    return {
        "name": _cut(ask.name),
        "user": user,
        "queue": queue,
        "resources": _pairs(ask.ask.resources),
        "since": ask.created // MILLISECOND,
        "reason": _cut(ask.reason) + (f"; {_cut(ask.reserved)} is reserved for it" if ask.reserved else ""),
    }


def _holder(holding: Holding) -> Json:
    return {
        "user": holding.user,
        "queue": holding.queue,
        "count": holding.count,
        "resources": _pairs(holding.resources),
        "nodes": list(islice(holding.nodes, MAX_NAMES)),
        "more": max(len(holding.nodes) - MAX_NAMES, 0),
    }


def _event(event: Event) -> Json:
    moved, ordinary = event.kind is EventKind.APP_MOVED, event.detail == "STOPPED_BY_RM"
    return {
        "kind": event.detail.lower() if moved else event.kind.value,
        "time": event.time_ns // MILLISECOND,
        **{field: _cut(getattr(event, field)) for field in ("queue", "user", "node")},
        "name": _cut(event.name or event.app),
        "resources": _pairs(event.resources),
        "detail": _cut(event.reason or ("" if moved or ordinary else event.detail)),
    }
