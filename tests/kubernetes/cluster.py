"""What one test does to the cluster, and sees of it and of the scheduler."""

from __future__ import annotations

import re
import secrets
from collections import Counter

import httpx

from tests.kubernetes import manifests
from tests.kubernetes.control_plane import OWN_NAMESPACE, ControlPlane, Process, eventually


class Cluster:
    def __init__(self, plane: ControlPlane) -> None:
        self.plane = plane
        self.processes: list[Process] = []
        self._namespaces: list[str] = []
        self.namespace = self.new_namespace()

    def new_namespace(self, **metadata) -> str:
        name = f"test-{secrets.token_hex(4)}"
        self.plane.create("namespaces", {"metadata": {"name": name, **metadata}})
        self._namespaces.append(name)
        return name

    def own(self, process: Process) -> Process:
        self.processes.append(process)
        return process

    def start(self, *options: str, queues: str | None = None) -> Process:
        if queues is not None:
            self.plane.configure({"queues.yaml": queues})
        scheduler = self.scheduler = self.own(self.plane.apportion(*options))
        serving = eventually(lambda: scheduler.check_alive() and re.search(r"http://127.0.0.1:\d+", scheduler.output()))
        self.url = serving.group()
        return scheduler

    def clean_up(self) -> None:
        for process in self.processes:
            process.kill()
        for namespace in self._namespaces:
            self.plane.delete("pods", namespace=namespace)
            self.plane.delete("persistentvolumeclaims", namespace=namespace)
        self.plane.delete("configmaps", namespace=OWN_NAMESPACE)
        for plural in ("nodes", "persistentvolumes", "storageclasses"):
            self.plane.delete(plural)
        for process in self.processes:
            if "apportion" in process.log.name:
                print(process.output()[-5000:])
                assert "Traceback" not in process.output()

    def add_nodes(self, *names: str, **fields) -> None:
        for name in names:
            self.plane.create("nodes", manifests.node(name, **fields))

    def add_pod(self, name: str, *arguments, namespace: str = "", **fields):
        return self.plane.create("pods", manifests.pod(name, *arguments, **fields), namespace or self.namespace)

    def add_claim(self, name: str, *arguments, **fields):
        return self.plane.create("persistentvolumeclaims", manifests.claim(name, *arguments, **fields), self.namespace)

    def pod(self, name: str, namespace: str = ""):
        return self.plane.get("pods", name, namespace or self.namespace)

    def remove(self, name: str) -> None:
        self.plane.delete("pods", name, self.namespace)

    def placements(self, namespace: str = "") -> dict[str, str | None]:
        pods = self.plane.list("pods", namespace or self.namespace)
        return {pod["metadata"]["name"]: pod["spec"].get("nodeName") for pod in pods}

    def bound(self, prefix: str = "", namespace: str = "") -> dict[str, str]:
        return {name: node for name, node in self.placements(namespace).items() if node and name.startswith(prefix)}

    def load(self) -> Counter[str]:
        return Counter(self.bound().values())

    def await_node(self, name: str, namespace: str = "") -> str:
        return eventually(lambda: self.pod(name, namespace)["spec"].get("nodeName"), f"{name} is bound")

    def await_failure(self, name: str):
        return eventually(lambda: (status := self.pod(name)["status"])["phase"] == "Failed" and status, f"{name} fails")

    def await_unschedulable(self, name: str):
        def condition():
            pod = self.pod(name)
            assert "nodeName" not in pod["spec"], f"{name} was bound"
            return next(
                (each for each in pod["status"].get("conditions", ()) if each["reason"] == "Unschedulable"), None
            )

        return eventually(condition, f"{name} is unschedulable")

    def events(self, name: str, reason: str, namespace: str = ""):
        return self.plane.list(
            "events", namespace or self.namespace, fieldSelector=f"regarding.name={name},reason={reason}"
        )

    def await_event(self, name: str, reason: str, action: str = "", namespace: str = ""):
        def found():
            return next((each for each in self.events(name, reason, namespace) if action in ("", each["action"])), None)

        return eventually(found, f"{name} has the event {reason} {action}")

    def rest(self, path: str):
        response = httpx.get(
            f"{self.url}/ws/v1/{path}", headers={"Accept": "application/json"}, trust_env=False, timeout=60
        )
        return response.raise_for_status().json()

    def nodes(self):
        return {node["nodeID"]: node for node in self.rest("partition/default/nodes") or ()}

    def allocations(self) -> dict[str, str]:
        """The node that the scheduler's books give each pod."""
        return {
            allocation["allocationTags"]["kubernetes.io/meta/podName"]: name
            for name, node in self.nodes().items()
            for allocation in node.get("allocations") or ()
        }

    def await_agreement(self) -> None:
        """The scheduler's books hold exactly the bound pods, and are consistent."""
        eventually(lambda: self.allocations() == self.bound(), "the scheduler and the API server agree")
        failed = [check for check in self.rest("scheduler/healthcheck")["HealthChecks"] if not check["Succeeded"]]
        assert [check for check in failed if check["Name"] != "Scheduling errors"] == []
