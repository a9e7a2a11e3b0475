"""How the cost of a grant and of a cancellation depends on what waits, and on how much."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Callable, Mapping
from itertools import count
from typing import Any, NamedTuple

from apportion import Capacity, Lease, Scheduler
from benchmarks.leases import SLOTS, microseconds, tenant

SIZES = 5_000


class Case(NamedTuple):
    name: str
    nodes: int
    capacity: Capacity
    size: Callable[[random.Random], Mapping[str, float]]
    waiters: tuple[int, ...] = (100, 100_000)
    turns: int = 2_000
    estimates: bool = False


def one_gpu(_: random.Random) -> dict[str, float]:
    return {"gpu": 1}


def any_memory(rng: random.Random) -> dict[str, float]:
    return {"gpu": 1, "memory": rng.randint(1, SIZES)}


def mixed(rng: random.Random) -> dict[str, float]:
    return {"gpu": rng.choice([1, 1, 1, 2, 4, 8]), "memory": rng.randint(1, SIZES)}


def any_share(rng: random.Random) -> dict[str, float]:
    return {"gpu": rng.randint(1, 1000) / 1000}


BOX = {"gpu": 8, "memory": SLOTS * SIZES}
CASES = (
    Case("one shape", 1, {"gpu": SLOTS}, one_gpu),
    Case("5,000 shapes", 1, {"gpu": SLOTS, "memory": SLOTS * SIZES}, any_memory),
    Case("mixed, 8 nodes", 8, BOX, mixed, (100, 20_000)),
    Case("mixed, 64 nodes", 64, BOX, mixed, (100, 20_000)),
    Case("mixed, 1,000 nodes", 1_000, BOX, mixed, (100, 5_000), 200),
    Case("mixed, with estimates", 1, BOX, mixed, (100, 2_000), 100, estimates=True),
    Case("1,000 sizes of share", 1, {"gpu": range(8)}, any_share, (100, 2_000), 100),
)


async def behind(case: Case, waiters: int) -> tuple[float, float]:
    """Microseconds for a release and for a cancellation, each with the arrivals that keep the number of waiters."""
    rng, held = random.Random(1), list[Lease]()
    waiting: dict[int, asyncio.Task[Any]] = {}
    numbers = count()
    async with Scheduler(max_waiting=2 * waiters) as scheduler:
        for number in range(case.nodes):
            await scheduler.add_node(f"node-{number}", case.capacity)

        async def wait(number: int) -> None:
            duration = rng.randint(100, 1000) if case.estimates else None
            held.append(await scheduler.acquire(case.size(rng), duration=duration, **tenant(rng.randrange(2_000))))
            del waiting[number]

        async def top_up() -> None:
            await asyncio.sleep(0)
            while len(waiting) < waiters or not held:
                while len(waiting) < waiters:
                    number = next(numbers)
                    waiting[number] = asyncio.create_task(wait(number))
                await asyncio.sleep(0)

        async def releases() -> None:
            for _ in range(case.turns):
                held.pop(rng.randrange(len(held))).release()
                await top_up()
            await scheduler.undrain_node("node-0")  # It changes nothing, and returns when the scheduler has caught up.

        async def cancellations(victims: list[int]) -> None:
            for turn in range(case.turns):
                if (task := waiting.pop(victims[turn % len(victims)], None)) is not None:
                    task.cancel()
                await top_up()
                victims[turn % len(victims)] = next(reversed(waiting))
            await scheduler.undrain_node("node-0")

        await top_up()
        await releases()  # Until every tenant has been seen, a request also makes an application.
        release = await microseconds(releases(), case.turns)
        victims = rng.sample(list(waiting), min(waiters, case.turns))
        cancellation = await microseconds(cancellations(victims), case.turns)
        tasks = list(waiting.values())
    await asyncio.gather(*tasks, return_exceptions=True)
    return release, cancellation


async def report() -> None:
    print("\nleases                 waiters  grant µs  cancellation µs")
    for case in CASES:
        for waiters in case.waiters:
            grant, cancellation = await behind(case, waiters)
            print(f"{case.name:22} {waiters:7,} {grant:9.0f} {cancellation:16.0f}", flush=True)


if __name__ == "__main__":
    asyncio.run(report())
