"""Orders, limits and reloads, in the places where YuniKorn is random or loses count."""

import pytest

from apportion.rm import Allocated, Foreign, Release, Reload
from tests.integration.rig import Rig, amounts, app, ask, config, node, queue

BACK_OFF = {"application.unschedasks.backoff": "1", "application.unschedasks.backoff.delay": "20s"}


def served(fake):
    return [reply.key for reply in fake.received(Allocated)]


def limit(size=None, **fields):
    return {**fields, **({"maxresources": {"gpu": size}} if size else {})}


def test_ties_go_to_the_queues_name_then_the_applications_arrival_then_the_asks():
    fake = Rig(message_time=0)
    fake.send(app("in_b", "b"), app("z"), app("y"))
    fake.send(ask("in_b-1", 3), ask("y-1", 1), ask("z-2", 1), ask("z-1", 1))
    fake.send(node("n1", 9))
    assert served(fake) == ["z-2", "in_b-1", "z-1", "y-1"]


def test_each_of_several_siblings_is_measured_against_its_own_maximum():
    fake = Rig(config(queue("a", max=4), queue("b", max=20), queue("c", max=8)))
    fake.send(node("n1", 40), *(app(name, name) for name in "abc"))
    fake.send(ask("a-0", 2, node="n1"), ask("b-0", 4, node="n1"), ask("c-0", 3, node="n1"))
    fake.send(ask("a-1", 1), ask("b-1", 1), ask("c-1", 1))
    assert served(fake)[3:] == ["b-1", "c-1", "a-1"]


def test_the_node_order_sees_foreign_work_come_and_go():
    fake = Rig()
    fake.send(node("n1", 8), node("n2", 8), app("x"), Foreign("f", "n1", amounts(4)), ask("x-1", 1))
    fake.send(Release("", "f"), ask("x-2", 1))
    assert fake.allocated == {"x-1": "n2", "x-2": "n1"}


def test_running_applications_beyond_the_limit_are_all_counted():
    fake = Rig(config(queue("a", maxapplications=1)))
    fake.send(node("n1", 8), *map(app, "xyz"), ask("x-1", 1, node="n1"), ask("y-1", 1, node="n1"), ask("z-1", 1))
    fake.send(Release("x", "x-1"))
    assert fake.pending == ["z-1"]
    fake.send(Release("y", "y-1"))
    assert fake.allocated == {"z-1": "n1"}


def test_limits_hold_on_a_queue_written_with_capitals():
    fake = Rig(config(queue("Team", queue("GPU", limits=[limit(1, users=["ann"])]))))
    fake.send(node("n1", 8), app("x", "team.gpu"), ask("x-1", 1), ask("x-2", 1))
    assert fake.pending == ["x-2"]


def test_a_new_group_limit_counts_what_is_already_running():
    fake = Rig()
    fake.send(node("n1", 8), app("x", groups=("dev",)), ask("x-1", 2))
    fake.send(Reload(config(queue("a", limits=[limit(3, groups=["dev"])]))), ask("x-2", 2), ask("x-3", 1))
    assert fake.pending == ["x-2"]


def test_dropping_a_group_limit_keeps_the_groups_usage_higher_up():
    def limits(*on_leaf):
        return config(queue("a", limits=on_leaf), root={"limits": [limit(3, groups=["dev"])]})

    fake = Rig(limits(limit(2, groups=["dev"])))
    fake.send(node("n1", 8), app("x", groups=("dev",)), ask("x-1", 2), ask("x-2", 2), ask("x-3", 1))
    fake.send(Reload(limits()))
    assert fake.pending == ["x-2"]


def test_a_dropped_wildcard_limit_does_not_linger():
    named = limit(2, users=["bob"])
    fake = Rig(config(queue("a", limits=[named, limit(1, users=["*"])])))
    fake.send(node("n1", 8), app("x"), ask("x-1", 3))
    assert fake.pending == ["x-1"]
    fake.send(Reload(config(queue("a", limits=[named]))))
    assert fake.allocated == {"x-1": "n1"}


@pytest.mark.parametrize("who", ["users", "groups"])
def test_withdrawing_the_last_ask_frees_the_application_slot(who):
    fake = Rig(config(queue("a", limits=[{who: ["ann"], "maxapplications": 1}])))
    fake.send(node("n1", 2), app("x"), ask("x-1", 1), ask("x-2", 9), app("y"), ask("y-1", 1))
    fake.send(Release("x", "x-1"))
    assert fake.pending == ["x-2", "y-1"]
    fake.send(Release("x", "x-2"))
    assert fake.allocated == {"y-1": "n1"}


def test_a_leaf_that_becomes_a_parent_serves_its_own_applications_first():
    fake = Rig()
    fake.send(app("old"), ask("old-1", 1))
    fake.send(Reload(config(queue("a", queue("child")))), app("new", "a.child"), ask("new-1", 1, priority=5))
    fake.send(node("n1", 2))
    assert served(fake) == ["old-1", "new-1"]


def test_a_parent_that_becomes_a_leaf_serves_its_old_children_last():
    fake = Rig(config(queue("a", queue("child"))))
    fake.send(app("old", "a.child"), ask("old-1", 1, priority=5))
    fake.send(Reload(config()), app("new"), ask("new-1", 1))
    fake.send(node("n1", 2))
    assert served(fake) == ["new-1", "old-1"]


@pytest.mark.parametrize(
    "properties", [{"priority.offset": "-10"}, {"priority.policy": "fence"}], ids=["offset", "fence"]
)
def test_a_reloaded_priority_is_seen_at_every_level_at_once(properties):
    def tree(**settings):
        return config(queue("a", queue("mid", queue("leaf", **settings))), queue("b"))

    fake = Rig(tree())
    fake.send(app("x", "a.mid.leaf"), ask("x-1", 1, priority=5), app("y", "b"), ask("y-1", 1, priority=1))
    fake.send(Reload(tree(properties=properties)), node("n1", 1))
    assert served(fake) == ["y-1"]


def test_a_back_off_under_way_outlasts_the_reload_that_turns_it_off():
    fake = Rig(config(queue("a", properties=BACK_OFF)))
    fake.send(node("n1", 2), node("n2", 2), app("x"), ask("x-1", 3), ask("x-2", 1))
    fake.send(Reload(config()))
    fake.wait(19)
    assert fake.allocated == {}
    fake.wait(2)
    assert fake.allocated == {"x-2": "n1"}
