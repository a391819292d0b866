"""Recognises the calls of libraries from inside a mode.

A Python function that hands its tensors to an extension shows a mode only trifles, such as a look at a stride. That is
enough to find its frame, and so its arguments, whatever name it was imported under and with nothing patched.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from torch import Tensor

from monitor.pytorch.attention import ascend, flash
from monitor.pytorch.private import OpOverload, OpOverloadPacket

Reader = Callable[[Mapping[str, Any]], Tensor]

OPERATOR_TYPES = (OpOverload, OpOverloadPacket)
_FUNCTIONS: dict[str, tuple[tuple[str, ...], Reader]] = {
    **dict.fromkeys(flash.FUNCTIONS, (flash.MODULES, flash.logits)),
    ascend.FUNCTION: (ascend.MODULES, ascend.logits),
}
_OPERATORS: dict[str, Reader] = {ascend.OPERATOR: ascend.logits}


def running_function(frame: FrameType | None) -> FrameType | None:
    """The frame of a known function, from this one up to the call of the module."""
    while frame is not None and (name := frame.f_code.co_name) != "_call_impl":
        if name in _FUNCTIONS and _is_published(frame.f_code):
            return frame
        frame = frame.f_back
    return None


def frame_of(code: CodeType, frame: FrameType | None) -> FrameType | None:
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return frame


def function_logits(frame: FrameType) -> Tensor:
    return _FUNCTIONS[frame.f_code.co_name][1](frame.f_locals)


def is_attention(operator: Any) -> bool:
    return _name(operator) in _OPERATORS


def operator_logits(operator: Any, args: Any, kwargs: Mapping[str, Any]) -> Tensor:
    parameters = (operator if isinstance(operator, OpOverload) else operator.default)._schema.arguments
    given = {one.name: one.default_value for one in parameters if one.has_default_value()}
    given |= {one.name: value for one, value in zip(parameters, args, strict=False)}
    return _OPERATORS[_name(operator)]({**given, **kwargs})


def _name(operator: Any) -> str:
    return (operator.overloadpacket if isinstance(operator, OpOverload) else operator)._qualified_op_name


@lru_cache(maxsize=64)
def _is_published(code: CodeType) -> bool:
    """A user's own function of the same name may mean something else by its arguments."""
    homes = _FUNCTIONS[code.co_name][0]
    modules = [module for name, module in list(sys.modules.items()) if name.rpartition(".")[2] in homes]
    tables = (getattr(module, "__dict__", {}) for module in modules)
    functions = (inspect.unwrap(table[code.co_name]) for table in tables if code.co_name in table)
    return any(getattr(function, "__code__", None) == code for function in functions)
