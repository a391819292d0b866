"""Runs a call whose inputs were made up on the device under test, which gives the results that its dump lacks."""

from __future__ import annotations

import importlib
from contextlib import suppress
from dataclasses import replace

import torch

from monitor.accuracy.calls import Array, Backward, Call, CannotCheck, first_line
from monitor.accuracy.matching import given_by_output
from monitor.accuracy.operators import Operator
from monitor.accuracy.running import Run, Setting, as_array
from monitor.messages import InputError


def check_device(device: str) -> None:
    if device.startswith("npu"):
        with suppress(ImportError):
            importlib.import_module("torch_npu")
    try:
        torch.zeros(1, device=device).cpu()
    except Exception as error:  # each backend has its own
        fix = "Name another with --device."
        raise InputError(f"The device {device!r} cannot be used: {first_line(error)}. {fix}") from error


def run_on_device(operator: Operator, call: Call, setting: Setting) -> Call:
    assert operator.kernel
    try:
        run = Run(operator.kernel, call, setting, with_graph=bool(call.backwards))
        backwards = [_backward(run, call, one) for one in call.backwards]
        return replace(call, outputs=[as_array(one) for one in run.outputs], backwards=backwards)
    except RuntimeError as error:
        raise CannotCheck(f"It does not run on {setting.device}: {first_line(error)}.") from error


def _backward(run: Run, call: Call, backward: Backward) -> Backward:
    results: list[Array | None] = []
    with suppress(CannotCheck):  # which judging it will tell
        results = [as_array(one) for one in run.gradients(given_by_output(call, backward))[: len(run.leaves)]]
    return replace(backward, results=results, order="arguments")
