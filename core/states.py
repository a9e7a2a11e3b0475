"""The life of an application, as one table."""

from __future__ import annotations

from enum import StrEnum
from typing import Final

from apportion.core.time import HOUR, SECOND

COMPLETING_GRACE: Final = 30 * SECOND
RECORD_LIFETIME: Final = 72 * HOUR


class AppState(StrEnum):
    """Where an application is in its life."""

    NEW = "New"
    ACCEPTED = "Accepted"
    RUNNING = "Running"
    COMPLETING = "Completing"
    COMPLETED = "Completed"
    RESUMING = "Resuming"
    FAILING = "Failing"
    FAILED = "Failed"
    REJECTED = "Rejected"
    EXPIRED = "Expired"


# On Python 3.11, looking a member up on its enum costs as much as a call, so the busiest have names of their own.
ACCEPTED: Final = AppState.ACCEPTED
RUNNING: Final = AppState.RUNNING
COMPLETING: Final = AppState.COMPLETING
ENDED: Final = frozenset({AppState.COMPLETED, AppState.FAILED})


class Trigger(StrEnum):
    REJECT = "reject"
    NEW_WORK = "new work"
    STARTED = "started"
    WENT_IDLE = "went idle"
    GRACE_OVER = "grace over"
    SOFT_TIMEOUT = "soft timeout"
    HARD_TIMEOUT = "hard timeout"
    WOUND_DOWN = "wound down"
    EXPIRE = "expire"


TRANSITIONS: Final = {  # A trigger with no row leaves the state as it is.
    (AppState.NEW, Trigger.REJECT): AppState.REJECTED,
    (AppState.NEW, Trigger.NEW_WORK): AppState.ACCEPTED,
    (AppState.ACCEPTED, Trigger.STARTED): AppState.RUNNING,
    (AppState.ACCEPTED, Trigger.WENT_IDLE): AppState.COMPLETING,
    (AppState.ACCEPTED, Trigger.SOFT_TIMEOUT): AppState.RESUMING,
    (AppState.ACCEPTED, Trigger.HARD_TIMEOUT): AppState.FAILING,
    (AppState.RUNNING, Trigger.WENT_IDLE): AppState.COMPLETING,
    (AppState.COMPLETING, Trigger.NEW_WORK): AppState.RUNNING,
    (AppState.COMPLETING, Trigger.GRACE_OVER): AppState.COMPLETED,
    (AppState.RESUMING, Trigger.WOUND_DOWN): AppState.ACCEPTED,
    (AppState.FAILING, Trigger.WOUND_DOWN): AppState.FAILED,
    (AppState.COMPLETED, Trigger.EXPIRE): AppState.EXPIRED,
    (AppState.FAILED, Trigger.EXPIRE): AppState.EXPIRED,
    (AppState.REJECTED, Trigger.EXPIRE): AppState.EXPIRED,
}
