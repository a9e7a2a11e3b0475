"""The claims in force, and whom a change to one wakes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from apportion.core.ledger.accounts import full_slot
from apportion.core.ledger.entries import Claim, LeaseEntry, NodeEntry, QueueEntry
from apportion.core.ledger.parking import open_gate
from apportion.core.ledger.ranking import Key
from apportion.core.resources import NOTHING, Resources, fits

if TYPE_CHECKING:
    from apportion.core.ledger.ledger import Ledger


class ClaimBook:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.all: dict[Claim, None] = {}
        self.by_shape: dict[Key, Claim] = {}
        """The claim on nodes that speaks for each shape in each leaf."""
        self.contested: dict[Claim, None] = {}
        """Those where only the present order, of service or of nodes, may be keeping a lease from free room."""

    def add(self, claim: Claim) -> None:
        claim.lease.claim = claim
        self.all[claim] = None
        for place, amounts in claim.holds.items():
            place.claims[claim] = amounts
        if claim.shape is not None:
            self.by_shape.setdefault(claim.shape, claim)
        self._ledger.version += 1

    def contest(self, claims: list[Claim]) -> None:
        for claim in claims:
            if not claim.lease.pinned:
                self.contested[claim] = None

    def follow_node_order(self, claim: Claim) -> None:
        """Whether mixed members find their nodes depends on the node order, which any grant moves, pinned or not."""
        self.contested[claim] = None

    def order_moved(self) -> None:
        for claim in self.contested:
            self._wake_behind(claim)
        self.contested.clear()

    def slot_taken(self) -> None:
        """A claimant that a limit on running applications now holds back must let its claim go."""
        for lead in [claim.lease.members[0] for claim in self.all]:
            if full_slot(lead.app) is not None:
                self._ledger.reseat(lead)

    def guarantee_used(self, leaf: QueueEntry, taken: Resources) -> None:
        """A claimant that this has put beyond its guarantee no longer holds back those within theirs."""
        for claim in self.all:
            queue, need = claim.lease.members[0].app.queue.guarantor, claim.lease.total
            if queue is not None and queue in leaf.lineage:
                left = (queue.spec.guaranteed or NOTHING) - queue.used
                if any(0 < amount - left.get(kind, 0) <= taken.get(kind, 0) for kind, amount in need.items()):
                    self._wake_behind(claim)

    def guarantee_freed(self, leaf: QueueEntry) -> None:
        """A lease that this has brought within its guarantee may pass claims anywhere."""
        for queue in leaf.lineage:
            if queue.pending and queue.spec.guaranteed and not fits(queue.spec.guaranteed, queue.used):
                self.wake_behind_all()
                return

    def wake_behind_all(self) -> None:
        for claim in self.all:
            self._wake_behind(claim)

    def _wake_behind(self, claim: Claim) -> None:
        for place in claim.holds:
            if isinstance(place, NodeEntry):
                self._ledger.gates.gained[place] = None
            open_gate(place.gate)
        open_gate(claim.gate)

    def drop(self, lease: LeaseEntry) -> None:
        if (claim := lease.claim) is None:
            return
        lease.claim = None
        del self.all[claim]
        self.contested.pop(claim, None)
        for place in claim.holds:
            del place.claims[claim]
        if claim.shape is not None:
            if self.by_shape.get(claim.shape) is claim:
                del self.by_shape[claim.shape]
            open_gate(self._ledger.gates.on_unclaim)
        self._wake_behind(claim)
        self._ledger.version += 1
