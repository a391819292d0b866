"""Judges the results of one direction of one call."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from monitor.accuracy.bound import Bound, differing, error_excess, widened
from monitor.accuracy.calls import Array
from monitor.accuracy.formats import FORMATS
from monitor.accuracy.matching import Pick
from monitor.accuracy.measures import measures
from monitor.accuracy.verdicts import Output, Status

MAX_SAMPLES = 24
_SURE_AFTER, _SURE_EXCESS = 8, 40
"""With this many samples, more would not bring such an excess down to the bound."""
_AS_FAR = 2
"""An error is as large as another's up to this factor."""

Results = dict[int, np.ndarray]
"""By the index among the entry's outputs."""


class Variant(NamedTuple):
    """Another way to compute the call, which may explain what was recorded."""

    results: Results
    status: Status
    message: str


class Lookalike(NamedTuple):
    """A formula that is mistaken for the call's."""

    results: Results
    resolution: np.ndarray
    """How far float32 arithmetic may move each element."""
    message: str


@dataclass(frozen=True)
class Trial:
    recorded: dict[int, Array]
    expected: Results
    is_exact: bool
    sample: Callable[[int], Results]
    """The reference again, with rounding errors from that seed."""
    on_cpu: Callable[[], Results]
    """What torch's CPU kernel gives in the recorded dtypes. Empty where that proves nothing."""
    excuses: Callable[[], Iterator[Variant]]
    approximates: bool = False
    """It evaluates a function such as `tanh`, for which libraries trade digits for speed."""
    lookalike: Lookalike | None = None
    picks: dict[int, Pick] = field(default_factory=dict)
    """Of a backward: which argument each gradient belongs to."""


def judge(trial: Trial) -> list[Output]:
    outputs: dict[int, Output] = {}
    bounds: dict[int, Bound] = {}
    for index, recorded in trial.recorded.items():
        actual, expected = _values(recorded), trial.expected[index]
        output = Output(index, "pass", recorded.dtype, expected.dtype.name, recorded.shape, "exact")
        if problem := _unlike(recorded, expected):
            outputs[index] = replace(output, status="error", message=problem)
            continue
        outputs[index] = replace(output, measures=measures(actual, expected, recorded.dtype))
        if trial.is_exact or recorded.dtype not in FORMATS:
            outputs[index] = _exactly(outputs[index], actual, expected)
        else:
            bounds[index] = Bound(actual, expected, recorded.dtype)
    _draw(trial, bounds)
    for index, bound in bounds.items():
        outputs[index] = _bounded(outputs[index], _values(trial.recorded[index]), trial.expected[index], bound)
        if trial.approximates and outputs[index].status == "error" and _has_four_digits(outputs[index]):
            message = f"{outputs[index].message} It is right to four digits, as a fast approximation is."
            outputs[index] = replace(outputs[index], status="warning", message=message)
    if any(output.status == "error" for output in outputs.values()):
        _excuse(trial, outputs, bounds)
    if variant := trial.lookalike:
        for index in bounds:
            if _is_nearer(trial.recorded[index], variant, index, trial.expected[index]):
                message = f"{outputs[index].message} {variant.message}".strip()
                outputs[index] = replace(outputs[index], status="error", message=message)
    return list(outputs.values())


def _values(array: Array) -> np.ndarray:
    assert array.values is not None
    return array.values


def _unlike(recorded: Array, expected: np.ndarray) -> str:
    if recorded.shape != expected.shape:
        return f"Its shape is {list(recorded.shape)}, and the reference's is {list(expected.shape)}."
    if recorded.is_inexact != (expected.dtype.kind in "fc"):
        return f"Its dtype is {recorded.dtype}, and the reference's is {expected.dtype}."
    return ""


def _draw(trial: Trial, bounds: dict[int, Bound]) -> None:
    """Only as many samples as it takes to be sure."""
    for seed in range(MAX_SAMPLES):
        ceiling = np.inf if seed < _SURE_AFTER else _SURE_EXCESS
        if seed != 1 and not (bounds := {at: one for at, one in bounds.items() if 1 < one.excess <= ceiling}):
            return
        sample = trial.sample(seed)
        for index, bound in bounds.items():
            if index in sample and sample[index].shape == trial.expected[index].shape:
                bound.add(sample[index])


