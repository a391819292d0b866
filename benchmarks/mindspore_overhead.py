"""The cost of the monitor, with its default config, on a small GPT in MindSpore.

Three copies of one job take steps in turn: a plain one, a second plain one (the noise floor) and a monitored one.
The monitor is flushed inside each of its turns, so that none of the writer's time falls on another job.
Features are taken more often than by default, so that a short run has some, and are then weighed as by default.
"""

import argparse
import itertools
import tempfile
import time

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from monitor import TrainerMon

WARM_UP, FEATURE_INTERVAL, DEFAULT_INTERVAL, SECONDS = 2, 10, 50, 80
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
        config = {"output_dir": output_dir, "feature_interval": FEATURE_INTERVAL}
        self.monitor = output_dir and TrainerMon(config).monitor(model, optimizer)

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
    parser.add_argument("--steps", type=int, help=f"timed steps, at least 9; by default as many as fit in {SECONDS} s")
    parser.add_argument("--jit", action="store_true", help="compile the whole step")
    options, random, deadline = parser.parse_args(), np.random.default_rng(0), time.perf_counter() + SECONDS
    with tempfile.TemporaryDirectory() as output_dir:
        jobs = Job(options.jit), Job(options.jit), Job(options.jit, output_dir)
        for done, order in enumerate(itertools.cycle(itertools.permutations(jobs))):
            is_over = done >= WARM_UP + options.steps if options.steps else time.perf_counter() > deadline
            if is_over and done > FEATURE_INTERVAL:
                break
            tokens = Tensor(random.integers(VOCABULARY, size=(BATCH, LENGTH + 1), dtype=np.int32))
            for job in order:
                job.step(tokens)
        jobs[2].monitor.close()
    first, again, monitored = (np.array(job.seconds[WARM_UP:]) for job in jobs)
    plain, has_features = (first.mean() + again.mean()) / 2, np.arange(WARM_UP, done) % FEATURE_INTERVAL == 0
    usual, with_features = (monitored[steps].mean() / plain for steps in (~has_features, has_features))
    print(f"{len(monitored)} steps of {1000 * plain:.0f} ms")
    print(f"first step         {jobs[1].seconds[0]:.1f} s plain, {jobs[2].seconds[0]:.1f} s monitored")
    print(f"plain / plain      {again.mean() / first.mean():.3f}x")
    print(f"usual step         {usual:.3f}x, and with features {with_features:.3f}x")
    print(f"monitored / plain  {usual + (with_features - usual) / DEFAULT_INTERVAL:.3f}x")
    print(f"losses identical   {jobs[2].losses == jobs[0].losses}")


if __name__ == "__main__":
    main()
