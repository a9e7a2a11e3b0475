"""Binds the same pending pods with apportion and with kube-scheduler, in turns, against one real API server.

    tests/kubernetes/install.sh .tools/kubernetes
    python -m benchmarks.bind_pods

Exits with 1 if apportion's median rate is the lower.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tests.kubernetes import manifests
from tests.kubernetes.control_plane import ControlPlane, Process, path_of

POD_CORES = 1
NODE_CORES = 8
# Events are not parsed, because the watcher shares the processors with what it measures.
EVENT = re.compile(r'"name":"(pod-\d+)".*?"resourceVersion":"(\d+)"')


class Run(NamedTuple):
    per_second: float
    """From the first binding to the last, as a watch sees them."""
    since_launch: float
    events: int


def in_parallel(work: Callable[[int], object], indices: Iterable[int]) -> None:
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, indices))


def watch_bindings(plane: ControlPlane, namespace: str, version: str, instants: dict[str, float], pods: int) -> str:
    """Notes when each pod is first seen bound, and returns the version to resume from."""
    query = {"watch": "true", "resourceVersion": version, "timeoutSeconds": 30}
    with plane.http.stream("GET", path_of("pods", namespace), params=query) as watch:
        for line in watch.raise_for_status().iter_lines():
            if not (event := EVENT.search(line)):
                sys.exit(f"the watch has failed: {line}")
            name, version = event.groups()
            if '"nodeName":"' in line:
                instants.setdefault(name, time.perf_counter())
                if len(instants) == pods:
                    break
    return version


def run_once(plane: ControlPlane, namespace: str, scheduler: str, launch: Callable[[], Process], pods: int) -> Run:
    plane.create("namespaces", {"metadata": {"name": namespace}})

    def create(index: int) -> None:
        pod = manifests.pod(f"pod-{index}", str(POD_CORES), app=f"{namespace}-{index % 30}", schedulerName=scheduler)
        plane.create("pods", pod, namespace)

    in_parallel(create, range(pods))
    version = plane.call("GET", path_of("pods", namespace), limit=1)["metadata"]["resourceVersion"]
    instants: dict[str, float] = {}
    launched = time.perf_counter()
    with launch() as process:
        while len(instants) < pods:  # Under load the server ends a watch.
            process.check_alive()
            version = watch_bindings(plane, namespace, version, instants, pods)
    load = Counter(pod["spec"].get("nodeName") for pod in plane.list("pods", namespace))
    if None in load or max(load.values()) * POD_CORES > NODE_CORES:
        sys.exit(f"{scheduler}: a pod is unbound, or a node is overbooked")
    events = len(plane.list("events", namespace))
    in_parallel(lambda index: plane.delete("pods", f"pod-{index}", namespace), range(pods))
    first, last = min(instants.values()), max(instants.values())
    return Run((pods - 1) / (last - first), last - launched, events)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, default=500)
    parser.add_argument("--pods", type=int, default=3000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if not 2 <= options.pods <= options.nodes * NODE_CORES // POD_CORES or options.rounds < 1:
        parser.error(f"give a round or more, and from 2 pods to {NODE_CORES // POD_CORES} for each node")

    with tempfile.TemporaryDirectory() as directory, ControlPlane.running(Path(directory)) as plane:
        in_parallel(lambda n: plane.create("nodes", manifests.node(f"node-{n}", str(NODE_CORES))), range(options.nodes))
        sides = [
            ("apportion", "yunikorn", plane.apportion),
            ("kube-scheduler", "default-scheduler", plane.kube_scheduler),
        ]
        rates: dict[str, list[float]] = {name: [] for name, _, _ in sides}
        for number in range(options.rounds):
            for name, scheduler, launch in reversed(sides) if number % 2 else sides:
                run = run_once(plane, f"{name}-{number}", scheduler, launch, options.pods)
                rates[name].append(run.per_second)
                print(
                    f"{name:15} {run.per_second:5.0f} pods/s, done {run.since_launch:4.1f} s after launch, "
                    f"{run.events} events written by then",
                    file=sys.stderr,
                )
    medians = {name: round(statistics.median(each)) for name, each in rates.items()}
    print(json.dumps({**vars(options), "cores": os.cpu_count(), "median_pods_per_second": medians}))
    sys.exit(medians["apportion"] < medians["kube-scheduler"])


if __name__ == "__main__":
    main()
