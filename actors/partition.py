"""The Partition actor: the queue tree, admission, and the directory of nodes, applications and leases."""

from __future__ import annotations

from itertools import count

from msgspec import structs

from apportion.actors import internal as mail
from apportion.actors.admission import NOBODY, NOGROUP, gang_problem, rejected, user_problem
from apportion.actors.application import Application
from apportion.actors.gang_application import GangApplication
from apportion.actors.groups import Groups, Resolver, os_groups
from apportion.actors.lease_application import LeaseApplication
from apportion.actors.node import Node
from apportion.actors.records import Records
from apportion.actors.runtime import Actor, Address, Runtime, Timer, handles
from apportion.actors.scheduler.actor import Scheduler
from apportion.actors.tenants import Route, Tenants
from apportion.core import messages as rm
from apportion.core import reasons, validation, views
from apportion.core.audit import DescribeBooks
from apportion.core.config.model import PartitionConfig
from apportion.core.events import EventKind
from apportion.core.lease_messages import HoldGrants, LeaseDenied, LimitWaiting, ReleaseLease, RequestLease, Verdict
from apportion.core.queues.spec import QueueSpec
from apportion.core.queues.tags import is_forced
from apportion.core.queues.tree import Placed, QueueTree
from apportion.core.reasons import AnyReason
from apportion.core.states import TRANSITIONS, AppState, Trigger
from apportion.core.time import SECOND, nanoseconds


