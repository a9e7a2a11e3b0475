"""A lease's way into the backlog: refused at once, or judged when the cycles settle."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from apportion.actors.scheduler.deadlines import STEP
from apportion.actors.scheduler.desk import Desk
from apportion.core import reasons
from apportion.core.lease_messages import RequestLease
from apportion.core.ledger.entries import AppEntry, LeaseEntry
from apportion.core.ledger.orders import priority_at_root, share
from apportion.core.messages import Ask
from apportion.core.resources import NOTHING


class Waiting:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self._ledger = desk.ledger
        self.max_waiting = 100_000
        self.alone: LeaseEntry | None = None
        """A lease that arrived while nothing waited. It needs no place in any order unless it fails to start."""
        self.unjudged: deque[LeaseEntry] = deque()

    def arrive(self, app: AppEntry, request: RequestLease, asks: Sequence[Ask]) -> None:
        ledger = self._ledger
        if len(asks) > 1:
            asks = sorted(asks, key=lambda ask: -share(ask.resources, NOTHING, ledger.capacity))
        members = [ledger.enter(app, ask, ledger.now) for ask in asks]
        lease = LeaseEntry(request, members)
        for member in members:
            member.lease = lease
        if request.held:
            return
        reason = ledger.pools.impossible(members[0])
        if isinstance(reason, reasons.BadRequest):
            self._desk.deny(lease, "invalid", reason)
        elif reason is not None and not request.await_capacity and not isinstance(reason, reasons.NoNodes):
            self._desk.deny(lease, "impossible", reason)
        elif ledger.pending or self.alone is not None:
            self.queue_up(lease)
        else:
            self.alone = lease

    def queue_up(self, lease: LeaseEntry) -> None:
        if self.alone is not None:
            first, self.alone = self.alone, None
            if first is not lease:
                self.queue_up(first)
        lead = lease.members[0]
        if lead.app.asks.get(lead.spec.key) is lead:  # It may have been withdrawn while it was alone.
            lease.priority = priority_at_root(lead.app.queue, lease.request.priority)
            for member in lease.members:
                self._ledger.pend(member)
            self.unjudged.append(lease)

    def judge(self) -> bool:
        """Those that have just arrived and have to wait: tries fail, and so do all beyond a limit. True if any did."""
        if not self.unjudged:
            return False
        denied = False
        for _ in range(min(STEP, len(self.unjudged))):
            lease = self.unjudged.popleft()
            if not lease.members[0].pending:
                continue
            if lease.request.timeout == 0:
                self._desk.deny(lease, "timeout")
            elif (reason := self._too_many(lease.members[0].app)) is not None:
                self._desk.deny(lease, "overloaded", reason)
            else:
                self._ledger.count_waiting(lease, 1)
                continue
            denied = True
        return denied or bool(self.unjudged)

    def _too_many(self, app: AppEntry) -> reasons.TooManyWaiting | None:
        leaf = app.queue
        policy = leaf.spec.policy
        if (
            policy.max_waiting_per_user is not None
            and leaf.waiting_by_user.get(app.user, 0) >= policy.max_waiting_per_user
        ):
            return reasons.TooManyWaiting(f"leases.max.waiting.per.user of {leaf.path}", policy.max_waiting_per_user)
        if policy.max_waiting is not None and leaf.waiting >= policy.max_waiting:
            return reasons.TooManyWaiting(f"leases.max.waiting of {leaf.path}", policy.max_waiting)
        if self._ledger.waiting >= self.max_waiting:
            return reasons.TooManyWaiting("max_waiting", self.max_waiting)
        return None
