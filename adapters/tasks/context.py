"""What the applications and tasks of one layer share."""

from __future__ import annotations

from random import Random
from typing import Any, TypeAlias

from apportion.adapters.tasks.cluster import Cluster, TaskSettings

Cause: TypeAlias = tuple[str, ...]
"""What a `New` task waits for: `("node", name)`, `("claim", namespace, name)` or `("application", ID)`."""


class Context:
    """A `New` task is either due to be looked at, or parked until its pod or the cause of its wait changes."""

    def __init__(self, cluster: Cluster, settings: TaskSettings, log: Any, random: Random) -> None:
        self.cluster = cluster
        self.settings = settings
        self.log = log
        self.random = random
        self.due: dict[str, None] = {}
        self._parked: dict[Cause, dict[str, None]] = {}
        self._causes: dict[str, Cause] = {}

    def park(self, uid: str, cause: Cause) -> None:
        self.drop(uid)
        self._causes[uid] = cause
        self._parked.setdefault(cause, {})[uid] = None

    def wake(self, uid: str) -> None:
        self.drop(uid)
        self.due[uid] = None

    def wake_all(self, cause: Cause) -> None:
        for uid in list(self._parked.get(cause, ())):
            self.wake(uid)

    def drop(self, uid: str) -> None:
        self.due.pop(uid, None)
        if (cause := self._causes.pop(uid, None)) is not None:
            del self._parked[cause][uid]
            if not self._parked[cause]:
                del self._parked[cause]
