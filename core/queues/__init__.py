"""The queue tree of a partition, and where an application goes in it."""
