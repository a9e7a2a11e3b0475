"""Queue properties: what each means, and which of them a child inherits."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Final, Literal, NamedTuple

from msgspec import Struct

from apportion.core.quantities import parse_duration, parse_unsigned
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


class Property(NamedTuple):
    field: str
    parse: Callable[[str], Any]
    """Gives `None` for a bad value."""
    expected: str


def _any_case(**meanings: object) -> Callable[[str], object]:
    return lambda text: meanings.get(text.lower())


def _int32(text: str) -> int | None:
    size = parse_unsigned(text[1:] if text.startswith(("+", "-")) else text)
    if size is None:
        return None
    number = -size if text.startswith("-") else size
    return number if -(2**31) <= number < 2**31 else None


_DURATION: Final = "a duration above zero, such as 30s or 1m30s"
_COUNT: Final = "a whole number"

PROPERTIES: Final = {
    "application.sort.policy": Property("fair", {"fifo": False, "stateaware": False, "fair": True}.get, "fifo or fair"),
    "application.sort.priority": Property(
        "sort_by_priority", _any_case(enabled=True, disabled=False), "enabled or disabled"
    ),
    "priority.policy": Property("priority_fence", _any_case(default=False, fence=True), "default or fence"),
    "priority.offset": Property("priority_offset", _int32, "a 32-bit integer"),
    "preemption.policy": Property(
        "preemption", _any_case(default="default", fence="fence", disabled="disabled"), "default, fence or disabled"
    ),
    "preemption.delay": Property("preemption_delay", parse_duration, _DURATION),
    "quota.preemption.delay": Property("quota_preemption_delay", parse_duration, _DURATION),
    "application.unschedasks.backoff": Property("backoff_misses", parse_unsigned, _COUNT),
    "application.unschedasks.backoff.delay": Property("backoff_delay", parse_duration, _DURATION),
    "leases.max.waiting": Property("max_waiting", parse_unsigned, _COUNT),
    "leases.max.waiting.per.user": Property("max_waiting_per_user", parse_unsigned, _COUNT),
}

_RESET_IN_CHILDREN: Final = {"priority.policy": "default", "priority.offset": "0", "preemption.policy": "default"}
_REACH_DYNAMIC_QUEUES: Final = ("leases.max.waiting", "leases.max.waiting.per.user")


def policy_of(properties: Mapping[str, str]) -> QueuePolicy:
    """A bad value means the default, and an unknown key means nothing."""
    settings = {}
    for key, text in properties.items():
        if (known := PROPERTIES.get(key)) and (value := known.parse(text)) is not None:
            settings[known.field] = value
    return QueuePolicy(**settings)


def inherited_by_configured(parent: Mapping[str, str]) -> dict[str, str]:
    inherited = dict(parent)
    for key, default in _RESET_IN_CHILDREN.items():
        if key in parent and (key, parent[key].lower()) != ("preemption.policy", "disabled"):
            inherited[key] = default
    return inherited


def inherited_by_dynamic(parent: Mapping[str, str]) -> dict[str, str]:
    return {key: parent[key] for key in _REACH_DYNAMIC_QUEUES if key in parent}
