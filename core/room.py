"""The room on one node: how much is free, and which named units are."""

from __future__ import annotations

from bisect import insort
from typing import Final

from apportion.core.messages import UnitName, Units
from apportion.core.resources import Amounts, Resources, Tally, add, fits, scale_of, subtract

NO_UNITS: Final[Units] = {}


class Devices:
    """The named units of one type. A request takes whole units, or a share of a single one."""

    __slots__ = ("idle", "index", "names", "one", "shared", "used")

    def __init__(self, names: tuple[UnitName, ...], one: int, used: dict[UnitName, int]) -> None:
        self.names = names
        self.one = one
        self.used = used
        """It may name units that the node no longer lists: they are still held, and may be listed again."""
        self.index = {name: position for position, name in enumerate(names)}
        self.idle = [position for position, name in enumerate(names) if name not in used]
        self.shared = {name: amount for name, amount in used.items() if amount < one and name in self.index}

    def copy(self) -> Devices:
        twin = Devices.__new__(Devices)
        twin.names, twin.one, twin.index = self.names, self.one, self.index
        twin.used, twin.idle, twin.shared = self.used.copy(), self.idle.copy(), self.shared.copy()
        return twin

    def available(self, amount: int) -> int:
        """How much is free in a form that a request of this size can use."""
        if self.idle or amount >= self.one:
            return len(self.idle) * self.one
        return self.one - min(self.shared.values(), default=self.one)

    def choose(self, amount: int) -> tuple[UnitName, ...]:
        """The first free units, or the fullest with room for a share. What is missing comes from the emptiest."""
        if amount < self.one:
            roomy = [(-used, self.index[name]) for name, used in self.shared.items() if used + amount <= self.one]
            if roomy:
                return (self.names[min(roomy)[1]],)
        count = -(-amount // self.one)
        chosen = [self.names[position] for position in self.idle[:count]]
        if len(chosen) < count:
            chosen += sorted(self.shared, key=lambda name: (self.shared[name], self.index[name]))[: count - len(chosen)]
        return tuple(chosen)

    def book(self, names: tuple[UnitName, ...], each: int) -> None:
        for name in names:
            before = self.used.pop(name, 0)
            self.shared.pop(name, None)
            if after := before + each:
                self.used[name] = after
            if (position := self.index.get(name)) is None:
                continue
            if not before:
                self.idle.remove(position)
            if not after:
                insort(self.idle, position)
            elif after < self.one:
                self.shared[name] = after


class Room:
    __slots__ = ("capacity", "devices", "free", "units")

    def __init__(self, capacity: Resources, units: Units = NO_UNITS) -> None:
        self.capacity = capacity
        self.units = units or NO_UNITS
        self.free: Tally = dict(capacity)
        """Negative where the node is overdrawn. Unlike other tallies it keeps its zeros."""
        self.devices = {kind: Devices(names, scale_of(kind), {}) for kind, names in units.items()}

    def copy(self) -> Room:
        twin = Room.__new__(Room)
        twin.capacity, twin.units, twin.free = self.capacity, self.units, self.free.copy()
        twin.devices = {kind: devices.copy() for kind, devices in self.devices.items()} if self.devices else {}
        return twin

    def resize(self, capacity: Resources, units: Units) -> None:
        subtract(self.free, self.capacity)
        add(self.free, capacity)
        self.capacity, self.units = capacity, units
        for kind in self.devices | units:
            used = self.devices[kind].used if kind in self.devices else {}
            self.devices[kind] = Devices(units.get(kind, ()), scale_of(kind), used)

    def holds(self, ask: Amounts) -> bool:
        """Whether it would fit the empty node."""
        return fits(ask, self.capacity) and not (self.units and self.splits_a_unit(ask))

    def splits_a_unit(self, ask: Amounts) -> str | None:
        for kind in self.units:
            if (amount := ask.get(kind, 0)) > (one := scale_of(kind)) and amount % one:
                return kind
        return None

    def fits(self, ask: Resources) -> bool:
        free = self.free
        for kind, amount in ask.pairs:
            if amount > free.get(kind, 0):
                return False
        return not self.units or self._fits_units(ask)

    def _fits_units(self, ask: Resources) -> bool:
        for kind in self.units:
            if amount := ask.get(kind, 0):
                devices = self.devices[kind]
                if amount > devices.available(amount) or (amount > devices.one and amount % devices.one):
                    return False
        return True

    def times(self, ask: Resources) -> int:
        """How many asks of at most this size are sure to fit. None with named units, which shares can fragment."""
        return 0 if self.units else min([self.free.get(kind, 0) // amount for kind, amount in ask.pairs])

    def available(self, kind: str, amount: int) -> int:
        """How much of a type is free in a form that a request for `amount` of it can use."""
        free = self.free.get(kind, 0)
        return min(free, self.devices[kind].available(amount)) if kind in self.units else free

    def lacking(self, ask: Amounts) -> list[str]:
        return [kind for kind, amount in ask.items() if amount > self.available(kind, amount)]

    def take(self, ask: Resources, units: Units | None = None) -> Units:
        """Books it whether or not it fits, on the units given or else on units of its own choice."""
        free = self.free
        for kind, amount in ask.pairs:
            free[kind] = free.get(kind, 0) - amount
        if units is None:
            if not self.units:
                return NO_UNITS
            units = {kind: self.devices[kind].choose(ask[kind]) for kind in self.units if kind in ask}
        for kind, names in units.items():
            if kind not in self.devices:
                self.devices[kind] = Devices((), scale_of(kind), {})
            devices = self.devices[kind]
            devices.book(names, min(ask[kind], devices.one))
        return units

    def give(self, ask: Resources, units: Units) -> None:
        free = self.free
        for kind, amount in ask.pairs:
            free[kind] = free.get(kind, 0) + amount
        for kind, names in units.items():
            devices = self.devices[kind]
            devices.book(names, -min(ask[kind], devices.one))
