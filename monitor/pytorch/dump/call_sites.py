"""How the user spelt a call, read from the caller's bytecode.

A mode is told `add` for `a + b`, and gets a Python function's arguments rearranged, with its defaults filled in.
msprobe's names and layout follow the user's spelling.
"""

from __future__ import annotations

import dis
import os
from bisect import bisect_right
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

from monitor.pytorch.dump.apis import Api
from monitor.pytorch.whereabouts import TORCH_DIRECTORY
from monitor.recording.identity import OWN_DIRECTORY

_PLUMBING = {
    os.path.join(TORCH_DIRECTORY, *path.split("/"))
    for path in (
        *("overrides.py", "functional.py", "nn/functional.py", "_tensor.py", "_jit_internal.py", "_ops.py"),
        *("_compile.py", "_dynamo/eval_frame.py", "_library/custom_ops.py", "nn/init.py"),
        *("distributed/distributed_c10d.py", "distributed/c10d_logger.py"),
    )
}
_REFLECTED = {"Tensor.__add__": "Tensor.__radd__", "Tensor.__mul__": "Tensor.__rmul__"}
_SCALARS = (bool, int, float, str)


class Spelling(NamedTuple):
    is_operator: bool = False
    constant_on_left: bool = False
    positional: int | None = None
    keywords: tuple[str, ...] = ()


def caller_of(frame: FrameType) -> FrameType:
    """The frame that made the call, past those that only bring it to a mode."""
    while frame.f_back is not None:
        code = frame.f_code
        if not (_is_plumbing(code.co_filename) or code.co_name == "__torch_function__"):
            break
        frame = frame.f_back
    return frame


@lru_cache(maxsize=4096)
def _is_plumbing(path: str) -> bool:
    # typing_extensions wraps the deprecated names.
    return path.startswith(OWN_DIRECTORY) or path in _PLUMBING or path.endswith("typing_extensions.py")


def label_at(api: Api, caller: FrameType) -> str:
    if api.operator is None or not (spelling := _spelling(caller)).is_operator:
        return api.label
    return _REFLECTED.get(api.operator, api.operator) if spelling.constant_on_left else api.operator


def arguments_at(api: Api, caller: FrameType, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The same call whatever the bytecode says: only defaults are left out."""
    names = api.parameters
    if not names:
        return args, kwargs
    spelling, positional, rest = _spelling(caller), list(args), dict(kwargs)
    if spelling.positional is not None:
        wanted = spelling.positional + (names[0] == "self")
        while len(positional) < min(wanted, len(names)) and names[len(positional)] in rest:
            positional.append(rest.pop(names[len(positional)]))
        while wanted < len(positional) <= len(names) and names[len(positional) - 1] in spelling.keywords:
            rest = {names[len(positional) - 1]: positional.pop(), **rest}
    given = spelling.keywords
    return positional, {key: value for key, value in rest.items() if key in given or not _is_default(api, key, value)}


def _is_default(api: Api, key: str, value: Any) -> bool:
    default = api.defaults.get(key, api)
    return value is default or (type(value) is type(default) and isinstance(value, _SCALARS) and value == default)


_spellings: dict[tuple[int, int], tuple[Spelling, CodeType]] = {}
_MAX_SITES = 100_000


def _spelling(frame: FrameType) -> Spelling:
    key = (id(frame.f_code), frame.f_lasti)
    if (known := _spellings.get(key)) is None:
        if len(_spellings) > _MAX_SITES:
            _spellings.clear()
        known = _spellings[key] = (_read(frame.f_code, frame.f_lasti), frame.f_code)
    return known[0]


@lru_cache(maxsize=64)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG"]


def _read(code: CodeType, offset: int) -> Spelling:
    instructions = _instructions(code)
    at = bisect_right(instructions, offset, key=lambda instruction: instruction.offset) - 1
    name, count = instructions[at].opname, instructions[at].arg or 0
    if name.startswith(("BINARY_", "INPLACE_", "UNARY_", "COMPARE_OP")):
        return Spelling(is_operator=True, constant_on_left=_has_constant_on_left(instructions[:at]))
    before = instructions[at - 2 if instructions[at - 1].opname == "PRECALL" else at - 1]
    if name in ("CALL_KW", "CALL_FUNCTION_KW") or before.opname == "KW_NAMES":
        keywords = code.co_consts[before.arg or 0]
        return Spelling(positional=count - len(keywords), keywords=keywords)
    return Spelling(positional=count if name in ("CALL", "PRECALL", "CALL_FUNCTION", "CALL_METHOD") else None)


def _has_constant_on_left(earlier: list[dis.Instruction]) -> bool:
    """Walks back over the right operand, which leaves one value on the stack."""
    depth = 0
    for at in range(len(earlier) - 1, 0, -1):
        depth += dis.stack_effect(earlier[at].opcode, earlier[at].arg, jump=False)
        if depth >= 1:
            return earlier[at - 1].opname in ("LOAD_CONST", "LOAD_SMALL_INT")
    return False
