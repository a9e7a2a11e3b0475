"""The queues.yaml format: reading it, checking it, and the checked result."""

from apportion.core.config.config import Config
from apportion.core.config.problems import ConfigError, ConfigWarning

__all__ = ["Config", "ConfigError", "ConfigWarning"]
