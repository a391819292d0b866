"""The kernels against the portable path, and a monitored step against a plain one, on a GPU.

Whatever is compared takes turns in one run. A time is the wall clock's until the device is idle, so it includes the
launches. The monitor is flushed inside each of its turns, so that none of the writer's time falls on another job.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from monitor import TrainerMon
from monitor.pytorch.measure import Meter, cuda, portable

EPS = 1e-8


class Sizes(NamedTuple):
    tensors: list[tuple[int, int]]
    """How many, and the elements of each."""
    rounds: int
    layers: int
    width: int
    batch: tuple[int, int]
    warm_up: int
    steps: int


FULL = Sizes([(1, 768), (1, 2**20), (1, 2**24), (1, 2**28), (300, 2**20)], 20, 12, 1024, (8, 1024), 3, 100)
TINY = Sizes([(2, 768)], 1, 1, 8, (1, 4), 0, 1)


def seconds(device, function):
    wait = partial(torch.get_device_module(device).synchronize, device)
    wait()
    start = time.perf_counter()
    function()
    wait()
    return time.perf_counter() - start


def contenders(tensors):
    meter = Meter(EPS, on_unreadable=print)

    def summary():
        meter.measure(*tensors) if len(tensors) == 1 else meter.measure_each(tensors)
        meter.send()

    def histogram():
        meter.count_bins_each(tensors)
        meter.send()

    return [
        lambda: [tensor.sum() for tensor in tensors],
        summary,
        lambda: [portable.summarise(tensor, EPS, 1.0) for tensor in tensors],
        histogram,
        lambda: [portable.count_bins(tensor, 1.0) for tensor in tensors],
    ]


def compare_kernels(device, sizes):
    print(f"time / that of sum() on each tensor, median of {sizes.rounds} turns")
    print(" " * 28 + "".join(f"{title:>12}" for title in ("statistics", "portable", "histogram", "portable")))
    for dtype, (count, size) in itertools.product((torch.float32, torch.bfloat16), sizes.tensors):
        functions = contenders([torch.randn(size, device=device, dtype=dtype) for _ in range(count)])
        turns = [[seconds(device, function) for function in functions] for _ in range(sizes.rounds)]
        bare, *others = map(statistics.median, zip(*turns, strict=True))
        title = f"{count} x {size:,} {str(dtype).removeprefix('torch.')}"
        print(f"{title:>28}" + "".join(f"{other / bare:>11.2f}x" for other in others))


class Job:
    def __init__(self, device, sizes, output_dir=None):
        torch.manual_seed(0)
        layer = partial(nn.TransformerEncoderLayer, sizes.width, 8, 4 * sizes.width, 0.0, batch_first=True)
        self.model = nn.Sequential(*(layer(norm_first=True) for _ in range(sizes.layers))).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=True)
        self.monitor = output_dir and TrainerMon({"output_dir": output_dir}).monitor(self.model, self.optimizer)
        self.seconds, self.losses = [], []

    def step(self, inputs):
        with torch.autocast(inputs.device.type, torch.bfloat16):
            loss = (self.model(inputs) - inputs.flip(-1)).square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.detach())
        if self.monitor:
            self.monitor.flush()


def compare_steps(device, sizes):
    with tempfile.TemporaryDirectory() as output_dir:
        jobs = Job(device, sizes), Job(device, sizes), Job(device, sizes, output_dir)
        orders = itertools.cycle(itertools.permutations(jobs))
        for _ in range(sizes.warm_up + sizes.steps):
            inputs = torch.randn(*sizes.batch, sizes.width, device=device)
            for job in next(orders):
                job.seconds.append(seconds(device, partial(job.step, inputs)))
        jobs[2].monitor.close()
    plain, again, monitored = (sum(job.seconds[sizes.warm_up :]) for job in jobs)
    same = [torch.equal(torch.stack(jobs[0].losses), torch.stack(job.losses)) for job in jobs[1:]]
    print(f"{sizes.steps} steps of {500 * (plain + again) / sizes.steps:.0f} ms")
    print(f"plain / plain      {again / plain:.3f}x")
    print(f"monitored / plain  {2 * monitored / (plain + again):.3f}x")
    print(f"losses identical   {same[1] if same[0] else 'unknown: the two plain jobs differ'}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--tiny", action="store_true", help="only to see that it runs")
    options = parser.parse_args(arguments)
    device, sizes = options.device, TINY if options.tiny else FULL
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA GPU; `--device cpu --tiny` runs the same code on the CPU's kernels")
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    print(f"{name}, {'with' if cuda.serves(device) else 'without'} the Triton kernels")
    compare_kernels(device, sizes)
    compare_steps(device, sizes)


if __name__ == "__main__":
    main()
