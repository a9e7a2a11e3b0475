"""Three tenants compete for two boxes of GPUs: who gets what, why the others wait, and a guarantee taken back."""

import asyncio
import time
from contextlib import suppress

from apportion import Config, LeaseError, Scheduler

QUEUES = """
partitions:
  - nodesortpolicy: {type: binpacking, resourceweights: {gpu: 1}}
    queues:
      - name: root
        submitacl: "*"
        properties: {preemption.delay: 1s}
        queues:
          - {name: search, resources: {guaranteed: {gpu: 4}}}
          - {name: research, resources: {max: {gpu: 2}}}
          - {name: batch}
"""
START = time.monotonic()


def say(tenant: str, job: str, news: str) -> None:
    print(f"{time.monotonic() - START:4.1f} s  {tenant:<9} {job:<9} {news}")


async def run(scheduler: Scheduler, tenant: str, job: str, *, gpus: int, seconds: float) -> None:
    try:
        async with scheduler.lease({"gpu": gpus}, queue=tenant, name=job, timeout=30) as lease:
            say(tenant, job, f"gets GPUs {list(lease.units['gpu'])} of {lease.node} after {lease.waited:.1f} s")
            with suppress(TimeoutError):  # The work is a sleep, which a revocation cuts short.
                await asyncio.wait_for(lease.wait_revoked(), seconds)
            say(tenant, job, f"saves and leaves: {lease.revoked.reason}" if lease.revoked else "is done")
    except LeaseError as error:
        say(tenant, job, f"is refused: {error}")


async def say_who_waits(scheduler: Scheduler) -> None:
    await asyncio.sleep(0.3)
    for each in (await scheduler.snapshot()).waiting:
        say(each.queue.removeprefix("root."), each.name, f"waits: {each.reason}")


async def main() -> None:
    print("Two boxes of 4 GPUs. search is guaranteed 4, research may use at most 2, and batch borrows what is idle.\n")
    async with Scheduler(Config.parse(QUEUES)) as scheduler, asyncio.TaskGroup() as jobs:
        await scheduler.add_node("box-1", {"gpu": range(4)})
        await scheduler.add_node("box-2", {"gpu": range(4)})

        for number in (1, 2, 3):
            jobs.create_task(run(scheduler, "batch", f"embed-{number}", gpus=2, seconds=3.5))
        jobs.create_task(run(scheduler, "research", "trial-1", gpus=2, seconds=3))
        jobs.create_task(run(scheduler, "research", "trial-2", gpus=1, seconds=1))
        jobs.create_task(run(scheduler, "research", "sweep", gpus=4, seconds=1))
        await asyncio.sleep(0.3)

        jobs.create_task(run(scheduler, "search", "rerank", gpus=4, seconds=1))
        await say_who_waits(scheduler)


if __name__ == "__main__":
    asyncio.run(main())
