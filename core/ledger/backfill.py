"""EASY backfilling: a lease may pass a claim if, by the estimates, it cannot delay the claimant."""

from __future__ import annotations

from collections.abc import Iterator
from math import inf

from apportion.core.ledger.claims import beside, claims_ahead, room_of
from apportion.core.ledger.entries import AskEntry, Claim, LeaseEntry, NodeEntry, Place
from apportion.core.ledger.ledger import Ledger
from apportion.core.resources import Resources
from apportion.core.room import Room
from apportion.core.time import nanoseconds


def can_pass(ledger: Ledger, lease: LeaseEntry, place: Place, parts: list[Resources], ahead: list[Claim]) -> bool:
    """Whether `parts`, which fit what is free at `place`, end before each claimant starts or fit beside it then."""
    duration = lease.request.duration
    if duration is None and not ledger.timed:
        return False
    end = inf if duration is None else ledger.now + nanoseconds(duration)
    delayed = []
    for claim in ahead:
        start = forecast(ledger, claim)[0]
        if claim.lease.urgent:  # Work was revoked for it.
            return False
        if start == inf and duration is None:
            claim.needs_a_start = True
            return False
        if end > start:
            claim.expected = min(claim.expected, start)
            delayed.append(claim)
    for claim in delayed:
        room = beside(forecast(ledger, claim)[1][place].copy(), place, delayed)
        for part in parts:
            # It takes units that are free now, and those must not be the ones that the claimant will need.
            if not room.fits(part) or (room.units and any(part.get(k, 0) % room.devices[k].one for k in room.units)):
                return False
            room.take(part)
    return True


def lets_more_pass(ledger: Ledger, claim: Claim) -> bool:
    """Whether its start is now later, or known at last, so that a lease which could not pass it may. True only once."""
    if claim.needs_a_start and forecast(ledger, claim)[0] < inf:
        claim.needs_a_start = False
        return True
    if claim.expected == inf or forecast(ledger, claim)[0] <= max(claim.expected, ledger.now):
        return False
    claim.expected = inf
    return True


def forecast(ledger: Ledger, claim: Claim) -> tuple[float, dict[Place, Room]]:
    """When the claimant can start, and the room at each of its places by then."""
    moment = (ledger.version, ledger.now)
    if claim.forecast is None or claim.forecast[0] != moment:
        endings = {place: sorted(_endings(ledger, place), key=lambda ending: ending[0]) for place in claim.holds}
        start = max(_earliest(ledger, claim, place, endings[place]) for place in claim.holds)
        # Stored before the claims ahead are asked, because guarantees can make "ahead" go round in a circle.
        claim.forecast = moment, start, _rooms_at(start, endings)
        if (later := max(_blockers(ledger, claim, start), default=start)) > start:
            claim.forecast = moment, later, _rooms_at(later, endings)
    return claim.forecast[1:]


def _blockers(ledger: Ledger, claim: Claim, start: float) -> Iterator[float]:
    """The starts of the claimants ahead that it could neither end before nor run beside."""
    duration = claim.lease.request.duration
    end = inf if duration is None else start + nanoseconds(duration)
    for place, need in claim.holds.items():
        for other in claims_ahead(place, claim.lease):
            theirs, rooms = forecast(ledger, other)
            if (duration is None or end > theirs) and beside(rooms[place].copy(), place, [other]).lacking(need):
                yield theirs


def _rooms_at(instant: float, endings: dict[Place, list[tuple[int, AskEntry]]]) -> dict[Place, Room]:
    rooms = {place: room_of(place) for place in endings}
    for place, room in rooms.items():
        for end, holder in endings[place]:
            if end <= instant:
                _leave(room, place, holder)
    return rooms


def _endings(ledger: Ledger, place: Place) -> Iterator[tuple[int, AskEntry]]:
    """A holder with no estimate never ends, and one past its estimate ends now."""
    timed = ledger.timed
    holders = place.allocations if isinstance(place, NodeEntry) else (ask for ask in timed if place in ask.app.limits)
    return ((max(ledger.now, timed[ask]), ask) for ask in holders if ask in timed)


def _earliest(ledger: Ledger, claim: Claim, place: Place, endings: list[tuple[int, AskEntry]]) -> float:
    room, need = room_of(place), claim.holds[place]
    # Shares of different units do not add up, but their sum rounded up to whole units is always enough.
    if isinstance(place, NodeEntry) and len(claim.lease.members) > 1:
        whole = {kind: room.devices[kind].one for kind in room.units}
        need = Resources({k: -(-amount // whole.get(k, 1)) * whole.get(k, 1) for k, amount in need.items()})
    if room.fits(need):
        return ledger.now
    for end, holder in endings:
        _leave(room, place, holder)
        if room.fits(need):
            return end
    return inf


def _leave(room: Room, place: Place, holder: AskEntry) -> None:
    room.give(holder.resources, holder.units if isinstance(place, NodeEntry) else {})
