"""A real etcd and kube-apiserver on loopback, and the programs that the tests and the benchmark run against them."""

from __future__ import annotations

import json
import os
import secrets
import socket
import ssl
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import yaml

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = Path(os.environ.get("APPORTION_KUBERNETES_BIN", ROOT / ".tools/kubernetes/bin"))
OWN_NAMESPACE = "yunikorn"
PATIENCE = 90
GROUPS = {
    "clusterroles": "rbac.authorization.k8s.io",
    "clusterrolebindings": "rbac.authorization.k8s.io",
    "roles": "rbac.authorization.k8s.io",
    "rolebindings": "rbac.authorization.k8s.io",
    "deployments": "apps",
    "priorityclasses": "scheduling.k8s.io",
    "runtimeclasses": "node.k8s.io",
    "storageclasses": "storage.k8s.io",
    "events": "events.k8s.io",
}


def eventually(probe: Callable[[], object], what: str = "", patience: float = PATIENCE):
    """The first true result of `probe`."""
    deadline = time.monotonic() + patience
    while not (result := probe()):
        assert time.monotonic() < deadline, f"still not so after {patience} s: {what or probe}"
        time.sleep(0.05)
    return result


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def path_of(plural: str, namespace: str = "", name: str = "") -> str:
    group = f"/apis/{GROUPS[plural]}/v1" if plural in GROUPS else "/api/v1"
    return "/".join(filter(None, (group, namespace and f"namespaces/{namespace}", plural, name)))


class Process:
    def __init__(self, log: Path, *command: object) -> None:
        self.log = log
        environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        environment.pop("APPORTION_TOKEN", None)
        # Without cached bytecode, most of each start goes on compiling the Kubernetes client.
        environment |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(log.parent / "bytecode")}
        with log.open("wb") as output:
            self.child = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, env=environment)

    def output(self) -> str:
        return self.log.read_text()

    def check_alive(self) -> bool:
        assert self.child.poll() is None, f"{self.log.name} has exited:\n{self.output()[-3000:]}"
        return True

    def kill(self) -> None:
        self.child.kill()
        self.child.wait()

    def __enter__(self) -> Process:
        return self

    def __exit__(self, *error: object) -> None:
        self.kill()


