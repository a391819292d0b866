"""`run.json`: what one launch of one rank was. Its version also covers the CSV and event files beside it."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from monitor.records.json_file import json_text, read_versioned, replace_text
from monitor.records.layout import launch_file
from monitor.records.reserve import Reserve

FORMAT_VERSION = 1
_STEM = "run"


@dataclass(frozen=True)
class ModuleInfo:
    vpp_stage: int
    name: str
    type: str
    parameters: dict[str, list[int]] = field(default_factory=dict)
    """The shapes of the module's own parameters."""


@dataclass(frozen=True)
class Shard:
    """The part of a parameter that a rank's rows describe: its values, reduced gradient, update and optimizer state."""

    vpp_stage: int
    name: str
    part: str
    """Ranks with the same text hold the same elements."""
    elements: int


@dataclass(frozen=True)
class Gap:
    """Something that should have been recorded and was not."""

    part: str
    reason: str
    first_step: int
    last_step: int | None = None
    """None: until the end of the launch."""


@dataclass(frozen=True)
class Process:
    rank: int = 0
    world_size: int = 1
    host: str = ""
    device: str = ""
    parallel: dict[str, int] = field(default_factory=dict)
    """Its place in `data`, `tensor`, `pipeline` and `expert` parallelism, where known. `tensor_group` is the lowest of
    the ranks that share its batch."""
    versions: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Collective:
    name: str
    group: str
    number: int
    """Counts the group's collectives, alike on all its ranks."""
    shapes: list[list[int]] = field(default_factory=list)

    def __str__(self) -> str:
        shape = f" of {self.shapes[0]}" if self.shapes else ""
        return f"{self.name}{shape} (number {self.number} of group {self.group})"


@dataclass(frozen=True)
class Whereabouts:
    """Of one rank among several, when it ended or while it stalls."""

    time: float
    step: int
    stalled_seconds: float = 0.0
    is_waiting: bool = False
    """For other ranks."""
    source: str | None = None
    pending: Collective | None = None
    last: Collective | None = None
    """That was completed."""


@dataclass(frozen=True)
class Description:
    run_id: str
    launch_id: str
    """The same on all ranks that were started together."""
    started_at: float
    """Unix time; it orders the launches of a run."""
    first_step: int
    process: Process
    launch: int = 0
    """Which launch in this directory; the `launch` column of its CSV rows."""
    config: dict[str, Any] = field(default_factory=dict)
    modules: list[ModuleInfo] = field(default_factory=list)
    execution_order: list[tuple[int, str]] = field(default_factory=list)
    """Stage and name of the modules, in the order in which they were first called."""
    gaps: list[Gap] = field(default_factory=list)
    closed: bool = False
    """False while the job runs, and after it was killed."""
    failure: str | None = None
    """The exception that ended the job, where one did."""
    shards: list[Shard] = field(default_factory=list)
    whereabouts: Whereabouts | None = None

    @property
    def step_interval(self) -> int:
        interval = self.config.get("step_interval")
        return interval if isinstance(interval, int) else 1


def description_reserve(directory: Path, launch: int) -> Reserve:
    return Reserve(launch_file(directory, _STEM, launch))


def write_description(directory: Path, description: Description, reserve: Reserve | None = None) -> None:
    text = json_text({"format_version": FORMAT_VERSION, **asdict(description)})
    if reserve:
        reserve.replace_text(text)
    else:
        replace_text(launch_file(directory, _STEM, description.launch), text)


def description_paths(directory: Path) -> list[Path]:
    """One for each of our launches in the directory; none in a directory that only msprobe wrote."""
    return sorted([*directory.glob(f"{_STEM}.json"), *directory.glob(f"{_STEM}.[0-9]*.json")])


def read_description(path: Path) -> Description:
    return read_versioned(path, Description, FORMAT_VERSION)
