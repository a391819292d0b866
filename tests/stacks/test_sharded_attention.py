"""q and k as DTensors, on two ranks."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import oracle
from support.stacks import assert_unharmed, gaps
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

pytestmark = pytest.mark.slow


class Attention(nn.Module):
    def __init__(self, attend):
        super().__init__()
        torch.manual_seed(0)
        self.attend, self.query, self.key = attend, nn.Linear(8, 32), nn.Linear(8, 32)

    def forward(self, x):
        return self.attend(*(one(x).view(2, 6, 4, 8).transpose(1, 2) for one in (self.query, self.key)))


def data():
    generator = torch.Generator().manual_seed(1)
    return 3 * torch.randn(2, 6, 8, generator=generator), torch.randn(2, 4, 6, 6, generator=generator)


def logits(query, key, bias):
    return query @ key.mT / math.sqrt(8) + bias


def scenario(attend):
    def run(attach):
        mesh, (inputs, bias) = init_device_mesh("cpu", (2,)), data()
        bias = distribute_tensor(bias, mesh, [Shard(1)])
        plan = {name: ColwiseParallel(use_local_output=False) for name in ("query", "key")}
        model = parallelize_module(Attention(lambda query, key: attend(query, key, bias)), mesh, plan)
        attach(model, optimizer := torch.optim.SGD(model.parameters(), 0.1))
        model(inputs).to_local().square().sum().backward()
        optimizer.step()
        return [parameter.to_local().detach() for parameter in model.parameters()]

    return run


def fused(query, key, bias):
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(query, key, key, bias)


def by_position(query, key, bias):
    query, key = query.redistribute(placements=[Shard(2)]), key.redistribute(placements=[Replicate()])
    return fused(query, key, None)


SCENARIOS = {
    "fused": scenario(fused),
    "written out": scenario(lambda *tensors: logits(*tensors).softmax(-1)),
    "by position": scenario(by_position),
}


@pytest.mark.parametrize("name", ["fused", "written out"])
def test_each_rank_has_its_heads_and_merging_gives_them_all(on_ranks, name):
    trained, (inputs, bias) = on_ranks(name), data()
    assert_unharmed(trained)
    expected = oracle.attention(Attention(lambda query, key: logits(query, key, bias))(inputs))
    heads = trained.run.stats("attention_head", merge_ranks=True).sort_values("head")
    assert heads[["entropy", "softmax_max", "max_logit"]].to_numpy() == pytest.approx(expected, rel=1e-4)


def test_another_sharding_is_a_gap(on_ranks):
    trained = on_ranks("by position")
    assert_unharmed(trained)
    assert "attention of ''" in gaps(trained.run)
    assert "attention_hook" not in trained.run.kinds
