"""Goes through two runs side by side, one rank and one step at a time."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from dumps_to_tb.diff.exclusions import Exclusions
from dumps_to_tb.diff.order import Moment, StepOrder
from dumps_to_tb.diff.port import AFTER_UPDATES, PortTolerance
from dumps_to_tb.diff.result import MAX_LISTED, Comparison, Difference, Growth, OnlyIn
from dumps_to_tb.diff.rows import Pairing, RowMatcher
from dumps_to_tb.diff.sides import Side, Step, is_port, is_thinned
from dumps_to_tb.diff.tolerance import Gaps, Tolerance, measure
from dumps_to_tb.discovery import RunFiles
from dumps_to_tb.gaps import run_gaps
from dumps_to_tb.layers import has_modules
from dumps_to_tb.naming.mapping import Mapping
from dumps_to_tb.naming.matching import Naming, Rows, match_names
from dumps_to_tb.progress import report_progress
from dumps_to_tb.text import listed
from monitor.messages import InputError
from monitor.records.kinds import is_feature
from monitor.records.table import StepRecord, Table

_STEPS_FOR_NAMES = 2
"""msprobe has no optimizer state in the first."""
_NO_ROWS = np.zeros(0, np.int64)
_PORT_REASONS = {
    "updated vectors, and gradients near zero": "between frameworks, rounding decides them",
    f"differences below {AFTER_UPDATES:g} from the first update on": "the optimizers differ; --rtol sets a bound",
}


class _Found(NamedTuple):
    when: tuple[int, Moment, int]
    difference: Difference


@dataclass(frozen=True)
class _Compared:
    """One kind in one step."""

    tables: tuple[Table, Table]
    pairing: Pairing
    gaps: Gaps


def compare_runs(
    a: RunFiles, b: RunFiles, tolerance: Tolerance, ignored: Sequence[str] = (), mapping: Mapping | None = None
) -> Comparison:
    mapping = mapping.without_classes() if mapping else None
    # Two ranks of one job can be compared by naming their directories.
    pairs = (
        [(a.ranks[0], b.ranks[0])] if len(a.ranks) == len(b.ranks) == 1 else [(r, r) for r in a.ranks if r in b.by_rank]
    )
    if not pairs:
        ranks = (listed(run.ranks) for run in (a, b))
        raise InputError(
            "The runs share no rank: A has {}, and B has {}. Name a rank's directory of each.".format(*ranks)
        )
    exclusions, totals = Exclusions(ignored), _Totals()
    for done, (rank_a, rank_b) in enumerate(pairs):
        report_progress("Comparing the runs", done, len(pairs) if len(pairs) > 1 else 0)
        totals.add(_RankWalk((Side(a, rank_a), Side(b, rank_b)), tolerance, exclusions, mapping))
    only = [totals.only_in(side, sorted(set(run.ranks) - {p[side] for p in pairs})) for side, run in enumerate((a, b))]
    if not totals.rows:
        differences = "; ".join(
            f"only {run} has {line}" for run, one in zip("AB", only, strict=True) for line in one.lines()
        )
        raise InputError(
            f"Run {a.run_id} in {a.root} and run {b.run_id} in {b.root} have no row in common, so nothing can be "
            f"compared{': ' + differences if differences else ''}. Record the same steps and kinds of the same model."
        )
    first, trace = totals.first, totals.trace
    extent = {"steps": totals.steps, "ranks": [rank for rank, _ in pairs], "kinds": sorted(totals.kinds)}
    return Comparison(
        first.difference if first else None,
        trace.difference if trace and (first is None or trace.when < first.when) else None,
        totals.growth,
        only[0],
        only[1],
        extent | {"rows": totals.rows, "rtol": tolerance.rtol, "atol": tolerance.atol},
        exclusions.reasons | _not_recorded(a, "A") | _not_recorded(b, "B"),
        {
            side: {"path": str(run.root), "run_id": run.run_id, "dropped_from_names": str(naming)}
            for side, run, naming in zip("ab", (a, b), totals.namings, strict=True)
        },
    )


def _not_recorded(files: RunFiles, letter: str) -> dict[str, str]:
    return {f"in {letter}, {what}": why for what, why in islice(run_gaps(files).reasons(), MAX_LISTED)}


class _RankWalk:
    """Compares one rank as it is made. Keeps names, and a point of growth for each doubling of the steps."""

    def __init__(
        self, sides: tuple[Side, Side], tolerance: Tolerance, exclusions: Exclusions, mapping: Mapping | None
    ) -> None:
        self.sides = sides
        self.first: _Found | None = None
        self.trace: _Found | None = None
        self.growth: dict[int, Growth] = {}
        self.matchers: dict[str, RowMatcher] = {}
        self.lone_steps = (OnlyIn(), OnlyIn())
        self.steps = self.rows = 0
        self._tolerance, self._exclusions = tolerance, exclusions
        self._mixed = sides[0].is_msprobe != sides[1].is_msprobe
        self._stored = (sides[0].precision, sides[1].precision)
        self._port = PortTolerance(tolerance) if is_port(sides) else None
        streams = [side.steps(self._mixed, is_port(sides)) for side in sides]
        starts = [list(islice(stream, _STEPS_FOR_NAMES)) for stream in streams]
        self.namings = match_names(_paths(starts[0]), _paths(starts[1]), mapping)
        for step, tables in _side_by_side(*map(chain, map(_drained, starts), streams)):
            if tables[0] and tables[1]:
                self._compare(step, tables)
            else:
                _add_step(self.lone_steps[bool(tables[1])], step)

    def _compare(self, step: int, steps: tuple[Step, Step]) -> None:
        losses = [StepRecord(step, tables).scalar("loss") for tables in steps]
        is_whole = not any(map(is_thinned, steps))
        self._exclusions.apply(self.sides, steps)
        shared = [(a, steps[1][kind]) for kind, a in steps[0].items() if kind in steps[1]]
        kinds = {a.kind: self._compare_kind(step, a, b, is_whole) for a, b in shared}
        rows = sum(len(one.pairing.paired[0]) for one in kinds.values() if one.gaps.ops)
        self.steps, self.rows = self.steps + bool(rows), self.rows + rows
        if self.first is None:
            self.first = self._earliest(step, steps, kinds, "beyond")
            # Files of different precision differ by their rounding alone.
            if self.trace is None and self._stored[0] == self._stored[1] and not self._port:
                self.trace = self._earliest(step, steps, kinds, "unequal")
        if self._port:
            self._port.end_step(self.first is not None)
        if self.first and rows:
            self._grow(step, step - self.first.difference.step, list(kinds.values()), losses)

    def _compare_kind(self, step: int, a: Table, b: Table, is_whole: bool) -> _Compared:
        kind = a.kind
        if kind not in self.matchers:
            self.matchers[kind] = RowMatcher(kind, self.namings)
        pairing = self.matchers[kind].match(a, b)
        cut = not is_whole or any(side.may_be_cut(kind, step) for side in self.sides)
        # Elsewhere a row that one run lacks says that its model did something else: a branch, or a lost gradient.
        if self._mixed or self._port or not has_modules(kind) or is_feature(kind) or cut:
            pairing = replace(pairing, alone=(_NO_ROWS, _NO_ROWS))
        ops = self._exclusions.ops(self.sides, a, b)
        paired = a.take(pairing.paired[0]), b.take(pairing.paired[1])
        if self._port is None:
            return _Compared((a, b), pairing, measure(*paired, ops, self._tolerance, self._stored))
        kept = ~self._port.left_out(*paired)
        if not kept.all():
            self._exclusions.reasons |= _PORT_REASONS
        pairing = replace(pairing, paired=(pairing.paired[0][kept], pairing.paired[1][kept]))
        gaps = measure(paired[0].take(kept), paired[1].take(kept), ops, self._port.of(kind), self._stored, by_size=True)
        self._port.see(gaps)
        return _Compared((a, b), pairing, gaps)

    def _earliest(self, step: int, steps: tuple[Step, Step], kinds: dict[str, _Compared], test: str) -> _Found | None:
        found = []
        ours = int(self.sides[0].is_msprobe and not self.sides[1].is_msprobe)
        for side in (0, 1):
            differing = {}
            for kind, one in kinds.items():
                # Paired rows are placed by the run that knows their order best.
                paired = one.pairing.paired[side][getattr(one.gaps, test).any(axis=0)] if side == ours else _NO_ROWS
                if len(paired) or len(one.pairing.alone[side]):
                    differing[kind] = np.union1d(paired, one.pairing.alone[side])
            order = StepOrder(steps[side], differing, self.sides[side].pipeline_stage, self.sides[side].is_msprobe)
            found += [(*order.earliest(kind), kind, side) for kind in differing]
        if not found:
            return None
        moment, row, kind, side = min(found)
        return _Found((step, moment, self.sides[0].rank), self._describe(step, kinds[kind], side, row, test))

    def _describe(self, step: int, compared: _Compared, side: int, row: int, test: str) -> Difference:
        table, gaps = compared.tables[side], compared.gaps
        names: list[Any] = [table.name[row] if own == side else None for own in (0, 1)]
        op, relative, values = "row", np.inf, [side == 0, side == 1]
        for pair in np.flatnonzero(compared.pairing.paired[side] == row).tolist():
            lines = np.flatnonzero(getattr(gaps, test)[:, pair])
            line = lines[gaps.relative[lines, pair].argmax()]
            op, relative = gaps.ops[line], float(gaps.relative[line, pair])
            rows = [
                t.take(own[[pair]]).to_dicts()[0]
                for t, own in zip(compared.tables, compared.pairing.paired, strict=True)
            ]
            names, values = [one["name"] for one in rows], [one[op] for one in rows]
        keys = {key: int(column[row]) for key, column in table.keys.items() if key != "step" and column[row] >= 0}
        name = self.namings[side].common(table.kind, table.name[row])
        rank = self.sides[0].rank
        return Difference(step, table.kind, name, rank, op, values[0], values[1], relative, names[0], names[1], **keys)

    def _grow(self, step: int, since: int, kinds: list[_Compared], losses: list[float | None]) -> None:
        sizes = np.concatenate([_row_differences(one.gaps) for one in kinds])
        median, largest = (float(np.sort(sizes)[len(sizes) // 2]), float(sizes.max())) if len(sizes) else (0.0, 0.0)
        alone = sum(len(rows) for one in kinds for rows in one.pairing.alone)
        rows = alone + sum(len(one.pairing.paired[0]) for one in kinds)
        point = Growth(step, step, step, rows, len(sizes) + alone, median, largest, *losses)
        worst = self.growth.get(since.bit_length(), point)
        point = point if (point.median, point.differing) > (worst.median, worst.differing) else worst
        self.growth[since.bit_length()] = replace(point, first_step=worst.first_step, last_step=step)


class _Totals:
    def __init__(self) -> None:
        self.first: _Found | None = None
        self.trace: _Found | None = None
        self.growth: list[Growth] = []
        self.namings = (Naming(), Naming())
        self.kinds: set[str] = set()
        self.steps = self.rows = 0
        self._lone_kinds: tuple[set[str], set[str]] = (set(), set())
        self._lone_names: tuple[dict[str, set[str]], dict[str, set[str]]] = ({}, {})
        self._lone_steps = [OnlyIn(), OnlyIn()]

    def add(self, walk: _RankWalk) -> None:
        if walk.first and (self.first is None or walk.first.when < self.first.when):
            self.first, self.growth = walk.first, list(walk.growth.values())
        if walk.trace and (self.trace is None or walk.trace.when < self.trace.when):
            self.trace = walk.trace
        if not self.rows:
            self.namings = walk.namings
        self.kinds |= walk.matchers.keys()
        self.steps, self.rows = max(self.steps, walk.steps), self.rows + walk.rows
        for side, other in ((0, 1), (1, 0)):
            self._lone_kinds[side].update(walk.sides[side].seen - walk.sides[other].seen)
            for kind, matcher in walk.matchers.items():
                self._lone_names[side].setdefault(kind, set()).update(matcher.names[side] - matcher.names[other])
            self._lone_steps[side] = max(self._lone_steps[side], walk.lone_steps[side], key=lambda one: one.step_count)

    def only_in(self, side: int, ranks: list[int]) -> OnlyIn:
        names = {kind: found for kind, found in sorted(self._lone_names[side].items()) if found}
        return replace(
            self._lone_steps[side],
            ranks=ranks,
            kinds=sorted(self._lone_kinds[side]),
            names={kind: sorted(found)[:MAX_LISTED] for kind, found in names.items()},
            name_counts={kind: len(found) for kind, found in names.items()},
        )


def _side_by_side(*runs: Iterator[tuple[int, Step]]) -> Iterator[tuple[int, tuple[Step, Step]]]:
    def tagged(side: int) -> Iterator[tuple[int, int, Step]]:
        return ((step, side, tables) for step, tables in runs[side])

    for step, group in groupby(heapq.merge(tagged(0), tagged(1), key=itemgetter(0)), key=itemgetter(0)):
        found = {side: tables for _, side, tables in group}
        yield step, (found.get(0, {}), found.get(1, {}))


def _drained(items: list[tuple[int, Step]]) -> Iterator[tuple[int, Step]]:
    while items:
        yield items.pop(0)


def _paths(steps: list[tuple[int, Step]]) -> Rows:
    tables = (table for _, step in steps for table in step.values() if has_modules(table.kind))
    return frozenset((table.kind, name) for table in tables for name in table.name)


def _add_step(only: OnlyIn, step: int) -> None:
    only.step_count += 1
    if only.steps and only.steps[-1][1] == step - 1:
        only.steps[-1] = (only.steps[-1][0], step)
    elif len(only.steps) < MAX_LISTED:
        only.steps.append((step, step))


def _row_differences(gaps: Gaps) -> np.ndarray:
    """Of each row that is beyond the tolerance."""
    return np.where(gaps.beyond, gaps.relative, 0).max(axis=0, initial=0)[gaps.beyond.any(axis=0)]
