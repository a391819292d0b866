"""Each fault breaks a job by a mechanism seen in practice, and says what the first incident should be."""

import copy

import torch
from torch import nn

from . import models as m
from .answers import Answer

FAULTS = {}


def fault(*models, steps=40):
    """`steps` are run after the fault's start."""

    def register(function):
        FAULTS[function.__name__] = (function, m.with_held_out(models), steps)
        return function

    return register


def put(job, name, module):
    job.model.set_submodule(name, module)


def fresh_copy(module):
    module = copy.deepcopy(module)
    module.reset_parameters()
    return module


def grow(job, at, factor, *weights):
    """Weight decay with the wrong sign."""

    def before_step(step):
        for weight in weights if step >= at else ():
            weight.data.mul_(factor)

    job.before_step = before_step


def spoil_inputs(job, at, spoil):
    def edit(inputs, targets):
        if job.step == at:
            inputs = inputs.clone()
            spoil(inputs)
        return inputs, targets

    job.edit_batches(edit)


@fault(*m.NUMERIC, steps=10)
def nan_in_the_batch(job, at):
    spoil_inputs(job, at, lambda inputs: inputs.view(-1)[7].fill_(torch.nan))
    return Answer(at, ("data",))


@fault(*m.NUMERIC)
def fill_value_in_the_batch(job, at):
    spoil_inputs(job, at, lambda inputs: inputs.view(-1)[7].fill_(-9999))
    return Answer(at, ("data",))


@fault(m.transformer, m.mixture, steps=10)
def fully_masked_row(job, at):
    spoil_inputs(job, at, lambda tokens: tokens[3].zero_())
    return Answer(at, ("forward",), ("attention",))


@fault(m.conv, m.resnet, m.gpt2, m.bert, steps=130)
def half_precision_overflow(job, at):
    job.use_float16()
    grow(job, at, 1.12, job.model.get_submodule(job.layer).weight)
    return Answer(at, ("forward",), (job.layer,), sudden=False)


class SafeRoot(nn.Module):
    """Guards its forward with `where`, which does not guard the backward. The feature is switched on at a step."""

    def __init__(self, is_on):
        super().__init__()
        self.is_on = is_on

    def forward(self, x):
        return x + 1e-3 * torch.where(x > 0, (x * (x > 0)).sqrt(), 0) if self.is_on() else x * 1


@fault(*m.NUMERIC, m.lstm, m.gru, m.gpt2, m.llama, steps=10)
def nan_only_in_backward(job, at):
    put(job, job.layer, nn.Sequential(job.model.get_submodule(job.layer), SafeRoot(lambda: job.step >= at)))
    return Answer(at, ("backward",), (f"{job.layer}.1",))


@fault(m.mlp, m.residual_mlp, m.gpt2, m.llama, steps=20)
def loss_scale_collapse(job, at):
    job.use_float16()
    return nan_only_in_backward(job, at)


@fault(m.conv, m.resnet, m.lstm, m.gpt2, m.bert, steps=10)
def every_label_ignored(job, at):
    job.edit_batches(lambda inputs, targets: (inputs, torch.full_like(targets, -100) if job.step == at else targets))
    return Answer(at, ("loss",), ("loss",))


@fault(m.mlp, m.residual_mlp, m.gpt2, m.llama, steps=5)
def adam_eps_in_float16(job, at):
    job.model.half()
    return Answer(0, ("update",), tuple(dict(job.model.named_parameters())))


@fault(m.mlp, m.residual_mlp, m.lstm, m.gru, m.gpt2, m.llama, steps=20)
def updates_round_away(job, at):
    job.model.bfloat16()
    job.lr = 2e-6
    return Answer(0, ("update",), tuple(dict(job.model.named_parameters())))


@fault(*m.NUMERIC, m.lstm, m.gru, m.gpt2, m.llama, m.bert, steps=20)
def stray_detach(job, at):
    job.model.get_submodule(job.layer).register_forward_hook(lambda _, __, y: y.detach() if job.step >= at else y)
    return Answer(at, ("backward",), (job.layer,))


@fault(m.gpt2, m.llama, steps=20)
def reentrant_checkpoint_with_frozen_inputs(job, at):
    blocks = next(name for name, module in job.model.named_modules() if isinstance(module, nn.ModuleList))
    for module in job.model.modules():
        module.requires_grad_(False) if isinstance(module, nn.Embedding) else None
    for block in job.model.get_submodule(blocks):
        block.forward = _checkpointed(block.forward)
    return Answer(0, ("backward",), (blocks,))


def _checkpointed(forward):
    def run(x, *args, **kwargs):
        return torch.utils.checkpoint.checkpoint(lambda x: forward(x, *args, **kwargs), x, use_reentrant=True)

    return run


@fault(*m.NUMERIC, m.lstm, m.gru, m.llama, m.bert, steps=20)
def head_replaced_after_the_optimizer_was_built(job, at):
    job.optimizer()
    put(job, job.head, fresh_copy(job.model.get_submodule(job.head)))
    return Answer(0, ("update",), (job.head,))


@fault(m.mlp, m.resnet, m.gru, m.transformer, steps=20)
def layer_replaced_during_training(job, at):
    job.before_step = lambda step: step == at and put(job, job.layer, copy.deepcopy(job.model.get_submodule(job.layer)))
    return Answer(at, ("update",), (job.layer,))


