"""A configuration that has passed every check. Names are normalised and quantities parsed."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from apportion.core.resources import Resources


class Limit(Struct, frozen=True, kw_only=True):
    """One entry of a queue's `limits`. `"*"` among the users or groups is the wildcard."""

    description: str = ""
    users: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    max_resources: Resources | None = None
    max_applications: int = 0


class PartitionConfig(Struct, frozen=True, kw_only=True):
    name: str
    node_sort: Literal["fair", "binpacking"] = "fair"
    node_weights: dict[str, float] | None = None
    """The effective weights. `None` weighs every type that a node has equally; no file can say that."""
    preemption: bool = True
    quota_preemption: bool = False
    resolver: str = ""
