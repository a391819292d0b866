"""A dispatch mode that passes each operator on as it came."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from monitor.pytorch.private import TorchDispatchMode

_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


class Operators(TorchDispatchMode):
    def __init__(self, handle: Callable[..., Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(func, types, with_tensors_restored(func, args), kwargs or {})


def with_tensors_restored(func: Any, args: Any) -> Any:
    """A traced script's constant reaches a mode as a Python number, which most operators will not take back."""
    if torch._C._should_allow_numbers_as_tensors(func.overloadpacket.__name__):
        return args
    return [
        torch.tensor(value, dtype=_NUMBERS[type(value)], device="cpu")
        if type(value) in _NUMBERS and isinstance(declared.type, torch.TensorType)
        else value
        for value, declared in zip(args, func._schema.arguments, strict=False)
    ]
