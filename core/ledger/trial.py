"""Trying out placements and evictions."""

from __future__ import annotations

from collections.abc import Iterable
from operator import attrgetter

from apportion.core.ledger.checks import Checks, full_quota
from apportion.core.ledger.entries import AppEntry, AskEntry, NodeEntry
from apportion.core.ledger.ledger import Ledger
from apportion.core.messages import Units
from apportion.core.resources import Resources, Tally, add_to_each, fits, subtract_from_each, total
from apportion.core.room import Room
from apportion.core.states import AppState


class Trial:
    """Changes room and usage in place, so that the node index serves it too, and restores them on leaving the block."""

    def __init__(self, ledger: Ledger) -> None:
        self._nodes = ledger.nodes
        self._go_back = ledger.nodes.checkpoint()
        self._entries: dict[NodeEntry, tuple[float, str, NodeEntry] | None] = {}
        self._tallies: dict[AppEntry, list[tuple[Tally, Tally]]] = {}
        self._reservations: dict[NodeEntry, dict[AskEntry, None]] = {}
        self._placed: list[tuple[Room, Resources, Units]] = []
        self.gone: dict[AskEntry, None] = {}

    def __enter__(self) -> Trial:
        return self

    def __exit__(self, *error: object) -> None:
        for room, resources, units in self._placed:
            room.give(resources, units)
        for victim in self.gone:
            assert victim.node is not None
            victim.node.room.take(victim.resources, victim.units)
        for node, reservations in self._reservations.items():
            node.reservations = reservations
        for node, entry in self._entries.items():
            node.entry = entry
        self._go_back(self._entries)
        for saved in reversed(self._tallies.values()):  # The oldest copy of a shared tally is put back last.
            for tally, amounts in saved:
                tally.clear()
                tally.update(amounts)

    def place(self, ask: AskEntry, node: NodeEntry) -> None:
        app, resources = ask.app, ask.resources
        self._touch(app, node)
        self._placed.append((node.room, resources, node.room.take(resources)))
        add_to_each(app.usage, resources)
        if ask.promised:
            subtract_from_each([queue.promised for queue in app.queue.lineage], resources)
        if (reserved := ask.reserved) is not None:
            self._touch(app, reserved)
            self._reservations.setdefault(reserved, reserved.reservations)
            reserved.reservations = {other: None for other in reserved.reservations if other is not ask}
            self._nodes.update(reserved)

    def evict(self, victims: Iterable[AskEntry]) -> None:
        for victim in victims:
            assert victim.node is not None
            self._touch(victim.app, victim.node)
            self.gone[victim] = None
            victim.node.room.give(victim.resources, victim.units)
            subtract_from_each(victim.app.usage, victim.resources)
            if victim.marked:
                subtract_from_each([queue.preempting for queue in victim.app.queue.lineage], victim.resources)

    def _touch(self, app: AppEntry, node: NodeEntry) -> None:
        self._nodes.moved[node] = None
        if node not in self._entries:
            self._entries[node] = node.entry
        if app not in self._tallies:
            marks = [tally for queue in app.queue.lineage for tally in (queue.promised, queue.preempting) if tally]
            self._tallies[app] = [(tally, tally.copy()) for tally in (*app.usage, *marks)]


def node_for_placeholder(ledger: Ledger, checks: Checks, ask: AskEntry) -> NodeEntry | None:
    """Where a placeholder would go: its reserved node if it fits there, else by the scan."""
    if full_quota(ask.app, ask.resources) is not None:
        return None
    required = ledger.nodes.by_id.get(ask.spec.required_node) if ask.spec.required_node else None
    if (node := ask.reserved or required) is not None:
        usable = (node.schedulable or node is required) and (node is ask.reserved or not node.reservations)
        if usable and node.room.fits(ask.resources) and checks.refusal(ask, node, "allocate") is None:
            return node
    if ask.spec.required_node:
        return None
    found = checks.scan(ask, ledger.nodes)
    return found if isinstance(found, NodeEntry) else None


def pending_placeholders(app: AppEntry) -> list[AskEntry]:
    return sorted([ask for ask in app.asks.values() if ask.pending and ask.spec.placeholder], key=attrgetter("order"))


def waits_its_turn(ledger: Ledger, checks: Checks, app: AppEntry) -> bool:
    """A gang does not start while another gathers, unless both can then be placed whole. So no two hold a part each."""
    started = app.placeholders or app.reserved_placeholders
    if started or not ledger.slots.gathering or not app.gang_total or app.state is not AppState.ACCEPTED:
        return False
    own = pending_placeholders(app)
    whole = total(ask.resources for ask in own)
    if not fits(app.gang_total, whole) or full_quota(app, whole) is not None:
        return True
    with Trial(ledger) as trial:
        for gang in sorted(ledger.slots.gathering, key=lambda each: (each.submitted, each.serial)):
            for ask in pending_placeholders(gang):
                if (node := node_for_placeholder(ledger, checks, ask)) is not None:
                    trial.place(ask, node)
        for ask in own:
            if (node := node_for_placeholder(ledger, checks, ask)) is None:
                return True
            trial.place(ask, node)
    return False
