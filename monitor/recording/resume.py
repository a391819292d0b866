"""Decides which directory a launch writes to, and which run it belongs to."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from monitor.config import Settings
from monitor.messages import InputError, logger
from monitor.records.description import (
    Description,
    ModuleInfo,
    description_paths,
    description_reserve,
    read_description,
)
from monitor.records.layout import RankDirectory, parse_stamp, rank_directories


def output_root(settings: Settings) -> Path:
    """Absolute, since the job may change its working directory."""
    chosen = settings.output_dir or os.environ.get("MONITOR_OUTPUT_DIR") or "monitor_output"
    return Path(chosen).expanduser().absolute()


def choose_directory(root: Path, rank: int, append_output: Sequence[str]) -> tuple[Path, int]:
    """The rank's directory, and this launch's number in it."""
    if append_output:
        start, end = map(parse_stamp, append_output)
        matches = [directory for directory in _own_directories(root, rank) if directory.within(start, end)]
        if matches:
            path = max(matches, key=lambda directory: (directory.stamp < start, directory.stamp)).path
            launch = 1
            while not description_reserve(path, launch).claim():
                launch += 1
            return path, launch
        logger.warning("append_output: %s has no directory of rank %d in that range; starting one.", root, rank)
    return RankDirectory.create(root, rank).path, 0


def continued_run(directory: Path, description: Description) -> str | None:
    """The run that a launch with no `run_id` carries on.

    That is the run in the directory that it appends to; or, when it starts past step 0, the newest run of the same
    model in the output directory.
    """
    if description.launch:
        earlier = _descriptions([directory])
    elif description.first_step:
        others = _descriptions(other.path for other in _own_directories(directory.parent, description.process.rank))
        earlier = [other for other in others if _outline(other.modules) == _outline(description.modules)]
    else:
        return None
    return max(earlier, key=lambda other: other.started_at).run_id if earlier else None


def continues_training(directory: Path, description: Description) -> bool:
    """Whether an earlier launch of this run recorded steps before this one's first."""
    if not description.first_step:
        return False
    others = _descriptions(other.path for other in _own_directories(directory.parent, description.process.rank))
    return any(other.run_id == description.run_id and other.first_step < description.first_step for other in others)


def _own_directories(root: Path, rank: int) -> list[RankDirectory]:
    return [directory for directory in rank_directories(root) if directory.rank == rank] if root.is_dir() else []


def _descriptions(directories: Iterable[Path]) -> list[Description]:
    found = []
    for directory in directories:
        for path in description_paths(directory):
            with suppress(InputError):  # a damaged neighbour must not stop a job; readers report it
                found.append(read_description(path))
    return found


def _outline(modules: Sequence[ModuleInfo]) -> list[tuple[int, str, list[str]]]:
    return [(module.vpp_stage, module.name, list(module.parameters)) for module in modules]
