"""One run of a `Scheduler`, from entering its block to leaving it: the resource manager behind the leases."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from weakref import WeakSet

from structlog.typing import BindableLogger

from apportion.actors.clock import Clock
from apportion.actors.dispatcher import Dispatcher, NotRunning
from apportion.actors.groups import Resolver
from apportion.actors.internal import Configure
from apportion.adapters.leases.errors import InvalidRequest, SchedulerClosed
from apportion.adapters.leases.events import EventBuffer, EventStream
from apportion.adapters.leases.snapshot import Snapshot, snapshot_of
from apportion.adapters.leases.tickets import Ticket, Tickets
from apportion.core import reasons
from apportion.core.config import Config
from apportion.core.lease_messages import HoldGrants, LeaseGranted, LimitWaiting, ReleaseLease
from apportion.core.messages import AddNode, Foreign, Release, Request
from apportion.core.validation import MAX_SECONDS
from apportion.core.views import DescribeSnapshot


class Session(Tickets):
    def __init__(
        self, partition: str, clock: Clock | None, logger: BindableLogger | None, resolver: Resolver | None
    ) -> None:
        self.dispatcher = Dispatcher(self.receive, on_stop=self._stopped, resolver=resolver, clock=clock, logger=logger)
        super().__init__(partition, self.dispatcher.clock, asyncio.get_running_loop())
        self.nodes: set[str] = set()
        self.any_removed = False
        self._stranded: dict[str, list[int]] = {}
        """By key, the members that still hold part of a node which was removed and has been added again."""
        self._reported: dict[str, list[Ticket]] = {}
        """By node, the holders from before a restart whose node has not been added yet."""
        self._configured = False
        self._holds = 0
        self._buffers: WeakSet[EventBuffer] = WeakSet()

    def configure(self, config: Config, max_waiting: int) -> None:
        self.send(Configure(config), LimitWaiting(max_waiting, partition=self.partition))
        self._configured = True
        if self._holds:
            self._send_hold()

    def send(self, *requests: Request) -> None:
        try:
            self.dispatcher.send_unchecked(*requests)
        except NotRunning:
            raise SchedulerClosed(reasons.Closed()) from None

    async def settled(self) -> None:
        try:
            await self.dispatcher.call()
        except NotRunning:
            raise SchedulerClosed(reasons.Closed()) from None

    async def snapshot(self) -> Snapshot:
        try:
            return snapshot_of(await self.dispatcher.inspect(DescribeSnapshot(self.partition)))
        except NotRunning:
            raise SchedulerClosed(reasons.Closed()) from None

    def send_request(self, ticket: Ticket) -> None:
        self.send(ticket.request)

    def send_release(self, ticket: Ticket, message: ReleaseLease) -> None:
        try:
            if self._stranded and message.key in self._stranded:
                self.dispatcher.send_unchecked(*self._releases_of_stranded(ticket), message)
            else:
                self.dispatcher.send_unchecked(message)
        except NotRunning:
            pass

    def hold_grants(self) -> None:
        """Until `resume_grants`, which sends a message: a timer could overtake a report. Holds may overlap."""
        self._holds += 1
        self._send_hold()

    def resume_grants(self) -> None:
        self._holds -= 1
        self._send_hold()

    def _send_hold(self) -> None:
        if self._configured:
            self.send(HoldGrants(MAX_SECONDS if self._holds else 0, partition=self.partition))

    def report(self, ticket: Ticket) -> None:
        """Books what is held on one node: now, or in the batch that adds the node."""
        if (node := ticket.request.held[0].node) in self.nodes:
            self.submit(ticket)
        else:
            self.open[ticket.request.key] = ticket
            self._reported.setdefault(node, []).append(ticket)

    def events(self) -> EventStream:
        buffer = EventBuffer()
        self._buffers.add(buffer)
        if not self.dispatcher.running:  # Tested last, so that a stop on another thread cannot miss this buffer.
            raise SchedulerClosed(reasons.Closed())
        return EventStream(buffer, self.dispatcher.listen(buffer.add))

    def _stopped(self) -> None:
        self.close(reasons.Closed())
        for buffer in tuple(self._buffers):
            buffer.close()

    def require_node(self, node: str) -> None:
        if node not in self.nodes:
            raise InvalidRequest(reasons.UnknownNode(node))

    def forget_node(self, node: str) -> None:
        self.nodes.discard(node)
        self.any_removed = True

    def add_node(self, message: AddNode) -> None:
        """Holders that were revoked when a node of this name was removed keep their part of it until they release."""
        if message.node in self.nodes:
            raise InvalidRequest(reasons.DuplicateNode(message.node))
        self.nodes.add(message.node)
        stranded = list(self._holders_on(message.node)) if self.any_removed else []
        for ticket, member, _ in stranded:
            self._stranded.setdefault(ticket.request.key, []).append(member)
        reported = [ticket for ticket in self._reported.pop(message.node, ()) if ticket.held]
        self.send(message, *(foreign for _, _, foreign in stranded), *(ticket.request for ticket in reported))
        for ticket in reported:
            if not ticket.held:  # Another thread has released it meanwhile.
                self.send(ReleaseLease(ticket.request.key, partition=self.partition))
        for ticket, member, foreign in stranded:
            if member not in ticket.held:  # Another thread has released it meanwhile.
                self.send(Release("", foreign.key, partition=self.partition))

    def _holders_on(self, node: str) -> Iterator[tuple[Ticket, int, Foreign]]:
        for key, ticket in self.open.copy().items():
            for member, place in enumerate(ticket.answer.placements if isinstance(ticket.answer, LeaseGranted) else ()):
                if place.node == node and member in ticket.held:
                    size = ticket.request.members[member]
                    yield (
                        ticket,
                        member,
                        Foreign(f"{key}/{member}", node, size, units=place.units, partition=self.partition),
                    )

    def _releases_of_stranded(self, ticket: Ticket) -> list[Release]:
        key = ticket.request.key
        members = self._stranded.get(key, []) if ticket.held else self._stranded.pop(key, [])
        released = (member for member in members if member not in ticket.held)
        return [Release("", f"{key}/{member}", partition=self.partition) for member in released]
