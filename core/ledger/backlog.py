"""The pending asks, indexed so that the next one worth trying is found without a search.

Asks of one `Kind` fail alike. Those of one application form a `Line`, the lines of one leaf a `Lane`, and all lanes a
`Crowd`. A failure parks the widest of the three that it holds for. Each queue ranks its lanes and children that are
awake, so the next ask is at the end of a walk along the first of each.
"""

# ruff: noqa: RUF005 - joining tuples is twice as fast as unpacking them

from __future__ import annotations

from bisect import insort
from collections.abc import Hashable
from typing import Final

from msgspec import Struct

from apportion.core.ledger.entries import STAGES, AppEntry, AskEntry, QueueEntry
from apportion.core.ledger.orders import (
    QUEUE,
    app_key,
    ask_key,
    first_of_level,
    pass_priority_up,
    pinned_key,
    queue_key,
)
from apportion.core.ledger.parking import Sleeper
from apportion.core.ledger.ranking import Key, Ranked, Ranking, take_out
from apportion.core.resources import Amounts

RESERVED: Final = 0
REPLACING: Final = 1
NORMAL: Final = 2
PINNED: Final = 3
"""Leases that stay ahead. They are ranked at root, whatever their queue."""
REVOKING: Final = 4

MOST_STALE: Final = 64
NO_STEP: Final = -1


class Kind(Struct, frozen=True, cache_hash=True):
    stage: int
    """The pass that serves it."""
    likeness: Hashable
    """Whatever decides the outcome of a try. An ask or application stands for itself alone."""
    step: int = 0
    restless: bool = False
    """A newcomer may succeed where the others failed, so it wakes them."""


class Crowd(Sleeper):
    """Parking one costs nothing per lane: a lane is hidden only when a walk meets it."""

    __slots__ = ("backlog", "hidden", "hopeless", "kind", "lanes", "unparked")

    def __init__(self, backlog: Backlog, kind: Kind) -> None:
        self.gates = ()
        self.backlog = backlog
        self.kind = kind
        self.lanes: dict[QueueEntry, Lane] = {}
        self.hidden: dict[Lane, None] = {}
        self.hopeless = False
        """While parked: not even a newcomer could succeed."""
        self.unparked = 0
        """How many of its lanes."""

    def count(self, lanes: int) -> None:
        self.unparked += lanes
        if not self.gates:
            self.backlog.awake[self.kind.stage] += lanes

    def changed(self) -> None:
        self.backlog.awake[self.kind.stage] += -self.unparked if self.gates else self.unparked
        if not self.gates:
            self.hopeless = False
            if self.hidden:
                self.backlog.stale_lanes.update(self.hidden)
                self.hidden.clear()


class Lane(Sleeper):
    __slots__ = ("crowd", "entry", "lines", "members", "queue", "ready")

    def __init__(self, crowd: Crowd, queue: QueueEntry) -> None:
        self.gates = ()
        self.crowd = crowd
        self.queue = queue
        self.ready = queue.ready[crowd.kind.stage]
        self.lines: Ranking[Line] = Ranking()
        """Those that are awake."""
        self.members = 0
        self.entry: Key | None = None
        """That of its first line, while it stands in `ready`."""
        crowd.count(1)

    def first_ask(self) -> AskEntry | None:
        """As of the last refresh."""
        return self.lines.heap[0][-1].asks.heap[0][-1] if self.lines.heap else None

    def changed(self) -> None:
        self.crowd.count(-1 if self.gates else 1)
        if not self.gates:
            self.crowd.wake()
        self.crowd.backlog.stale_lanes[self] = None

    def rank(self) -> None:
        """Enters it in its queue's order or takes it out, and so on up the tree as far as that matters."""
        heap, ready, old = self.lines.heap, self.ready, self.entry
        head = self.entry = heap[0] if heap and not self.gates and self not in self.crowd.hidden else None
        if head is old:
            return
        if old is not None:
            take_out(ready, old)
        elif not ready:
            _enter(self.queue, self.crowd.kind.stage)
        if head is not None:
            insort(ready, head)
        elif not ready:
            _withdraw(self.queue, self.crowd.kind.stage)


def _enter(queue: QueueEntry, stage: int) -> None:
    while (parent := queue.parent) is not None:
        ready = parent.ready[stage]
        insort(ready, queue.key)
        queue.stages.append(stage)
        if len(ready) > 1:
            return
        queue = parent


def _withdraw(queue: QueueEntry, stage: int) -> None:
    while (parent := queue.parent) is not None:
        ready = parent.ready[stage]
        take_out(ready, queue.key)
        queue.stages.remove(stage)
        if ready:
            return
        queue = parent


