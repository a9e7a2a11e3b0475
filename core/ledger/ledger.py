"""The books that the Scheduler plans with. Each change marks the orders that it moves and opens the gates it lifts."""

# ruff: noqa: RUF005 - joining tuples is twice as fast as unpacking them

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import count

from msgspec import structs

from apportion.core.config.model import PartitionConfig
from apportion.core.ledger.accounts import Accounts
from apportion.core.ledger.backlog import Backlog
from apportion.core.ledger.claim_book import ClaimBook
from apportion.core.ledger.entries import AppEntry, AskEntry, LeaseEntry, NodeEntry, QueueEntry, TaskGroup
from apportion.core.ledger.gates import Gates
from apportion.core.ledger.nodes import NodeIndex
from apportion.core.ledger.orders import pass_priority_up, priority_at_root
from apportion.core.ledger.parking import open_gate
from apportion.core.ledger.pools import Pools
from apportion.core.ledger.seating import kinds_of
from apportion.core.ledger.slots import Slots
from apportion.core.ledger.timetable import Timetable
from apportion.core.messages import Ask, Units
from apportion.core.queues.spec import QueueSpec
from apportion.core.resources import NOTHING, Resources, Tally, add, add_to_each, subtract, subtract_from_each
from apportion.core.room import NO_UNITS
from apportion.core.states import AppState
from apportion.core.time import nanoseconds


