"""What is decided. Synchronous, with no I/O, clock, randomness or global state."""
