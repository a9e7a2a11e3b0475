"""Carrying out decisions: each is booked in the ledger, and then proposed to the actor that owns the fact."""

from __future__ import annotations

from collections.abc import Iterable

from apportion.actors import internal as mail
from apportion.actors.runtime import Address, Runtime, Timer
from apportion.core.events import EventKind
from apportion.core.lease_messages import Holder, Verdict
from apportion.core.ledger.checks import Checks
from apportion.core.ledger.entries import AskEntry, LeaseEntry, NodeEntry
from apportion.core.ledger.explain import Explainer
from apportion.core.ledger.ledger import Ledger
from apportion.core.reasons import AnyReason


class Desk:
    """What the passes of one Scheduler share."""

    def __init__(self, runtime: Runtime, address: Address, rm: Address, ledger: Ledger, checks: Checks) -> None:
        self.runtime = runtime
        self.address = address
        self.rm = rm
        self.partition = ledger.config.name
        self.ledger = ledger
        self.checks = checks
        self.explainer = Explainer(ledger)
        self.apps: dict[str, Address] = {}
        self.nodes: dict[str, Address] = {}
        self.alarms: dict[str, Timer] = {}
        self.allocate = runtime.timed("booking", self._allocate)
        self.scan = runtime.timed("node search", checks.scan)

    def set_alarm(self, name: str, at: int | None) -> None:
        """The Scheduler gets `Due(name)` at that instant, and not at the one set before."""
        if (timer := self.alarms.get(name)) is not None and timer.at == at:
            return
        self.runtime.cancel(self.alarms.pop(name, None))
        if at is not None:
            self.alarms[name] = self.runtime.send_at(at, self.address, mail.Due(name))

    def ensure_alarm(self, name: str, delay: int) -> None:
        if name not in self.alarms:
            self.set_alarm(name, self.runtime.now + delay)

    def _allocate(self, ask: AskEntry, node: NodeEntry) -> None:
        ledger, app = self.ledger, ask.app
        if ask.reserved is not None:
            self.unreserve(ask, "allocated")
        if ask.over_quota is not None:  # The review looks only at asks that still wait.
            self._report_fit(ask)
        if ask.pending:
            ledger.unpend(ask)
        ledger.occupy(ask, node)
        ledger.charge(ask)
        if ask.spec.placeholder:
            ledger.slots.start(app)
        self.nodes[node.id].send(mail.Commit(ask.spec, ask.created, self.apps[app.id]))

    def _report_fit(self, ask: AskEntry) -> None:
        app, quota, ask.over_quota = ask.app, ask.over_quota, None
        facts = {"app": app.id, "queue": app.queue.path, "user": app.user, "resources": ask.resources}
        self.runtime.emit(EventKind.QUOTA_AVAILABLE, self.partition, name=ask.spec.key, detail=quota, **facts)

    def replace(self, ask: AskEntry, placeholder: AskEntry, elsewhere: NodeEntry | None) -> None:
        owner = self.apps[ask.app.id]
        self.unreserve(ask, "replacing")
        self.ledger.unpend(ask)
        self.ledger.leave(placeholder)
        if elsewhere is None:
            owner.send(mail.ReplaceInPlace(ask.spec.key, placeholder.spec.key))
        else:
            self.ledger.occupy(ask, elsewhere)
            self.nodes[elsewhere.id].send(mail.Commit(ask.spec, ask.created, owner, placeholder.spec.key))

    def reserve(self, ask: AskEntry, node: NodeEntry) -> None:
        if ask.reserved is not node:
            self.unreserve(ask, "moved")
            self.ledger.reserve(ask, node)
            self.nodes[node.id].send(mail.Reserve(ask.spec, self.apps[ask.app.id]))

    def unreserve(self, ask: AskEntry, cause: str) -> None:
        if (node := ask.reserved) is not None:
            self.ledger.unreserve(ask, node)
            self.nodes[node.id].send(mail.Unreserve(ask.app.id, ask.spec.key, cause))

    def make_way(self, ask: AskEntry, node: NodeEntry) -> None:
        """Ends the node's ordinary reservations for an ask that requires it."""
        if any(other is not ask for other in node.reservations):
            for other in [other for other in node.reservations if not other.spec.required_node]:
                self.ledger.unreserve(other, node)
            self.nodes[node.id].send(mail.MakeWay(ask.app.id, ask.spec.key))

    def preempt(self, victims: Iterable[AskEntry], asker: AskEntry | None, reason: AnyReason) -> None:
        for victim in victims:
            self.ledger.mark(victim, asker)
            self.apps[victim.app.id].send(mail.Preempt(victim.spec.key, reason))

    def forget(self, ask: AskEntry) -> None:
        if ask.reserved is not None:
            self.unreserve(ask, "released")
        self.ledger.forget(ask)

    def reject(self, ask: AskEntry, reason: AnyReason) -> None:
        self.forget(ask)
        self.apps[ask.app.id].send(mail.RejectAsk(ask.spec.key, reason))

    def deny(self, lease: LeaseEntry, verdict: Verdict, reason: AnyReason | None = None) -> None:
        """With no reason given, it is why the lease waits."""
        lead = lease.members[0]
        holders: tuple[Holder, ...] = ()
        if verdict == "timeout" or verdict == "overloaded":
            wait = self.explainer.why(lead)
            holders, reason = self.explainer.largest_holders(lead, wait), reason or wait
        assert reason is not None
        for member in lease.members:
            self.ledger.forget(member)
        self.apps[lead.app.id].send(mail.DenyLease(lease.request.key, verdict, reason, holders))
