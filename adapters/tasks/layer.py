"""Routes what happens to pods, and what the scheduler replies, to applications and tasks."""

from __future__ import annotations

from random import Random

from msgspec import structs
from structlog.typing import BindableLogger

from apportion.actors.system import standard_logger
from apportion.adapters.tasks.application import Application
from apportion.adapters.tasks.cluster import Cluster, Failure, FailureCode, Notice, TaskSettings
from apportion.adapters.tasks.context import Context
from apportion.adapters.tasks.identity import application_of
from apportion.adapters.tasks.pod import Pod
from apportion.adapters.tasks.states import ApplicationState, TaskState
from apportion.adapters.tasks.task import Task
from apportion.core.messages import (
    DEFAULT_PARTITION,
    Allocated,
    ApplicationAccepted,
    ApplicationRejected,
    ApplicationUpdated,
    AskRejected,
    NeedsCapacity,
    Release,
    Released,
    Reply,
)
from apportion.core.reasons import Reason, UnknownApplication, UnknownNode


class TaskLayer:
    """Keeps one task for each pod that has not ended, and one application for each ID. Not thread-safe.

    `random` makes the names of placeholders.
    """

    def __init__(
        self,
        cluster: Cluster,
        settings: TaskSettings | None = None,
        *,
        logger: BindableLogger | None = None,
        random: Random | None = None,
    ) -> None:
        self._context = Context(cluster, settings or TaskSettings(), logger or standard_logger(), random or Random())
        self._applications: dict[str, Application] = {}
        self._tasks: dict[str, Task] = {}
        self._gated: set[str] = set()

    def application_state(self, app: str) -> ApplicationState | None:
        """None once it is forgotten."""
        return self._applications[app].state if app in self._applications else None

    def task_state(self, uid: str) -> TaskState | None:
        """None for a pod that is gated or has ended."""
        return self._tasks[uid].state if uid in self._tasks else None

    def observe(self, *pods: Pod) -> None:
        """Takes new or changed pods. After a restart, give all of them in one call."""
        for pod in sorted(pods, key=_seniority):
            task = self._tasks.get(pod.uid)
            if pod.ended:
                self._end(pod.uid)
            elif task is not None:
                task.update(pod)
                self._changed(task)
            elif not pod.gated:
                self._start(pod)
            elif pod.uid not in self._gated:
                self._gated.add(pod.uid)
                self._context.cluster.notify(pod, Notice("Scheduling", f"{pod} waits for its scheduling gates"))
        self._settle()

    def deleted(self, uid: str) -> None:
        """The pod no longer exists."""
        self._end(uid)
        self._settle()

    def claim_changed(self, namespace: str, claim: str) -> None:
        """The pods that wait for this claim are checked again."""
        self._context.wake_all(("claim", namespace, claim))
        self._settle()

    def node_added(self, node: str) -> None:
        """Call it after sending the `AddNode`: the pods that are bound to the node are reported."""
        self._context.wake_all(("node", node))
        self._settle()

    def bound(self, uid: str, node: str) -> None:
        """The pod is bound to `node`, which need not be the one that was asked for."""
        if (task := self._tasks.get(uid)) is not None and not task.pod.node:
            self.observe(structs.replace(task.pod, node=node))

    def binding_failed(self, uid: str) -> None:
        """The allocation is given back, and the ask is pending again."""
        if (task := self._tasks.get(uid)) is not None:
            task.ask_again()

    def placeholder_failed(self, app: str, problem: str) -> None:
        """A placeholder could not be created: the others are deleted, and the application runs as no gang."""
        if app in self._applications:
            self._applications[app].placeholder_failed(problem)
            self._settle()

    def handle(self, reply: Reply) -> None:
        """Takes every reply of the scheduler, in order."""
        if reply.partition != DEFAULT_PARTITION:
            return
        if isinstance(reply, Allocated | Released | AskRejected | NeedsCapacity):
            self._handle_for_task(reply)
        elif isinstance(reply, ApplicationAccepted | ApplicationRejected | ApplicationUpdated):
            self._handle_for_application(reply)
        self._settle()

    def _handle_for_task(self, reply: Allocated | Released | AskRejected | NeedsCapacity) -> None:
        task = self._tasks.get(reply.key)
        if task is None or task.app != reply.app:
            if isinstance(reply, Allocated):
                self._context.cluster.send(Release(reply.app, reply.key))
            return
        match reply:
            case Allocated():
                task.allocated(reply.node)
            case Released():
                task.released(reply.type)
            case AskRejected():
                self._ask_rejected(task, reply.reason)
            case NeedsCapacity():
                task.needs_capacity()
        self._changed(task)

    def _ask_rejected(self, task: Task, reason: Reason) -> None:
        if task.state is not TaskState.SCHEDULING:
            self._context.log.debug("dropped a rejection", pod=str(task.pod), state=str(task.state), reason=str(reason))
        elif isinstance(reason, UnknownApplication):
            self._applications[task.app].start_over()
        elif isinstance(reason, UnknownNode):
            task.start_over()
        else:
            task.fail(Failure(FailureCode.TASK_REJECTED, str(reason)), "TaskRejected")

    def _handle_for_application(self, reply: ApplicationAccepted | ApplicationRejected | ApplicationUpdated) -> None:
        if (application := self._applications.get(reply.app)) is None:
            return
        match reply:
            case ApplicationAccepted():
                application.accepted()
            case ApplicationRejected():
                application.rejected(reply.reason)
            case ApplicationUpdated():
                application.updated(reply.state)
        self._retire(application)

    def _start(self, pod: Pod) -> None:
        self._gated.discard(pod.uid)
        app = application_of(pod, unique_ids=self._context.settings.unique_ids)
        if app not in self._applications:
            self._applications[app] = Application(self._context, app, pod)
        self._tasks[pod.uid] = self._applications[app].add(pod)

    def _end(self, uid: str) -> None:
        self._gated.discard(uid)
        if (task := self._tasks.pop(uid, None)) is not None:
            task.end()
            self._changed(task)

    def _changed(self, task: Task) -> None:
        application = self._applications[task.app]
        application.task_changed(task)
        self._retire(application)

    def _retire(self, application: Application) -> None:
        if application.retire():
            del self._applications[application.id]

    def _settle(self) -> None:
        while due := self._context.due:
            self._context.due = {}
            for task in sorted(map(self._tasks.__getitem__, due), key=lambda task: _seniority(task.pod)):
                if task.state is TaskState.NEW:
                    self._applications[task.app].consider(task)


def _seniority(pod: Pod) -> tuple[float, bool]:
    """Creation times are whole seconds, so a placeholder often ties with the pod that caused it."""
    return pod.created, pod.placeholder
