"""An incident, and `incidents.json`, which holds those of one launch of one rank."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from monitor.records.json_file import read_versioned, write_json
from monitor.records.layout import launch_file

FORMAT_VERSION = 1
_STEM = "incidents"

Phase = Literal["data", "forward", "loss", "backward", "reduce", "update"]
Severity = Literal["error", "warning"]


@dataclass(frozen=True)
class Effect:
    """The first anomaly of another rule that followed from an incident's cause."""

    rule: str
    step: int
    phase: Phase
    name: str
    message: str


@dataclass(frozen=True)
class Incident:
    """One cause, with all the anomalies that followed from it."""

    rule: str
    severity: Severity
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
    number: int = 0
    """Counts the incidents of one launch of one rank, and stays when later steps revise the other fields. It is -1 for
    what a reader found by comparing the ranks."""
    found_step: int | None = None
    """The step after which it was reported."""
    effects: list[Effect] = field(default_factory=list)
    batch: dict[str, Any] | None = None
    """What the user noted for the micro-batch."""
    checkpoint: dict[str, Any] | None = None
    """`name` and `step` of the last checkpoint that the user marked before it began."""
    action: Literal["skip", "stop"] | None = None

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
        call = f" The call is {self.op} at {self.source}." if self.source else ""
        return f"{where}: {self.message}{call} {self.advice}".rstrip()


@dataclass(frozen=True)
class Verdict:
    """What the rules made of one launch of one rank."""

    incidents: list[Incident]
    unchecked: dict[str, str] | None = None
    """For each built-in rule that could not run, the reason. None before the first step."""
    across_ranks: list[str] = field(default_factory=list)
    """The rules by which a reader has compared the ranks."""


def write_incidents(
    directory: Path, launch: int, incidents: Iterable[Incident], unchecked: Mapping[str, str] | None = None
) -> None:
    content = {"incidents": [incident.to_dict() for incident in incidents], "unchecked": unchecked}
    write_json(launch_file(directory, _STEM, launch), {"format_version": FORMAT_VERSION, **content})


def read_verdict(directory: Path, launch: int) -> Verdict | None:
    """None where there is no such file: the launch is msprobe's, or only its CSV files were copied."""
    path = launch_file(directory, _STEM, launch)
    return read_versioned(path, Verdict, FORMAT_VERSION) if path.exists() else None
