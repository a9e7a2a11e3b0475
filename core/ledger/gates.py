"""The gates of a whole partition. Those of one node, quota, application or claim are with its entry."""

from __future__ import annotations

from apportion.core.ledger.entries import NodeEntry
from apportion.core.ledger.parking import Gate, open_gate


class Gates:
    def __init__(self) -> None:
        self.on_gain: Gate = {}
        """A node has gained room."""
        self.on_room: Gate = {}
        """The same for lanes of single leases, which `Offers` wakes in their order. Each must give its `need`."""
        self.on_change: Gate = {}
        """Anything has changed in the ledger."""
        self.on_topology: Gate = {}
        """A node was added, resized or removed."""
        self.on_unclaim: Gate = {}
        """A node is free to be claimed again, for one type at least."""
        self.on_predicates: Gate = {}
        self.gained: dict[NodeEntry, None] = {}
        """Gains pile up until the next cycle, so that a batch of releases wakes each sleeper once."""
        self.on_offer: dict[NodeEntry, None] = {}
        """Gains that some at `on_room` have yet to be offered."""

    def open_for_topology(self) -> None:
        open_gate(self.on_topology)
        open_gate(self.on_unclaim)

    def open_for_gains(self) -> None:
        for node in self.gained if self.on_gain else ():
            for sleeper, need in tuple(self.on_gain.items()) if node.entry else ():
                if need is None or node.room.fits(need):
                    sleeper.wake()
        if self.on_room:
            self.on_offer.update(self.gained)
        self.gained.clear()
