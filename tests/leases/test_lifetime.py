"""Starting and stopping, cancellation, dropped leases, threads, and the group resolver."""

import asyncio
import gc
import selectors
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from apportion import (
    Forbidden,
    InvalidRequest,
    LeaseTimeout,
    Revoked,
    Scheduler,
    SchedulerClosed,
    VirtualClock,
    reasons,
)
from apportion.adapters.leases.scheduler import follow_sessions, session_of
from apportion.core.room import Room
from tests.leases.rig import SLOT, Rig, config, queue, turns
from tests.remote import PATIENCE


async def test_leaving_fails_every_waiter_revokes_every_holder_and_leaves_no_task():
    rig, before = Rig(capacity={"slot": 3}), asyncio.all_tasks()
    async with rig.scheduler:
        lease = await rig.scheduler.acquire(SLOT)
        holder, graceful, waiter = await rig.ask("h"), await rig.ask("g", grace=5), await rig.ask("w")
    assert asyncio.all_tasks() <= before | {holder.task, graceful.task, waiter.task}
    assert lease.revoked.reason == holder.revoked.reason == reasons.Closed()
    lease.release()
    holder.go.set()
    await rig.clock.advance(5)
    assert holder.task.done() and [type(job.error) for job in (waiter, graceful)] == [SchedulerClosed, Revoked]


@pytest.mark.parametrize("used", [False, True])
async def test_use_outside_the_block_raises(used):
    scheduler = Scheduler(capacity=SLOT)
    if used:
        async with scheduler:
            unentered = scheduler.lease(SLOT)
        with pytest.raises(SchedulerClosed):
            await unentered.__aenter__()
    for call, *arguments in [
        (scheduler.acquire, SLOT), (scheduler.gang, [SLOT]), (scheduler.add_node, "a", SLOT),
        (scheduler.update_node, "local", SLOT), (scheduler.drain_node, "local"), (scheduler.undrain_node, "local"),
        (scheduler.remove_node, "local"), (scheduler.reload, config()), (scheduler.snapshot,), (scheduler.events,),
    ]:  # fmt: skip
        with pytest.raises(SchedulerClosed):
            await call(*arguments)


async def test_entering_again_starts_afresh_and_an_old_release_frees_nothing():
    rig = Rig(capacity=SLOT)
    async with rig.scheduler:
        with pytest.raises(RuntimeError, match="already running"):
            await rig.scheduler.__aenter__()
        old = await rig.scheduler.acquire(SLOT)
        await rig.scheduler.add_node("extra", SLOT)
    async with rig.scheduler:
        holder, waiter = await rig.ask("h"), await rig.ask("w")
        old.release()
        await rig.step()
        assert holder.holding and waiter.waiting
        await rig.finish()


async def test_the_scheduler_and_a_lease_can_be_left_in_another_task():
    scheduler = Scheduler(capacity=SLOT)
    await asyncio.create_task(scheduler.__aenter__())
    block = scheduler.lease(SLOT)
    await asyncio.create_task(block.__aenter__())
    await asyncio.create_task(block.__aexit__(None, None, None))
    lease = await scheduler.acquire(SLOT, timeout=0)
    await asyncio.create_task(scheduler.__aexit__(None, None, None))
    assert lease.revoked


async def test_an_exception_from_the_body_passes_through_unwrapped():
    with pytest.raises(KeyError):
        async with Scheduler(capacity=SLOT) as scheduler, scheduler.lease(SLOT, grace=1):
            raise KeyError


async def test_a_block_that_is_cancelled_still_stops_its_scheduler():
    before = asyncio.all_tasks()
    with anyio.CancelScope() as scope:
        async with Scheduler(capacity=SLOT) as scheduler:
            lease = await scheduler.acquire(SLOT)
            scope.cancel()
            await anyio.sleep_forever()
    assert scope.cancelled_caught and lease.revoked and asyncio.all_tasks() == before


async def test_a_stopped_scheduler_is_collected():
    async with Scheduler(capacity=SLOT) as scheduler, scheduler.lease(SLOT):
        references = [weakref.ref(scheduler), weakref.ref(session_of(scheduler))]
    del scheduler
    await turns(1)
    gc.collect()
    assert not any(reference() for reference in references)


