"""One allocation cycle: the passes in their order, up to the first decision, and what follows when there is none."""

from __future__ import annotations

from collections.abc import Callable
from typing import Final

from apportion.actors.scheduler.asks import AskPasses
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
        if not ledger.pending and not (self._desk.alarms or self.waiting.unjudged or preempting.overdrawn):
            if ledger.backlog.crowds or len(ledger.backlog.stale_apps) > 1:
                ledger.backlog.refresh()
            return False
        version = ledger.version
        if preempting.attempts or preempting.on_next_cycle:
            preempting.next_cycle()
        try:
            if any(ledger.backlog.awake) and ledger.capacity and ledger.now >= ledger.held_until and self._decide():
                return any(ledger.backlog.awake) or self._has_chores()
        except PredicateError as error:
            ask, cause = error.ask, error.__cause__
            self._desk.runtime.log.error("a predicate failed", app=ask.app.id, ask=ask.spec.key, exc_info=cause)
            self._desk.reject(ask, RefusedByPredicate(f"a predicate raised {cause!r}"))
        if ledger.version != version or preempting.on_next_cycle:
            return True
        ledger.backlog.tidy()
        if self.waiting.unjudged and self.waiting.judge():
            return True
        if (preempting.overdrawn or "quota" in self._desk.alarms) and preempting.enforce_quotas():
            return True
        return bool(ledger.unscheduled or ledger.deadlines.heap or self._desk.alarms) and self.waiting.schedule()

    def _has_chores(self) -> bool:
        """Whether a cycle would find anything to do although every ask is parked."""
        ledger, preempting = self._ledger, self.preempting
        may_wake = ledger.gained or ledger.on_change or ledger.cooling or preempting.on_next_cycle
        return bool(
            may_wake or ledger.unscheduled or self._desk.alarms or self.waiting.unjudged or preempting.overdrawn
        )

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
