"""A small transformer in PyTorch. It writes its weights and data for the port, and records three steps.

python examples/porting/original.py
"""

import math

import numpy as np
import torch
from torch import nn

from monitor import PrecisionDebugger, TrainerMon

VOCABULARY, LENGTH, WIDTH, HEADS, STEPS = 50, 12, 32, 4, 3


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).view(len(x), LENGTH, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        scores = q @ k.transpose(-1, -2) / math.sqrt(WIDTH // HEADS)
        future = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
        weights = scores.masked_fill(future, -math.inf).softmax(-1)
        return self.out((weights @ v).transpose(1, 2).reshape(x.shape))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attention, self.norm2 = nn.LayerNorm(WIDTH), Attention(), nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions(torch.arange(LENGTH))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def main():
    torch.manual_seed(0)
    model, batches = Transformer(), torch.randint(VOCABULARY, (STEPS, 4, LENGTH + 1))
    np.savez("start.npz", batches=batches.numpy(), **{name: one.numpy() for name, one in model.state_dict().items()})
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    debugger = PrecisionDebugger(task="statistics", level="mix", dump_path="original/dump")
    with TrainerMon({"output_dir": "original/run"}).monitor(model, optimizer) as monitor:
        for batch in batches:
            debugger.start(model)
            loss = nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
            loss.backward()
            debugger.stop()
            debugger.step()
            optimizer.step()
            optimizer.zero_grad()
            monitor.log(loss=loss)
            print(f"loss {loss.item():.6f}")


if __name__ == "__main__":
    main()
