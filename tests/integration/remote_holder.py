"""A client process: `python remote_holder.py ROLE URL [DIRECTORY]`. It tells what happens on standard output."""

import asyncio
import fcntl
import random
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from apportion import connect

GPU = {"gpu": 1}


def say(*words):
    print(*words, flush=True)


async def hold(scheduler):
    lease = await scheduler.acquire(GPU, name="H")
    say("held")
    revocation = await lease.wait_revoked()
    say("revoked", revocation.reason.code)
    await asyncio.to_thread(sys.stdin.readline)
    lease.release()
    lease.release()
    async with scheduler.lease({"db": 1}):  # The server has seen the releases by the time it grants this.
        say("released")


async def spin(scheduler):
    async with scheduler.lease(GPU, name="H") as lease:
        say("held")
        end = time.monotonic() + float(sys.argv[3])
        while time.monotonic() < end:
            pass
        say("revoked" if lease.revoked else "kept")
        sys.stdin.readline()


async def churn(scheduler):
    """The kernel is the judge: a holder locks a file for each of its units, and a second lock fails."""

    async def use(members, seconds):
        async with scheduler.gang([GPU] * members) as gang:
            with ExitStack() as files:
                try:
                    for lease in gang:
                        file = files.enter_context(Path(sys.argv[3], str(lease.units["gpu"][0])).open("w"))
                        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    say("granted")
                except BlockingIOError:
                    say("shared")
                await asyncio.sleep(seconds)

    async def work(longest):
        while True:
            await use(random.choice([1, 1, 2]), random.uniform(0, longest))

    # The first holds its unit across every restart, so a server that forgets it is sure to show.
    await asyncio.gather(use(1, 3600), *(work(longest) for longest in (0, 0, 0.002, 0.002, 0.01, 0.05)))


async def main():
    async with connect(sys.argv[2]) as scheduler:
        await {"hold": hold, "spin": spin, "churn": churn}[sys.argv[1]](scheduler)


if __name__ == "__main__":
    asyncio.run(main())
