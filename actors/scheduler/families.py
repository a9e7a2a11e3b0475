"""Parking leases wholesale: where one has failed for a type that is used up, all that need the type fail with it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Final

from apportion.core.ledger.backlog import Line
from apportion.core.ledger.claims import claims_ahead, has_run_out, share_of, within_guarantee
from apportion.core.ledger.entries import Claim, LeaseEntry, Place, Quota
from apportion.core.ledger.ledger import Ledger
from apportion.core.ledger.orders import priority_at_root
from apportion.core.ledger.seating import kinds_of
from apportion.core.resources import fits

MANY_QUEUES: Final = 3


def in_family(lease: LeaseEntry) -> bool:
    return not (lease.exact or lease.pinned or lease.claim)


class Families:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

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
        if (claims := self._closing_claims(lease, self._nodes_of(lease))) is None:
            return False
        if self._bind_all(claims):
            line.lane.crowd.park(ledger.gates.on_gain)
        elif self._bind_leaf(lease, claims):
            line.lane.park(ledger.gates.on_gain)
        else:
            return False
        return True

    def park_shape(self, line: Line, lease: LeaseEntry) -> bool:
        """The same for leases that wait with their exact shape, in all queues at once or not at all.

        Every gain wakes them, so a shape that few queues have, or one with estimates, is better left for `Offers`.
        """
        if len(line.lane.crowd.lanes) < MANY_QUEUES or self._may_backfill(lease):
            return False
        claims = self._closing_claims(lease, self._nodes_of(lease))
        if claims is None or not self._bind_all(claims):
            return False
        line.lane.crowd.park(self._ledger.gates.on_gain)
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
        if not all(quota.used.get(kind, 0) >= (quota.max or {})[kind] for kind in share_of(quota, lease.total)):
            claims = self._closing_claims(lease, [quota])
            if claims is None or not self._bind_leaf(lease, claims):
                return False
        (line.lane if quota.who == "queue" else line).park(quota.gate)
        return True

    def _nodes_of(self, lease: LeaseEntry) -> Iterable[Place]:
        """For a gang, those of its first member: without a node for that one, it can neither start nor claim."""
        pool = self._ledger.pools.of(lease.members[0].resources, lease.request.labels, lease.request.node)
        return (node for node in pool.nodes if node.entry)

    def _closing_claims(self, lease: LeaseEntry, places: Iterable[Place]) -> list[Claim] | None:
        """The claims that keep it from free room, if each place has a claim for one of its types and none to spare.

        While none is free, it makes no difference whose the claim is. That is settled when some is freed, so that
        claims do not change hands with every move of the shares.
        """
        found, need = [], lease.members[0].resources
        for place in places:
            if not place.claims:
                return None
            if has_run_out(place, place.claims, need, ()):
                continue
            if self._may_backfill(lease) or not has_run_out(place, ahead := claims_ahead(place, lease), need, ahead):
                return None
            self._ledger.claims.contest(ahead)
            found += ahead
        return found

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
