"""One allocation cycle: the passes in their order, up to the first decision, and what follows when there is none."""

from __future__ import annotations

from collections.abc import Callable
from typing import Final

from apportion.actors.scheduler.asks import AskPasses
from apportion.actors.scheduler.deadlines import Deadlines
from apportion.actors.scheduler.desk import Desk
from apportion.actors.scheduler.leases import LeasePass
from apportion.actors.scheduler.preempting import Preempting
from apportion.actors.scheduler.waiting import Waiting
from apportion.core.ledger.backlog import NORMAL, PINNED, REPLACING, RESERVED, REVOKING, Line
from apportion.core.ledger.checks import PredicateError
from apportion.core.ledger.claims import is_ahead
from apportion.core.ledger.entries import AskEntry
from apportion.core.reasons import RefusedByPredicate

VISITS_PER_CYCLE: Final = 100
"""A cycle that has parked this many ends, so that the dispatcher can yield. The next goes on from there."""


class Cycles:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self._ledger = desk.ledger
        self.preempting = Preempting(desk)
        self.waiting = Waiting(desk)
        self.deadlines = Deadlines(desk)
        self._asks = AskPasses(desk, self.preempting)
        self._leases = LeasePass(desk)
        self._passes: tuple[tuple[int, Callable[[Line, AskEntry], bool]], ...] = (
            (RESERVED, self._asks.reserved),
            (REPLACING, self._asks.replacing),
            (NORMAL, self._asks.normal),
            (REVOKING, self.preempting.for_lease),
        )
        self._later_passes = self._passes[2:]

    def run(self) -> bool:
        """True if another cycle has to follow."""
        ledger, preempting = self._ledger, self.preempting
        ledger.wake()
        if (alone := self.waiting.alone) is not None:
            if not ledger.pending and ledger.now >= ledger.held_until and self._leases.start_alone(alone):
                self.waiting.alone = None
            else:
                self.waiting.queue_up(alone)
        if not ledger.pending and not self._has_work():
            ledger.backlog.tidy(empty=True)
            return False
        version = ledger.version
        if ledger.gates.on_offer:
            self._leases.offers.make()
        if preempting.attempts or preempting.on_next_cycle:
            preempting.next_cycle()
        try:
            if any(ledger.backlog.awake) and ledger.capacity and ledger.now >= ledger.held_until and self._decide():
                return self._has_work()
        except PredicateError as error:
            ask, cause = error.ask, error.__cause__
            self._desk.runtime.log.error("a predicate failed", app=ask.app.id, ask=ask.spec.key, exc_info=cause)
            self._desk.reject(ask, RefusedByPredicate(f"a predicate raised {cause!r}"))
        if ledger.version != version or preempting.on_next_cycle or ledger.gates.on_offer:
            return True
        ledger.backlog.tidy(empty=not ledger.pending)
        return self.waiting.judge() or preempting.enforce_quotas() or self.deadlines.schedule()

    def _has_work(self) -> bool:
        """False only if a cycle would find nothing to do."""
        ledger, preempting = self._ledger, self.preempting
        if any(ledger.backlog.awake):
            return True
        gates, timetable = ledger.gates, ledger.timetable
        may_wake = gates.gained or gates.on_offer or gates.on_change or timetable.cooling or preempting.on_next_cycle
        is_timed = timetable.unscheduled or timetable.deadlines.heap or self._desk.alarms or preempting.overdrawn
        return bool(may_wake or is_timed or self.waiting.unjudged or (ledger.timed and ledger.claims.all))

    def _decide(self) -> bool:
        backlog, root = self._ledger.backlog, self._ledger.root
        awake, visits = backlog.awake, VISITS_PER_CYCLE
        for stage, visit in self._passes if awake[RESERVED] or awake[REPLACING] else self._later_passes:
            while awake[stage] or (stage == NORMAL and awake[PINNED]):
                line = backlog.first(root, stage)
                if stage == NORMAL and awake[PINNED]:
                    line = self._earlier(backlog.first(root, PINNED), line)
                if line is None:
                    break
                visits -= 1
                ask = line.asks.heap[0][-1]
                for_lease = ask.lease is not None and stage == NORMAL
                if (self._leases.visit(line, ask, ask.lease) if for_lease else visit(line, ask)) or not visits:
                    return True
        return False

    @staticmethod
    def _earlier(pinned: Line | None, other: Line | None) -> Line | None:
        if pinned is None or other is None:
            return pinned or other
        rival = other.asks.heap[0][-1].lease
        return pinned if rival is None or is_ahead(pinned.asks.heap[0][-1].lease, rival) else other
