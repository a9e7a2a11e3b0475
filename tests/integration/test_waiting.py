"""What a waiting ask tells: its allocation log, its events, and the autoscaling signal."""

import pytest

from apportion.core.events import EventKind
from apportion.rm import NeedsCapacity, Release
from tests.integration.rig import Rig, app, ask, config, member, node, placeholder, queue

USER_QUOTA, QUEUE_QUOTA = "Not enough user quota", "Not enough queue quota"
NO_PREEMPTION = {"enabled": False}
ANN_MAY_HAVE_2 = [{"users": ["ann"], "maxresources": {"gpu": 2}}]


def signalled(fake):
    fake.wait(2)
    return [reply.key for reply in fake.received(NeedsCapacity)]


def quota_events(fake):
    kinds = (EventKind.QUOTA_EXCEEDED, EventKind.QUOTA_AVAILABLE)
    return [(event.kind, event.name, event.detail) for event in fake.events if event.kind in kinds]


@pytest.mark.parametrize(("settings", "message"), [({"max": 2}, QUEUE_QUOTA), ({"limits": ANN_MAY_HAVE_2}, USER_QUOTA)])
def test_a_full_quota_is_logged_with_one_event_each_way(settings, message):
    fake = Rig(config(queue("a", **settings), preemption=NO_PREEMPTION))
    fake.send(node("n1", 8), app("x"), ask("x-1", 2), ask("x-2", 1))
    fake.wait(60)
    assert (fake.allocation_log("x-2"), fake.ask("x-2").attempted) == ({message}, message == QUEUE_QUOTA)
    assert quota_events(fake) == [(EventKind.QUOTA_EXCEEDED, "x-2", message)]
    fake.send(Release("x", "x-1"))
    fake.wait(60)
    assert quota_events(fake)[1:] == [(EventKind.QUOTA_AVAILABLE, "x-2", message)]


def test_plain_lack_of_room_is_not_logged():
    fake = Rig(config(preemption=NO_PREEMPTION))
    fake.send(node("n1", 2), node("n2", 2), app("x"), ask("x-1", 3))
    fake.wait(60)
    assert (fake.allocation_log("x-1"), fake.ask("x-1").attempted) == (set(), True)


def test_preemption_logs_why_it_did_not_help():
    fake = Rig()
    fake.send(node("n1", 1), app("old"), ask("old-1", 1, priority=5), app("x", "b"), ask("x-1", 1))
    fake.send(ask("x-2", 1, required_node="n1"))
    assert fake.allocation_log("x-1") == {QUEUE_QUOTA, "Preemption preconditions failed", "Preemption does not help"}
    fake.wait(31)
    assert "Preemption queue guarantees check failed" in fake.allocation_log("x-1")
    assert "No fit on required node, preemption does not help" in fake.allocation_log("x-2")


def test_the_life_of_an_ask_in_events():
    fake = Rig()
    fake.send(app("x"), ask("x-1", 1))
    fake.wait(5)
    fake.send(node("n1", 1))
    fake.wait(7)
    fake.send(Release("x", "x-1"))
    asked, allocated, released = (event for event in fake.events if event.name == "x-1")
    assert (asked.kind, asked.queue, asked.user) == (EventKind.ASKED, "root.a", "ann")
    assert (allocated.kind, allocated.node, round(allocated.waited)) == (EventKind.ALLOCATED, "n1", 5)
    assert (released.kind, released.detail, round(released.held)) == (EventKind.RELEASED, "STOPPED_BY_RM", 7)


@pytest.mark.parametrize("properties", [{}, {"application.unschedasks.backoff": "1"}], ids=["plain", "back-off"])
def test_an_empty_cluster_signals_each_ask_once(properties):
    fake = Rig(config(queue("a", properties=properties)))
    fake.send(app("x"), ask("x-1", 1))
    assert signalled(fake) == ["x-1"]
    fake.send(ask("x-2", 1))
    assert signalled(fake) == ["x-1", "x-2"]


@pytest.mark.parametrize("settings", [{"max": 2}, {"limits": ANN_MAY_HAVE_2}], ids=["queue", "user"])
def test_asks_signalled_earlier_use_up_the_headroom_of_other_applications(settings):
    fake = Rig(config(queue("a", **settings)))
    fake.send(app("x"), ask("x-1", 1))
    assert signalled(fake) == ["x-1"]
    fake.send(app("y"), ask("y-1", 2), ask("y-2", 1), ask("y-3", 1))
    assert signalled(fake) == ["x-1", "y-2"]
    fake.send(Release("x", "x-1"), Release("y", "y-2"))
    assert signalled(fake) == ["x-1", "y-2", "y-1"]


def test_reserved_asks_and_placeholders_are_signalled_but_not_required_nodes_or_held_members():
    fake = Rig()
    fake.send(node("n1", 4), node("n2", 3), app("old"), ask("old-1", 3, node="n1"), app("x"))
    fake.send(ask("x-1", 4, created=0), ask("x-2", 1, required_node="n9"), placeholder("x-3", 9), member("x-4", 9))
    assert (signalled(fake), fake.reserved) == (["x-1", "x-3"], {"x-1": "n1"})


def test_an_application_without_a_slot_is_not_signalled():
    fake = Rig(config(queue("a", maxapplications=1)))
    fake.send(node("n1", 1), app("x"), ask("x-1", 1), app("y"), ask("y-1", 1))
    assert signalled(fake) == []
