"""Runs a recorded trace against a configuration."""
