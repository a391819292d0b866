"""Decides, call by call, whether two outputs differ by more than the data going in and the dtype explain, and why."""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Iterable
from typing import Literal, NamedTuple

from dumps_to_tb.compare import rounding
from dumps_to_tb.compare.calls import Call, Tensor
from dumps_to_tb.compare.measures import Gap
from monitor.diagnosis.origin_calls import ALLOCATES, MOVES, is_collective
from monitor.records.dump import UPDATING, EntryName

Cause = Literal["call", "argument", "weight", "dropout", "random", "input", "rank", "epsilon"]

_DROPS = re.compile(r".*(dropout|droppath|stochasticdepth|bernoulli).*")
_DRAWS = re.compile(r"rand(n|int|perm)?(like)?|normal|uniform|multinomial|exponential|poisson|gumbelsoftmax|rrelu")
_DRIFT = 4
"""After updates in two precisions, weights bring this many roundings."""


class Fault(NamedTuple):
    cause: Cause
    gap: Gap
    """The output that differs most, or the input where no output was recorded."""
    because: Gap | None = None
    detail: str = ""
    """The weight's name, or the arguments that differ."""


class Judge:
    """For one step of one rank. `floor` is the rounding of the coarsest dtype that only one of the dumps uses."""

    def __init__(self, calls: list[Call], floor: float, rtol: float, step: int, earlier: Judge | None) -> None:
        self.flipped: Call | None = None
        """The first call where rounding changed a discrete choice, such as an expert."""
        self.unseen_mask: Call | None = None
        """The first dropout whose masks may differ, by less than rounding moves the statistics."""
        self._may_flip = False
        """Whether a discrete choice was made from rounded values. Statistics need not show that it changed."""
        self._calls = {call.name: call for call in calls}
        self.rtol = rtol
        self._is_mixed = floor > rounding.FLOAT32
        self._noise: rounding.Noise = rounding.Noise(max(floor, earlier._noise.floor if earlier else 0.0))
        self._weights_drift = step > 0 and (self._is_mixed or bool(earlier and earlier._noise.is_present))
        self._explained: dict[Hashable, float] = {}
        self._explained_before = earlier._explained if earlier else {}
        self._saved: dict[EntryName, float] = {}
        """The noise in each forward call's inputs, which its backward uses again."""
        self._arriving: dict[str, tuple[float, float]] = {}
        """For each module, the norm and the noise of the gradient that its last backward got."""

    def judge(self, a: Call, b: Call, gaps: list[Gap]) -> Fault | None:
        if ALLOCATES.fullmatch(a.operation):
            return None
        inputs = [gap for gap in gaps if gap.a.leaf.side != "output" and gap.a.leaf.slot not in a.unread]
        outputs = [gap for gap in gaps if gap.a.leaf.side == "output" and gap.is_measured]
        if any(not gap.a.is_float for gap in outputs) and not _drops(a):
            self._may_flip |= any(gap.a.is_float and gap.differs for gap in inputs)
        if not any(gap.differs for gap in outputs or inputs):
            return None
        fresh = [gap for gap in inputs if gap.differs and not self._is_explained(gap)]
        weights = {gap.a: name for gap in fresh if (name := self._weight_name(a, b, gap)) is not None}
        strange = [gap for gap in fresh if gap.a not in weights and self._is_strange(a, gap)]
        changed = [gap for gap in fresh if gap.a in weights and self._has_changed(gap)]
        # It may move memory that nobody has written. If the values matter, the call that computes with them tells.
        moves = a.operation in MOVES and not a.name.is_module
        if moves and (strange or not all(gap.is_measured for gap in inputs)):
            return None
        data = [gap for gap in inputs if gap.a not in weights and gap not in strange]
        worst = self._worst(a, data, outputs, any(a.entry.weight_name(gap.a.leaf) is not None for gap in inputs))
        if changed and (worst or not (self._weights_drift or self._arriving)) and not strange:
            shown = worst or max(outputs or changed, key=_size)
            return Fault("weight", shown, max(changed, key=_size), weights[max(changed, key=_size).a])
        # The tools mean different things by the gradient of a tensor that a module both uses and returns.
        if strange and (worst or not outputs or a.name.direction != "backward"):
            return Fault("input", max(outputs or strange, key=_size), max(strange, key=_size))
        if worst:
            return _own_fault(a, b, worst)
        for gap in outputs:
            if gap.differs and not self._is_explained(gap):
                self._explained[_likeness(gap)] = gap.relative
                self._noise.add(gap)
                if gap.elementwise is None and _drops(a):
                    self.unseen_mask = self.unseen_mask or a
        return None

    def _is_explained(self, gap: Gap) -> bool:
        """Whether an earlier call made this very pair. Permuted, it keeps its statistics and not its distance."""
        key = _likeness(gap)
        earlier = self._explained.get(key, self._explained_before.get(key))
        return earlier is not None and gap.relative <= 2 * earlier + self._noise.floor

    def _weight_name(self, a: Call, b: Call, gap: Gap) -> str | None:
        names = [call.entry.weight_name(tensor.leaf) for call, tensor in ((a, gap.a), (b, gap.b))]
        if any(names) or a.name.direction != "forward":
            return names[0] or names[1] or None
        if module := self._calls.get(EntryName.parse(a.entry.parent or "")):
            for parameter in module.side("parameters"):
                if parameter.likeness == gap.a.likeness:
                    return module.entry.weight_name(parameter.leaf)
        is_vector = len(gap.a.shape) == 1 and gap.a.leaf.get("requires_grad") and a.operation in ("mul", "add")
        is_scale = is_vector and any(len(tensor.shape) > 1 for tensor in a.tensors)
        return "" if "" in names or is_scale else None

    def _has_changed(self, weight: Gap) -> bool:
        """No call has touched it, so a cast's one rounding is all that it may differ by."""
        if self._fails_checksum(weight):
            return True
        unit = max(self._noise.floor if self._is_mixed else rounding.FLOAT32, self.rtol)
        is_far = weight.spread > 1.1 * unit * weight.scale or weight.spread == math.inf
        return is_far or rounding.excess(weight, 1.5 * unit) > 1

    def _is_strange(self, call: Call, gap: Gap) -> bool:
        """For an input that no compared call made."""
        if self._fails_checksum(gap):
            return True
        if not gap.a.is_float or gap.a.size != gap.b.size:
            return _is_unequal(gap) and not self._has_flipped(call)
        if self.flipped or (call.entry.parent in UPDATING and self._noise.is_present):
            return False
        noise = max(self._noise.around(gap), rounding.unit(gap.a), rounding.unit(gap.b))
        kinked = call.name.direction == "backward" and self._noise.is_present
        return gap.relative > self.rtol and rounding.excess(gap, 1.5 * noise, kinked=kinked) > 1

    def _has_flipped(self, call: Call) -> bool:
        """Whether rounding explains that integers or shapes differ."""
        if self._may_flip:
            self.flipped = self.flipped or call
        return self._may_flip

    def _fails_checksum(self, gap: Gap) -> bool:
        """Checksums ask for equal bits, unless the dtypes or a tolerance rule that out."""
        return gap.same_checksum is False and not (self._is_mixed or self.rtol)

    def _worst(self, call: Call, data: list[Gap], outputs: list[Gap], has_weights: bool) -> Gap | None:
        """The output that is furthest beyond what is explained."""
        brought = max((gap.relative if gap.a.is_float else _is_unequal(gap) * 1.0 for gap in data), default=0.0)
        if self._weights_drift and has_weights:
            brought = max(brought, _DRIFT * self._noise.floor)
        arriving = math.hypot(*(gap.scale for gap in data))
        if call.name.direction == "forward":
            self._saved[call.name] = brought
        elif call.name.direction == "backward" and call.name.is_module:
            self._arriving[call.name.subject] = (arriving, brought)
        elif call.name.direction == "parameters_grad":
            largest = max(gap.scale for gap in outputs)
            arriving, brought = self._arriving.get(call.name.subject, (largest, 0.0))
        excesses = [(self._excess(call, gap, data, brought, arriving), gap) for gap in outputs if gap.differs]
        excess, worst = max(excesses, key=lambda pair: pair[0], default=(0.0, None))
        return worst if excess > 1 else None

    def _excess(self, call: Call, gap: Gap, data: list[Gap], brought: float, arriving: float) -> float:
        if self._is_explained(gap):
            return 0.0
        if self._fails_checksum(gap) and not brought:
            return 2 + gap.relative
        if not gap.a.is_float or gap.a.size != gap.b.size:
            return math.inf if _is_unequal(gap) and not self._has_flipped(call) else 0.0
        if gap.relative <= self.rtol:
            return 0.0
        is_exact = not (brought or self._is_mixed or (call.name.is_module and self._noise.is_present))
        if is_exact and call.name.direction == "forward" and _DROPS.fullmatch(call.operation):
            return gap.relative / rounding.FLOAT32 if _is_unequal(gap) else 0.0
        own = _coarsest(tensor for one in (gap, *data) for tensor in (one.a, one.b))
        noise = max(brought, own, self._noise.around(gap))
        if call.name.direction in ("forward", "debug"):
            gain = 1.0 if is_exact else rounding.gain(call)
            return rounding.excess(gap, noise * gain, natural=rounding.natural_output(call, gap.a))
        forward = self._calls.get(call.name.forward)
        natural = rounding.natural_gradient(forward, arriving, gap.a)
        # Statistics do not show what an earlier kink did to the gradient that arrives.
        kinked = self._noise.is_present and (gap.elementwise is None or rounding.has_kinks(call))
        noise = max(noise, self._saved.get(call.name.forward, 0.0))
        return rounding.excess(gap, noise * rounding.gain(forward or call), natural=natural, kinked=kinked)


