"""Turns the arguments of a call into messages, or raises `InvalidRequest`."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import chain, islice
from math import inf
from numbers import Integral, Real
from typing import Any, Final, TypeAlias

from apportion.adapters.leases.errors import InvalidRequest, invalid
from apportion.core.lease_messages import Labels
from apportion.core.messages import UnitName, Units
from apportion.core.quantities import QuantityError, parse_resources, shown
from apportion.core.resources import Resources
from apportion.core.validation import MAX_GANG, MAX_SECONDS, priority_problem, units_problem

MAX_NAME: Final = 256
MAX_QUEUE_NAME: Final = 8192
MAX_NAMES: Final = 1024
"""Groups, labels, or the values of one label."""
MAX_UNITS: Final = 100_000
MOST_REMEMBERED_TYPES: Final = 16

Amounts: TypeAlias = Mapping[str, float | str]
"""A request: a number or a quantity for each type."""
Capacity: TypeAlias = Mapping[str, float | str | Sequence[UnitName]]
"""What a node has. A sequence names the units of its type."""
Selector: TypeAlias = Mapping[str, str | Collection[str]]


def text(what: str, value: object, longest: int = MAX_NAME) -> str:
    if type(value) is str and 0 < len(value) <= longest and value.isascii():
        return value
    if not isinstance(value, str) or not 0 < len(value) <= longest:
        raise invalid(f"{what} must be text of 1 to {longest} characters, not {shown(value)}")
    return _unicode(what, value)


def _unicode(what: str, value: str) -> str:
    """A lone surrogate could not be sent to another process."""
    try:
        return value.encode().decode()
    except UnicodeError:
        raise invalid(f"{what} is not valid Unicode: {shown(value)}") from None


def texts(what: str, values: object) -> tuple[str, ...]:
    if isinstance(values, str | bytes) or not isinstance(values, Collection) or len(values) > MAX_NAMES:
        raise invalid(f"{what} must be a collection of at most {MAX_NAMES} names, not {shown(values)}")
    return tuple(text(f"each of {what}", value) for value in values)


def seconds(what: str, value: object) -> float | None:
    """An infinite time is no time limit."""
    if value is None or value == inf:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float | Real) or not 0 <= value <= MAX_SECONDS:  # type: ignore[operator]
        raise invalid(f"{what} must be a number of seconds from 0 to {MAX_SECONDS:g}, not {shown(value)}")
    return float(value)


def priority_of(value: object) -> int:
    if not isinstance(value, int | Integral) or priority_problem(int(value)):
        raise invalid(f"priority must be a whole number of 32 bits, not {shown(value)}")
    return int(value)


def resources_of(amounts: Amounts) -> Resources:
    try:
        resources = parse_resources(amounts)
    except QuantityError as error:
        raise invalid(error) from None
    if not resources:
        raise invalid("a lease must ask for some resource")
    for kind in resources:
        _unicode("a resource type", kind)
    return resources


def sole_member(amounts: Amounts) -> tuple[Resources]:
    """Equal requests are read once and share one value, which spares the garbage collector when thousands wait."""
    if type(amounts) is dict and len(amounts) <= MOST_REMEMBERED_TYPES:
        try:
            return _remembered(*amounts, *amounts.values())
        except TypeError:  # An amount that cannot be hashed.
            pass
    return (resources_of(amounts),)


@lru_cache(maxsize=1024, typed=True)  # Typed, because `True` equals 1 and is no amount.
def _remembered(*types_then_amounts: Any) -> tuple[Resources]:
    middle = len(types_then_amounts) // 2
    return (resources_of(dict(zip(types_then_amounts[:middle], types_then_amounts[middle:], strict=True))),)


def members_of(members: Iterable[Amounts]) -> tuple[Resources, ...]:
    if isinstance(members, str) or not isinstance(members, Sequence) or not 0 < len(members) <= MAX_GANG:
        raise invalid(f"a gang must be a list of 1 to {MAX_GANG} members, as in [{{'gpu': 1}}], not {shown(members)}")
    return tuple(resources_of(member) for member in members)


def _labelled(labels: object) -> Iterable[tuple[str, object]]:
    if not isinstance(labels, Mapping) or len(labels) > MAX_NAMES:
        raise invalid(f"labels must map at most {MAX_NAMES} names to values, not {shown(labels)}")
    return ((text("a label's name", name), value) for name, value in labels.items())


def _label_value(name: str, value: object) -> str:
    return "" if isinstance(value, str) and not value else text(f"label {name!r}", value)


def _label_values(name: str, values: object) -> frozenset[str]:
    if isinstance(values, str | bytes) or not isinstance(values, Collection):
        return frozenset([_label_value(name, values)])
    if len(values) > MAX_NAMES:
        raise invalid(f"label {name!r} may have at most {MAX_NAMES} values")
    return frozenset(_label_value(name, value) for value in values)


def selector_of(labels: Selector) -> Labels:
    return tuple(sorted((name, _label_values(name, values)) for name, values in _labelled(labels)))


def labels_of(labels: Mapping[str, str]) -> dict[str, str]:
    return {name: _label_value(name, value) for name, value in _labelled(labels)}


def capacity_of(capacity: Capacity) -> tuple[Resources, Units]:
    if not isinstance(capacity, Mapping):
        raise invalid(f"a capacity must map each type to an amount, as in {{'gpu': 4}}, not {shown(capacity)}")
    amounts: dict[str, object] = dict(capacity)
    units: Units = {}
    for kind, names in capacity.items():
        if isinstance(names, Sequence) and not isinstance(names, str | bytes):
            listed = tuple(islice(names, MAX_UNITS + 1))
            if len(listed) > MAX_UNITS or not all(type(name) in (int, str) for name in listed):
                raise invalid(f"the units of {shown(kind)} must be at most {MAX_UNITS} names, each an int or a str")
            amounts[kind] = len(listed)
            if listed:
                units[kind] = listed
    try:
        resources = parse_resources(amounts, round_up=False)
    except QuantityError as error:
        raise invalid(error) from None
    if problem := units_problem(resources, units):
        raise InvalidRequest(problem)
    for name in chain(resources, *units.values()):
        if isinstance(name, str):
            _unicode("a name in the capacity", name)
    return resources, units
