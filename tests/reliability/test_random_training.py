"""Seeded random models and loops. An unmonitored twin gives the bits, and one with the test's own hooks the numbers."""

import os
import random
from collections import Counter, defaultdict
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from support.dumps import Files, assert_value
from support.models import Lambda
from support.oracle import as_float64, assert_describes
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from monitor import PrecisionDebugger

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")

SEEDS = range(int(os.environ.get("TRAINERMON_TEST_ROUNDS", "1")) * 12)
BLOCKS, STEPS = 4, 3
OPTIMIZERS = [
    partial(torch.optim.SGD, lr=0.01, momentum=0.9),
    partial(torch.optim.Adam, amsgrad=True),
    partial(torch.optim.AdamW, fused=True),
    partial(torch.optim.RMSprop, foreach=True, lr=1e-3),
    torch.optim.Adagrad,
    torch.optim.Adafactor,
]
CLIPS = [None, partial(nn.utils.clip_grad_norm_, max_norm=0.05), partial(nn.utils.clip_grad_value_, clip_value=0.01)]
CONFIGS = [
    {"feature_interval": 1, "stack_info": True, "print_struct": True},
    {"feature_interval": 2, "skip_on": ["non_finite"]},
    {"step_interval": 2},
]


def deal(what, number, options):
    """Random, but as from a deck: every option comes up before any comes again."""
    deck, place = divmod(number, len(options))
    return random.Random(f"{what}{deck}").sample(options, len(options))[place]


def save_products(_context, operator, *_args, **_kwargs):
    return CheckpointPolicy.MUST_SAVE if "mm" in str(operator) else CheckpointPolicy.PREFER_RECOMPUTE


RECOMPUTES = [
    None,
    None,
    {"use_reentrant": True},
    {"use_reentrant": False},
    {"use_reentrant": False, "context_fn": partial(create_selective_checkpoint_contexts, save_products)},
]


def layer_makers(first):
    """With whether selective checkpointing allows them: it refuses a saved tensor that is changed in place."""

    def tied():
        layer = nn.Linear(8, 8)
        layer.weight = first.weight
        return layer

    encoder = partial(nn.TransformerEncoderLayer, 8, 2, 16, batch_first=True)
    return [
        (lambda: nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Dropout(0.2), nn.Linear(8, 8)), False),
        (lambda: Lambda(lambda self, x: self.fc(x).add_(x).mul_(0.7), fc=nn.Linear(8, 8)), False),
        (lambda: Lambda(lambda self, x: x + self.fc(self.fc(x).tanh()), fc=nn.Linear(8, 8)), True),
        (lambda: Lambda(lambda self, x: self.used(x), used=nn.LayerNorm(8), unused=nn.Linear(8, 8)), True),
        (lambda: Lambda(lambda s, x: s.bn(s.conv(x.mT)).mT, conv=nn.Conv1d(8, 8, 3, 1, 1), bn=nn.BatchNorm1d(8)), True),
        (lambda: Lambda(lambda self, x: self.rnn(x.float())[0], rnn=nn.GRU(8, 8, batch_first=True)), False),
        (lambda: Lambda(lambda self, x: self.fused(x), fused=encoder().requires_grad_(False).eval()), True),
        (lambda: nn.Linear(8, 8).requires_grad_(False), True),
        (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)), False),
        (encoder, True),
        (tied, True),
    ]