def _drops(call: Call) -> bool:
    """Whether the call may have applied a dropout mask."""
    rates = [leaf.number("value") for leaf in call.arguments if "".join(leaf.path) in ("dropout_p", "dropout")]
    return call.name.direction == "forward" and bool(_DROPS.fullmatch(call.operation) or any(rates))


def _own_fault(a: Call, b: Call, gap: Gap) -> Fault:
    ours, theirs = ({leaf.slot: leaf.get("value") for leaf in call.arguments} for call in (a, b))
    other = [slot for slot in ours if slot in theirs and str(ours[slot]) != str(theirs[slot])]
    other = [slot for slot in other if not str(ours[slot]).startswith("torch.")]
    if other and a.name.subject == b.name.subject:
        return Fault("argument", gap, None, ", ".join(f"{s} is {ours[s]} in A and {theirs[s]} in B" for s in other))
    if _drops(a) or _drops(b):
        return Fault("dropout", gap)
    if _DRAWS.fullmatch(a.operation):
        return Fault("random", gap)
    return Fault("rank" if is_collective(a.name) else "call", gap)


def _is_unequal(gap: Gap) -> bool:
    """For what has to be exact, though msprobe rounds its mean and norm."""
    is_exact = gap.elementwise is not None or gap.a.likeness != gap.b.likeness
    return gap.relative > (0.0 if is_exact else 1e-6) or gap.same_checksum is False


def _coarsest(tensors: Iterable[Tensor]) -> float:
    return max(map(rounding.unit, tensors))


def _likeness(gap: Gap) -> Hashable:
    return gap.a.likeness, gap.b.likeness


def _size(gap: Gap) -> tuple[float, bool]:
    return gap.relative, gap.differs
