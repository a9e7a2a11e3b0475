"""The task layer's `Reserving` and `Resuming`, against the scheduler's real gangs."""

from __future__ import annotations

import json
from collections import Counter
from random import Random

import pytest
from msgspec import structs

from apportion.adapters.tasks import ApplicationState, FailureCode, TaskSettings, TaskState
from apportion.adapters.tasks.pod import GANG_POLICY, TASK_GROUP_NAME, TASK_GROUPS
from apportion.core.messages import Ask, Released, ReleaseType
from apportion.core.states import AppState
from apportion.core.views import DescribeNodes
from tests.integration.test_tasks import CORE, held, job, live, sent, start


def gang(members=3, style="Soft", timeout=60):
    return {
        TASK_GROUPS: json.dumps([{"name": "workers", "minMember": members, "minResource": {"cpu": "1"}}]),
        TASK_GROUP_NAME: "workers",
        GANG_POLICY: f"gangSchedulingStyle={style} placeholderTimeoutInSeconds={timeout}",
    }


def add_members(pods, count=3, **fields):
    for index in range(count):
        pods.add(f"member-{index}", CORE, labels=job(), annotations=gang(**fields))


def placeholders(pods):
    return [pod for pod in pods.pods.values() if pod.placeholder]


def members_bound(pods):
    return sum(bool(pod.node) for pod in pods.pods.values() if not pod.placeholder)


def actions(pods):
    return [notice.action for notice in pods.notices["member-0"] if notice.action]


def restarted(pods, *shown, vcore):
    fresh = start(vcore=vcore)
    fresh.show(*(shown or pods.pods.values()))
    return fresh


def test_members_wait_until_every_placeholder_is_bound_and_then_replace_them():
    pods = start(vcore=2)
    add_members(pods)
    assert pods.tasks.application_state("job") is ApplicationState.RESERVING
    assert sorted(pod.node for pod in placeholders(pods)) == ["", "n1", "n1"]
    assert all(ask.placeholder for ask in sent(pods, Ask))

    pods.hold_bindings = True
    pods.add_node("n2", vcore=1)
    assert pods.tasks.application_state("job") is ApplicationState.RESERVING
    pods.hold_bindings = False
    pods.finish_binding(*pods.bindings)
    assert (placeholders(pods), Counter(held(pods).values())) == ([], {"n1": 2, "n2": 1})
    assert live(pods)["job"].task_groups[0].replaced == members_bound(pods) == 3
    assert actions(pods) == ["CreatingPlaceholders", *["PlaceholderAllocated"] * 3, "GangReservationComplete"]


def test_a_soft_gang_resumes_when_its_placeholders_have_ended():
    pods = start(vcore=2)
    add_members(pods)
    pods.tasks.observe(lingering := structs.replace(placeholders(pods)[0], uid="lingers", name="lingers", node="n9"))
    pods.rm.wait(60)
    assert (pods.tasks.application_state("job"), members_bound(pods)) == (ApplicationState.RESUMING, 0)

    pods.tasks.deleted(lingering.uid)
    pods.rm.send()
    assert (pods.tasks.application_state("job"), members_bound(pods)) == (ApplicationState.RUNNING, 2)
    assert (placeholders(pods), pods.failures, actions(pods)[-1]) == ([], {}, "PlaceholderTimeOut")


def test_a_hard_gang_fails_its_pods_and_leaves_nothing():
    pods = start(vcore=2)
    add_members(pods, style="Hard")
    pods.rm.wait(60)
    assert [failure.code for failure in pods.failures.values()] == [FailureCode.RESERVATION_TIMEOUT] * 3
    assert (placeholders(pods), held(pods), live(pods), pods.tasks.application_state("job")) == ([], {}, {}, None)
    assert actions(pods)[-1] == "GangSchedulingFailed"


@pytest.mark.parametrize(("style", "node", "failed"), [("Hard", "", True), ("Soft", "n1", False)])
def test_no_placeholder_is_made_once_the_stated_timeout_has_run_out(style, node, failed):
    pods = start()
    late = pods.new("member-0", CORE, labels=job(), annotations=gang(style=style))
    pods.rm.wait(61)
    pods.show(late)
    assert (pods["member-0"].node, "member-0" in pods.failures) == (node, failed)
    assert not any(ask.placeholder for ask in sent(pods, Ask))
    assert ("job" in live(pods)) is not failed


def test_an_application_runs_as_no_gang_if_a_placeholder_is_refused_or_its_groups_are_bad_or_gangs_are_off():
    refused, bad, off = start(), start(), start(TaskSettings(gangs=False))
    refused.refuse_placeholders = True
    for pods, members in ((refused, 3), (bad, 0), (off, 3)):
        add_members(pods, members=members)
        assert (members_bound(pods), placeholders(pods)) == (3, [])
    assert [actions(each)[-1:] for each in (refused, bad, off)] == [
        ["PlaceholderCreateFailed"],
        ["TaskGroupsError"],
        [],
    ]


def test_a_failure_to_create_one_placeholder_deletes_the_others():
    pods = start(vcore=2)
    add_members(pods)
    pods.tasks.placeholder_failed("job", "refused")
    pods.show()
    assert (placeholders(pods), members_bound(pods)) == ([], 2)


def test_leftover_placeholders_are_deleted():
    pods = start()
    add_members(pods, 1)
    pods.remove("member-0")
    assert len(placeholders(pods)) == 2
    pods.rm.wait(30)
    assert (pods.pods, live(pods), pods.tasks.application_state("job")) == ({}, {}, None)


def test_a_gang_whose_pods_are_gone_when_it_resumes_is_removed():
    pods = start(vcore=2)
    add_members(pods, 1)
    pods.remove("member-0")
    pods.rm.wait(60)
    assert (pods.pods, live(pods), pods.tasks.application_state("job")) == ({}, {}, None)


