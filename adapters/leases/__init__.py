"""Leases: how a service shares its own resources."""
