"""The rows of one kind in one step: which are not finite, how large they are, and which module each belongs to."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from itertools import repeat
from typing import Any, Literal, NamedTuple

import numpy as np

from monitor.diagnosis.anomaly import Anomaly
from monitor.diagnosis.memory import Slots
from monitor.records.incidents import Phase
from monitor.records.table import Bools, Floats, Ints, Table

Side = Literal["input", "output"]
WHOLE, FLOAT16, BFLOAT16, WIDE = range(4)
"""Values of `TensorRows.precision`."""
_ACTIVATION = re.compile(r"(?P<module>.*)\.(?P<side>input|output)(?:_\d+)?", re.DOTALL)


class Call(NamedTuple):
    """A module in one micro-step."""

    vpp_stage: int
    micro_step: int
    module: str

    def ancestors(self) -> Iterator[Call]:
        module = self.module
        while module:
            module = module.rpartition(".")[0]
            yield self._replace(module=module)


@lru_cache(maxsize=2**16)
def _place(name: str) -> tuple[str, Side]:
    match = _ACTIVATION.fullmatch(name)
    return (match["module"], "input" if match["side"] == "input" else "output") if match else (name, "output")


@lru_cache(maxsize=4096)
def dimensions(shape: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d{1,18}", shape)[:16]))


@lru_cache(maxsize=4096)
def _size(shape: str) -> float:
    return float(math.prod(dimensions(shape))) if shape else math.nan


@lru_cache(maxsize=256)
def _precision(dtype: str) -> int:
    name = dtype.lower().rpartition(".")[2]
    if name.startswith(("int", "uint", "bool")):
        return WHOLE
    return {"float16": FLOAT16, "bfloat16": BFLOAT16}.get(name, WIDE)


class TensorRows:
    """Works from whichever ops the table has: msprobe's files never count infinities."""

    def __init__(self, table: Table, slots: Slots | None = None) -> None:
        self.table = table
        self._slots = Slots() if slots is None else slots
        self._length = len(table.name)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, op: str) -> Floats:
        """A column, or one of the properties below; NaN where it was not recorded."""
        if op in ("rms", "magnitude", "elements", "precision"):
            return getattr(self, op)
        values = self.table.values.get(op)
        if values is None:
            return np.full(len(self), np.nan)
        return np.where(self.table.missing[op], np.nan, values) if op in self.table.missing else values

    @cached_property
    def stages(self) -> list[int]:
        return self.table.keys["vpp_stage"].tolist()

    @property
    def slots(self) -> Ints:
        return self.placement[0]

    @cached_property
    def placement(self) -> tuple[Ints, bool]:
        """Each row's slot, and whether no two rows share one."""
        names, heads = self.table.name.tolist(), self.table.keys["head"].tolist() if "head" in self.table.keys else None

        def find() -> tuple[Ints, bool]:
            slots = list(map(self._slots.__getitem__, zip(self.stages, names, heads or repeat(0), strict=False)))
            return np.array(slots, np.int64), len(set(slots)) == len(slots)

        return self._slots.derived(self.table.kind, "slots", (self.stages, names, heads), find)

    @cached_property
    def places(self) -> list[tuple[str, Side]]:
        return list(map(_place, self.table.name.tolist()))

    @cached_property
    def elements(self) -> Floats:
        return self._from_text("shape", _size, math.nan)

    @cached_property
    def precision(self) -> Floats:
        return self._from_text("dtype", _precision, WIDE)

    @cached_property
    def is_signal(self) -> Bools:
        """Neither indices, nor something that a mask has filled with a huge negative number."""
        low, high = self["min"], self["max"]
        if not (low <= -9e3).any():
            return self.precision != WHOLE
        masked = (low <= -9e3) & (high < low * -0.01)
        for row in np.flatnonzero(masked & (high > 0)).tolist():
            masked[row] = self.places[row] != ("", "input")  # there it is a fill value in the data
        return (self.precision != WHOLE) & ~masked

    @cached_property
    def rms(self) -> Floats:
        """NaN for what is no signal. Without shapes it is the norm."""
        return np.where(self.is_signal, self["norm"] / np.sqrt(np.fmax(self.elements, 1)), np.nan)

    @cached_property
    def magnitude(self) -> Floats:
        """The largest magnitude, or the RMS where that is all there is; NaN for what is no signal."""
        if "max" not in self.table.values and "min" not in self.table.values:
            return self.rms
        return np.where(self.is_signal, np.fmax(np.abs(self["max"]), np.abs(self["min"])), np.nan)

    @cached_property
    def sound(self) -> bool:
        norms = self.table.values.get("norm")
        return (norms is not None and math.isfinite(np.add.reduce(norms))) or not self.bad.any()

    @cached_property
    def nan(self) -> Bools:
        column = self._column
        if "nans" in self.table.values:
            return column("nans") > 0
        return np.isnan(column("norm")) | np.isnan(column("min")) | np.isnan(column("max"))

    @cached_property
    def bad(self) -> Bools:
        column = self._column
        if "infs" in self.table.values:
            return self.nan | (column("infs") > 0)
        infinite = np.isinf(column("norm")) | np.isinf(column("min")) | np.isinf(column("max"))
        return self.nan | infinite | ~np.isfinite(column("mean"))

    @cached_property
    def minus_inf(self) -> Bools:
        """Only -inf, which masks hold on purpose. Without `max` or `mean` the sign is unknown; a mask is likelier."""
        column = self._column
        positive = (column("max") == np.inf) | (column("mean") == np.inf) | np.isnan(column("mean"))
        return self.bad & ~self.nan & ~positive

    def _from_text(self, column: str, parse: Callable[[str], float], default: float) -> Floats:
        if column not in self.table.objects:
            return np.full(len(self), default)
        texts = self.table.objects[column].tolist()
        return self._slots.derived(self.table.kind, column, texts, lambda: np.array(list(map(parse, texts)), float))

    def _column(self, op: str) -> Floats:
        values = self.table.values.get(op)
        if values is None:
            return np.zeros(len(self.table))
        return np.where(self.table.missing[op], 0.0, values) if op in self.table.missing else values

    def key(self, row: int, column: str) -> int:
        return int(self.table.keys[column][row]) if column in self.table.keys else 0

    def shape(self, row: int) -> str:
        return self.table.objects["shape"][row] if "shape" in self.table.objects else ""

    def size(self, row: int) -> int | None:
        return math.prod(dimensions(self.shape(row))) if self.shape(row) else None

    def is_additive_mask(self, row: int) -> bool:
        """Nothing but -inf and zeros."""
        values, size = self.table.values, self.size(row)
        if size and "infs" in values and "zeros" in values:
            return bool(values["infs"][row] / size + values["zeros"][row] > 1 - 1e-4)
        return "max" in values and values["max"][row] == 0

    def place(self, row: int) -> tuple[Call, Side]:
        module, side = self.places[row]
        return Call(self.key(row, "vpp_stage"), self.key(row, "micro_step"), module), side

    def rows_of(self, call: Call, side: Side) -> list[int]:
        return self._by_place.get((call, side), [])

    def recorded(self, call: Call) -> bool:
        return bool(self.rows_of(call, "input") or self.rows_of(call, "output"))

    @cached_property
    def _by_place(self) -> dict[tuple[Call, Side], list[int]]:
        rows: dict[tuple[Call, Side], list[int]] = {}
        for row in range(len(self.table)):
            rows.setdefault(self.place(row), []).append(row)
        return rows

    def content(self, row: int) -> str:
        """Such as `3 NaN and 1 Inf in 512 values`."""
        values = self.table.values
        counts = [
            f"{values[op][row]:.0f} {label}"
            for op, label in (("nans", "NaN"), ("infs", "Inf"))
            if op in values and values[op][row] > 0
        ]
        size = self.size(row)
        if counts and size and size > 1:
            return f"{' and '.join(counts)} in {size} values"
        return "NaN" if self.nan[row] else "Inf"

    def anomaly(self, row: int, op: str, name: str, message: str, phase: Phase, **evidence: Any) -> Anomaly:
        """With this row as its evidence."""
        table = self.table
        own = {"kind": table.kind, "row": table.name[row]}
        own |= {"head": self.key(row, "head")} if "head" in table.keys else {}
        own |= {
            key: v[row] for key, v in table.values.items() if not (key in table.missing and table.missing[key][row])
        }
        own |= {key: column[row] for key, column in table.objects.items()}
        micro_step = self.key(row, "micro_step") if "micro_step" in table.keys else None
        return Anomaly(
            name, message, phase, evidence=own | evidence, micro_step=micro_step, op=op, vpp_stage=self.stages[row]
        )
