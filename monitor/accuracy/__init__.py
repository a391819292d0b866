"""Runs recorded calls again on the CPU, one precision up, and judges what they returned."""

from monitor.accuracy.registry import register_reference

__all__ = ["register_reference"]
