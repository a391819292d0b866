"""Seeded random models and loops. An unmonitored twin gives the bits, and in float64 the numbers."""

import os
import random
import warnings
from collections import Counter, defaultdict
from functools import partial

import numpy as np
import pytest
import torch
from support.dumps import Files, assert_value
from support.models import Lambda
from support.oracle import as_float64, assert_describes
from torch import nn
from torch.utils.checkpoint import checkpoint

from monitor import PrecisionDebugger

SEEDS = range(int(os.environ.get("TRAINERMON_TEST_ROUNDS", "1")) * 8)
OPTIMIZERS = [
    partial(torch.optim.SGD, lr=0.05, momentum=0.9),
    partial(torch.optim.Adam, amsgrad=True),
    partial(torch.optim.AdamW, fused=True),
    partial(torch.optim.RMSprop, foreach=True, lr=1e-3),
    torch.optim.Adagrad,
]


def random_model(rng):
    first = nn.Linear(8, 8)

    def tied():
        layer = nn.Linear(8, 8)
        layer.weight = first.weight
        return layer

    makers = [
        lambda: nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Dropout(0.2), nn.Linear(8, 8)),
        lambda: Lambda(lambda self, x: self.fc(x).add_(x).mul_(0.7), fc=nn.Linear(8, 8)),
        lambda: Lambda(lambda self, x: x + self.fc(self.fc(x).tanh()), fc=nn.Linear(8, 8)),
        lambda: Lambda(lambda self, x: self.used(x), used=nn.LayerNorm(8), unused=nn.Linear(8, 8)),
        lambda: nn.Linear(8, 8).requires_grad_(False),
        lambda: nn.BatchNorm1d(8),
        tied,
    ]
    calls = [
        lambda self, x: self.inner(x),
        lambda self, x: self.inner(x),
        lambda self, x: checkpoint(self.inner, x, use_reentrant=True),
        lambda self, x: checkpoint(self.inner, x, use_reentrant=False),
    ]
    return nn.Sequential(first, *(Lambda(rng.choice(calls), inner=rng.choice(makers)()) for _ in range(3)))


class Job:
    """`watch` makes it keep, by kind and key, a copy of each tensor that a row should describe."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        torch.manual_seed(seed)
        self.model = random_model(rng)
        parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        parts = [parameters] if rng.random() < 0.5 else [parameters[::2], parameters[1::2]]
        self.optimizers = [rng.choice(OPTIMIZERS)(part) for part in parts]
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=2, enabled=rng.random() < 0.5)
        self.autocast, self.clips, self.to_none = (rng.random() < 0.5 for _ in range(3))
        self.seen = defaultdict(dict)
        self._in_backward = False

    def watch(self):
        for name, module in self.model.named_modules():
            module.register_forward_hook(partial(self._keep_output, f"{name}.output"))
        return self

    def run(self, before_step=lambda: None, after_step=lambda: None):
        results = []
        for self._step in range(3):
            before_step()
            self._scale = self.scaler.get_scale()
            for micro_step in range(self.rng.randint(1, 3)):
                self._micro_step, self._calls, self._in_backward = micro_step, Counter(), False
                with torch.autocast("cpu", torch.bfloat16, enabled=self.autocast):
                    loss = self.model(torch.randn(self.rng.randint(4, 7), 8)).float().sub(1).square().mean()
                self._calls, self._in_backward = Counter(), True
                self.scaler.scale(loss).backward()
                results.append(loss.detach())
            self._update()
            after_step()
        states = [value for one in self.optimizers for state in one.state.values() for value in state.values()]
        return [*results, *self.model.state_dict().values(), *states, torch.get_rng_state()]

    def _update(self):
        trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self._keep("grad_reduced", {n: p.grad.double() / self._scale for n, p in trained.items() if p.grad is not None})
        self._keep("param_origin", trained)
        if self.clips:
            for optimizer in self.optimizers:
                self.scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.05)
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
            for name, parameter in trained.items():
                for key, value in optimizer.state.get(parameter, {}).items():
                    self._keep(key, {name: value} if key != "step" else {})
        self.scaler.update()
        self._keep("param_updated", trained)
        self.model.zero_grad(self.to_none)

    def _keep(self, kind, tensors):
        for name, tensor in tensors.items():
            self.seen[kind][name, self._step] = tensor.detach().clone()

    def _keep_output(self, name, _module, _inputs, output):
        key, scale = (name, self._step, self._micro_step, self._calls[name]), self._scale
        self._calls[name] += 1
        if not self._in_backward:
            self.seen["actv"][key] = output.detach().clone()
        if output.requires_grad:
            output.register_hook(lambda gradient: self.seen["actv_grad"].update({key: gradient.double() / scale}))


@pytest.fixture(autouse=True)
def quiet_checkpoints():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torch")
        yield


@pytest.mark.parametrize("seed", SEEDS)
def test_monitored_training_keeps_its_bits_and_its_rows_are_true(recording, seed):
    twin = Job(seed).watch()
    expected = twin.run()
    job = Job(seed)
    recording.start(job.model, job.optimizers, {"feature_interval": 2}, scaler=job.scaler)
    torch.testing.assert_close(job.run(), expected, rtol=0, atol=0)
    run = recording.finish()
    for kind, tensors in twin.seen.items():
        keys = ("name", "step", "micro_step", "call") if kind.startswith("actv") else ("name", "step")
        rows = [row for row in run.stats(kind).to_dict("records") if not row["name"].endswith(".input")]
        assert Counter(tuple(map(row.get, keys)) for row in rows) == Counter(list(tensors)), kind
        for row in rows:
            assert_describes(row, tensors[tuple(map(row.get, keys))])
    before, after = twin.seen["param_origin"], twin.seen["param_updated"]
    changes = {key: np.linalg.norm(as_float64(after[key]) - as_float64(before[key])) for key in before}
    assert run.stats("update").set_index(["name", "step"]).norm.to_dict() == pytest.approx(changes, rel=1e-5)


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_dumped_training_keeps_its_bits_and_its_entries_are_true(tmp_path, seed):
    twin = Job(seed).watch()
    expected = twin.run()
    job, debugger = Job(seed), PrecisionDebugger(level="mix", dump_path=tmp_path, step=[1])
    torch.testing.assert_close(job.run(partial(debugger.start, job.model), debugger.step), expected, rtol=0, atol=0)
    files = Files(tmp_path, 1)
    outputs = [tensor for key, tensor in twin.seen["actv"].items() if key[:2] == ("3.output", 1)]
    assert len(files.names("Module.3.Lambda.forward")) == len(outputs)
    for index, tensor in enumerate(outputs):
        assert_value(files[f"Module.3.Lambda.forward.{index}"]["output"][0], tensor)
