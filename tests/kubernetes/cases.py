"""Placement questions for the predicates and for kube-scheduler, each with the nodes that Kubernetes allows."""

from __future__ import annotations

from dataclasses import dataclass, field
from random import Random

from tests.kubernetes.manifests import (
    HOSTNAME,
    apart,
    claim,
    container,
    expression,
    mounts,
    named,
    near,
    node,
    node_affinity,
    pod_term,
    spread,
    storage_class,
    volume,
)

ZONE = "topology.kubernetes.io/zone"
NODES = [
    node("a", labels={ZONE: "1", "rank": "1"}),
    node("b", labels={ZONE: "1", "rank": "5", "disk": "ssd"}, taints=[{"key": "soft", "effect": "PreferNoSchedule"}]),
    node("c", labels={ZONE: "2", "rank": "high", "disk": "hdd"}),
    node("d"),
    node("t", labels={ZONE: "3"}, taints=[{"key": "team", "value": "ml", "effect": "NoSchedule"}]),
    node("x", labels={ZONE: "2"}, unschedulable=True),
]


@dataclass
class Case:
    """`others` are (node, fields of a pod). With `away` among the fields, that pod is in a second namespace."""

    feasible: str | None
    pod: dict
    others: list[tuple[str, dict]] = field(default_factory=list)
    storage: list[dict] = field(default_factory=list)


def requires(*expressions):
    return {"affinity": node_affinity({"matchExpressions": list(expressions)})}


def tolerating(**toleration):
    return {"tolerations": [toleration]}


