"""Makes up tensors that fit recorded statistics."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from monitor.accuracy.calls import Array, Call, CannotCheck, arrays_in, leaves_in, mapped
from monitor.accuracy.formats import FORMATS, INTEGERS

_TAKES_CLASSES = ("cross_entropy", "nll_loss")


def with_inputs(call: Call, seed: int) -> Call:
    """With values for each argument."""
    random = _random(seed, call.name)
    takes_classes = any(word in call.label for word in _TAKES_CLASSES)

    def filled(value: Any) -> Any:
        if not isinstance(value, Array) or value.values is not None:
            return value
        values, low = generated(value, random), value.statistics.low
        if takes_classes and not value.is_inexact and low is not None and low < 0:
            values = np.where(values < 0, low, values).astype(values.dtype)  # the only negative class is ignored
        if "grouped_mm" in call.label and not value.is_inexact and value.size:  # where each group ends
            values = np.append(np.sort(values)[:-1], value.statistics.high or 0).astype(values.dtype)
        return replace(value, values=values)

    args, kwargs = mapped((call.args, call.kwargs), filled)
    return replace(call, args=args, kwargs=kwargs)


def with_gradients(call: Call, shapes: Sequence[tuple[int, ...] | None], seed: int) -> Call:
    """With values for each gradient that arrives. `shapes` are its results', which may hang on its inputs' values."""
    outputs = list(leaves_in(call.outputs))
    for at, shape in enumerate(shapes[: len(outputs)]):
        if shape is not None and isinstance(outputs[at], Array):
            outputs[at] = replace(outputs[at], shape=shape)
    backwards = []
    for backward in call.backwards:
        random, pairs = _random(seed, backward.name), zip(backward.given, arrays_in(outputs), strict=False)
        shaped = [one and replace(one, shape=output.shape) for one, output in pairs]
        backwards.append(
            replace(backward, given=[one and replace(one, values=generated(one, random)) for one in shaped])
        )
    return replace(call, outputs=outputs, backwards=backwards)


def _random(seed: int, name: str) -> np.random.Generator:
    """The same for an entry on every machine, whichever others are checked."""
    return np.random.default_rng([seed, zlib.crc32(name.encode(errors="replace"))])


def generated(array: Array, random: np.random.Generator) -> np.ndarray:
    low, high, _, _ = array.statistics
    if array.dtype in INTEGERS:
        least, most = (0, 1) if array.dtype == "bool" else (np.iinfo(array.dtype).min, np.iinfo(array.dtype).max)
        first, last = sorted(min(max(int(_finite(one, other)), least), most) for one, other in ((low, 0), (high, 1)))
        return np.asarray(random.integers(first, last, array.shape, np.dtype(array.dtype), endpoint=True))
    if array.dtype not in FORMATS:
        raise CannotCheck(f"The dtype {array.dtype[:60]} is not supported.")
    values = FORMATS[array.dtype].rounded(_reals(array, random)).reshape(array.shape)
    if "complex" in array.dtype:  # the statistics are those of the modulus
        return np.asarray(values * np.exp(2j * np.pi * random.random(array.shape)), array.dtype)
    return np.asarray(values, np.float64 if array.dtype == "float64" else np.float32)


def _finite(value: float | None, otherwise: float) -> float:
    return value if value is not None and math.isfinite(value) else otherwise


def _reals(array: Array, random: np.random.Generator) -> np.ndarray:
    """Normal with the recorded mean and spread, within the recorded range, of which both ends occur."""
    given, count = array.statistics, array.size
    high = _finite(given.high, max(_finite(given.low, 0), 0) + 3)
    low = min(_finite(given.low, high - 6), high)
    scale = max(abs(low), abs(high)) or 1.0
    start, end = low / scale, high / scale
    mean = min(max(_finite(given.mean, (start + end) / 2 * scale) / scale, start), end)
    root_mean_square = min(_finite(given.norm, math.inf) / scale / math.sqrt(max(count, 1)), 2)
    widest = (end - mean) * (mean - start)
    variance = max(root_mean_square**2 - mean**2, widest * 1e-4) if root_mean_square < 2 else widest / 9
    if variance >= 0.99 * widest > 0:  # only a tensor of two values, such as a mask, spreads that far
        values = np.where(random.random(count) < (mean - start) / (end - start), high, low)
    else:
        values = random.normal(mean, math.sqrt(variance), count)
        # Folded, since clipping would pile up a value that the tensor hardly held, such as a variance of 0.
        values = (end - np.abs(end - start - np.abs(values - start))).clip(start, end) * scale
    if count > 1:
        values[random.choice(count, 2, replace=False)] = low, high
    return values
