"""The cost of the monitor, with no config, on a small GPT in MindSpore.

Three copies of one job take steps in turn: a plain one, a second plain one (the noise floor) and a monitored one.
The monitor is flushed inside each of its turns, so that none of the writer's time falls on another job.
"""

import argparse
import itertools
import tempfile
import time

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from monitor import TrainerMon

WARM_UP = 3
WIDTH, HEADS, LAYERS, VOCABULARY, BATCH, LENGTH = 256, 4, 2, 1024, 4, 128


class Attention(nn.Cell):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Dense(WIDTH, 3 * WIDTH), nn.Dense(WIDTH, WIDTH)
        self.mask = Tensor(np.triu(np.full((LENGTH, LENGTH), -1e9, np.float32), 1))

    def construct(self, x):
        q, k, v = ops.unstack(self.qkv(x).reshape(BATCH, LENGTH, 3, HEADS, -1).transpose(2, 0, 3, 1, 4))
        weights = ops.softmax(ops.matmul(q, k.swapaxes(2, 3)) * (WIDTH // HEADS) ** -0.5 + self.mask)
        return self.out(ops.matmul(weights, v).swapaxes(1, 2).reshape(x.shape))


class Block(nn.Cell):
    def __init__(self):
        super().__init__()
        self.before, self.attention, self.between = nn.LayerNorm((WIDTH,)), Attention(), nn.LayerNorm((WIDTH,))
        self.mlp = nn.SequentialCell(nn.Dense(WIDTH, 4 * WIDTH), nn.GELU(), nn.Dense(4 * WIDTH, WIDTH))

    def construct(self, x):
        x = x + self.attention(self.before(x))
        return x + self.mlp(self.between(x))


class Job:
    def __init__(self, compiled, output_dir=None):
        ms.set_seed(0)
        blocks = [Block() for _ in range(LAYERS)]
        ends = nn.Embedding(VOCABULARY, WIDTH), nn.LayerNorm((WIDTH,)), nn.Dense(WIDTH, VOCABULARY)
        model = nn.SequentialCell(ends[0], *blocks, *ends[1:]).set_train()
        optimizer = nn.AdamWeightDecay(model.trainable_params(), 1e-4)
        self.monitor = output_dir and TrainerMon({"output_dir": output_dir}).monitor(model, optimizer)

        def forward(tokens):
            return ops.cross_entropy(model(tokens[:, :-1]).reshape(-1, VOCABULARY), tokens[:, 1:].reshape(-1))

        differentiate = ms.value_and_grad(forward, None, optimizer.parameters)

        def train(tokens):
            loss, gradients = differentiate(tokens)
            optimizer(gradients)
            return loss

        self.train = ms.jit(train) if compiled else train
        self.counter = optimizer.global_step
        self.seconds, self.losses = [], []

    def step(self, tokens):
        start = time.perf_counter()
        loss = self.train(tokens)
        self.counter.asnumpy()  # waits for the optimizer
        if self.monitor:
            self.monitor.flush()
        self.seconds.append(time.perf_counter() - start)
        self.losses.append(float(loss))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50, help="timed steps; a multiple of 50 weighs features fairly")
    parser.add_argument("--jit", action="store_true", help="compile the whole step")
    options, random = parser.parse_args(), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as output_dir:
        jobs = Job(options.jit), Job(options.jit), Job(options.jit, output_dir)
        orders = itertools.cycle(itertools.permutations(jobs))
        for _ in range(WARM_UP + options.steps):
            tokens = Tensor(random.integers(VOCABULARY, size=(BATCH, LENGTH + 1), dtype=np.int32))
            for job in next(orders):
                job.step(tokens)
        jobs[2].monitor.close()
    plain, again, monitored = (sum(job.seconds[WARM_UP:]) for job in jobs)
    print(f"{options.steps} steps of {500 * (plain + again) / options.steps:.0f} ms")
    print(f"first step         {jobs[1].seconds[0]:.1f} s plain, {jobs[2].seconds[0]:.1f} s monitored")
    print(f"plain / plain      {again / plain:.3f}x")
    print(f"monitored / plain  {2 * monitored / (plain + again):.3f}x")
    print(f"losses identical   {jobs[2].losses == jobs[0].losses}")


if __name__ == "__main__":
    main()