class Job:
    """`watch` makes it keep, by kind and key, a copy of each tensor that a row should describe."""

    def __init__(self, seed):
        torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
        self.choose = choose = lambda what, *options: deal(what, seed, options or (False, True))
        self.model = self._model(seed)
        self.trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self.way = choose("way", "plain", "closure", "scaler", "overflow")
        count, parameters = 1 if self.way == "closure" else choose("optimizers", 1, 2), list(self.trained.values())
        self.optimizers = [deal(f"optimizer{at}", seed, OPTIMIZERS)(parameters[at::count]) for at in range(count)]
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=2, enabled=self.way in ("scaler", "overflow"))
        self.seen, self.scalars, self.pieces = defaultdict(dict), defaultdict(list), Counter()
        self.log = lambda **_: None
        self._results, self._phase = [], None

    def _model(self, seed):
        first, blocks = self.choose("first", nn.Linear, nn.Embedding)(8, 8), []
        for number in range(seed * BLOCKS, (seed + 1) * BLOCKS):
            make, allows_selective = deal("layer", number, layer_makers(first))
            options = deal("recompute", number, RECOMPUTES if allows_selective else RECOMPUTES[:-1])
            blocks.append(Lambda(partial(self._call, options), inner=make()))
        return nn.Sequential(first, *blocks)

    def _call(self, options, block, x):
        def inner(x, calls=self._calls.copy()):  # noqa: B008
            self._calls = calls.copy() if self._phase == "backward" else self._calls
            return block.inner(x)

        return checkpoint(inner, x, **options) if options else inner(x)

    def watch(self):
        for name, module in self.model.named_modules():
            if "fused" not in name:  # a hook would take it off its fused path
                module.register_forward_pre_hook(partial(self._keep_activations, f"{name}.input"))
                module.register_forward_hook(partial(self._keep_activations, f"{name}.output"))
        for name, parameter in self.trained.items():
            parameter.register_hook(partial(self._keep_piece, name))
        return self

    def run(self, before_step=lambda: None, after_step=lambda: None):
        schedule = torch.optim.lr_scheduler.StepLR(self.optimizers[0], 1, self.choose("decay", 1, 0.5))
        for self._step in range(STEPS):
            before_step()
            self._scale = self.scaler.get_scale()
            self.scalars["lr", self._step].append(self.optimizers[0].param_groups[0]["lr"])
            self._keep("param_origin", self.trained)
            if self.way == "closure":
                self.optimizers[0].step(self._find_gradients)
            else:
                self._find_gradients()
                for optimizer in self.optimizers:
                    self.scaler.step(optimizer)
                self.scaler.update((3e38, 8.0, None)[self._step] if self.way == "overflow" else None)
            self._keep_updated()
            schedule.step()
            self.model.zero_grad(self.choose("to none"))
            self._evaluate("after the step")
            after_step()
        states = [value for one in self.optimizers for state in one.state.values() for value in state.values()]
        generators = torch.get_rng_state(), random.random(), np.random.rand()
        return [*self._results, *self.model.state_dict().values(), *states, *generators]

    def _forward(self):
        shape = random.randint(2, 4), random.randint(2, 5)
        inputs = torch.randint(8, shape) if isinstance(self.model[0], nn.Embedding) else torch.randn(*shape, 8)
        with torch.autocast("cpu", torch.bfloat16, enabled=self.choose("autocast", False, False, True)):
            return self.model(inputs).float().sub(1).square().sum()

    def _find_gradients(self):
        micro_steps = random.choice(self.choose("accumulation", [1], [2], [1, 2, 3]))
        for self._micro_step in range(micro_steps):
            self._phase, self._calls = "forward", Counter()
            loss = sum(self._forward() for _ in range(self.choose("forwards", 1, 1, 2))) / 4
            self._phase = "backward"
            self.scaler.scale(loss).backward()
            self.log(loss=loss)
            self._results.append(loss.detach())
            self.scalars["loss", self._step].append(loss.item())
            self._evaluate("between micro-steps")
        gradients = {name: p.grad.double() / self._scale for name, p in self.trained.items() if p.grad is not None}
        self._keep("grad_reduced", gradients)
        self.scalars["grad_norm", self._step].append(torch.cat([*map(torch.flatten, gradients.values())]).norm().item())
        if clip := self.choose("clip", *CLIPS):
            for optimizer in self.optimizers:
                self.scaler.unscale_(optimizer)
            clip(self.model.parameters())

    def _evaluate(self, moment):
        if moment != self.choose("evaluates", None, "after the step", "between micro-steps"):
            return
        context, is_eval = self.choose("how", (torch.no_grad, False), (torch.no_grad, True), (nullcontext, True))
        self._phase, modes = None, {module: module.training for module in self.model.modules()}
        if is_eval:
            self.model.eval()
        with context():
            self._results.append(self._forward().detach())
        for module, mode in modes.items():
            module.training = mode

    def _keep_updated(self):
        self._keep("param_updated", self.trained)
        self._keep("buffer", dict(self.model.named_buffers()))
        for optimizer in self.optimizers:
            for name, parameter in self.trained.items():
                for key, value in optimizer.state.get(parameter, {}).items():
                    self._keep(key, {name: value} if key != "step" else {})

    def _keep(self, kind, tensors):
        for name, tensor in tensors.items():
            self.seen[kind][name, self._step] = tensor.detach().clone()

    def _keep_piece(self, name, gradient):
        key, own = (name, self._step, self._micro_step), self.seen["grad_unreduced"]
        own[key] = own.get(key, 0) + gradient.double() / self._scale
        self.pieces[key] += 1

    def _keep_activations(self, name, _module, inputs, output=None):
        if self._phase is None:
            return None
        if isinstance(output, torch.Tensor) and output._base is not None:
            output = output.clone()  # a view that is changed in place would lose its hook
        value, call, scale = inputs if output is None else output, self._calls[name], self._scale
        self._calls[name] += 1
        tensors = [one for one in (value if isinstance(value, tuple) else [value]) if one is not None]
        for index, tensor in enumerate(tensors):
            key = (f"{name}_{index}" if len(tensors) > 1 else name, self._step, self._micro_step, call)
            self.seen["actv"].setdefault(key, tensor.detach().clone())
            if tensor.requires_grad and output is not None:
                tensor.register_hook(partial(self._keep_gradient, key, scale))
        return output

    def _keep_gradient(self, key, scale, gradient):
        if gradient is not None:
            self.seen["actv_grad"][key] = gradient.double() / scale


