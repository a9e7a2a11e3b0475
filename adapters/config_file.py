"""Reads a `queues.yaml` from disk."""

from __future__ import annotations

import os
from pathlib import Path

from apportion.core.config import Config, ConfigError
from apportion.core.config.bounds import MAX_BYTES


class UnreadableConfig(ConfigError):
    """The file could not be read at all, so nothing is known about what it says."""


def load_config(path: str | os.PathLike[str]) -> Config:
    """Raises `ConfigError` if the file is invalid or cannot be read."""
    source = os.fspath(path)
    if "\n" in source:
        raise UnreadableConfig("<text>", None, "this is not a path; read YAML text with Config.parse(text)")
    try:
        with Path(source).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise UnreadableConfig(source, None, f"cannot be read: {cause}") from error
    return Config.parse(data, source=source)
