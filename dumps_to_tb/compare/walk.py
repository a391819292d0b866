"""Goes through two dumps side by side, one step of one rank at a time."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dumps_to_tb.compare import rounding
from dumps_to_tb.compare.align import align
from dumps_to_tb.compare.calls import Call, Tensor, calls_of, is_port
from dumps_to_tb.compare.judge import Fault, Judge
from dumps_to_tb.compare.measures import Gap, measure
from dumps_to_tb.compare.port import Port
from dumps_to_tb.compare.result import Comparison, Difference, OnlyIn, explain
from dumps_to_tb.compare.sheet import Sheet, described, measures, open_sheet
from dumps_to_tb.compare.slots import pair_tensors
from dumps_to_tb.dump_files import DumpFiles, Place, pair_places, read_or_note
from dumps_to_tb.naming.mapping import Mapping
from dumps_to_tb.progress import report_progress
from monitor.messages import InputError
from monitor.records.dump_reader import DumpPart

_PROGRESS_CALLS = 2000


class Pair(NamedTuple):
    """Two aligned calls, or one that only its own dump has."""

    a: Call | None
    b: Call | None
    gaps: Sequence[Gap] = ()
    fault: Fault | None = None
    """Of the first pair that has one."""


Watcher = Callable[[Place, Place], Callable[[Pair], None]]
"""For two places, what takes their calls in order."""


class _Found(NamedTuple):
    order: tuple[bool, bool, int]
    """Among the ranks of a step. What comes from another rank is a consequence."""
    difference: Difference


def compare_dumps(
    a: DumpFiles, b: DumpFiles, mapping: Mapping, rtol: float, csv: Path | None, watcher: Watcher | None = None
) -> Comparison:
    """Stops after the step in which they part, unless every row is wanted. `watcher` sees each call up to there."""
    pairs = pair_places(a, b)
    only = [
        OnlyIn(
            sorted({*own.steps} - {p[side].step for p in pairs}), sorted({*own.ranks} - {p[side].rank for p in pairs})
        )
        for side, own in enumerate((a, b))
    ]
    result = Comparison({"a": str(a.root), "b": str(b.root)}, only[0], only[1])
    judges: dict[int, Judge] = {}
    with open_sheet(csv) as sheet, _no_collections():
        for _, group in groupby(pairs, key=lambda pair: pair[0].step):
            found = []
            for place, other in group:
                report_progress(f"Reading and aligning step {place.step} of rank {place.rank}")
                parts = read_or_note(place, result.caveats), read_or_note(other, result.caveats)
                if parts[0] and parts[1]:
                    walk = _Walk(place, (parts[0], parts[1]), mapping, result, sheet)
                    judges[place.rank] = Judge(walk.calls[0], walk.floor(), rtol, place.step, judges.get(place.rank))
                    found += walk.run(judges[place.rank], watcher(place, other) if watcher else None)
            result.compared["steps"] += 1
            if found and not result.first:
                result.first = min(found, key=lambda one: one.order).difference
            if result.first and not sheet:
                break
    result.caveats = list(dict.fromkeys(result.caveats))
    if not result.compared["tensors"]:
        why = "Dump the same level of the same model with the task `statistics` or `tensor`, or give --mapping."
        problem = f"{a.root} and {b.root} have no tensor in common, so nothing can be compared."
        raise InputError(f"{result.caveats[0]} Nothing is left to compare." if result.caveats else f"{problem} {why}")
    return result


@contextmanager
def _no_collections() -> Iterator[None]:
    """A large dump is millions of objects and no cycle. Searching them for one takes a third of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Walk:
    """One step of one rank."""

    def __init__(
        self, place: Place, parts: tuple[DumpPart, DumpPart], mapping: Mapping, result: Comparison, sheet: Sheet | None
    ) -> None:
        self._is_port, self._mapping = is_port(parts), mapping
        self.calls = calls_of(parts, mapping, self._is_port)
        self._place, self._parts, self._result, self._sheet = place, parts, result, sheet
        self._partners = align(*self.calls, mapping, self._is_port)
        self._tensors = {a: self._comparable(a, b) for a, b in self._partners.items()}
        paired = {*self._partners, *self._partners.values()}
        self._alone = [[call for call in calls if call not in paired] for calls in self.calls]
        self._port: Port | None = None
        if self._is_port:
            coarsest = max((rounding.unit(t) for pairs in self._tensors.values() for p in pairs for t in p), default=0)
            self._port = Port(self.calls, coarsest, place.step, parts[0].is_ours and parts[1].is_ours)

    def floor(self) -> float:
        mixed = (pair for pairs in self._tensors.values() for pair in pairs if pair[0].dtype != pair[1].dtype)
        return max((rounding.unit(tensor) for pair in mixed for tensor in pair), default=rounding.FLOAT32)

    def run(self, judge: Judge, watch: Callable[[Pair], None] | None) -> list[_Found]:
        result = self._result
        found: list[_Found] = []
        result.only_in_a.add(self._alone[0])
        result.only_in_b.add(self._alone[1])
        for position, (a, b) in self._side_by_side():
            if position % _PROGRESS_CALLS == 0:
                what = f"Comparing step {self._place.step} of rank {self._place.rank}"
                report_progress(what, position, len(self.calls[0]))
            if a is None or b is None or (found and not self._sheet):
                if a:
                    self._write_alone(0, a)
                if watch:
                    watch(Pair(a, b, self._gaps(a) if a and b else ()))
                continue
            gaps = self._gaps(a)
            fault = judge.judge(a, b, gaps)
            if self._port:
                fault = self._port.verdict(a, b, gaps, fault, judge.rtol)
            if watch:
                watch(Pair(a, b, gaps, None if found else fault))
            self._count(gaps)
            self._write(a, b, gaps, fault)
            if fault and not found:
                order = (fault.cause == "rank", a.name.direction != "forward", position)
                found.append(_Found(order, self._difference(a, b, gaps, fault, judge)))
            elif not (found or result.first or result.first_within_rounding) and any(gap.differs for gap in gaps):
                result.first_within_rounding = a.entry.name
        for b in self._alone[1]:
            self._write_alone(1, b)
        if judge.flipped and not result.first:
            flipped = f"{judge.flipped.entry.name} of step {self._place.step}"
            result.caveats.append(f"Rounding changed a discrete choice in {flipped}; what depends on it may differ.")
        return found

    def _side_by_side(self) -> Iterator[tuple[int, tuple[Call | None, Call | None]]]:
        """With the position in A. A call that only B has stands before the next that both have."""
        in_b = {call: position for position, call in enumerate(self.calls[1])}
        waiting = self._alone[1][::-1]
        for position, a in enumerate(self.calls[0]):
            b = self._partners.get(a)
            while b and waiting and in_b[waiting[-1]] < in_b[b]:
                yield position, (None, waiting.pop())
            yield position, (a, b)
        yield from ((len(self.calls[0]), (None, b)) for b in reversed(waiting))

    def _gaps(self, a: Call) -> list[Gap]:
        gaps = [self._measure(x, y) for x, y in self._tensors[a]]
        return self._port.corrected(a, self._partners[a], gaps, self._measure) if self._port else gaps

    def _measure(self, a: Tensor, b: Tensor) -> Gap:
        gap = measure(a, b, self._values(a, b))
        if self._is_port and a.high is not None and b.high is not None:
            gap.same_checksum = None  # two frameworks never give the same bits
        return gap

    def _comparable(self, a: Call, b: Call) -> list[tuple[Tensor, Tensor]]:
        pairs = pair_tensors(a, b, self._mapping, self._is_port)
        if a.name.direction != "backward" or a.name.is_module:
            return pairs
        # msprobe records only the last of several autograd nodes, and which that is depends on the dtype too.
        if self._parts[0].is_ours != self._parts[1].is_ours:
            ours, theirs = (a, b) if self._parts[0].is_ours else (b, a)
            # After an in-place call, that node is its own module hook, which passes the gradient on as it is.
            is_passed_on = len({(tensor.likeness, tensor.norm) for tensor in theirs.tensors}) == 1
            if ours.entry.content.get("composite") or is_passed_on:
                return [pair for pair in pairs if pair[0].leaf.side != "output"]
        return [(x, y) for x, y in pairs if x.size == y.size or x.leaf.side != "output"]

    def _values(self, a: Tensor, b: Tensor) -> tuple[np.ndarray, np.ndarray] | None:
        if not (a.leaf.get("data_name") and b.leaf.get("data_name")):
            return None
        try:
            x, y = self._parts[0].tensor(a.leaf), self._parts[1].tensor(b.leaf)
        except InputError as error:
            self._result.caveats.append(f"{error} Its statistics were compared instead.")
            return None
        if x is None or y is None or x.squeeze().shape != y.squeeze().shape or np.iscomplexobj(x) != np.iscomplexobj(y):
            return None
        return x, y

    def _count(self, gaps: list[Gap]) -> None:
        counts = self._result.compared
        counts["entries"] += 1
        for gap in gaps:
            counts["tensors"] += gap.is_measured
            counts["by_elements"] += gap.elementwise is not None
            counts["by_checksums"] += gap.same_checksum is not None

    def _difference(self, a: Call, b: Call, gaps: list[Gap], fault: Fault, judge: Judge) -> Difference:
        return Difference(
            a.entry.name,
            b.entry.name,
            self._place.step,
            self._place.rank,
            "call" if fault.cause == "epsilon" else fault.cause,
            fault.gap.a.leaf.slot,
            fault.gap.relative,
            " ".join([explain(fault), *self._hints(a, b, fault, judge)]),
            fault.detail or None if fault.cause == "weight" else None,
            a.entry.module_path,
            a.entry.source or b.entry.source,
            {gap.a.leaf.slot: measures(a, b, gap) for gap in gaps},
        )

    def _hints(self, call: Call, other: Call, fault: Fault, judge: Judge) -> Iterator[str]:
        if call.operation != other.operation:
            yield f"A has {call.entry.name} where B has {other.entry.name}."
        if self._is_port and fault.cause in ("dropout", "random"):
            yield "No seed gives two frameworks the same numbers, though: switch it off in both."
        if judge.unseen_mask and fault.cause in ("call", "input"):
            yield f"The dropout mask of {judge.unseen_mask.entry.name} may differ too: statistics cannot tell."
        forward = call.name.forward
        if fault.cause == "call" and not any(one.name == forward and one.side("input") for one in self.calls[0]):
            yield "The dump does not hold all its inputs, though, so the cause may lie before it."
        if fault.cause != "input" or fault.because is None:
            return
        for letter, alone, tensor in zip("AB", self._alone, (fault.because.a, fault.because.b), strict=True):
            makers = (one for one in alone if any(t.likeness == tensor.likeness for t in one.side("output")))
            if maker := next(makers, None):
                source = f" ({maker.entry.source})" if maker.entry.source else ""
                yield f"In {letter} it comes from {maker.entry.name}{source}, which only {letter} has."

    def _write(self, a: Call, b: Call, gaps: list[Gap], fault: Fault | None) -> None:
        for gap in gaps if self._sheet else ():
            is_blamed = fault is not None and (gap is fault.gap or gap is fault.because)
            verdict = "error" if is_blamed else "differs" if gap.differs else "pass" if gap.is_measured else "skipped"
            message = explain(fault) if fault and is_blamed else None
            self._add(a, measures(a, b, gap) | {"Result": verdict, "Err_message": message})

    def _write_alone(self, side: int, call: Call) -> None:
        for tensor in call.tensors if self._sheet else ():
            self._add(call, described(side, call, tensor) | {"Result": "unmatched"})

    def _add(self, call: Call, row: dict[str, object]) -> None:
        if self._sheet:
            self._sheet.add({"Step": self._place.step, "Rank": self._place.rank, "Source": call.entry.source} | row)
