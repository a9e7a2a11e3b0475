"""The scheduler's books, indexed for the next decision."""
