"""One run of a `Scheduler`, from entering its block to leaving it: the resource manager behind the leases."""

from __future__ import annotations

from collections.abc import Iterator
from weakref import WeakSet

from structlog.typing import BindableLogger

from apportion.actors.clock import Clock
from apportion.actors.dispatcher import Dispatcher, NotRunning
from apportion.actors.groups import Resolver
from apportion.adapters.leases.errors import InvalidRequest, SchedulerClosed
from apportion.adapters.leases.events import EventBuffer, EventStream
from apportion.adapters.leases.tickets import Ticket, Tickets
from apportion.core import reasons
from apportion.core.lease_messages import HoldGrants, LeaseGranted, ReleaseLease
from apportion.core.messages import AddNode, Foreign, Release, Request
from apportion.core.validation import MAX_SECONDS


class Session(Tickets):
    def __init__(
        self, partition: str, clock: Clock | None, logger: BindableLogger | None, resolver: Resolver | None
    ) -> None:
        super().__init__()
        self.dispatcher = Dispatcher(self.receive, on_stop=self._stopped, resolver=resolver, clock=clock, logger=logger)
        self.clock = self.dispatcher.clock
        self.thread = None
        self.partition = partition
        self.nodes: set[str] = set()
        self.any_removed = False
        self._stranded: dict[str, list[int]] = {}
        """By key, the members that still hold part of a node which was removed and has been added again."""
        self._reported: dict[str, list[Ticket]] = {}
        """By node, the holders from before a restart whose node has not been added yet."""
        self._holds = 0
        self._buffers: WeakSet[EventBuffer] = WeakSet()

    def send(self, *requests: Request) -> None:
        try:
            self.dispatcher.send(*requests)
        except NotRunning:
            raise SchedulerClosed(reasons.Closed()) from None

    async def settled(self) -> None:
        try:
            await self.dispatcher.call()
        except NotRunning:
            raise SchedulerClosed(reasons.Closed()) from None

    def send_request(self, ticket: Ticket) -> None:
        self.send(ticket.request)

    def send_release(self, ticket: Ticket, message: ReleaseLease, *, finalising: bool) -> None:
        if self._stranded and message.key in self._stranded:
            self._free_stranded(ticket)
        if finalising:
            self.dispatcher.enqueue(message)
            return
        try:  # noqa: SIM105 - `suppress` costs three calls
            self.dispatcher.send(message)
        except NotRunning:
            pass

    def hold_grants(self, change: int) -> None:
        """1 begins a hold, and -1 ends one. The end is a message, so it cannot overtake a report as a timer could."""
        self._holds += change
        self.send(HoldGrants(MAX_SECONDS if self._holds else 0, partition=self.partition))

    def report(self, ticket: Ticket) -> None:
        """Books what is held on one node: now, or in the batch that adds the node."""
        if (node := ticket.request.held[0].node) in self.nodes:
            return self.submit(ticket)
        self.open[ticket.request.key] = ticket
        return self._reported.setdefault(node, []).append(ticket)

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

    def _free_stranded(self, ticket: Ticket) -> None:
        key = ticket.request.key
        members = self._stranded.get(key, []) if ticket.held else self._stranded.pop(key, [])
        released = (member for member in members if member not in ticket.held)
        self.dispatcher.enqueue(*(Release("", f"{key}/{member}", partition=self.partition) for member in released))
