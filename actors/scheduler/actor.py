"""The Scheduler actor of one partition. Messages keep its ledger; whenever the mail is done, it runs a cycle."""

from __future__ import annotations

import os
from collections.abc import Iterator
from itertools import islice
from typing import Final

from apportion.actors import internal as mail
from apportion.actors.runtime import Actor, Address, Runtime, handles
from apportion.actors.scheduler import reports
from apportion.actors.scheduler.cycle import Cycles
from apportion.actors.scheduler.desk import Desk
from apportion.core import views
from apportion.core.audit import DescribeBooks
from apportion.core.config.model import PartitionConfig
from apportion.core.events import EventKind
from apportion.core.lease_messages import HoldGrants, LimitWaiting
from apportion.core.ledger.checks import Checks
from apportion.core.ledger.entries import AppEntry, AskEntry, LeaseEntry, NodeEntry
from apportion.core.ledger.ledger import Ledger
from apportion.core.ledger.parking import open_gate
from apportion.core.messages import Predicates, PredicatesChanged
from apportion.core.queues.spec import QueueSpec
from apportion.core.reasons import TooManyApplications, TooManyWaiting
from apportion.core.time import SECOND, nanoseconds

MAX_PENDING: Final = 1_000_000
REVIEW_DELAY: Final = SECOND
SHORT_BACKLOG: Final = 32
"""Up to here, listeners hear of a full quota at once. For a longer one that waits for the review."""
JOB_STEP: Final = 100


