"""An incident, and `incidents.json`, which holds those of one launch of one rank."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from monitor.records.json_file import read_versioned, write_json
from monitor.records.layout import launch_file

FORMAT_VERSION = 1
_STEM = "incidents"

Phase = Literal["data", "forward", "loss", "backward", "reduce", "update"]


@dataclass(frozen=True)
class Incident:
    """One cause, with all the anomalies that followed from it."""

    rule: str
    severity: Literal["error", "warning"]
    step: int
    """Where it began."""
    last_step: int
    rank: int
    phase: Phase
    name: str
    """A module path (empty for the model itself), a parameter or a buffer."""
    message: str
    evidence: dict[str, Any] = field(default_factory=dict)
    """Plain JSON values; NaN and Inf are given as text."""
    advice: str = ""
    host: str | None = None
    micro_step: int | None = None
    op: str | None = None
    source: str | None = None
    vpp_stage: int = 0

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def place(self) -> str:
        return self.name or "the model"

    @property
    def order(self) -> tuple[int, ...]:
        """Sorts the earliest cause first, also among the ranks of one step."""
        return (self.step, get_args(Phase).index(self.phase), self.micro_step or 0, self.rank)

    def __str__(self) -> str:
        where = f"Step {self.step}, rank {self.rank}, phase {self.phase}, {self.place}"
        return f"{where}: {self.message} {self.advice}".rstrip()


@dataclass
class _IncidentFile:
    incidents: list[Incident]


def write_incidents(directory: Path, launch: int, incidents: Iterable[Incident]) -> None:
    content = {"format_version": FORMAT_VERSION, "incidents": [incident.to_dict() for incident in incidents]}
    write_json(launch_file(directory, _STEM, launch), content)


def read_incidents(directory: Path, launch: int) -> list[Incident] | None:
    """None where there is no such file: the launch is msprobe's, or only its CSV files were copied."""
    path = launch_file(directory, _STEM, launch)
    return read_versioned(path, _IncidentFile, FORMAT_VERSION).incidents if path.exists() else None
