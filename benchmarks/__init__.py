"""Measurements. `make bench` runs those that need no outside data or server."""
