"""What is listed here is promised to keep working. Add to it; never take away."""

import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import apportion
from apportion import reasons, rm

PINNED = Path(__file__).parent / "data" / "public_names.txt"
NEED_AN_EXTRA = ["MetricsCollector", "asgi_app", "connect"]
INTERNAL = {
    "Dispatcher": {"inspect_now", "log", "measure", "send_unchecked", "when_stopped"},
    "VirtualClock": {"call_at", "now_ns", "watch"},
    "Config": {"checksum", "document", "partitions"},
    "FakeRM": {"confirmation"},
    "Resources": {"clear", "pop", "popitem", "setdefault", "update", "without_zeros"},
}
EXPORTS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module, more in [(apportion, NEED_AN_EXTRA), (reasons, []), (rm, [])]
    for name in [*module.__all__, *more]
}


def parameters(function):
    keyword_only = inspect.Parameter.KEYWORD_ONLY
    listed = (p for p in inspect.signature(function).parameters.values() if p.name != "self")
    return ", ".join(f"{'*' * (p.kind is keyword_only)}{p.name}{'?' * (p.default is not p.empty)}" for p in listed)


def surface(name, thing):
    """A line for each callable or member. `*` marks a keyword-only parameter, and `?` one with a default."""
    if not inspect.isclass(thing) or (hasattr(thing, "__struct_fields__") and thing is not apportion.Config):
        yield f"{name}({parameters(thing)})"
        return
    built_by_users = inspect.isfunction(vars(thing).get("__init__")) and thing not in (apportion.Lease, rm.Predicates)
    yield f"{name}({parameters(thing.__init__)})" if built_by_users and not issubclass(thing, Exception) else name
    members = {key for base in thing.__mro__ if base.__module__.startswith("apportion") for key in vars(base)}
    for member in sorted(members - INTERNAL.get(thing.__name__, set())):
        if not member.startswith("_"):
            value = getattr(thing, member)
            yield f"{name}.{member}({parameters(value)})" if inspect.isroutine(value) else f"{name}.{member}"


def listing():
    return [line for name, thing in sorted(EXPORTS.items()) for line in surface(name, thing)]


def test_the_public_names_are_those_that_are_pinned():
    assert listing() == PINNED.read_text().splitlines()


@pytest.mark.parametrize("name", EXPORTS)
def test_each_says_what_it_is(name):
    thing = EXPORTS[name]
    assert thing.__doc__ or "sentence" in vars(thing)


def test_the_reasons_come_with_the_package():
    code = "import apportion; print(apportion.reasons.Closed().code)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "Closed\n"
