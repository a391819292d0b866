"""MindTorch: torch's interface over MindSpore's tensors."""

from __future__ import annotations

import sys
from types import ModuleType

from mindspore import Tensor, nn

_NAMES = ("mindtorch.torch", "mindtorch", "msadapter", "torch")


def package() -> ModuleType | None:
    for name in _NAMES:
        tensor = getattr(found := sys.modules.get(name), "__dict__", {}).get("Tensor")
        if isinstance(tensor, type) and issubclass(tensor, Tensor):
            return found
    return None


def module_types() -> tuple[type, ...]:
    """Its `nn.Module`, which in some releases is a Cell."""
    kind = getattr(getattr(package(), "nn", None), "Module", None)
    return (kind,) if isinstance(kind, type) and kind is not nn.Cell else ()
