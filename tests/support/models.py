"""Small real models and loops."""

import torch
from torch import nn


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))


class Lambda(nn.Module):
    """Runs `function(self, *inputs)`, with the given members as children."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def gpt2(attention="sdpa", **settings):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": 2, "n_embd": 32, "n_head": 4, "vocab_size": 64, "n_positions": 32, "initializer_range": 0.2}
    config = GPT2Config(**sizes | settings, bos_token_id=0, eos_token_id=0, attn_implementation=attention)
    return GPT2LMHeadModel(config).train()


def train(model, optimizer, steps=1, width=8):
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(torch.randn(5, width)).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def sgd(model, lr=0.05, **options):
    return torch.optim.SGD(model.parameters(), lr=lr, **options)
