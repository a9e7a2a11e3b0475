"""One control plane for the whole run. Each test gets a namespace of its own and leaves the cluster empty."""

from __future__ import annotations

import pytest

from tests.kubernetes.cluster import Cluster
from tests.kubernetes.control_plane import ControlPlane


@pytest.fixture(scope="session")
def plane(tmp_path_factory):
    with ControlPlane.running(tmp_path_factory.mktemp("control-plane")) as plane:
        yield plane


@pytest.fixture
def cluster(plane):
    cluster = Cluster(plane)
    try:
        yield cluster
    finally:
        cluster.clean_up()
