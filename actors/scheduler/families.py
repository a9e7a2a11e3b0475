"""Parking leases wholesale: where one has failed for a type that is used up, all that need the type fail with it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Final

from msgspec import Struct

from apportion.core.ledger.backlog import Line
from apportion.core.ledger.claims import claims_ahead, has_run_out, leave_none, share_of, within_guarantee
from apportion.core.ledger.entries import AskEntry, Claim, LeaseEntry, NodeEntry, Place, Quota
from apportion.core.ledger.ledger import Ledger
from apportion.core.ledger.orders import priority_at_root
from apportion.core.ledger.parking import Gate, open_gate
from apportion.core.ledger.pools import Family, Pool
from apportion.core.ledger.seating import kinds_of
from apportion.core.resources import fits

MANY_QUEUES: Final = 3


def in_family(lease: LeaseEntry) -> bool:
    return not (lease.exact or lease.pinned or lease.claim)


class Closure(Struct):
    """Why a lease can neither start nor claim."""

    claims: list[Claim]
    """Those that it is behind."""
    gates: tuple[Gate, ...]
    """What else, besides a gain, must wake it."""


class Families:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._put_off: dict[Family, Gate] = {}
        """By family, those that may be entitled to a claim which another has."""
        self._may_put_off = True

    def park(self, line: Line, lease: LeaseEntry, quota: Quota | None) -> bool:
        """Parks the leases of these types, whatever their sizes, if none of them could start or claim."""
        ledger, lead = self._ledger, lease.members[0]
        if self.park_if_exhausted(line, lease):
            return True
        if quota is not None:
            return self._park_at_quota(line, lease, quota)
        if kinds_of(ledger, lead)[0] != line.kind:  # A new build of node has split the family.
            ledger.reseat(lead)
            return True
        if (closure := self._closure(lease, self._nodes_of(lease))) is None:
            return False
        if self._bind_all(closure.claims):
            line.lane.crowd.park(ledger.gates.on_gain, *closure.gates)
        elif self._bind_leaf(lease, closure.claims):
            line.lane.park(ledger.gates.on_gain, *closure.gates)
        else:
            return False
        return True

    def park_shape(self, line: Line, lease: LeaseEntry) -> bool:
        """The same for leases that wait with their exact shape, in all queues at once or not at all.

        Every gain wakes them, so a shape that few queues have, or one with estimates, is better left for `Offers`.
        """
        if len(line.lane.crowd.lanes) < MANY_QUEUES or self._may_backfill(lease):
            return False
        closure = self._closure(lease, self._nodes_of(lease))
        if closure is None or not self._bind_all(closure.claims):
            return False
        line.lane.crowd.park(self._ledger.gates.on_gain, *closure.gates)
        return True

    def clear_to_grant(self, lease: LeaseEntry) -> bool:
        """False if another family that needs one of its types has put off its claims. It then makes them first."""
        for family, gate in tuple(self._put_off.items()):
            if not gate:
                del self._put_off[family]
            elif not family.types.isdisjoint(lease.total) and not self._is_of(family, lease):
                open_gate(gate)
                self._may_put_off = False
                return False
        self._may_put_off = True
        return True

    def park_if_exhausted(self, line: Line, lease: LeaseEntry) -> bool:
        """Parks a family while the only node has none of its types left: a claim would have nothing to keep."""
        nodes = self._ledger.nodes.by_id
        if len(nodes) != 1:
            return False
        (node,) = nodes.values()
        for kind in lease.total:
            if node.room.free.get(kind, 0) > 0:
                return False
        line.lane.crowd.park(self._ledger.gates.on_gain)
        line.lane.crowd.hopeless = True
        return True

    def _park_at_quota(self, line: Line, lease: LeaseEntry, quota: Quota) -> bool:
        gates = [quota.gate]
        if not all(quota.used.get(kind, 0) >= (quota.max or {})[kind] for kind in share_of(quota, lease.total)):
            closure = self._closure(lease, [quota])
            if closure is None or not self._bind_leaf(lease, closure.claims):
                return False
            gates += closure.gates
        (line.lane if quota.who == "queue" else line).park(*gates)
        return True

    def _pool(self, member: AskEntry) -> Pool:
        assert member.lease is not None
        return self._ledger.pools.of(member.resources, member.lease.request.labels, member.lease.request.node)

    def _is_of(self, family: Family, lease: LeaseEntry) -> bool:
        return all(self._pool(member).family == family for member in lease.members)

    def _nodes_of(self, lease: LeaseEntry) -> list[NodeEntry]:
        """For a gang, those of its first member: without a node for that one, it can neither start nor claim."""
        return [node for node in self._pool(lease.members[0]).nodes if node.entry]

    def _closure(self, lease: LeaseEntry, places: Iterable[Place]) -> Closure | None:
        """`None` unless each place has a claim for one of its types, and none of that to spare.

        Where none is free at all, the claim may be one that it could take over. That is put off until some is freed,
        or another family is about to take something, so that claims do not change hands with every move of the shares.
        """
        need, closure = lease.members[0].resources, Closure([], ())
        may_put_off, is_put_off = self._may_put_off and len(need) == len(lease.total), False
        for place in places:
            if not place.claims:
                return None
            run_out = has_run_out(place, need)
            if run_out and may_put_off:
                is_put_off = True
                continue
            ahead = claims_ahead(place, lease)
            if self._may_backfill(lease) and not (run_out and len(ahead) == len(place.claims)):
                return None
            if not leave_none(place, ahead, need):
                return None
            self._ledger.claims.contest(ahead)
            closure.claims += ahead
        if is_put_off:
            closure.gates = (self._put_off.setdefault(self._pool(lease.members[0]).family, {}),)
        return closure

    def _may_backfill(self, lease: LeaseEntry) -> bool:
        return lease.request.duration is not None or bool(self._ledger.timed)

    def _bind_all(self, claims: list[Claim]) -> bool:
        ledger = self._ledger
        if not claims:
            return True
        left = any(queue.pending and not fits(floor, queue.used) for queue, floor in ledger.guaranteed.items())
        return _bind(claims, ledger.root.priority, left)

    def _bind_leaf(self, lease: LeaseEntry, claims: list[Claim]) -> bool:
        leaf = lease.members[0].app.queue
        guarantor, highest = leaf.guarantor, leaf.priorities.highest
        left = guarantor is not None and all(
            guarantor.used.get(kind, 0) < most
            for kind, most in (guarantor.spec.guaranteed or {}).items()
            if kind in lease.total
        )
        return _bind(claims, None if highest is None else priority_at_root(leaf, highest), left)


def _bind(claims: list[Claim], highest: int | None, guarantee_left: bool) -> bool:
    """Whether they hold back every lease up to this priority that comes after the one at hand."""
    assert highest is not None
    return all(
        lease.urgent
        or ((not lease.pinned or lease.priority >= highest) and (not guarantee_left or within_guarantee(lease)))
        for lease in (claim.lease for claim in claims)
    )
