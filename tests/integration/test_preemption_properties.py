"""What preemption promises, on random clusters. Releases are held, so each decision is judged as it was made."""

import random
from collections import Counter
from functools import cache

import pytest

from apportion.core.resources import NOTHING, fits, over_limit, total
from apportion.rm import Reload
from tests.integration.rig import Rig, app, ask, config, node, queue

KINDS = ("gpu", "memory")
LEAVES = ("a.x", "a.y", "b.x", "b.y", "c")
SEEDS = range(150)


def size(rng, least, most):
    return {kind: rng.randint(least, most) for kind in rng.choice([KINDS, KINDS, KINDS[:1], KINDS[1:]])}


def random_config(rng, asker):
    def leaf(path):
        floor = size(rng, 4, 8) if path == asker else rng.choice([None, size(rng, 1, 4)])
        return queue(path.rpartition(".")[2], guaranteed=floor)

    def parent(name):
        bounds = rng.choice([{}, {"max": size(rng, 12, 16)}, {"guaranteed": size(rng, 12, 13)}])
        return queue(name, leaf(f"{name}.x"), leaf(f"{name}.y"), **bounds)

    return config(parent("a"), parent("b"), leaf("c"))


def busy_cluster(rng, text, leaves):
    fake = Rig(text)
    fake.send(*(node(f"n{number}", {kind: rng.randint(5, 9) for kind in KINDS}) for number in range(3)))
    work = []
    for number in range(8):
        gang = rng.random() < 0.4
        work.append(app(f"w{number}", rng.choice(leaves), total=gang and 1))
        for part in range(rng.randint(2, 3)):
            flags = {"priority": rng.choice([0, 0, 0, 0, 1]), "preemptible": rng.random() < 0.8}
            work.append(ask(f"w{number}-{part}", size(rng, 1, 3), task_group="g" * gang, may_preempt=False, **flags))
    fake.send(*work)
    fake.hold_releases = True
    return fake


class Outcome:
    """The allocations, and those of them that are marked, after one decision."""

    def __init__(self, fake):
        apps = fake.applications()
        self.held = [(each, work) for each in apps for work in each.asks if work.state == "allocated"]
        self.victims = [(each, work) for each, work in self.held if work.preempted]
        self.queues = [fake.queue(f"root.{path}") for path in ("a", "b", *LEAVES)] + [fake.queue("root")]
        self.asker = fake.ask("x-1") if any(each.app == "x" for each in apps) else None
        if self.asker and self.victims:
            self.node = fake.node(self.asker.reserved)
            self.above_asker = [each for each in self.queues if within(fake.application("x"), each)]

    def taken_from(self, queue):
        return total(work.ask.resources for each, work in self.victims if within(each, queue))


def within(application, queue):
    return f"{application.queue}.".startswith(f"{queue.spec.path}.")


def one_asker(rng, **fields):
    leaf = rng.choice(LEAVES)
    others = [other for other in LEAVES if other != leaf]
    siblings = [other for other in others if other[0] == leaf[0]]  # Crowding one fills the parent's maximum.
    fake = busy_cluster(rng, random_config(rng, leaf), others + siblings * rng.choice([0, 20]))
    fake.send(app("x", leaf), ask("x-1", size(rng, 2, 4), created=0, **fields))
    return fake


def lowered_maximum(rng):
    def tree(most):
        lowered = queue("a", queue("x"), queue("y"), max=most, properties={"quota.preemption.delay": "1s"})
        others = queue("b", queue("x"), queue("y")), queue("c")
        return config(lowered, *others, preemption={"quotapreemptionenabled": True})

    fake = busy_cluster(rng, tree(None), LEAVES[:3])
    fake.send(Reload(tree(size(rng, 1, 3))))
    fake.wait(1.5)
    return fake


MECHANISMS = {
    "queue": one_asker,
    "required node": lambda rng: one_asker(rng, required_node="n0"),
    "quota": lowered_maximum,
}


@cache
def preemptions(mechanism):
    seeds = SEEDS if mechanism == "queue" else SEEDS[:50]
    outcomes = {seed: Outcome(MECHANISMS[mechanism](random.Random(seed))) for seed in seeds}
    found = {seed: outcome for seed, outcome in outcomes.items() if outcome.victims}
    assert len(found) >= len(seeds) // 5, "too few of the random clusters preempt"
    return found


@pytest.mark.parametrize("mechanism", ["queue", "required node"])
def test_no_victim_is_marked_unless_the_asker_then_fits(mechanism):
    for seed, outcome in preemptions(mechanism).items():
        need, chosen = outcome.asker.ask.resources, outcome.node
        freed = total(work.ask.resources for _, work in outcome.victims if work.node == chosen.node)
        assert fits(need, chosen.free + freed), seed
        for each in outcome.above_asker:
            assert not over_limit(need, each.max or NOTHING, each.allocated - outcome.taken_from(each)), seed


def test_no_queue_is_taken_below_its_guarantee_in_a_type_that_the_ask_lacks():
    compared = 0
    for seed, outcome in preemptions("queue").items():
        need = outcome.asker.ask.resources
        headroom = max(outcome.above_asker, key=lambda each: len(each.spec.path)).headroom
        lacked = [k for k in need if need[k] > min(outcome.node.free.get(k, 0), headroom.get(k, need[k]))]
        for each in outcome.queues:
            taken, floor = outcome.taken_from(each), each.spec.guaranteed or NOTHING
            for kind in lacked if each not in outcome.above_asker else ():
                if kind in taken and kind in floor:
                    compared += 1
                    assert each.allocated[kind] - taken[kind] >= floor[kind], (seed, each.spec.path, kind)
    assert compared >= 10


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_no_gang_is_taken_in_part(mechanism):
    gangs = 0
    for seed, outcome in preemptions(mechanism).items():
        members = Counter(each.app for each, work in outcome.held if work.ask.task_group)
        taken = Counter(each.app for each, work in outcome.victims if work.ask.task_group)
        assert all(count == members[gang] for gang, count in taken.items()), seed
        gangs += sum(count > 1 for count in taken.values())
    assert gangs > 0
