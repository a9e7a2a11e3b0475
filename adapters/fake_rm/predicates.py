"""Predicates that a test can script."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Literal

from apportion.core.messages import Phase, Refusal


class MockPredicates:
    """Everything passes until a switch is set. Send `PredicatesChanged` after changing one, as a real RM would.

    `fail_pre_filter` and `fail_filter` fail those checks for every ask. `failing` gives the phase in which a node fails
    the filter. `feasible` gives the nodes that the pre-filter returns for an ask's key, and `only_nodes` the nodes on
    which the filter passes for it. `pre_filter_calls` counts by key, and `filter_calls` by (key, node, phase).
    """

    def __init__(self) -> None:
        self.fail_pre_filter = False
        self.fail_filter = False
        self.failing: dict[str, Literal["allocate", "reserve", "both"]] = {}
        self.feasible: dict[str, Collection[str]] = {}
        self.only_nodes: dict[str, Collection[str]] = {}
        self.pre_filter_calls: Counter[str] = Counter()
        self.filter_calls: Counter[tuple[str, str, Phase]] = Counter()

    def pre_filter(self, app: str, key: str) -> Collection[str] | Refusal:
        self.pre_filter_calls[key] += 1
        return Refusal("the pre-filter is set to fail") if self.fail_pre_filter else self.feasible.get(key, ())

    def filter(self, app: str, key: str, node: str, phase: Phase, without: Sequence[tuple[str, str]]) -> Refusal | None:
        self.filter_calls[key, node, phase] += 1
        if self.fail_pre_filter or node not in (self.feasible.get(key) or (node,)):
            return Refusal("the node is not feasible")
        if (
            self.fail_filter
            or self.failing.get(node) in (phase, "both")
            or node not in self.only_nodes.get(key, (node,))
        ):
            return Refusal("the filter is set to fail", feasible=True)
        return None
