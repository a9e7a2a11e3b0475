import httpx
import pytest

from apportion.adapters.fake_rm import FakeRM
from apportion.adapters.http.app import build_app
from apportion.adapters.http.site import Site


@pytest.fixture
async def client_of():
    """Makes a client that calls an application in process."""
    clients = []

    def make(app):
        clients.append(httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost"))
        return clients[-1]

    yield make
    for client in clients:
        await client.aclose()


@pytest.fixture
def site():
    return Site()


@pytest.fixture
def app(site):
    return build_app(site, token=None, leases=None)


@pytest.fixture
def client(client_of, app):
    return client_of(app)


@pytest.fixture
def start(site):
    """Starts a fake RM that the site shows, with these children of root."""

    def start(queues="[{name: a}]", **options):
        config = f"partitions: [{{name: default, queues: [{{name: root, submitacl: '*', queues: {queues}}}]}}]"
        fake = FakeRM(config, listener=site.note, **options)
        site.show(fake.system)
        return fake

    return start
