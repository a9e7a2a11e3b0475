"""The ledger's record of each queue, account, application, ask, lease and node. `Ledger` keeps them consistent."""

from __future__ import annotations

from math import inf
from typing import TYPE_CHECKING, Final, Literal, TypeAlias

from apportion.core.lease_messages import Labels, RequestLease
from apportion.core.ledger.parking import Gate
from apportion.core.ledger.ranking import Key, Priorities, Ranking
from apportion.core.messages import Ask
from apportion.core.queues.spec import QueueSpec
from apportion.core.resources import Amounts, Resources, Tally, total
from apportion.core.room import NO_UNITS, Room
from apportion.core.states import AppState
from apportion.core.time import SECOND

if TYPE_CHECKING:
    from apportion.core.ledger.backlog import Kind, Line

STAGES: Final = 5
FIRST_PATIENCE: Final = 60 * SECOND
NO_NODES: Final[frozenset[NodeEntry]] = frozenset()

Weights: TypeAlias = tuple[tuple[tuple[str, int, float], ...], float]
"""For a node's score: each type with its capacity and weight, and the sum of the weights."""


class Quota:
    """A bound on resources and on running applications: a queue's, or a user's or group's on one queue."""

    __slots__ = ("claims", "gate", "max", "max_apps", "path", "running", "slot_gate", "starting", "used", "who")

    def __init__(self, who: Literal["queue", "user", "group"], path: str) -> None:
        self.who = who
        self.path = path
        self.max: Amounts | None = None
        self.max_apps = 0
        self.used: Tally = {}
        self.running = 0
        self.starting = 0
        self.gate: Gate = {}
        self.slot_gate: Gate = {}
        self.claims: dict[Claim, Resources] = {}


class Account(Quota):
    """Kept only where a limit applies."""

    __slots__ = ("members", "name")
    who: Literal["user", "group"]

    def __init__(self, who: Literal["user", "group"], name: str, path: str) -> None:
        super().__init__(who, path)
        self.name = name
        self.members = 0


class QueueEntry(Quota):
    __slots__ = (
        "apps", "bounds", "children", "floors", "guarantor", "key", "limits", "lineage", "over_since", "parent",
        "pending", "pending_up", "preempting", "priorities", "priority", "promised", "ready", "scale",
        "shifts_priority", "spec", "stages", "turn", "used_up", "waiting", "waiting_by_user",
    )  # fmt: skip

    def __init__(self, spec: QueueSpec, parent: QueueEntry | None) -> None:
        super().__init__("queue", spec.path)
        self.spec = spec
        self.parent = parent
        self.lineage: tuple[QueueEntry, ...] = (self, *parent.lineage) if parent else (self,)
        """Itself, then its ancestors up to root."""
        self.children: dict[str, QueueEntry] = {}
        self.apps: dict[AppEntry, None] = {}
        self.pending: Tally = {}
        """Empty at root, which has no rival to be ordered against. Reports use `all_pending`."""
        self.pending_up: tuple[Tally, ...] = (self.pending, *parent.pending_up) if parent else ()
        self.used_up: tuple[Tally, ...] = (self.used, *parent.used_up) if parent else (self.used,)
        self.limits: tuple[Quota, ...] = ()
        """Those of its lineage with a maximum, without root."""
        self.bounds: tuple[Quota, ...] = ()
        """Those, and then root."""
        self.preempting: Tally = {}
        self.promised: Tally = {}
        """Pending asks that have caused a preemption."""
        self.floors: dict[str, float] = {}
        """Its guarantee. Like `scale` it is in floats, because dividing large integers exactly is slow."""
        self.scale: dict[str, float] = {}
        """What usage is measured against, for the types where that is not the cluster."""
        self.guarantor: QueueEntry | None = None
        """The nearest queue of its lineage with a guarantee."""
        self.priorities = Priorities()
        self.priority: int | None = None
        self.shifts_priority = False
        self.turn = 0
        self.key: Key = ()
        self.ready: list[list[Key]] = [[] for _ in range(STAGES)]
        """For each pass, sorted: the first line of each lane and the key of each child with something worth trying."""
        self.stages: list[int] = []
        """The passes for which it stands in its parent's `ready`."""
        self.over_since: int | None = None
        self.waiting = 0
        self.waiting_by_user: dict[str, int] = {}

    def all_pending(self) -> Resources:
        return Resources(self.pending) if self.parent else total(child.pending for child in self.children.values())


