"""Finds what is new under a directory since the last look."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from dumps_to_tb.discovery import output_directories
from dumps_to_tb.jobs import group_jobs, stamp_text, start_times
from dumps_to_tb.watch.directory import FollowedDirectory
from dumps_to_tb.watch.stalls import StallDetector
from monitor.messages import warn


class Event(NamedTuple):
    incident: dict[str, Any]
    run_id: str
    directory: Path
    """The output directory."""


class _Job(NamedTuple):
    root: Path
    run_id: str
    launch_id: str


class Watcher:
    """`root` need not exist yet."""

    def __init__(self, root: Path, stall_timeout: float | None = None, *, new_only: bool = False) -> None:
        self._root = root
        self._stall_timeout = stall_timeout
        self._new_only = new_only
        self._is_first_look = True
        self._directories: dict[Path, FollowedDirectory] = {}
        self._detectors: dict[_Job, StallDetector] = {}

    def look(self) -> list[Event]:
        """New incidents, earliest first, and then stalls."""
        incidents, stalls = [], []
        for root, directories in output_directories(self._root):
            # One that vanishes is remembered: a file server may only be away for a moment.
            for directory in directories:
                if directory.path not in self._directories:
                    self._directories[directory.path] = FollowedDirectory(directory)
            ranks = [self._directories[directory.path] for directory in directories]
            for rank in ranks:
                for launch, incident in rank.look():
                    known = rank.descriptions.get(launch)
                    incidents.append((incident, known.run_id if known else "", root))
            stalls += self._stalls(root, ranks)
        incidents.sort(key=lambda found: (found[2], found[1], found[0].order))
        events = [Event(incident.to_dict(), run_id, root) for incident, run_id, root in incidents] + stalls
        was_first, self._is_first_look = self._is_first_look, False
        return [] if was_first and self._new_only else events

    def _stalls(self, root: Path, ranks: list[FollowedDirectory]) -> list[Event]:
        jobs = _jobs(root, ranks)
        newest = {job.run_id: job for job in jobs}
        last_job = next(reversed(jobs), None)
        events = []
        for job, members in jobs.items():
            if job not in self._detectors:
                self._detectors[job] = StallDetector(self._stall_timeout)
            stall = self._detectors[job].check(members, relaunched=newest[job.run_id] != job)
            # A job that died before a later one was started, and before we came, is no news.
            if stall and not (self._is_first_look and job != last_job):
                events.append(Event(stall.incident, job.run_id, root))
        return events


def _jobs(root: Path, ranks: list[FollowedDirectory]) -> dict[_Job, list[FollowedDirectory]]:
    """The ranks that were started together, oldest job first."""
    members: list[tuple[float, _Job, FollowedDirectory]] = [
        (rank.latest.started_at, _Job(root, rank.latest.run_id, rank.latest.launch_id), rank)
        for rank in ranks
        if rank.latest
    ]
    if foreign := {rank.directory: rank for rank in ranks if rank.is_msprobe}:
        warn(f"{root} holds msprobe's output, which has no incidents: only a stall is reported for it.")
        for starts in group_jobs(start_times({one: rank.written_at or 0.0 for one, rank in foreign.items()})):
            stamp = stamp_text(starts[0].directory)
            members += [(start.time, _Job(root, stamp, stamp), foreign[start.directory]) for start in starts]
    jobs: dict[_Job, list[FollowedDirectory]] = {}
    for _, job, rank in sorted(members, key=lambda member: member[0]):
        jobs.setdefault(job, []).append(rank)
    return jobs
