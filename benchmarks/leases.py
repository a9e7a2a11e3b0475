"""The cost of a lease, beside `anyio.CapacityLimiter` and Dask. Every holder yields to the loop once."""

from __future__ import annotations

import asyncio
import gc
import logging
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from time import perf_counter
from typing import Any

import anyio

from apportion import Scheduler

SLOTS = 4
JOBS = 10_000
Request = Callable[[int], AbstractAsyncContextManager[Any]]


def tenant(number: int) -> dict[str, Any]:
    """One of 20 queues and one of 100 users, in every combination."""
    return {"queue": f"q{number % 20}", "user": f"u{number // 20 % 100}"}


async def hold(request: Request, number: int) -> None:
    async with request(number):
        await asyncio.sleep(0)


async def one_by_one(request: Request) -> None:
    for number in range(JOBS):
        await hold(request, number)


async def all_at_once(request: Request) -> None:
    await asyncio.gather(*(hold(request, number) for number in range(JOBS)))


async def microseconds(job: Awaitable[None], count: int) -> float:
    gc.collect()
    started = perf_counter()
    await job
    return (perf_counter() - started) / count * 1e6


async def beside_a_limiter(pattern: Callable[[Request], Awaitable[None]], runs: int) -> None:
    limiter, theirs, ours = anyio.CapacityLimiter(SLOTS), [], []
    for _ in range(runs):
        theirs.append(await microseconds(pattern(lambda _: limiter), JOBS))
        async with Scheduler(capacity={"gpu": SLOTS}) as scheduler:
            options = [tenant(number) if pattern is all_at_once else {} for number in range(JOBS)]
            ours.append(await microseconds(pattern(lambda n: scheduler.lease({"gpu": 1}, **options[n])), JOBS))  # noqa: B023
    name = "alone" if pattern is one_by_one else f"{JOBS:,} waiting"
    print(
        f"{name:15} lease {min(ours):5.0f} µs ({1e6 / min(ours):,.0f} a second), "
        f"CapacityLimiter {min(theirs):3.0f} µs: {min(ours) / min(theirs):.1f} times"
    )


async def free_lease(runs: int) -> None:
    """Taken and released, with no turn of the loop between."""
    async with Scheduler(capacity={"gpu": SLOTS}) as scheduler:

        async def take_and_release() -> None:
            for _ in range(JOBS):
                async with scheduler.lease({"gpu": 1}):
                    pass

        costs = [await microseconds(take_and_release(), JOBS) for _ in range(runs)]
    print(f"free            lease {min(costs):5.0f} µs")


async def draining(runs: int, tenants: int) -> None:
    """The grants alone: the clock starts when everyone is already waiting."""
    costs = []
    for _ in range(runs):
        async with Scheduler(capacity={"gpu": SLOTS}) as scheduler:
            blocker = await scheduler.acquire({"gpu": SLOTS})
            jobs = asyncio.ensure_future(all_at_once(lambda n: scheduler.lease({"gpu": 1}, **tenant(n % tenants))))
            while len((await scheduler.snapshot()).waiting) < JOBS:
                await asyncio.sleep(0)
            asyncio.get_running_loop().call_soon(blocker.release)
            costs.append(await microseconds(jobs, JOBS))
    print(f"{JOBS:,} waiting  grant {min(costs):5.0f} µs ({1e6 / min(costs):,.0f} a second), tenants: {tenants:,}")


async def with_dask() -> None:
    import distributed.utils
    from distributed import Client, Worker
    from distributed import Scheduler as Dask

    async def job(number: int) -> None:
        await asyncio.sleep(0)

    # Even in process, Dask finds its own address by pointing a socket at a public host.
    distributed.utils._get_ip = lambda *_, **__: "127.0.0.1"
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    quiet: dict[str, Any] = {"protocol": "inproc", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    async with (
        Dask(**quiet) as dask,
        Worker(dask.address, nthreads=SLOTS, resources={"gpu": SLOTS}, **quiet),
        Client(dask.address, asynchronous=True) as client,
    ):

        async def run() -> None:
            await client.gather(client.map(job, range(JOBS), resources={"gpu": 1}, pure=False))

        cost = await microseconds(run(), JOBS)
    print(f"{JOBS:,} waiting  Dask  {cost:5.0f} µs ({1e6 / cost:,.0f} a second)")


async def report(runs: int) -> None:
    await free_lease(runs)
    await beside_a_limiter(one_by_one, runs)
    await beside_a_limiter(all_at_once, runs)
    await draining(runs, 1)
    await draining(runs, 2_000)
    await with_dask()


if __name__ == "__main__":
    asyncio.run(report(6))
