"""What a lease does when it cannot start: it makes a claim if it may, and is parked with all that fail like it."""

from __future__ import annotations

from math import inf

from apportion.actors.scheduler.families import Families, in_family
from apportion.core.ledger.backfill import forecast
from apportion.core.ledger.backlog import Line
from apportion.core.ledger.claims import (
    beside,
    choose_nodes,
    claims_ahead,
    displaces,
    is_ahead,
    is_taken,
    room_of,
    share_of,
)
from apportion.core.ledger.entries import Claim, LeaseEntry, NodeEntry, Place, Quota
from apportion.core.ledger.ledger import Ledger
from apportion.core.ledger.parking import Gate, open_gate
from apportion.core.ledger.ranking import Key
from apportion.core.ledger.seating import shape_of
from apportion.core.resources import Resources, fits, total
from apportion.core.room import Room


class Claiming:
    def __init__(self, ledger: Ledger, families: Families) -> None:
        self._ledger = ledger
        self._families = families

    def wait(self, line: Line, lease: LeaseEntry, quota: Quota | None) -> None:
        """`quota` is what holds it back, if the nodes do not."""
        ledger, lead = self._ledger, lease.members[0]
        if in_family(lease) and self._families.park(line, lease, quota):
            return
        was_pinned = lease.pinned
        if ledger.pools.impossible(lead) is not None:
            self._without_claim(line, lease, quota, ledger.gates.on_topology)
        elif lease.urgent or quota is None or self._has_a_start(lease):
            self._claim_nodes(line, lease, quota)
        else:
            self._claim_quota(line, lease, quota)
        if lease.pinned != was_pinned and len(ledger.claims.all) > 1:  # It may now be ahead of claims on other nodes.
            lead.lines[0].rouse()

    def give_up(self, lease: LeaseEntry) -> None:
        self._ledger.claims.drop(lease)
        self._ledger.urgent.pop(lease, None)
        lease.urgent, lease.plan, lease.progress = False, None, {}
        self._ledger.backlog.unseat(lease.members[0])
        self._ledger.reseat(lease.members[0])

    def _without_claim(
        self, line: Line, lease: LeaseEntry, quota: Quota | None, *gates: Gate, need: Resources | None = None
    ) -> None:
        """It has failed for its own size, so it waits with leases of just that size."""
        if lease.claim is not None or lease.urgent:
            self.give_up(lease)
        elif lease.pinned:
            line.lane.park(*gates, need=need)
        elif not lease.exact:
            lease.exact = True
            self._ledger.reseat(lease.members[0])
        else:
            (line if quota is not None and quota.who != "queue" else line.lane).park(*gates, need=need)

    def _claim_quota(self, line: Line, lease: LeaseEntry, quota: Quota) -> None:
        share, ahead = share_of(quota, lease.total), claims_ahead(quota, lease)
        if is_taken(quota, ahead, beside(room_of(quota), quota, ahead).lacking(share)):
            self._without_claim(line, lease, quota, quota.gate)
            return
        lease.plan, lease.progress = None, {}
        self._stake(lease, {quota: share}, None)
        lease.members[0].lines[0].lane.crowd.park(quota.gate)

    def _claim_nodes(self, line: Line, lease: LeaseEntry, quota: Quota | None) -> None:
        ledger, lead = self._ledger, lease.members[0]
        need = lead.resources if all(member.resources == lead.resources for member in lease.members) else None
        on_room = ledger.gates.on_room if len(lease.members) == 1 else ledger.gates.on_gain
        shape = (lead.app.queue, shape_of(lease))
        twin = ledger.claims.by_shape.get(shape)
        if twin is not None and (twin.lease is lease or lease.urgent):
            twin = None
        if twin is not None and is_ahead(twin.lease, lease):
            self._without_claim(line, lease, None, twin.gate, on_room, need=need)
            return
        if lease.exact and not (lease.pinned or lease.claim) and self._families.park_shape(line, lease):
            return
        if (plan := self._plan(lease)) is None:
            self._without_claim(line, lease, None, ledger.gates.on_unclaim, on_room, need=need)
            return
        if twin is not None and displaces(lease, twin.lease):
            self.give_up(twin.lease)
        lease.plan = plan
        holds: dict[Place, Resources] = dict(_by_node(lease, plan).items())
        holds.update((limit, share) for limit in lead.app.limits if (share := share_of(limit, lease.total)))
        claim = self._stake(lease, holds, shape)
        pool = ledger.pools.of(lead.resources, lease.request.labels, lease.request.node)
        if need is None:
            ledger.claims.follow_node_order(claim)
        movable = not lease.urgent and len(pool.nodes) > 1
        lease.progress = {
            node: lease.progress.get(node, ledger.now) for node in plan if movable and claim.lacking[node]
        }
        gates = [place.gate for place in holds if quota is not None or isinstance(place, NodeEntry)]
        lead.lines[0].lane.park(*gates, on_room, ledger.gates.on_topology, need=need)

    def _has_a_start(self, lease: LeaseEntry) -> bool:
        """Whether estimates say when its claim on nodes will be met. It then stays, or backfill could starve it."""
        ledger, claim = self._ledger, lease.claim
        return bool(ledger.timed and claim and claim.shape and ledger.now < forecast(ledger, claim)[0] < inf)

    def _plan(self, lease: LeaseEntry) -> list[NodeEntry] | None:
        """A claim stays on its nodes while they can serve it, and free what it lacks often enough or by estimate."""
        ledger = self._ledger
        kept: list[NodeEntry | None] = [None] * len(lease.members)
        if lease.plan is not None:
            able = {node for node, sum_ in _by_node(lease, lease.plan).items() if fits(sum_, node.room.capacity)}
            pairs = zip(lease.members, lease.plan, strict=True)
            kept = [node if node.entry and node in able and node.room.holds(m.resources) else None for m, node in pairs]
            if lease.urgent:
                return None if None in kept else lease.plan
        if stuck := frozenset(node for node, since in lease.progress.items() if since + lease.patience <= ledger.now):
            lease.progress.update(dict.fromkeys(stuck, ledger.now))
        if stuck and not self._has_a_start(lease):
            lease.patience *= 2
            for lease.tried_nodes in (lease.tried_nodes | stuck, stuck):  # noqa: B020
                if (
                    plan := choose_nodes(ledger, lease, [None if node in stuck else node for node in kept])
                ) is not None:
                    return plan
        if None not in kept:
            return lease.plan
        lease.tried_nodes = frozenset()
        plan = choose_nodes(ledger, lease, kept)
        if plan is None and len(kept) > 1:  # One node at a time may not find a way to fit them all.
            nodes = ledger.nodes.by_id.values()
            if not any(node.claims and claims_ahead(node, lease) for node in nodes):
                return ledger.pools.packing(lease, open_only=True)
        return plan

    def _pin(self, claim: Claim) -> None:
        """Puts it ahead of all that are not pinned. Claims in its way are pinned first, so that it passes none."""
        ledger, waiting, met = self._ledger, [claim], {claim}
        while waiting:
            last = waiting[-1]
            ahead = (other for place in last.holds for other in claims_ahead(place, last.lease))
            if (other := next((each for each in ahead if not each.lease.pinned and each not in met), None)) is not None:
                waiting.append(other)
                met.add(other)
            else:
                waiting.pop().lease.pinned = next(ledger.serial)
                ledger.reseat(last.lease.members[0])
        ledger.claims.order_moved()  # A higher priority passes a pinned claim, whatever the order of their queues.
        ledger.version += 1

    def _stake(self, lease: LeaseEntry, holds: dict[Place, Resources], shape: Key | None) -> Claim:
        ledger = self._ledger
        claim = lease.claim
        if claim is None or claim.holds != holds:
            ledger.claims.drop(lease)
            claim = Claim(lease, holds, shape)
            ledger.claims.add(claim)
        if lease.plan is not None and len(lease.plan) > 1:
            claim.parts = dict(_parts(lease, lease.plan).items())
        idle: set[str] = set()
        absent: set[str] = set()  # What is free, and only claimed by one ahead, is not absent.
        for place, amounts in holds.items():
            lacked, claim.lacking[place] = claim.lacking.get(place, ()), []
            if shape is not None and isinstance(place, Quota):
                continue
            parts, ahead = claim.parts.get(place) or [amounts], claims_ahead(place, lease)
            room = beside(room_of(place), place, ahead)
            idle.update(kind for kind in amounts if room.free.get(kind, 0) > 0)
            claim.lacking[place] = _lacking(room, parts)
            if shape is not None and not set(lacked).issubset(claim.lacking[place]):
                open_gate(ledger.gates.on_unclaim)
            absent.update(_lacking(room_of(place), parts) if ahead and not lease.pinned else claim.lacking[place])
        if not lease.pinned and not idle.isdisjoint(absent):
            self._pin(claim)
        for place in holds:
            for other in [other for other in place.claims if other is not claim]:
                rival = other.lease.claim is other and is_taken(place, [other], claim.lacking[place])
                if rival and displaces(lease, other.lease):
                    self.give_up(other.lease)
        ledger.reseat(lease.members[0])
        return claim


def _lacking(scratch: Room, parts: list[Resources]) -> list[str]:
    lacking: list[str] = []
    for part in parts:
        lacking += [kind for kind in scratch.lacking(part) if kind not in lacking]
        scratch.take(part)
    return lacking


def _parts(lease: LeaseEntry, plan: list[NodeEntry]) -> dict[NodeEntry, list[Resources]]:
    parts: dict[NodeEntry, list[Resources]] = {}
    for member, node in zip(lease.members, plan, strict=True):
        parts.setdefault(node, []).append(member.resources)
    return parts


def _by_node(lease: LeaseEntry, plan: list[NodeEntry]) -> dict[NodeEntry, Resources]:
    if len(plan) == 1:
        return {plan[0]: lease.total}
    return {node: total(parts) for node, parts in _parts(lease, plan).items()}
