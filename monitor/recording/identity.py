"""What a process can say of itself without asking a framework."""

from __future__ import annotations

import os
import platform
from contextlib import suppress
from importlib import metadata

OWN_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = ("trainermon", "numpy", "numba")


def number_in_environment(name: str, default: int) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else default


def library_versions(*others: str, **known: str) -> dict[str, str]:
    """Of Python, ours, and those of the `others` that are installed."""
    versions = {"python": platform.python_version(), **known}
    for library in (*_LIBRARIES, *others):
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions
