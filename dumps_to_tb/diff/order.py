"""Where in a step a row was made. Files keep the order within a kind; this interleaves the kinds."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from monitor.records.kinds import kind_of
from monitor.records.msprobe_rows import COMMUNICATION
from monitor.records.table import Ints, Table

Moment = tuple[float, ...]
"""Sorts the rows of one step, also across ranks."""

_WEIGHTS, _PASSES, _GRADIENTS, _UPDATE, _STATE, _LOGGED = range(6)
_FORWARD, _LOSS, _BACKWARD = range(3)

_KINDS: dict[str, Moment] = {
    "param_origin": (_WEIGHTS, 0),
    "linear_hook": (_WEIGHTS, 1),
    "moe_router_weight_hook": (_WEIGHTS, 2),
    "grad_carried": (_WEIGHTS, 3),
    "expert_load": (_PASSES, np.inf),
    "grad_unreduced": (_GRADIENTS, 0),
    COMMUNICATION: (_GRADIENTS, 1),
    "grad_reduced": (_GRADIENTS, 2),
    "other": (_GRADIENTS, 4),
    "update": (_UPDATE, 1),
    "param_updated": (_UPDATE, 2),
    "adam_update": (_STATE, 1),
    "adam_ratio": (_STATE, 2),
    "buffer": (_STATE, 3),
    "adhoc": (_LOGGED, 0),
}
_SCALARS = {"grad_norm": (_GRADIENTS, 3), "skipped": (_GRADIENTS, 3), "lr": (_UPDATE, 0)}


class StepOrder:
    """Of one rank's rows in one step of one run."""

    def __init__(
        self, tables: Mapping[str, Table], differing: Mapping[str, Ints], pipeline_stage: int, by_module_end: bool
    ) -> None:
        """`by_module_end`: a module's rows were all written when it ended, as msprobe does."""
        self._tables = tables
        self._differing = differing
        self._pipeline_stage = pipeline_stage
        self._by_module_end = by_module_end

    def earliest(self, kind: str) -> tuple[Moment, int]:
        """The first of the kind's differing rows."""
        return min((self._moment(self._tables[kind], row), row) for row in self._contenders(kind).tolist())

    def _contenders(self, kind: str) -> Ints:
        """Placing a row may take a pass over the activations, so only those that can be first are placed."""
        table, rows = self._tables[kind], self._differing[kind]
        if "micro_step" not in table.keys:
            return rows
        rows = rows[table.keys["micro_step"][rows] == table.keys["micro_step"][rows].min()]
        stages = table.keys["vpp_stage"][rows]
        rows = rows[stages == (stages.max() if "grad" in kind else stages.min())]
        enclosing = [_encloses(_module(name), table.name[rows[0]]) for name in table.name[rows]]
        return np.union1d(rows[:1], rows[enclosing] if kind in ("actv", "actv_grad") else rows[:1])

    def _moment(self, table: Table, row: int) -> Moment:
        kind, stages = table.kind, (int(table.keys["vpp_stage"][row]), self._pipeline_stage)
        if kind == "scalars":
            return (*self._scalar(table.name[row]), row)
        micro_step = int(table.keys["micro_step"][row]) if "micro_step" in table.keys else -1
        if kind == "actv_grad" or (kind == "grad_unreduced" and micro_step >= 0):
            place = self._place(table, row, ".output") if kind == "actv_grad" else row
            return (_PASSES, micro_step, _BACKWARD, -stages[0], -stages[1], kind != "actv_grad", place)
        if "micro_step" in kind_of(kind).keys:
            place = self._place(table, row, ".input") if kind == "actv" else self._among_activations(table, row)
            return (_PASSES, micro_step, _FORWARD, *stages, place, kind == "attention_head")
        return (*_KINDS.get(kind, (_STATE, 0)), *stages, row)

    def _scalar(self, name: str) -> Moment:
        if name == "loss_scale":
            return (_PASSES, 0, _LOSS, 1)
        if name == "loss":
            # It is the mean over the micro-steps, so a forward that differs in any of them explains it.
            explained = any("micro_step" in kind_of(kind).keys and kind != "actv_grad" for kind in self._differing)
            return (_PASSES, np.inf if explained else 0, _LOSS, 0)
        return _SCALARS.get("lr" if name.startswith("lr/") else name, (_LOGGED, 1))

    def _place(self, table: Table, row: int, entering: str) -> float:
        """What enters a module comes before all that happens inside it."""
        name, module = table.name[row], _module(table.name[row])
        if not self._by_module_end or not name.removeprefix(module).startswith(entering):
            return row
        inside = _inside(table, module, int(table.keys["micro_step"][row]))
        return min(inside, default=row) - 1 / (2 + len(module)) + row * 1e-12

    def _among_activations(self, table: Table, row: int) -> float:
        """Attention comes after its module's projections and before what takes its result; the rest, at the end."""
        activations, module = self._tables.get("actv"), table.name[row]
        if activations is None or "micro_step" not in activations.keys or "micro_step" not in table.keys:
            return row
        inside = _inside(activations, module, int(table.keys["micro_step"][row]))
        if table.kind.startswith("attention"):
            for later in np.intersect1d(inside, self._differing.get("actv", inside[:0])).tolist():
                name = activations.name[later]
                if (_module(name) == module) == name.rpartition(".")[2].startswith("output"):
                    return later - 0.5
        return max(inside, default=len(activations)) + 0.5


def _module(activation: str) -> str:
    return activation.rpartition(".")[0]


def _encloses(module: str, activation: str) -> bool:
    return not module or activation.startswith(f"{module}.")


def _inside(activations: Table, module: str, micro_step: int) -> list[int]:
    rows = np.flatnonzero(activations.keys["micro_step"] == micro_step).tolist()
    return [row for row in rows if _encloses(module, activations.name[row])]
