"""The normal pass for leases: start one beside the claims ahead of it, or make its own claim."""

from __future__ import annotations

from collections.abc import Iterable

from apportion.actors.scheduler.asks import park_for_slot
from apportion.actors.scheduler.claiming import Claiming
from apportion.actors.scheduler.desk import Desk
from apportion.actors.scheduler.families import Families, in_family
from apportion.actors.scheduler.offers import Offers
from apportion.core.ledger.accounts import full_slot
from apportion.core.ledger.backfill import can_pass, forecast
from apportion.core.ledger.backlog import Line
from apportion.core.ledger.claims import claims_ahead, fits_beside, share_of
from apportion.core.ledger.entries import AskEntry, LeaseEntry, NodeEntry, Place, Quota
from apportion.core.ledger.trial import Trial
from apportion.core.resources import Resources, over_limit


class LeasePass:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self._ledger = desk.ledger
        self._families = Families(desk.ledger)
        self._claiming = Claiming(desk.ledger, self._families)
        self.offers = Offers(desk.ledger, self._is_held_back, self._may_use)

    def visit(self, line: Line, ask: AskEntry, lease: LeaseEntry) -> bool:
        """True if the ledger has changed, or the order has to be looked at again."""
        ledger = self._ledger
        if (ask.app.needs_slot or ask.app.accounts) and park_for_slot(line):
            if lease.claim is None:
                return False
            self._claiming.give_up(lease)
            return True
        quota = self._full_quota(lease) if ask.app.limits else None
        nodes = None if quota else self._nodes_for(lease)
        if nodes is None:
            if lease.request.timeout == 0:
                self._desk.deny(lease, "timeout")
                return True
            version = ledger.version
            self._claiming.wait(line, lease, quota)
            if quota or len(lease.members) == 1 or lease.plan is None or not (nodes := self._by_plan(lease)):
                return ledger.version != version
        if not self._families.clear_to_grant(lease):
            ask.lines[0].rouse()
            return True
        was_in_family = in_family(lease)
        self._grant(lease, nodes)
        if was_in_family:
            self._families.park_if_exhausted(line, lease)
        return True

    def start_alone(self, lease: LeaseEntry) -> bool:
        """Starts a lease that is not in the backlog, if it can start."""
        lead = lease.members[0]
        if lead.app.asks.get(lead.spec.key) is not lead or self._is_held_back(lease):
            return False
        if (nodes := self._nodes_for(lease)) is not None:
            self._grant(lease, nodes)
        return nodes is not None

    def _grant(self, lease: LeaseEntry, nodes: list[NodeEntry]) -> None:
        app = lease.members[0].app
        turn = next(self._ledger.serial)
        if app.tenant is not None:
            app.tenant.turn = turn
        for queue in app.queue.lineage:
            queue.turn = turn
        for index, member in enumerate(lease.members):
            self._desk.allocate(member, nodes[index])

    def _is_held_back(self, lease: LeaseEntry) -> bool:
        app = lease.members[0].app
        return bool(full_slot(app) or (app.limits and self._full_quota(lease)))

    def _may_use(self, lease: LeaseEntry, node: NodeEntry) -> bool:
        request, need = lease.request, lease.total
        if not node.room.fits(need) or request.node not in ("", node.id):
            return False
        return (not request.labels or node.matches(request.labels)) and self._clears_claims(lease, node, [need])

    def _full_quota(self, lease: LeaseEntry) -> Quota | None:
        """Root is not among them: the nodes speak for the cluster."""
        for quota in lease.members[0].app.limits:
            assert quota.max is not None
            if over_limit(lease.total, quota.max, quota.used):
                return quota
            if quota.claims and not self._clears_claims(lease, quota, [share_of(quota, lease.total)]):
                return quota
        return None

    def _clears_claims(self, lease: LeaseEntry, place: Place, parts: list[Resources]) -> bool:
        """`parts` are the lease's own there; all but the last are booked already, and the last fits what is free."""
        if not (ahead := claims_ahead(place, lease)):
            return True
        if fits_beside(place, ahead, parts[-1]) or can_pass(self._ledger, lease, place, parts, ahead):
            return True
        self._ledger.claims.contest(ahead)
        return False

    def _roomy(self, lease: LeaseEntry, need: Resources) -> Iterable[NodeEntry]:
        request = lease.request
        if not request.node:
            return self._ledger.nodes.fitting(need, request.labels)
        pool = self._ledger.pools.of(need, request.labels, request.node)
        return [node for node in pool.nodes if node.entry and node.room.fits(need)]

    def _nodes_for(self, lease: LeaseEntry) -> list[NodeEntry] | None:
        if len(lease.members) > 1:
            nodes = self._place_gang(lease, None)
            if nodes is None and lease.request.timeout == 0 and (plan := self._ledger.pools.packing(lease)):
                return self._place_gang(lease, plan)  # A try makes no claim, which is what finds another way to fit.
            return nodes
        need, head = lease.total, self._ledger.nodes.head(lease.total)
        if head is not None and not (head.claims or lease.request.labels or lease.request.node):
            return [head]
        for node in self._roomy(lease, need):
            if not node.claims or self._clears_claims(lease, node, [need]):
                return [node]
        return None

    def _by_plan(self, lease: LeaseEntry) -> list[NodeEntry] | None:
        """The node order can miss a way to fit a gang that its claim has found."""
        return None if lease.claim is None or any(lease.claim.lacking.values()) else self._place_gang(lease, lease.plan)

    def _place_gang(self, lease: LeaseEntry, plan: list[NodeEntry] | None) -> list[NodeEntry] | None:
        ledger = self._ledger
        if lease.request.duration is not None or ledger.timed:
            for claim in ledger.claims.all:  # Now, before the trial puts members there that may never start.
                forecast(ledger, claim)
        nodes: list[NodeEntry] = []
        parts: dict[NodeEntry, list[Resources]] = {}
        with Trial(ledger) as trial:
            for index, member in enumerate(lease.members):
                need = member.resources
                for node in self._roomy(lease, need) if plan is None else plan[index : index + 1]:
                    own = [*parts.get(node, ()), need] if node.claims else []
                    if node.entry and node.room.fits(need) and (not own or self._clears_claims(lease, node, own)):
                        break
                else:
                    return None
                trial.place(member, node)
                nodes.append(node)
                parts[node] = own
        return nodes
