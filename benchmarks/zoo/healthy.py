"""Jobs that look odd and are well."""

import math
import random

import torch
import torch.nn.functional as F
from torch import nn

from . import models as m

HEALTHY = {}


def healthy(*models, steps=200):
    def register(function):
        HEALTHY[function.__name__] = (function, m.with_held_out(models), steps)
        return function

    return register


@healthy(*m.SMALL, steps=500)
def plain(job):
    """Among these are tied weights, -inf masks, biases before a BatchNorm and of keys, and idle experts."""


@healthy(*m.PRETRAINED, steps=110)
def fine_tuning(job):
    job.rate = lambda step: min(step / 10, 1)


@healthy(*m.NUMERIC, m.lstm, m.gru)
def sgd_with_no_loss_logged(job):
    job.optimizers = [torch.optim.SGD(job.model.parameters(), 0.02, momentum=0.9, weight_decay=1e-3)]
    job.logs_loss = job.set_to_none = False


@healthy(m.mlp, m.residual_mlp, m.transformer, m.llama)
def scaler_that_skips(job):
    job.use_float16(init_scale=2.0**28, growth_interval=10)


@healthy(m.conv, m.residual_mlp, m.gpt2, m.bert)
def bfloat16_autocast_with_accumulation(job):
    job.autocast, job.accumulation = torch.bfloat16, 2


@healthy(m.mlp, m.conv, m.resnet, m.gru, m.gpt2, m.llama, steps=300)
def warm_up_and_restarts(job):
    job.rate = lambda step: step / 40 if step < 40 else (1 + math.cos(math.pi * ((step - 40) % 80) / 79)) / 2


@healthy(m.mlp, m.resnet, m.lstm, m.bert)
def schedule_with_steps(job):
    job.rate = lambda step: 0.1 if step < 30 else 1 if step < 100 else 0.01 if step < 150 else 1


@healthy(m.mlp, m.conv, m.resnet, m.lstm, m.llama)
def freezing_and_unfreezing(job):
    def before_step(step):
        job.model.requires_grad_(60 <= step < 150)
        job.model.get_submodule(job.head).requires_grad_(True)

    job.before_step = before_step


class LowRank(nn.Module):
    def __init__(self, base, rank=4):
        super().__init__()
        self.base = base
        self.a, self.b = nn.Linear(base.in_features, rank, False), nn.Linear(rank, base.out_features, False)
        nn.init.zeros_(self.b.weight)

    def forward(self, x):
        return self.base(x) + 4 * self.b(self.a(x))


@healthy(m.mlp, m.transformer, m.llama, m.bert)
def lora(job):
    job.model.requires_grad_(False)
    for name, module in list(job.model.named_modules()):
        if isinstance(module, nn.Linear):
            job.model.set_submodule(name, LowRank(module))
    job.rate = lambda step: min(step / 30, 1)


@healthy(m.conv, m.residual_mlp, m.transformer, m.gru)
def head_that_starts_at_zero(job):
    for parameter in job.model.get_submodule(job.head).parameters():
        nn.init.zeros_(parameter)
    job.rate = lambda step: min(step / 50, 1)


@healthy(m.transformer, m.gru)
def masked_logits(job):
    forbidden = torch.arange(m.BYTES) < 8
    head = job.model.get_submodule(job.head)
    head.register_forward_hook(lambda _, __, logits: logits.masked_fill(forbidden, -torch.inf))


@healthy(*m.NUMERIC, m.lstm, m.gpt2, m.llama, steps=300)
def variable_sizes(job):
    draw = job.draw

    def varied():
        length = {"length": random.randint(4, m.LENGTH)} if draw is m.text else {}
        return draw(size=random.choice([2, 3, 4, 8, 16, 32]), **length)

    job.draw = varied


@healthy(m.conv, m.resnet, m.transformer, m.bert)
def evaluation_between_steps(job):
    def evaluate(step):
        if step % 7 == 0:
            inputs, targets = job.draw(size=24)
            with torch.set_grad_enabled(step % 2 == 0):
                job.loss(job.model.eval(), inputs * 50 if inputs.is_floating_point() else inputs, targets)
            job.model.train()

    job.before_step = evaluate


@healthy(m.lstm, m.gru)
def sparse_embeddings(job):
    job.model.embedding.sparse = True
    sparse, *dense = job.model.parameters()
    job.optimizers = [torch.optim.SparseAdam([sparse], job.lr), torch.optim.Adam(dense, job.lr)]


class Branches(nn.Module):
    """One branch runs at a time. A spare head always runs, and is only sometimes in the loss."""

    def __init__(self, trunk, outputs):
        super().__init__()
        self.trunk, self.spare, self.chosen = trunk, nn.Linear(outputs, 1), 0
        self.branches = nn.ModuleList(nn.Linear(outputs, outputs) for _ in range(3))

    def forward(self, x):
        x = self.trunk(x)
        return x + 0.1 * self.branches[self.chosen](x), self.spare(x)


@healthy(m.mlp, m.residual_mlp, steps=300)
def unused_branches(job):
    def loss(model, inputs, targets):
        model.chosen = job.step // 60 % 3
        result, spare = model(inputs)
        return F.mse_loss(result, targets) + (0.01 * spare.square().mean() if job.step % 100 < 40 else 0)

    job.model, job.loss = Branches(job.model, job.model.head.out_features), loss


@healthy(*m.NUMERIC, m.lstm, m.llama, steps=700)
def loss_that_converges_to_zero(job):
    batch = job.draw(size=4)
    job.draw = lambda: batch


@healthy(m.mlp, m.residual_mlp, steps=500)
def two_optimizers_in_turn(job):
    """A GAN, whose generator is the job's model."""
    generator, outputs = job.model, job.model.head.out_features
    critic = nn.Sequential(
        nn.Linear(outputs, 32), nn.LeakyReLU(0.2), nn.Linear(32, 32), nn.LeakyReLU(0.2), nn.Linear(32, 1)
    )
    job.model = nn.ModuleDict({"generator": generator, "critic": critic})
    job.optimizers = [torch.optim.Adam(part.parameters(), 1e-3, (0.5, 0.999)) for part in (critic, generator)]

    def take_step():
        noise, real = job.draw()
        fake = generator(noise)
        job.optimizers[0].zero_grad()
        (F.softplus(-critic(real + 2)) + F.softplus(critic(fake.detach()))).mean().backward()
        job.optimizers[0].step()
        job.optimizers[1].zero_grad()
        loss = F.softplus(-critic(fake)).mean()
        loss.backward()
        job.optimizers[1].step()
        return loss.item()

    job.take_step = take_step
