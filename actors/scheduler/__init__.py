"""The Scheduler actor and the passes of its cycle."""
