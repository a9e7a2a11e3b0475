"""Leases for other processes, over a WebSocket."""
