"""As little of MindTorch as a model needs: torch's names, over MindSpore's tensors. The real one does not import."""

import sys
from types import ModuleType

import mindspore as ms
from mindspore import ops


class Module:
    __module__ = "mindtorch.nn"

    def __init__(self):
        vars(self).update(_modules={}, _parameters={})

    def __setattr__(self, name, value):
        vars(self)[name] = value
        if isinstance(value, Module | ms.Parameter):
            (self._modules if isinstance(value, Module) else self._parameters)[name] = value

    def __call__(self, *args):
        return self.forward(*args)


class Linear(Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = ms.Parameter(weight)

    def forward(self, x):
        return sys.modules["mindtorch"].nn.functional.linear(x, self.weight)


def package():
    torch, nn, functional = map(ModuleType, ("mindtorch", "mindtorch.nn", "mindtorch.nn.functional"))
    functional.linear = lambda x, weight: ops.matmul(x, weight.T)
    nn.Module, nn.Linear, nn.functional = Module, Linear, functional
    torch.Tensor, torch.nn, torch.tanh = ms.Tensor, nn, lambda x: ops.tanh(x)
    torch.is_tensor = lambda x: isinstance(x, ms.Tensor)
    return torch
