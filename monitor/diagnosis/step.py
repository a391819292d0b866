"""One step's record, in the forms that rules work with. Each is made once, when first asked for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np

from monitor.diagnosis.memory import Slots
from monitor.diagnosis.tensor_rows import TensorRows
from monitor.records.kinds import is_optimizer_state
from monitor.records.table import Floats, StepRecord
from monitor.records.thinning import FOR_SPACE, THINNED

_PARAMETER_KINDS = {
    "grad_unreduced",
    "grad_reduced",
    "grad_carried",
    "param_origin",
    "param_updated",
    "update",
    "other",
}

Families = defaultdict[str, Slots]


@lru_cache(maxsize=256)
def _family(kind: str) -> str:
    """Kinds of one family share their slots, so their arrays line up."""
    if kind in _PARAMETER_KINDS or is_optimizer_state(kind):
        return "parameters"
    return "actv" if kind == "actv_grad" else kind


class Step:
    def __init__(self, record: StepRecord, families: Families, *, resumed: bool, distributed: bool) -> None:
        self.record = record
        self.number = record.step
        self.resumed = resumed
        """Whether this launch continues earlier training."""
        self.distributed = distributed
        self.calm = True
        """False in and shortly after a sudden fault."""
        self._families = families
        self._rows = {kind: TensorRows(table, families[_family(kind)]) for kind, table in record.tables.items()}
        self._slotted: set[str] = set()
        self._dense: dict[tuple[str, str], Floats] = {}

    def rows(self, kind: str) -> TensorRows | None:
        return self._rows.get(kind)

    def scalar(self, name: str) -> float | None:
        return self._scalars.get(name)

    @property
    def is_thinned(self) -> bool:
        return THINNED in self._scalars

    @property
    def was_cleared(self) -> bool:
        """Whether its rows were removed because the rules had found nothing in them."""
        return self.scalar(THINNED) == FOR_SPACE

    @property
    def skipped(self) -> bool:
        return bool(self.scalar("skipped"))

    def labels(self, kind: str) -> Sequence[tuple[int, str, int]]:
        """Stage, name, and head of each slot."""
        family = _family(kind)
        if family not in self._slotted:
            self._slotted.add(family)
            for other, rows in self._rows.items():
                if _family(other) == family:
                    rows.placement  # noqa: B018  (gives new names their slots, before any array is sized)
        return self._families[family].labels

    def dense(self, kind: str, op: str) -> Floats:
        """A value for each slot: the largest where it has several rows, and NaN where it has none."""
        values = self._dense.get((kind, op))
        if values is None:
            values = self._dense[kind, op] = np.empty(len(self.labels(kind)))
            values.fill(np.nan)
            if (rows := self._rows.get(kind)) is not None:
                slots, are_distinct = rows.placement
                if are_distinct:
                    values[slots] = rows[op]
                else:
                    np.fmax.at(values, slots, rows[op])
        return values

    def row_of(self, kind: str, slot: int) -> tuple[TensorRows, int]:
        rows = self._rows[kind]
        return rows, int((rows.slots == slot).argmax())

    @cached_property
    def gradient_norm(self) -> float | None:
        """Of the parameters that are recorded and that an optimizer steps; nothing zeroes the others' gradients."""
        kind = self.gradient_kind
        if not self.rows(kind) or "norm" not in self.record.tables[kind].values:
            return None
        if not self._rows[kind].sound:
            return np.nan
        norms, optimizer = self.dense(kind, "norm"), self.dense("update", "optimizer")
        return total(norms[optimizer != 0] if (optimizer > 0).any() else norms)

    @cached_property
    def batch_size(self) -> float:
        """The elements of the first recorded tensor, over all micro-steps; NaN where that is unknown."""
        rows = self.rows("actv")
        return float(rows.elements[rows.slots == rows.slots[0]].sum()) if rows else np.nan

    @property
    def gradient_kind(self) -> str:
        return "grad_reduced" if "grad_reduced" in self._rows else "grad_unreduced"

    @property
    def takes_turns(self) -> bool:
        """Whether optimizers have backward passes of their own, as in a GAN, whose losses rise as well as fall."""
        rows = self.rows("grad_unreduced")
        several = rows is not None and rows.table.keys.get("micro_step", np.zeros(1)).any()
        return bool(several and (self.dense("update", "optimizer") > 1).any())

    @cached_property
    def call_order(self) -> dict[tuple[int, str], int]:
        """By stage and name, the modules that ran, each with the first of its rows."""
        rows, order = self.rows("actv"), dict[tuple[int, str], int]()
        if rows:
            for row, (stage, (module, _)) in enumerate(zip(rows.stages, rows.places, strict=True)):
                order.setdefault((stage, module), row)
        return order

    @cached_property
    def _scalars(self) -> dict[str, float]:
        table = self.record.tables.get("scalars")
        return dict(zip(table.name, table.values["value"].tolist(), strict=True)) if table else {}


def total(norms: Floats) -> float:
    """The norm of all, from the norms of those that are there."""
    known = norms[norms > 0]
    return float(np.sqrt(known @ known))


def module_of(parameter: str) -> str:
    return parameter.rpartition(".")[0]


def is_inside(name: str, module: str) -> bool:
    return not module or name == module or name.startswith(module + ".")