class TaskGroup:
    __slots__ = ("members", "placeholders", "replaceable")

    def __init__(self) -> None:
        self.placeholders = 0
        """Pending or placed."""
        self.replaceable: Ranking[AskEntry] = Ranking()
        self.members: dict[AskEntry, None] = {}
        """Pending real asks."""

    def offer(self, placeholder: AskEntry) -> None:
        """The oldest is replaced first, whatever its priority."""
        self.replaceable.put((*placeholder.order[1:], placeholder))


class Tenant:
    """One user's leases in one leaf. They have one share, though each set of groups has its own application."""

    __slots__ = ("apps", "turn", "used")

    def __init__(self) -> None:
        self.apps: dict[AppEntry, None] = {}
        self.used: Tally = {}
        self.turn = 0


class AppEntry:
    __slots__ = (
        "accounts", "asks", "backoff_until", "bounds", "charged", "counted", "gang_total", "gate", "group", "groups",
        "id", "key", "leases", "limits", "lines", "needs_slot", "placeholders", "priorities", "priority", "queue",
        "real", "reserved_placeholders", "serial", "starting", "state", "submitted", "task_groups", "tenant", "usage",
        "user",
    )  # fmt: skip

    def __init__(
        self, app: str, queue: QueueEntry, user: str, groups: tuple[str, ...], gang_total: Resources, leases: bool
    ) -> None:
        self.id = app
        self.queue = queue
        self.user = user
        self.groups = groups
        self.gang_total = gang_total
        self.leases = leases
        self.submitted = 0
        self.serial = 0
        self.state = AppState.NEW
        self.group: str | None = None
        self.accounts: tuple[Account, ...] = ()
        self.charged: tuple[Quota, ...] = queue.lineage
        self.usage: tuple[Tally, ...] = ()
        """What each of those has in use, and its tenant."""
        self.limits: tuple[Quota, ...] = ()
        """The quotas with a maximum: accounts first, then from the leaf up, without root."""
        self.bounds: tuple[Quota, ...] = ()
        """Those, and then root."""
        self.needs_slot = False
        self.starting = False
        self.counted = False
        """Whether it counts as running for its user and group."""
        self.asks: dict[str, AskEntry] = {}
        self.real: Tally = {}
        self.placeholders: Tally = {}
        self.reserved_placeholders = 0
        self.task_groups: dict[str, TaskGroup] = {}
        self.priorities = Priorities()
        self.priority: int | None = None
        self.tenant: Tenant | None = None
        """Set for an application of leases in a fair queue."""
        self.key: Key = ()
        self.lines: dict[Kind, Line] = {}
        self.gate: Gate = {}
        self.backoff_until = 0


class AskEntry:
    """Pending, or allocated, or neither while it replaces a placeholder; then it has a node only if that is another."""

    __slots__ = (
        "allocated", "app", "asker", "attempted", "created", "failed_at", "lease", "leaving", "lines", "log", "marked",
        "next_attempt", "node", "order", "over_quota", "pending", "promised", "refusal", "reported", "reserved",
        "reserved_at", "resources", "spec", "units", "victims", "warned_at",
    )  # fmt: skip

    def __init__(self, spec: Ask, app: AppEntry, created: int, serial: int) -> None:
        self.spec = spec
        self.app = app
        self.resources = spec.resources
        self.created = created
        self.order: Key = (-spec.priority, created, serial)
        self.lease: LeaseEntry | None = None
        self.lines: tuple[Line, ...] = ()
        self.pending = self.allocated = self.leaving = self.marked = self.promised = False
        self.attempted = self.reported = False
        self.node: NodeEntry | None = None
        self.units = NO_UNITS
        self.reserved: NodeEntry | None = None
        self.reserved_at = 0
        self.refusal: str | None = None
        """What a predicate said at its last try. Such an ask fails for its own reasons, so it is parked alone."""
        self.failed_at: int | None = None
        self.next_attempt: int | None = 0
        """When it may try to preempt. `None` after a failure, until something changes."""
        self.victims = 0
        self.asker: AskEntry | None = None
        self.log: dict[str, tuple[int, int]] | None = None
        self.over_quota: str | None = None
        self.warned_at: int | None = None

    def note(self, message: str, now: int) -> None:
        log = self.log = self.log or {}
        log[message] = (log.pop(message, (0, 0))[0] + 1, now)
        if len(log) > 16:  # A predicate's text may be different each time.
            del log[next(iter(log))]


