"""Scenarios of the zoo on MindSpore. `python -m benchmarks.zoo.on_mindspore` runs each with several seeds."""

import argparse
import logging

import mindspore as ms
import numpy as np
from mindspore import Tensor, amp, nn, ops

from monitor import TrainerMon

from .answers import Answer, is_right

FAULTS, HEALTHY = {}, {}
WIDTH, LENGTH, CLASSES = 16, 6, 4


class Attention(nn.Cell):
    def __init__(self):
        super().__init__()
        self.inner = nn.MultiheadAttention(WIDTH, 2, batch_first=True)

    def construct(self, x, padding):
        return self.inner(x, x, x, key_padding_mask=padding, need_weights=False)[0]


class Slot(nn.Cell):
    """Where a scenario puts its own operators."""

    def __init__(self):
        super().__init__()
        self.function = lambda x: x * 1

    def construct(self, x):
        return self.function(x)


class Model(nn.Cell):
    def __init__(self, with_attention):
        super().__init__()
        self.stem, self.attention = nn.Dense(8, WIDTH), Attention() if with_attention else None
        self.layer, self.act, self.slot = nn.Dense(WIDTH, 2 * WIDTH), nn.ReLU(), Slot()
        self.head = nn.Dense(2 * WIDTH, CLASSES)

    def construct(self, x, padding):
        x = self.stem(x)
        x = x if self.attention is None else x + self.attention(x, padding)
        return self.head(self.slot(self.act(self.layer(x))).mean(1))


class Job:
    def __init__(self, seed, with_attention):
        ms.set_seed(seed)
        self.random = np.random.default_rng(seed)
        self.model = Model(with_attention).set_train()
        self.teacher = self.random.normal(size=(8, CLASSES))
        self.lr, self.scaler, self.accumulation, self.step, self.size = 3e-3, None, 1, 0, 32
        self.before_step = lambda: None
        self.edit = lambda inputs, padding, labels: None
        self.loss = ops.cross_entropy
        self.optimizer = None

    def draw(self):
        inputs = self.random.normal(size=(self.size, LENGTH, 8)).astype(np.float32)
        labels = (inputs.mean(1) @ self.teacher).argmax(1).astype(np.int32)
        padding = np.zeros((self.size, LENGTH), np.float32)
        padding[::2, -1] = -np.inf
        self.edit(inputs, padding, labels)
        return Tensor(inputs), Tensor(padding), Tensor(labels)

    def forward(self, inputs, padding, labels):
        loss = self.loss(self.model(inputs, padding), labels) / self.accumulation
        return self.scaler.scale(loss) if self.scaler else loss

    def run(self, steps, config):
        """Returns the closed monitor."""
        scaler, self.optimizer = (
            self.scaler,
            self.optimizer or nn.AdamWeightDecay(self.model.trainable_params(), self.lr),
        )
        differentiate = ms.value_and_grad(self.forward, None, self.optimizer.parameters)
        with TrainerMon(config).monitor(self.model, self.optimizer, scaler=scaler) as monitor:
            for self.step in range(steps):
                self.before_step()
                losses, parts = zip(*(differentiate(*self.draw()) for _ in range(self.accumulation)), strict=True)
                loss, gradients = sum(losses), tuple(sum(one[1:], one[0]) for one in zip(*parts, strict=True))
                monitor.log(loss=scaler.unscale(loss) if scaler else loss)
                if not scaler:
                    self.optimizer(gradients)
                    continue
                if is_finite := amp.all_finite(gradients):
                    self.optimizer(scaler.unscale(gradients))
                scaler.adjust(is_finite)
        return monitor


def scenario(table, steps, with_attention=False, earliest=25):
    """A fault starts a little after `earliest`, and its `steps` are run after that."""

    def register(function):
        table[function.__name__] = function, steps, with_attention, earliest
        return function

    return register


def once(job, at, spoil):
    job.edit = lambda *batch: spoil(*batch) if job.step == at else None


def from_step(job, at, function):
    job.model.slot.function = lambda x: function(x) if job.step >= at else x * 1


