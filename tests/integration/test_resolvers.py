import asyncio
import grp
import os
import pwd
import threading

import pytest

from apportion import reasons
from apportion.core.config import ConfigError
from apportion.rm import (
    Allocated,
    ApplicationAccepted,
    ApplicationRejected,
    ConfigRejected,
    Dispatcher,
    Register,
    Release,
    Reload,
)
from tests.integration.rig import Rig, app, ask, config, node, queue

FORCED = {"application.create.force": "true"}


def only_for(group, **settings):
    return config(queue("a", submitacl=f" {group}"), root={"submitacl": ""}, **settings)


def test_without_a_resolver_a_user_is_their_own_group_whatever_was_sent_before():
    fake = Rig(only_for("staff"))
    fake.send(app("x", groups=("staff",)), app("y"), app("z", user="staff"))
    assert [reply.app for reply in fake.received(ApplicationAccepted)] == ["x", "z"]
    assert fake.application("y").groups == ("ann",)


def test_the_os_resolver_gives_a_users_groups():
    try:
        me = pwd.getpwuid(os.getuid())
        primary = grp.getgrgid(me.pw_gid).gr_name
    except KeyError:
        pytest.skip("this process runs under an ID that has no name")
    fake = Rig(config(usergroupresolver={"type": "os"}))
    fake.send(app("x", user=me.pw_name), app("y", user="no-such-user"), app("z", user="no-such-user", tags=FORCED))
    assert primary in fake.application("x").groups
    assert [(reply.app, type(reply.reason)) for reply in fake.received(ApplicationRejected)] == [("y", reasons.BadUser)]
    assert fake.application("z").groups == ("nogroup",)


def test_ldap_is_refused_with_the_way_out():
    with pytest.raises(ConfigError, match=r"ldap.*resolver="):
        Rig(config(usergroupresolver={"type": "ldap"}))
    fake = Rig()
    fake.send(Reload(config(usergroupresolver={"type": "ldap"})))
    assert isinstance(fake.replies[-1], ConfigRejected)


def test_a_hosts_resolver_stands_in_for_ldap_and_its_answers_last_five_minutes():
    asked = []
    fake = Rig(only_for("staff", usergroupresolver={"type": "ldap"}), resolver=lambda u: asked.append(u) or ["staff"])
    fake.send(app("x"), app("y"), app("sent", user="bob", groups=("staff",)))
    assert asked == ["ann"]
    fake.wait(301)
    fake.send(app("z"))
    assert (asked, len(fake.received(ApplicationAccepted))) == (["ann", "ann"], 4)


def test_a_resolver_that_raises_rejects_that_user_for_half_a_minute_and_is_logged():
    directory = {}
    fake = Rig(resolver=directory.__getitem__)
    fake.send(app("x"))
    directory["ann"] = ["staff"]
    fake.send(app("y"))
    fake.wait(31)
    fake.send(app("z"))
    assert [reply.app for reply in fake.received(ApplicationRejected)] == ["x", "y"]
    assert fake.application("z").groups == ("staff",)
    assert [entry["user"] for entry in fake.logged("the group resolver failed")] == ["ann"]


async def test_a_slow_resolver_runs_off_the_loop_and_holds_up_only_its_own_messages():
    answer, threads, allocated, done = threading.Event(), [], [], asyncio.Event()

    def resolver(user):
        threads.append(threading.current_thread())
        answer.wait(30)
        return ["staff"]

    def on_reply(reply):
        if isinstance(reply, Allocated):
            allocated.append(reply.key)
            if reply.app == "slow":
                done.set()

    async with Dispatcher(on_reply, resolver=resolver) as scheduler:
        await scheduler.call(Register(only_for("staff")), node("n1", 4))
        await scheduler.call(app("slow"), ask("slow-1", 1), ask("slow-2", 1), Release("slow", "slow-1"))
        await scheduler.call(app("quick", user="bob", groups=("staff",)), ask("quick-1", 1))
        assert allocated == ["quick-1"]
        answer.set()
        await done.wait()
        assert await scheduler.audit() == []
    assert allocated == ["quick-1", "slow-2"]
    assert len(threads) == 1
    assert threads[0] is not threading.current_thread()