def _has_four_digits(output: Output) -> bool:
    found = output.measures
    return found.get("max_relative", 1) < 1e-4 and not (found["non_finite_errors"] or found["small_value_errors"])


def _exactly(output: Output, actual: np.ndarray, expected: np.ndarray) -> Output:
    if not output.measures.get("mismatches"):
        return output
    differs = differing(actual, expected, output.dtype)
    count = f"{np.count_nonzero(differs):,} of {differs.size:,} elements differ from the exact result"
    return replace(output, status="error", message=f"{count}: {_element(int(differs.argmax()), actual, expected)}.")


def _bounded(output: Output, actual: np.ndarray, expected: np.ndarray, bound: Bound) -> Output:
    excess = bound.excess
    output = replace(output, standard="bound", measures=output.measures | {"excess": excess})
    if excess <= 1:
        return output
    at, allowed = bound.worst()
    if count := bound.outside:
        message = (
            f"{count:,} of {actual.size:,} elements are further off than rounding explains: "
            f"{_element(at, actual, expected)} ± {allowed:.2g}."
        )
    else:
        message = f"Together its elements are {excess:.1f} times as far off as rounding explains."
    scale, rms, rmse = (output.measures.get(key, 0) for key in ("scale", "rms", "rmse"))
    if actual.size > 8 and 0 < 0.9 * rmse < abs(scale - 1) * rms:
        message += f" As a whole it is {scale:.5g} times the reference."
    return replace(output, status="error" if excess > error_excess(output.dtype) else "warning", message=message)


def _element(at: int, actual: np.ndarray, expected: np.ndarray) -> str:
    place = [int(one) for one in np.unravel_index(at, actual.shape)] or "it"
    found, right = (one.ravel()[at].item() for one in (actual, expected))
    return f"{place} is {_number(found)}, not {_number(right)}"


def _number(value: complex) -> str:
    return str(value) if isinstance(value, int) else f"{value:.8g}"


def _excuse(trial: Trial, outputs: dict[int, Output], bounds: dict[int, Bound]) -> None:
    def failing(results: Results) -> list[int]:
        alike = (index for index, values in results.items() if values.shape == trial.expected[index].shape)
        return [index for index in alike if outputs[index].status == "error" and outputs[index].measures]

    def fits(index: int, values: np.ndarray) -> bool:
        if index in bounds:
            return bounds[index].around(values) <= _AS_FAR
        return not differing(_values(trial.recorded[index]), values, outputs[index].dtype).any()

    for variant in trial.excuses():
        for index in failing(variant.results):
            if fits(index, variant.results[index]):
                outputs[index] = replace(outputs[index], status=variant.status, message=variant.message)
        if not failing(trial.expected):
            return
    results = trial.on_cpu()
    for index in failing(results):
        output = outputs[index]
        if index not in bounds:
            if fits(index, results[index]):
                outputs[index] = replace(output, status="pass", message="")
        elif fits(index, results[index]) or bounds[index].beside(results[index]) <= _AS_FAR:
            message = f"{output.message} torch's own CPU kernel is as far off in {output.dtype}."
            outputs[index] = replace(output, status="warning", message=message)


def _is_nearer(recorded: Array, lookalike: Lookalike, index: int, expected: np.ndarray) -> bool:
    """Two formulas can be closer than the bound, and the way in which the elements were rounded still tells."""
    actual, expected = widened(_values(recorded)), widened(expected)
    with np.errstate(invalid="ignore"):
        slack = FORMATS[recorded.dtype].spacing(expected) / 2 + lookalike.resolution.ravel()
        misses = np.abs(actual - widened(lookalike.results[index])) > slack
        wins = (np.abs(actual - expected) > slack) & ~misses
    return bool(np.count_nonzero(wins) >= 2 + 10 * np.count_nonzero(misses))
