"""Claims: how a lease that cannot start keeps those behind it from taking the room that it waits for."""

from __future__ import annotations

from collections.abc import Iterable
from heapq import heapify, heappop, heapreplace
from math import inf

from apportion.core.ledger.entries import Claim, LeaseEntry, NodeEntry, Place
from apportion.core.ledger.ledger import Ledger
from apportion.core.ledger.orders import precedes
from apportion.core.ledger.ranking import Key
from apportion.core.resources import NOTHING, Amounts, Resources, over_limit, subtract
from apportion.core.room import Room


def within_guarantee(lease: LeaseEntry) -> bool:
    queue = lease.members[0].app.queue.guarantor
    if queue is None or (guaranteed := queue.spec.guaranteed) is None:
        return False
    return not guaranteed.keys().isdisjoint(lease.total) and over_limit(lease.total, guaranteed, queue.used) is None


def is_ahead(first: LeaseEntry, second: LeaseEntry) -> bool:
    """Whether a claim of the first holds the second back."""
    if first.urgent or second.urgent:
        return first.urgent and (not second.urgent or first.pinned < second.pinned)
    if within_guarantee(second) and not within_guarantee(first):
        return False
    if first.pinned or second.pinned:
        return _standing(first) < _standing(second)
    return precedes(first.members[0], second.members[0])


def _standing(lease: LeaseEntry) -> Key:
    return (-lease.priority, lease.pinned or inf)


def displaces(first: LeaseEntry, second: LeaseEntry) -> bool:
    """Whether the first takes over from the second's claim, which then cannot come back beside it.

    Guarantees can make `is_ahead` go round in a circle, so the first must also lead in an order that is total.
    """
    one, other = ((not each.urgent, not within_guarantee(each), *_standing(each)) for each in (first, second))
    return not second.urgent and one <= other and is_ahead(first, second)


def claims_ahead(place: Place, lease: LeaseEntry) -> list[Claim]:
    return [claim for claim in place.claims if claim.lease is not lease and is_ahead(claim.lease, lease)]


def room_of(place: Place) -> Room:
    """A scratch copy. A quota's room has only the types that it limits: compare it with `share_of`."""
    if isinstance(place, NodeEntry):
        return place.room.copy()
    room = Room(NOTHING)
    room.free = dict(place.max or NOTHING)
    subtract(room.free, place.used)
    return room


def share_of(place: Place, need: Resources) -> Resources:
    if isinstance(place, NodeEntry) or place.max is None or need.keys() <= place.max.keys():
        return need
    return Resources({kind: amount for kind, amount in need.items() if kind in place.max})


def beside(room: Room, place: Place, claims: Iterable[Claim]) -> Room:
    """Takes what these claims need there out of a scratch room."""
    for claim in claims:
        for part in claim.parts.get(place) or [place.claims[claim]]:
            room.take(part)
    return room


def left_beside(place: Place, claims: Iterable[Claim], kind: str) -> int:
    """In sum: on named units, some of it may be in pieces that are too small."""
    if isinstance(place, NodeEntry):
        left = place.room.free.get(kind, 0)
    else:
        left = (place.max or NOTHING).get(kind, 0) - place.used.get(kind, 0)
    for claim in claims:
        left -= place.claims[claim].get(kind, 0)
    return left


def fits_beside(place: Place, claims: list[Claim], need: Resources) -> bool:
    for kind, amount in need.pairs:
        if amount > left_beside(place, claims, kind):
            return False
    return not (isinstance(place, NodeEntry) and place.room.units) or beside(room_of(place), place, claims).fits(need)


def has_run_out(place: Place, need: Resources) -> bool:
    """Whether there is none free of a type in `need`, and somebody has the claim for it."""
    for claim in place.claims:
        for kind in claim.lacking[place]:
            if kind in need and left_beside(place, (), kind) <= 0:
                return True
    return False


def leave_none(place: Place, claims: list[Claim], need: Resources) -> bool:
    """Whether these have the claim for a type in `need`, and leave none of it."""
    for claim in claims:
        for kind in claim.lacking[place]:
            if kind in need and left_beside(place, claims, kind) <= 0:
                return True
    return False


def is_taken(place: Place, claims: Iterable[Claim], lacking: Iterable[str]) -> bool:
    """A node or quota takes one claim for each type that is lacking there."""
    return any(kind in claim.lacking[place] for claim in claims for kind in lacking)


def choose_nodes(ledger: Ledger, lease: LeaseEntry, kept: list[NodeEntry | None]) -> list[NodeEntry] | None:
    """For each member that has none in `kept`, the node whose largest shortfall is least. `None` if one gets none."""
    choice = _Choice(ledger, lease)
    for member, node in zip(lease.members, kept, strict=True):
        if node is not None:
            choice.assign(node, member.resources)
    plan = []
    for member, node in zip(lease.members, kept, strict=True):
        if node is None:
            if (node := choice.least_short(member.resources)) is None:
                return None
            if len(kept) > 1:
                choice.assign(node, member.resources)
        plan.append(node)
    return plan


class _Choice:
    """A node's shortfall only grows with the claims on it and with each member, so a heap of lower bounds will do."""

    def __init__(self, ledger: Ledger, lease: LeaseEntry) -> None:
        self._pools = ledger.pools
        self._lease = lease
        self._heaps: dict[Resources, list[tuple[float, bool, str, NodeEntry]]] = {}
        self._rooms: dict[NodeEntry, tuple[Room, Room]] = {}
        """What the members so far leave of each node: now, and when it is empty."""

    def assign(self, node: NodeEntry, need: Resources) -> None:
        if node not in self._rooms:
            now = beside(node.room.copy(), node, claims_ahead(node, self._lease))
            self._rooms[node] = now, Room(node.room.capacity, node.room.units)
        for room in self._rooms[node]:
            room.take(need)

    def least_short(self, need: Resources) -> NodeEntry | None:
        """Of equals, one that nobody has claimed, and then the first by name."""
        lease = self._lease
        if (heap := self._heaps.get(need)) is None:
            nodes = self._pools.of(need, lease.request.labels, lease.request.node).nodes
            heap = self._heaps[need] = [
                (shortfall(node.room, need), bool(node.claims), node.id, node)
                for node in nodes
                if node.entry is not None and node not in lease.tried_nodes
            ]
            heapify(heap)
        while heap:
            bound, claimed, name, node = heap[0]
            if (short := self._shortfall(node, need)) is None:
                heappop(heap)
            elif short > bound:
                heapreplace(heap, (short, claimed, name, node))
            else:
                return node
        return None

    def _shortfall(self, node: NodeEntry, need: Resources) -> float | None:
        """`None` if the node cannot take this claim."""
        room = node.room
        if node in self._rooms:
            room, empty = self._rooms[node]
            if not empty.fits(need):
                return None
        if node.claims and (ahead := claims_ahead(node, self._lease)):
            if is_taken(node, ahead, room.lacking(need)):
                return None
            room = room if node in self._rooms else beside(room.copy(), node, ahead)
            if is_taken(node, ahead, room.lacking(need)):
                return None
        return shortfall(room, need)


def shortfall(room: Room, need: Amounts) -> float:
    """The most that is missing of any type, as a share of the capacity."""
    largest = 0.0
    for kind, amount in need.items():
        if (part := (amount - room.available(kind, amount)) / room.capacity[kind]) > largest:
            largest = part
    return largest
