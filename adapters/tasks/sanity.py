"""The check that a pod must pass before its task leaves `New`."""

from __future__ import annotations

from msgspec import Struct

from apportion.adapters.tasks.cluster import Cluster, Failure, FailureCode, TaskSettings
from apportion.adapters.tasks.identity import conflicts_of
from apportion.adapters.tasks.pod import Pod


class Ready(Struct, frozen=True):
    warnings: tuple[str, ...] = ()


class Wait(Struct, frozen=True):
    reason: str
    claim: str = ""


def check(pod: Pod, cluster: Cluster, settings: TaskSettings) -> Ready | Wait | Failure:
    if pod.node:  # Its usage is a fact, whatever else is wrong.
        return Ready()
    # A placeholder's identity is the layer's own choice; its group's labels may name another.
    conflicts = [] if pod.placeholder else conflicts_of(pod)
    if conflicts and settings.conflicts == "reject":
        return Failure(FailureCode.INCONSISTENT_METADATA, "; ".join(map(str, conflicts)))
    if pod.hold:
        return Wait(pod.hold)
    for claim in pod.claims:
        if (state := cluster.claim_state(pod.namespace, claim)) != "present":
            return Wait(f"the volume claim {claim!r} is {state}", claim)
    return Ready(tuple(f"{conflict}; the first is used, and the rest ignored" for conflict in conflicts))
