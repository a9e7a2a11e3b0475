"""The application behind the leases of one user in one queue. It answers once for each request, gang or not."""

from __future__ import annotations

from msgspec import Struct

from apportion.actors import internal as mail
from apportion.actors.application import STOPPED, Application
from apportion.actors.runtime import Runtime, handles
from apportion.actors.work import ALLOCATED, Work
from apportion.core.events import EventKind
from apportion.core.lease_messages import (
    LeaseDenied,
    LeaseGranted,
    LeaseRevoked,
    Placement,
    ReleaseLease,
    RequestLease,
)
from apportion.core.messages import AddApplication, Ask, ReleaseType, RemoveApplication, Units
from apportion.core.reasons import AnyReason, NodeRemoved, UnknownPartition
from apportion.core.time import SECOND
from apportion.core.views import ApplicationView


class Order(Struct, gc=False):
    """One request, and how far its members have got."""

    request: RequestLease
    members: tuple[Ask, ...]
    left: int
    placements: dict[str, Placement] = {}
    revoked: bool = False


class LeaseApplication(Application):
    def __init__(self, runtime: Runtime, near: mail.Neighbours, added: AddApplication, queue: str, serial: int) -> None:
        super().__init__(runtime, near, added, queue, serial)
        self._orders: dict[str, Order] = {}
        """By the key of the request, and by that of each member of a gang."""

    @handles(RequestLease)
    def _request(self, request: RequestLease) -> None:
        key, priority, preemptible = request.key, request.priority, request.preemptible
        if len(request.members) == 1:
            asks: tuple[Ask, ...] = (Ask(self._id, key, request.members[0], priority, preemptible=preemptible),)
        else:
            asks = tuple(
                Ask(self._id, f"{key}/{index}", resources, priority, preemptible=preemptible)
                for index, resources in enumerate(request.members)
            )
        order = self._orders[key] = Order(request, asks, len(asks))
        for ask in asks:
            self._orders[ask.key] = order
            self._enter(ask)
        self._near.scheduler.send(mail.LeasePending(request, asks))

    @handles(mail.AlreadyHeld)
    def _already_held(self, message: mail.AlreadyHeld) -> None:
        request = message.request
        self._request(request)
        for ask, held, node in zip(self._orders[request.key].members, request.held, message.nodes, strict=True):
            node.send(mail.Install(ask, self.runtime.now, self.address, held.units or None))

    @handles(ReleaseLease)
    def _release_lease(self, message: ReleaseLease) -> None:
        order = self._orders[message.key]
        members = order.members
        if message.member is not None and len(order.placements) == len(members):
            members = members[message.member : message.member + 1] if message.member >= 0 else ()
        for ask in members:
            if (work := self._work.get(ask.key)) is not None:
                self._end(work, work.leaving or STOPPED, report=False, reason=message.reason)

    @handles(mail.DenyLease)
    def _deny(self, message: mail.DenyLease) -> None:
        works = [self._work[ask.key] for ask in self._orders[message.key].members]
        waited = (self.runtime.now - works[0].created) / SECOND
        self._near.rm.send(
            LeaseDenied(self._near.name, message.key, message.verdict, message.reason, waited, message.holders)
        )
        if self.runtime.listeners:
            self._emit(EventKind.ASK_REJECTED, works[0], reason=message.reason, detail=message.verdict, waited=waited)
        for work in works:
            self._end(work, STOPPED, report=False, reason=message.reason)

    @handles(RemoveApplication)
    def _remove(self, message: RemoveApplication) -> None:
        """With leases left, its partition is being removed."""
        reason = UnknownPartition(self._near.name)
        for key, order in tuple(self._orders.items()):
            if key == order.request.key and not order.placements:
                self._deny(mail.DenyLease(key, "forbidden", reason))
        for work in self._work.values():
            if work.state is ALLOCATED:
                self._announce_release(work, STOPPED, reason)
        super()._remove(message)

    def _lose(self, work: Work, reason: NodeRemoved) -> None:
        members = self._orders[work.ask.key].members
        super()._lose(work, reason)
        for ask in members:
            if (other := self._work.get(ask.key)) is not None and other.address is not None and other.leaving is None:
                other.leaving = ReleaseType.PREEMPTED_BY_SCHEDULER
                self._near.scheduler.send(mail.Revoking(self._id, ask.key))

    def _drop(self, work: Work, how: ReleaseType, *, report: bool, reason: AnyReason | None = None) -> None:
        Application._drop(self, work, how, report=report, reason=reason)
        order = self._orders.pop(work.ask.key)
        order.left -= 1
        if not order.left:
            self._orders.pop(order.request.key, None)
            self._near.partition.send(mail.LeaseEnded(order.request.key, not self._work))

    def _leave(self, record: ApplicationView | None) -> None:
        super()._leave(None)

    def _announce_state(self, message: str) -> None:
        """Whoever asks for leases does not know that this application exists."""

    def _announce_allocation(self, work: Work, units: Units) -> None:
        order = self._orders[work.ask.key]
        placed = order.placements
        placed[work.ask.key] = placement = Placement(work.node, units)
        if len(placed) == len(order.members):
            placements = (placement,) if len(placed) == 1 else tuple(placed[ask.key] for ask in order.members)
            waited = (self.runtime.now - work.created) / SECOND
            self._near.rm.send(LeaseGranted(self._near.name, order.request.key, self._queue, placements, waited))

    def _announce_release(self, work: Work, how: ReleaseType, reason: AnyReason | None) -> None:
        order = self._orders[work.ask.key]
        if reason is not None and not order.revoked:
            order.revoked = True
            self._near.rm.send(LeaseRevoked(self._near.name, order.request.key, reason))

    def _name(self, work: Work) -> str:
        request = self._orders[work.ask.key].request
        return request.name or request.key
