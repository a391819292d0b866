"""A dump does not say that autocast was on, so that is told from what a call returned."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from monitor.accuracy.calls import Call, arrays_in
from monitor.accuracy.formats import FORMATS, coarsest
from monitor.accuracy.kernels import tensors_in
from monitor.accuracy.limits import Limits
from monitor.accuracy.operators import Operator
from monitor.accuracy.running import Run, Setting, as_numpy, dtype_name

RECURRENT = ("gru", "lstm", "rnn")
"""How the names of recurrent layers and cells begin."""
_HALVES = ("bfloat16", "float16")


def recorded_setting(operator: Operator, call: Call, max_elements: int) -> Setting:
    """Autocast was on if the call does not give its dtypes without it."""
    outputs = arrays_in(call.outputs)
    dtypes = {one.dtype for one in outputs + call.inputs} & FORMATS.keys()
    if operator.keeps_dtype or not operator.is_native:
        return Setting()
    if dtypes == {"float32"} and operator.family.startswith(RECURRENT):
        return _of_recurrent(operator, call, max_elements)
    if len(dtypes) < 2 or (half := coarsest([*dtypes])) not in _HALVES:
        return Setting()
    with suppress(RuntimeError):
        results = tensors_in(Run(operator.reference, call, Setting(), Limits(max_elements)).outputs)
        if all(dtype_name(ours) == theirs.dtype for ours, theirs in zip(results, outputs, strict=False)):
            return Setting()
    return Setting(autocast=half)


def _of_recurrent(operator: Operator, call: Call, max_elements: int) -> Setting:
    """On the CPU its results stay in float32, so their values have to tell."""
    recorded, distances = arrays_in(call.outputs)[0].values, {}
    for setting in (Setting(), *(Setting(autocast=half) for half in _HALVES)):
        with suppress(RuntimeError, TypeError):  # the CPU lacks the kernel, or the dump the values
            result = Run(operator.reference, call, setting, Limits(max_elements)).outputs[0]
            distances[setting] = float(np.linalg.norm(as_numpy(result) - recorded))
    nearest = min(distances, key=distances.__getitem__, default=Setting())
    return nearest if distances and distances[nearest] * 4 < distances.get(Setting(), 0) else Setting()