@pytest.mark.parametrize("inline", [True, False])
async def test_a_broken_invariant_fails_every_waiter_and_raises_out_of_the_block(monkeypatch, inline):
    rig = Rig(capacity={"slot": 2})
    with pytest.raises(ZeroDivisionError):
        async with rig.scheduler:
            kept, released = await rig.scheduler.acquire(SLOT), await rig.scheduler.acquire(SLOT)
            waiter = await rig.ask("w")
            monkeypatch.setattr(Room, "give", lambda *_: 1 / 0)
            released.release() if inline else await anyio.to_thread.run_sync(released.release)
            await rig.clock.advance(0)
            with pytest.raises(SchedulerClosed):
                await rig.scheduler.acquire(SLOT)
            with pytest.raises(SchedulerClosed):
                rig.scheduler.events()
            seen = type(waiter.error), kept.revoked.reason
    assert seen == (SchedulerClosed, reasons.Closed())


class CountingClock(VirtualClock):
    rings = 0

    def call_at(self, instant, callback):
        def ring():
            self.rings += 1
            callback()

        return super().call_at(instant, ring)


@pytest.mark.parametrize("waiters", [0, 3])
async def test_an_idle_scheduler_never_wakes(waiters):
    clock = CountingClock()
    settings = config(queue("sure", guaranteed=SLOT), queue("default"))
    async with Scheduler(settings, capacity=SLOT, clock=clock) as scheduler, scheduler.lease(SLOT, preemptible=False):
        tasks = [asyncio.create_task(scheduler.acquire(SLOT, queue="sure")) for _ in range(waiters)]
        await clock.advance(60)
        rings = clock.rings
        await clock.advance(86_400)
        assert clock.rings == rings
        for task in tasks:
            task.cancel()


async def test_two_schedulers_share_nothing(start):
    one, two = await start(SLOT), await start(SLOT)
    holders = [await rig.ask("h") for rig in (one, two)]
    waiters = [await rig.ask("w", timeout=5) for rig in (one, two)]
    await one.step(5)
    assert type(waiters[0].error) is LeaseTimeout and waiters[1].waiting
    await holders[1].leave()
    assert waiters[1].holding and holders[0].holding


async def test_the_hosts_own_timeouts_leave_nothing_waiting(start):
    rig = await start(SLOT)
    await rig.ask("h")
    with pytest.raises(TimeoutError) as caught:
        async with asyncio.timeout(0):
            await rig.scheduler.acquire(SLOT)
    with anyio.move_on_after(0) as scope:
        await rig.scheduler.acquire(SLOT)
    assert type(caught.value) is TimeoutError and scope.cancelled_caught and not (await rig.step()).waiting


@pytest.mark.parametrize("delay", range(4))
@pytest.mark.parametrize("release_first", [True, False])
async def test_a_cancel_scope_that_meets_a_grant_leaves_nothing_held(start, delay, release_first):
    rig = await start(SLOT)
    held, scope = await rig.scheduler.acquire(SLOT), anyio.CancelScope()

    async def work():
        with scope:
            async with rig.scheduler.lease(SLOT):
                await anyio.sleep_forever()

    task = asyncio.create_task(work())
    last = await rig.ask("last")
    for action in (held.release, scope.cancel) if release_first else (scope.cancel, held.release):
        action()
        await turns(delay)
    await rig.step()
    assert task.done() and scope.cancelled_caught and last.holding


async def test_a_dropped_lease_warns_and_is_released(start):
    rig = await start(SLOT)
    lease = await rig.scheduler.acquire(SLOT, name="forgotten")
    waiter = await rig.ask("w")
    with pytest.warns(ResourceWarning, match="forgotten"):
        del lease
    await rig.step()
    assert waiter.holding


def test_a_lease_that_is_collected_as_the_loop_goes_to_sleep_wakes_it():
    garbage = []

    class Collecting(selectors.DefaultSelector):
        def select(self, timeout=None):
            if timeout == 0 or not garbage:
                return super().select(timeout)
            garbage.clear()
            ready = super().select(0)
            assert ready, "the loop would have slept through the release"
            return ready

    async def main():
        async with Scheduler(capacity=SLOT) as scheduler:
            garbage.append(await scheduler.acquire(SLOT))
            (await scheduler.acquire(SLOT)).release()

    with (
        pytest.warns(ResourceWarning),
        asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(Collecting())) as runner,
    ):
        runner.run(main())


@pytest.mark.filterwarnings("error")
async def test_a_lease_that_is_released_or_in_a_block_does_not_warn(start):
    rig = await start(SLOT)
    (await rig.scheduler.acquire(SLOT)).release()
    async with rig.scheduler.lease(SLOT):
        gc.collect()
        assert len((await rig.step()).held) == 1


async def test_a_request_is_good_for_one_block(start):
    block = (await start({"slot": 2})).scheduler.lease(SLOT)
    async with block:
        with pytest.raises(RuntimeError, match="has been used"):
            await block.__aenter__()


