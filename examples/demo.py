"""Trains a small transformer on Python's own manual until its data loader lets an empty document through.

An empty document is all padding, so its attention has no key to look at, and the softmax of nothing is NaN. The
loss only says that training broke; the monitor says where.
"""

import argparse
import random
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn

from dumps_to_tb import csv2tensorboard_by_step
from monitor import TrainerMon

PAD, BYTES, LENGTH, BATCH = 0, 256, 96, 16
WIDTH, HEADS, LAYERS = 96, 4, 3


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, visible):
        query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        scores = query @ key.mT / query.shape[-1] ** 0.5
        weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
        return self.out((weights @ value).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.norm2 = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x, visible):
        x = x + self.attention(self.norm1(x), visible)
        return x + self.mlp(self.norm2(x))


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.bytes, self.positions = nn.Embedding(BYTES, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BYTES)

    def forward(self, tokens):
        earlier = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()
        visible = earlier & (tokens != PAD)[:, None, None, :]
        x = self.bytes(tokens) + self.positions(torch.arange(LENGTH))
        for block in self.blocks:
            x = block(x, visible)
        return self.head(self.norm(x))


def batches(steps):
    """Paragraphs of the manual, with the markup stripped. Near the end comes one that was nothing but markup."""
    paragraphs = [paragraph for text in topics.values() for paragraph in text.split("\n\n") if len(paragraph) > 40]
    documents = random.Random(0).choices([p for p in paragraphs if any(map(str.isalpha, p))], k=steps * BATCH)
    documents[len(documents) * 19 // 20] = "* * *"
    encoded = [" ".join(document.replace("*", "").split()).encode()[: LENGTH + 1] for document in documents]
    return torch.tensor([list(text.ljust(LENGTH + 1, bytes([PAD]))) for text in encoded]).split(BATCH)


def train(steps, output):
    torch.manual_seed(0)
    model = LanguageModel()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)

    with TrainerMon({"output_dir": output}).monitor(model, optimizer) as monitor:
        for step, tokens in enumerate(batches(steps)):
            logits = model(tokens[:, :-1])
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=PAD)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            monitor.log(loss=loss)
            if step % 50 == 0 or step == steps - 1:
                print(f"step {step:4}  loss {loss.item():.3f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=700)
    parser.add_argument("--output", type=Path, default=Path("demo_output"))
    parser.add_argument("--port", default="6006")
    parser.add_argument("--no-serve", action="store_true", help="end without starting TensorBoard")
    options = parser.parse_args()

    train(options.steps, options.output)
    print(f"\n$ trainermon report {options.output}", flush=True)
    subprocess.run([sys.executable, "-m", "dumps_to_tb", "report", options.output], check=False)
    events = options.output / "events"
    print(f"\n$ csv2tb {options.output} -k grad_reduced -k attention_hook -o {events}", flush=True)
    csv2tensorboard_by_step(options.output, data_type_list=["grad_reduced", "attention_hook"], output_dirpath=events)

    print(f"\n$ tensorboard --logdir {options.output}", flush=True)
    if not options.no_serve:
        print(f"Open http://localhost:{options.port}/#trainermon; Ctrl+C ends it.", flush=True)
        serve = [sys.executable, "-m", "tensorboard.main", "--logdir", options.output, "--port", options.port]
        try:
            subprocess.run(serve, check=True)
        except KeyboardInterrupt:
            print()


if __name__ == "__main__":
    main()
