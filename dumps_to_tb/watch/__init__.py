"""Follows running jobs from outside, and runs a command when one has an incident or stops."""

from dumps_to_tb.watch.command import run_command
from dumps_to_tb.watch.watcher import Event, Watcher

__all__ = ["Event", "Watcher", "run_command"]
