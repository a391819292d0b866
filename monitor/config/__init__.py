"""Typed settings from a dict, JSON or YAML, with msprobe's keys."""

from monitor.config.features import Features
from monitor.config.loading import ConfigSource, load_settings
from monitor.config.settings import Settings

__all__ = ["ConfigSource", "Features", "Settings", "load_settings"]
