"""Under pytest MindSpore cannot trace, and once it has captured bytecode its other compilers may fail."""

import sys

import mindspore as ms
from mindspore import ops

from monitor import PrecisionDebugger


@ms.jit(capture_mode="trace")
def traced(x):
    return ops.sin(x) * 2


@ms.jit(capture_mode="bytecode")
def captured(x):
    return ops.exp(x) * 3


debugger = PrecisionDebugger(dump_path=sys.argv[1])
for _ in range(2):
    debugger.start()
    ms.grad(lambda x: captured(traced(x)).sum())(ms.Tensor([0.0]))
    debugger.step()
