"""The share of calls that `trainermon check` judges on correct training steps, and what it says of them."""

import argparse
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
from torch import nn

from dumps_to_tb.check.walk import check_dump
from dumps_to_tb.dump_files import dump_at
from monitor import PrecisionDebugger
from monitor.accuracy.known import RANDOM, UNWRITTEN
from monitor.accuracy.options import Options

PRECISIONS = ("float32", "bfloat16", "float16", "autocast")


def gpt2(width, layers):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_embd=width, n_layer=layers, n_head=4, vocab_size=4 * width, bos_token_id=0, eos_token_id=0)
    return _language_model(GPT2LMHeadModel(config), width)


def llama(width, layers):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "vocab_size": 4 * width}
    config = LlamaConfig(num_hidden_layers=layers, num_attention_heads=4, num_key_value_heads=2, **sizes)
    return _language_model(LlamaForCausalLM(config), width)


def _language_model(model, width):
    tokens = torch.randint(model.config.vocab_size, (2, width // 2))
    mask = torch.ones_like(tokens)
    mask[1, -3:] = 0
    return model, lambda dtype: model(tokens, attention_mask=mask, labels=tokens).loss


def convnet(width, layers):
    channels = width // 4
    blocks = [
        (nn.Conv2d(channels, channels, 3, padding=1, groups=1 + at % 2), nn.BatchNorm2d(channels), nn.ReLU(True))
        for at in range(layers)
    ]
    model = nn.Sequential(
        *(nn.Conv2d(3, channels, 5, stride=2), nn.GroupNorm(2, channels), nn.GELU(), nn.MaxPool2d(3, 2)),
        *(layer for block in blocks for layer in block),
        *(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Dropout(0.1), nn.Linear(4 * channels, 10)),
    )
    images, labels = torch.randn(8, 3, 32, 32), torch.randint(10, (8,))
    return model, lambda dtype: nn.functional.cross_entropy(model(images.to(dtype)), labels)


MODELS = {"GPT-2": gpt2, "Llama": llama, "conv net": convnet}


def training_step(name, precision, width=64, layers=2):
    """With clipping and AdamW."""
    torch.manual_seed(0)
    model, loss_of = MODELS[name](width, layers)
    dtype = torch.float32 if precision == "autocast" else getattr(torch, precision)
    optimizer = torch.optim.AdamW(model.to(dtype).train().parameters(), eps=1e-4, foreach=True)

    def step():
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
            loss = loss_of(dtype)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return step


def dumped(step, task, directory):
    debugger = PrecisionDebugger(task=task, level="L1", dump_path=directory)
    debugger.start()
    step()
    debugger.stop()
    debugger.step()
    return dump_at(directory)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--task", choices=("tensor", "statistics"), default="tensor")
    given = parser.parse_args()
    print("| Model | Precision | Calls | Deterministic | Checked | Warnings | Errors | CPU seconds |")
    print("|---|---|---|---|---|---|---|---|")
    for name in MODELS:
        for precision in PRECISIONS:
            with tempfile.TemporaryDirectory() as directory:
                step = training_step(name, precision, given.width, given.layers)
                files, start = dumped(step, given.task, Path(directory)), time.process_time()
                verdicts = check_dump(files, Options()).verdicts
            seconds = time.process_time() - start
            counts = Counter(one.status for one in verdicts if one.message not in (RANDOM, UNWRITTEN))
            share = 1 - counts["skipped"] / counts.total()
            cells = (
                len(verdicts),
                counts.total(),
                f"{share:.1%}",
                counts["warning"],
                counts["error"],
                f"{seconds:.1f}",
            )
            print(f"| {name} | {precision} | {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
