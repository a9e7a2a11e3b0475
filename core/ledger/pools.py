"""Which nodes could hold a lease if they were empty, and why a request could never start."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final, NamedTuple

from apportion.core import reasons
from apportion.core.lease_messages import Labels
from apportion.core.ledger.entries import Account, AskEntry, LeaseEntry, NodeEntry
from apportion.core.ledger.nodes import NodeIndex
from apportion.core.ledger.ranking import Key
from apportion.core.reasons import AnyReason
from apportion.core.resources import Resources, as_number, over_limit
from apportion.core.room import Room

MOST_REMEMBERED: Final = 50_000
PACKING_STEPS: Final = 20_000


class Family(NamedTuple):
    """Equal for requests of the same types that may use the same nodes."""

    types: frozenset[str]
    labels: Labels
    node: str
    too_small: frozenset[Key]
    """The builds that will not do, and not those that will, so that it errs on the safe side when a new one joins."""


class Pool:
    __slots__ = ("family", "nodes")

    def __init__(self, nodes: list[NodeEntry], family: Family) -> None:
        self.nodes = nodes
        """By name, drained ones included."""
        self.family = family


class Pools:
    """Answers are remembered until a node is added, resized or removed."""

    def __init__(self, nodes: NodeIndex) -> None:
        self._nodes = nodes
        self._by_shape: dict[tuple[Resources, Labels, str], Pool] = {}
        self._by_family: dict[Family, Pool] = {}
        self._builds: dict[tuple[Labels, str], dict[Key, list[NodeEntry]]] = {}
        self._packings: dict[Key, list[NodeEntry] | None] = {}

    def forget(self) -> None:
        for memory in (self._by_shape, self._by_family, self._builds, self._packings):
            memory.clear()

    def of(self, need: Resources, labels: Labels, node: str) -> Pool:
        if (pool := self._by_shape.get((need, labels, node))) is not None:
            return pool
        if len(self._by_shape) > MOST_REMEMBERED or len(self._builds) * len(self._nodes.by_id) > 20 * MOST_REMEMBERED:
            self.forget()
        builds = self._matching(labels, node)
        too_small = frozenset(build for build, nodes in builds.items() if not nodes[0].room.holds(need))
        family = Family(frozenset(need), labels, node, too_small)
        if (pool := self._by_family.get(family)) is None:
            nodes = [each for build, alike in builds.items() if build not in too_small for each in alike]
            pool = self._by_family[family] = Pool(sorted(nodes, key=lambda each: each.id), family)
        self._by_shape[need, labels, node] = pool
        return pool

    def _matching(self, labels: Labels, name: str) -> dict[Key, list[NodeEntry]]:
        if (builds := self._builds.get((labels, name))) is None:
            builds = self._builds[labels, name] = {}
            by_id = self._nodes.by_id
            for node in ([by_id[name]] if name in by_id else []) if name else self._nodes.by_name():
                if node.matches(labels):
                    builds.setdefault((node.room.capacity, frozenset(node.room.units)), []).append(node)
        return builds

    def packing(self, lease: LeaseEntry, *, open_only: bool = False) -> list[NodeEntry] | None:
        """A node for each member of a gang such that all would fit the empty cluster."""
        request = lease.request
        needs = tuple(member.resources for member in lease.members)
        key = (needs, request.labels, request.node)
        if not open_only and key in self._packings:
            return self._packings[key]
        builds = self._matching(request.labels, request.node).values()
        plan = _pack(needs, [[node for node in alike if not open_only or node.entry] for alike in builds])
        if not open_only:
            if len(self._packings) > 1000:
                self._packings.clear()
            self._packings[key] = plan
        return plan

    def misshapen(self, need: Resources, labels: Labels, node: str) -> AnyReason | None:
        """Whether it asks for a unit and a part of another, of a type that has named units wherever it could run."""
        rooms = [nodes[0].room for nodes in self._matching(labels, node).values()]
        for kind, amount in need.items():
            having = [room for room in rooms if kind in room.capacity]
            if having and all(room.splits_a_unit({kind: amount}) for room in having):
                problem = (
                    f"{kind} has named units: ask for whole ones or for less than 1, not {as_number(kind, amount)}"
                )
                return reasons.BadRequest(problem)
        return None

    def impossible(self, ask: AskEntry) -> AnyReason | None:
        """Why it could not start even if nothing else ran."""
        lease = ask.lease
        need = lease.total if lease else ask.resources
        for quota in ask.app.limits:
            assert quota.max is not None
            if kind := over_limit(need, quota.max):
                figures = quota.path, kind, as_number(kind, need[kind]), as_number(kind, quota.max[kind])
                if isinstance(quota, Account):
                    return reasons.ExceedsLimit(quota.who, *figures)
                return reasons.ExceedsQueueMax(*figures)
        labels, node = (lease.request.labels, lease.request.node) if lease else ((), ask.spec.required_node)
        for member in lease.members if lease else (ask,):
            if not self.of(member.resources, labels, node).nodes:
                return self._too_large(member.resources, labels, node)
        if lease and len(lease.members) > 1 and self.packing(lease) is None:
            return reasons.NoNodeHasAll()
        return None

    def _too_large(self, need: Resources, labels: Labels, node: str) -> AnyReason:
        if not self._nodes.by_id:
            return reasons.NoNodes()
        if not (builds := self._matching(labels, node)):
            return reasons.NoNodeMatches()
        for kind, amount in need.items():
            if not any(kind in capacity for capacity, _ in self._matching((), "")):
                return reasons.NoSuchResource(kind)
            if amount > (largest := max(capacity.get(kind, 0) for capacity, _ in builds)):
                return reasons.ExceedsNodes(kind, as_number(kind, amount), as_number(kind, largest))
        return self.misshapen(need, labels, node) or reasons.NoNodeHasAll()


def _pack(needs: Sequence[Resources], builds: list[list[NodeEntry]]) -> list[NodeEntry] | None:
    """First fit, backtracking for a bounded number of steps. Of equal empty nodes only one is tried."""
    nodes = [node for alike in builds for node in alike[: len(needs)]]
    rooms = [Room(node.room.capacity, node.room.units) for node in nodes]
    loads = [0] * len(nodes)
    chosen: list[tuple[int, Room]] = []
    position, steps = 0, PACKING_STEPS
    while len(chosen) < len(needs):
        need = needs[len(chosen)]
        if position == len(nodes):
            if not chosen or steps <= 0:
                return None
            steps -= len(nodes)
            position, before = chosen.pop()
            rooms[position] = before
            loads[position] -= 1
            position += 1
            continue
        room, previous = rooms[position], rooms[position - 1]
        repeats = position and not loads[position] and not loads[position - 1]
        if (repeats and (room.capacity, room.units) == (previous.capacity, previous.units)) or not room.fits(need):
            position += 1
            continue
        chosen.append((position, room.copy()))
        room.take(need)
        loads[position] += 1
        if len(chosen) < len(needs) and needs[len(chosen)] != need:  # An equal member need not look further back.
            position = 0
    return [nodes[position] for position, _ in chosen]
