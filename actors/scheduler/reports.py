"""What the Scheduler tells about its ledger: views, its books for the audit, and the autoscaling signal.

The long ones are generators, which yield after each ask so that the work can be cut into slices.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any, Final

from msgspec import structs

from apportion.actors import internal as mail
from apportion.actors.scheduler.desk import Desk
from apportion.core import views
from apportion.core.audit import LedgerBooks
from apportion.core.events import EventKind
from apportion.core.ledger.accounts import full_slot, limit_on, payers
from apportion.core.ledger.checks import full_quota
from apportion.core.ledger.entries import AppEntry, AskEntry, QueueEntry, Quota
from apportion.core.ledger.explain import name_of
from apportion.core.ledger.ledger import Ledger
from apportion.core.ledger.orders import walk
from apportion.core.ledger.outstanding import is_reached, review
from apportion.core.ledger.ranking import LOWEST_PRIORITY
from apportion.core.messages import NeedsCapacity
from apportion.core.preemption.queue import Failure
from apportion.core.reasons import TooManyApplications
from apportion.core.resources import NOTHING, Resources, Tally, as_numbers, total
from apportion.core.states import AppState
from apportion.core.time import SECOND

NO_USER_QUOTA: Final = "Not enough user quota"
NO_QUEUE_QUOTA: Final = "Not enough queue quota"


def _quota_message(quota: Quota | None) -> str | None:
    return None if quota is None else NO_QUEUE_QUOTA if quota.who == "queue" else NO_USER_QUOTA


def signal_autoscaler(desk: Desk) -> Iterator[None]:
    """Also notes which quota holds each ask back: parked asks are not tried, so no pass can."""
    ledger = desk.ledger
    for ask, quota, outstanding in review(ledger):
        app, message = ask.app, _quota_message(quota)
        ask.attempted = ask.attempted or outstanding
        if message is not None:
            ask.note(message, ledger.now)
        if outstanding and not ask.reported and not ask.spec.required_node:
            ask.reported = True
            desk.rm.send(NeedsCapacity(desk.partition, app.id, ask.spec.key))
        yield


def report_quotas(desk: Desk, without_slot: dict[str, TooManyApplications]) -> Iterator[None]:
    """An event for each ask or application that a quota has started or ceased to hold back."""
    for app in walk(desk.ledger.root):
        if app.leases:
            continue
        report_slot(desk, app, without_slot)
        for ask in list(filter(is_reached, desk.ledger.pending_asks([app]))):
            if (message := _quota_message(full_quota(app, ask.resources))) != ask.over_quota:
                facts = {"name": ask.spec.key, "resources": ask.resources}
                if ask.over_quota is not None:
                    _emit(desk, EventKind.QUOTA_AVAILABLE, app, detail=ask.over_quota, **facts)
                if message is not None:
                    _emit(desk, EventKind.QUOTA_EXCEEDED, app, detail=message, reason=desk.explainer.why(ask), **facts)
                ask.over_quota = message
            yield


def report_slot(desk: Desk, app: AppEntry, without_slot: dict[str, TooManyApplications]) -> None:
    quota = full_slot(app)
    if quota is None and app.id in without_slot:
        _emit(desk, EventKind.QUOTA_AVAILABLE, app, reason=without_slot.pop(app.id))
    elif quota is not None and app.id not in without_slot:
        without_slot[app.id] = TooManyApplications(quota.who, quota.path, quota.max_apps)
        _emit(desk, EventKind.QUOTA_EXCEEDED, app, reason=without_slot[app.id])


def _emit(desk: Desk, kind: EventKind, app: AppEntry, **facts: Any) -> None:
    desk.runtime.emit(kind, desk.partition, app=app.id, queue=app.queue.path, user=app.user, **facts)


def annotate_application(desk: Desk, view: views.ApplicationView) -> Iterator[None]:
    app, asks = desk.ledger.apps[view.app], []
    for each in view.asks:
        asks.append(_annotated(desk, each, app.asks[each.ask.key]) if each.state == "pending" else each)
        yield
    until = app.backoff_until if app.backoff_until > desk.ledger.now else None
    desk.rm.send(mail.Answer([structs.replace(view, asks=tuple(asks), backoff_until=until)]))


def _annotated(desk: Desk, view: views.AskView, ask: AskEntry) -> views.AskView:
    """The log also has what a try would add at this moment."""
    ledger = desk.ledger
    log, attempted = dict(ask.log or {}), ask.attempted
    if ask.lease is None and is_reached(ask):
        message = _quota_message(full_quota(ask.app, ask.resources))
        current = [message] if message else []
        if message != NO_USER_QUOTA:
            attempted = attempted or not ask.app.queue.spec.policy.backoff_misses
            if attempted and ledger.config.preemption and (message or not ask.spec.required_node):
                current += ["Preemption preconditions failed", Failure.NO_HELP.value]
        for text in current:
            log[text] = (log.pop(text, (1, 0))[0], ledger.now)
    return structs.replace(
        view,
        reason=desk.explainer.why(ask),
        name=name_of(ask),
        log=tuple(views.LogEntry(text, *entry) for text, entry in log.items()),
        attempted=attempted,
        needs_capacity=ask.reported,
        caused_preemption=ask.promised,
    )


def describe_leases(desk: Desk) -> Iterator[None]:
    ledger, found = desk.ledger, []
    for app in ledger.apps.values():
        for ask in app.asks.values() if app.leases else ():
            assert ask.lease is not None
            view = views.LeaseSnapshot(
                name=name_of(ask),
                queue=app.queue.path,
                user=app.user,
                resources=as_numbers(ask.resources),
                priority=ask.spec.priority,
                waited=((ledger.now if ask.pending else ask.lease.started) - ask.created) / SECOND,
                node=ask.node.id if ask.node else None,
                units=dict(ask.units),
                reason=desk.explainer.why(ask) if ask.pending else None,
            )
            found.append((ask.order[2], view))
            yield
    found.sort(key=lambda pair: pair[0])
    desk.rm.send(mail.Answer([view for _, view in found]))


def describe_partition(ledger: Ledger, records: dict[AppState, int]) -> views.PartitionView:
    ledger.backlog.refresh()
    waiting: Counter[QueueEntry] = Counter()
    starting: dict[QueueEntry, list[str]] = {}
    for app in ledger.apps.values():
        count = sum(app.priorities.counts.values())
        for queue in app.queue.lineage if count or app.starting else ():
            waiting[queue] += count
            if app.starting:
                starting.setdefault(queue, []).append(app.id)
    queues = tuple(
        views.QueueView(
            spec=queue.spec,
            max=Resources(queue.max) if queue.max else None,
            allocated=Resources(queue.used),
            pending=queue.all_pending(),
            preempting=Resources(queue.preempting),
            headroom=_headroom(queue),
            priority=LOWEST_PRIORITY if queue.priority is None else queue.priority,
            running=queue.running,
            starting=tuple(starting.get(queue, ())),
            waiting=waiting[queue],
        )
        for queue in ledger.queues.values()
    )
    return views.PartitionView(
        name=ledger.config.name,
        config=ledger.config,
        queues=queues,
        nodes=tuple(ledger.nodes.by_id),
        applications={app.id: (app.queue.path, app.state) for app in ledger.apps.values()},
        records=records,
        allocations=sum(len(node.allocations) for node in ledger.nodes.by_id.values()),
    )


def _headroom(leaf: QueueEntry) -> Resources:
    least: Tally = {}
    for queue in leaf.lineage:
        for kind, most in (queue.max or NOTHING).items():
            left = most - queue.used.get(kind, 0)
            least[kind] = min(left, least.get(kind, left))
    return Resources(least)


def describe_accounts(ledger: Ledger) -> list[views.AccountView]:
    """For every user and group, though the ledger keeps accounts only where a limit applies."""
    members: dict[tuple[Any, str, QueueEntry], list[AppEntry]] = {}
    for app in ledger.apps.values():
        for who, name in payers(app):
            for queue in reversed(app.queue.lineage):
                members.setdefault((who, name, queue), []).append(app)
    return [
        views.AccountView(
            who=who,
            name=name,
            queue=queue.path,
            allocated=total(held for app in apps for held in (app.real, app.placeholders)),
            running=tuple(app.id for app in apps if app.counted),
            max_resources=limit.max_resources if (limit := limit_on(queue, who, name)) else None,
            max_applications=limit.max_applications if limit else 0,
            charged={app.id: app.group for app in apps if who == "user" and app.counted and app.group is not None},
        )
        for (who, name, queue), apps in members.items()
    ]


def describe_books(ledger: Ledger) -> LedgerBooks:
    facts: dict[tuple[str, ...], Any] = {("capacity",): dict(ledger.capacity)}
    accounts: dict[tuple[str, ...], list[str]] = {}
    for node in ledger.nodes.by_id.values():
        facts["node", node.id] = (node.schedulable, node.room.capacity, Resources(node.room.free).without_zeros())
    for path, queue in ledger.queues.items():
        facts["used", path], facts["pending", path] = dict(queue.used), dict(queue.all_pending())
        facts["preempting", path] = dict(queue.preempting)
        facts["running", path] = queue.running and {"applications": queue.running}
    for app in ledger.apps.values():
        facts["application", app.id] = (app.queue.path, app.state, dict(app.real), dict(app.placeholders))
        for account in app.accounts:
            facts[account.who, account.name, account.path] = dict(account.used)
            accounts.setdefault((account.who, account.name, account.path), []).append(app.id)
        for key, ask in app.asks.items():
            state = "pending" if ask.pending else "allocated" if ask.allocated else "replacing"
            where = (node.id if node else "" for node in (ask.node, ask.reserved))
            facts["ask", app.id, key] = (state, *where, ask.marked, ask.resources)
            facts["units", app.id, key] = ask.units
    charged = {account: tuple(apps) for account, apps in accounts.items()}
    return LedgerBooks(ledger.config.name, {k: v for k, v in facts.items() if v}, charged, tuple(_faults(ledger)))


def _faults(ledger: Ledger) -> Iterator[str]:
    ledger.backlog.refresh()
    pending = list(ledger.pending_asks(ledger.apps.values()))
    leads = [ask for ask in pending if ask.lease is None or ask is ask.lease.members[0]]
    apps = ledger.apps.values()
    lanes = [lane for crowd in ledger.backlog.crowds.values() for lane in crowd.lanes.values()]
    counts = {
        "pending asks": (ledger.pending, len(pending)),
        "waiting leases": (ledger.waiting, sum(ask.lease is not None and ask.lease.admitted for ask in leads)),
        "claims": (len(ledger.claims.all), sum(ask.lease is not None and ask.lease.claim is not None for ask in leads)),
        "reservations": (len(ledger.reserved), sum(ask.reserved is not None for ask in pending)),
        "starting applications": (ledger.root.starting, sum(app.starting for app in apps)),
        "promised room": (ledger.root.promised, total(ask.resources for ask in pending if ask.promised)),
        "lanes that are awake": (sum(ledger.backlog.awake), sum(not (e.gates or e.crowd.gates) for e in lanes)),
        "lines": (set(ledger.backlog.crowds), {line.kind for ask in leads for line in ask.lines}),
    }
    for what, (kept, counted) in counts.items():
        if kept != counted:
            yield f"{what}: {kept} on the books, {counted} counted"
    for ask in leads:
        if not ask.lines:
            yield f"no pass serves {ask.spec.key}"
    nodes = ledger.nodes
    is_open = (node for node in nodes.by_id.values() if node.schedulable and not node.reservations)
    if nodes.order() != sorted((nodes.score(node, node.room.free), node.id, node) for node in is_open):
        yield "the node order is out of date"
