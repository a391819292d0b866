"""Where two outputs of the task `grad_probe` part, and how far the signs of their gradients agree."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from dumps_to_tb.diff.result import MAX_LISTED, Comparison, Difference, OnlyIn
from dumps_to_tb.diff.rows import RowMatcher
from dumps_to_tb.diff.tolerance import Precision, Tolerance, measure
from dumps_to_tb.dump_files import DumpFiles, Place, pair_places
from dumps_to_tb.naming.matching import Naming, match_names
from dumps_to_tb.text import printable
from monitor.messages import InputError
from monitor.records.grad_probe_reader import KIND, direction_file, read_summary
from monitor.records.table import Table
from monitor.records.tensor_file import read_tensor

_OPS = ("norm", "max", "min", "shape")
_SHOWN_STEPS = 12


@dataclass(frozen=True)
class Direction:
    """Shares of the elements whose gradient is positive in both runs, or in neither."""

    step: int
    rank: int
    agreement: float
    parameters: dict[str, float]


@dataclass(frozen=True)
class ProbeComparison(Comparison):
    direction: list[Direction]

    def course(self) -> list[str]:
        if not self.direction:
            return []
        lowest = sorted(self.direction, key=lambda one: one.agreement)[:_SHOWN_STEPS]
        which = f", in the {_SHOWN_STEPS} worst steps" * (len(lowest) < len(self.direction))
        lines = ["", f"Direction agreement (the share of equal signs{which}):", "     step  rank     all  lowest"]
        for one in sorted(lowest, key=lambda one: (one.step, one.rank)):
            name, share = min(one.parameters.items(), key=lambda item: item[1])
            worst = f"{share:.4f}" + f"  {name}" * (share < 1)
            lines.append(printable(f"   {one.step:6}{one.rank:6}  {one.agreement:.4f}  {worst}"))
        return lines


class _Signs(NamedTuple):
    equal: int
    size: int


def compare_probes(a: DumpFiles, b: DumpFiles, tolerance: Tolerance, ignored: Sequence[str]) -> ProbeComparison:
    walk, pairs = _Walk(tolerance, ignored), pair_places(a, b)
    for place, other in pairs:
        try:
            walk.add((place, other), (read_summary(place.path, place.step), read_summary(other.path, other.step)))
        except InputError as error:
            walk.not_compared[f"step {place.step}, rank {place.rank}"] = str(error)
    if not walk.rows:
        unrelated = f"{a.root} and {b.root} have no gradient in common. Probe the same parameters of the same model."
        raise InputError(next(iter(walk.not_compared.values()), unrelated))
    only = [_only_in(files, [pair[side] for pair in pairs], walk.alone(side)) for side, files in enumerate((a, b))]
    extent = {"steps": len(walk.steps), "ranks": sorted({place.rank for place, _ in pairs}), "kinds": [KIND]}
    runs = {
        side: {"path": str(files.root), "run_id": KIND, "dropped_from_names": str(naming)}
        for side, files, naming in zip("ab", (a, b), walk.namings, strict=True)
    }
    compared = extent | {"rows": walk.rows, "rtol": tolerance.rtol, "atol": tolerance.atol}
    return ProbeComparison(
        walk.first, walk.trace, [], only[0], only[1], compared, walk.not_compared, runs, walk.direction
    )


class _Walk:
    def __init__(self, tolerance: Tolerance, ignored: Sequence[str]) -> None:
        self.first: Difference | None = None
        self.trace: Difference | None = None
        self.direction: list[Direction] = []
        self.not_compared: dict[str, str] = {}
        self.namings = (Naming(), Naming())
        self.steps: set[int] = set()
        self.rows = 0
        self._tolerance, self._ignored = tolerance, ignored
        self._matcher: RowMatcher | None = None

    def alone(self, side: int) -> list[str]:
        return sorted(self._matcher.names[side] - self._matcher.names[1 - side]) if self._matcher else []

    def add(self, places: tuple[Place, Place], tables: tuple[Table, Table]) -> None:
        a, b = (table.take([not self._ignores(name) for name in table.name]) for table in tables)
        if self._matcher is None:
            self.namings = match_names({(KIND, name) for name in a.name}, {(KIND, name) for name in b.name})
            self._matcher = RowMatcher(KIND, self.namings)
        rows_a, rows_b = self._matcher.match(a, b).paired
        a, b = a.take(rows_a), b.take(rows_b)
        self.rows += len(a)
        self.steps.add(places[0].step)
        signs = self._signs(places, a, b)
        if sizes := sum(one.size for one in signs.values()):
            shares = {name: one.equal / one.size for name, one in signs.items()}
            self.direction.append(Direction(*places[0][:2], sum(one.equal for one in signs.values()) / sizes, shares))
        if self.first is None:
            self._judge(places[0], a, b, signs)

    def _ignores(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self._ignored)

    def _signs(self, places: tuple[Place, Place], a: Table, b: Table) -> dict[str, _Signs]:
        signs = {}
        for name, other in zip(a.name, b.name, strict=True):
            files = [direction_file(p.path, p.step, own) for p, own in zip(places, (name, other), strict=True)]
            if files[0] is None or files[1] is None:
                continue
            try:
                x, y = read_tensor(files[0]), read_tensor(files[1])
            except InputError as error:
                self.not_compared[f"the direction of {name} in step {places[0].step}"] = str(error)
                continue
            if x.size == y.size > 0:
                signs[name] = _Signs(int(np.count_nonzero(x.ravel() == y.ravel())), x.size)
        return signs

    def _judge(self, place: Place, a: Table, b: Table, signs: dict[str, _Signs]) -> None:
        gaps = measure(a, b, list(_OPS), self._tolerance, (Precision(), Precision()))
        is_exact = not (self._tolerance.rtol or self._tolerance.atol)
        # Backward reaches the last parameter first, so that one is nearest to the cause.
        for row, (one, other) in reversed(list(enumerate(zip(a.to_dicts(), b.to_dicts(), strict=True)))):
            found: list[tuple[bool, float, str, Any, Any]] = [
                (bool(gaps.beyond[line, row]), float(gaps.relative[line, row]), op, one[op], other[op])
                for line, op in enumerate(_OPS)
                if gaps.unequal[line, row]
            ]
            equal, size = signs.get(one["name"], (0, 0))
            if equal < size:
                # One gradient that lies at zero may fall on either side of it.
                is_far = size - equal > self._tolerance.rtol * size + 1 and one["norm"] > self._tolerance.atol
                found.append((is_far or is_exact, 0.0, "direction", equal / size, None))
            if "md5" in one and "md5" in other and one["md5"] != other["md5"]:
                found.append((is_exact, -1.0, "md5", one["md5"], other["md5"]))
            if not found:
                continue
            is_beyond, relative, op, x, y = max(found, key=lambda candidate: candidate[:2])
            relative = {"direction": 1 - equal / (size or 1), "md5": np.inf}.get(op, relative)
            name = self.namings[0].common(KIND, one["name"])
            difference = Difference(place.step, KIND, name, place.rank, op, x, y, relative, one["name"], other["name"])
            if is_beyond:
                self.first = difference
                return
            self.trace = self.trace or difference


def _only_in(files: DumpFiles, paired: list[Place], names: list[str]) -> OnlyIn:
    steps = sorted({*files.steps} - {place.step for place in paired})
    runs = ([step for _, step in run] for _, run in groupby(enumerate(steps), key=lambda pair: pair[1] - pair[0]))
    return OnlyIn(
        ranks=sorted({*files.ranks} - {place.rank for place in paired}),
        names={KIND: names[:MAX_LISTED]} if names else {},
        name_counts={KIND: len(names)} if names else {},
        steps=[(run[0], run[-1]) for run in runs][:MAX_LISTED],
        step_count=len(steps),
    )
