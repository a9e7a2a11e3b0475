"""When each kind of preemption is tried, and what follows. `core.preemption` chooses the victims."""

from __future__ import annotations

from collections import deque
from typing import Final

from apportion.actors.scheduler.desk import Desk
from apportion.core import reasons
from apportion.core.events import EventKind
from apportion.core.ledger.backlog import Lane, Line
from apportion.core.ledger.checks import full_quota
from apportion.core.ledger.entries import AppEntry, AskEntry, NodeEntry, QueueEntry
from apportion.core.ledger.parking import Gate, open_gate
from apportion.core.ledger.ranking import Key
from apportion.core.ledger.seating import PREEMPTION_RETRY, RESERVATION_DELAY, RESERVATION_TIMEOUT, may_preempt
from apportion.core.preemption import quota
from apportion.core.preemption.queue import Attempt, Failure, Plan, plan_for_ask, plan_for_lease
from apportion.core.preemption.required_node import victims_on_required_node
from apportion.core.queues.spec import QueueSpec
from apportion.core.resources import total

ATTEMPTS_PER_CYCLE: Final = 10


class Preempting:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self._ledger = desk.ledger
        self.attempts: dict[QueueEntry, int] = {}
        """In this cycle, by leaf."""
        self.exhausted: set[QueueEntry] = set()
        self.on_next_cycle: Gate = {}
        self._failures: dict[Key, Failure] = {}
        self._failures_at = -1
        self._timed_plan = desk.runtime.timed("preemption", self._plan)
        self._paused: deque[tuple[int, int, Lane, Gate]] = deque()
        self.overdrawn: dict[QueueEntry, None] = {}
        """The queues that have a deadline to get down to their maximum."""

    def next_cycle(self) -> None:
        self.attempts.clear()
        self.exhausted.clear()
        open_gate(self.on_next_cycle)

    # Queue preemption

    def for_ask(self, ask: AskEntry) -> bool:
        """True if it marked victims, and reserved their node."""
        ledger, leaf = self._ledger, ask.app.queue
        if not may_preempt(ledger, ask):
            return False
        if self.attempts.get(leaf, 0) >= ATTEMPTS_PER_CYCLE:
            self.exhausted.add(leaf)
            ask.note("Preemption max attempts exhausted", ledger.now)
            return False
        self.attempts[leaf] = self.attempts.get(leaf, 0) + 1
        refusals = self._desk.checks.refusals
        plan = self._timed_plan(ask)
        ask.next_attempt = ledger.now + PREEMPTION_RETRY
        if isinstance(plan, Failure):
            ask.note(plan.value, ledger.now)
            # Tries can be left out until something changes, unless a predicate has a say or back-off sets their rhythm.
            if self._desk.checks.refusals == refusals and not self._backs_off(ask.app):
                ask.failed_at, ask.next_attempt = ledger.now, None
                ledger.timetable.cooling[ask] = None
        else:
            self._desk.preempt(plan.victims, ask, reasons.Preempted(leaf.path))
            self._desk.reserve(ask, plan.nodes[0])
        ledger.reseat(ask)
        return isinstance(plan, Plan)

    @staticmethod
    def _backs_off(app: AppEntry) -> bool:
        return 0 < app.queue.spec.policy.backoff_misses < sum(app.priorities.counts.values())

    def _plan(self, ask: AskEntry) -> Plan | Failure:
        if ask.app.queue.guarantor is None:
            return Failure.GUARANTEE
        self._cancel_stale_reservations(ask)
        return self._remembered_plan(ask)

    def _cancel_stale_reservations(self, ask: AskEntry) -> None:
        ledger, checks = self._ledger, self._desk.checks
        stale = ledger.now - RESERVATION_TIMEOUT - RESERVATION_DELAY
        giving_way = [
            other
            for other in ledger.reserved
            if other.created < stale and other.spec.priority < ask.spec.priority
            if not other.spec.required_node and not other.promised
        ]
        if giving_way and Attempt(ledger, checks, ask).within_guarantee(ask.resources):
            for other in giving_way:
                self._desk.unreserve(other, "stale")

    def _remembered_plan(self, ask: AskEntry) -> Plan | Failure:
        """Like asks share a failure, unless it turned on what a predicate said: a refusal, or the node accepted."""
        ledger, checks = self._ledger, self._desk.checks
        if self._failures_at != ledger.version:
            self._failures_at = ledger.version
            self._failures.clear()
        typical = ask.reserved is None and not ask.promised and not ask.spec.placeholder
        likeness = (ask.app.queue, ask.resources, ask.spec.priority)
        if typical and likeness in self._failures:
            return self._failures[likeness]
        refusals = checks.refusals
        plan = plan_for_ask(ledger, checks, ask)
        if typical and isinstance(plan, Failure) and plan is not Failure.SHORT and checks.refusals == refusals:
            self._failures[likeness] = plan
        return plan

    def for_lease(self, line: Line, ask: AskEntry) -> bool:
        """Leases of one shape in one leaf fail alike, so they share the pause between tries."""
        ledger, lease = self._ledger, ask.lease
        assert lease is not None
        if (limit := full_quota(ask.app, lease.total)) is not None and limit.who != "queue":
            line.park(limit.gate)
            return False
        plan = plan_for_lease(ledger, self._desk.checks, lease)
        if isinstance(plan, Failure):
            gate: Gate = {}
            line.lane.park(gate)
            self._paused.append((ledger.now + PREEMPTION_RETRY, ledger.version, line.lane, gate))
            self._desk.set_alarm("revoke", self._paused[0][0])
            return False
        self._desk.preempt(plan.victims, ask, reasons.Preempted(ask.app.queue.path))
        ledger.claims.drop(lease)
        lease.urgent, lease.pinned, lease.plan = True, next(ledger.serial), plan.nodes
        ledger.urgent[lease] = None
        ledger.backlog.unseat(ask)  # Its place among the pinned leases has changed.
        ledger.reseat(ask)
        return True

    def resume_leases(self) -> None:
        """Where nothing has changed since the failure, the next try waits for a change, and not for the clock."""
        ledger, paused = self._ledger, self._paused
        while paused and paused[0][0] <= ledger.now:
            _, version, lane, gate = paused.popleft()
            if gate:
                lane.wake()
                if version == ledger.version:
                    lane.park(ledger.gates.on_change)
        self._desk.set_alarm("revoke", paused[0][0] if paused else None)

    # Required-node preemption

    def for_required_node(self, ask: AskEntry, node: NodeEntry) -> bool:
        ask.refusal = None
        if ask.victims:
            return False
        if not (victims := victims_on_required_node(ask, node)):
            ask.note("No fit on required node, preemption does not help", self._ledger.now)
            return False
        if (refusal := self._desk.checks.answer(ask, node, "allocate", victims)) is not None and not refusal.feasible:
            ask.refusal = refusal.text
            ask.note(refusal.text, self._ledger.now)
            return False
        self._desk.preempt(victims, ask, reasons.NodeRequired(node.id))
        return True

    # Quota preemption

    def after_reload(self, before: dict[str, QueueSpec]) -> None:
        for queue in self._ledger.queues.values():
            if not quota.is_liable(queue):
                self._clear(queue)
            elif quota.starts_deadline(before.get(queue.path, queue.spec), queue.spec):
                self._start(queue)

    def after_growth(self, leaf: QueueEntry) -> None:
        """An allocation was recovered or resized."""
        if self._ledger.config.quota_preemption:
            for queue in filter(quota.is_liable, leaf.lineage):
                self._start(queue)

    def _start(self, queue: QueueEntry) -> None:
        if queue.over_since is None:
            queue.over_since = self._ledger.now
            self.overdrawn[queue] = None

    def _clear(self, queue: QueueEntry) -> None:
        queue.over_since = None
        self.overdrawn.pop(queue, None)

    def enforce_quotas(self) -> bool:
        """One round: each queue that is past its deadline runs, unless one above it has. True if any did."""
        if not self.overdrawn and "quota" not in self._desk.alarms:
            return False
        ledger, deadlines, ran = self._ledger, [], set[QueueEntry]()
        from_the_top = sorted(self.overdrawn, key=lambda each: len(each.lineage))
        for queue in from_the_top if ledger.config.quota_preemption else ():
            if not ran.isdisjoint(queue.lineage):
                continue
            assert queue.over_since is not None
            deadline = queue.over_since + queue.spec.policy.quota_preemption_delay
            if not quota.is_over(queue):
                self._clear(queue)
            elif deadline > ledger.now:
                deadlines.append(deadline)
            else:
                self._bring_down(queue)
                ran.add(queue)
        self._desk.set_alarm("quota", min(deadlines, default=None))
        return bool(ran)

    def _bring_down(self, queue: QueueEntry) -> None:
        self._clear(queue)
        victims = quota.victims_over_maximum(queue)
        self._desk.preempt(victims, None, reasons.QuotaLowered(queue.path))
        taken = total(victim.resources for victim in victims)
        self._desk.runtime.emit(EventKind.QUOTA_PREEMPTED, self._desk.partition, queue=queue.path, resources=taken)
