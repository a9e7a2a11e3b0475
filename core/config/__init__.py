"""The queues.yaml format: reading it, checking it, and the checked result."""

from apportion.core.config.config import Config, ConfigError, ConfigWarning

__all__ = ["Config", "ConfigError", "ConfigWarning"]