def test_after_a_restart_a_running_gang_does_not_reserve_again():
    pods = start()
    add_members(pods, 2)
    pods = restarted(pods, vcore=4)
    assert (pods.tasks.application_state("job"), len(placeholders(pods)), len(held(pods))) == ("Running", 1, 3)
    pods.add("member-2", CORE, labels=job(), annotations=gang())
    assert (placeholders(pods), members_bound(pods)) == ([], 3)


def test_after_a_restart_only_the_missing_placeholders_are_made_and_their_owner_is_the_originator():
    pods = start(vcore=2)
    add_members(pods, 1)
    first, *_ = placeholders(pods)
    kept = structs.replace(first, name="kept", uid="kept", created=first.created - 1)
    pods = restarted(pods, kept, pods["member-0"], vcore=3)
    assert sum(ask.placeholder for ask in sent(pods, Ask)) == 3
    assert [ask.key for ask in sent(pods, Ask) if ask.originator] == ["member-0"]
    assert members_bound(pods) == 1


def test_a_bound_pod_is_reported_while_its_gang_is_reserving():
    pods = start(vcore=2)
    add_members(pods, 1)
    pods.add("running", CORE, labels=job(), node="n1")
    assert (held(pods)["running"], pods.tasks.application_state("job")) == ("n1", ApplicationState.RESERVING)


def test_a_release_while_reserving_deletes_the_pod_and_keeps_the_state():
    pods = start(vcore=2)
    add_members(pods)
    victim = placeholders(pods)[0].name
    pods.tasks.handle(Released("default", "job", victim, ReleaseType.PREEMPTED_BY_SCHEDULER))
    pods.show()
    assert (victim in pods.pods, pods.tasks.application_state("job")) == (False, ApplicationState.RESERVING)
    assert pods.tasks.task_state("member-0") is TaskState.NEW


def test_a_release_in_a_failed_application_deletes_the_pod():
    pods = start(vcore=2)
    add_members(pods, style="Hard")
    pods.add("running", CORE, labels=job(), node="n9")
    pods.rm.wait(60)
    assert pods.tasks.application_state("job") is ApplicationState.FAILED
    pods.tasks.handle(Released("default", "job", "running", ReleaseType.TIMEOUT))
    pods.show()
    assert pods["running"].terminating


def test_a_gang_that_loses_every_placeholder_gathers_again():
    pods = start(vcore=2)
    add_members(pods, timeout=600)
    for pod in sorted(placeholders(pods), key=lambda pod: pod.node):
        pods.remove(pod.name)
    assert live(pods)["job"].state is AppState.COMPLETING
    pods.add_node("n2", vcore=1)
    pods.rm.wait(30)
    assert members_bound(pods) == 3


@pytest.mark.parametrize("seed", range(100))
def test_whatever_happens_the_books_match_the_pods_and_nothing_is_left(seed):
    random, pods, nodes = Random(seed), start(vcore=3), {"n1"}
    in_transit = []
    pods.rm.post = in_transit.append  # As on a cluster, pods change and timers fire while requests are on their way.

    def deliver():
        batch = in_transit.copy()
        in_transit.clear()
        pods.rm.send(*batch)

    def add(name):
        app = random.choice("abcd")
        pods.add(
            name,
            {"vcore": random.choice([1, 1, 2])},
            labels=job(app, random.choice(["root.batch", "root.batch", "root.web", "root.absent"])),
            annotations=gang(2, random.choice(["Hard", "Soft"])) if app in "ab" else {},
            claims=("data",) if random.random() < 0.2 else (),
            node=random.choice(["n1", "n2"]) if random.random() < 0.1 else "",
        )

    for step in range(80):
        some = random.choice(list(pods.pods.values())) if pods.pods else None
        match random.randrange(10):
            case 0 | 1 | 2:
                add(f"pod-{step}")
            case 3 if some:
                pods.remove(some.name)
            case 4 if some and not some.node and not some.ended:
                pods.bindings.pop(some.name, None)
                pods.change(some.name, node=random.choice(["n1", "n2"]))
            case 5:
                name = random.choice(["n1", "n2"])
                pods.remove_node(name) if name in nodes else pods.add_node(name, vcore=3)
                nodes ^= {name}
            case 6:
                pods.rm.wait(random.choice([3, 31, 61]))
            case 7:
                pods.set_claim("data", random.choice(["present", "missing"]))
            case 8:
                pods.hold_bindings = not pods.hold_bindings
            case 9 if pods.bindings:
                pods.finish_binding(random.choice(list(pods.bindings)), succeeds=random.random() < 0.7)
        if random.random() < 0.5:
            deliver()
        if random.random() < 0.7:
            continue
        while in_transit:
            deliver()
        views = pods.rm.system.inspect(DescribeNodes())
        counted = held(pods) | {report.key: report.node for view in views for report, _ in view.foreign}
        replacing = {ask.ask.key for app in live(pods).values() for ask in app.asks if ask.state == "replacing"}
        running = {pod.uid: pod.node for pod in pods.pods.values() if pod.node in nodes and not pod.ended}
        assert (counted, replacing) == (running | pods.bindings, set()), f"step {step}"
        assert not any(pods[name].node for name in pods.failures if name in pods.pods)
        pods.rm.audit()

    while pods.pods or in_transit:
        for name in list(pods.pods):
            if name in pods.pods:
                pods.remove(name)
        deliver()
    pods.rm.wait(120)
    assert (live(pods), held(pods), [pods.tasks.application_state(app) for app in "abcd"]) == ({}, {}, [None] * 4)
