"""User and group limits: which apply to an application, and the accounts that it is charged to."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Literal, TypeAlias

from apportion.core.config.model import Limit
from apportion.core.ledger.entries import Account, AppEntry, QueueEntry, Quota, Tenant
from apportion.core.queues.spec import QueueSpec
from apportion.core.resources import add, subtract
from apportion.core.states import AppState

Who: TypeAlias = Literal["user", "group"]


def charged_group(lineage: Iterable[QueueSpec], groups: tuple[str, ...]) -> str | None:
    for spec in lineage:
        if not spec.limits:
            continue
        names = [name for limit in spec.limits for name in limit.groups]
        for name in names:
            if name in groups:
                return name
        if "*" in names:
            return "*"
    return None


def limit_on(queue: QueueEntry, who: Who, name: str) -> Limit | None:
    limits = queue.spec.limits
    if who == "group":
        return next((limit for limit in limits if name in limit.groups), None)
    return next((limit for wanted in (name, "*") for limit in limits if wanted in limit.users), None)


def payers(app: AppEntry) -> Iterator[tuple[Who, str]]:
    yield "user", app.user
    if app.group is not None:
        yield "group", app.group


def full_slot(app: AppEntry) -> Quota | None:
    """The limit on running applications that holds this one back, if any."""
    if (app.needs_slot or app.accounts) and app.state is AppState.ACCEPTED:
        for quota in app.charged:
            holds_one = app.starting if quota.who == "queue" else app.counted
            if quota.max_apps and not holds_one and quota.running + quota.starting >= quota.max_apps:
                return quota
    return None


class Accounts:
    def __init__(self) -> None:
        self.open: dict[tuple[str, str, str], Account] = {}
        self._tenants: dict[tuple[QueueEntry, str], Tenant] = {}

    def attach(self, app: AppEntry) -> None:
        """Works out the quotas of an application, and charges its accounts with what it holds."""
        leaf, lineage = app.queue, app.queue.lineage
        app.group = charged_group((queue.spec for queue in lineage), app.groups)
        accounts = []
        for who, name in payers(app):
            for queue in lineage:
                if not queue.spec.limits or (limit := limit_on(queue, who, name)) is None:
                    continue
                if (account := self.open.get((who, name, queue.path))) is None:
                    account = self.open[who, name, queue.path] = Account(who, name, queue.path)
                account.max, account.max_apps = limit.max_resources or None, limit.max_applications
                account.members += 1
                account.running += app.counted
                add(account.used, app.real)
                add(account.used, app.placeholders)
                accounts.append(account)
        app.accounts = tuple(accounts)
        app.charged, app.usage, app.limits, app.bounds = lineage, leaf.used_up, leaf.limits, leaf.bounds
        if accounts:
            limited = tuple(account for account in accounts if account.max is not None)
            app.charged += app.accounts
            app.usage += tuple(account.used for account in accounts)
            app.limits, app.bounds = limited + app.limits, limited + app.bounds
        if app.leases and leaf.spec.policy.fair:
            app.usage += (self._join_tenant(app).used,)
        else:
            self.leave_tenant(app)

    def _join_tenant(self, app: AppEntry) -> Tenant:
        if app.tenant is None:
            key = (app.queue, app.user)
            app.tenant = self._tenants.get(key) or self._tenants.setdefault(key, Tenant())
            app.tenant.apps[app] = None
            add(app.tenant.used, app.real)
        return app.tenant

    def leave_tenant(self, app: AppEntry) -> None:
        """Not part of `detach`, so that a reload keeps the turns."""
        if (tenant := app.tenant) is not None:
            app.tenant = None
            del tenant.apps[app]
            subtract(tenant.used, app.real)
            if not tenant.apps:
                del self._tenants[app.queue, app.user]

    def detach(self, app: AppEntry) -> None:
        for account in app.accounts:
            account.members -= 1
            account.running -= app.counted
            subtract(account.used, app.real)
            subtract(account.used, app.placeholders)
            if not account.members:
                del self.open[account.who, account.name, account.path]
        app.accounts = ()