class Ledger:
    def __init__(self, config: PartitionConfig, specs: Iterable[QueueSpec], now: int, reserving: bool = True) -> None:
        self.config = config
        self.now = now
        self.reserving = reserving
        self.version = 0
        """Moves with every change that could alter a decision."""
        self.serial = count(1)
        self.capacity: Tally = {}
        self.queues: dict[str, QueueEntry] = {}
        self.guaranteed: dict[QueueEntry, Resources] = {}
        self.apps: dict[str, AppEntry] = {}
        self.nodes = NodeIndex(config)
        self.pools = Pools(self.nodes)
        self.accounts = Accounts()
        self.slots = Slots(self)
        self.claims = ClaimBook(self)
        self.backlog = Backlog(self.capacity)
        self.gates = Gates()
        self.timetable = Timetable(self)

        self.reserved: dict[AskEntry, None] = {}
        self.marked: dict[AskEntry, None] = {}
        self.urgent: dict[LeaseEntry, None] = {}
        """Waiting leases that have caused a preemption."""
        self.holders: dict[Resources, dict[AskEntry, None]] = {}
        """Allocated leases, by size."""
        self.timed: dict[AskEntry, int] = {}
        """Allocated leases that gave an estimate, with their expected ends."""
        self.pending = 0
        self.waiting = 0
        """Leases that count against the limits on waiting."""
        self.held_until = 0
        self._seen = 0
        self._capacity_changed = False

        for spec in specs:
            self.set_queue(spec)
        self.root = self.queues["root"]

    def wake(self) -> None:
        """Opens the gates that the changes since the last call may have lifted."""
        if self._seen == self.version:
            return
        self._seen = self.version
        if self._capacity_changed:
            self._capacity_changed = False
            self.backlog.stale_apps.update((app, None) for app in self.apps.values() if app.priority is not None)
            self.gates.open_for_topology()
            open_gate(self.root.gate)
        gates = self.gates
        if gates.gained:
            gates.open_for_gains()
        if gates.on_change:
            open_gate(gates.on_change)
        if self.timetable.cooling:
            self.timetable.thaw()

    def reseat(self, ask: AskEntry) -> None:
        if (lease := ask.lease) is None or ask is lease.members[0]:
            self.backlog.seat(ask, kinds_of(self, ask))
            if lease is None or lease.request.timeout or lease.claim or ask.app.queue.guarantor:
                self.timetable.unscheduled[ask] = self.now

    def pending_asks(self, apps: Iterable[AppEntry]) -> Iterator[AskEntry]:
        return (ask for app in apps for ask in app.asks.values() if ask.pending)

    # Queues

    def reconfigure(self, config: PartitionConfig, specs: Iterable[QueueSpec]) -> None:
        self.config = config
        self.nodes.configure(config)
        for spec in specs:
            self.set_queue(spec)
        self.rebind(list(self.apps.values()))

    def set_queue(self, spec: QueueSpec) -> QueueEntry:
        """Parents come first. If the queue was there before, its applications must then be bound again."""
        if (queue := self.queues.get(spec.path)) is None:
            parent = None if spec.parent is None else self.queues[spec.parent]
            queue = self.queues[spec.path] = QueueEntry(spec, parent)
            if parent is not None:
                parent.children[spec.path] = queue
        queue.spec = spec
        queue.max = self.capacity if queue.parent is None else spec.max
        queue.max_apps = spec.max_applications
        queue.limits = tuple(each for each in queue.lineage[:-1] if each.max is not None)
        queue.bounds = (*queue.limits, queue.lineage[-1])
        queue.shifts_priority = spec.policy.priority_fence or bool(spec.policy.priority_offset)
        pass_priority_up(queue)
        if spec.guaranteed:
            self.guaranteed[queue] = spec.guaranteed
        else:
            self.guaranteed.pop(queue, None)
        queue.guarantor = next((each for each in queue.lineage if each.spec.guaranteed), None)
        queue.floors = {kind: float(amount) for kind, amount in (spec.guaranteed or NOTHING).items()}
        maxima = (each.spec.max or NOTHING for each in reversed(queue.lineage))
        queue.scale = {kind: float(most) for maximum in maxima for kind, most in maximum.items()} | queue.floors
        return queue

    def remove_queue(self, path: str) -> None:
        self.backlog.refresh()
        queue = self.queues.pop(path)
        assert queue.parent is not None
        del queue.parent.children[path]
        self.guaranteed.pop(queue, None)

    def rebind(self, apps: list[AppEntry]) -> None:
        """Works out again all that these applications take from their queues, and tries their asks again."""
        self.version += 1
        pending = list(self.pending_asks(apps))
        for ask in pending:
            if ask.lease is not None:
                self.claims.drop(ask.lease)
                ask.lease.priority = priority_at_root(ask.app.queue, ask.spec.priority)
        for app in apps:
            self.accounts.detach(app)
        for app in apps:
            self.accounts.attach(app)
            self.slots.check(app)
            self.backlog.stale_apps[app] = None
        for ask in pending:
            self.reseat(ask)
            for line in ask.lines:
                line.rouse()
                self.backlog.stale_lines[line] = None

    # Nodes

    def add_node(self, node: NodeEntry) -> None:
        add(self.capacity, node.room.capacity)
        self.nodes.put(node)
        self._topology_changed(node)

    def resize_node(self, node: NodeEntry, capacity: Resources, units: Units) -> None:
        subtract(self.capacity, node.room.capacity)
        add(self.capacity, capacity)
        node.room.resize(capacity, units)
        self.nodes.put(node)
        self._topology_changed(node)

    def set_schedulable(self, node: NodeEntry, schedulable: bool) -> None:
        node.schedulable = schedulable
        self.nodes.update(node)
        open_gate(self.gates.on_unclaim)
        self.node_changed(node, gained=True)

    def remove_node(self, node: NodeEntry) -> None:
        subtract(self.capacity, node.room.capacity)
        self.nodes.remove(node)
        self._topology_changed(node)

    def _topology_changed(self, node: NodeEntry) -> None:
        self._capacity_changed = True
        self.pools.forget()
        self.node_changed(node, gained=True)

    def node_changed(self, node: NodeEntry, *, gained: bool) -> None:
        self.version += 1
        if not node.removed:
            self.nodes.moved[node] = None
        if gained:
            self.gates.gained[node] = None
        if node.gate:
            open_gate(node.gate)

    # Applications

    def add_app(self, app: AppEntry) -> None:
        app.submitted, app.serial = self.now, next(self.serial)
        self.apps[app.id] = app
        app.queue.apps[app] = None
        self.accounts.attach(app)

    def remove_app(self, app: AppEntry) -> None:
        assert not app.asks
        self.slots.move(app, AppState.COMPLETED)
        self.slots.set_starting(app, False)
        self.accounts.detach(app)
        self.accounts.leave_tenant(app)
        del self.apps[app.id], app.queue.apps[app]

    # Asks

    def enter(self, app: AppEntry, spec: Ask, created: int) -> AskEntry:
        """Records an ask, which is not pending yet."""
        ask = app.asks[spec.key] = AskEntry(spec, app, created, next(self.serial))
        if created < app.submitted:
            app.submitted = created
        if spec.task_group:
            group = app.task_groups.get(spec.task_group) or app.task_groups.setdefault(spec.task_group, TaskGroup())
            if spec.placeholder:
                self._count_placeholder(group, 1)
        return ask

    def _count_placeholder(self, group: TaskGroup, step: int) -> None:
        group.placeholders += step
        if group.placeholders == (step > 0):
            for member in group.members:
                self.reseat(member)

    def pend(self, ask: AskEntry) -> None:
        app, spec, resources = ask.app, ask.spec, ask.resources
        ask.pending = True
        self.pending += 1
        app.priorities.add(spec.priority)
        add_to_each(app.queue.pending_up, resources)
        if spec.task_group and not spec.placeholder:
            app.task_groups[spec.task_group].members[ask] = None
        self._standing_changed(app)
        self.reseat(ask)

    def unpend(self, ask: AskEntry) -> None:
        """Its reservation has ended already."""
        app, spec, resources = ask.app, ask.spec, ask.resources
        ask.pending = False
        self.pending -= 1
        app.priorities.remove(spec.priority)
        subtract_from_each(app.queue.pending_up, resources)
        if spec.task_group and not spec.placeholder:
            del app.task_groups[spec.task_group].members[ask]
        if ask.promised:
            self._promise(ask, False)
        if (lease := ask.lease) is not None:
            if lease.claim is not None:
                self.claims.drop(lease)
            if lease.urgent:
                self.urgent.pop(lease, None)
            if lease.admitted:
                self.count_waiting(lease, -1)
        self.backlog.unseat(ask)
        self.timetable.remove(ask)
        self._standing_changed(app)

    def _standing_changed(self, app: AppEntry) -> None:
        self.version += 1
        self.backlog.stale_apps[app] = None
        if app.tenant is not None and len(app.tenant.apps) > 1:
            self.backlog.stale_apps.update(app.tenant.apps)
        if self.claims.contested:
            self.claims.order_moved()

    def count_waiting(self, lease: LeaseEntry, step: int) -> None:
        app = lease.members[0].app
        lease.admitted = step > 0
        self.waiting += step
        app.queue.waiting += step
        if waiting := app.queue.waiting_by_user.pop(app.user, 0) + step:
            app.queue.waiting_by_user[app.user] = waiting

    def occupy(self, ask: AskEntry, node: NodeEntry, units: Units | None = None) -> None:
        ask.node = node
        ask.units = node.room.take(ask.resources, units)
        node.allocations[ask] = None
        self.node_changed(node, gained=False)

    def vacate(self, ask: AskEntry) -> None:
        if (node := ask.node) is None:
            return
        node.room.give(ask.resources, ask.units)
        ask.node, ask.units = None, NO_UNITS
        del node.allocations[ask]
        for claim in node.claims:
            if node in claim.lease.progress and not ask.resources.keys().isdisjoint(claim.lacking.get(node, ())):
                claim.lease.progress[node] = self.now
        self.node_changed(node, gained=True)

    def charge(self, ask: AskEntry) -> None:
        app, spec, resources = ask.app, ask.spec, ask.resources
        ask.allocated = True
        add_to_each(app.usage + (app.placeholders if spec.placeholder else app.real,), resources)
        if not app.counted:
            self.slots.set_counted(app, True)
        if spec.placeholder:
            if not ask.leaving:
                app.task_groups[spec.task_group].offer(ask)
            if app.gate:
                open_gate(app.gate)
            self.slots.check_gathering(app)
        elif (lease := ask.lease) is not None:
            lease.started = self.now
            self.holders.setdefault(resources, {})[ask] = None
            if lease.request.duration is not None:
                self.timed[ask] = self.now + nanoseconds(lease.request.duration)
            for quota in app.limits:
                for claim in quota.claims:  # The claimant may now be held back here, and must then let its node go.
                    self.reseat(claim.lease.members[0])
        if self.claims.all and app.queue.guarantor is not None:
            self.claims.guarantee_used(app.queue, resources)
        self._standing_changed(app)

    def discharge(self, ask: AskEntry) -> None:
        app, spec, resources = ask.app, ask.spec, ask.resources
        ask.allocated = False
        subtract_from_each(app.usage + (app.placeholders if spec.placeholder else app.real,), resources)
        for quota in app.charged:
            if quota.gate:
                open_gate(quota.gate)
        if spec.placeholder:
            app.task_groups[spec.task_group].replaceable.discard(ask)
            self.slots.check_gathering(app)
        elif ask.lease is not None:
            alike = self.holders[resources]
            del alike[ask]
            if not alike:
                del self.holders[resources]
            self.timed.pop(ask, None)
        if self.claims.all and app.queue.guarantor is not None:
            self.claims.guarantee_freed(app.queue)
        self._standing_changed(app)

    def forget(self, ask: AskEntry) -> None:
        """Removes an ask in any state. Its reservation has ended already."""
        app, spec = ask.app, ask.spec
        if ask.pending:
            self.unpend(ask)
        if ask.marked:
            self._mark(ask, False)
            if (asker := ask.asker) is not None:
                asker.victims -= 1
                if asker.pending and not asker.victims:
                    self.reseat(asker)
        if ask.allocated:
            self.discharge(ask)
        self.vacate(ask)
        del app.asks[spec.key]
        if spec.placeholder:
            self._count_placeholder(app.task_groups[spec.task_group], -1)
        if not app.asks and app.counted:
            self.slots.set_counted(app, False)

    def resize(self, ask: AskEntry, resources: Resources) -> None:
        pending, node, allocated, marked, promised = ask.pending, ask.node, ask.allocated, ask.marked, ask.promised
        if pending:
            self.unpend(ask)
        if marked:
            self._mark(ask, False)
        if allocated:
            self.discharge(ask)
        self.vacate(ask)
        ask.resources, ask.spec = resources, structs.replace(ask.spec, resources=resources)
        if node is not None:
            self.occupy(ask, node)
        if allocated:
            self.charge(ask)
        if marked:
            self._mark(ask, True)
        if promised:
            self._promise(ask, True)
        if pending:
            if ask.next_attempt is None:
                self.timetable.cooling[ask] = None
            self.pend(ask)

    def leave(self, ask: AskEntry) -> None:
        """A release has been started, and waits for the RM to confirm it."""
        ask.leaving = True
        if ask.spec.placeholder:
            ask.app.task_groups[ask.spec.task_group].replaceable.discard(ask)
        self.version += 1

    def stay(self, placeholder: AskEntry) -> None:
        """Its replacement never started."""
        placeholder.leaving = False
        placeholder.app.task_groups[placeholder.spec.task_group].offer(placeholder)

    # Reservations and victims

    def reserve(self, ask: AskEntry, node: NodeEntry) -> None:
        ask.reserved, ask.reserved_at = node, self.now
        node.reservations[ask] = self.reserved[ask] = None
        self.slots.start(ask.app)
        self._reservation_changed(ask, node, 1)

    def unreserve(self, ask: AskEntry, node: NodeEntry) -> None:
        ask.reserved = None
        del node.reservations[ask], self.reserved[ask]
        open_gate(self.gates.on_unclaim)
        self._reservation_changed(ask, node, -1)

    def _reservation_changed(self, ask: AskEntry, node: NodeEntry, step: int) -> None:
        if ask.spec.placeholder:
            ask.app.reserved_placeholders += step
            self.slots.check_gathering(ask.app)
        self.nodes.update(node)
        self.node_changed(node, gained=step < 0)
        self.reseat(ask)

    def mark(self, victim: AskEntry, asker: AskEntry | None) -> None:
        self.leave(victim)
        self._mark(victim, True)
        victim.asker = asker
        if asker is not None:
            asker.victims += 1
            for member in asker.lease.members if asker.lease else (asker,):
                if not member.promised:
                    self._promise(member, True)

    def _mark(self, ask: AskEntry, marked: bool) -> None:
        ask.marked = marked
        if marked:
            self.marked[ask] = None
        else:
            del self.marked[ask]
        for queue in ask.app.queue.lineage:
            (add if marked else subtract)(queue.preempting, ask.resources)

    def _promise(self, ask: AskEntry, promised: bool) -> None:
        ask.promised = promised
        for queue in ask.app.queue.lineage:
            (add if promised else subtract)(queue.promised, ask.resources)
