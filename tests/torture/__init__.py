"""Seeded random abuse of the real actors on a virtual clock, with every invariant checked after every step."""
