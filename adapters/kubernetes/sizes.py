"""The room that a pod takes and a node has, counted as the kubelet counts it."""

from __future__ import annotations

from apportion.adapters.kubernetes.objects import ApiPod, Container, ContainerStatus, Quantities
from apportion.adapters.tasks.values import BadValue, base_amounts
from apportion.core.quantities import MAX_INT64
from apportion.core.resources import VCORE, Resources, Tally, add


def amounts(quantities: Quantities, problems: list[str]) -> Tally:
    """In base units. A quantity that cannot be used is left out, and described in `problems`."""
    tally: Tally = {}
    for name, quantity in quantities.items():
        try:
            tally |= base_amounts({name: quantity})
        except BadValue as error:
            problems.append(str(error))
    return tally


def as_resources(tally: Tally) -> Resources:
    return Resources.from_base({kind: min(amount, MAX_INT64) for kind, amount in tally.items() if amount})


def pod_size(pod: ApiPod, problems: list[str]) -> Resources:
    spec, status = pod.spec, pod.status
    statuses = {each.name: each for each in (*status.container_statuses, *status.init_container_statuses)}
    infeasible = status.resize == "Infeasible" or any(
        condition.type == "PodResizePending" and condition.reason == "Infeasible" for condition in status.conditions
    )
    running: Tally = {}
    starting: Tally = {}
    for container in spec.init_containers:
        size = _container_size(container, statuses.get(container.name), infeasible, problems)
        add(size, running)  # So far, the sidecars listed before it.
        _raise_to(starting, size)
        if container.sidecar:
            running = size
    for container in spec.containers:
        add(running, _container_size(container, statuses.get(container.name), infeasible, problems))
    _raise_to(running, starting)
    for kind, amount in amounts(spec.resources.requests, problems).items():
        if kind in (VCORE, "memory") or kind.startswith("hugepages-"):
            running[kind] = amount
    add(running, amounts(spec.overhead, problems))
    running["pods"] = 1
    return as_resources(running)


def _container_size(
    container: Container, status: ContainerStatus | None, infeasible: bool, problems: list[str]
) -> Tally:
    if status is None:
        return amounts(container.resources.requests, problems)
    size = amounts(status.resources.requests, problems) if status.resources else {}
    if not (infeasible and status.resources):
        _raise_to(size, amounts(container.resources.requests, problems))
        _raise_to(size, amounts(status.allocated_resources, problems))
    return size


def _raise_to(tally: Tally, other: Tally) -> None:
    for kind, amount in other.items():
        tally[kind] = max(amount, tally.get(kind, 0))
