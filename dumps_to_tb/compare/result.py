"""What a comparison of two dumps found, as text and as JSON."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from dumps_to_tb.compare.calls import Call
from dumps_to_tb.compare.judge import Fault
from dumps_to_tb.compare.measures import Gap
from dumps_to_tb.text import counted, listed, printable, shown, strict_json, wrapped

MAX_LISTED = 100
_INDENT = "   "
_SHOWN_TENSORS = 8
_TABLE = {
    "Cosine": "cosine",
    "MaxAbsErr": "max error",
    "NPU l2norm": "norm A",
    "Bench l2norm": "norm B",
    "NPU max": "max A",
    "Bench max": "max B",
    "NPU MD5": "checksum A",
    "Bench MD5": "checksum B",
}
_CAUSES = {
    "call": "Its inputs and dtype do not explain that, so the call itself computes something else.",
    "argument": "An argument is the cause: {detail}.",
    "epsilon": "That is small, but it scales all its elements alike, as another epsilon does.",
    "weight": "A weight is the cause: {because}.",
    "dropout": "The dropout mask is the cause. Seed both jobs alike, or use seed_all(rm_dropout=True).",
    "random": "The call draws random numbers. Seed both jobs alike, with seed_all().",
    "input": "The data going in already differ: {because}.",
    "rank": "What this rank sent agrees, so the difference comes from another rank, or from the reduction.",
}


@dataclass(frozen=True)
class Difference:
    name: str
    """The entry in A."""
    name_b: str
    step: int
    rank: int
    cause: str
    slot: str
    relative: float
    message: str
    weight: str | None
    module: str | None
    source: str | None
    tensors: dict[str, dict[str, Any]]
    """The measures of each slot."""


@dataclass
class OnlyIn:
    steps: list[int]
    ranks: list[int]
    names: list[str] = field(default_factory=list)
    """The first few."""
    count: int = 0

    def add(self, calls: list[Call]) -> None:
        self.count += len(calls)
        self.names += [call.entry.name for call in calls[:MAX_LISTED] if call.entry.name not in self.names]
        del self.names[MAX_LISTED:]

    def lines(self) -> Iterator[str]:
        if self.steps:
            yield f"steps: {listed(self.steps)}"
        if self.ranks:
            yield f"ranks: {listed(self.ranks)}"
        if self.count:
            yield f"{counted(self.count, 'entry', 'entries')}: {', '.join(self.names[:6])}{', ...' * (self.count > 6)}"


@dataclass
class Comparison:
    dumps: dict[str, str]
    only_in_a: OnlyIn
    only_in_b: OnlyIn
    first: Difference | None = None
    first_within_rounding: str | None = None
    """The entry where the numbers first differ at all, if that is explained."""
    compared: Counter[str] = field(default_factory=Counter)
    """`steps`, `entries`, `tensors`, and of those how many `by_elements` and `by_checksums`."""
    caveats: list[str] = field(default_factory=list)

    def to_json(self) -> str:
        counts = {key: self.compared[key] for key in ("steps", "entries", "tensors", "by_elements", "by_checksums")}
        return strict_json({"first": None} | asdict(self) | {"compared": counts})

    def to_text(self) -> str:
        lines = [printable(f"{side.upper()}: {path}") for side, path in self.dumps.items()]
        lines += ["", *self._verdict(), "", *wrapped(self.extent)]
        sections = {"Only in A:": self.only_in_a.lines(), "Only in B:": self.only_in_b.lines()}
        for title, items in (*sections.items(), ("Note:", self.caveats[:MAX_LISTED])):
            if body := [line for item in items for line in wrapped(item, _INDENT, "  ")]:
                lines += ["", title, *body]
        return "\n".join(lines)

    def _verdict(self) -> list[str]:
        first = self.first
        if first is None and self.first_within_rounding:
            return wrapped(f"The dumps agree within rounding, which first shows in {self.first_within_rounding}.")
        if first is None:
            return ["The dumps agree in all that was compared."]
        other = f" ({first.name_b} in B)" * (first.name_b != first.name)
        lines = wrapped(f"The dumps part at step {first.step}, rank {first.rank}, in {first.name}{other}.")
        for label, text in (("", first.message), ("Module: ", first.module), ("Source: ", first.source)):
            lines += wrapped(label + text, _INDENT) if text else []
        return [*lines, "", *_table(first)]

    @property
    def extent(self) -> str:
        count = self.compared
        ways = [f", {count[f'by_{way}']} of them by {way}" for way in ("elements", "checksums") if count[f"by_{way}"]]
        extent = f"{counted(count['entries'], 'entry', 'entries')} in {counted(count['steps'], 'step')}"
        return f"Compared {extent}: {counted(count['tensors'], 'tensor')}{''.join(ways) or ', by statistics'}."


def explain(fault: Fault) -> str:
    because = ""
    if fault.because:
        slot = fault.because.a.leaf.slot
        because = f"{f'{fault.detail} ({slot})' if fault.detail else slot} {_how(fault.because)}"
    reason = _CAUSES[fault.cause].format(because=because, detail=fault.detail)
    return reason if fault.because is fault.gap else f"{fault.gap.a.leaf.slot} {_how(fault.gap)}. {reason}"


def _how(gap: Gap) -> str:
    if gap.a.size != gap.b.size:
        return f"has the shape {list(gap.a.shape)} in A and {list(gap.b.shape)} in B"
    if gap.relative == math.inf:
        return "differs in where it holds NaN or Inf"
    return f"differs by a relative {gap.relative:.2g}" if gap.relative else "has another checksum"


def _table(first: Difference) -> list[str]:
    slots = list(dict.fromkeys([*list(first.tensors)[: _SHOWN_TENSORS - 1], first.slot]))
    columns = [column for column in _TABLE if any(column in first.tensors[slot] for slot in slots)]
    rows = [["", *(_TABLE[column] for column in columns)]]
    rows += [[slot, *(shown(first.tensors[slot].get(column, "")) for column in columns)] for slot in slots]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        printable(_INDENT + "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])) for row in rows
    ]
