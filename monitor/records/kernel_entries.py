"""Turns the kernels of one step into a dump's entries, `Kernel.<type>.<n>.forward`."""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from monitor.messages import InputError
from monitor.records.kernel_dump import Kernel, KernelTensor, read_kernels
from monitor.records.tensor_file import read_tensor

Keep = Callable[[str, Path, np.ndarray], str | None]
"""Given the stem of its name, its file and its elements, stores a tensor in the dump and returns the name."""

_AROUND_THE_MODEL = ("network", "_network", "_backbone")
"""What MindSpore's training cells call the cell that they hold."""


class KernelEntry(NamedTuple):
    name: str
    text: str | None
    """None for a cell, which is only in the tree."""
    parent: str | None
    frames: Sequence[str] | None


def kernel_entries(
    directories: Sequence[Path], keep: Keep, damage: list[str], *, number: Callable[[str], int], checksums: bool
) -> Iterator[KernelEntry]:
    """`number` counts the kernels of each type."""
    cells: set[str] = set()
    stacks: dict[tuple[str, ...], tuple[str, ...]] = {}
    for kernel in read_kernels(directories, damage):
        name, parent = f"Kernel.{kernel.kind}.{number(kernel.kind)}.forward", None
        for cell in _cells_around(kernel):
            if cell not in cells and cell != "optimizer":
                cells.add(cell)
                yield KernelEntry(cell, None, parent, None)
            parent = cell
        content: dict[str, Any] = {"input_args": [], "input_kwargs": {}, "output": [], "kernel": kernel.name}
        for (side, slot), tensor in sorted(kernel.tensors.items()):
            values = content["input_args" if side == "input" else "output"]
            values += [None] * (slot - len(values))
            values.append(_described(tensor, f"{name}.{side}.{slot}", keep, damage, checksums))
        # Readers know a call that a backward makes by this word among its frames.
        function = "backward" if _is_backward(kernel) else "construct"
        frames = tuple(f"File {file}, line {line}, in {function}, \n {text}" for file, line, text in kernel.lines)
        yield KernelEntry(name, json.dumps(content), parent, stacks.setdefault(frames, frames))


def _is_backward(kernel: Kernel) -> bool:
    return kernel.name.startswith("Gradients")


def _cells_around(kernel: Kernel) -> Iterator[str]:
    """Outermost first. A scope is `<attribute>-<class>` for each."""
    path: list[str] = []
    for scope in kernel.name.split("/")[:-1]:
        attribute, _, kind = scope.rpartition("-")
        if attribute == "optimizer":
            yield attribute
            return
        if attribute and (path or attribute not in _AROUND_THE_MODEL):
            path.append(attribute)
            yield f"Cell.{'.'.join(path)}.{kind}.{'backward' if _is_backward(kernel) else 'forward'}.0"


def _described(tensor: KernelTensor, stem: str, keep: Keep, damage: list[str], checksums: bool) -> Any:
    head = {"type": "mindspore.Tensor", "dtype": tensor.dtype}
    if tensor.file is None:
        return head | tensor.numbers
    try:
        array = read_tensor(tensor.file)
    except InputError as error:
        damage.append(str(error))
        return None
    is_widened = tensor.dtype.lower() in ("bfloat16", "bf16")
    dtype = "BFloat16" if is_widened else array.dtype.name.capitalize().replace("Uint", "UInt")
    more = {
        "md5": f"{zlib.crc32(array.tobytes()):08x}" if checksums else None,
        "data_name": keep(stem, tensor.file, array),
    }
    return head | {"dtype": dtype, "shape": array.shape} | _statistics(array) | {k: v for k, v in more.items() if v}


def _statistics(array: np.ndarray) -> dict[str, Any]:
    if not array.size or array.dtype.kind == "b":
        extremes = (bool(array.any()), bool(array.all())) if array.size else (None, None)
        return {"Max": extremes[0], "Min": extremes[1], "Mean": None, "Norm": None}
    exact = np.abs(array) if array.dtype.kind == "c" else array
    values = exact.astype(np.float64).ravel()
    with np.errstate(all="ignore"):
        norm = np.sqrt(values @ values) if array.shape else values[0]
        numbers = {"Max": exact.max().item(), "Min": exact.min().item(), "Mean": values.mean(), "Norm": norm}
    nans, infs = int(np.isnan(values).sum()), int(np.isinf(values).sum())
    return numbers | ({"nans": nans, "infs": infs} if nans or infs else {})
