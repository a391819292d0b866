"""One of two msrun workers."""

import sys

import mindspore as ms
import numpy as np
from mindspore import communication, ops
from mindspore.mint import distributed as dist

from monitor import PrecisionDebugger

communication.init()
rank = dist.get_rank()
debugger = PrecisionDebugger(task="statistics", level="L1", dump_path=sys.argv[1])


def own():
    return ms.Tensor(np.full(4, rank + 1, np.float32))


debugger.start()
ops.AllReduce()(own())
dist.all_reduce(own())
handle = dist.all_reduce(summed := own() * 10, async_op=True)
own().exp()
handle.wait()
gathered = [own(), own()]
dist.all_gather(gathered, own())
late = dist.broadcast(own(), 0, async_op=True)
debugger.stop()
late.wait()
debugger.step()

debugger.start()
dist.all_reduce(ops.log(0.5 + own() * (1 - rank * 2)))
debugger.step()
assert summed.asnumpy().tolist() == [30] * 4
