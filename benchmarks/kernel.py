"""All ops of one tensor, as a hook takes them, against a bare `sum()` of the same tensor, in turns."""

import statistics
import time
from functools import partial

import torch

from monitor.pytorch.measure import Meter

ROUNDS = 200
SIZES = (768, 2**16, 2**20, 2**23, 38_597_376)


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def main():
    meter = Meter(eps=1e-8, on_unreadable=print)
    print(f"kernel / sum(), median of {ROUNDS} turns on {torch.get_num_threads()} threads")
    print(f"{'elements':>10}" + "".join(f"{size:>12,}" for size in SIZES))
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        ratios = []
        for size in SIZES:
            tensor = torch.randn(size).to(dtype)
            turns = [(seconds(partial(meter.measure, tensor)), seconds(tensor.sum)) for _ in range(ROUNDS)]
            ours, bare = map(statistics.median, zip(*turns, strict=True))
            ratios.append(ours / bare)
        print(f"{str(dtype).removeprefix('torch.'):>10}" + "".join(f"{ratio:>11.2f}x" for ratio in ratios))


if __name__ == "__main__":
    main()
