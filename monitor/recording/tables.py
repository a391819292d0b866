"""Turns the frames of a closed step into a columnar record."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import accumulate, chain
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from monitor.recording.costs import COSTS
from monitor.recording.frame import Frame, Scalar
from monitor.recording.journal import Notes
from monitor.recording.readings import Block, Origin, Pending, Row, Updates
from monitor.recording.sieve import Sieve
from monitor.recording.vitals import vitals
from monitor.records.histogram import LAST_BIN
from monitor.records.kinds import HISTOGRAM_PREFIX, TENSOR_OPS, kind_of
from monitor.records.table import Ints, Objects, StepRecord, Table, object_column
from monitor.records.thinning import FOR_TIME, THINNED

_NORM = TENSOR_OPS.index("norm")
_GROWS_WITH_SIZE = [TENSOR_OPS.index("nans"), TENSOR_OPS.index("infs")]


class TextColumns:
    """Names, shapes and dtypes seldom change, so tables share the last step's arrays."""

    def __init__(self) -> None:
        self._last: dict[tuple[str, str], tuple[Sequence[Any], Objects]] = {}

    def column(self, kind: str, title: str, items: Sequence[Any], text: Callable[[Any], str] | None = None) -> Objects:
        last = self._last.get((kind, title))
        if last is None or last[0] != items:
            last = self._last[kind, title] = items, object_column(list(map(text, items)) if text else items)
            last[1].flags.writeable = False
        return last[1]


@dataclass
class ClosedStep:
    step: int
    frames: list[Frame]
    wall_time: float
    left_out: frozenset[str] = frozenset()
    """Kinds that were taken only in case the frame belonged to the next step."""
    has_every_gradient: bool = False
    is_comparable: bool = False
    """Whether other ranks have this step too."""
    sieve: Sieve | None = None
    """Under an overhead budget."""
    texts: TextColumns = field(default_factory=TextColumns)
    _unfinished: list[Pending] | None = field(default=None, init=False)

    def ready(self) -> bool:
        if self._unfinished is None:
            self._unfinished = [source for frame in self.frames for source in frame.sources()]
        self._unfinished = [source for source in self._unfinished if not source.ready()]
        return not self._unfinished

    @property
    def is_thinned(self) -> bool:
        return any(frame.is_thinned for frame in self.frames)

    @property
    def first_micro_step(self) -> int:
        return min((f.first_micro_step for f in self.frames if f.first_micro_step is not None), default=0)

    @property
    def notes(self) -> Notes:
        return {micro - self.first_micro_step: note for frame in self.frames for micro, note in frame.notes.items()}


@COSTS.counting()
def build_record(closed: ClosedStep) -> StepRecord:
    frames = closed.frames
    tables = {}
    with np.errstate(all="ignore"):
        for kind in dict.fromkeys(kind for frame in frames for kind in (*frame.rows, *frame.blocks)):
            if kind not in closed.left_out and (table := _of_kind(kind, closed)):
                tables[kind] = table
        if (carried := tables.pop("grad_carried", None)) and (left := carried.values["norm"] != 0).any():
            tables["grad_carried"] = carried.take(left)
        scalars = _scalars(frames)
        if closed.has_every_gradient and "grad_reduced" in tables:
            scalars.setdefault("grad_norm", float(np.linalg.norm(tables["grad_reduced"].values["norm"])))
        if closed.sieve:
            tables = closed.sieve.apply(tables, closed.is_thinned)
        if closed.is_thinned:
            scalars[THINNED] = FOR_TIME
        elif closed.is_comparable:
            scalars = scalars | vitals(tables)
    if scalars:
        keys = {"vpp_stage": np.zeros(len(scalars), np.int64), "step": np.full(len(scalars), closed.step)}
        values = np.array([*scalars.values()], float)
        tables["scalars"] = Table("scalars", object_column(scalars), keys, {"value": values})
    return StepRecord(closed.step, tables, closed.wall_time)


def _of_kind(kind: str, closed: ClosedStep) -> Table | None:
    parts = [part for f in closed.frames for part in (f.rows.get(kind), *f.blocks.get(kind, ())) if part]
    if len(parts) == 1 and isinstance(parts[0], Block):
        return _table(kind, parts[0], closed)
    rows = list(chain.from_iterable(part.rows() if isinstance(part, Block) else part for part in parts))
    return _from_rows(kind, rows, closed) if rows else None


def _scalars(frames: Sequence[Frame]) -> dict[str, float]:
    """A name that came several times in the step gets their mean."""
    merged: dict[str, list[Scalar]] = {}
    for attribute in ("noticed_scalars", "scalars"):
        found: dict[str, list[Scalar]] = {}
        for frame in frames:
            for name, values in getattr(frame, attribute).items():
                found.setdefault(name, []).extend(values)
        merged |= found
    return {name: sum(map(_number, values)) / len(values) for name, values in merged.items() if values}


