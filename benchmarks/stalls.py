"""How long the host's event loop is kept waiting while the `tenants` workload runs on it."""

from __future__ import annotations

import asyncio
import tempfile
from statistics import quantiles
from time import perf_counter

from apportion.adapters.fake_rm.scenario import messages_of, read_scenario
from apportion.rm import Allocated, Dispatcher, FakeRM, Register, Reply
from benchmarks.against_yunikorn import write_workload


async def report(seed: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        scenario = read_scenario(write_workload(folder, "tenants", 1, seed))
    setup, work = (messages_of(step, FakeRM()) for step in scenario.steps)
    allocated = 0

    def count(reply: Reply) -> None:
        nonlocal allocated
        allocated += isinstance(reply, Allocated)

    async with Dispatcher(count) as dispatcher:
        await dispatcher.call(Register(scenario.config), *setup)
        done, stalls = asyncio.ensure_future(dispatcher.call(*work)), []
        while not done.done():
            before = perf_counter()
            await asyncio.sleep(0)
            stalls.append(1000 * (perf_counter() - before))
    cuts = quantiles(stalls, n=100)
    print(
        f"host loop during tenants ({allocated} allocations, {len(stalls)} turns): "
        f"median stall {cuts[49]:.1f} ms, 99% under {cuts[98]:.1f} ms, longest {max(stalls):.0f} ms\n"
    )
