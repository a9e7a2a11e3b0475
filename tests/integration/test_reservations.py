import pytest

from apportion.core.events import EventKind
from apportion.rm import Release, UpdateNode
from tests.integration.rig import Rig, amounts, app, ask, config, node, queue

CANCELLED, LEFT = "reservation cancelled", "reservation left in place"
MINUTE = 60


def fragmented(text=None):
    """Two nodes of 4, with 2 free on `n1` and 1 on `n2`, held by work that nothing can preempt."""
    fake = Rig(text)
    fake.send(node("n1", 4), node("n2", 4), app("old"), app("x"), app("d", "b"))
    fake.send(ask("old-1", 2, node="n1", priority=9), ask("old-2", 3, node="n2", priority=9))
    return fake


def reserving(text=None):
    fake = fragmented(text)
    fake.send(ask("x-1", 3))
    fake.wait(3)
    assert fake.reserved == {"x-1": "n1"}
    return fake


def test_a_required_node_cancels_an_ordinary_reservation_and_logs_both_asks():
    fake = reserving()
    fake.send(ask("d-1", 1, required_node="n1", priority=-5))
    assert fake.allocated["d-1"] == "n1"
    assert fake.logged(CANCELLED, LEFT) == [
        {"event": CANCELLED, "cause": "required node", "node": "n1"}
        | {"app": "x", "ask": "x-1", "for_app": "d", "for_ask": "d-1"}
    ]
    (ended,) = fake.happened(EventKind.UNRESERVED)
    assert (ended.name, ended.node, ended.detail) == ("x-1", "n1", "required node")
    assert (fake.pending, fake.reserved, fake.node("n1").reservations) == (["x-1"], {}, ())


def test_an_ask_that_gave_way_reserves_again_at_once():
    fake = reserving()
    fake.send(ask("d-1", 3, required_node="n1"))
    assert fake.reserved == {"d-1": "n1", "x-1": "n2"}
    assert (fake.node("n1").reservations, fake.node("n2").reservations) == ((("d", "d-1"),), (("x", "x-1"),))


def test_a_required_nodes_reservation_stays_and_that_is_logged():
    fake = fragmented()
    fake.send(ask("x-1", 3, required_node="n1"))
    fake.send(ask("d-1", 3, required_node="n1"))
    fake.wait(MINUTE)
    assert fake.reserved == {"x-1": "n1", "d-1": "n1"}
    (entry,) = fake.logged(CANCELLED, LEFT)
    assert (entry["event"], entry["ask"], entry["for_ask"], entry["node"]) == (LEFT, "x-1", "d-1", "n1")
    assert fake.happened(EventKind.UNRESERVED) == []


def test_with_no_reservation_on_the_node_nothing_is_done_or_logged():
    fake = reserving()
    fake.send(ask("d-1", 1, required_node="n2"))
    assert (fake.allocated["d-1"], fake.reserved) == ("n2", {"x-1": "n1"})
    assert fake.logged(CANCELLED, LEFT) == fake.happened(EventKind.UNRESERVED) == []


def test_an_ask_too_large_for_its_required_node_cancels_nothing_and_blocks_nobody():
    fake = reserving()
    fake.send(node("n3", 2), ask("d-1", 5, required_node="n1"), ask("d-2", 1))
    assert (fake.reserved, fake.pending) == ({"x-1": "n1"}, ["d-1", "x-1"])
    assert fake.logged(CANCELLED, LEFT) == []


def test_a_node_that_shrinks_below_the_ask_loses_its_reservation():
    fake = reserving()
    fake.send(UpdateNode("n1", amounts(2)))
    assert fake.reserved == {}
    assert [event.detail for event in fake.happened(EventKind.UNRESERVED)] == ["too large"]


def test_a_reservation_without_headroom_ends_after_two_hours():
    fake = reserving(config(queue("a", max=8), queue("b")))
    fake.send(ask("old-3", 1, node="n2"))
    fake.wait(119 * MINUTE)
    assert fake.reserved == {"x-1": "n1"}
    fake.wait(MINUTE)
    assert fake.reserved == {}


def test_a_refused_reservation_is_made_once_another_node_is_the_best():
    fake = fragmented()
    fake.predicates.only_nodes["x-1"] = ["n2"]
    fake.send(ask("x-1", 3))
    fake.wait(3)
    assert fake.reserved == {}
    fake.send(ask("d-1", 3))
    fake.wait(3)
    assert fake.reserved == {"d-1": "n1", "x-1": "n2"}


@pytest.mark.parametrize(("value", "reserved"), [("true", {}), ("false", {"x-1": "n1"})])
def test_disable_reservation_stops_ordinary_reservations(monkeypatch, value, reserved):
    monkeypatch.setenv("DISABLE_RESERVATION", value)
    fake = fragmented()
    fake.send(ask("x-1", 3))
    fake.wait(MINUTE)
    assert fake.reserved == reserved
    fake.send(Release("old", "old-2"))
    assert fake.allocated["x-1"] == "n2"


def test_disable_reservation_spares_required_nodes_and_preemption(monkeypatch):
    monkeypatch.setenv("DISABLE_RESERVATION", "true")
    fake = fragmented(config(queue("a"), queue("b", guaranteed=4)))
    fake.hold_releases = True
    fake.send(ask("x-1", 3, required_node="n1"), ask("d-1", 3, priority=9))
    fake.wait(31)
    assert (fake.reserved, fake.preempted) == ({"x-1": "n1", "d-1": "n2"}, ["old-2"])
