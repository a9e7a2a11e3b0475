"""What a queue is at this moment: its settings, with inheritance, templates and tags applied."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from apportion.core.config.model import Limit
from apportion.core.resources import Resources
from apportion.core.time import SECOND


class QueuePolicy(Struct, frozen=True, kw_only=True):
    """A queue's properties, parsed. Durations are nanoseconds."""

    fair: bool = False
    sort_by_priority: bool = True
    priority_fence: bool = False
    priority_offset: int = 0
    preemption: Literal["default", "fence", "disabled"] = "default"
    preemption_delay: int = 30 * SECOND
    quota_preemption_delay: int = 0
    backoff_misses: int = 0
    backoff_delay: int = 30 * SECOND
    max_waiting: int | None = None
    max_waiting_per_user: int | None = None


class QueueSpec(Struct, frozen=True, kw_only=True):
    path: str
    parent: str | None
    is_leaf: bool
    configured: bool
    draining: bool = False
    guaranteed: Resources | None = None
    """`None` unless some amount is above zero; so is `max`. Explicit zeros beside it are kept."""
    max: Resources | None = None
    max_applications: int = 0
    limits: tuple[Limit, ...] = ()
    properties: dict[str, str] = {}
    """As an operator sees them, inherited ones included."""
    policy: QueuePolicy = QueuePolicy()
