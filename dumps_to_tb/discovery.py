"""Finds the runs under a directory, from listings and `run.json` alone. Nothing here raises for a damaged file."""

from __future__ import annotations

import math
import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path

from dumps_to_tb.jobs import MAX_START_GAP, Start, group_jobs, stamp_text, start_times
from monitor.messages import InputError
from monitor.records.description import Description, description_paths, read_description
from monitor.records.layout import RankDirectory, launch_file

MAX_DEPTH = 6
"""How many levels under the root an output directory may lie."""
BY_RANK = ("anomaly_detected", "module_struct")
"""These hold a directory for each rank, and never a run or a dump."""
_models: deque[Description] = deque(maxlen=64)


@dataclass(frozen=True)
class Launch:
    """What one process wrote."""

    directory: RankDirectory
    launch_id: str
    started_at: float
    first_step: int = 0
    number: int = 0
    """The `launch` column of its rows."""
    next_number: int | None = None
    """That of the next launch in the directory. Rows numbered in between have lost their `run.json`."""
    next_started_at: float | None = None
    description: Description | None = None

    @property
    def shares_directory(self) -> bool:
        """As those made with `append_output` do."""
        return bool(self.number or self.next_number)

    def owns_rows_of(self, number: int) -> bool:
        """Those of its directory that have this in their `launch` column."""
        return self.number <= number < (self.next_number or math.inf)

    def was_running(self, moment: float) -> bool:
        """Of the launches of its directory."""
        return (not self.number or moment >= self.started_at) and moment < (self.next_started_at or math.inf)

    def order(self) -> tuple[float, int]:
        """The time that a stamp gives is rough, but a launch did start before the next one in its directory."""
        return min(self.started_at, self.next_started_at or self.started_at), self.number


@dataclass
class RunFiles:
    root: Path
    """The output directory."""
    run_id: str
    launches: list[Launch] = field(default_factory=list)
    """Of all ranks, oldest first."""
    problems: list[str] = field(default_factory=list)
    boundary: Path | None = None
    """Links that lead out of this directory are not followed."""

    @cached_property
    def by_rank(self) -> dict[int, list[Launch]]:
        """The lowest rank first. It is kept, so a `RunFiles` is not changed once it has been found."""
        launches: dict[int, list[Launch]] = {}
        for launch in sorted(self.launches, key=lambda launch: launch.directory.rank):
            launches.setdefault(launch.directory.rank, []).append(launch)
        return launches

    @property
    def ranks(self) -> list[int]:
        return list(self.by_rank)

    @property
    def last_rank(self) -> int:
        return next(reversed(self.by_rank))

    @property
    def descriptions(self) -> list[Description]:
        return [launch.description for launch in self.launches if launch.description]

    @property
    def launch_ids(self) -> list[str]:
        return list(dict.fromkeys(launch.launch_id for launch in self.launches))


def find_runs(root: Path, *, confined: bool = True) -> list[RunFiles]:
    """Every run at or under `root`, newest first. Unless `confined`, linked rank directories and files count too."""
    boundary = Path(os.path.realpath(root)) if confined else None
    runs = [run for parent, found in output_directories(root, boundary) for run in _runs_of(parent, found, boundary)]
    return sorted(runs, key=lambda run: (_has_begun(run), run.launches[-1].started_at, run.run_id), reverse=True)


def _has_begun(run: RunFiles) -> bool:
    """A job that is just starting, or was killed then, has an empty directory. That must not hide the last run."""
    try:
        names = (name for launch in run.launches for name in os.listdir(launch.directory.path))
        return bool(run.descriptions) or any(not name.startswith(".") for name in names)
    except OSError:
        return True


def output_directories(root: Path, boundary: Path | None = None) -> list[tuple[Path, list[RankDirectory]]]:
    """Each with its rank directories, which are not opened."""
    if single := RankDirectory.at(root) or RankDirectory.at(Path(os.path.realpath(root))):
        return [(single.path.parent, [single])] if os.path.isdir(single.path) else []
    return list(_walk(root, boundary, MAX_DEPTH))


def is_inside(path: Path, boundary: Path | None) -> bool:
    """For a path whose parent is known to be inside."""
    return boundary is None or not os.path.islink(path) or Path(os.path.realpath(path)).is_relative_to(boundary)


