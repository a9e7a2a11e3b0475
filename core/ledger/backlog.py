"""The pending asks, indexed so that the next one worth trying is found without a search.

Asks of one `Kind` fail alike. Those of one application form a `Line`, the lines of one leaf a `Lane`, and all lanes a
`Crowd`. A failure parks the widest of the three that it holds for. Each queue ranks its lanes and children that are
awake, so the next ask is at the end of a walk along the first of each.
"""

from __future__ import annotations

from typing import Final

from msgspec import Struct

from apportion.core.ledger.entries import AppEntry, AskEntry, QueueEntry
from apportion.core.ledger.orders import (
    LEVEL,
    MOST_TIED,
    app_key,
    ask_key,
    lifted,
    more_pending_first,
    queue_key,
)
from apportion.core.ledger.parking import Sleeper
from apportion.core.ledger.ranking import Ranking
from apportion.core.resources import Amounts, fits

RESERVED: Final = 0
REPLACING: Final = 1
NORMAL: Final = 2
PINNED: Final = 3
"""Leases that stay ahead. They are ranked at root, whatever their queue."""
REVOKING: Final = 4


class Kind(Struct, frozen=True, cache_hash=True):
    stage: int
    """The pass that serves it."""
    likeness: object
    """Whatever decides the outcome of a try. An ask or application stands for itself alone."""
    step: int = 0
    restless: bool = False
    """A newcomer may succeed where the others failed, so it wakes them."""


class Crowd(Sleeper):
    """Parking one costs nothing per lane: a lane is hidden only when a walk meets it."""

    __slots__ = ("backlog", "hidden", "kind", "lanes")

    def __init__(self, backlog: Backlog, kind: Kind) -> None:
        self.gates = ()
        self.backlog = backlog
        self.kind = kind
        self.lanes: dict[QueueEntry, Lane] = {}
        self.hidden: dict[Lane, None] = {}
        backlog.awake[kind.stage] += 1

    def changed(self) -> None:
        self.backlog.awake[self.kind.stage] += -1 if self.gates else 1
        if not self.gates and self.hidden:
            hidden, self.hidden = self.hidden, {}
            self.backlog.stale_lanes.update(hidden)


class Lane(Sleeper):
    __slots__ = ("crowd", "lines", "members", "queue")

    def __init__(self, crowd: Crowd, queue: QueueEntry) -> None:
        self.gates = ()
        self.crowd = crowd
        self.queue = queue
        self.lines: Ranking[Line] = Ranking()
        """Those that are awake."""
        self.members = 0

    def changed(self) -> None:
        if not self.gates:
            self.crowd.wake()
        self.crowd.backlog.stale_lanes[self] = None

    def rank(self) -> None:
        """Enters it in its queue's ranking or takes it out, and so on up the tree as far as that matters."""
        crowd, queue = self.crowd, self.queue
        stage = crowd.kind.stage
        if self.lines.entries and not self.gates and self not in crowd.hidden:
            item: Lane | QueueEntry = self
            key = self.lines.top()[:-2]
            while True:
                if (ready := queue.ready.get(stage)) is None:
                    ready = queue.ready[stage] = Ranking()
                was_empty = not ready.entries
                ready.put(item, key)
                if not was_empty or queue.parent is None:
                    return
                item, key, queue = queue, queue.key, queue.parent
        item = self
        while (ready := queue.ready.get(stage)) is not None and item in ready.entries:
            ready.discard(item)
            if ready.entries or queue.parent is None:
                return
            item, queue = queue, queue.parent


class Line(Sleeper):
    __slots__ = ("app", "asks", "kind", "lane")

    def __init__(self, lane: Lane, app: AppEntry) -> None:
        self.gates = ()
        self.lane = lane
        self.kind = lane.crowd.kind
        self.app = app
        self.asks: Ranking[AskEntry] = Ranking()

    def changed(self) -> None:
        crowd = self.lane.crowd
        crowd.backlog.stale_lines[self] = None
        if not self.gates and self.kind.restless:
            self.lane.wake()
            crowd.wake()

    def rouse(self) -> None:
        self.wake()
        self.lane.wake()
        self.lane.crowd.wake()


