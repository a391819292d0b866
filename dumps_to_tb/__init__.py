"""Reads what the monitor wrote."""
