"""Acting on time alone: the alarm for the timetable of waiting asks, and the one for leases that overrun."""

from __future__ import annotations

from typing import Final

from apportion.actors.scheduler.desk import Desk
from apportion.core.ledger.backfill import lets_more_pass
from apportion.core.time import nanoseconds

STEP: Final = 100
"""Asks to handle before the dispatcher gets a chance to yield."""


class Deadlines:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self._ledger = desk.ledger

    def schedule(self) -> bool:
        """Gives each waiting ask its next deadline. True if another cycle has to follow."""
        ledger, timetable = self._ledger, self._ledger.timetable
        if timetable.unscheduled and timetable.schedule(STEP):
            return True
        if ledger.claims.all and [claim for claim in ledger.claims.all if lets_more_pass(ledger, claim)]:
            self.reconsider_backfill()
            return True
        if timetable.deadlines.heap or self._desk.alarms:
            self._desk.set_alarm("asks", timetable.next_deadline())
        if ledger.timed or "overrun" in self._desk.alarms:
            ends = ledger.timed.values() if ledger.claims.all else ()
            self._desk.set_alarm("overrun", min([end + 1 for end in ends if end >= ledger.now], default=None))
        return False

    def expire(self) -> None:
        """Looks again at the asks whose deadline has come."""
        ledger = self._ledger
        for _ in range(STEP):
            if (ask := ledger.timetable.pop_due()) is None:
                return
            lease = ask.lease
            if lease and lease.request.timeout and ask.created + nanoseconds(lease.request.timeout) <= ledger.now:
                self._desk.deny(lease, "timeout")
                continue
            ledger.reseat(ask)
            if ask.reserved is not None:  # Its reservation may now be stale enough to give way.
                ledger.version += 1
        self._desk.set_alarm("asks", ledger.now)

    def reconsider_backfill(self) -> None:
        """A claim that has slipped leaves more time before it, and a holder past its estimate more room beside it."""
        self._ledger.claims.wake_behind_all()
        self._ledger.version += 1
