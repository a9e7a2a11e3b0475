"""Why an ask waits. It is worked out when someone asks, so waiting costs nothing."""

from __future__ import annotations

from itertools import islice
from typing import Final

from apportion.core import reasons
from apportion.core.lease_messages import Holder, Labels
from apportion.core.ledger.accounts import full_slot
from apportion.core.ledger.checks import full_quota
from apportion.core.ledger.claims import is_ahead
from apportion.core.ledger.entries import Account, AskEntry, LeaseEntry, NodeEntry
from apportion.core.ledger.ledger import Ledger
from apportion.core.ledger.ranking import Key
from apportion.core.ledger.seating import is_held
from apportion.core.reasons import AnyReason
from apportion.core.resources import Resources, as_number, as_numbers, over_limit
from apportion.core.room import Room

MOST_HOLDERS: Final = 5


class Explainer:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._last: tuple[Key, AnyReason] | None = None
        self._version = -1
        self._by_shape: dict[Key, AnyReason | None] = {}

    def why(self, ask: AskEntry) -> AnyReason:
        """The members of a gang of leases are asked about one after another, and share one answer."""
        if ask.lease is None:
            return self._why(ask)
        subject = (ask.lease, self._ledger.version, self._ledger.now)
        if self._last is None or self._last[0] != subject:
            self._last = subject, self._why(ask.lease.members[0])
        return self._last[1]

    def _why(self, ask: AskEntry) -> AnyReason:
        ledger, app, lease = self._ledger, ask.app, ask.lease
        if ledger.now < ledger.held_until:
            return reasons.Recovering()
        if is_held(ask):
            return reasons.AwaitingPlaceholder(ask.spec.task_group)
        if (reason := ledger.pools.impossible(ask)) is not None:
            return reason
        if (quota := full_slot(app)) is not None:
            return reasons.TooManyApplications(quota.who, quota.path, quota.max_apps)
        need = lease.total if lease else ask.resources
        if (quota := full_quota(app, need)) is not None and quota is not ledger.root:
            assert quota.max is not None
            kind = over_limit(need, quota.max, quota.used) or ""
            figures = quota.path, kind, as_number(kind, quota.used.get(kind, 0)), as_number(kind, quota.max[kind])
            return (
                reasons.LimitReached(quota.who, *figures) if isinstance(quota, Account) else reasons.QueueFull(*figures)
            )
        labels, node = (lease.request.labels, lease.request.node) if lease else ((), ask.spec.required_node)
        for member in lease.members if lease else (ask,):
            if (reason := self._about_nodes(member.resources, labels, node, ask)) is not None:
                return reason
        if quota is not None and (lease is None or len(lease.members) > 1):
            kind = over_limit(need, ledger.capacity, quota.used) or ""
            figures = "root", kind, as_number(kind, quota.used.get(kind, 0)), as_number(kind, ledger.capacity[kind])
            return reasons.QueueFull(*figures)
        if lease is not None:
            gang_first = len(lease.members) > 1 and (lease.claim is not None or not ledger.claims.by_shape)
            return reasons.NoRoomForGang() if gang_first else reasons.BehindClaim()
        if ledger.now < app.backoff_until:
            return reasons.BackingOff()
        if ask.refusal is None and ask.spec.placeholder and ledger.slots.gathering:
            return reasons.AwaitingTurn()
        return reasons.NodesUnavailable() if ask.refusal is None else reasons.RefusedByPredicate(ask.refusal)

    def _about_nodes(self, need: Resources, labels: Labels, name: str, ask: AskEntry) -> AnyReason | None:
        """`None` if some node has room."""
        if self._version != self._ledger.version:
            self._version = self._ledger.version
            self._by_shape.clear()
        key = (need, labels, name, ask.reserved, ask.lease is None)
        if key not in self._by_shape:
            nodes = self._ledger.pools.of(need, labels, name).nodes
            rooms = [node.room for node in nodes if node.entry or node is ask.reserved or ask.spec.required_node]
            self._by_shape[key] = _shortage(rooms, need) if rooms else reasons.NodesUnavailable()
        return self._by_shape[key]

    def _claimant(self, lease: LeaseEntry) -> LeaseEntry | None:
        """One whose claim holds it back. What that waits for, it waits for too."""
        lead, request = lease.members[0], lease.request
        for claim in self._ledger.claims.all:
            for place, amounts in claim.holds.items():
                if isinstance(place, NodeEntry):
                    usable = place.matches(request.labels) and request.node in ("", place.id)
                else:
                    usable = place in lead.app.limits
                contested = usable and claim.lease is not lease and not amounts.keys().isdisjoint(lease.total)
                if contested and is_ahead(claim.lease, lease):
                    return claim.lease
        return None

    def largest_holders(self, ask: AskEntry, reason: AnyReason) -> tuple[Holder, ...]:
        """The leases that have most of what it lacks, under the quota that stops it or on the nodes that it may use."""
        ledger, lease = self._ledger, ask.lease
        assert lease is not None
        if isinstance(reason, reasons.BehindClaim) and (claimant := self._claimant(lease)) is not None:
            lease, ask = claimant, claimant.members[0]
            reason = self.why(ask)
        kind = getattr(reason, "resource", None) or next(iter(ask.resources))
        quota = (
            full_quota(ask.app, lease.total) if isinstance(reason, reasons.QueueFull | reasons.LimitReached) else None
        )
        labels, name = lease.request.labels, lease.request.node
        sizes = sorted((size for size in ledger.holders if kind in size), key=lambda size: -size[kind])
        holders = (
            holder
            for size in sizes
            for holder in ledger.holders[size]
            if holder.node is not None
            and (quota in holder.app.charged if quota else holder.node.matches(labels) and name in ("", holder.node.id))
        )
        return tuple(
            Holder(name_of(each), each.app.user, each.app.queue.path, as_numbers(each.resources))
            for each in islice(holders, MOST_HOLDERS)
        )


def _shortage(rooms: list[Room], need: Resources) -> AnyReason | None:
    """Names a type that no node has enough of, or else one that is short on the nodes which have the others."""
    free = {kind: [room.free.get(kind, 0) for room in rooms] for kind in need}
    for kind, amounts in free.items():
        if (most := max(amounts)) < need[kind]:
            return reasons.NoNodeHasRoom(kind, as_number(kind, need[kind]), as_number(kind, max(0, most)))
    left = list(range(len(rooms)))
    for kind in reversed(need):
        enough = [index for index in left if free[kind][index] >= need[kind]]
        if not enough:
            most = max(0, *(free[kind][index] for index in left))
            return reasons.NoNodeHasRoom(kind, as_number(kind, need[kind]), as_number(kind, most))
        left = enough
    if any(rooms[index].fits(need) for index in left):
        return None
    kind = rooms[left[0]].lacking(need)[0]
    return reasons.NoDeviceHasRoom(kind, as_number(kind, need[kind]))


def name_of(ask: AskEntry) -> str:
    return (ask.lease.request.name or ask.lease.request.key) if ask.lease else ask.spec.key