def _number(value: Scalar) -> float:
    return value if isinstance(value, float) else float(value.result().item())


def _gather(sources: Sequence[Pending], rows: Sequence[int]) -> Any:
    blocks = {source: source.result() for source in dict.fromkeys(sources)}
    places = np.fromiter(rows, np.int64, len(rows))
    if len(blocks) == 1:
        return blocks[sources[0]][places]
    starts = dict(zip(blocks, accumulate(map(len, blocks.values()), initial=0), strict=False))
    join = np.ma.concatenate if any(map(np.ma.isMaskedArray, blocks.values())) else np.concatenate
    return join(list(blocks.values()))[places + np.fromiter(map(starts.__getitem__, sources), np.int64, len(rows))]


def _columns(tuples: Sequence[Any], *fields: int) -> list[list[Any]]:
    """Not `zip(*tuples)`, which makes an iterator for each, and so wakes the garbage collector."""
    return [list(map(itemgetter(field), tuples)) for field in fields]


def _from_rows(kind: str, rows: Sequence[Row], closed: ClosedStep) -> Table:
    origins, names, readings, details = _columns(rows, 0, 1, 2, 3)
    sources, places, shapes, dtypes = _columns(readings, 0, 1, 2, 3)
    values, updates = _gather(sources, places), None
    if kind == "update":
        weights, *others = _columns(details, 0, 1, 2, 3, 4)
        updates = Updates(np.ma.getdata(_gather(*_columns(weights, 0, 1))), *others)
    if kind.startswith(HISTOGRAM_PREFIX):
        values = values[:, [TENSOR_OPS.index(op) for op in kind_of(kind).values]]
    table = _table(kind, Block(origins, names, shapes, dtypes, values, updates), closed)
    if kind.startswith(HISTOGRAM_PREFIX):
        bins = {counts: _filled_bins(counts.result()) for counts in dict.fromkeys(details)}
        return replace(table, objects={"bins": object_column([bins[counts] for counts in details])})
    return replace(table, keys={**table.keys, "head": np.array(places)}) if "head" in kind_of(kind).keys else table


def _table(kind: str, block: Block, closed: ClosedStep) -> Table:
    spec, origins, texts = kind_of(kind), block.origins, closed.texts
    keys = {"vpp_stage": _key(origins, "vpp_stage"), "step": np.full(len(origins), closed.step)}
    if origins[0].micro_step >= 0:
        keys["micro_step"] = np.maximum(_key(origins, "micro_step") - closed.first_micro_step, 0)
    if "call" in spec.keys:
        keys["call"] = _key(origins, "call")
    objects = {}
    if spec.describes_tensors:
        objects["shape"] = texts.column(kind, "shape", block.shapes, _shape_text)
        objects["dtype"] = texts.column(kind, "dtype", block.dtypes)
    numbers = _whole_updates(block.values, block.updates) if block.updates else block.values
    missing = {}
    if isinstance(numbers, np.ma.MaskedArray):
        masks = zip(spec.values, np.ma.getmaskarray(numbers).T, strict=True)
        numbers, missing = numbers.data, {op: mask for op, mask in masks if mask.any()}
    values = dict(zip(spec.values, np.ascontiguousarray(numbers.T, np.float64), strict=True))
    return Table(kind, texts.column(kind, "name", block.names), keys, values, missing, objects)


def _key(origins: Sequence[Origin], name: str) -> Ints:
    return np.fromiter(map(attrgetter(name), origins), np.int64, len(origins))


@lru_cache(maxsize=4096)
def _shape_text(shape: tuple[int, ...]) -> str:
    return str(list(shape))


def _filled_bins(counts: Ints) -> Ints:
    filled = np.flatnonzero(counts)
    return np.column_stack([filled - LAST_BIN, counts[filled]])


def _whole_updates(block: Any, updates: Updates) -> Any:
    """Scales each sample up to its tensor, and adds the columns that follow the ops."""
    weights, factors, rates, optimizers, new_states = updates
    factor = np.array(factors)
    values = np.ma.getdata(block).astype(np.float64)
    values[:, _NORM] *= np.sqrt(factor)
    values[:, _GROWS_WITH_SIZE] = np.rint(values[:, _GROWS_WITH_SIZE] * factor[:, None])
    weight_norm = weights[:, _NORM]
    numbers = {rate: 0.0 if rate is None else _number(rate) for rate in set(rates)}
    lr, no_rate = list(map(numbers.__getitem__, rates)), [rate is None for rate in rates]
    whole = np.column_stack([values, values[:, _NORM] / weight_norm, factor > 1, lr, optimizers, new_states])
    if not np.ma.isMaskedArray(block) and weight_norm.all() and not any(no_rate):
        return whole
    known = np.zeros(len(factor), bool)
    return np.ma.array(
        whole, mask=np.column_stack([np.ma.getmaskarray(block), weight_norm == 0, known, no_rate, known, known])
    )
