"""Where a dump goes, and how much of the disk it may take."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from monitor.messages import InputError

TENSOR_SHARE = 0.9
"""Tensors stop here, so that statistics can go on."""
_FREE_SHARE = 0.9
"""Of the free space. A full disk would end the job at its next checkpoint."""


class Budget:
    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.used = 0
        self._room = limit

    def look_at(self, directory: Path) -> None:
        self._room = min(self.limit, self.used + _FREE_SHARE * shutil.disk_usage(directory).free)

    def has_room(self, size: int, share: float = 1.0) -> bool:
        return self.used + size <= share * self._room

    @property
    def reason(self) -> str:
        if self._room < self.limit:
            return "the disk is nearly full"
        return f"the disk budget of {self.limit / 1e9:g} GB (disk_budget_gb) is used up"


def usable_root(dump_path: str, key: str = "dump_path") -> Path:
    """Checks without creating it: a job whose steps are never chosen leaves nothing."""
    root = Path(dump_path).expanduser().absolute()
    nearest = next(path for path in (root, *root.parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        problem = "is not writable" if nearest.is_dir() else "is not a directory"
        raise InputError(f"Cannot dump to {root}: {nearest} {problem}. Set {key} to another directory.")
    return root


def step_directory(root: Path, step: int, rank: int | None) -> Path:
    return root / f"step{step}" / (f"proc{os.getpid()}" if rank is None else f"rank{rank}")
