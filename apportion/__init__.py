"""Queues, quotas, fair share, gangs and preemption inside an async service."""
