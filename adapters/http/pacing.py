"""Keeps long work from holding up the loop that schedules: in pieces, or in a thread."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Final, TypeVar

import anyio.to_thread
from anyio.lowlevel import RunVar

CHUNK: Final = 100
SMALL_JOB: Final = 1000
MAX_THREADS: Final = 4

_LIMITER: Final = RunVar[anyio.CapacityLimiter]("apportion threads")

Item = TypeVar("Item")


def chunked(items: Sequence[Item], size: int = CHUNK) -> Iterator[tuple[Item, ...]]:
    return (tuple(items[start : start + size]) for start in range(0, len(items), size))


async def in_thread(work: Callable[..., Item], *arguments: object) -> Item:
    """Not in the host's pools: when all their threads wait for leases, an operator most needs an answer."""
    if (limiter := _LIMITER.get(None)) is None:
        _LIMITER.set(limiter := anyio.CapacityLimiter(MAX_THREADS))
    return await anyio.to_thread.run_sync(work, *arguments, abandon_on_cancel=True, limiter=limiter)


async def aside(size: int, work: Callable[[], Item]) -> Item:
    """Does work on that many frozen things: on the loop if they are few, and otherwise in a thread."""
    return work() if size < SMALL_JOB else await in_thread(work)