class Scheduler(Actor):
    def __init__(
        self,
        runtime: Runtime,
        rm: Address,
        config: PartitionConfig,
        queues: list[QueueSpec],
        predicates: Predicates | None,
    ) -> None:
        super().__init__(runtime)
        reserving = os.environ.get("DISABLE_RESERVATION", "").lower() not in ("1", "t", "true")
        self._ledger = Ledger(config, queues, runtime.now, reserving)
        self._desk = Desk(runtime, self.address, rm, self._ledger, Checks(predicates))
        self._cycles = Cycles(self._desk)
        self._run_cycle = runtime.timed("cycle", self._cycles.run)
        self._without_slot: dict[str, TooManyApplications] = {}
        self._next_cycle = (self.address, mail.Cycle())
        self._cycle_due = False
        self._asking_apps = 0
        self._reviewed = 0
        self._announce_queues({}, queues)

    def _open(self) -> Ledger:
        """The ledger, for a change. A cycle follows."""
        ledger = self._ledger
        ledger.now = self.runtime.now
        if not self._cycle_due:
            self._cycle_due = True
            self.runtime.cycles.append(self._next_cycle)
        return ledger

    def _amend(self) -> Ledger:
        """As `_open`, for a change that adds nothing to decide: while nothing waits, no cycle is needed."""
        ledger = self._ledger
        if ledger.pending or self._desk.alarms:
            return self._open()
        ledger.now = self.runtime.now
        return ledger

    @handles(mail.Cycle)
    def _cycle(self, _: mail.Cycle) -> None:
        ledger = self._ledger
        ledger.now = self.runtime.now
        if self._run_cycle():
            self.runtime.cycles.append(self._next_cycle)
            return
        self._cycle_due = False
        if ledger.pending and self._asking_apps and self._reviewed != ledger.version:
            self._desk.ensure_alarm("review", REVIEW_DELAY)
            if self.runtime.listeners and ledger.pending <= SHORT_BACKLOG:
                self._start(reports.report_quotas(self._desk, self._without_slot))

    @handles(mail.Due)
    def _due(self, message: mail.Due) -> None:
        ledger = self._open()
        del self._desk.alarms[message.alarm]
        if message.alarm == "asks":
            self._cycles.deadlines.expire()
        elif message.alarm == "overrun":
            self._cycles.deadlines.reconsider_backfill()
        elif message.alarm == "revoke":
            self._cycles.preempting.resume_leases()
        elif message.alarm == "predicates":
            open_gate(ledger.gates.on_predicates)
        elif message.alarm == "review":
            self._start(self._review())

    def _review(self) -> Iterator[None]:
        self._reviewed = self._ledger.version
        self._desk.set_alarm("review", None)
        yield from reports.signal_autoscaler(self._desk)
        if self.runtime.listeners:
            yield from reports.report_quotas(self._desk, self._without_slot)

    @handles(PredicatesChanged)
    def _predicates_changed(self, _: PredicatesChanged) -> None:
        ledger = self._open()
        ledger.version += 1
        open_gate(ledger.gates.on_predicates)

    @handles(HoldGrants)
    def _hold_grants(self, message: HoldGrants) -> None:
        ledger = self._open()
        ledger.version += 1
        ledger.held_until = ledger.now + nanoseconds(message.seconds)
        self._desk.set_alarm("hold", ledger.held_until)

    @handles(LimitWaiting)
    def _limit_waiting(self, message: LimitWaiting) -> None:
        self._cycles.waiting.max_waiting = message.most

    @handles(mail.Stop)
    def _stop(self, _: mail.Stop) -> None:
        for timer in self._desk.alarms.values():
            self.runtime.cancel(timer)
        self.stop()

    # Queues

    @handles(mail.Reconfigured)
    def _reconfigured(self, message: mail.Reconfigured) -> None:
        ledger = self._open()
        before = {path: queue.spec for path, queue in ledger.queues.items()}
        ledger.reconfigure(message.config, message.queues)
        self._cycles.preempting.after_reload(before)
        self._announce_queues(before, message.queues)

    @handles(mail.QueuesPlaced)
    def _queues_placed(self, message: mail.QueuesPlaced) -> None:
        ledger = self._open()
        before = {spec.path: ledger.queues[spec.path].spec for spec in message.queues if spec.path in ledger.queues}
        for spec in message.queues:
            if apps := ledger.set_queue(spec).apps:
                ledger.rebind(list(apps))
        self._announce_queues(before, list(message.queues))

    def _announce_queues(self, before: dict[str, QueueSpec], specs: list[QueueSpec]) -> None:
        for spec in specs if self.runtime.listeners else ():
            if spec != before.get(spec.path):
                self._queue_event(EventKind.QUEUE_CHANGED if spec.path in before else EventKind.QUEUE_ADDED, spec)

    def _queue_event(self, kind: EventKind, spec: QueueSpec) -> None:
        sort, now = "configured" if spec.configured else "dynamic", None if kind is EventKind.QUEUE_REMOVED else spec
        self.runtime.emit(kind, self._desk.partition, queue=spec.path, resources=spec.max, detail=sort, spec=now)

    @handles(mail.QueuesRemoved)
    def _queues_removed(self, message: mail.QueuesRemoved) -> None:
        for path in message.paths:
            self._queue_event(EventKind.QUEUE_REMOVED, self._ledger.queues[path].spec)
            self._ledger.remove_queue(path)

    # Nodes

    @handles(mail.NodeJoined)
    def _node_joined(self, message: mail.NodeJoined) -> None:
        self._desk.nodes[message.node] = message.address
        self._open().add_node(NodeEntry(message.node, message.room, message.labels, message.schedulable))

    @handles(mail.NodeResized)
    def _node_resized(self, message: mail.NodeResized) -> None:
        ledger = self._open()
        node = ledger.nodes.by_id[message.node]
        ledger.resize_node(node, message.capacity, message.units)
        for ask in [ask for ask in node.reservations if not node.room.holds(ask.resources)]:
            self._desk.unreserve(ask, "too large")

    @handles(mail.NodeOpened)
    def _node_opened(self, message: mail.NodeOpened) -> None:
        ledger = self._open()
        ledger.set_schedulable(ledger.nodes.by_id[message.node], message.schedulable)

    @handles(mail.NodeOccupied)
    def _node_occupied(self, message: mail.NodeOccupied) -> None:
        ledger = self._open()
        node = ledger.nodes.by_id[message.node]
        (node.room.take if message.arrived else node.room.give)(message.resources, message.units)
        ledger.node_changed(node, gained=not message.arrived)

    @handles(mail.NodeState)
    def _node_state(self, message: mail.NodeState) -> None:
        ledger = self._open()
        node = ledger.nodes.by_id[message.node]
        ledger.resize_node(node, message.room.capacity, message.room.units)
        node.room = message.room
        ledger.set_schedulable(node, message.schedulable)

    @handles(mail.NodeLeft)
    def _node_left(self, message: mail.NodeLeft) -> None:
        ledger = self._open()
        node = ledger.nodes.by_id[message.node]
        del self._desk.nodes[node.id]
        for ask in tuple(node.reservations):
            ledger.unreserve(ask, node)
        ledger.remove_node(node)

    # Applications

    @handles(mail.AppJoined)
    def _app_joined(self, message: mail.AppJoined) -> None:
        ledger = self._open()
        queue = ledger.queues[message.queue]
        ledger.add_app(AppEntry(message.app, queue, message.user, message.groups, message.gang_total, message.leases))
        self._desk.apps[message.app] = message.address
        self._asking_apps += not message.leases

    @handles(mail.AppMoved)
    def _app_moved(self, message: mail.AppMoved) -> None:
        ledger = self._amend()
        ledger.slots.move(ledger.apps[message.app], message.state)
        if self._without_slot:
            reports.report_slot(self._desk, ledger.apps[message.app], self._without_slot)

    @handles(mail.AppLeft)
    def _app_left(self, message: mail.AppLeft) -> None:
        ledger = self._open()
        app = ledger.apps[message.app]
        ledger.remove_app(app)
        del self._desk.apps[app.id]
        self._without_slot.pop(app.id, None)
        self._asking_apps -= not app.leases

    # Asks

    @handles(mail.Pending)
    def _pending(self, message: mail.Pending) -> None:
        ledger = self._open()
        ask = ledger.enter(ledger.apps[message.ask.app], message.ask, message.created)
        if message.placed:
            return
        if ledger.pending < MAX_PENDING:
            ledger.pend(ask)
        else:
            self._desk.reject(ask, TooManyWaiting("the scheduler", MAX_PENDING))

    @handles(mail.LeasePending)
    def _lease_pending(self, message: mail.LeasePending) -> None:
        self._cycles.waiting.arrive(self._open().apps[message.asks[0].app], message.request, message.asks)

    def _open_ask(self, app: str, key: str) -> AskEntry | None:
        """News by way of a node can come after the ask is gone, and so can the echo of what was decided here."""
        return self._open().apps[app].asks.get(key)

    @handles(mail.Placed)
    def _placed(self, message: mail.Placed) -> None:
        ledger = self._open()
        ask = ledger.apps[message.app].asks[message.key]
        if ask.pending:
            self._desk.unreserve(ask, "allocated")
            ledger.unpend(ask)
        if ask.node is None:
            ledger.occupy(ask, ledger.nodes.by_id[message.node], message.units)
        ledger.charge(ask)
        if message.recovered:
            self._cycles.preempting.after_growth(ask.app.queue)

    @handles(mail.Refused)
    def _refused(self, message: mail.Refused) -> None:
        ledger = self._open()
        ask = ledger.apps[message.app].asks[message.key]
        assert ask.node is not None
        self.runtime.log.warning("a node refused an allocation", node=ask.node.id, app=message.app, ask=message.key)
        self.runtime.inputs.appendleft((self._desk.nodes[ask.node.id], mail.ReportState()))
        if message.replaces:
            ledger.stay(ask.app.asks[message.replaces])
        else:
            ledger.discharge(ask)
        ledger.vacate(ask)
        if ask.lease is not None:  # The other members of a gang keep their nodes, and this one tries again alone.
            ask.lease = LeaseEntry(ask.lease.request, [ask])
        ledger.pend(ask)

    @handles(mail.Resized)
    def _resized(self, message: mail.Resized) -> None:
        ledger = self._open()
        ask = ledger.apps[message.app].asks[message.key]
        if ask.reserved is not None and not ask.reserved.room.holds(message.resources):
            self._desk.unreserve(ask, "too large")
        ledger.resize(ask, message.resources)
        if ask.allocated:
            self._cycles.preempting.after_growth(ask.app.queue)

    @handles(mail.Leaving)
    def _leaving(self, message: mail.Leaving) -> None:
        if (ask := self._open_ask(message.app, message.key)) is not None:
            self._ledger.leave(ask)

    @handles(mail.Revoking)
    def _revoking(self, message: mail.Revoking) -> None:
        if (ask := self._open_ask(message.app, message.key)) is not None:
            self._ledger.mark(ask, None)

    @handles(mail.Returned)
    def _returned(self, message: mail.Returned) -> None:
        if (ask := self._open_ask(message.app, message.key)) is not None:
            self._ledger.vacate(ask)
            self._ledger.pend(ask)

    @handles(mail.Gone)
    def _gone(self, message: mail.Gone) -> None:
        if (ask := self._amend().apps[message.app].asks.get(message.key)) is not None:
            self._desk.forget(ask)

    # Questions

    def _start(self, job: Iterator[None]) -> None:
        self.runtime.chores.append((self.address, mail.Continue(job)))

    @handles(mail.Continue)
    def _continue(self, message: mail.Continue) -> None:
        self._ledger.now = self.runtime.now
        if sum(1 for _ in islice(message.job, JOB_STEP)) == JOB_STEP:
            self.runtime.chores.appendleft((self.address, message))

    @handles(mail.Annotate)
    def _annotate(self, message: mail.Annotate) -> None:
        if isinstance(message.view, views.ApplicationView):
            self._continue(mail.Continue(reports.annotate_application(self._desk, message.view)))
        else:
            self._desk.rm.send(mail.Answer([reports.describe_partition(self._ledger, message.view)]))

    @handles(mail.Inspect)
    def _inspect(self, message: mail.Inspect) -> None:
        if isinstance(message.query, views.DescribeLeases | views.DescribeSnapshot):
            self._start(reports.describe_leases(self._desk))
        elif isinstance(message.query, views.DescribeAccounts):
            self._desk.rm.send(mail.Answer(list(reports.describe_accounts(self._ledger))))
        elif isinstance(message.query, DescribeBooks):
            self._desk.rm.send(mail.Answer([reports.describe_books(self._ledger)]))
