"""Runs a call's reference, and sets what was recorded against it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monitor.accuracy import kernels, known, ties
from monitor.accuracy.autocast import RECURRENT, recorded_setting
from monitor.accuracy.calls import Array, Backward, Call, CannotCheck, arrays_in, leaves_in, mapped
from monitor.accuracy.formats import FORMATS, SINGLE, TF32, coarsest
from monitor.accuracy.judge import Lookalike, Results, Trial, Variant
from monitor.accuracy.limits import Limits
from monitor.accuracy.matching import OF_A_BASE, given_by_output, is_rearranged, match
from monitor.accuracy.operators import Operator
from monitor.accuracy.options import Options
from monitor.accuracy.rounding import Arithmetic, Rounding, ShortOperands
from monitor.accuracy.running import Run, Setting, as_numpy

Mode = AbstractContextManager[Any]
Compute = Callable[[Call, Setting, Mode], Results]

_TF32 = "It is right for operands rounded to TF32 or HF32, and not for float32. --tf32 allows that."
_GELU_PREFIXES = ("Functional.", "Aten.", "MintFunctional.")
_PROMOTING = ("add", "sub", "mul", "div", "truediv", "softmax", "log_softmax", "sum", "mean")
"""Given dtypes that differ, they compute in that of their result."""


class Trials:
    def __init__(self, operator: Operator, call: Call, options: Options, *, trusts_cpu: bool) -> None:
        self._operator, self.call, self._options, self._trusts_cpu = operator, call, options, trusts_cpu
        self.recorded_setting = recorded_setting(operator, call, options.max_elements)
        results = [output.dtype for output in arrays_in(call.outputs)]
        others = [self.recorded_setting.autocast or "", *(one.dtype for one in call.inputs)]
        storage = FORMATS.get(coarsest(results if operator.family in _PROMOTING else results + others) or "", SINGLE)
        first, autocast = coarsest(results[:1]), self.recorded_setting.autocast
        wide = "float32" if FORMATS.get(first or "", SINGLE).digits < SINGLE.digits else "float64"
        self._setting = Setting() if operator.keeps_dtype else Setting(wide, autocast if autocast == first else None)
        # A recurrent cell returns float32 under autocast, which rounds only for the products inside it.
        is_cast_inside = autocast != first and operator.family.startswith(RECURRENT)
        operands = FORMATS[autocast] if autocast and is_cast_inside else TF32 if options.tf32 else None
        self._arithmetic = Arithmetic(storage, operands)
        self._limits = Limits(options.max_elements)
        self._chose_otherwise = False
        with torch.random.fork_rng(devices=[]):
            state = torch.get_rng_state()
            self._run = Run(operator.reference, call, self._setting, self._limits, with_graph=bool(call.backwards))
            if not torch.equal(state, torch.get_rng_state()):
                raise CannotCheck(known.RANDOM)

    @property
    def shapes(self) -> list[tuple[int, ...] | None]:
        """Of the reference's results."""
        return [tuple(one.shape) if isinstance(one, Tensor) else None for one in self._run.outputs]

    def forward(self) -> Trial:
        outputs = dict(enumerate(map(_as_array, leaves_in(self.call.outputs))))
        expected = _results(self._run.outputs)
        recorded = {at: one for at, one in outputs.items() if at in expected and one and one.values is not None}
        if not recorded:
            raise CannotCheck("The dump lacks its results.")
        if not self._operator.is_native and any(one.shape != expected[at].shape for at, one in recorded.items()):
            self._refuse_other_meaning()
        if self._operator.family in known.CHOOSING:
            recorded = self._with_ties_broken_alike(recorded, expected)

        def compute(call: Call, setting: Setting, mode: Mode) -> Results:
            run = Run(self._operator.reference, call, setting, mode, with_graph=bool(call.backwards))
            return {at: values for at, values in _results(run.outputs).items() if at in recorded}

        ran = self._limits.kernels
        last = max((at for at, one in enumerate(ran) if kernels.kind_of(one) is not kernels.Kind.EXACT), default=None)
        trial = self._trial(recorded, {at: expected[at] for at in recorded}, compute, ran, last)
        return replace(trial, lookalike=self._other_gelu(compute, next(iter(self.call.inputs), None)))

    def backward(self, backward: Backward, *, from_recorded: bool = False) -> Trial:
        """With `from_recorded`, it starts from the results that the forward really returned."""

        def gradients_of(run: Run, mode: Mode) -> list[np.ndarray | None]:
            if from_recorded:
                run.overwrite(list(leaves_in(self.call.outputs)))
            return _arrays(run.gradients(given, mode, are_totals=are_totals))

        are_totals = backward.order == "composite" and self._operator.is_native
        given, limits = given_by_output(self.call, backward), Limits(self._options.max_elements)
        if self._operator.family in known.CHOOSING:
            self.forward()
        if self._chose_otherwise:
            raise CannotCheck("Among equal elements it chose others than the reference, so its gradients differ.")
        if any(one is not None and one.values is None for one in backward.results) or not any(backward.results):
            raise CannotCheck("The dump lacks the gradients that it computed.")
        run = Run(self._operator.reference, self.call, self._setting, with_graph=True) if from_recorded else self._run
        gradients = gradients_of(run, limits)
        picks = match(self.call, backward, gradients, run.node_order())
        recorded = {slot: one for slot, one in enumerate(backward.results) if one and slot in picks}

        def picked(values: list[np.ndarray | None]) -> Results:
            return {slot: picks[slot].of(values).reshape(one.shape) for slot, one in recorded.items()}

        def compute(call: Call, setting: Setting, mode: Mode) -> Results:
            return picked(gradients_of(Run(self._operator.reference, call, setting, mode, with_graph=True), mode))

        expected = picked(gradients)
        if self._is_in_place() and any(is_rearranged(one, expected[slot]) for slot, one in recorded.items()):
            raise CannotCheck(OF_A_BASE)
        trial = self._trial(recorded, expected, compute, limits.kernels, None)
        is_exact = trial.is_exact and all(len(pick.numbers) == 1 for pick in picks.values())
        return replace(trial, picks=picks, is_exact=is_exact, lookalike=self._other_gelu(compute, given[0]))

    def _trial(
        self, recorded: dict[int, Array], expected: Results, compute: Compute, ran: list[Any], last: int | None
    ) -> Trial:
        call, setting = self.call, self._setting

        def on_cpu() -> Results:
            with suppress(RuntimeError, ValueError, IndexError):  # the CPU has no kernel for the dtype
                if self._operator.is_native and self._trusts_cpu:
                    return compute(call, self.recorded_setting, nullcontext())
            return {}

        def excuses() -> Iterator[Variant]:
            args, kwargs = mapped((call.args, call.kwargs), self._in_storage)
            if any(type(one) is float for one in leaves_in((args, kwargs))):
                yield Variant(compute(replace(call, args=args, kwargs=kwargs), setting, nullcontext()), "pass", "")
            if self._arithmetic.storage is SINGLE and any(map(kernels.multiplies_matrices, ran)):
                for way in ShortOperands.WAYS:
                    yield Variant(compute(call, setting, ShortOperands(*way)), "warning", _TF32)

        return Trial(
            recorded,
            expected,
            all(kernels.kind_of(one) is kernels.Kind.EXACT for one in ran),
            lambda seed: compute(call, setting, Rounding(self._arithmetic, seed, last)),
            on_cpu,
            excuses,
            any(map(kernels.is_approximated, ran)) and not any(map(kernels.multiplies_matrices, ran)),
        )

    def _is_in_place(self) -> bool:
        return self._operator.is_in_place or any(one._schema.is_mutable for one in self._limits.kernels[-1:])

    def _in_storage(self, value: Any) -> Any:
        """A kernel may round a constant to its tensors' dtype, which moves a threshold."""
        return float(self._arithmetic.storage.rounded(np.asarray(value))) if type(value) is float else value

    def _other_gelu(self, compute: Compute, scale: Array | None) -> Lookalike | None:
        call = self.call
        if (
            self._operator.family != "gelu"
            or len(call.args) > 1
            or not (scale and call.label.startswith(_GELU_PREFIXES))
        ):
            return None
        other = "none" if call.kwargs.get("approximate") == "tanh" else "tanh"
        results = compute(replace(call, kwargs=call.kwargs | {"approximate": other}), self._setting, nullcontext())
        return Lookalike(
            results,
            np.abs(np.asarray(scale.values)) * 16 * SINGLE.roundoff,
            f"It computes the other GELU, that of approximate={other!r}.",
        )

    def _refuse_other_meaning(self) -> None:
        if self.call.framework != "pytorch" and not self.call.label.startswith("Mint"):
            raise CannotCheck("With these arguments it means something else in MindSpore than in torch.")

    def _with_ties_broken_alike(self, recorded: dict[int, Array], expected: Results) -> dict[int, Array]:
        source, axis, changed = self.call.inputs[0].values, ties.unordered_axis(self.call), dict(recorded)
        for at, one in recorded.items():
            if one.values is None or source is None or one.shape != expected[at].shape:
                continue
            if np.array_equal(one.values, expected[at]):
                continue
            is_position = not one.is_inexact and (at > 0 or self._operator.family.startswith("arg"))
            if (
                ties.choose_alike(source, one.values, expected[at], axis)
                if is_position
                else (axis is not None and np.array_equal(np.sort(one.values, axis), np.sort(expected[at], axis)))
            ):
                changed[at], self._chose_otherwise = replace(one, values=expected[at]), True
        return changed


def _as_array(value: Any) -> Array | None:
    """A Python number counts as a result too."""
    if type(value) in (bool, int):
        return Array("bool" if type(value) is bool else "int64", (), np.asarray(value))
    return value if isinstance(value, Array) else None


def _results(outputs: list[Any]) -> Results:
    return {
        at: as_numpy(one) if isinstance(one, Tensor) else np.asarray(one)
        for at, one in enumerate(outputs)
        if isinstance(one, Tensor | int)
    }


def _arrays(tensors: list[Tensor | None]) -> list[np.ndarray | None]:
    return [None if one is None else as_numpy(one) for one in tensors]
