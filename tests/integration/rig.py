"""A fake resource manager that audits the books after every step, and short ways to write its messages."""

import json

import structlog
from structlog.testing import CapturingLogger

from apportion.core import views
from apportion.rm import AddApplication, AddNode, Ask, FakeRM, Released, ReleaseType, Resources


def amounts(size):
    """A bare number is that many GPUs."""
    return Resources.from_base(size if isinstance(size, dict) else {"gpu": size})


def queue(name, *children, max=None, guaranteed=None, **settings):
    sizes = {"max": max, "guaranteed": guaranteed}
    resources = {what: amounts(size).to_base() for what, size in sizes.items() if size is not None}
    return {"name": name, "resources": resources, "queues": list(children), **settings}


def partition(*queues, name="default", root=None, **settings):
    top = {"name": "root", "submitacl": "*", "queues": list(queues or [queue("a"), queue("b")]), **(root or {})}
    return {"name": name, "nodesortpolicy": {"resourceweights": {"gpu": 1}}, "queues": [top], **settings}


def partitions(*each):
    return json.dumps({"partitions": each})


def config(*queues, **settings):
    """One partition, with the leaves `a` and `b` unless others are given."""
    return partitions(partition(*queues, **settings))


def node(name, size, **fields):
    return AddNode(name, amounts(size), **fields)


def app(name, leaf="a", user="ann", total=None, **fields):
    return AddApplication(name, user, f"root.{leaf}", gang_total=amounts(total or {}), **fields)


def ask(key, size, **fields):
    """The key `x-1` belongs to the application `x`."""
    return Ask(key.partition("-")[0], key, amounts(size), **fields)


def placeholder(key, size, group="g", **fields):
    return ask(key, size, placeholder=True, task_group=group, **fields)


def member(key, size, group="g", **fields):
    return ask(key, size, task_group=group, **fields)


class Rig(FakeRM):
    def __init__(self, text=None, **options):
        self.events = []
        self._captured = CapturingLogger()
        logger = structlog.wrap_logger(self._captured, processors=[lambda _logger, _level, entry: entry])
        super().__init__(text or config(), listener=self.events.append, logger=logger, **options)

    def send(self, *requests):
        super().send(*requests)
        self.audit()

    def wait(self, seconds):
        super().wait(seconds)
        self.audit()

    @property
    def allocated(self):
        return self.state().get("allocated", {})

    @property
    def pending(self):
        return self.state().get("pending", [])

    @property
    def reserved(self):
        return self.state().get("reserved", {})

    @property
    def preempted(self):
        return self.released(ReleaseType.PREEMPTED_BY_SCHEDULER)

    def released(self, how):
        return sorted(reply.key for reply in self.received(Released) if reply.type is how)

    def logged(self, *events):
        return [call.kwargs for call in self._captured.calls if call.kwargs["event"] in events]

    def happened(self, kind):
        return [event for event in self.events if event.kind is kind]

    def ask(self, key):
        return next(each for each in self.application(key.partition("-")[0]).asks if each.ask.key == key)

    def allocation_log(self, key):
        return {entry.message for entry in self.ask(key).log}

    def node(self, name):
        (view,) = self.system.inspect(views.DescribeNodes(nodes=(name,)))
        return view

    def queue(self, path):
        return next(
            each for each in self.system.inspect(views.DescribePartitions())[0].queues if each.spec.path == path
        )
