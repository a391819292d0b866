"""Which framework an object belongs to, found without importing either."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Iterable
from typing import Literal

Framework = Literal["pytorch", "mindspore"]

_BY_PACKAGE: dict[str, Framework] = {
    "mindspore": "mindspore",
    "mindtorch": "mindspore",
    "msadapter": "mindspore",
    "torch": "pytorch",
}


def _of_class(kind: type) -> Framework | None:
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
    return next((framework for package, framework in _BY_PACKAGE.items() if package in packages), None)


def framework_of(values: Iterable[object] = ()) -> Framework:
    """That of the first value that has one; else the one that is imported, or installed, PyTorch first."""
    for value in values:
        if framework := _of_class(type(value)):
            return framework
    if torch := sys.modules.get("torch"):  # MindTorch stands in under this name
        return "mindspore" if _of_class(getattr(torch, "Tensor", object)) == "mindspore" else "pytorch"
    if "mindspore" in sys.modules:
        return "mindspore"
    has_only_mindspore = not importlib.util.find_spec("torch") and importlib.util.find_spec("mindspore")
    return "mindspore" if has_only_mindspore else "pytorch"
