"""What is kept of one run's events. The scheduler itself knows only the present."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from threading import Lock
from typing import Final, NamedTuple
from uuid import uuid4

import aiologic

from apportion.adapters.http.configuration import EventSettings
from apportion.adapters.http.history import History, Sample
from apportion.adapters.http.records import Record
from apportion.adapters.http.replies import Json
from apportion.adapters.http.translator import Translator
from apportion.core.events import Event, EventKind
from apportion.core.views import PartitionView

RECENT_EVENTS: Final = 1000
BULK: Final = 200


class Page(NamedTuple):
    """`records` is `None` if the start that was asked for is not in the ring."""

    lowest: int
    end: int
    records: list[Record] | None


class Memory:
    """`note` runs on the scheduler's thread; the rest may run on another."""

    def __init__(self, settings: EventSettings, started: int | None = None) -> None:
        self.instance = str(uuid4())
        self.events = 0
        self.closed = False
        self._history = History(started)
        self._unread: deque[Event] = deque()
        self._recent: deque[Event] = deque(maxlen=RECENT_EVENTS)
        self._refusals: deque[Event] = deque(maxlen=RECENT_EVENTS)
        self._ring: deque[Record] = deque()
        self._end = 0
        self._translators: dict[str, Translator] = {}
        self._partition: str | None = None
        self._lock = Lock()
        self._sleepers: set[aiologic.Event] = set()
        self.configure(settings)

    @property
    def version(self) -> str:
        return f"{self.instance}/{self.events}"

    def configure(self, settings: EventSettings) -> None:
        with self._up_to_date():
            self._tracking = settings.tracking
            self._ring = deque(self._ring, settings.capacity)

    def note(self, event: Event) -> None:
        """Events are worked through in bulk, which is cheaper than one by one between two leases."""
        self._unread.append(event)
        self.events += 1
        if len(self._unread) >= BULK:
            with self._lock:
                self._digest()
        if self._sleepers:
            self._wake()

    def close(self) -> None:
        """Ends every stream and wait."""
        self.closed = True
        self._wake()

    async def changed(self, events: int, seconds: float | None = None) -> None:
        """Returns when more than that many events have been noted, or the memory is closed, or the time is up."""
        woken = aiologic.Event()
        self._sleepers.add(woken)
        try:
            if self.events == events and not self.closed:
                with suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        await woken
        finally:
            self._sleepers.discard(woken)

    def page(self, start: int, count: int) -> Page:
        with self._up_to_date():
            ring, end = self._ring, self._end
            lowest, stop = end - len(ring), min(start + count, end)
            if not lowest <= start < end:
                return Page(lowest, end, None)
            return Page(lowest, end, list(islice(reversed(ring), end - stop, end - start))[::-1])

    def recent(self) -> list[Event]:
        with self._up_to_date():
            return list(self._recent)

    def refusals(self) -> list[Event]:
        """Rejected asks and denied leases, which leave no record in the scheduler."""
        with self._up_to_date():
            return list(self._refusals)

    def missed(self, partitions: Sequence[PartitionView]) -> tuple[int, int]:
        with self._up_to_date():
            return self._history.missed(partitions)

    def samples(self, now: int, missed: tuple[int, int]) -> list[Sample]:
        with self._up_to_date():
            self._history.advance(now)
            return self._history.samples(*missed)

    def resource_history(self, partition: str, app: str) -> Json:
        with self._up_to_date():
            return self._translators[partition].resource_history(app) if partition in self._translators else {}

    @contextmanager
    def _up_to_date(self) -> Iterator[None]:
        with self._lock:
            self._digest()
            self._flush()
            yield

    def _digest(self) -> None:
        for _ in range(len(self._unread)):
            event = self._unread.popleft()
            self._history.note(event)
            if event.partition != self._partition:
                self._flush()
                self._partition = event.partition
                self._translators.setdefault(event.partition, Translator(self._keep))
            self._translators[event.partition].feed(event)
            self._recent.append(event)
            if event.kind is EventKind.ASK_REJECTED:
                self._refusals.append(event)

    def _flush(self) -> None:
        if self._partition is not None:
            self._translators[self._partition].feed(None)
            if self._translators[self._partition].empty:
                del self._translators[self._partition]
            self._partition = None

    def _keep(self, *records: Record) -> None:
        if self._tracking:
            self._ring += records
            self._end += len(records)

    def _wake(self) -> None:
        with suppress(KeyError):
            while True:
                self._sleepers.pop().set()
