"""A small job that every stack trains, and the same job in one process, which says what the monitor must record."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from torch import nn

from support import oracle

STEPS, MICRO_STEPS, CLIP, RATE = 3, 2, 0.05, 0.01


class Block(nn.Module):
    is_spoilt = False

    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(6), nn.Linear(6, 10), nn.Linear(10, 6)

    def forward(self, x):
        change = self.down(self.up(self.norm(x)).tanh())
        return x + (change * (x - 9).sqrt() if self.is_spoilt else change)


class Net(nn.Module):
    """Its sizes are odd, so that shards are padded, uneven and sometimes empty."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.blocks, self.head = nn.Linear(5, 6), nn.Sequential(Block(), Block()), nn.Linear(6, 1)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))


def batch(step, micro_step, replica):
    generator = torch.Generator().manual_seed(100 * step + 10 * micro_step + replica)
    return torch.randn(4, 5, generator=generator), torch.randn(4, 1, generator=generator)


def loss_of(output, target):
    return (output.float() - target).square().mean()


def groups(model):
    """Two, with rates of their own."""
    named = list(model.named_parameters())
    biases, others = ([p for name, p in named if name.endswith("bias") is wanted] for wanted in (True, False))
    return [{"params": others, "lr": RATE}, {"params": biases, "lr": 2 * RATE}]


def adam(parameters):
    # A large eps, so that Adam does not blow up the rounding in which a stack differs from the oracle.
    return torch.optim.Adam(parameters, RATE, eps=1e-3)


def expected(replicas, has_groups=True):
    """By kind and step, the whole tensors by name. `own` is by step, micro-step and replica."""
    model, found = Net(), defaultdict(dict)
    optimizer = adam(groups(model) if has_groups else model.parameters())
    names, parameters = zip(*model.named_parameters(), strict=True)
    for step in range(STEPS):
        optimizer.zero_grad()
        outputs = []
        for micro_step in range(MICRO_STEPS):
            for replica in range(replicas):
                inputs, target = batch(step, micro_step, replica)
                outputs.append(model(inputs))
                loss = loss_of(outputs[-1], target) / MICRO_STEPS
                own = torch.autograd.grad(loss, parameters, retain_graph=True)
                found["own"][step, micro_step, replica] = dict(zip(names, own, strict=True))
                (loss / replicas).backward()
        found["output"][step] = torch.cat(outputs[:replicas])
        found["grad_reduced"][step], before = oracle.gradients(model), oracle.weights(model)
        nn.utils.clip_grad_norm_(parameters, CLIP)
        optimizer.step()
        found["param_origin"][step], found["param_updated"][step] = before, oracle.weights(model)
        found["update"][step] = {name: now - before[name] for name, now in oracle.weights(model).items()}
        for key in ("exp_avg", "exp_avg_sq"):
            found[key][step] = {name: optimizer.state[p][key].clone() for name, p in model.named_parameters()}
    return found


def assert_unharmed(trained):
    for results in trained.ranks:
        torch.testing.assert_close(results["monitored"], results["plain"], rtol=0, atol=0, equal_nan=True)


def assert_close(row, tensor, rtol):
    """To the size of the tensor: a stack adds in another order, so a small element has a larger relative error."""
    wanted = oracle.summary(tensor)
    size = max(abs(wanted["min"]), abs(wanted["max"]))
    for op in ("norm", "min", "max", "mean"):
        assert row[op] == pytest.approx(wanted[op], rel=rtol, abs=rtol * size), f"{op} of {dict(row)}"


def by_key(frame, *keys):
    rows = {tuple(map(row.get, keys)): row for row in frame.to_dict("records")}
    assert len(rows) == len(frame)
    return rows


def assert_whole_tensors(run, wanted, rtol=2e-4):
    for kind in ("grad_reduced", "param_origin", "param_updated", "update", "exp_avg", "exp_avg_sq"):
        rows = by_key(run.stats(kind, merge_ranks=True), "step", "name")
        for step, tensors in wanted[kind].items():
            assert sorted(name for at, name in rows if at == step) == sorted(tensors), (kind, step)
            for name, tensor in tensors.items():
                row = rows[step, name]
                assert_close(row, tensor, rtol)
                assert row["shape"] == str(list(tensor.shape))
                if kind == "update" and (norm := wanted["param_origin"][step][name].norm()):
                    assert row["ratio"] == pytest.approx(float(tensor.norm() / norm), rel=rtol)
    histograms = run.histograms("grad_reduced", steps=2, merge_ranks=True)
    sizes = {name: tensor.numel() for name, tensor in wanted["grad_reduced"][2].items()}
    assert dict(zip(histograms.name, map(sum, histograms.counts), strict=True)) == sizes


def assert_own_gradients(run, wanted, rtol=2e-4, factor=1):
    """Where each rank is a replica."""
    rows = by_key(run.stats("grad_unreduced"), "step", "micro_step", "rank", "name")
    assert len(rows) == sum(map(len, wanted["own"].values()))
    for (step, micro_step, rank), tensors in wanted["own"].items():
        for name, tensor in tensors.items():
            assert_close(rows[step, micro_step, rank, name], tensor * factor, rtol)


def assert_stable_ranks(run, wanted, modules, rtol=0.01):
    rows = run.stats("linear_hook", steps=2, merge_ranks=True)
    assert sorted(rows.name) == sorted(modules)
    for name, largest in zip(rows.name, rows.kernel_norm, strict=True):
        weight = oracle.as_float64(wanted["param_origin"][2][f"{name}.weight"])
        assert largest == pytest.approx(np.linalg.norm(weight, 2), rel=rtol)


def gaps(run, rank=None):
    return {gap.part for one in run._files.descriptions if rank in (None, one.process.rank) for gap in one.gaps}


LINEARS = [name for name, module in Net().named_modules() if isinstance(module, nn.Linear)]
