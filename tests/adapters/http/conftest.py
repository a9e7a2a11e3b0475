import httpx
import pytest

from apportion.adapters.http.app import build_app


@pytest.fixture
async def client_of():
    """Makes a client that calls an application or a site in process."""
    clients = []

    def make(app, base_url="http://localhost"):
        app = app if callable(app) else build_app(app, token=None, leases=None)
        clients.append(httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url=base_url))
        return clients[-1]

    yield make
    for client in clients:
        await client.aclose()