class Line(Sleeper, Ranked):
    __slots__ = ("app", "asks", "kind", "lane", "standing")

    def __init__(self, lane: Lane, app: AppEntry) -> None:
        self.gates = ()
        self.lane = lane
        self.kind = lane.crowd.kind
        self.app = app
        self.asks: Ranking[AskEntry] = Ranking()
        self.standing: Key | None = None
        """Its application's key when it took its place, if that alone decides the place."""

    def changed(self) -> None:
        crowd = self.lane.crowd
        crowd.backlog.stale_lines[self] = None
        if not self.gates and self.kind.restless:
            self.lane.wake()
            crowd.wake()

    def rouse(self) -> None:
        lane = self.lane
        if self.gates or lane.gates:
            self.wake()
            lane.wake()
        if not lane.crowd.hopeless:
            lane.crowd.wake()


class Backlog:
    def __init__(self, cluster: Amounts) -> None:
        self._cluster = cluster
        self.crowds: dict[Kind, Crowd] = {}
        self.awake = [0] * STAGES
        """For each pass, the lanes that are neither parked nor in a crowd that is."""
        self.stale_apps: dict[AppEntry, None] = {}
        self.stale_lines: dict[Line, None] = {}
        self.stale_lanes: dict[Lane, None] = {}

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
                line.asks.put(ask.order + (ask,))
                if line.asks.heap[0][-1] is ask:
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
        if len(app.lines) == 1:
            (only,) = app.lines.values()
            only.standing = self.stale_lines[only] = None
        line = app.lines[crowd.kind] = Line(lane, app)
        lane.members += 1
        return line

    def _close_line(self, line: Line) -> None:
        line.leave_gates()
        del line.app.lines[line.kind]
        lane = line.lane
        lane.members -= 1
        if lane.members:
            return
        crowd = lane.crowd
        crowd.count(0 if lane.gates else -1)
        lane.leave_gates()
        crowd.hidden.pop(lane, None)
        del crowd.lanes[lane.queue]
        if not crowd.lanes:
            crowd.leave_gates()
            del self.crowds[crowd.kind]

    def first(self, root: QueueEntry, stage: int) -> Line | None:
        """The line whose first ask is next in this pass."""
        while True:
            if self.stale_apps or self.stale_lines or self.stale_lanes:
                self.refresh()
            if not self.awake[stage] or not (ready := root.ready[stage]):
                return None
            while (entry := ready[0])[0]:
                may_tie = len(ready) > 1 and ready[1][2] == entry[2]  # The share, as a rule.
                ready = (first_of_level(ready, stage) if may_tie else entry[QUEUE]).ready[stage]
            line: Line = entry[-1]
            lane = line.lane
            if not lane.crowd.gates:
                return line
            lane.crowd.hidden[lane] = None
            lane.rank()

    def tidy(self, *, empty: bool) -> None:
        """While all is parked no order is needed, so changes pile up and are made together, but only so many.

        An `empty` backlog lets go of what has left it.
        """
        if len(self.stale_apps) + len(self.stale_lines) > (1 if empty else MOST_STALE) or (empty and self.crowds):
            self.refresh()

    def refresh(self) -> None:
        """Brings the keys up to date along the paths that have changed."""
        lines, cluster = self.stale_lines, self._cluster
        leaves = {}
        for app in self.stale_apps:
            leaves[app.queue] = priority = app.priorities.highest
            if priority != app.priority:
                app.queue.priorities.replace(app.priority, priority)
                app.priority = priority
                pass_priority_up(app.queue)
            if priority is not None and (key := app_key(app, priority, cluster)) != app.key:
                app.key = key
                for line in app.lines.values():
                    lines[line] = None
        self.stale_apps.clear()
        for queue in leaves:
            while (parent := queue.parent) is not None:
                if queue.priority is not None:
                    key = queue_key(queue, parent, queue.priority, cluster)
                    for stage in queue.stages:
                        ready = parent.ready[stage]
                        if ready[0] is queue.key:  # After a decision it is, and a call is spared.
                            del ready[0]
                        else:
                            take_out(ready, queue.key)
                        insort(ready, key)
                    queue.key = key
                queue = parent
        for line in lines:
            lane, asks = line.lane, line.asks.heap
            if asks and not line.gates:
                app = line.app
                if line.standing is app.key:
                    continue
                # Which ask is first matters only between the lines of one application, or between leases.
                if app.leases or len(app.lines) > 1:
                    ask, kind, line.standing = asks[0][-1], line.kind, None
                    key = pinned_key(ask) if kind.stage == PINNED else ask_key(ask, kind.step)
                    lane.lines.put(key + (line,))
                else:
                    line.standing = app.key
                    lane.lines.put(app.key + (NO_STEP, line))
            else:
                line.standing = None
                lane.lines.discard(line)
                if not asks:
                    self._close_line(line)
            lane.rank()
        lines.clear()
        if self.stale_lanes:
            for lane in self.stale_lanes:
                lane.rank()
            self.stale_lanes.clear()
