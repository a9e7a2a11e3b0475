"""The totals behind the metrics, counted from events. They are read from other threads, so readers copy."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Sequence
from typing import Final

from apportion.core.events import Event, EventKind
from apportion.core.reasons import BadRequest, NodeRemoved, UnknownApplication, UnknownNode, UnknownPartition
from apportion.core.states import AppState
from apportion.core.time import MINUTE

MAX_QUEUE_LABELS: Final = 1000
MAX_LABEL_LENGTH: Final = 512
OTHER_QUEUES: Final = "(other)"
WAIT_BOUNDS: Final = (0.001, 0.01, 0.1, 0.5, 1.0, 5.0, 15.0, 60.0, 300.0, 1800.0, 7200.0)
LATENCY_BOUNDS: Final = (0.0001, 0.001, 0.01, 0.1, 1.0, 10.0, 100.0, 1000.0)
FAULT_MEMORY: Final = 5 * MINUTE
MAX_FAULTS: Final = 10_000


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


class QueueCounters:
    def __init__(self) -> None:
        self.entered: Counter[str] = Counter()
        self.containers: Counter[str] = Counter()
        self.revocations: Counter[str] = Counter()
        self.waits = Histogram(WAIT_BOUNDS)


class Faults:
    """How many there were lately."""

    def __init__(self) -> None:
        self.ever = 0
        self._times: deque[int] = deque(maxlen=MAX_FAULTS)

    def add(self, time: int) -> None:
        self.ever += 1
        self._times.append(time)

    def recent(self, now: int) -> int:
        return sum(time > now - FAULT_MEMORY for time in list(self._times))


class Counters:
    def __init__(self) -> None:
        self.entered: Counter[str] = Counter()
        self.attempts: Counter[str] = Counter()
        self.errors = Faults()
        self.failed_nodes = Faults()
        self.removed_nodes = 0
        self.latencies: dict[str, Histogram] = {}
        self.queues: dict[str, QueueCounters] = {}
        self._absent: dict[str, None] = {}
        """Labels whose queue is gone or never was, oldest first. Each is given up when another needs its place."""

    def label(self, queue: str, *, exists: bool = True) -> str:
        if queue not in self.queues:
            if len(self.queues) >= MAX_QUEUE_LABELS and exists and self._absent:
                given_up = next(iter(self._absent.copy()))
                self._absent.pop(given_up, None)
                self.queues.pop(given_up, None)
            if len(self.queues) >= MAX_QUEUE_LABELS or len(queue) > MAX_LABEL_LENGTH or not queue.isascii():
                queue = OTHER_QUEUES
            elif not exists:
                self._absent[queue] = None
            self.queues.setdefault(queue, QueueCounters())
        return queue

    def _of(self, event: Event, *, exists: bool = True) -> QueueCounters:
        return self.queues.get(event.queue) or self.queues[self.label(event.queue, exists=exists)]

    def time(self, work: str, seconds: float) -> None:
        if work not in self.latencies:
            self.latencies[work] = Histogram(LATENCY_BOUNDS)
        self.latencies[work].observe(seconds)

    def note(self, event: Event) -> None:
        match event.kind:  # The most frequent come first.
            case EventKind.ASKED:
                pass
            case EventKind.APP_MOVED:
                self.entered[event.detail.lower()] += 1
                if event.detail != AppState.EXPIRED:
                    self._of(event, exists=event.detail != AppState.REJECTED).entered[event.detail.lower()] += 1
            case EventKind.ALLOCATED:
                self.attempts["allocated"] += 1
                queue = self._of(event)
                queue.containers["allocated"] += 1
                if event.waited is not None:
                    queue.waits.observe(event.waited)
            case EventKind.RELEASED:
                self.attempts["released"] += 1
                self._of(event).containers["released"] += 1
                if isinstance(event.reason, NodeRemoved):
                    self._of(event).revocations[event.reason.code] += 1
            case EventKind.PREEMPTED if event.reason is not None:
                self._of(event).revocations[event.reason.code] += 1
            case EventKind.APP_ADDED:
                self.entered["new"] += 1
                self._of(event).entered["new"] += 1
            case EventKind.ASK_REJECTED:
                self.attempts["rejected"] += 1
                if isinstance(event.reason, UnknownPartition | UnknownApplication | UnknownNode | BadRequest):
                    self.errors.add(event.time_ns)
            case EventKind.NODE_REJECTED if isinstance(event.reason, UnknownPartition):
                self.failed_nodes.add(event.time_ns)
            case EventKind.NODE_REMOVED:
                self.removed_nodes += 1
            case EventKind.QUEUE_ADDED:
                self._absent.pop(self.label(event.queue), None)
            case EventKind.QUEUE_REMOVED if event.queue in self.queues:
                self._absent[event.queue] = None