class LeaseEntry:
    """One request, whose members start together. Only the first member stands in the backlog."""

    __slots__ = (
        "admitted", "claim", "exact", "members", "patience", "pinned", "plan", "priority", "progress",
        "request", "started", "total", "tried_nodes", "urgent",
    )  # fmt: skip

    def __init__(self, request: RequestLease, members: list[AskEntry]) -> None:
        self.request = request
        self.members = members
        """Largest first."""
        self.total = members[0].resources if len(members) == 1 else total(each.resources for each in members)
        self.priority = 0
        """As seen from root, through every offset and fence."""
        self.admitted = False
        """Whether it counts against the limits on waiting."""
        self.exact = len(members) > 1 and any(len(each.resources) != len(self.total) for each in members)
        """Whether it waits with its exact shape, and not with all leases of the same types."""
        self.claim: Claim | None = None
        self.pinned = 0
        """Its place among the leases that stay ahead, if it is one of them."""
        self.urgent = False
        self.plan: list[NodeEntry] | None = None
        """The node that each member claims."""
        self.progress: dict[NodeEntry, int] = {}
        """For each claimed node where something is lacking: when it was claimed, or last freed some of that."""
        self.patience = FIRST_PATIENCE
        self.tried_nodes = NO_NODES
        """Those that its claim has moved on from."""
        self.started = 0


class Claim:
    __slots__ = ("expected", "forecast", "gate", "holds", "lacking", "lease", "needs_a_start", "parts", "shape")

    def __init__(self, lease: LeaseEntry, holds: dict[Place, Resources], shape: Key | None) -> None:
        self.lease = lease
        self.holds = holds
        self.shape = shape
        """Set for a claim on nodes, which leases of the same shape in its leaf do not repeat."""
        self.parts: dict[Place, list[Resources]] = {}
        """For a gang: the members on each node."""
        self.lacking: dict[Place, list[str]] = {}
        self.gate: Gate = {}
        self.forecast: tuple[Key, float, dict[Place, Room]] | None = None
        self.expected = inf
        """The earliest start by which a lease has been kept from passing it."""
        self.needs_a_start = False
        """Whether one has been kept from passing it because it has none."""


class NodeEntry:
    __slots__ = (
        "allocations", "claims", "entry", "gate", "id", "labels", "removed", "reservations", "room", "schedulable",
        "weights",
    )  # fmt: skip

    def __init__(self, node: str, room: Room, labels: dict[str, str], schedulable: bool) -> None:
        self.id = node
        self.room = room
        self.labels = labels
        self.schedulable = schedulable
        self.removed = False
        self.allocations: dict[AskEntry, None] = {}
        self.reservations: dict[AskEntry, None] = {}
        self.claims: dict[Claim, Resources] = {}
        self.gate: Gate = {}
        self.weights: Weights = ((), 0)
        self.entry: tuple[float, str, NodeEntry] | None = None
        """Its place in the node order. A drained or reserved node has none."""

    def matches(self, labels: Labels) -> bool:
        return all(self.labels.get(name) in values for name, values in labels)


Place: TypeAlias = NodeEntry | Quota
