"""What a comparison of two runs found, as text and as JSON."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from dumps_to_tb.text import counted, listed, printable, shown, strict_json, wrapped

MAX_LISTED = 100
"""Of the names of a kind, and of the ranges of steps, that only one run has."""


@dataclass(frozen=True)
class Difference:
    step: int
    kind: str
    name: str
    """Without what was taken off to match the runs."""
    rank: int
    op: str
    """A statistic, `shape`, or `row` where only one run has the row."""
    a: Any
    b: Any
    relative: float
    name_a: str | None
    name_b: str | None
    vpp_stage: int = 0
    micro_step: int | None = None
    call: int | None = None
    head: int | None = None

    def __str__(self) -> str:
        keys = {"micro-step": self.micro_step, "stage": self.vpp_stage, "call": self.call}
        details = [f"{key} {value}" for key, value in keys.items() if value]
        details += [] if self.head is None else [f"head {self.head}"]
        return f"step {self.step}, rank {self.rank}, {self.kind} of {self.name or 'the model'}" + (
            f" ({', '.join(details)})" if details else ""
        )


@dataclass(frozen=True)
class Growth:
    """The worst of the steps from `first_step` to `last_step`."""

    first_step: int
    last_step: int
    step: int
    rows: int
    differing: int
    median: float
    """Of the differing rows' relative differences, as is `largest`."""
    largest: float
    loss_a: float | None
    loss_b: float | None


@dataclass
class OnlyIn:
    ranks: list[int] = field(default_factory=list)
    kinds: list[str] = field(default_factory=list)
    names: dict[str, list[str]] = field(default_factory=dict)
    name_counts: dict[str, int] = field(default_factory=dict)
    steps: list[tuple[int, int]] = field(default_factory=list)
    """Inclusive ranges."""
    step_count: int = 0

    def lines(self) -> Iterator[str]:
        if self.ranks:
            yield f"ranks: {listed(self.ranks)}"
        if self.steps:
            ranges = [str(first) if first == last else f"{first}-{last}" for first, last in self.steps[:8]]
            yield f"{counted(self.step_count, 'step')}: {', '.join(ranges)}{', ...' if len(self.steps) > 8 else ''}"
        if self.kinds:
            yield f"kinds: {', '.join(self.kinds)}"
        kinds_by_names: dict[str, list[str]] = {}
        for kind, names in self.names.items():
            more = self.name_counts[kind] - 6
            kinds_by_names.setdefault(", ".join(names[:6]) + f" and {more} more" * (more > 0), []).append(kind)
        yield from (f"in {', '.join(kinds)}: {names}" for names, kinds in kinds_by_names.items())


@dataclass(frozen=True)
class Comparison:
    first: Difference | None
    first_within_tolerance: Difference | None
    """Where the stored numbers first differ at all, if that is earlier."""
    growth: list[Growth]
    """On the rank of `first`."""
    only_in_a: OnlyIn
    only_in_b: OnlyIn
    compared: dict[str, Any]
    """`steps`, `ranks`, `kinds`, `rows`, `rtol` and `atol`."""
    not_compared: dict[str, str]
    runs: dict[str, dict[str, Any]]
    """For `a` and `b`: `path`, `run_id`, and what was `dropped_from_names`."""

    def to_json(self) -> str:
        return strict_json(asdict(self))

    def to_text(self) -> str:
        lines = [printable(f"{side.upper()}: run {run['run_id']} in {run['path']}") for side, run in self.runs.items()]
        lines.append("")
        for sentence, values in self.verdict():
            lines += wrapped(sentence) + wrapped(values, "   ")
        lines += [*self.course(), "", *(line for sentence in self.extent() for line in wrapped(sentence))]
        for title, items in self.caveats().items():
            lines += ["", f"{title}:", *(line for item in items for line in wrapped(item, "   ", "   "))]
        return "\n".join(lines)

    def verdict(self) -> list[tuple[str, str]]:
        """Sentences, each with the values that it speaks of."""
        first, earlier = self.first, self.first_within_tolerance
        agreement = "The runs agree" + (" within the tolerance." if earlier else " in all that was compared.")
        found = [(f"The runs part at {first}.", _values(first)) if first else (agreement, "")]
        return found + (
            [(f"Within the tolerance, they first differ at {earlier}.", _values(earlier))] if earlier else []
        )

    def extent(self) -> list[str]:
        steps, ranks, kinds, rows, rtol, atol = self.compared.values()
        extent = f"{rows:,} rows in {counted(steps, 'step')} of {counted(len(ranks), 'rank')}"
        dropped = {side.upper(): run["dropped_from_names"] for side, run in self.runs.items()}
        return [
            f"Compared {extent}, with rtol {rtol:g} and atol {atol:g}: {', '.join(kinds)}.",
            *(f"The names of {side} are matched without {what}." for side, what in dropped.items() if what),
        ]

    def caveats(self) -> dict[str, list[str]]:
        sections = {
            "Only in A": list(self.only_in_a.lines()),
            "Only in B": list(self.only_in_b.lines()),
            "Not compared": [f"{what}: {reason}" for what, reason in self.not_compared.items()],
        }
        return {title: items for title, items in sections.items() if items}

    def course(self) -> list[str]:
        """How the difference develops over the steps."""
        if not self.growth:
            return []
        rows: list[tuple[str, ...]] = [("steps", "rows that differ", "median", "largest", "loss A", "loss B")]
        for one in self.growth:
            steps = str(one.step) if one.first_step == one.last_step else f"{one.first_step}-{one.last_step}"
            losses = ("" if loss is None else shown(loss) for loss in (one.loss_a, one.loss_b))
            rows.append((steps, f"{one.differing} of {one.rows}", f"{one.median:.1e}", f"{one.largest:.1e}", *losses))
        filled = (column for column in zip(*rows, strict=True) if any(column[1:]))
        columns = [[cell.rjust(max(map(len, column))) for cell in column] for column in filled]
        table = ["   " + "  ".join(row) for row in zip(*columns, strict=True)]
        return ["", "How the relative difference grows (the worst step of each range):", *table]


def _values(difference: Difference) -> str:
    if difference.op == "row":
        return f"Only {'A' if difference.a else 'B'} has this row in this step."
    if difference.op == "direction":
        return f"The signs agree in {difference.a:.2%} of its elements."
    a, b = (f"{value:.10g}" if isinstance(value, float) else value for value in (difference.a, difference.b))
    relative = f" (relative difference {difference.relative:.1e})" if difference.relative < float("inf") else ""
    return f"{difference.op} is {a} in A and {b} in B{relative}."
