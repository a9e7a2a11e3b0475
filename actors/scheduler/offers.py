"""Freed room is offered to the parked leases in their order, so that those who would come too late sleep on."""

from __future__ import annotations

from collections.abc import Callable
from operator import itemgetter
from typing import cast

from apportion.core.ledger.backlog import Lane
from apportion.core.ledger.entries import LeaseEntry, NodeEntry
from apportion.core.ledger.ledger import Ledger
from apportion.core.ledger.orders import pinned_key, route
from apportion.core.ledger.ranking import Key
from apportion.core.resources import Resources

LineUp = list[tuple[list[Key], Lane, LeaseEntry]]


class Offers:
    def __init__(
        self,
        ledger: Ledger,
        is_held_back: Callable[[LeaseEntry], bool],
        may_use: Callable[[LeaseEntry, NodeEntry], bool],
    ) -> None:
        self._ledger = ledger
        self._is_held_back = is_held_back
        self._may_use = may_use
        self._takers = 1
        """How many to wake in the next round. It doubles, so that room for many takes few rounds."""

    def make(self) -> None:
        """One round, before a cycle. The room stays on offer while a lease that it fits has not been asked."""
        on_offer = self._ledger.gates.on_offer
        nodes = [node for node in on_offer if node.entry]
        unasked = False
        if lanes := self._fitting(nodes):
            for line_up in self._line_ups(lanes):
                unasked |= self._wake_first(line_up, nodes)
        if unasked:
            self._takers *= 2
        else:
            self._takers = 1
            on_offer.clear()

    def _fitting(self, nodes: list[NodeEntry]) -> list[Lane]:
        lanes = []
        for lane, need in cast("dict[Lane, Resources]", self._ledger.gates.on_room).items():
            for node in nodes:
                if node.room.fits(need):
                    lanes.append(lane)
                    break
        return lanes

    def _line_ups(self, lanes: list[Lane]) -> tuple[LineUp, LineUp]:
        """The pinned and the others. Which of their two firsts is ahead is for the cycle to say."""
        self._ledger.backlog.refresh()
        pinned: LineUp = []
        others: LineUp = []
        for lane in lanes:
            if (lead := lane.first_ask()) is None or (lease := lead.lease) is None:
                lane.wake()
            elif lease.pinned:
                pinned.append(([pinned_key(lead)], lane, lease))
            else:
                others.append((route(lead), lane, lease))
        return pinned, others

    def _wake_first(self, line_up: LineUp, nodes: list[NodeEntry]) -> bool:
        """True if some were not asked."""
        takers = self._takers
        for _, lane, lease in sorted(line_up, key=itemgetter(0)):
            if not takers:
                return True
            if self._is_held_back(lease):  # The next in its lane may not be.
                lane.wake()
            elif any(self._may_use(lease, node) for node in nodes):
                lane.wake()
                # Queues that have had no turn can be level, and their keys do not show which is first.
                takers -= lease.members[0].app.queue.turn > 0
        return False
