"""Writes a script that runs one failing call again. It needs NumPy and the framework, and nothing of ours.

What comes from the dump enters the script through `repr` alone.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from monitor.accuracy.bound import DEVIATIONS, TYPICAL_DEVIATIONS, Bound, error_excess
from monitor.accuracy.calls import Array, Call, CannotCheck, Symbol
from monitor.accuracy.formats import FORMATS
from monitor.accuracy.judge import MAX_SAMPLES, Trial
from monitor.accuracy.matching import given_by_output
from monitor.accuracy.mindspore_device import NAMESPACES
from monitor.accuracy.operators import indexes_by_list, torch_path
from monitor.accuracy.running import placed
from monitor.accuracy.trials import Trials
from monitor.accuracy.verdicts import Verdict

_SCRIPT = Template('''\
"""Runs one call again, and holds it against its reference. Usage: python <this file> [DEVICE]

Exits with 1 if it is wrong on that device. Its tensors are in the .npz file of the same name.
"""

import sys
from pathlib import Path

import numpy as np
$framework

CALL = $name
FOUND = $message
DEVICE = sys.argv[1] if len(sys.argv) > 1 else $device
DATA = np.load(Path(__file__).with_suffix(".npz"))


def flat(value):
    return [one for item in value for one in flat(item)] if isinstance(value, (tuple, list)) else [value]


def is_wrong(index, label, values):
    expected, allowed, usual = (DATA[f"{key}{index}"] for key in ("expected", "allowed", "usual"))
    with np.errstate(all="ignore"):
        values = values.reshape(expected.shape)
        same = (values == expected) | ((values != values) & (expected != expected))
        error = np.where(same, 0, np.nan_to_num(np.abs(1.0 * values - expected), nan=np.inf))
        outside = np.count_nonzero(error > $excess * allowed)
        typical = np.sqrt(np.mean(np.where(same, 0, error / usual) ** 2))
    print(f"output {index}, {label}: largest error {error.max():.3g}; {outside} of {error.size} elements are outside")
    return outside > 0 or typical > $excess * ($typical + $deviations / error.size**0.5)


$helpers

inputs = [
$inputs]


def run(*x):
    return flat($call)


$results
print(CALL, FOUND, sep="\\n")
wrong = False
for index, values in results.items():
    is_wrong(index, "as recorded", DATA[f"recorded{index}"])
    wrong |= is_wrong(index, f"on {DEVICE}", values)
print(f"It is {'wrong' if wrong else 'right'} on {DEVICE}.")
sys.exit(int(wrong))
''')

_TORCH = Template("""\
if DEVICE.startswith("npu"):
    import torch_npu  # noqa: F401


def tensor(key, dtype, requires_grad=False):
    return torch.from_numpy(DATA[key]).to(getattr(torch, dtype)).to(DEVICE).requires_grad_(requires_grad)


def array(value):
    value = torch.as_tensor(value).detach().cpu()
    return (value.double() if value.is_floating_point() else value).numpy()


def forward():
    copies = [one.clone() for one in inputs]
    with $autocast:
        outputs = run(*copies)
    return copies if outputs[0] is None else outputs


def backward(given):
    outputs = forward()
    pairs = [(outputs[at], one.reshape(outputs[at].shape)) for at, one in given.items() if outputs[at].requires_grad]
    torch.autograd.backward(*zip(*pairs))
    return [one.grad for one in inputs]
""")

_MINDSPORE = Template("""\
mindspore.set_device({"cpu": "CPU", "gpu": "GPU", "cuda": "GPU"}.get(DEVICE.lower().split(":")[0], "Ascend"))


def tensor(key, dtype, requires_grad=False):
    return mindspore.Tensor(DATA[key], getattr(mindspore, "bool_" if dtype == "bool" else dtype))


def array(value):
    return (value.float() if value.dtype == mindspore.bfloat16 else value).asnumpy()


def forward():
    return run(*inputs)


def backward(given):
    def weighted(*x):
        outputs = run(*x)
        return sum((outputs[at] * one).sum().float() for at, one in given.items())

    return flat(mindspore.grad(weighted, tuple(range(len(inputs))))(*inputs))
