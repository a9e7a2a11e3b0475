"""Leases from a scheduler in another process."""

from __future__ import annotations

from types import TracebackType
from typing import Final, Self
from urllib.parse import urlsplit, urlunsplit

import anyio

from apportion.adapters.leases.errors import SchedulerClosed, invalid
from apportion.adapters.leases.lessor import Lessor
from apportion.adapters.leases.snapshot import Snapshot
from apportion.adapters.remote.link import Link
from apportion.adapters.remote.protocol import PATH, check_token
from apportion.adapters.remote.requests import Requests
from apportion.core.reasons import Closed

_SCHEMES: Final = {"http": "ws", "https": "wss", "ws": "ws", "wss": "wss"}


def connect(url: str, *, token: str | None = None) -> RemoteScheduler:
    """For `async with`. It gives `lease`, `acquire`, `gang` and `snapshot`, from any task, loop or thread.

    Entering raises `SchedulerClosed` if the server cannot be reached, and `Forbidden` if it refuses the token. From
    then on the client reconnects by itself. Leaving fails every waiter, revokes every holder and frees what they hold.

    Args:
        url: Where `apportion serve` listens, or where `asgi_app` is mounted: `http`, `https`, `ws` or `wss`.
        token: The server's token, if it has one.
    """
    check_token(token)
    return RemoteScheduler(_endpoint(url), token)


def _endpoint(url: str) -> str:
    try:
        parts = urlsplit(url)
        if parts.hostname and parts.port != 0 and not (parts.query or parts.fragment or "@" in parts.netloc):
            return urlunsplit((_SCHEMES[parts.scheme], parts.netloc, parts.path.rstrip("/") + PATH, "", ""))
    except (AttributeError, KeyError, TypeError, ValueError):
        pass
    raise invalid("the URL must be like http://127.0.0.1:9080 or https://host/prefix, with no user, query or fragment")


class RemoteScheduler(Lessor):
    """What `connect` gives. It may be left in another task than entered it, and entering again starts afresh."""

    def __init__(self, endpoint: str, token: str | None) -> None:
        super().__init__()
        self._endpoint = endpoint
        self._token = token
        self._link: Link | None = None

    async def __aenter__(self) -> Self:
        if self._link is not None:
            raise RuntimeError("this client is already connected")
        link = self._link = Link(self._endpoint, self._token)
        try:
            await link.start()
        except BaseException:
            await self.__aexit__(None, None, None)
            raise
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        link, self._link = self._link, None
        if link is not None:
            with anyio.CancelScope(shield=True):
                await link.stop()

    def _tickets(self) -> Requests:
        if (link := self._link) is None:
            raise SchedulerClosed(Closed())
        return link.requests

    async def snapshot(self) -> Snapshot:
        """As the server's own, with every client's leases. Raises `SchedulerClosed` while there is no connection."""
        return await self._tickets().snapshot()
