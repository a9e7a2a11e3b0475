"""The ConfigMaps, and how the command starts and stops."""

from __future__ import annotations

import base64
import gzip

import pytest

from tests.kubernetes.control_plane import eventually

pytestmark = pytest.mark.kubernetes


def queues(cores):
    return f"""
partitions:
  - name: default
    queues:
      - {{name: root, submitacl: "*", queues: [{{name: default, resources: {{max: {{vcore: {cores}}}}}}}]}}
"""


def test_queues_are_reloaded_and_a_bad_update_changes_nothing(cluster):
    cluster.add_nodes("n1")
    cluster.plane.configure({"queues.yaml": queues(1), "service.clusterId": "east"}, "yunikorn-defaults")
    scheduler = cluster.start()
    for name in ("first", "second", "third"):
        cluster.add_pod(name)
    cluster.await_node("first")
    assert cluster.rest("partitions")[0]["clusterId"] == "east"

    cluster.plane.configure({"queues.yaml": "partitions: [", "colour": "red"})
    eventually(lambda: "the old settings stay" in scheduler.output())
    assert "colour" not in cluster.rest("config")["Extra"]
    assert list(cluster.bound()) == ["first"]

    zipped = base64.b64encode(gzip.compress(queues(2).encode())).decode()
    cluster.plane.configure({"colour": "blue"}, binaryData={"queues.yaml.gz": zipped})
    cluster.await_node("second")
    assert cluster.rest("config")["Extra"]["colour"] == "blue"
    assert cluster.placements()["third"] is None

    scheduler.child.terminate()
    assert scheduler.child.wait(60) == 0


def test_a_start_that_cannot_work_says_why(cluster):
    def last_words(**options):
        process = cluster.own(cluster.plane.apportion(**options))
        assert process.child.wait(60) == 2
        return process.output()

    assert "Unauthorized" in last_words(kubeconfig=cluster.plane.write_kubeconfig("stranger", "unknown"))
    cluster.plane.configure({"queues.yaml": "partitions:\n  - name: default\n    quues: []"})
    assert "queues.yaml, line 3" in last_words()
