"""Claims: how a lease that cannot start keeps those behind it from taking the room that it waits for."""

from __future__ import annotations

from collections.abc import Iterable
from math import inf

from apportion.core.ledger.entries import Claim, LeaseEntry, NodeEntry, Place, Quota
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
        lease = claim.lease
        if isinstance(place, Quota) or lease.plan is None:
            room.take(place.claims[claim])
        else:
            for member, node in zip(lease.members, lease.plan, strict=True):
                if node is place:
                    room.take(member.resources)
    return room


def is_taken(place: Place, claims: Iterable[Claim], lacking: Iterable[str]) -> bool:
    """A node or quota takes one claim for each type that is lacking there."""
    return any(kind in claim.lacking[place] for claim in claims for kind in lacking)


def choose_nodes(ledger: Ledger, lease: LeaseEntry, kept: list[NodeEntry | None]) -> list[NodeEntry] | None:
    """For each member that has none in `kept`, the node whose largest shortfall is least. `None` if one gets none."""
    request = lease.request
    rooms: dict[NodeEntry, tuple[Room, Room]] = {}  # What the members so far leave of each node: now, and when empty.

    def assign(node: NodeEntry, need: Resources) -> None:
        if node not in rooms:
            now = beside(node.room.copy(), node, claims_ahead(node, lease))
            rooms[node] = now, Room(node.room.capacity, node.room.units)
        for room in rooms[node]:
            room.take(need)

    gang = len(kept) > 1
    for member, node in zip(lease.members, kept, strict=True):
        if node is not None:
            assign(node, member.resources)
    plan = []
    for member, node in zip(lease.members, kept, strict=True):
        if node is None:
            pool = ledger.pools.of(member.resources, request.labels, request.node)
            if (node := _least_short(pool.nodes, lease, member.resources, rooms)) is None:
                return None
            if gang:
                assign(node, member.resources)
        plan.append(node)
    return plan


def _least_short(
    nodes: list[NodeEntry], lease: LeaseEntry, need: Resources, rooms: dict[NodeEntry, tuple[Room, Room]]
) -> NodeEntry | None:
    best, least, contested = None, inf, False
    avoid = lease.passed_over
    for node in nodes:
        if node.entry is None or node in avoid:
            continue
        room = node.room
        if rooms and node in rooms:
            room, empty = rooms[node]
            if not empty.fits(need):
                continue
        # Claims only add to a shortfall, so most nodes are ruled out before any claim is looked at.
        short = shortfall(room, need)
        if short > least or (short == least and (node.claims or not contested)):
            continue
        if node.claims and (ahead := claims_ahead(node, lease)):
            if is_taken(node, ahead, room.lacking(need)):
                continue
            room = room if node in rooms else beside(room.copy(), node, ahead)
            if is_taken(node, ahead, room.lacking(need)) or (short := shortfall(room, need)) >= least:
                continue
        best, least, contested = node, short, bool(node.claims)
    return best


def shortfall(room: Room, need: Amounts) -> float:
    """The most that is missing of any type, as a share of the capacity."""
    largest = 0.0
    for kind, amount in need.items():
        if (part := (amount - room.available(kind, amount)) / room.capacity[kind]) > largest:
            largest = part
    return largest