def _walk(directory: Path, boundary: Path | None, depth: int) -> Iterator[tuple[Path, list[RankDirectory]]]:
    try:
        with os.scandir(directory) as entries:
            children = sorted(Path(e.path) for e in entries if not e.name.startswith(".") and e.is_dir())
    except OSError:
        return
    ranks = [found for path in children if (found := RankDirectory.at(path)) and is_inside(path, boundary)]
    if ranks:
        yield directory, ranks
    for child in children if depth else ():
        # A link that stays inside leads to what the walk finds anyway.
        if not RankDirectory.at(child) and child.name not in BY_RANK and not os.path.islink(child):
            yield from _walk(child, boundary, depth - 1)


def _runs_of(root: Path, directories: list[RankDirectory], boundary: Path | None) -> list[RunFiles]:
    runs: dict[str, RunFiles] = {}
    problems: dict[RankDirectory, list[str]] = {directory: [] for directory in directories}
    described = {directory: _descriptions(directory, boundary, problems[directory]) for directory in directories}

    def add(run_id: str, directory: RankDirectory, number: int, known: Description | Start, launch_id: str) -> None:
        later = next((d for d in described[directory] if d.launch > number), None)
        own = next((d for d in described[directory] if d.launch == number), None)
        started_at, first_step = (known.time, 0) if isinstance(known, Start) else (known.started_at, known.first_step)
        next_number, next_start = (later.launch, later.started_at) if later else (None, None)
        run = runs.setdefault(run_id, RunFiles(root, run_id, boundary=boundary))
        run.launches.append(Launch(directory, launch_id, started_at, first_step, number, next_number, next_start, own))
        run.problems += [problem for problem in problems[directory] if problem not in run.problems]

    for directory, descriptions in described.items():
        for description in descriptions:
            add(description.run_id, directory, description.launch, description, description.launch_id)
    undescribed = {
        directory: written_at(directory.path)
        for directory, descriptions in described.items()
        if not descriptions or descriptions[0].launch > 0
    }
    strangers = []
    for start in start_times(undescribed):
        is_ours = problems[start.directory] or os.path.exists(launch_file(start.directory.path, "incidents", 0))
        if peer := _peer(start, described) if is_ours else None:
            add(peer.run_id, start.directory, 0, peer, peer.launch_id)
        else:
            strangers.append(start)
    taken = set(runs)
    for job in group_jobs(strangers):
        stamp = stamp_text(job[0].directory)
        job_id = job[0].directory.path.name if stamp in taken else stamp
        taken.add(job_id)
        continued = (described[start.directory][0].run_id for start in job if described[start.directory])
        run_id = next(continued, job_id)
        for start in job:
            add(run_id, start.directory, 0, start, job_id)
    for run in runs.values():
        run.launches.sort(key=Launch.order)
    return list(runs.values())


def _descriptions(directory: RankDirectory, boundary: Path | None, problems: list[str]) -> list[Description]:
    found = {}
    for path in description_paths(directory.path):
        try:
            if is_inside(path, boundary):
                status = path.stat()
                description = _description(path, (status.st_ino, status.st_size, status.st_mtime_ns))
                found[description.launch] = description
        except InputError as error:
            problems.append(str(error))
        except OSError as error:
            problems.append(f"Cannot read {path}: {error.strerror}.")
    return [found[number] for number in sorted(found)]


@lru_cache(maxsize=2048)
def _description(path: Path, version: tuple[int, int, int]) -> Description:
    """A viewer looks for runs every few seconds, and a large model's description is slow to parse."""
    description = read_description(path)
    # Most ranks have the same modules, and a copy for each of a thousand would fill the memory.
    twin = next(
        (
            d
            for d in list(_models)
            if (d.modules, d.execution_order) == (description.modules, description.execution_order)
        ),
        None,
    )
    if twin is None:
        _models.append(description)
        return description
    return replace(description, modules=twin.modules, execution_order=twin.execution_order)


def _peer(start: Start, described: dict[RankDirectory, list[Description]]) -> Description | None:
    """For a directory of ours whose `run.json` is lost, that of a rank which was started with it."""
    rank = start.directory.rank
    descriptions = [description for found in described.values() for description in found]
    complete = {d.launch_id for d in descriptions if d.process.rank == rank or d.process.world_size <= rank}
    peers = [d for d in descriptions if d.launch_id not in complete and abs(d.started_at - start.time) <= MAX_START_GAP]
    return min(peers, key=lambda peer: abs(peer.started_at - start.time), default=None)


def written_at(path: Path) -> float:
    """0 where there is no such file."""
    try:
        return path.stat().st_mtime
    except OSError:
        return 0.0
