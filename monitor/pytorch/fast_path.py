"""torch's transformer layers have a fused path for inference, which hooks and modes switch off, changing the bits."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from monitor.pytorch.hooks import Hook, ModuleHooks
from monitor.pytorch.nested import tensors_in

HAS_FAST_PATH = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


def may_take_fast_path(module: nn.Module, arguments: Any) -> bool:
    if not isinstance(module, HAS_FAST_PATH):
        return False
    decider = module.layers[0] if isinstance(module, nn.TransformerEncoder) else module
    if decider.training:
        return False
    deciding_tensors = (*tensors_in(arguments)[:1], *decider.parameters())
    return not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in deciding_tensors))


class LiftedHooks:
    """Takes our hooks off an encoder layer and its children for the length of one call."""

    def __init__(self, layer: nn.Module, hooks: Mapping[nn.Module, ModuleHooks], after: Hook | None) -> None:
        self._layer = layer
        self._hooks = [hooks[module] for module in layer.modules() if module in hooks]
        self._after = after
        self._global_hook: RemovableHandle | None = None

    def lift(self) -> None:
        for hooks in self._hooks:
            hooks.remove()
        # The layer does not count global hooks, so one of those sees the call end.
        self._global_hook = nn.modules.module.register_module_forward_hook(self._call_ended, always_call=True)

    def restore(self) -> None:
        handle, self._global_hook = self._global_hook, None
        if handle is not None:
            handle.remove()
            for hooks in self._hooks:
                hooks.add()

    def _call_ended(self, module: nn.Module, args: Any, output: Any) -> None:
        if module is self._layer:
            self.restore()
            if self._after:
                self._after(module, args, {}, output)
