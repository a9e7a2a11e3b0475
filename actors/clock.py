"""The real clock, and a virtual one for tests."""

from __future__ import annotations

import asyncio
import heapq
import time
from collections.abc import Callable
from itertools import count
from math import inf
from typing import Final, Protocol

from apportion.core.time import SECOND, nanoseconds

QUIET_TURNS: Final = 25


class Alarm(Protocol):
    def cancel(self) -> None: ...


class Clock(Protocol):
    def now_ns(self) -> int: ...

    def call_at(self, instant: int, callback: Callable[[], None]) -> Alarm:
        """Calls back on the running event loop."""

    def watch(self, busy: Callable[[], bool]) -> Callable[[], None]:
        """Tells the clock how to see that a scheduler has work in hand. Returns the way to undo that."""


class RealClock:
    """Unix time at the start, and monotonic from then on: setting the system's clock moves no deadline."""

    def __init__(self) -> None:
        self._offset = time.time_ns() - time.monotonic_ns()

    def now_ns(self) -> int:
        return time.monotonic_ns() + self._offset

    def call_at(self, instant: int, callback: Callable[[], None]) -> Alarm:
        return asyncio.get_running_loop().call_later((instant - self.now_ns()) / SECOND, callback)

    def watch(self, busy: Callable[[], bool]) -> Callable[[], None]:
        return lambda: None


class _VirtualAlarm:
    def __init__(self, callback: Callable[[], None]) -> None:
        self.loop = asyncio.get_running_loop()
        self.callback: Callable[[], None] | None = callback

    def cancel(self) -> None:
        self.callback = None

    def ring(self) -> None:
        if self.callback is not None:
            self.callback()


class VirtualClock:
    """A clock for tests, which moves only in `advance`. `start` is in seconds."""

    def __init__(self, start: float = 0) -> None:
        self._now = nanoseconds(start)
        self._alarms: list[tuple[int, int, _VirtualAlarm]] = []
        self._serial = count()
        self._watched: list[Callable[[], bool]] = []
        self._readings = 0

    def now(self) -> float:
        """The time in seconds."""
        return self._now / SECOND

    async def sleep(self, seconds: float) -> None:
        """Returns when `advance`, called by another task, has moved the clock this far."""
        if seconds <= 0:
            return await asyncio.sleep(0)
        woken = asyncio.Event()
        if seconds == inf:
            await woken.wait()
        alarm = self.call_at(self._now + nanoseconds(seconds), woken.set)
        try:
            await woken.wait()
        finally:
            alarm.cancel()

    async def advance(self, seconds: float) -> None:
        """Moves the clock. Schedulers and the tasks of this loop settle now, and at each deadline on the way."""
        if not 0 <= seconds < inf:
            raise ValueError(f"cannot advance the clock by {seconds} s")
        end = self._now + nanoseconds(seconds)
        await self._settle()
        while self._alarms and self._alarms[0][0] <= end:
            self._now = max(self._now, self._alarms[0][0])
            rung = False
            while self._alarms and self._alarms[0][0] <= self._now:
                alarm = heapq.heappop(self._alarms)[2]
                if alarm.callback is not None and not alarm.loop.is_closed():
                    alarm.loop.call_soon_threadsafe(alarm.ring)
                    rung = True
            if rung:
                await self._settle()
        self._now = max(self._now, end)

    async def _settle(self) -> None:
        # asyncio cannot say when every task is blocked, so wait for a run of turns in which nobody reads the clock.
        quiet = 0
        while quiet < QUIET_TURNS:
            readings = self._readings
            await asyncio.sleep(0)
            quiet = 0 if readings != self._readings or any(busy() for busy in self._watched) else quiet + 1

    def now_ns(self) -> int:
        self._readings += 1
        return self._now

    def call_at(self, instant: int, callback: Callable[[], None]) -> Alarm:
        alarm = _VirtualAlarm(callback)
        self._readings += 1
        if instant <= self._now:
            alarm.loop.call_soon(alarm.ring)
        else:
            heapq.heappush(self._alarms, (instant, next(self._serial), alarm))
        return alarm

    def watch(self, busy: Callable[[], bool]) -> Callable[[], None]:
        self._watched.append(busy)
        return lambda: self._watched.remove(busy)
