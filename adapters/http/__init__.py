"""The REST API, metrics and dashboard."""
