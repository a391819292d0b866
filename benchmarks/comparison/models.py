"""The jobs. Each is built from one seed, so that every copy of it computes the same."""

import torch
import torch.nn.functional as F
from torch import nn

BLOCKS = 22
"""Of the model of tiny layers. Ten times as many write 15,000 rows a step."""


class Job:
    def __init__(self, model, draw, loss):
        self.model, self.draw, self.loss = model.train(), draw, loss
        self.optimizer = torch.optim.AdamW(model.parameters())

    def batch(self, seed):
        return self.draw(torch.Generator().manual_seed(seed))

    def step(self, batch):
        loss = self.loss(self.model, batch)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


def gpt2_model(layers=4, width=256, vocabulary=4096):
    import transformers

    transformers.logging.set_verbosity_error()
    sizes = {"n_layer": layers, "n_embd": width, "n_head": 4, "vocab_size": vocabulary, "n_positions": 256}
    dropouts = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0))


def _language_model(model, *shape):
    return Job(
        model,
        lambda random: torch.randint(model.config.vocab_size, shape, generator=random),
        lambda model, tokens: model(tokens, labels=tokens).loss,
    )


def gpt2(dtype=torch.float32):
    return _language_model(gpt2_model().to(dtype), 8, 256)


def small_gpt2(dtype):
    return _language_model(gpt2_model(1, 32, 64).to(dtype), 2, 16)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def _classifier(model, *shape):
    return Job(
        model,
        lambda random: (torch.randn(shape, generator=random), torch.randint(10, shape[:1], generator=random)),
        lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]),
    )


def conv_net():
    def conv(inputs, outputs, stride=1):
        return nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()

    layers = []
    for inputs, width, stride in ((3, 32, 1), (32, 64, 2), (64, 128, 2)):
        layers += [*conv(inputs, width, stride), Residual(*conv(width, width), *conv(width, width))]
    return _classifier(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)), 32, 3, 32, 32)


def tiny_layers(blocks=BLOCKS):
    layers = [Residual(nn.LayerNorm(32), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32)) for _ in range(blocks)]
    return _classifier(nn.Sequential(*layers, nn.LayerNorm(32), nn.Linear(32, 10)), 16, 32)


def perceptron():
    return _classifier(nn.Sequential(nn.Linear(32, 10)), 16, 32)


_MAKERS = {
    "gpt2": gpt2,
    "gpt2-bf16": lambda: gpt2(torch.bfloat16),
    "conv": conv_net,
    "tiny": tiny_layers,
    "tiny-x10": lambda: tiny_layers(10 * BLOCKS),
    "perceptron": perceptron,
}


def build(name):
    torch.manual_seed(0)
    return _MAKERS[name]()
