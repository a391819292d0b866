"""The probes of modules' first calls, for torch."""

from __future__ import annotations

import torch

from monitor.recording import first_calls


class CallStacks(first_calls.CallStacks):
    plumbing = (*first_calls.CallStacks.plumbing, torch.nn.modules.module.__file__)


class ModuleStructure(first_calls.ModuleStructure):
    tensor_types = torch.Tensor

    def shape_of(self, tensor: torch.Tensor) -> object:
        return "nested" if tensor.is_nested else tuple(tensor.shape)
