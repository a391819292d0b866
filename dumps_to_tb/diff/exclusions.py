"""What two runs cannot be compared in."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import lru_cache

import numpy as np

from dumps_to_tb.diff.port import UNSTEADY_KINDS
from dumps_to_tb.diff.sides import Side, Step, is_port, is_thinned
from monitor.records.table import Table
from monitor.records.thinning import THINNED

_CLOCK = re.compile(
    r"(^|[\W_])(\w*time|timestamp|clock|elapsed|duration|latency|ms|secs?|seconds?|per_s|throughput|speed|fps|mfu"
    r"|tflops|mem|memory|overhead)($|[\W_])|/s$",
    re.IGNORECASE,
)
_OTHER_MEANING = {
    "attention_hook": "msprobe takes only the first head of the first batch item",
    "linear_hook": "msprobe's estimate is too rough",
}
_SCALED = ("actv_grad", "grad_unreduced", "grad_reduced")


class Exclusions:
    """Takes from a step of each run what does not mean the same in both, and remembers why."""

    def __init__(self, ignored: Sequence[str]) -> None:
        self.reasons: dict[str, str] = {}
        self._patterns = tuple(ignored)

    def apply(self, sides: tuple[Side, Side], steps: tuple[Step, Step]) -> None:
        if any(map(is_thinned, steps)):
            self.reasons["the detail of thinned steps"] = "a budget left it out, so the runs may have parted there"
        for step in steps:
            self._drop_unwanted(step)
        if sides[0].is_msprobe != sides[1].is_msprobe:
            self._beside_msprobe(*(steps if sides[1].is_msprobe else steps[::-1]))
        if is_port(sides):
            for kind in UNSTEADY_KINDS:
                self._drop(steps, kind, "between frameworks, rounding decides it")
        if all("grad_unreduced" in step for step in steps):
            self._match_micro_steps(steps)

    def ops(self, sides: tuple[Side, Side], a: Table, b: Table) -> list[str]:
        ops = [op for op in a.values if op in b.values and op not in ("sampled", "optimizer")]
        if "zeros" in ops and sides[0].eps != sides[1].eps:
            ops.remove("zeros")
            self.reasons["zeros"] = "the runs differ in eps"
        if is_port(sides):  # MindSpore makes the state before the first step
            ops = [op for op in ops if op != "new_state" and (op != "zeros" or a.kind == "actv")]
        return ["shape"] * ("shape" in a.objects and "shape" in b.objects) + ops

    def _drop_unwanted(self, step: Step) -> None:
        if "scalars" in step:
            clocks = np.array([_is_clock(name) for name in step["scalars"].name])
            self.reasons |= dict.fromkeys(step["scalars"].name[clocks].tolist(), "it measures the machine")
            step["scalars"] = step["scalars"].take(~clocks & (step["scalars"].name != THINNED))
        for kind, table in list(step.items()) if self._patterns else ():
            if _matches(kind, self._patterns):
                del step[kind]
            else:
                step[kind] = table.take(np.array([not _matches(name, self._patterns) for name in table.name], bool))

    def _match_micro_steps(self, steps: tuple[Step, Step]) -> None:
        split = [step["grad_unreduced"] for step in steps if "micro_step" in step["grad_unreduced"].keys]
        if len(split) == 1 and split[0].keys["micro_step"].any():
            self._drop(steps, "grad_unreduced", "only one run has it for each micro-step")

    def _beside_msprobe(self, ours: Step, theirs: Step) -> None:
        steps = (ours, theirs)
        for kind, reason in _OTHER_MEANING.items():
            self._drop(steps, kind, reason)
        if "scalars" in ours and "loss_scale" in ours["scalars"].name.tolist():
            for kind in _SCALED:
                self._drop(steps, kind, "msprobe leaves the loss scale in it")
        if _looks_clipped(ours.get("grad_reduced"), theirs.get("grad_reduced")):
            self._drop(steps, "grad_reduced", "msprobe reads it after clipping; left out where its norm is smaller")
        for kind in {"actv", "actv_grad", "grad_unreduced"} & ours.keys() & theirs.keys():
            table = theirs[kind]
            repeated = set(ours[kind].name[ours[kind].keys.get("call", np.zeros(len(ours[kind]))) > 0])
            left_out = np.array([name in repeated for name in table.name], bool)
            self._note(left_out, "repeated calls", "msprobe keeps one row for a module")
            left_out |= self._other_meaning(table)
            theirs[kind] = replace(table, missing=_hidden(table, left_out))

    def _other_meaning(self, table: Table) -> np.ndarray:
        if table.kind == "grad_unreduced":
            later = table.keys.get("micro_step", np.zeros(len(table))) > 0
            return self._note(later, "grad_unreduced after the first micro-step", "msprobe's is cumulative")
        inputs = np.array([name.rpartition(".")[2].startswith("input") for name in table.name], bool)
        if table.kind == "actv_grad":
            return self._note(inputs, "actv_grad of inputs", "msprobe's is only the share that passed the module")
        values = np.array(list(table.values.values())).reshape(-1, len(table))
        as_next = np.append((values[:, :-1] == values[:, 1:]).all(axis=0) & ~inputs[1:], False)
        return self._note(inputs & as_next, "inputs that equal their output", "msprobe reads them after the module")

    def _note(self, rows: np.ndarray, what: str, reason: str) -> np.ndarray:
        if rows.any():
            self.reasons[what] = reason
        return rows

    def _drop(self, steps: tuple[Step, Step], kind: str, reason: str) -> None:
        if all(kind in step for step in steps):
            self.reasons[kind] = reason
            for step in steps:
                del step[kind]


def _hidden(table: Table, rows: np.ndarray) -> dict[str, np.ndarray]:
    """The rows keep their names, which both runs have, and lose their values."""
    return {column: table.missing.get(column, np.False_) | rows for column in (*table.values, "shape")}


def _looks_clipped(ours: Table | None, theirs: Table | None) -> bool:
    """Clipping shrinks the whole gradient, by more than rounding can."""
    if ours is None or theirs is None or "norm" not in ours.values or "norm" not in theirs.values:
        return False
    before, after = (float(np.hypot.reduce(table.values["norm"], initial=0)) for table in (ours, theirs))
    return after < before * (1 - 1e-5) - 1e-6


@lru_cache(maxsize=4096)
def _is_clock(name: str) -> bool:
    return bool(_CLOCK.search(name))


@lru_cache(maxsize=2**16)
def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
