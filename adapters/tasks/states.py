"""The lives of a resource manager's applications and tasks, as two tables. A step with no row is dropped."""

from __future__ import annotations

from enum import StrEnum, auto
from typing import Final


class ApplicationState(StrEnum):
    """The resource manager's own state for an application, which is not the scheduler's `AppState`."""

    NEW = "New"
    SUBMITTED = "Submitted"
    ACCEPTED = "Accepted"
    RESERVING = "Reserving"
    RESUMING = "Resuming"
    RUNNING = "Running"
    REJECTED = "Rejected"
    FAILING = "Failing"
    FAILED = "Failed"


class TaskState(StrEnum):
    """Where a pod is on its way to a node."""

    NEW = "New"
    PENDING = "Pending"
    SCHEDULING = "Scheduling"
    ALLOCATED = "Allocated"
    BOUND = "Bound"
    REJECTED = "Rejected"
    FAILED = "Failed"
    COMPLETED = "Completed"


class Step(StrEnum):
    SUBMIT = auto()
    ACCEPT = auto()
    REJECT = auto()
    RESERVE = auto()
    RESUME = auto()
    RUN = auto()
    TIME_OUT = auto()
    ASK = auto()
    ALLOCATE = auto()
    BIND = auto()
    FAIL = auto()
    END = auto()
    START_OVER = auto()
    """The scheduler does not hold it, and must be told of it afresh."""


APPLICATION_TRANSITIONS: Final = {
    (ApplicationState.NEW, Step.SUBMIT): ApplicationState.SUBMITTED,
    (ApplicationState.SUBMITTED, Step.ACCEPT): ApplicationState.ACCEPTED,
    (ApplicationState.SUBMITTED, Step.REJECT): ApplicationState.REJECTED,
    (ApplicationState.SUBMITTED, Step.TIME_OUT): ApplicationState.FAILING,
    (ApplicationState.ACCEPTED, Step.RUN): ApplicationState.RUNNING,
    (ApplicationState.ACCEPTED, Step.RESERVE): ApplicationState.RESERVING,
    (ApplicationState.ACCEPTED, Step.TIME_OUT): ApplicationState.FAILING,
    (ApplicationState.RESERVING, Step.RUN): ApplicationState.RUNNING,
    (ApplicationState.RESERVING, Step.RESUME): ApplicationState.RESUMING,
    (ApplicationState.RESERVING, Step.TIME_OUT): ApplicationState.FAILING,
    (ApplicationState.RESERVING, Step.START_OVER): ApplicationState.NEW,
    (ApplicationState.RESUMING, Step.RUN): ApplicationState.RUNNING,
    (ApplicationState.RESUMING, Step.START_OVER): ApplicationState.NEW,
    (ApplicationState.RUNNING, Step.TIME_OUT): ApplicationState.FAILING,
    (ApplicationState.RUNNING, Step.START_OVER): ApplicationState.NEW,
    (ApplicationState.REJECTED, Step.FAIL): ApplicationState.FAILED,
    (ApplicationState.REJECTED, Step.START_OVER): ApplicationState.NEW,
    (ApplicationState.FAILING, Step.FAIL): ApplicationState.FAILED,
}

TASK_TRANSITIONS: Final[dict[tuple[TaskState, Step], TaskState]] = {
    (TaskState.NEW, Step.SUBMIT): TaskState.PENDING,
    (TaskState.NEW, Step.REJECT): TaskState.REJECTED,
    (TaskState.PENDING, Step.ASK): TaskState.SCHEDULING,
    (TaskState.PENDING, Step.REJECT): TaskState.REJECTED,
    (TaskState.SCHEDULING, Step.ALLOCATE): TaskState.ALLOCATED,
    (TaskState.SCHEDULING, Step.REJECT): TaskState.REJECTED,
    (TaskState.SCHEDULING, Step.START_OVER): TaskState.NEW,
    (TaskState.ALLOCATED, Step.BIND): TaskState.BOUND,
    (TaskState.ALLOCATED, Step.ASK): TaskState.SCHEDULING,
    (TaskState.BOUND, Step.START_OVER): TaskState.NEW,
    (TaskState.REJECTED, Step.FAIL): TaskState.FAILED,
    (TaskState.FAILED, Step.START_OVER): TaskState.NEW,
    **{(state, Step.END): TaskState.COMPLETED for state in TaskState if state is not TaskState.COMPLETED},
}
