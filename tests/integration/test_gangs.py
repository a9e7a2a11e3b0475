from apportion.rm import ApplicationUpdated, AppState, ReleaseType, RemoveApplication
from tests.integration.rig import Rig, amounts, app, ask, config, member, node, placeholder, queue


def test_the_oldest_placeholder_that_passes_is_replaced():
    fake = Rig()
    fake.predicates.only_nodes["x-real"] = ["n1", "n2"]
    fake.send(node("n1", 1), node("n2", 1), node("n3", 1), app("x", total=3))
    fake.send(placeholder("x-c", 1, node="n3"), placeholder("x-b", 1, node="n2"), placeholder("x-a", 1, node="n1"))
    fake.send(member("x-real", 1))
    assert (fake.released(ReleaseType.PLACEHOLDER_REPLACED), fake.allocated["x-real"]) == (["x-b"], "n2")
    (group,) = fake.application("x").task_groups
    assert (group.count, group.replaced, group.timed_out) == (3, 1, 0)


def replacing_while_accepted(style):
    fake = Rig()
    fake.hold_releases = True
    fake.send(node("n1", 2), app("x", total=3, gang_style=style, placeholder_timeout=10))
    fake.send(*(placeholder(f"x-{number}", 1) for number in range(3)), member("x-real", 1), ask("x-plain", 5))
    fake.wait(11)
    return fake


def test_a_hard_timeout_drops_everything_and_releases_no_placeholder_twice():
    fake = replacing_while_accepted("Hard")
    assert fake.released(ReleaseType.PLACEHOLDER_REPLACED) == ["x-0"]
    assert fake.released(ReleaseType.TIMEOUT) == ["x-1", "x-2", "x-plain", "x-real"]
    update = fake.received(ApplicationUpdated)[-1]
    assert (update.state, update.message) == (AppState.FAILING, "ResourceReservationTimeout")
    fake.confirm("x", "x-0")
    fake.confirm("x", "x-1")
    assert (fake.application("x").state, fake.node("n1").free) == (AppState.FAILED, amounts(2))


def test_a_soft_timeout_lets_a_replacement_finish_without_ending_resuming():
    fake = replacing_while_accepted("Soft")
    assert fake.released(ReleaseType.TIMEOUT) == ["x-1", "x-2"]
    fake.confirm("x", "x-0")
    assert fake.application("x").state is AppState.RESUMING
    fake.confirm("x", "x-1")
    assert (fake.application("x").state, fake.allocated) == (AppState.RUNNING, {"x-real": "n1"})
    assert fake.pending == ["x-plain"]


def test_removing_the_application_frees_the_room_of_a_replacement_elsewhere():
    fake = Rig()
    fake.hold_releases = True
    fake.predicates.only_nodes["x-real"] = ["n2"]
    fake.send(node("n1", 1), node("n2", 1), app("x", total=1), placeholder("x-0", 1), member("x-real", 1))
    assert fake.node("n2").allocated == amounts(1)
    fake.send(RemoveApplication("x"))
    assert fake.node("n1").free == fake.node("n2").free == amounts(1)
    assert fake.released(ReleaseType.STOPPED_BY_RM) == ["x-0"]


def test_the_creation_time_tag_shortens_the_timeout():
    fake = Rig()
    tags = {"yunikorn.apache.org/creationTime": str(int(fake.now) - 50)}
    fake.send(node("n1", 1), app("x", total=2, placeholder_timeout=60, tags=tags), placeholder("x-0", 1))
    fake.wait(9)
    assert fake.allocated == {"x-0": "n1"}
    fake.wait(2)
    assert fake.released(ReleaseType.TIMEOUT) == ["x-0"]


def test_a_waiting_gang_preempts_for_a_placeholder_that_only_predicates_keep_out():
    fake = Rig(config(queue("a"), queue("b", guaranteed=4), queue("c")))
    fake.predicates.only_nodes["z-1"] = ["n2"]
    fake.send(node("n1", 3), node("n2", 1), app("x", "a"), ask("x-0", 1, node="n2"))
    fake.send(app("y", "c", total=2), placeholder("y-0", 1))
    fake.send(app("z", "b", total=2), placeholder("z-0", 1), placeholder("z-1", 1))
    assert fake.pending == ["z-0", "z-1"]
    fake.wait(31)
    assert fake.preempted == ["x-0"]
