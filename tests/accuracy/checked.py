"""Dumps a function, and checks the dump with the command."""

import json

import torch
from records.written_dumps import dump, trainermon
from torch import nn
from torch.nn import functional as F


def check(path, *options):
    """Each call of its JSON by name, which has to agree with the exit status."""
    result = trainermon("check", path, "--json", *options)
    assert result.exit_code != 2, result.stderr
    calls = json.loads(result.stdout)["calls"]
    assert result.exit_code == any(call["status"] == "error" for call in calls)
    return {call["name"]: call for call in calls}


def refusal(*arguments):
    result = trainermon("check", *arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    return result.stderr


def having(status, calls):
    return [name for name, call in calls.items() if call["status"] == status]


def dumped(directory, step, task="tensor"):
    return dump(directory / "dump", lambda _: step(), task=task)


def small_step(dtype=torch.float32):
    """One step of a block with attention, a convolution and a loss."""
    torch.manual_seed(0)
    first, last, norm, convolution = (
        layer.to(dtype) for layer in (nn.Linear(32, 32), nn.Linear(32, 32), nn.LayerNorm(32), nn.Conv1d(8, 8, 1))
    )
    inputs, labels = 2 * torch.randn(2, 8, 32, dtype=dtype), torch.randint(32, (16,))

    def step():
        hidden = norm(F.gelu(first(inputs)))
        hidden = torch.softmax(hidden @ hidden.transpose(1, 2) / 8, -1) @ convolution(hidden)
        F.cross_entropy(last(hidden).flatten(0, 1), labels).backward()

    return step