async def test_a_plain_with_works_only_in_a_worker_thread_and_without_grace(start):
    rig = await start({"gpu": range(2)})

    def work(**options):
        with rig.scheduler.gang([{"gpu": 1}] * 2, **options) as leases:
            return [lease.units["gpu"] for lease in leases]

    with pytest.raises(RuntimeError, match="async with"):
        work()
    with pytest.raises(InvalidRequest):
        await asyncio.to_thread(work, grace=1)
    assert await asyncio.to_thread(work) == [(0,), (1,)]
    await rig.ask("h", {"gpu": 1})
    with pytest.raises(LeaseTimeout):
        await asyncio.to_thread(work, timeout=0)


async def test_a_release_from_a_thread_is_in_effect_for_whatever_follows_it(start):
    rig = await start(SLOT)
    for _ in range(20):
        lease = await rig.scheduler.acquire(SLOT, timeout=0)
        thread = threading.Thread(target=lease.release)
        thread.start()
        thread.join()
    assert not (await rig.scheduler.snapshot()).held


async def test_another_loop_can_change_nodes_and_be_cancelled_by_its_grace(start):
    scheduler = (await start()).scheduler

    async def elsewhere():
        await scheduler.add_node("a", SLOT)
        async with scheduler.lease(SLOT, grace=0):
            assert len((await scheduler.snapshot()).held) == 1
            await scheduler.remove_node("a")
            await asyncio.sleep(10)

    with pytest.raises(Revoked):
        await asyncio.to_thread(asyncio.run, elsewhere())


async def test_the_resolver_gives_groups_to_those_who_come_without(start):
    directory = {"ann": ["staff"], "bob": ["guests"]}
    settings = config(queue("default", submitacl=" staff"), submitacl="")
    scheduler = (await start(SLOT, settings, resolver=directory.__getitem__)).scheduler
    for options in ({"user": "ann"}, {"user": "stranger", "groups": ["staff"]}):
        async with scheduler.lease(SLOT, timeout=0, **options) as lease:
            assert lease.queue == "root.default"
    for user in ("bob", "stranger"):
        with pytest.raises(Forbidden):
            await scheduler.acquire(SLOT, user=user)


async def test_a_slow_resolver_holds_up_nobody_else_and_its_waiters_can_leave(start):
    answer = threading.Event()
    rig = await start(SLOT, resolver=lambda user: answer.wait() and ["staff"])
    try:
        gone = await rig.ask("gone", user="ann")
        assert (await rig.ask("other", groups=["staff"], hold=1)).holding
        await gone.cancel()
        await rig.step(1)
    finally:
        answer.set()
    async with rig.scheduler.lease(SLOT, user="ann"):
        assert rig.order == ["other"]


async def test_a_timeout_also_ends_the_wait_for_a_resolver(start):
    answer = threading.Event()
    rig = await start(SLOT, resolver=lambda user: answer.wait() and ["staff"])
    waiter = asyncio.create_task(rig.scheduler.acquire(SLOT, timeout=5))
    try:
        await rig.clock.advance(5)
        with pytest.raises(LeaseTimeout, match="group resolver"):
            await waiter
    finally:
        answer.set()


async def test_the_resolver_runs_while_every_thread_of_the_host_waits_for_a_lease(start):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    scheduler = (await start(SLOT, resolver=lambda user: ["staff"])).scheduler

    def work():
        with scheduler.lease(SLOT) as lease:
            return lease.node

    assert await asyncio.wait_for(asyncio.to_thread(work), PATIENCE) == "local"


async def test_a_file_is_reloaded_while_every_thread_of_the_host_is_taken(start, tmp_path):
    scheduler, file = (await start(SLOT)).scheduler, tmp_path / "queues.yaml"
    file.write_text(config(queue("new")).text)
    threads = anyio.to_thread.current_default_thread_limiter()
    threads.total_tokens = 1
    await threads.acquire_on_behalf_of("a handler that waits for a lease")
    await asyncio.wait_for(scheduler.reload(file), PATIENCE)
    assert "root.new" in [each.name for each in (await scheduler.snapshot()).queues]


async def test_nobody_can_ask_before_the_start_is_complete():
    scheduler, sessions = Scheduler(capacity=SLOT), []

    def ask_too_early(session):
        with pytest.raises(SchedulerClosed):
            scheduler.lease(SLOT)
        sessions.append(session)

    follow_sessions(scheduler, ask_too_early)
    async with scheduler:
        assert sessions == [session_of(scheduler)]
