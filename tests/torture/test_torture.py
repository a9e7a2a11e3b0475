import os
import subprocess
import sys
from pathlib import Path

import pytest

from apportion.actors.application import Application
from apportion.actors.scheduler import asks
from apportion.actors.scheduler.offers import Offers
from apportion.core.ledger.claim_book import ClaimBook
from apportion.core.ledger.ledger import Ledger
from apportion.core.room import Room
from tests.torture.world import episode

RARE_WAKE_UPS = [152, 2298, 10566, 23396, 2008535, 3011467]


@pytest.mark.parametrize("seed", [*range(30), *RARE_WAKE_UPS])
def test_an_episode_keeps_every_invariant(seed):
    assert episode(seed).steps > 400


def test_a_seed_gives_one_trace_under_any_hash_seed():
    def trace(hash_seed):
        command = [sys.executable, "-m", "tests.torture", "--steps", "3000"]
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        return subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2], text=True)

    first = trace("1")
    assert "trace" in first
    assert first == trace("2")


def never_wake(patch):
    changed = Ledger.node_changed
    patch.setattr(Ledger, "node_changed", lambda self, node, gained: changed(self, node, gained=False))


def never_wake_behind_a_claim(patch):
    patch.setattr(ClaimBook, "_wake_behind", lambda self, claim: None)


def never_offer_room(patch):
    patch.setattr(Offers, "_fitting", lambda self, nodes: [])


def ignore_memory(patch):
    fits = Room.fits
    patch.setattr(Room, "fits", lambda self, ask: fits(self, ask - {"mem": ask.get("mem", 0)}))


def ignore_quotas(patch):
    patch.setattr(asks, "full_quota", lambda app, need: None)


def lose_count_of_victims(patch):
    mark = Ledger._mark
    patch.setattr(Ledger, "_mark", lambda self, ask, marked: mark(self, ask, marked) if marked else None)


def answer_twice(patch):
    announce = Application._announce_allocation
    patch.setattr(Application, "_announce_allocation", lambda *arguments: [announce(*arguments) for _ in range(2)])


def leak_actors(patch):
    patch.setattr(Application, "stop", lambda self: None)


@pytest.mark.parametrize(
    ("plant", "finding"),
    [
        (never_wake, "left asleep|could run"),
        (never_wake_behind_a_claim, "lease was left asleep"),
        (never_offer_room, "lease was left asleep|could run"),
        (ignore_memory, "overdraws"),
        (ignore_quotas, "overdraws root"),
        (lose_count_of_victims, "preempting"),
        (answer_twice, "sent twice"),
        (leak_actors, "more is left"),
    ],
)
def test_a_planted_bug_is_found_and_its_seed_is_given(plant, finding, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=finding) as failure:
        for seed in range(100):
            episode(seed)
    assert "--seed" in failure.value.__notes__[0]
