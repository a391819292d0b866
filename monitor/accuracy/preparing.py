"""Gets a call ready to be judged, whether its dump holds tensors or statistics."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from monitor.accuracy.calls import NO_KERNEL, Array, Call, CannotCheck, arrays_in, mapped
from monitor.accuracy.devices import run_on_device
from monitor.accuracy.generate import with_gradients, with_inputs
from monitor.accuracy.operators import operator_of
from monitor.accuracy.options import Options, too_large
from monitor.accuracy.trials import Trials


def prepare(call: Call, options: Options) -> tuple[Trials, bool]:
    """And whether its inputs were generated."""
    operator = operator_of(call)
    results = arrays_in(call.outputs)
    if (count := sum(one.size for one in call.inputs + results)) > options.max_elements:
        raise too_large(count, options.max_elements)
    if call.framework != "pytorch" and not any(one.requires_grad for one in call.inputs):
        call = _with_gradients_asked(call)
    if all(one.values is not None for one in call.inputs + results[:1]):
        return Trials(operator, call, options, trusts_cpu=True), False
    if call.framework == "pytorch" and operator.kernel is None:
        raise CannotCheck(NO_KERNEL)
    call = with_inputs(call, options.seed)
    # The reference runs first, so that nothing random or too large reaches the device.
    first = Trials(operator, call, options, trusts_cpu=False)
    call = with_gradients(call, first.shapes, options.seed)
    if call.framework == "pytorch":
        setting = replace(first.recorded_setting, device=options.device)
        call = run_on_device(operator, call, setting)
    else:
        from monitor.accuracy.mindspore_device import run_with_mindspore

        call = run_with_mindspore(call, options.device)
    return Trials(operator, call, options, trusts_cpu=options.device != "cpu"), True


def _with_gradients_asked(call: Call) -> Call:
    """msprobe's MindSpore dumps do not say which tensors need a gradient."""
    shapes = {result.shape for one in call.backwards for result in one.results if result}

    def asked(value: Any) -> Any:
        return replace(value, requires_grad=value.shape in shapes) if isinstance(value, Array) else value

    args, kwargs = mapped((call.args, call.kwargs), asked)
    return replace(call, args=args, kwargs=kwargs)
