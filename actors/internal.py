"""The messages between actors, grouped by who receives them.

The busiest have `gc=False`. Nothing may keep one of those, since the collector could not see a cycle through it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Final

from msgspec import Struct

from apportion.actors.runtime import Address
from apportion.core.config import Config
from apportion.core.config.model import PartitionConfig
from apportion.core.lease_messages import Holder, RequestLease, Verdict
from apportion.core.messages import Ask, Request, Units
from apportion.core.queues.spec import QueueSpec
from apportion.core.reasons import AnyReason
from apportion.core.resources import Resources
from apportion.core.room import Room
from apportion.core.states import AppState
from apportion.core.views import ApplicationView, Query

ANY_RM: Final = "\0"
"""The sender of a request that the scheduler makes on the RM's behalf."""


class Message(Struct, frozen=True, tag=True):
    pass


class Neighbours(Struct, frozen=True):
    """The addresses that every actor of one partition holds."""

    name: str
    rm: Address
    partition: Address
    scheduler: Address


# To any actor


class Inspect(Message, frozen=True):
    query: Query[Any]


class Answer(Message, frozen=True):
    views: list[Any]


class Stop(Message, frozen=True):
    pass


# To the Cluster and a Partition


class Configure(Request, frozen=True):
    config: Config


class Reconfigure(Message, frozen=True):
    config: PartitionConfig


class GroupsResolved(Request, frozen=True):
    user: str
    groups: tuple[str, ...] | None


class LookupOverdue(Message, frozen=True):
    request: RequestLease


class Finished(Message, frozen=True):
    app: str
    record: ApplicationView | None


class LeaseEnded(Message, frozen=True, gc=False):
    key: str
    idle: bool


class Sweep(Message, frozen=True):
    pass


class ExpireRecords(Message, frozen=True):
    pass


# To an Application


class AlreadyRunning(Message, frozen=True):
    ask: Ask
    node: Address


class AlreadyHeld(Message, frozen=True):
    request: RequestLease
    nodes: tuple[Address, ...]


class Committed(Message, frozen=True, gc=False):
    key: str
    node: str
    address: Address
    units: Units
    replaces: str = ""


class ReplaceInPlace(Message, frozen=True, gc=False):
    key: str
    placeholder: str


class DropPlaceholder(Message, frozen=True):
    key: str


class Preempt(Message, frozen=True):
    key: str
    reason: AnyReason


class RejectAsk(Message, frozen=True):
    key: str
    reason: AnyReason


class DenyLease(Message, frozen=True):
    key: str
    verdict: Verdict
    reason: AnyReason
    holders: tuple[Holder, ...] = ()


class Reserved(Message, frozen=True):
    key: str
    node: str


class ReservationCancelled(Message, frozen=True):
    key: str
    node: str


class NodeLost(Message, frozen=True):
    node: str
    keys: tuple[str, ...]


class GraceDue(Message, frozen=True):
    pass


class PlaceholdersTimedOut(Message, frozen=True):
    pass


# To a Node


class Commit(Message, frozen=True, gc=False):
    """A proposal, which the node checks. With `replaces`, the ask takes room while that placeholder is released."""

    ask: Ask
    created: int
    owner: Address
    replaces: str = ""


class Install(Message, frozen=True, gc=False):
    """Books work without any check: what already runs there, or what takes the place of its placeholder."""

    ask: Ask
    created: int
    owner: Address
    units: Units | None = None
    recovered: bool = True


class Free(Message, frozen=True, gc=False):
    app: str
    key: str
    still_wanted: bool = False


class Resize(Message, frozen=True):
    ask: Ask


class Reserve(Message, frozen=True):
    ask: Ask
    owner: Address


class Unreserve(Message, frozen=True):
    app: str
    key: str
    cause: str


class ReportState(Message, frozen=True):
    pass


class MakeWay(Message, frozen=True):
    """An ask requires this node, so its ordinary reservations end."""

    app: str
    key: str


# To the Scheduler


class Reconfigured(Message, frozen=True):
    config: PartitionConfig
    queues: list[QueueSpec]


class QueuesPlaced(Message, frozen=True):
    queues: tuple[QueueSpec, ...]


class QueuesRemoved(Message, frozen=True):
    paths: list[str]


class AppJoined(Message, frozen=True):
    app: str
    address: Address
    queue: str
    user: str
    groups: tuple[str, ...]
    gang_total: Resources
    leases: bool


class AppMoved(Message, frozen=True, gc=False):
    app: str
    state: AppState


class AppLeft(Message, frozen=True):
    app: str


class Pending(Message, frozen=True, gc=False):
    """A new ask. If it is `placed`, a `Placed` follows."""

    ask: Ask
    created: int
    placed: bool = False


class LeasePending(Message, frozen=True, gc=False):
    request: RequestLease
    asks: tuple[Ask, ...]


class Placed(Message, frozen=True, gc=False):
    app: str
    key: str
    node: str
    units: Units
    recovered: bool


class Refused(Message, frozen=True):
    """The node turned a proposal down, so the ledger was wrong about it."""

    app: str
    key: str
    replaces: str


class NodeState(Message, frozen=True):
    node: str
    room: Room
    schedulable: bool


class Resized(Message, frozen=True):
    app: str
    key: str
    resources: Resources


class Leaving(Message, frozen=True):
    app: str
    key: str


class Revoking(Message, frozen=True):
    """A member of a gang that has lost another's node. It is on its way out, like a victim."""

    app: str
    key: str


class Returned(Message, frozen=True):
    """A replacement was called off, and the ask is pending again."""

    app: str
    key: str


class Gone(Message, frozen=True, gc=False):
    app: str
    key: str


class NodeJoined(Message, frozen=True):
    node: str
    address: Address
    room: Room
    labels: dict[str, str]
    schedulable: bool


class NodeResized(Message, frozen=True):
    node: str
    capacity: Resources
    units: Units


class NodeOpened(Message, frozen=True):
    node: str
    schedulable: bool


class NodeOccupied(Message, frozen=True):
    """Foreign work has arrived, or has left."""

    node: str
    resources: Resources
    units: Units
    arrived: bool


class NodeLeft(Message, frozen=True):
    node: str


class Cycle(Message, frozen=True):
    pass


class Due(Message, frozen=True):
    """One of the Scheduler's own deadlines, by name."""

    alarm: str


class Continue(Message, frozen=True):
    """A long job, which yields whenever it may be interrupted."""

    job: Iterator[None]


class Annotate(Message, frozen=True):
    """A view on its way to the RM, which the Scheduler completes from the ledger."""

    view: Any