@scenario(FAULTS, 3, earliest=3)
def nan_in_the_batch(job, at):
    once(job, at, lambda inputs, _, __: inputs.put(7, np.nan))
    return Answer(at, ("data",))


@scenario(FAULTS, 5)
def fill_value_in_the_batch(job, at):
    once(job, at, lambda inputs, _, __: inputs.put(7, -9999))
    return Answer(at, ("data",))


@scenario(FAULTS, 3, earliest=3)
def nan_only_in_backward(job, at):
    from_step(job, at, lambda x: x + 1e-3 * ops.where(x > 0.5, ops.sqrt(x * (x > 0.5)), ops.zeros_like(x)))
    return Answer(at, ("backward",), ("slot",))


@scenario(FAULTS, 9, earliest=3)
def loss_scale_collapse(job, at):
    job.scaler = amp.DynamicLossScaler(1024, 2, 1000)
    return nan_only_in_backward(job, at)


@scenario(FAULTS, 3, earliest=3)
def log_of_zero_in_the_loss(job, at):
    job.loss = lambda logits, labels: (
        ops.cross_entropy(logits, labels) - 1e-3 * ops.log(logits.abs().mean() * float(job.step != at))
    )
    return Answer(at, ("loss",), ("loss",))


@scenario(FAULTS, 13, earliest=3)
def stray_stop_gradient(job, at):
    from_step(job, at, ops.stop_gradient)
    return Answer(at, ("backward",), ("layer", "stem"))


@scenario(FAULTS, 4, earliest=10)
def optimizer_state_reset(job, at):
    def lose_the_moments():
        for moment in (*job.optimizer.moments1, *job.optimizer.moments2) if job.step == at else ():
            moment.set_data(ops.zeros_like(moment))

    job.before_step = lose_the_moments
    return Answer(at, ("update",))


@scenario(FAULTS, 30)
def dead_relus(job, at):
    bias = job.model.layer.bias
    job.before_step = lambda: bias.set_data(bias - 20) if job.step == at else None
    return Answer(at, ("forward",), ("layer", "act"), sudden=False)


@scenario(HEALTHY, 40, with_attention=True)
def masks_with_minus_infinity(job):
    """The batches have them already."""


@scenario(HEALTHY, 40)
def warm_up_from_zero(job):
    job.lr = [3e-3 * min(step / 20, 1) * (0.1 if step > 30 else 1) for step in range(200)]


@scenario(HEALTHY, 40)
def a_scalers_skipped_steps(job):
    job.model.head.to_float(ms.float16)
    job.loss = lambda logits, labels: ops.cross_entropy(logits.astype(ms.float32), labels)
    job.scaler = amp.DynamicLossScaler(2.0**23, 2, 10)


@scenario(HEALTHY, 40)
def accumulation_and_variable_sizes(job):
    job.accumulation = 2
    job.before_step = lambda: setattr(job, "size", int(job.random.choice([8, 16, 32])))


@scenario(HEALTHY, 40)
def frozen_layers_and_evaluation(job):
    for parameter in job.model.stem.trainable_params():
        parameter.requires_grad = False

    def evaluate():
        if job.step % 10 == 5:
            job.model.set_train(False)(*job.draw()[:2])
            job.model.set_train()

    job.before_step = evaluate


def run(name, seed, config):
    """Returns the answer, which is None for a healthy job, and the incidents."""
    prepare, steps, with_attention, earliest = (FAULTS | HEALTHY)[name]
    job = Job(seed, with_attention)
    answer = prepare(job, earliest + int(job.random.integers(4))) if name in FAULTS else prepare(job)
    return answer, job.run(steps + (answer.step if answer else 0), config).incidents


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(1, 1 + parser.parse_args().seeds)
    logging.getLogger("trainermon").setLevel(logging.CRITICAL)
    for name in FAULTS | HEALTHY:
        results = [run(name, seed, {"format": "api"}) for seed in seeds]
        wrong = [
            (a, [(i.rule, i.step, i.phase, i.name) for i in found]) for a, found in results if not is_right(a, found)
        ]
        print(f"{name:35} {len(seeds) - len(wrong)}/{len(seeds)}", *wrong, flush=True)


if __name__ == "__main__":
    main()
