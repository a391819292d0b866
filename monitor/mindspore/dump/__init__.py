"""Dumps MindSpore's calls."""
