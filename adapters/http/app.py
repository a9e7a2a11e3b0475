"""The ASGI application: every route, behind the guard."""

from __future__ import annotations

from functools import partial
from typing import Final

from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import PlainTextResponse
from starlette.routing import BaseRoute, Route, Router, WebSocketRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from apportion.actors.dispatcher import NotRunning
from apportion.adapters.http import event_routes
from apportion.adapters.http.dashboard import Dashboard
from apportion.adapters.http.guard import Guard
from apportion.adapters.http.replies import Refused
from apportion.adapters.http.rest import Rest
from apportion.adapters.http.site import Site
from apportion.adapters.leases.scheduler import Scheduler
from apportion.adapters.remote import protocol
from apportion.adapters.remote.server import lease_endpoint

_GZIP: Final = [Middleware(GZipMiddleware, minimum_size=1400, compresslevel=1)]


def asgi_app(scheduler: Scheduler, *, token: str | None = None, leases: bool = False, lease_ttl: float = 10) -> ASGIApp:
    """YuniKorn's REST API, Prometheus metrics and a dashboard, to mount under any prefix or to run alone.

    It neither starts nor stops the scheduler, and answers 503 while that is not running. Make it before the scheduler
    starts, since its events and totals begin when it is made.

    With `token`, every request needs it. Without, only requests from and to a loopback address are served. With
    `leases`, other processes may `connect`; one that is silent for `lease_ttl` seconds loses what it holds, and
    nothing is granted for that long after each start.
    """
    protocol.check_token(token)
    endpoint = lease_endpoint(scheduler, ttl=lease_ttl) if leases else None
    return build_app(Site.of(scheduler), token=token, leases=endpoint)


def build_app(site: Site, *, token: str | None, leases: ASGIApp | None) -> ASGIApp:
    rest = Rest(site)
    pages = rest.routes() | Dashboard(site).routes() | {"/ws/v1/events/batch": partial(event_routes.batch, site)}
    routes: list[BaseRoute] = [Route(path, handler, middleware=_GZIP) for path, handler in pages.items()]
    routes.append(Route("/ws/v1/validate-conf", rest.validate, methods=["POST"]))
    routes.append(Route("/ws/v1/events/stream", event_routes.Stream(site), methods=["GET"]))
    if leases is not None:
        routes.append(WebSocketRoute(protocol.PATH, leases))
    return Guard(_Routes(routes), token)


class _Routes:
    def __init__(self, routes: list[BaseRoute]) -> None:
        self._router = Router(routes, default=_not_found)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Without the host's application in the scope, its exception handlers do not rewrite our errors.
        own = {key: value for key, value in scope.items() if key not in ("app", "starlette.exception_handlers")}
        try:
            await self._router(own, receive, send)
        except NotRunning as error:
            raise Refused(503, str(error)) from None


async def _not_found(scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] == "websocket":
        raise Refused(404, "remote leases are not served here")
    await PlainTextResponse("404 page not found", 404)(scope, receive, send)