class Backlog:
    def __init__(self, cluster: Amounts) -> None:
        self._cluster = cluster
        self.crowds: dict[Kind, Crowd] = {}
        self.awake = [0] * 5
        """For each pass, the crowds that are not parked."""
        self.stale_apps: dict[AppEntry, None] = {}
        self.stale_lines: dict[Line, None] = {}
        self.stale_lanes: dict[Lane, None] = {}
        self.stale_queues: dict[QueueEntry, None] = {}
        self.under_guarantee: set[QueueEntry] = set()
        """Queues that have something pending and some of their guarantee left."""

    def seat(self, ask: AskEntry, kinds: tuple[Kind, ...]) -> None:
        """Puts an ask in the lines of these kinds, and in no others."""
        stale = self.stale_lines
        old = ask.lines
        for line in old:
            if line.kind not in kinds:
                line.asks.discard(ask)
                stale[line] = None
        lines = []
        for kind in kinds:
            line = ask.app.lines.get(kind) or self._open_line(ask.app, kind)
            lines.append(line)
            if line not in old:
                line.asks.put(ask, ask.order)
                stale[line] = None
            elif kind.stage == REVOKING:  # Its tries are dear, and only a newcomer cuts their pause short.
                continue
            if kind.restless:
                line.rouse()
        ask.lines = tuple(lines)

    def unseat(self, ask: AskEntry) -> None:
        for line in ask.lines:
            line.asks.discard(ask)
            self.stale_lines[line] = None
        ask.lines = ()

    def _open_line(self, app: AppEntry, kind: Kind) -> Line:
        if (crowd := self.crowds.get(kind)) is None:
            crowd = self.crowds[kind] = Crowd(self, kind)
        queue = app.queue.lineage[-1] if kind.stage == PINNED else app.queue
        if (lane := crowd.lanes.get(queue)) is None:
            lane = crowd.lanes[queue] = Lane(crowd, queue)
        line = app.lines[kind] = Line(lane, app)
        lane.members += 1
        return line

    def _close_line(self, line: Line) -> None:
        line.leave_gates()
        del line.app.lines[line.kind]
        lane = line.lane
        lane.members -= 1
        if lane.members:
            return
        lane.leave_gates()
        crowd = lane.crowd
        crowd.hidden.pop(lane, None)
        del crowd.lanes[lane.queue]
        if not crowd.lanes:
            if not crowd.gates:
                self.awake[crowd.kind.stage] -= 1
            crowd.leave_gates()
            del self.crowds[crowd.kind]

    def first(self, root: QueueEntry, stage: int) -> Line | None:
        """The line whose first ask is next in this pass."""
        while True:
            if self.stale_apps or self.stale_lines or self.stale_lanes or self.stale_queues:
                self.refresh()
            ready = root.ready.get(stage)
            if not self.awake[stage] or ready is None or not ready.entries:
                return None
            item: Lane | QueueEntry = root
            while isinstance(item, QueueEntry):
                ready = item.ready[stage]
                entry = ready.top()
                item = self._first_of_level(item, ready) if entry[0] == 1 and len(ready.entries) > 1 else entry[-1]
            if not item.crowd.gates:
                line: Line = item.lines.top()[-1]
                return line
            item.crowd.hidden[item] = None
            item.rank()

    @staticmethod
    def _first_of_level(parent: QueueEntry, ready: Ranking[Lane | QueueEntry]) -> QueueEntry:
        heap = ready.heap
        first: QueueEntry = heap[0][-1]
        level = heap[0][:LEVEL]
        tied = heap[1][:LEVEL] == level or (len(heap) > 2 and heap[2][:LEVEL] == level)
        if not tied or len(parent.children) > MOST_TIED:
            return first
        equals = [each for each in parent.children.values() if each.priority is not None and each.key[:LEVEL] == level]
        return next(each for each in more_pending_first(equals) if each in ready.entries)

    def refresh(self) -> None:
        """Brings the keys up to date along the paths that have changed."""
        lines, lanes, queues = self.stale_lines, self.stale_lanes, self.stale_queues
        for app in self.stale_apps:
            queue = app.queue
            queues[queue] = None
            if (priority := app.priorities.highest) != app.priority:
                if app.priority is not None:
                    queue.priorities.remove(app.priority)
                if priority is not None:
                    queue.priorities.add(priority)
                app.priority = priority
            if priority is not None and (key := app_key(app, priority, self._cluster)) != app.key:
                app.key = key
                for line in app.lines.values():
                    lines[line] = None
        self.stale_apps.clear()
        for queue in queues:
            self._rekey(queue)
        queues.clear()
        for line in lines:
            lane = line.lane
            if line.asks.entries and not line.gates:
                ask = line.asks.top()[-1]
                if line.kind.stage == PINNED:
                    lane.lines.put(line, (0, not ask.lease.urgent, -ask.lease.priority, ask.lease.pinned))
                else:
                    lane.lines.put(line, ask_key(ask, line.kind.step))
            else:
                lane.lines.discard(line)
                if not line.asks.entries:
                    self._close_line(line)
            lanes[lane] = None
        lines.clear()
        for lane in lanes:
            lane.rank()
        lanes.clear()

    def _rekey(self, leaf: QueueEntry) -> None:
        for queue in leaf.lineage:
            inner, parent = queue.priorities.highest, queue.parent
            priority = None if inner is None else lifted(queue, inner)
            if parent is None:
                queue.priority = priority
                return
            if priority != queue.priority:
                if queue.priority is not None:
                    parent.priorities.remove(queue.priority)
                if priority is not None:
                    parent.priorities.add(priority)
                queue.priority = priority
            if priority is None:
                self.under_guarantee.discard(queue)
                continue
            key = queue.key = queue_key(queue, parent, priority, self._cluster)
            for ready in parent.ready.values():
                if queue in ready.entries:
                    ready.put(queue, key)
            if (guaranteed := queue.spec.guaranteed) is None or fits(guaranteed, queue.used):
                self.under_guarantee.discard(queue)
            else:
                self.under_guarantee.add(queue)