assert_same_bits = partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)


def assert_true_rows(run, kind, tensors, may_be_unknown):
    keys = ("name", "step", "micro_step", "call")[: len(next(iter(tensors)))]
    rows = [(tuple(map(row.get, keys)), row) for row in run.stats(kind).to_dict("records")]
    if kind.startswith("actv"):
        rows = [(key, row) for key, row in rows if "fused" not in key[0] and (kind == "actv" or ".output" in key[0])]
    assert Counter(key for key, _ in rows) == Counter(list(tensors)), kind
    for key, row in rows:
        if not (key in may_be_unknown and np.isnan(row["nans"])):
            assert_describes(row, tensors[key])


@pytest.mark.parametrize("seed", SEEDS)
def test_monitored_training_keeps_its_bits_and_its_rows_are_true(recording, request, seed):
    twin = Job(seed).watch()
    twin.run()
    job = Job(seed)
    if job.choose("as on a device", False, False, True):
        request.getfixturevalue("device_path")
    config = job.choose("config", *CONFIGS) | {"ndigits": 9}
    job.log = recording.start(job.model, job.optimizers, config, scaler=job.scaler).log
    assert_same_bits(job.run(), Job(seed).run())
    run = recording.finish()
    assert not run.incidents

    def recorded(by_key):
        return {key: value for key, value in by_key.items() if key[1] % config.get("step_interval", 1) == 0}

    # Of a gradient that is added to an earlier one in several pieces, the first is not kept.
    in_pieces = {key for key, count in twin.pieces.items() if count > 1 and key[2] > 0}
    for kind, tensors in twin.seen.items():
        assert_true_rows(run, kind, recorded(tensors), in_pieces)
    before, after = recorded(twin.seen["param_origin"]), twin.seen["param_updated"]
    changes = {key: np.linalg.norm(as_float64(after[key]) - as_float64(before[key])) for key in before}
    assert run.stats("update").set_index(["name", "step"]).norm.to_dict() == pytest.approx(changes, rel=1e-5)
    scalars = run.stats("scalars", names=["loss", "lr", "grad_norm"]).set_index(["name", "step"]).value.to_dict()
    means = {key: np.mean(values) for key, values in recorded(twin.scalars).items()}
    assert scalars == pytest.approx(means, rel=1e-5, nan_ok=True)


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_dumped_training_keeps_its_bits_and_its_entries_are_true(tmp_path, seed):
    twin, by_step = Job(seed), defaultdict(list)
    twin.model[BLOCKS].register_forward_hook(lambda _, __, output: by_step[twin._step].append(output.detach()))
    expected = twin.run()
    job, debugger = Job(seed), PrecisionDebugger(level="mix", dump_path=tmp_path, step=[1])
    assert_same_bits(job.run(partial(debugger.start, job.model), debugger.step), expected)
    files, outputs = Files(tmp_path, 1), by_step[1]
    assert len(files.names(f"Module.{BLOCKS}.Lambda.forward")) == len(outputs)
    for index, tensor in enumerate(outputs):
        assert_value(files[f"Module.{BLOCKS}.Lambda.forward.{index}"]["output"][0], tensor)