""")


def write_script(directory: Path, trials: Trials, trial: Trial, verdict: Verdict, device: str) -> Path:
    call, is_torch = trials.call, trials.call.framework == "pytorch"
    data = {f"input{at}": one.values for at, one in enumerate(call.inputs)} | dict(_judged(trial))
    backward = next((one for one in call.backwards if one.name == verdict.name), None)
    if backward:
        given = {at: one for at, one in enumerate(given_by_output(call, backward)) if one}
        data |= {f"given{at}": one.values for at, one in given.items()}
        made = ", ".join(f"{at}: tensor('given{at}', {one.dtype!r})" for at, one in given.items())
        picked = ", ".join(f"{slot}: {_picked(call, *pick)}" for slot, pick in trial.picks.items())
        results = f"gradients = backward({{{made}}})\nresults = {{{picked}}}"
    else:
        results = f"outputs = forward()\nresults = {{index: array(outputs[index]) for index in {list(trial.recorded)}}}"
    narrow = trials.recorded_setting.autocast
    autocast = f"torch.autocast(torch.device(DEVICE).type, torch.{narrow})" if narrow else "torch.enable_grad()"
    text = _SCRIPT.substitute(
        framework="import torch" if is_torch else "import mindspore\nimport mindspore.mint.nn.functional",
        name=ascii(verdict.name),
        message=ascii(verdict.message),
        device=ascii(device),
        excess=min((error_excess(one.dtype) for one in trial.recorded.values() if one.dtype in FORMATS), default=1),
        typical=TYPICAL_DEVIATIONS,
        deviations=DEVIATIONS,
        helpers=(_TORCH if is_torch else _MINDSPORE).substitute(autocast=autocast),
        inputs="".join(
            f"    tensor('input{at}', {one.dtype!r}, {bool(backward) and one.requires_grad and one.is_inexact}),\n"
            for at, one in enumerate(call.inputs)
        ),
        call=_call_text(call),
        results=results,
    )
    name = "".join(char if char.isascii() and char.isalnum() else "_" for char in verdict.name)[:200]
    path = directory / f"step{verdict.step}_rank{verdict.rank}_{name}.py"
    directory.mkdir(parents=True, exist_ok=True)
    np.savez(path.with_suffix(".npz"), **data)  # type: ignore[arg-type]
    path.write_text(text, encoding="utf-8")
    return path


def _judged(trial: Trial) -> Iterator[tuple[str, Any]]:
    bounds = {
        index: Bound(trial.expected[index], trial.expected[index], one.dtype)
        for index, one in trial.recorded.items()
        if one.dtype in FORMATS and not trial.is_exact
    }
    for sample in map(trial.sample, range(MAX_SAMPLES if bounds else 0)):
        for index, bound in bounds.items():
            bound.add(sample[index])
    for index, recorded in trial.recorded.items():
        expected = trial.expected[index]
        if recorded.shape != expected.shape:
            raise CannotCheck("its shape is wrong")
        if index in bounds:
            allowed, usual = (one.reshape(expected.shape) for one in bounds[index].limits())
        else:
            allowed = usual = np.zeros(())
            expected = FORMATS[recorded.dtype].rounded(expected) if recorded.dtype in FORMATS else expected
        named = {"recorded": recorded.values, "expected": expected, "allowed": allowed, "usual": usual}
        yield from ((f"{key}{index}", values) for key, values in named.items())


def _picked(call: Call, numbers: tuple[int, ...], transposed: bool) -> str:
    if max(numbers) >= len(call.inputs):
        raise CannotCheck("its gradient is that of a step inside the call")
    return f"array({' + '.join(f'gradients[{number}]' for number in numbers)}){'.T' * transposed}"


def _call_text(call: Call) -> str:
    prefix, _, name = call.label.rpartition(".")
    package = "torch" if call.framework == "pytorch" else "mindspore"
    if package == "mindspore":
        function = f"getattr({NAMESPACES.get(prefix, 'mindspore.ops')}, {name!a})"
    else:
        try:
            function = torch_path(prefix, name)
        except CannotCheck:  # it has a reference that is not torch's own
            function = f"getattr(getattr(torch.ops, {'npu' if prefix == 'NPU' else prefix!a}), {name!a})"
    (args, kwargs), numbers = placed(call), count()

    def written(value: Any) -> str:
        if isinstance(value, Array):
            return f"x[{next(numbers)}]"
        if isinstance(value, Symbol):
            return "DEVICE" if value.kind == "device" else f"getattr({package}, {value.name!a})"
        if isinstance(value, list):
            return f"({''.join(f'{written(item)}, ' for item in value)})"
        if isinstance(value, dict):
            return f"{{{', '.join(f'{key!a}: {written(item)}' for key, item in value.items())}}}"
        return f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else ascii(value)

    texts = list(map(written, args))
    if indexes_by_list(call):
        texts[1] = f"list({texts[1]})"
    positional, keywords = ", ".join(texts), f"**{written(kwargs)}" if kwargs else ""
    if package == "mindspore" and prefix.startswith("Primitive"):  # a class, and the keywords are its attributes
        return f"{function}({keywords})({positional})"
    return f"{function}({', '.join(filter(None, (positional, keywords)))})"
