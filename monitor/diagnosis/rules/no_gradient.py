"""Modules that run, and whose trainable parameters the backward never reaches."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from monitor.diagnosis.anomaly import Anomaly, Cause, recast
from monitor.diagnosis.memory import Streaks, padded
from monitor.diagnosis.rule import Options, Rule, Steps
from monitor.diagnosis.step import Step, is_inside, module_of
from monitor.diagnosis.tensor_rows import Call, TensorRows
from monitor.diagnosis.wording import among, largest, names
from monitor.records.table import Bools

_ADVICE = (
    "Look after that module for detach(), .data or no_grad(), or for a reentrant checkpoint whose inputs need no "
    "gradient (use use_reentrant=False). If they are meant to be frozen, set requires_grad=False."
)


class NoGradientOptions(Options):
    patience: Steps = 10
    """Steps in a row; for a parameter that has come back before, at least four times its longest absence."""


class NoGradient(Rule[NoGradientOptions]):
    name = "no_gradient"
    Settings = NoGradientOptions
    needs = (("actv",), ("grad_reduced",), ("update", "param_origin"))
    spreads = False
    remembers = ("_streaks", "_longest")

    def __init__(self, options: NoGradientOptions) -> None:
        super().__init__(options)
        self._streaks = Streaks()
        self._longest = np.zeros(0)
        self._examined: tuple[bytes, Bools] | None = None

    def check(self, step: Step) -> Iterator[Anomaly]:
        kind, activations = "update" if step.rows("update") else "param_origin", step.rows("actv")
        if not (activations and step.rows(kind) and step.rows("grad_reduced")) or step.skipped:
            return
        # A gradient that was zeroed and not set to None has a reduced row, though nothing arrived.
        reached = _has_row(step, "grad_unreduced" if step.rows("grad_unreduced") else "grad_reduced")
        reached |= step.dense("grad_reduced", "norm") > 0
        optimizer = step.dense("update", "optimizer")
        failed = _has_row(step, kind) & ~reached & ~((optimizer == 0) & (optimizer > 0).any())
        if failed.any():
            key = failed.tobytes() + activations.slots.tobytes()
            if self._examined is None or self._examined[0] != key:
                self._examined = key, _cut_off(step, activations, failed, reached)
            failed = self._examined[1]
        absence = padded(self._streaks.length, len(failed), 0)
        self._longest = np.maximum(padded(self._longest, len(failed), 0), absence * reached)
        self._streaks.add(step.number, failed, reached)
        for began, slots in self._streaks.groups(failed, np.maximum(self.options.patience, 4 * self._longest)):
            labels = step.labels(kind)
            order = np.array([step.call_order[labels[slot][0], module_of(labels[slot][1])] for slot in slots])
            rows, row = step.row_of(kind, largest(step, slots[order == order.max()]))  # the nearest to the cut
            message = f"Its module runs, but no gradient reaches it.{among(slots)}"
            found = rows.anomaly(row, "norm", rows.table.name[row], message, "backward", parameters=names(step, slots))
            yield recast(Cause, found, step=began, advice=_ADVICE)
        self.wants_rows = self._streaks.is_undecided


def _has_row(step: Step, kind: str) -> Bools:
    present, rows = np.zeros(len(step.labels(kind)), bool), step.rows(kind)
    if rows:
        present[rows.slots] = True
    return present


def _cut_off(step: Step, rows: TensorRows, without: Bools, reached: Bools) -> Bools:
    """Leaves out branches that did not run, spare parameters of a module that learns, and results nobody asked for."""
    labels, learning = step.labels("update"), set[tuple[int, str]]()
    for slot in np.flatnonzero(reached).tolist():
        stage, name, _ = labels[slot]
        learning.update((stage, outer.module) for outer in Call(stage, 0, name).ancestors())
    cut, verdicts = np.zeros(len(without), bool), dict[tuple[int, str], bool]()
    for slot in np.flatnonzero(without).tolist():
        stage, name, _ = labels[slot]
        if (stage, module_of(name)) in step.call_order and (stage, module_of(name)) not in learning:
            branch = [outer.module for outer in Call(stage, 0, name).ancestors() if outer[::2] not in learning][-1]
            if (stage, branch) not in verdicts:
                verdicts[stage, branch] = not _only_returned(rows, stage, branch, learning)
            cut[slot] = verdicts[stage, branch]
    return cut


def _only_returned(rows: TensorRows, stage: int, branch: str, learning: set[tuple[int, str]]) -> bool:
    """Whether the branch's result is handed back beside others and feeds nothing that learns, like a spare head's."""
    places, sizes = rows.places, rows["norm"]
    own = [row for row, (module, side) in enumerate(places) if side == "output" and is_inside(module, branch)]
    if not own:
        return False
    returned = False
    for row in np.flatnonzero(sizes == sizes[own[-1]]).tolist():
        call, side = rows.place(row)
        if row > own[-1] and side == "input" and (stage, call.module) in learning:
            return False
        beside_others = side == "output" and len(rows.rows_of(call, "output")) > 1
        returned |= row > own[-1] and beside_others and is_inside(branch, call.module)
    return returned
