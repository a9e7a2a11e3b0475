"""The queues.yaml format: reading it, checking it, and the checked result."""
