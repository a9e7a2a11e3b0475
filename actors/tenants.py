"""A partition's directory of leases: which application each belongs to, and which application a new one goes to."""

from __future__ import annotations

from collections import OrderedDict
from typing import Final, TypeAlias

MAX_IDLE: Final = 2_000
"""Applications of leases that hold and ask for nothing. Beyond it the longest idle ends before its 30 s are over."""
MAX_ROUTES: Final = 10_000

Route: TypeAlias = tuple[str, tuple[str, ...], str]
"""A user, their groups, and a queue."""


class Tenants:
    def __init__(self) -> None:
        self.leases: dict[str, str] = {}
        """The application of each lease, by key."""
        self.apps: dict[str, Route] = {}
        self.by_leaf: dict[Route, str] = {}
        self._routes: dict[Route, str] = {}
        self._idle: OrderedDict[str, None] = OrderedDict()

    def add(self, app: str, tenant: Route) -> None:
        self.apps[app], self.by_leaf[tenant] = tenant, app

    def discard(self, app: str) -> None:
        if app in self.apps:
            del self.by_leaf[self.apps.pop(app)]
            self._idle.pop(app, None)

    def routed(self, asked: Route) -> str | None:
        """Where placement last sent this user with this queue name, if that still holds."""
        app = self._routes.get(asked)
        return app if app in self.apps else None

    def remember(self, asked: Route, app: str) -> None:
        if len(self._routes) >= MAX_ROUTES:
            self._routes.clear()
        self._routes[asked] = app

    def forget_routes(self) -> None:
        """Any change to the queue tree can change a placement."""
        self._routes.clear()

    def begin(self, key: str, app: str) -> None:
        self.leases[key] = app
        self._idle.pop(app, None)

    def end(self, key: str, *, idle: bool) -> str | None:
        """Returns an application that has to go, to keep the idle ones within their bound."""
        app = self.leases.pop(key)
        if idle:
            self._idle[app] = None
        return self._idle.popitem(last=False)[0] if len(self._idle) > MAX_IDLE else None
