"""Trying out placements and evictions."""

from __future__ import annotations

from collections.abc import Iterable

from apportion.core.ledger.checks import Checks, full_quota
from apportion.core.ledger.entries import AppEntry, AskEntry, NodeEntry
from apportion.core.ledger.ledger import Ledger
from apportion.core.messages import Units
from apportion.core.resources import add, fits, subtract, total
from apportion.core.states import AppState


class Trial:
    """Changes room and usage in place, so that the node index serves it too, and undoes it all on leaving the block."""

    def __init__(self, ledger: Ledger) -> None:
        self._nodes = ledger.nodes
        self._placed: list[tuple[AskEntry, NodeEntry, Units]] = []
        self.gone: dict[AskEntry, None] = {}

    def __enter__(self) -> Trial:
        return self

    def __exit__(self, *error: object) -> None:
        touched: dict[NodeEntry, None] = {}
        for ask, node, units in self._placed:
            node.room.give(ask.resources, units)
            self._count(ask, placed=False)
            touched[node] = None
            if ask.reserved is not None:
                ask.reserved.reservations[ask] = touched[ask.reserved] = None
        for victim in self.gone:
            assert victim.node is not None
            victim.node.room.take(victim.resources, victim.units)
            self._count(victim, placed=True)
            touched[victim.node] = None
        for node in touched:
            self._nodes.update(node)

    def place(self, ask: AskEntry, node: NodeEntry) -> None:
        self._placed.append((ask, node, node.room.take(ask.resources)))
        self._count(ask, placed=True)
        if ask.reserved is not None:
            del ask.reserved.reservations[ask]
            self._nodes.update(ask.reserved)
        self._nodes.update(node)

    def evict(self, victims: Iterable[AskEntry]) -> None:
        for victim in victims:
            assert victim.node is not None
            self.gone[victim] = None
            victim.node.room.give(victim.resources, victim.units)
            self._count(victim, placed=False)
            self._nodes.update(victim.node)

    @staticmethod
    def _count(ask: AskEntry, *, placed: bool) -> None:
        up, down = (add, subtract) if placed else (subtract, add)
        for quota in ask.app.charged:
            up(quota.used, ask.resources)
        if ask.marked or ask.promised:
            for queue in ask.app.queue.lineage:
                up(queue.preempting, ask.resources) if ask.marked else down(queue.promised, ask.resources)


def node_for_placeholder(ledger: Ledger, checks: Checks, ask: AskEntry) -> NodeEntry | None:
    """Where a placeholder would go: its reserved node if it fits there, else by the scan."""
    if full_quota(ask.app, ask.resources) is not None:
        return None
    required = ledger.nodes.by_id.get(ask.spec.required_node)
    if (node := ask.reserved or required) is not None:
        usable = (node.schedulable or node is required) and (node is ask.reserved or not node.reservations)
        if usable and node.room.fits(ask.resources) and checks.refusal(ask, node, "allocate") is None:
            return node
    if ask.spec.required_node:
        return None
    found = checks.scan(ask, ledger.nodes.fitting(ask.resources))
    return found if isinstance(found, NodeEntry) else None


def pending_placeholders(app: AppEntry) -> list[AskEntry]:
    return sorted((ask for ask in app.asks.values() if ask.pending and ask.spec.placeholder), key=lambda a: a.order)


def waits_its_turn(ledger: Ledger, checks: Checks, app: AppEntry) -> bool:
    """A gang does not start while another gathers, unless both can then be placed whole. So no two hold a part each."""
    started = app.placeholders or app.reserved_placeholders
    if started or not ledger.gathering or not app.gang_total or app.state is not AppState.ACCEPTED:
        return False
    own = pending_placeholders(app)
    whole = total(ask.resources for ask in own)
    if not fits(app.gang_total, whole) or full_quota(app, whole) is not None:
        return True
    with Trial(ledger) as trial:
        for gang in sorted(ledger.gathering, key=lambda each: (each.submitted, each.serial)):
            for ask in pending_placeholders(gang):
                if (node := node_for_placeholder(ledger, checks, ask)) is not None:
                    trial.place(ask, node)
        for ask in own:
            if (node := node_for_placeholder(ledger, checks, ask)) is None:
                return True
            trial.place(ask, node)
    return False
