"""What a rule reports."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from monitor.records.incidents import Phase, Severity


@dataclass(frozen=True)
class Anomaly:
    """Something wrong in one step. It opens an incident, or joins the one that explains it."""

    name: str
    """A module path (empty for the model itself), a parameter or a buffer."""
    message: str
    phase: Phase = "forward"
    severity: Severity = "warning"
    advice: str = ""
    evidence: dict[str, Any] = field(default_factory=dict)
    step: int | None = None
    """Where it began, if before this step."""
    micro_step: int | None = None
    op: str | None = None
    vpp_stage: int = 0


@dataclass(frozen=True)
class Cause(Anomaly):
    """An anomaly that no earlier fault can have brought about, such as a bad batch."""


@dataclass(frozen=True)
class Correction(Anomaly):
    """A better account of the incident that its rule has open."""


@dataclass(frozen=True)
class Damage(Anomaly):
    """Harm that outlasts its cause. The user has to repair it, so an incident of the same step takes its name."""


def recast(kind: type[Anomaly], anomaly: Anomaly, **changes: Any) -> Anomaly:
    return kind(**vars(anomaly) | changes)
