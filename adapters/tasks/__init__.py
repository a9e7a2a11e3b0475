"""The applications and tasks that a resource manager keeps for its pods. Nothing here does I/O or needs Kubernetes."""

from apportion.adapters.tasks.cluster import Cluster, Failure, FailureCode, Notice, TaskSettings
from apportion.adapters.tasks.gang import Placeholder
from apportion.adapters.tasks.layer import TaskLayer
from apportion.adapters.tasks.pod import Pod
from apportion.adapters.tasks.states import ApplicationState, TaskState

__all__ = [
    "ApplicationState",
    "Cluster",
    "Failure",
    "FailureCode",
    "Notice",
    "Placeholder",
    "Pod",
    "TaskLayer",
    "TaskSettings",
    "TaskState",
]
