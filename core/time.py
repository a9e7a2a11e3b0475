"""Instants and durations are whole nanoseconds, so that deadlines compare exactly. Instants count from 1970."""

from typing import Final

MILLISECOND: Final = 1_000_000
SECOND: Final = 1_000_000_000
MINUTE: Final = 60 * SECOND
HOUR: Final = 60 * MINUTE


def nanoseconds(seconds: float) -> int:
    whole = int(seconds)  # Split first: a float cannot hold today's date to the nanosecond.
    return whole * SECOND + round((seconds - whole) * SECOND)
