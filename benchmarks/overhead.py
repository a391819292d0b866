"""The cost of the monitor, with no config, on a Hugging Face GPT-2.

Three copies of one job take steps in turn: a plain one, a second plain one (the noise floor) and a monitored one.
The monitor is flushed inside each of its turns, so that none of the writer's time falls on another job.
"""

import argparse
import itertools
import tempfile
import time

import torch
from comparison.models import gpt2_model

from monitor import TrainerMon

WARM_UP = 3


class Job:
    def __init__(self, output_dir=None):
        torch.manual_seed(0)
        self.model = gpt2_model().train()
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.monitor = output_dir and TrainerMon({"output_dir": output_dir}).monitor(self.model, self.optimizer)
        self.seconds, self.losses = [], []

    def step(self, tokens):
        start = time.perf_counter()
        loss = self.model(tokens, labels=tokens).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.monitor:
            self.monitor.flush()
        self.seconds.append(time.perf_counter() - start)
        self.losses.append(loss.item())

    @property
    def total(self):
        return sum(self.seconds[WARM_UP:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150, help="timed steps; a multiple of 50 weighs features fairly")
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as output_dir:
        plain, again, monitored = jobs = Job(), Job(), Job(output_dir)
        orders = itertools.cycle(itertools.permutations(jobs))
        for _ in range(WARM_UP + steps):
            tokens = torch.randint(4096, (8, 256))
            for job in next(orders):
                job.step(tokens)
        monitored.monitor.close()
    baseline = (plain.total + again.total) / 2
    print(f"{steps} steps of {1000 * baseline / steps:.0f} ms on {torch.get_num_threads()} threads")
    print(f"plain / plain      {again.total / plain.total:.3f}x")
    print(f"monitored / plain  {monitored.total / baseline:.3f}x")
    print(f"losses identical   {monitored.losses == plain.losses}")


if __name__ == "__main__":
    main()
