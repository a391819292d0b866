"""FSDP2 over tensor parallelism, on four ranks."""

import pytest
import torch
import torch.distributed as dist
from support import oracle, stacks
from support.stacks import Block
from torch import nn

pytestmark = pytest.mark.slow

WORLD = 4
PRELOAD = ["torch.distributed.fsdp", "torch.distributed.tensor.parallel"]


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(8, 6), Block())


def tokens(replica):
    return torch.randint(8, (16,), generator=torch.Generator().manual_seed(replica))


def train(attach, has_fsdp):
    """Each call makes its mesh anew, so that equal meshes have other groups."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    plan = {"0": RowwiseParallel(input_layouts=Replicate()), "1.up": ColwiseParallel(), "1.down": RowwiseParallel()}
    model = parallelize_module(net(), mesh["tensor"], plan)
    if has_fsdp:
        fully_shard(model, mesh=mesh["data"])
    attach(model, optimizer := torch.optim.SGD(model.parameters(), 0.1))
    model(tokens(dist.get_rank() // 2 if has_fsdp else 0)).square().mean().backward()
    optimizer.step()
    return [getattr(one, "_local_tensor", one).detach() for one in model.parameters()]


SCENARIOS = {"tensor": lambda attach: train(attach, False), "both": lambda attach: train(attach, True)}


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_ranks_give_the_numbers_of_one_process(on_ranks, name):
    stacks.assert_unharmed(on_ranks(name))
    run, model = on_ranks(name).run, net()
    output = model(torch.cat([tokens(0), tokens(int(name == "both"))]))
    output.square().mean().backward()
    rows = run.stats("grad_reduced", merge_ranks=True)
    for parameter, gradient in oracle.gradients(model).items():
        stacks.assert_close(oracle.one_row(rows, parameter), gradient, 1e-4)
    stacks.assert_close(oracle.one_row(run.stats("actv", merge_ranks=True), ".output"), output, 1e-5)
    assert "the stable rank of tensor-parallel weights" in stacks.gaps(run)
