"""Turns the frames of a closed step into a columnar record."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np

from monitor.recording.costs import COSTS
from monitor.recording.frame import Frame, Scalar
from monitor.recording.journal import Notes
from monitor.recording.readings import Origin, Pending, Reading, Row
from monitor.recording.sieve import Sieve
from monitor.recording.vitals import vitals
from monitor.records.histogram import LAST_BIN
from monitor.records.kinds import HISTOGRAM_PREFIX, TENSOR_OPS, kind_of
from monitor.records.table import Floats, Ints, StepRecord, Table, object_column
from monitor.records.thinning import FOR_TIME, THINNED

_NORM = TENSOR_OPS.index("norm")
_GROWS_WITH_SIZE = [TENSOR_OPS.index("nans"), TENSOR_OPS.index("infs")]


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
    frames, first_micro_step = closed.frames, closed.first_micro_step
    tables = {}
    with np.errstate(all="ignore"):
        for kind in dict.fromkeys(kind for frame in frames for kind in frame.rows):
            rows = list(chain.from_iterable(frame.rows.get(kind, ()) for frame in frames))
            if rows and kind not in closed.left_out:
                tables[kind] = _table(kind, rows, closed.step, first_micro_step)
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


def _scalars(frames: Sequence[Frame]) -> dict[str, float]:
    """A name that came several times in the step gets their mean."""
    merged: dict[str, list[Scalar]] = {}
    for attribute in ("noticed_scalars", "scalars"):
        found: dict[str, list[Scalar]] = {}
        for frame in frames:
            for name, values in getattr(frame, attribute).items():
                found.setdefault(name, []).extend(values)
        merged |= found
    return {name: sum(map(_number, values)) / len(values) for name, values in merged.items()}


def _number(value: Scalar) -> float:
    return value if isinstance(value, float) else float(value.result().item())


def _gather(readings: Sequence[Reading]) -> Any:
    sources, rows, *_ = zip(*readings, strict=True)
    blocks = {source: source.result() for source in dict.fromkeys(sources)}
    if len(blocks) == 1:
        return blocks[sources[0]][np.array(rows)]
    starts = dict(zip(blocks, np.cumsum([0, *map(len, blocks.values())]).tolist(), strict=False))
    join = np.ma.concatenate if any(map(np.ma.isMaskedArray, blocks.values())) else np.concatenate
    return join(list(blocks.values()))[np.array(rows) + [starts[source] for source in sources]]


def _table(kind: str, rows: Sequence[Row], step: int, first_micro_step: int) -> Table:
    origins, names, readings, details = zip(*rows, strict=True)
    spec = kind_of(kind)
    keys = {"vpp_stage": _key(origins, "vpp_stage"), "step": np.full(len(rows), step)}
    if origins[0].micro_step >= 0:
        keys["micro_step"] = np.maximum(_key(origins, "micro_step") - first_micro_step, 0)
    if "call" in spec.keys:
        keys["call"] = _key(origins, "call")
    if "head" in spec.keys:
        keys["head"] = np.array([reading.row for reading in readings])
    block = _gather(readings)
    objects = {}
    if kind.startswith(HISTOGRAM_PREFIX):
        block = block[:, [TENSOR_OPS.index(op) for op in spec.values]]
        bins = {counts: _filled_bins(counts.result()) for counts in dict.fromkeys(details)}
        objects["bins"] = object_column([bins[counts] for counts in details])
    elif spec.describes_tensors:
        objects["shape"] = object_column([_shape_text(reading.shape) for reading in readings])
        objects["dtype"] = object_column([reading.dtype for reading in readings])
    if kind == "update":
        block = _whole_updates(block, details)
    values: Floats = np.ma.getdata(block).astype(np.float64, copy=False)
    table = Table(kind, object_column(names), keys, dict(zip(spec.values, values.T, strict=True)), {}, objects)
    if np.ma.isMaskedArray(block):
        masks = zip(spec.values, np.ma.getmaskarray(block).T, strict=True)
        return replace(table, missing={op: mask for op, mask in masks if mask.any()})
    return table


def _key(origins: Sequence[Origin], name: str) -> Ints:
    return np.fromiter(map(attrgetter(name), origins), np.int64, len(origins))


@lru_cache(maxsize=4096)
def _shape_text(shape: tuple[int, ...]) -> str:
    return str(list(shape))


def _filled_bins(counts: Ints) -> Ints:
    filled = np.flatnonzero(counts)
    return np.column_stack([filled - LAST_BIN, counts[filled]])


def _whole_updates(block: Any, details: Sequence[Any]) -> Any:
    """Scales each sample up to its tensor, and adds the columns that follow the ops."""
    weights, factors, rates, optimizers, new_states = map(list, zip(*details, strict=True))
    factor = np.array(factors)
    values = np.ma.getdata(block).astype(np.float64)
    values[:, _NORM] *= np.sqrt(factor)
    values[:, _GROWS_WITH_SIZE] = np.rint(values[:, _GROWS_WITH_SIZE] * factor[:, None])
    weight_norm = np.ma.getdata(_gather(weights))[:, _NORM]
    lr, no_rate = [0.0 if rate is None else _number(rate) for rate in rates], [rate is None for rate in rates]
    whole = np.column_stack([values, values[:, _NORM] / weight_norm, factor > 1, lr, optimizers, new_states])
    if not np.ma.isMaskedArray(block) and weight_norm.all() and not any(no_rate):
        return whole
    known = np.zeros(len(factor), bool)
    return np.ma.array(
        whole, mask=np.column_stack([np.ma.getmaskarray(block), weight_norm == 0, known, no_rate, known, known])
    )
