"""Snapshots, events, the log and the virtual clock."""

import asyncio
import logging
import math

import pytest

from apportion import EventKind, Scheduler, VirtualClock, reasons
from apportion.adapters.leases.scheduler import session_of
from tests.leases.rig import SLOT, config, queue, turns


async def test_a_snapshot_has_the_queues_the_nodes_and_who_holds_and_waits(start):
    rig = await start(config=config(queue("a", max={"gpu": 3}, guaranteed={"gpu": 1})))
    await rig.scheduler.add_node("box", {"gpu": range(4)}, labels={"model": "H100"})
    await rig.ask("h", {"gpu": 2}, queue="a", user="ann")
    await rig.ask("w", {"gpu": 2}, queue="a", user="bob")
    snapshot = await rig.step(7)
    (_, leaf), (node,), (held,), (waiting,) = snapshot.queues, snapshot.nodes, snapshot.held, snapshot.waiting
    two = {"gpu": 2}
    assert (leaf.name, leaf.allocated, leaf.pending) == ("root.a", two, two)
    assert (leaf.guaranteed, leaf.max) == ({"gpu": 1}, {"gpu": 3})
    assert (node.name, node.labels, node.capacity, node.free) == ("box", {"model": "H100"}, {"gpu": 4}, two)
    assert (held.name, held.user, held.node, held.units, held.waited) == ("h", "ann", "box", {"gpu": (0, 1)}, 0)
    assert (waiting.name, waiting.queue, waiting.user, waiting.resources) == ("w", "root.a", "bob", two)
    assert (waiting.waited, waiting.reason) == (7, reasons.QueueFull("root.a", "gpu", 2, 3))
    for struct in (snapshot, leaf, node, held):
        with pytest.raises(AttributeError):
            setattr(struct, struct.__struct_fields__[0], None)


async def test_changing_a_snapshot_does_not_change_a_node(start):
    rig = await start()
    await rig.scheduler.add_node("box", SLOT, labels={"model": "H100"})
    (await rig.step()).nodes[0].labels.clear()
    assert (await rig.step()).nodes[0].labels == {"model": "H100"}


async def test_a_dynamic_queue_goes_thirty_seconds_after_its_last_lease(start):
    rig = await start(SLOT)
    await rig.ask("job", queue="brief", hold=0)
    assert "root.brief" in [each.name for each in (await rig.step(29)).queues]
    assert "root.brief" not in [each.name for each in (await rig.step(1)).queues]


async def test_events_tell_the_life_of_a_lease_and_end_with_the_scheduler():
    clock = VirtualClock()
    async with Scheduler(capacity=SLOT, clock=clock) as scheduler:
        streams = scheduler.events(), scheduler.events()
        async with scheduler.lease(SLOT, name="job", user="ann"):
            await clock.advance(2)
        await clock.advance(0)
    for stream in streams:
        seen = [(each.kind, each.user, each.time) async for each in stream if each.name == "job"]
        assert seen == [(EventKind.ASKED, "ann", 0), (EventKind.ALLOCATED, "ann", 0), (EventKind.RELEASED, "ann", 2)]


async def test_a_waiting_reader_is_woken_and_events_give_the_cause(start):
    rig = await start(SLOT, config(queue("sure", guaranteed=SLOT), queue("default")))

    async def first(kind, stream):
        async with stream:
            return await anext(event async for event in stream if event.kind is kind)

    readers = [first(kind, rig.scheduler.events()) for kind in (EventKind.PREEMPTED, EventKind.ASK_REJECTED)]
    reading = asyncio.gather(*readers)
    await rig.ask("borrower")
    await rig.ask("asker", queue="sure", timeout=2)
    await rig.step(2)
    revoked, refused = reading.result()
    assert (revoked.name, revoked.reason) == ("borrower", reasons.Preempted("root.sure"))
    assert (refused.name, refused.waited, refused.resources) == ("asker", 2, SLOT)


async def test_a_slow_reader_loses_the_oldest_events_and_is_told(start, monkeypatch):
    monkeypatch.setattr("apportion.adapters.leases.events.CAPACITY", 10)
    rig = await start(SLOT)
    stream = rig.scheduler.events()
    for n in range(10):
        await rig.ask(f"job-{n}", hold=0)
    await stream.aclose()
    await rig.ask("too late", hold=0)
    names = [event.name async for event in stream]
    assert len(names) == 10 and stream.dropped >= 20 and "job-9" in names and not {"job-0", "too late"} & set(names)


async def test_a_stream_that_is_dropped_stops_listening(start):
    rig = await start(SLOT)
    listeners = session_of(rig.scheduler).dispatcher._runtime.listeners
    stream = rig.scheduler.events()
    assert listeners
    del stream
    assert not listeners


async def test_ordinary_use_prints_nothing_and_logs_no_warning(start, capfd, caplog):
    rig = await start(SLOT)
    await rig.ask("h")
    await rig.refusal(timeout=0)
    await rig.refusal({"slot": 2})
    assert capfd.readouterr() == ("", "") and all(record.levelno < logging.WARNING for record in caplog.records)


async def test_the_clock_stops_at_each_deadline_on_the_way():
    clock, woken = VirtualClock(), []

    async def tick(period):
        while True:
            await clock.sleep(period)
            woken.append(clock.now())

    tasks = [asyncio.create_task(tick(period)) for period in (0.3, 0.5, math.inf)]
    await turns(50)
    assert (clock.now(), woken) == (0, [])
    for _ in range(10):
        await clock.advance(0.1)
    assert (clock.now(), woken) == (1, [0.3, 0.5, 0.6, 0.9, 1])
    assert all(task.cancel() for task in tasks)


@pytest.mark.parametrize("seconds", [-1, math.nan, math.inf])
async def test_the_clock_only_moves_forward_by_a_finite_time(seconds):
    with pytest.raises(ValueError, match="cannot advance"):
        await VirtualClock().advance(seconds)
