"""A small training job for online checking."""

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode


class WrongGelu(TorchDispatchMode):
    """A kernel that computes the tanh variant, whichever is asked for."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(args[0], approximate="tanh") if func is torch.ops.aten.gelu.default else func(*args, **kwargs or {})


def run(debugger, steps=2, close=True, after_step=lambda step: None, **start):
    """Returns the weights."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.LayerNorm(64), nn.Dropout(0.1), nn.Linear(64, 8))
    for step in range(steps):
        inputs, labels = 3 * torch.randn(32, 16), torch.randint(8, (32,))
        if debugger:
            debugger.start(model, **start)
        nn.functional.cross_entropy(model(inputs).relu_() * 2, labels).backward()
        with torch.no_grad():  # an optimizer would import the compiler, which costs each process seconds
            for parameter in model.parameters():
                parameter.add_(parameter.grad, alpha=-0.1)
        model.zero_grad()
        if debugger:
            debugger.stop()
            debugger.step()
        after_step(step)
    if debugger and close:
        debugger.close()
    return list(model.parameters())
