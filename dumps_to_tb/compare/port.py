"""What changes when one dump is PyTorch's and the other MindSpore's.

The two reach the same values by different calls: `linear` is a MatMul and a BiasAdd, and a port may scale before a
product or after it. So a call's output is also looked for among the other dump's next calls, and a difference counts
only if it lasts.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from typing import Any

from dumps_to_tb.compare import rounding
from dumps_to_tb.compare.calls import Call, Tensor
from dumps_to_tb.compare.flow import Flow
from dumps_to_tb.compare.judge import Fault
from dumps_to_tb.compare.measures import Gap, measure
from dumps_to_tb.naming.ports import port_names

_NORMALISES_ROWS = re.compile("layernorm|rms")
_NEAR_CALLS = 12
_GROSS = 1e-2
"""Two ways to write one thing differ by more. Less than this is a fault, which later calls would only dilute."""
_HEALED = 30
"""By this factor a difference has shrunk where it has ended."""
_NORM_BIAS = 1e-6
"""What float32 does to the norm of a normalised tensor, for rows of up to 256 elements."""


class Port:
    """For one step of one rank."""

    def __init__(self, calls: tuple[list[Call], list[Call]], floor: float, step: int, is_exact: bool) -> None:
        """`floor` is the rounding of the coarsest dtype. `is_exact`: all statistics were taken in float64."""
        self._flows = Flow(calls[0]), Flow(calls[1])
        self._is_trained = step > 0
        self._is_exact = is_exact
        self._alike = min(max(25 * floor, 2e-3 * self._is_trained), 0.02)
        self._harmless: set[Call] = set()

    def corrected(self, a: Call, b: Call, gaps: list[Gap], measured: Callable[[Tensor, Tensor], Gap]) -> list[Gap]:
        """An output that one dump makes a few calls later is compared there."""
        if a.name.is_module or a.name.direction != "forward":
            return gaps
        return [self._nearest(a, b, gap, measured) if gap.a.leaf.side == "output" else gap for gap in gaps]

    def verdict(self, a: Call, b: Call, gaps: list[Gap], fault: Fault | None, rtol: float) -> Fault | None:
        """`fault` is what the call would be blamed for within one framework."""
        return self._of_results(a, b, gaps, fault, rtol) or _of_momentum(a, b, gaps)

    def _of_results(self, a: Call, b: Call, gaps: list[Gap], fault: Fault | None, rtol: float) -> Fault | None:
        outputs = [gap for gap in gaps if gap.a.leaf.side == "output" and gap.relative > rtol]
        if a.name.direction != "forward" or not outputs:
            return None if fault is None or self._is_harmless(a, b, gaps, fault) else fault
        if fault and self._is_harmless(a, b, gaps, fault):
            return None
        differing = {name: values for name, values in _differing_arguments(a, b) if name != "momentum"}
        is_own = fault is not None and (fault.cause in ("call", "argument") or "training" in differing)
        if differing and (is_own if fault else "eps" in differing):
            detail = ", ".join(f"{name} is {x} in A and {y} in B" for name, (x, y) in differing.items())
            return Fault("argument", fault.gap if fault else outputs[0], None, detail)
        if fault:
            return fault._replace(cause="call", detail="") if fault.cause == "argument" else fault
        return Fault("epsilon", outputs[0]) if self._is_exact and _is_scaled(a, b, gaps, outputs[0]) else None

    def _nearest(self, a: Call, b: Call, gap: Gap, measured: Callable[[Tensor, Tensor], Gap]) -> Gap:
        if gap.relative <= rounding.FLOAT32:
            return gap
        pairs = [(gap.a, later) for later in self._flows[1].outputs_after(b, _NEAR_CALLS)]
        pairs += [(later, gap.b) for later in self._flows[0].outputs_after(a, _NEAR_CALLS)]
        others = (measure(x, y, None) for x, y in pairs if x.size == y.size and x.is_float and y.is_float)
        best = min((other for other in others if other.is_measured), key=lambda other: other.relative, default=gap)
        return measured(best.a, best.b) if 4 * best.relative < measure(gap.a, gap.b, None).relative else gap

    def _is_harmless(self, a: Call, b: Call, gaps: list[Gap], fault: Fault) -> bool:
        if a in self._harmless or a.name.direction == "parameters_grad":
            return a in self._harmless
        size = max(fault.gap.relative, fault.because.relative if fault.because else 0.0)
        alike = min(self._alike, size / _HEALED)
        outputs = [gap for gap in gaps if gap.a.leaf.side == "output" and gap.is_measured]
        if outputs and all(gap.relative <= alike for gap in outputs):
            return True
        is_forward = a.name.direction == "forward"
        # Adam makes a full step of a gradient that is all rounding, as that of the keys' bias is.
        drifted = self._is_trained and fault.cause == "weight"
        is_border = a.name.is_module and is_forward and fault.gap.a.size == fault.gap.b.size
        if not drifted and (is_border or size < _GROSS):
            return False
        reached = self._flows[0].reach(a, self._flows[1], alike), self._flows[1].reach(b, self._flows[0], alike)
        # The frameworks list other gradients for one call, so in a backward it is enough that one has a twin.
        if not (all if is_forward else any)(calls is not None for calls in reached):
            return False
        for call in reached[0] or ():
            self._harmless.update((call, *self._flows[0].gradients_of(call)))
        return True


def _of_momentum(a: Call, b: Call, gaps: list[Gap]) -> Fault | None:
    """It moves only the running statistics, so no result of a training step shows it."""
    if a.operation != "batchnorm" or a.name.is_module or a.name.direction != "forward" or not gaps:
        return None
    values = dict(_differing_arguments(a, b)).get("momentum")
    if values is None or not all(map(_updates_statistics, (a, b))):
        return None
    detail = (
        f"momentum is {values[0]:g} in A and {values[1]:g} in B, as PyTorch counts it, so the running statistics"
        " differ. MindSpore's nn.BatchNorm layers take 1 minus PyTorch's momentum"
    )
    shown = next((gap for gap in gaps if gap.a.leaf.side == "output"), gaps[0])
    return Fault("argument", shown, shown, detail)


def _updates_statistics(call: Call) -> bool:
    has_them = any(tensor.leaf.path in (("1",), ("running_mean",)) for tensor in call.side("input"))
    return has_them and bool(_arguments(call).get("training"))


def _arguments(call: Call) -> dict[str, Any]:
    names = port_names()
    given = {leaf.path[0]: leaf.get("value") for leaf in call.arguments if len(leaf.path) == 1}
    found = {names.keywords.get(key, key): value for key, value in given.items() if not key.isdigit()}
    if call.name.prefix.endswith("Functional"):
        for name, (position, default) in names.arguments.get(call.operation, {}).items():
            found.setdefault(name, given.get(str(position), default))
    if call.operation == "add":  # as in a norm that is written by hand
        found["eps"] = next((one for one in given.values() if isinstance(one, float) and 0 < one < _GROSS), None)
    return found


def _differing_arguments(a: Call, b: Call) -> Iterator[tuple[str, tuple[Any, Any]]]:
    ours, theirs = _arguments(a), _arguments(b)
    compared = {"eps", *port_names().arguments.get(a.operation, ())} if a.operation == b.operation else ()
    for name in sorted(compared):
        x, y = ours.get(name), theirs.get(name)
        if isinstance(x, int | float) and isinstance(y, int | float):
            axes = [len(tensor.shape) for tensor in a.tensors[:1] if name == "dim"]
            is_same = (x - y) % max(axes[0], 1) == 0 if axes else math.isclose(x, y, rel_tol=1e-6)
        else:
            is_same = x == y or x is None or y is None
        if not is_same:
            yield name, (x, y)


def _is_scaled(a: Call, b: Call, gaps: list[Gap], output: Gap) -> bool:
    """Another epsilon scales a whole normalised tensor by a few millionths, which rounding does not."""
    tensors = (output.a, output.b)
    if not _NORMALISES_ROWS.search(a.operation):
        return False
    if all(_arguments(call).get("eps") for call in (a, b)) or any(tensor.dtype != "float32" for tensor in tensors):
        return False
    brought = max((gap.relative for gap in gaps if gap.a.leaf.side != "output"), default=math.inf)
    width = max(output.a.shape[-1:], default=1)
    allowed = (_NORM_BIAS * math.sqrt(max(1.0, width / 256)) + brought) * rounding.gain(a) ** 2
    return output.a.size >= 64 and output.bulk > allowed * output.scale