@fault(m.conv, m.residual_mlp, m.gpt2, m.bert, steps=20)
def layer_left_out_of_the_optimizer(job, at):
    kept = [parameter for name, parameter in job.model.named_parameters() if not name.startswith(job.layer)]
    job.optimizers = [torch.optim.AdamW(kept, job.lr)]
    return Answer(0, ("update",), (job.layer,))


@fault(*m.SMALL, steps=60)
def gradients_never_zeroed(job, at):
    job.zeroes = lambda step: step < at
    return Answer(at, ("backward",))


@fault(m.conv, m.resnet, steps=20)
def poisoned_batch_norm(job, at):
    job.use_float16()
    spoil_inputs(job, at, lambda inputs: inputs.mul_(1e5))
    return Answer(at, ("data", "forward"), tuple(dict(job.model.named_buffers())))


@fault(*m.NUMERIC, m.lstm, m.gru, m.gpt2, m.llama)
def optimizer_state_lost(job, at):
    if job.head == "head" and at % 2:
        job.optimizers = [torch.optim.SGD(job.model.parameters(), 0.02, momentum=0.9)]
    job.before_step = lambda step: step == at and job.optimizer().state.clear()
    return Answer(at, ("update",))


@fault(*m.SMALL)
def learning_rate_jumps(job, at):
    job.rate = lambda step: 300 if step >= at else 1
    return Answer(at, ("update",))


@fault(m.mlp, m.residual_mlp, m.lstm, m.llama)
def learning_rate_jumps_with_no_loss_logged(job, at):
    job.logs_loss = False
    return learning_rate_jumps(job, at)


@fault(*m.NUMERIC, m.lstm, m.gru, m.gpt2, m.llama)
def learning_rate_too_high_from_the_start(job, at):
    job.lr = 1.0
    return Answer(0, ("update",))


@fault(m.mlp, m.residual_mlp, m.lstm, m.gru, m.gpt2, m.llama, steps=200)
def schedule_that_grows(job, at):
    job.rate = lambda step: 1.04 ** max(step - at, 0)
    return Answer(at, ("update", "forward", "loss"), sudden=False)


@fault(m.mlp, m.residual_mlp)
def labels_in_the_wrong_unit(job, at):
    job.accumulation = 2
    job.edit_batches(lambda inputs, targets: (inputs, targets * 100 if job.step == at else targets))
    return Answer(at, ("loss",), ("loss",))


@fault(*m.TEXT)
def batch_of_garbage(job, at):
    job.edit_batches(lambda x, y: (x, y) if job.step != at else (x, torch.randint_like(y, 1, m.BYTES)))
    return Answer(at, ("loss",), ("loss",))


@fault(*m.TRANSFORMERS, steps=250)
def attention_collapse(job, at):
    name = next(name for name, module in job.model.named_modules() if _queries_and_keys(module))
    grow(job, at, 1.025, *_queries_and_keys(job.model.get_submodule(name)))
    return Answer(at, ("forward",), (name,), sudden=False)


def _queries_and_keys(module):
    if hasattr(module, "c_attn"):
        return [module.c_attn.weight.detach()[:, : 2 * m.WIDTH]]
    return [getattr(module, name).weight for name in ("query", "key", "q_proj", "k_proj") if hasattr(module, name)]


@fault(*m.NUMERIC, m.lstm, m.gru, m.gpt2, m.llama, steps=160)
def rank_collapse(job, at):
    """A low-rank regulariser that is far too strong: it shrinks all singular values but the first."""
    weight = job.model.get_submodule(job.layer).weight

    def shrink(step):
        if step >= at:
            left, values, right = torch.linalg.svd(weight.data.flatten(1), full_matrices=False)
            values[1:] *= 0.97
            weight.data.copy_((left * values @ right).view_as(weight))

    job.before_step = shrink
    return Answer(at, ("update", "forward"), (job.layer,), sudden=False)


@fault(m.mlp, m.residual_mlp, m.lstm, m.gru, m.transformer)
def dead_relus(job, at):
    """A checkpoint of another layer is loaded into this one's bias."""
    job.before_step = lambda step: step == at and job.model.get_submodule(job.layer).bias.data.fill_(-20)
    after = {"fc2": "act2", "mix": "act", "a.up": "a.act"}
    return Answer(at, ("forward",), (job.layer, after.get(job.layer, job.layer)))


@fault(m.mlp, m.gru, steps=30)
def vanishing_gradients(job, at):
    layer = job.model.get_submodule(job.layer)
    width = layer.out_features
    put(job, job.layer, nn.Sequential(layer, *(f for _ in range(8) for f in (nn.Sigmoid(), nn.Linear(width, width)))))
    job.optimizers = [torch.optim.SGD(job.model.parameters(), 0.05)]
    return Answer(0, ("backward",), ("fc1", "embedding", "rnn", job.layer))


@fault(*m.MIXTURES, steps=120)
def router_collapse(job, at):
    """The balancing loss gets the wrong sign."""
    job.before_step = lambda step: setattr(job, "balance", -0.5 if step >= at else 0.02)
    return Answer(at, ("forward",), (job.router,), sudden=False)
