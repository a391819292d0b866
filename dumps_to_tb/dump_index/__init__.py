"""Dumps as a viewer needs them: found, indexed once, and then read a call at a time."""
