from apportion import reasons
from apportion.rm import Release, Released, Reload
from tests.integration.rig import Rig, app, ask, config, member, node, queue

QUOTA_DELAY = {"quota.preemption.delay": "10s"}


def guaranteed(size):
    return config(queue("a"), queue("b", guaranteed=size))


def test_asks_that_wait_for_their_victims_count_against_the_guarantee():
    fake = Rig(guaranteed(2))
    fake.hold_releases = True
    fake.send(app("old"), app("x", "b"))
    for number in range(3):
        fake.send(node(f"n{number}", 1), ask(f"old-{number}", 1, node=f"n{number}"))
    fake.send(*(ask(f"x-{number}", 1) for number in range(3)))
    fake.wait(100)
    assert (fake.preempted, fake.reserved) == (["old-0", "old-1"], {"x-0": "n0", "x-1": "n1"})
    assert {reply.reason for reply in fake.received(Released)} == {reasons.Preempted("root.b")}


def test_of_victims_of_one_age_the_lower_key_goes():
    fake = Rig(guaranteed(1), message_time=0)
    fake.send(node("n1", 3), app("old"), *(ask(f"old-{key}", 1) for key in "bac"))
    fake.send(app("x", "b"), ask("x-1", 1))
    fake.wait(31)
    assert fake.preempted == ["old-a"]


def test_each_member_of_a_gang_counts_as_one_victim():
    fake = Rig(guaranteed(6))
    fake.send(node("n1", 6), node("n2", 6), app("many", total=6), app("few", total=6))
    fake.send(*(member(f"many-{number}", 2, node="n1") for number in range(3)))
    fake.send(*(member(f"few-{number}", 3, node="n2") for number in range(2)))
    fake.send(app("x", "b"), ask("x-1", 1))
    fake.wait(31)
    assert fake.preempted == ["few-0", "few-1"]


def test_a_required_node_is_cleared_in_a_full_cluster():
    fake = Rig()
    fake.send(node("n1", 2), app("old"), ask("old-1", 1), ask("old-2", 1))
    fake.send(app("x", "b"), ask("x-1", 1, required_node="n1"))
    assert fake.allocated == {"old-1": "n1", "x-1": "n1"}
    assert [reply.reason for reply in fake.received(Released)] == [reasons.NodeRequired("n1")]


def test_a_gang_leaves_a_required_node_once_its_protected_member_elsewhere_has_ended():
    fake = Rig()
    fake.send(node("n1", 1), node("n2", 4), app("gang", total=2), app("x", "b"))
    fake.send(member("gang-1", 1, node="n1"), member("gang-2", 1, node="n2", priority=5))
    fake.send(ask("x-1", 1, required_node="n1"))
    assert fake.preempted == []
    fake.send(Release("gang", "gang-2"))
    assert (fake.preempted, fake.allocated) == (["gang-1"], {"x-1": "n1"})


def test_a_failed_attempt_is_repeated_on_its_own_15_second_rhythm():
    fake = Rig(guaranteed(1))
    fake.send(node("n1", 1), app("old"), ask("old-1", 1, priority=5), app("x", "b"), ask("x-1", 1))
    fake.wait(100)
    assert fake.system.runtime.timers == 0
    fake.send(Release("old", "old-1"), ask("old-2", 1, node="n1"))
    fake.wait(4)
    assert fake.preempted == []
    fake.wait(2)
    assert fake.preempted == ["old-2"]


def test_a_maximum_lowered_in_one_type_and_raised_in_another_sets_a_deadline():
    def capped(**most):
        return config(queue("a", max=most, properties=QUOTA_DELAY), preemption={"quotapreemptionenabled": True})

    fake = Rig(capped(gpu=4, memory=4))
    fake.send(node("n1", 4), app("x"), *(ask(f"x-{number}", 1) for number in range(4)))
    fake.send(Reload(capped(gpu=3, memory=8)))
    fake.wait(9)
    assert fake.preempted == []
    fake.wait(2)
    assert [(reply.key, reply.reason) for reply in fake.received(Released)] == [("x-3", reasons.QuotaLowered("root.a"))]