class Partition(Actor):
    def __init__(
        self,
        runtime: Runtime,
        outbox: Address,
        config: PartitionConfig,
        predicates: rm.Predicates | None,
        resolver: Resolver | None,
    ) -> None:
        super().__init__(runtime)
        self._name = config.name
        self._rm = outbox
        self._tree = QueueTree(config)
        self._scheduler = Scheduler(runtime, outbox, config, self._tree.specs(), predicates).address
        self._near = mail.Neighbours(config.name, outbox, self.address, self._scheduler)
        self._host_resolver = resolver
        self._groups = Groups(runtime, config.name)
        self._choose_resolver(config)
        self._serial = count(1)
        self._nodes: dict[str, Address] = {}
        self._foreign: dict[str, str] = {}
        self._apps: dict[str, Address] = {}
        self._queue_of: dict[str, str] = {}
        self._records = Records()
        self._expiry: Timer | None = None
        self._sweeping = False
        self._tenants = Tenants()

    def _choose_resolver(self, config: PartitionConfig) -> None:
        self._groups.use(self._host_resolver or (os_groups if config.resolver == "os" else None))

    # Configuration

    @handles(mail.Reconfigure)
    def _reconfigure(self, message: mail.Reconfigure) -> None:
        self._tree.reload(message.config)
        self._choose_resolver(message.config)
        self._tenants.forget_routes()
        self._scheduler.send(mail.Reconfigured(message.config, self._tree.specs()))
        self._sweep_later()

    def _sweep_later(self) -> None:
        if not self._sweeping:
            self._sweeping = True
            self.runtime.chores.append((self.address, mail.Sweep()))

    @handles(mail.Sweep)
    def _sweep(self, _: mail.Sweep) -> None:
        self._sweeping = False
        if removed := self._tree.sweep():
            self._tenants.forget_routes()
            self._scheduler.send(mail.QueuesRemoved(removed))

    @handles(mail.Stop)
    def _stop(self, message: mail.Stop) -> None:
        self._scheduler.send(message)
        for app, address in self._apps.items():
            address.send(rm.RemoveApplication(app))
        for node, address in self._nodes.items():
            address.send(rm.RemoveNode(node))
        self.runtime.cancel(self._expiry)
        self.stop()

    @handles(rm.PredicatesChanged, HoldGrants, LimitWaiting)
    def _for_scheduler(self, message: rm.Request) -> None:
        self._scheduler.send(message)

    @handles(mail.GroupsResolved)
    def _groups_resolved(self, message: mail.GroupsResolved) -> None:
        self.runtime.inputs.extendleft((self.address, each) for each in reversed(self._groups.resolved(message)))

    # Nodes

    @handles(rm.AddNode)
    def _add_node(self, message: rm.AddNode) -> None:
        if message.node in self._nodes:
            self._reject_node(message.node, reasons.DuplicateNode(message.node))
        elif not message.node:
            self._reject_node(message.node, reasons.BadRequest("a node needs an ID"))
        elif problem := validation.sized_problem(message.capacity, message.units):
            self._reject_node(message.node, problem)
        else:
            self._nodes[message.node] = Node(self.runtime, self._near, message).address
            self._rm.send(rm.NodeAccepted(self._name, message.node))

    def _reject_node(self, node: str, reason: AnyReason) -> None:
        self._rm.send(rm.NodeRejected(self._name, node, reason))
        self.runtime.emit(EventKind.NODE_REJECTED, self._name, node=node, reason=reason)

    @handles(rm.UpdateNode, rm.DrainNode, rm.UndrainNode, rm.RemoveNode)
    def _for_node(self, message: rm.UpdateNode | rm.DrainNode | rm.UndrainNode | rm.RemoveNode) -> None:
        if (node := self._nodes.get(message.node)) is None:
            return
        if isinstance(message, rm.UpdateNode) and (
            problem := validation.sized_problem(message.capacity, message.units)
        ):
            self._reject_node(message.node, problem)
            return
        node.send(message)
        if isinstance(message, rm.RemoveNode):
            del self._nodes[message.node]
            self._foreign = {key: host for key, host in self._foreign.items() if host != message.node}

    @handles(rm.Foreign)
    def _add_foreign(self, message: rm.Foreign) -> None:
        if (node := self._nodes.get(message.node)) is None:
            self._reject_ask("", message.key, reasons.UnknownNode(message.node))
        elif problem := validation.sized_problem(message.resources, message.units):
            self._reject_ask("", message.key, problem)
        else:
            if (before := self._foreign.get(message.key, message.node)) != message.node:
                self._nodes[before].send(rm.Release("", message.key))
            self._foreign[message.key] = message.node
            node.send(structs.replace(message, resources=message.resources.without_zeros()))

    # Applications

    @handles(rm.AddApplication)
    def _add_application(self, message: rm.AddApplication) -> None:
        if self._groups.follow(message.app, message):
            return
        forced = is_forced(message.tags)
        user, groups = message.user, message.groups or None
        if forced and not user:
            user, groups = NOBODY, NOGROUP
        if user and groups is None:
            if self._groups.postpone(user, message.app, message):
                return
            groups = self._groups.of(user)
            groups = NOGROUP if groups is None and forced else groups
        added = structs.replace(message, user=user, groups=tuple(groups or ()))
        problem = user_problem(user, groups) or validation.application_problem(message)
        if problem is None and added.app in self._apps:
            problem = reasons.DuplicateApplication(added.app)
        if problem is not None:
            self._reject(added, problem)
            return
        added = structs.replace(added, gang_total=added.gang_total.without_zeros())
        leaf = self._place(added, forced)
        if not isinstance(leaf, QueueSpec):
            self._reject(structs.replace(added, queue=""), leaf)
        elif (problem := gang_problem(self._tree, leaf, added.gang_total)) is not None:
            self._reject(structs.replace(added, queue=leaf.path), problem)
        else:
            self._rm.send(rm.ApplicationAccepted(self._name, added.app, leaf.path))
            self._start(GangApplication, added, leaf.path)

    def _place(self, added: rm.AddApplication, forced: bool) -> QueueSpec | AnyReason:
        placed = self._tree.place(
            user=added.user, groups=added.groups, queue=added.queue, tags=added.tags, forced=forced
        )
        if not isinstance(placed, Placed):
            return placed
        if placed.changed:
            self._tenants.forget_routes()
            self._scheduler.send(mail.QueuesPlaced(placed.changed))
            self._sweep_later()
        return placed.queue

    def _start(self, sort: type[Application], added: rm.AddApplication, queue: str) -> None:
        app = added.app
        address = self._apps[app] = sort(self.runtime, self._near, added, queue, next(self._serial)).address
        self._queue_of[app] = queue
        self._tree.join(queue)
        leases = sort is LeaseApplication
        self._scheduler.send(mail.AppJoined(app, address, queue, added.user, added.groups, added.gang_total, leases))
        self.runtime.emit(EventKind.APP_ADDED, self._name, app=app, queue=queue, user=added.user, groups=added.groups)

    def _reject(self, added: rm.AddApplication, reason: AnyReason) -> None:
        record = rejected(added, self._name, reason, self.runtime.now, next(self._serial))
        self._keep(record)
        self._rm.send(rm.ApplicationRejected(self._name, added.app, reason))
        self.runtime.log.info("application rejected", app=added.app, reason=reason)
        self._report_move(record, record.state, reason)

    def _report_move(self, record: views.ApplicationView, state: AppState, reason: AnyReason | None = None) -> None:
        facts = {"app": record.app, "queue": record.queue, "user": record.user}
        self.runtime.emit(EventKind.APP_MOVED, self._name, detail=state.value, reason=reason, **facts)

    @handles(rm.RemoveApplication)
    def _remove_application(self, message: rm.RemoveApplication) -> None:
        if not self._groups.follow(message.app, message) and message.app in self._apps:
            self._apps[message.app].send(message)

    @handles(mail.Finished)
    def _finished(self, message: mail.Finished) -> None:
        app = message.app
        del self._apps[app]
        self._tree.leave(self._queue_of.pop(app))
        self._scheduler.send(mail.AppLeft(app))
        self._sweep_later()
        self._tenants.discard(app)
        if message.record is not None:
            self._keep(message.record)

    def _keep(self, record: views.ApplicationView) -> None:
        self._records.add(record)
        if self._expiry is None:
            self._expire(mail.ExpireRecords())

    @handles(mail.ExpireRecords)
    def _expire(self, message: mail.ExpireRecords) -> None:
        now = self.runtime.now
        for record in self._records.expire(now):
            state = TRANSITIONS[record.state, Trigger.EXPIRE]
            self._report_move(record, state)
            if record.state is not AppState.REJECTED and record.app not in self._apps:
                self._rm.send(rm.ApplicationUpdated(self._name, record.app, state, now / SECOND))
        at = self._records.next_expiry()
        self._expiry = None if at is None else self.runtime.send_at(at, self.address, message)

    # Asks

    @handles(rm.Ask)
    def _ask(self, ask: rm.Ask) -> None:
        if (app := self._apps.get(ask.app)) is None or ask.app in self._tenants.apps:
            if not self._groups.follow(ask.app, ask):
                self._reject_ask(ask.app, ask.key, reasons.UnknownApplication(ask.app))
        elif ask.node and ask.node not in self._nodes:
            self._reject_ask(ask.app, ask.key, reasons.UnknownNode(ask.node))
        elif problem := validation.ask_problem(ask):
            self._reject_ask(ask.app, ask.key, problem)
        else:
            if 0 in ask.resources.values():
                ask = structs.replace(ask, resources=ask.resources.without_zeros())
            app.send(mail.AlreadyRunning(ask, self._nodes[ask.node]) if ask.node else ask)

    def _reject_ask(self, app: str, key: str, reason: AnyReason) -> None:
        self._rm.send(rm.AskRejected(self._name, app, key, reason))
        self.runtime.emit(EventKind.ASK_REJECTED, self._name, app=app, name=key, reason=reason)

    @handles(rm.Release)
    def _release(self, message: rm.Release) -> None:
        if message.app in self._apps and message.app not in self._tenants.apps:
            self._apps[message.app].send(message)
        elif message.app:
            self._groups.follow(message.app, message)
        elif message.key in self._foreign:
            self._nodes[self._foreign.pop(message.key)].send(message)

    # Leases

    @handles(RequestLease)
    def _request_lease(self, request: RequestLease) -> None:
        if problem := validation.lease_problem(request):
            return self._deny(request, "invalid", problem)
        if request.key in self._tenants.leases:
            return self._deny(request, "invalid", reasons.BadRequest(f"the key {request.key!r} is in use"))
        for held in request.held:
            if held.node not in self._nodes:
                return self._deny(request, "impossible", reasons.UnknownNode(held.node))
        groups: tuple[str, ...] | None = request.groups
        if not groups:
            if self._groups.postpone(request.user, request.key, request):
                if request.timeout:
                    overdue = self.runtime.now + nanoseconds(request.timeout)
                    self.runtime.send_at(overdue, self.address, mail.LookupOverdue(request))
                return None
            groups = self._groups.of(request.user)
        if groups is None and not request.held:
            return self._deny(request, "forbidden", reasons.BadUser(request.user, "is not known to the group resolver"))
        route = (request.user, NOGROUP if groups is None else groups, request.queue)
        if (app := self._tenants.routed(route) or self._route(request, route)) is None:
            return None
        self._tenants.begin(request.key, app)
        if request.held:
            return self._apps[app].send(mail.AlreadyHeld(request, tuple(self._nodes[h.node] for h in request.held)))
        return self._apps[app].send(request)

    @handles(mail.LookupOverdue)
    def _lookup_overdue(self, message: mail.LookupOverdue) -> None:
        request = message.request
        if self._groups.withdraw(request.key, request):
            reason = reasons.BadUser(request.user, "is still being looked up by the group resolver")
            self._deny(request, "timeout", reason, request.timeout or 0)

    def _route(self, request: RequestLease, route: Route) -> str | None:
        """The application for a lease, which is started if need be. What is already held is never refused."""
        added = rm.AddApplication("", route[0], route[2], route[1])
        leaf = self._place(added, forced=False)
        if request.held and not isinstance(leaf, QueueSpec):  # Not at first: forcing passes over the default queue.
            leaf = self._place(added, forced=True)
        if not isinstance(leaf, QueueSpec):
            self._deny(request, "forbidden", leaf)
            return None
        tenant = (added.user, added.groups, leaf.path)
        if (app := self._tenants.by_leaf.get(tenant)) is None:
            app = next(name for serial in self._serial if (name := f"leases-{serial}") not in self._apps)
            self._tenants.add(app, tenant)
            self._start(LeaseApplication, structs.replace(added, app=app), leaf.path)
        if not request.held:
            self._tenants.remember(route, app)
        return app

    def _deny(self, request: RequestLease, verdict: Verdict, reason: AnyReason, waited: float = 0) -> None:
        self._rm.send(LeaseDenied(self._name, request.key, verdict, reason, waited))
        facts = {"name": request.name or request.key, "user": request.user, "detail": verdict}
        self.runtime.emit(EventKind.ASK_REJECTED, self._name, reason=reason, **facts)

    @handles(ReleaseLease)
    def _release_lease(self, message: ReleaseLease) -> None:
        if (app := self._tenants.leases.get(message.key)) is not None:
            self._apps[app].send(message)
        else:
            self._groups.follow(message.key, message)

    @handles(mail.LeaseEnded)
    def _lease_ended(self, message: mail.LeaseEnded) -> None:
        if (oldest := self._tenants.end(message.key, idle=message.idle)) is not None:
            self._apps[oldest].send(rm.RemoveApplication(oldest))

    # Questions

    @handles(mail.Inspect)
    def _inspect(self, message: mail.Inspect) -> None:
        query = message.query
        if isinstance(query, views.DescribeRecords):
            self._rm.send(mail.Answer(self._records.all()))
        elif isinstance(query, views.DescribePartitions):
            self._scheduler.send(mail.Annotate(self._records.counts()))
        elif isinstance(query, views.DescribeNodes):
            self._pass_to(self._nodes, query.nodes, message)
        elif isinstance(query, views.DescribeApplications):
            self._pass_to(self._apps, query.apps, message)
        else:
            self._scheduler.send(message)
        if isinstance(query, DescribeBooks | views.DescribeSnapshot):
            self._pass_to(self._nodes, None, message)
        if isinstance(query, DescribeBooks):
            self._pass_to(self._apps, None, message)
        if isinstance(query, views.DescribeSnapshot):
            self._scheduler.send(mail.Annotate(self._records.counts()))

    def _pass_to(self, directory: dict[str, Address], names: tuple[str, ...] | None, message: mail.Inspect) -> None:
        """As chores, one by one, so that a long listing is cut into slices like any other work."""
        addresses = directory.values() if names is None else (directory[name] for name in names if name in directory)
        self.runtime.chores.extend((address, message) for address in addresses)
