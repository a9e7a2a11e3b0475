"""Predicates that a test can script."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Literal

from apportion.core.messages import Phase, Refusal


class Permissive:
    """Everything passes at once, and nothing is recorded."""

    def pre_filter(self, app: str, key: str) -> Collection[str]:
        return ()

    def filter(self, app: str, key: str, node: str, phase: Phase, without: Sequence[tuple[str, str]]) -> None:
        return None


class MockPredicates:
    """Everything passes until a switch is set. Send `PredicatesChanged` after changing one, as a real RM would.

    `fail_pre_filter` and `fail_filter` fail those checks for every ask. `failing` gives the phase in which a node fails
    the filter. `feasible` gives the nodes that the pre-filter returns for an ask's key, and `only_nodes` the nodes on
    which the filter passes for it. `pre_filter_calls` lists each call's key, and `filter_calls` its (key, node, phase).
    """

    def __init__(self) -> None:
        self.fail_pre_filter = False
        self.fail_filter = False
        self.failing: dict[str, Literal["allocate", "reserve", "both"]] = {}
        self.feasible: dict[str, Collection[str]] = {}
        self.only_nodes: dict[str, Collection[str]] = {}
        self.pre_filter_calls: list[str] = []
        self.filter_calls: list[tuple[str, str, Phase]] = []

    def pre_filter(self, app: str, key: str) -> Collection[str] | Refusal:
        self.pre_filter_calls.append(key)
        return Refusal("the pre-filter is set to fail") if self.fail_pre_filter else self.feasible.get(key, ())

    def filter(self, app: str, key: str, node: str, phase: Phase, without: Sequence[tuple[str, str]]) -> Refusal | None:
        self.filter_calls.append((key, node, phase))
        if self.fail_pre_filter or (self.feasible.get(key) and node not in self.feasible[key]):
            return Refusal("the node is not feasible")
        if (
            self.fail_filter
            or (node in self.failing and self.failing[node] in (phase, "both"))
            or (key in self.only_nodes and node not in self.only_nodes[key])
        ):
            return Refusal("the filter is set to fail", feasible=True)
        return None
