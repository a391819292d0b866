"""References that the user supplies, for operators that torch does not have."""

from __future__ import annotations

import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from monitor.messages import InputError

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)


class Registered(NamedTuple):
    reference: Function
    kernel: Function | None


REGISTERED: dict[str, Registered] = {}
_loaded: set[Path] = set()


def register_reference(name: str, *, kernel: Function | None = None) -> Callable[[F], F]:
    """Decorates the reference for the calls that a dump names `<name>.<n>.forward`, such as `NPU.npu_gelu`.

    It takes the operator's arguments, with tensors on the CPU and one precision up, and computes with torch's
    operators; autograd gives its backward. It may return None for a result that is not to be judged.
    `kernel` is the operator itself, which only a statistics dump needs. By default it is looked up in `torch.ops`.
    """
    if not isinstance(name, str) or "." not in name.strip("."):
        raise InputError(f"register_reference takes a name with its prefix, such as 'NPU.npu_gelu', not {name!r}.")

    def register(reference: F) -> F:
        REGISTERED[name] = Registered(reference, kernel)
        return reference

    return register


def load_references(path: Path) -> None:
    """Runs a file that the user named, once."""
    if path in _loaded:
        return
    if not path.is_file():
        raise InputError(f"{path} is no file. --references takes a Python file that calls register_reference.")
    try:
        runpy.run_path(str(path))
    except Exception as error:
        raise InputError(f"The references in {path} raised {type(error).__name__}: {error}") from error
    _loaded.add(path)
