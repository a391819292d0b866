"""What the checker finds, for one direction of one call."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

Status = Literal["pass", "warning", "error", "skipped"]
STATUSES: tuple[Status, ...] = ("skipped", "pass", "warning", "error")
"""From the least to the most severe."""


@dataclass(frozen=True)
class Output:
    """One result or gradient, against its reference."""

    index: int
    """Among the entry's outputs."""
    status: Status
    dtype: str = ""
    reference_dtype: str = ""
    shape: tuple[int, ...] = ()
    standard: str = ""
    """`exact` or `bound`."""
    message: str = ""
    measures: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Verdict:
    name: str
    """The entry, such as `Functional.linear.0.backward`."""
    status: Status
    message: str = ""
    step: int = 0
    rank: int = 0
    outputs: tuple[Output, ...] = ()
    generated: bool = False
    """The inputs were made from statistics, and the call was run again on the device."""

    @property
    def key(self) -> tuple[int, int, str]:
        return self.step, self.rank, self.name

    def with_outputs(self, outputs: Sequence[Output]) -> Verdict:
        """And with the status and the message of the worst of them."""
        status = worst(output.status for output in outputs)
        told = next((output for output in outputs if output.status == status and output.message), None)
        message = f"{f'Output {told.index}: ' * (len(outputs) > 1)}{told.message}" if told else ""
        return replace(self, status=status, message=message, outputs=tuple(outputs))


def worst(statuses: Iterable[Status]) -> Status:
    return max(statuses, key=STATUSES.index, default="skipped")