class ControlPlane:
    """Its methods act as the cluster's administrator. The scheduler gets only what the shipped manifest grants."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._token = secrets.token_hex()
        etcd, self._peer, self._port = free_ports(3)
        self._etcd = f"http://127.0.0.1:{etcd}"
        self.url = f"https://127.0.0.1:{self._port}"
        self.certificate = directory / "certs/apiserver.crt"
        self._started = 0

    @classmethod
    @contextmanager
    def running(cls, directory: Path) -> Iterator[ControlPlane]:
        if not (PROGRAMS / "kube-apiserver").exists():
            raise FileNotFoundError(
                f"no kube-apiserver in {PROGRAMS}: run tests/kubernetes/install.sh .tools/kubernetes"
            )
        plane = cls(directory)
        (directory / "tokens.csv").write_text(f"{plane._token},admin,1,system:masters\n")
        key = ["openssl", "ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", directory / "sa.key"]
        subprocess.run(key, check=True)
        with plane._start_etcd():
            plane._launch_api_server()
            try:
                plane._await_api_server()
                plane._install()
                yield plane
            finally:
                plane.api_server.kill()

    def spawn(self, name: str, *command: object) -> Process:
        self._started += 1
        return Process(self.directory / f"{self._started}-{name}.log", *command)

    def _start_etcd(self) -> Process:
        peer = f"http://127.0.0.1:{self._peer}"
        return self.spawn(
            "etcd",
            PROGRAMS / "etcd",
            f"--data-dir={self.directory}/etcd",
            f"--listen-client-urls={self._etcd}",
            f"--advertise-client-urls={self._etcd}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        )

    def _launch_api_server(self) -> None:
        self.api_server = self.spawn(
            "kube-apiserver",
            PROGRAMS / "kube-apiserver",
            f"--etcd-servers={self._etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self._port}",
            "--endpoint-reconciler-type=none",
            f"--cert-dir={self.directory}/certs",
            f"--token-auth-file={self.directory}/tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://127.0.0.1",
            f"--service-account-key-file={self.directory}/sa.key",
            f"--service-account-signing-key-file={self.directory}/sa.key",
            "--service-cluster-ip-range=10.0.0.0/24",
            # These three wait for controllers that do not run here.
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition,StorageObjectInUseProtection",
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
            "--feature-gates=WatchList=false",  # This etcd is too old for it.
        )

    def _await_api_server(self) -> None:
        def ready() -> bool:
            self.api_server.check_alive()
            try:
                trust = ssl.create_default_context(cafile=self.certificate)
                self.http = httpx.Client(
                    base_url=self.url, verify=trust, headers=self.headers, timeout=60, trust_env=False
                )
                if self.http.get("/readyz").status_code == 200:
                    return True
            except (OSError, httpx.TransportError):
                pass
            time.sleep(0.2)
            return False

        eventually(ready, "the API server is ready")

    def restart_api_server(self) -> None:
        self.api_server.kill()
        self._launch_api_server()
        self._await_api_server()

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._token}"}

    def _install(self) -> None:
        for manifest in yaml.safe_load_all((ROOT / "deploy/apportion.yaml").read_text()):
            self.create(manifest["kind"].lower() + "s", manifest, manifest["metadata"].get("namespace", ""))
        request = {"spec": {"expirationSeconds": 7200}}
        issued = self.call("POST", path_of("serviceaccounts", OWN_NAMESPACE, "apportion/token"), request)
        self.kubeconfig = self.write_kubeconfig("apportion", issued["status"]["token"])
        self.admin_kubeconfig = self.write_kubeconfig("admin", self._token)

    def write_kubeconfig(self, name: str, token: str) -> Path:
        cluster = {"server": self.url, "certificate-authority": str(self.certificate)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": name}}],
            "current-context": "test",
        }
        path = self.directory / f"{name}.kubeconfig"
        path.write_text(json.dumps(config))
        return path

    def apportion(self, *options: object, kubeconfig: Path | None = None) -> Process:
        command = [sys.executable, "-m", "apportion.adapters.cli.main", "kubernetes", "--port=0"]
        return self.spawn("apportion", *command, f"--kubeconfig={kubeconfig or self.kubeconfig}", *options)

    def kube_scheduler(self) -> Process:
        """With its rate limit lifted."""
        config = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "leaderElection": {"leaderElect": False},
            "clientConnection": {"kubeconfig": str(self.admin_kubeconfig), "qps": 5000, "burst": 5000},
        }
        path = self.directory / "kube-scheduler.json"
        path.write_text(json.dumps(config))
        return self.spawn("kube-scheduler", PROGRAMS / "kube-scheduler", "--secure-port=0", f"--config={path}")

    def volume_controller(self) -> Process:
        return self.spawn(
            "kube-controller-manager",
            PROGRAMS / "kube-controller-manager",
            f"--kubeconfig={self.admin_kubeconfig}",
            "--secure-port=0",
            "--leader-elect=false",
            "--controllers=persistentvolume-binder-controller",
            "--pvclaimbinder-sync-period=1s",
            f"--flex-volume-plugin-dir={self.directory}/plugins",
        )

    def call(self, method: str, path: str, body: object = None, *, allow: tuple[int, ...] = (), **query: object):
        kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        content = None if body is None else json.dumps(body)
        response = self.http.request(method, path, content=content, params=query, headers={"Content-Type": kind})
        if response.status_code in allow:
            return None
        assert response.is_success, f"{method} {path}: {response.text}"
        return response.json()

    def create(self, plural: str, body: object, namespace: str = ""):
        return self.call("POST", path_of(plural, namespace), body)

    def get(self, plural: str, name: str, namespace: str = ""):
        return self.call("GET", path_of(plural, namespace, name), allow=(404,))

    def list(self, plural: str, namespace: str = "", **query: object):
        return self.call("GET", path_of(plural, namespace), **query)["items"]

    def patch(self, plural: str, name: str, body: object, namespace: str = ""):
        return self.call("PATCH", path_of(plural, namespace, name), body)

    def delete(self, plural: str, name: str = "", namespace: str = "") -> None:
        """At once, as a kubelet does when a pod has stopped. Without a name, all of them."""
        self.call("DELETE", path_of(plural, namespace, name), {"gracePeriodSeconds": 0}, allow=(404,))

    def configure(self, data: dict[str, str], name: str = "yunikorn-configs", **more: object) -> None:
        body = {"metadata": {"name": name}, "data": data, **more}
        if self.get("configmaps", name, OWN_NAMESPACE):
            self.call("PUT", path_of("configmaps", OWN_NAMESPACE, name), body)
        else:
            self.create("configmaps", body, OWN_NAMESPACE)
