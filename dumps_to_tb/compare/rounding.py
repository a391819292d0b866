"""How much of a difference rounding explains.

`noise` is the relative error that a call's inputs and dtype bring. The call may multiply it by a few, by more where it
is ill-conditioned, and an output that is small by cancellation is held against the size that it would have had.
The factors come from float32 against bfloat16 runs of transformers, MLPs and convolutional networks.
"""

from __future__ import annotations

import math
import re
from collections import deque
from statistics import median

from dumps_to_tb.compare.calls import Call, Tensor
from dumps_to_tb.compare.measures import MASKED, Gap
from monitor.diagnosis.origin_calls import LOGARITHMS

FLOAT32 = 4e-6
"""Far above its last bit, since kernels sum in different orders."""

_UNITS = {"bfloat16": 2.0**-8, "float16": 2.0**-11, "complex32": 2.0**-11}
_FLOAT8 = 2.0**-3
_LEAST_NORMAL_HALF = 2.0**-14
"""Below it, float16 rounds to fixed steps. Unscaled gradients are that small."""
_SPREAD = 6.0
_EXTREMES = 10.0
"""More than `_SPREAD`, since each extreme is a single element."""
_BULK = 2.5
_ACROSS_ZERO = 10.0
_MEMORY = 32

_CANCELS = re.compile(r"add|sub|sum|nansum|cumsum|relu6?|clamp.*|threshold|lerp|addc(mul|div)|remainder|mod|frac")
_STEEP = re.compile(r"cos|sin|tan|exp2?|expm1|polar|pow|.*softmax|logsumexp|.*(rotary|attention|attn).*")
_NORMALISES = re.compile(r".*norm(\dd|alize)?")
_KINKED = re.compile(r".*(relu6?|pool.*|max|min|l1loss|hinge.*|hard.*)|abs|clamp.*|threshold|maximum|minimum|selu|topk")
_SCALES = re.compile(r"linear|(add|b|badd)?mm|matmul|conv.*|mul|div|einsum")


def unit(tensor: Tensor) -> float:
    return _FLOAT8 if "float8" in tensor.dtype else _UNITS.get(tensor.dtype, FLOAT32)


class Noise:
    """The differences that were explained of late. A tensor of unknown origin was made from those."""

    def __init__(self, floor: float) -> None:
        self.floor = floor
        self._recent: deque[tuple[float, float]] = deque(maxlen=_MEMORY)

    @property
    def is_present(self) -> bool:
        return bool(self._recent)

    def add(self, gap: Gap) -> None:
        if gap.a.is_float and 0 < gap.relative < math.inf:
            self.floor = max(self.floor, unit(gap.a), unit(gap.b))
            if len(gap.a.shape) > 1:  # a bias's gradient may be all noise, and feeds nothing
                self._recent.append((gap.relative, gap.relative * gap.scale / math.sqrt(gap.a.size or 1)))

    def around(self, gap: Gap) -> float:
        """A large relative error reaches this tensor only as far as it is large beside its values, too."""
        rms = gap.scale / math.sqrt(gap.a.size or 1)
        if not (self._recent and rms):
            return self.floor
        reaching = max(min(relative, error / rms) for relative, error in self._recent)
        return max(self.floor, reaching, median(relative for relative, _ in self._recent))


def excess(gap: Gap, noise: float, *, natural: float = 0.0, kinked: bool = False) -> float:
    """Above 1 where the gap is more than the noise explains. `natural` is the least norm to hold it against."""
    if not (gap.bulk or gap.spread) or noise == math.inf:
        return 0.0
    size = gap.a.size or 1
    is_half = "float16" in (gap.a.dtype, gap.b.dtype)
    scale = max(gap.scale, natural, _LEAST_NORMAL_HALF * math.sqrt(size) * is_half)
    if not scale:
        return math.inf
    # At a kink, such as ReLU's, a share `noise` of the elements takes the other branch, and is wholly wrong.
    flips = 3 * math.sqrt(noise) + min(noise * size, 2 / math.sqrt(size))
    spread = max(noise * (_SPREAD if gap.elementwise else _EXTREMES), flips if kinked else 0.0)
    # Errors cancel in a norm only among the elements that carry it, and a trained model has a few huge ones.
    largest = max(abs(gap.a.high or 0.0), abs(gap.a.low or 0.0))
    carrying = min(math.sqrt(size), max(1.0, 2.5 * gap.scale / largest)) if 0 < largest < -MASKED else math.sqrt(size)
    bulk = noise * _BULK + spread / carrying
    if gap.elementwise is None and gap.a.dtype != "float64":
        bulk += size * 2.0**-33  # msprobe sums in float32
    return max(gap.spread / spread, gap.bulk / bulk) / scale


def gain(call: Call) -> float:
    """By how much more than most this call multiplies a relative error."""
    inputs = [tensor for tensor in call.side("input") if tensor.high is not None and math.isfinite(tensor.high)]
    if _STEEP.fullmatch(call.operation):
        is_rotary = "rotary" in call.operation
        return max([1.0, *(abs(tensor.high or 0) / 4 for tensor in inputs if tensor.is_float or is_rotary)])
    if call.operation in ("div", "addcdiv", "reciprocal") and len(inputs) > (call.operation != "reciprocal"):
        divisor = inputs[-1]  # its small elements decide, and its norm says nothing of those
        return max(1.0, divisor.rms / divisor.low) if divisor.low and divisor.low > 0 else _ACROSS_ZERO
    if _NORMALISES.fullmatch(call.operation) and inputs and inputs[0].rms:
        share = min(abs(inputs[0].mean or 0.0) / inputs[0].rms, 0.9999)
        return (3.0 if "batch" in call.operation else 1.0) / math.sqrt(1 - share * share)
    return 1.0


def has_kinks(call: Call) -> bool:
    """Whether its backward may. A module can hold anything, unless its class says that it is one smooth call."""
    smooth = _SCALES.fullmatch(call.operation) or _NORMALISES.fullmatch(call.operation)
    return not smooth if call.name.is_module else bool(_KINKED.fullmatch(call.operation))


def natural_output(call: Call, output: Tensor) -> float:
    """The norm that a forward call's output would have if nothing cancelled."""
    inputs = [tensor for tensor in call.side("input") if tensor.is_float and (tensor.low or 0) > MASKED]
    rms, root = max((tensor.rms for tensor in inputs), default=0.0), math.sqrt(output.size or 1)
    if call.operation.endswith("sum"):
        return rms * math.sqrt(max((tensor.size for tensor in inputs), default=0))
    if call.operation in LOGARITHMS:
        return root
    return rms * root * (0.5 if _CANCELS.fullmatch(call.operation) else 0.3 / (output.size or 1))


def natural_gradient(forward: Call | None, arriving: float, gradient: Tensor) -> float:
    """The same for a gradient, from the norm of those that arrive and from how the forward call scaled values."""
    if len(gradient.shape) < 2:
        return arriving
    outputs = forward.side("output") if forward else []
    sources = [t for t in forward.tensors if t.leaf.side != "output" and t.size == gradient.size] if forward else []
    if not (forward and outputs and sources and sources[0].rms):
        return arriving / 4
    ratio = outputs[0].rms / max(source.rms for source in sources)
    if _NORMALISES.fullmatch(forward.operation):
        return arriving * ratio
    ratio = ratio if _SCALES.fullmatch(forward.operation) else min(ratio, 1.0)
    return arriving * ratio * min(1.0, math.sqrt(outputs[0].size / (gradient.size or 1))) / 2
