"""The Node actor: the last word on what fits one node, and on who has reserved it."""

from __future__ import annotations

from msgspec import Struct

from apportion.actors import internal as mail
from apportion.actors.runtime import Actor, Address, Runtime, handles
from apportion.core.audit import DescribeBooks, NodeBooks
from apportion.core.events import EventKind
from apportion.core.messages import (
    AddNode,
    Ask,
    DrainNode,
    Foreign,
    Release,
    RemoveNode,
    UndrainNode,
    Units,
    UpdateNode,
)
from apportion.core.resources import Resources, total
from apportion.core.room import Room
from apportion.core.views import NodeAllocation, NodeView


class Booking(Struct):
    ask: Ask
    created: int
    owner: Address
    units: Units


class Node(Actor):
    def __init__(self, runtime: Runtime, near: mail.Neighbours, message: AddNode) -> None:
        super().__init__(runtime)
        self._near = near
        self._id = message.node
        self._attributes = dict(message.attributes)
        self._schedulable = message.schedulable
        self._room = Room(message.capacity.without_zeros(), dict(message.units))
        self._bookings: dict[tuple[str, str], Booking] = {}
        self._foreign: dict[str, tuple[Foreign, int, Units]] = {}
        self._reservations: dict[tuple[str, str], mail.Reserve] = {}
        near.scheduler.send(
            mail.NodeJoined(self._id, self.address, self._room.copy(), self._attributes, self._schedulable)
        )
        self._emit(EventKind.NODE_ADDED, self._room.capacity, attributes=self._attributes)
        if not self._schedulable:
            self._emit(EventKind.NODE_DRAINED)

    def _emit(self, kind: EventKind, resources: Resources | None = None, **fields: object) -> None:
        self.runtime.emit(kind, self._near.name, node=self._id, resources=resources, **fields)

    @handles(mail.Commit)
    def _commit(self, message: mail.Commit) -> None:
        ask, room = message.ask, self._room
        is_open = ask.required_node or (self._schedulable and not self._reservations)
        if is_open and room.fits(ask.resources):
            units = room.take(ask.resources)
            self._bookings[ask.app, ask.key] = Booking(ask, message.created, message.owner, units)
            message.owner.send(mail.Committed(ask.key, self._id, self.address, units, message.replaces))
        else:
            self._near.scheduler.send(mail.Refused(ask.app, ask.key, message.replaces))

    @handles(mail.ReportState)
    def _report_state(self, _: mail.ReportState) -> None:
        self._near.scheduler.send(mail.NodeState(self._id, self._room.copy(), self._schedulable))

    @handles(mail.Install)
    def _install(self, message: mail.Install) -> None:
        ask = message.ask
        units = self._room.take(ask.resources, message.units)
        self._bookings[ask.app, ask.key] = Booking(ask, message.created, message.owner, units)
        self._near.scheduler.send(mail.Placed(ask.app, ask.key, self._id, units, message.recovered))
        if message.recovered:
            message.owner.send(mail.Committed(ask.key, self._id, self.address, units))

    @handles(mail.Free)
    def _free(self, message: mail.Free) -> None:
        booking = self._bookings.pop((message.app, message.key))
        self._room.give(booking.ask.resources, booking.units)
        self._near.scheduler.send((mail.Returned if message.still_wanted else mail.Gone)(message.app, message.key))

    @handles(mail.Resize)
    def _resize(self, message: mail.Resize) -> None:
        ask = message.ask
        booking = self._bookings[ask.app, ask.key]
        self._room.give(booking.ask.resources, booking.units)
        booking.ask, booking.units = ask, self._room.take(ask.resources)
        self._near.scheduler.send(mail.Resized(ask.app, ask.key, ask.resources))

    @handles(mail.Reserve)
    def _reserve(self, message: mail.Reserve) -> None:
        ask = message.ask
        assert all(ask.required_node and each.ask.required_node for each in self._reservations.values())
        self._reservations[ask.app, ask.key] = message
        message.owner.send(mail.Reserved(ask.key, self._id))
        self._emit(EventKind.RESERVED, ask.resources, app=ask.app, name=ask.key)

    @handles(mail.Unreserve)
    def _unreserve(self, message: mail.Unreserve) -> None:
        self._cancel(self._reservations[message.app, message.key], message.cause)

    @handles(mail.MakeWay)
    def _make_way(self, message: mail.MakeWay) -> None:
        for reservation in tuple(self._reservations.values()):
            ask = reservation.ask
            facts = {"node": self._id, "app": ask.app, "ask": ask.key, "for_app": message.app, "for_ask": message.key}
            if ask.required_node:
                self.runtime.log.info("reservation left in place", cause="it requires the node too", **facts)
            else:
                self.runtime.log.info("reservation cancelled", cause="required node", **facts)
                self._cancel(reservation, "required node")

    def _cancel(self, reservation: mail.Reserve, cause: str) -> None:
        ask = reservation.ask
        del self._reservations[ask.app, ask.key]
        reservation.owner.send(mail.ReservationCancelled(ask.key, self._id))
        self._emit(EventKind.UNRESERVED, ask.resources, app=ask.app, name=ask.key, detail=cause)

    @handles(Foreign)
    def _add_foreign(self, message: Foreign) -> None:
        arrived = self._foreign[message.key][1] if message.key in self._foreign else self.runtime.now
        self._drop_foreign(message.key)
        units = self._room.take(message.resources, message.units or None)
        self._foreign[message.key] = message, arrived, units
        self._near.scheduler.send(mail.NodeOccupied(self._id, message.resources, units, arrived=True))
        self._emit(EventKind.FOREIGN_ADDED, message.resources, name=message.key)

    @handles(Release)
    def _release_foreign(self, message: Release) -> None:
        self._drop_foreign(message.key)

    def _drop_foreign(self, key: str) -> None:
        if key in self._foreign:
            foreign, _, units = self._foreign.pop(key)
            self._room.give(foreign.resources, units)
            self._near.scheduler.send(mail.NodeOccupied(self._id, foreign.resources, units, arrived=False))
            self._emit(EventKind.FOREIGN_REMOVED, foreign.resources, name=key)

    @handles(UpdateNode)
    def _update(self, message: UpdateNode) -> None:
        capacity, units = message.capacity.without_zeros(), dict(message.units)
        if (capacity, units) != (self._room.capacity, self._room.units):
            self._room.resize(capacity, units)
            self._near.scheduler.send(mail.NodeResized(self._id, capacity, units))
            self._emit(EventKind.NODE_RESIZED, capacity)

    @handles(DrainNode, UndrainNode)
    def _set_schedulable(self, message: DrainNode | UndrainNode) -> None:
        if (schedulable := isinstance(message, UndrainNode)) != self._schedulable:
            self._schedulable = schedulable
            self._near.scheduler.send(mail.NodeOpened(self._id, schedulable))
            self._emit(EventKind.NODE_UNDRAINED if schedulable else EventKind.NODE_DRAINED)

    @handles(RemoveNode)
    def _remove(self, _: RemoveNode) -> None:
        self._near.scheduler.send(mail.NodeLeft(self._id))
        for reservation in tuple(self._reservations.values()):
            self._cancel(reservation, "node removed")
        lost: dict[Address, list[str]] = {}
        for booking in sorted(self._bookings.values(), key=lambda each: not each.ask.placeholder):
            lost.setdefault(booking.owner, []).append(booking.ask.key)
        for owner, keys in lost.items():
            owner.send(mail.NodeLost(self._id, tuple(keys)))
        self._emit(EventKind.NODE_REMOVED, self._room.capacity)
        self.stop()

    @handles(mail.Inspect)
    def _describe(self, message: mail.Inspect) -> None:
        bookings = self._bookings.values()
        view = NodeView(
            node=self._id,
            attributes=dict(self._attributes),
            schedulable=self._schedulable,
            capacity=self._room.capacity,
            units=dict(self._room.units),
            allocated=total(each.ask.resources for each in bookings),
            occupied=total(foreign.resources for foreign, _, _ in self._foreign.values()),
            free=Resources(self._room.free).without_zeros(),
            allocations=tuple(NodeAllocation(each.ask, each.created, each.units) for each in bookings),
            foreign=tuple((foreign, arrived) for foreign, arrived, _ in self._foreign.values()),
            reservations=tuple(self._reservations),
        )
        for_audit = isinstance(message.query, DescribeBooks)
        self._near.rm.send(mail.Answer([NodeBooks(self._near.name, view) if for_audit else view]))