def cases(serial: int, away: str) -> dict[str, Case]:
    """`serial` keeps one use apart from all others in the same cluster. `away` names the second namespace."""
    web, db, mine = {"app": f"web{serial}"}, {"app": f"db{serial}"}, f"s{serial}"

    def listening(**port):
        return container(cpu="0", ports=[{"containerPort": 80, "hostPort": 1024 + serial, **port}])

    def port(**fields):
        return {"containers": [listening(**fields)]}

    def init_port(**fields):
        return {"initContainers": [listening() | {"name": "init", **fields}]}

    def spreading(*constraints, labels=web, **fields):
        return {"labels": labels, "topologySpreadConstraints": list(constraints), **fields}

    def bound(**fields):
        done = claim("data", volumeName=mine)
        done["metadata"]["annotations"] = {"pv.kubernetes.io/bind-completed": "yes"}
        return [done, volume(mine, **fields)]

    def local(*volumes, claims=({},), **fields):
        wanted = [claim(f"data{index or ''}", mine, **each) for index, each in enumerate(claims)]
        offered = [volume(f"{mine}-{index}", mine, **each) for index, each in enumerate(volumes)]
        return [storage_class(mine, **fields), *wanted, *offered]

    data = {"volumes": mounts("data")}
    webs = {"labels": web}
    once = bound(mode="ReadWriteOncePod")
    once[0]["spec"]["accessModes"] = ["ReadWriteOncePod"]
    return {
        "no constraint": Case("abcd", {}),
        "node selector": Case("b", {"nodeSelector": {"disk": "ssd", ZONE: "1"}}),
        "selector and affinity": Case(
            "a", {"nodeSelector": {ZONE: "1"}, **requires(expression("disk", "DoesNotExist"))}
        ),
        "In": Case("bc", requires(expression("disk", "In", "ssd", "hdd"))),
        "NotIn": Case("acd", requires(expression("disk", "NotIn", "ssd"))),
        "Exists": Case("abc", requires(expression("rank", "Exists"))),
        "Gt": Case("b", requires(expression("rank", "Gt", "1"))),
        "Lt": Case("a", requires(expression("rank", "Lt", "5"))),
        "Gt a word": Case("", requires(expression("rank", "Gt", "low"))),
        "all of a term": Case("b", requires(expression(ZONE, "In", "1"), expression("disk", "Exists"))),
        "any term, by name": Case("ad", {"affinity": named("a", "d", "t")}),
        "an empty term": Case("", {"affinity": node_affinity({})}),
        "toleration": Case("abcdt", tolerating(key="team", value="ml")),
        "toleration of any value": Case("abcdt", tolerating(key="team", operator="Exists")),
        "toleration of another value": Case("abcd", tolerating(key="team", value="web")),
        "toleration of another effect": Case("abcd", tolerating(operator="Exists", effect="NoExecute")),
        "host port": Case("bcd", port(), [("a", port())]),
        "host port, other protocol": Case("abcd", port(protocol="UDP"), [("a", port())]),
        "host port, addresses": Case(
            "ad",
            port(hostIP="10.0.0.1"),
            [("a", port(hostIP="10.0.0.2")), ("b", port(hostIP="10.0.0.1")), ("c", port())],
        ),
        "host port of a sidecar": Case("bcd", port(), [("a", init_port(restartPolicy="Always")), ("b", init_port())]),
        "affinity": Case("ab", {"affinity": near(pod_term(ZONE, web))}, [("a", webs)]),
        "affinity to nothing": Case("", {"affinity": near(pod_term(ZONE, web))}),
        "affinity to itself": Case("abc", {"labels": web, "affinity": near(pod_term(ZONE, web))}),
        "affinity to itself, with a pod in no domain": Case(
            "abc", {"labels": web, "affinity": near(pod_term(ZONE, web))}, [("d", webs)]
        ),
        "affinity needs one pod for all terms": Case(
            "c",
            {"affinity": near(pod_term(ZONE, web), pod_term(ZONE, {"tier": "1"}))},
            [("a", webs), ("b", {"labels": {"tier": "1"}}), ("c", {"labels": web | {"tier": "1"}})],
        ),
        "affinity stays in its namespace": Case(
            "", {"affinity": near(pod_term(ZONE, web))}, [("a", webs | {"away": 1})]
        ),
        "affinity in a named namespace": Case(
            "c", {"affinity": near(pod_term(ZONE, web, namespaces=[away]))}, [("a", webs), ("c", webs | {"away": 1})]
        ),
        "affinity in all namespaces": Case(
            "ac",
            {"affinity": near(pod_term(HOSTNAME, web, namespaceSelector={}))},
            [("a", webs), ("c", webs | {"away": 1})],
        ),
        "affinity in selected namespaces": Case(
            "c",
            {"affinity": near(pod_term(HOSTNAME, web, namespaceSelector={"matchLabels": {"away": "yes"}}))},
            [("a", webs), ("c", webs | {"away": 1})],
        ),
        "affinity with no selector": Case("", {"affinity": near(pod_term(ZONE, None))}, [("a", webs)]),
        "anti-affinity": Case("cd", {"affinity": apart(pod_term(ZONE, web))}, [("a", webs), ("d", webs)]),
        "anti-affinity, each term": Case(
            "bd", {"affinity": apart(pod_term(HOSTNAME, web), pod_term(ZONE, db))}, [("a", webs), ("x", {"labels": db})]
        ),
        "another's anti-affinity": Case("cd", webs, [("b", {"affinity": apart(pod_term(ZONE, web))})]),
        "another's anti-affinity, in its own namespace": Case(
            "abcd", webs, [("b", {"affinity": apart(pod_term(ZONE, web)), "away": 1})]
        ),
        "spread": Case("c", spreading(spread(ZONE, web)), [("a", webs)]),
        "spread with a skew of 2": Case("abc", spreading(spread(ZONE, web, 2)), [("a", webs)]),
        "spread counts a tainted domain": Case("", spreading(spread(ZONE, web)), [("a", webs), ("c", webs)]),
        "spread honouring taints": Case(
            "abc", spreading(spread(ZONE, web, nodeTaintsPolicy="Honor")), [("a", webs), ("c", webs)]
        ),
        "spread with too few domains": Case(
            "", spreading(spread(ZONE, web, nodeTaintsPolicy="Honor", minDomains=3)), [("a", webs), ("c", webs)]
        ),
        "spread honouring affinity": Case("ab", spreading(spread(ZONE, web), nodeSelector={ZONE: "1"}), [("a", webs)]),
        "spread ignoring affinity": Case(
            "", spreading(spread(ZONE, web, nodeAffinityPolicy="Ignore"), nodeSelector={ZONE: "1"}), [("a", webs)]
        ),
        "spread of others": Case("abc", spreading(spread(ZONE, web), labels=db), [("a", webs)]),
        "spread with an empty selector": Case("abc", spreading(spread(ZONE, {})), [("a", webs), ("a", webs)]),
        "spread stays in its namespace": Case("abc", spreading(spread(ZONE, web)), [("a", webs | {"away": 1})]),
        "spread by the pod's own value": Case(
            "abc",
            spreading(spread(ZONE, web, matchLabelKeys=["rev"]), labels=web | {"rev": "2"}),
            [("a", {"labels": web | {"rev": "1"}})],
        ),
        "spread over two keys": Case(
            "b", spreading(spread(ZONE, web, 2), spread(HOSTNAME, web)), [("a", webs), ("c", webs)]
        ),
        "soft spread": Case("abcd", spreading(spread(ZONE, web, whenUnsatisfiable="ScheduleAnyway")), [("a", webs)]),
        "bound claim": Case("bc", data, storage=bound(on=["b", "c"])),
        "bound claim in a zone": Case("cd", data, storage=bound(labels={ZONE: "2__3"})),
        "claim that binds at once": Case("", data, storage=local(mode="Immediate")),
        "claim in use by its one pod": Case("", data, [("a", data)], once),
        "waiting claim": Case("ac", data, storage=local({"on": ["a"]}, {"on": ["b"], "size": "1Mi"}, {"on": ["c"]})),
        "waiting claim with a selector": Case(
            "c",
            data,
            storage=local(
                {"on": ["a"]},
                {"on": ["b"], "labels": web, "mode": "ReadOnlyMany"},
                {"on": ["c"], "labels": web},
                {"on": ["d"], "labels": web, "volumeMode": "Block"},
                claims=[{"selector": {"matchLabels": web}}],
            ),
        ),
        "two waiting claims": Case(
            "b", {"volumes": mounts("data", "data1")}, storage=local({"on": ["a", "b"]}, {"on": ["b"]}, claims=[{}, {}])
        ),
        "claim to provision": Case(
            "ab",
            data,
            storage=local(
                provisioner="example.com/disks",
                allowedTopologies=[{"matchLabelExpressions": [{"key": ZONE, "values": ["1"]}]}],
            ),
        ),
    }


def random_case(seed: int) -> Case:
    """A mixture of the rules between pods, whose answer only kube-scheduler knows."""
    random = Random(seed)

    def labels():
        return {"app": random.choice("pq")}

    def key():
        return random.choice([ZONE, HOSTNAME, "disk"])

    others = [(random.choice("abcdtx"), {"labels": labels()}) for _ in range(random.randint(2, 5))]
    if random.random() < 0.4:
        others[0][1]["affinity"] = apart(pod_term(key(), labels()))
    pod = {"labels": labels(), "affinity": random.choice([near, apart])(pod_term(key(), labels()))}
    if random.random() < 0.7:
        policy = random.choice(["Honor", "Ignore"])
        pod["topologySpreadConstraints"] = [spread(key(), labels(), random.randint(1, 2), nodeTaintsPolicy=policy)]
    if random.random() < 0.5:
        pod |= tolerating(key="team", operator="Exists")
    return Case(None, pod, others)


def plural_of(manifest: dict) -> str:
    if "provisioner" in manifest:
        return "storageclasses"
    return "persistentvolumes" if "capacity" in manifest["spec"] else "persistentvolumeclaims"
