"""The part of the protocol that leases use. Durations are seconds."""

from __future__ import annotations

from typing import Literal, TypeAlias

from msgspec import Struct

from apportion.core.messages import Reply, Request, Units
from apportion.core.reasons import AnyReason
from apportion.core.resources import Number, Resources

Labels: TypeAlias = tuple[tuple[str, frozenset[str]], ...]
"""For each label, in order of name, the values that will do."""

Verdict: TypeAlias = Literal["invalid", "forbidden", "impossible", "overloaded", "timeout"]


class Placement(Struct, frozen=True):
    node: str
    units: Units = {}


class RequestLease(Request, frozen=True):
    """One lease, or a gang of them. Answered once, by `LeaseGranted` or `LeaseDenied`, unless it is released first.

    With `held`, one for each member, the work already runs there.
    """

    key: str
    members: tuple[Resources, ...]
    name: str = ""
    queue: str = ""
    user: str = "anonymous"
    groups: tuple[str, ...] = ()
    priority: int = 0
    timeout: float | None = None
    labels: Labels = ()
    node: str = ""
    preemptible: bool = True
    duration: float | None = None
    await_capacity: bool = False
    held: tuple[Placement, ...] = ()


class ReleaseLease(Request, frozen=True):
    """Withdraws or frees the whole request, or frees one member of a granted gang. An unknown key is ignored."""

    key: str
    member: int | None = None
    reason: AnyReason | None = None
    """For the event, where it is not the holder who releases."""


class HoldGrants(Request, frozen=True):
    """Nothing new is granted for this long, while holders report what they have. It replaces an earlier hold."""

    seconds: float


class LimitWaiting(Request, frozen=True):
    """A lease that would have to wait while this many do is denied. Until it is sent, the limit is 100,000."""

    most: int


class LeaseGranted(Reply, frozen=True):
    key: str
    queue: str
    placements: tuple[Placement, ...]
    waited: float


class Holder(Struct, frozen=True):
    """A lease that has some of what a denied one lacked."""

    name: str
    user: str
    queue: str
    resources: dict[str, Number]


class LeaseDenied(Reply, frozen=True):
    """The key is forgotten."""

    key: str
    verdict: Verdict
    reason: AnyReason
    waited: float = 0
    holders: tuple[Holder, ...] = ()


class LeaseRevoked(Reply, frozen=True):
    """Sent once for the whole request. The holder still has to release it."""

    key: str
    reason: AnyReason
