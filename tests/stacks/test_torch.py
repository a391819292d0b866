"""The ways of distributing a job that torch itself has."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from support import oracle, stacks
from support.stacks import CLIP, MICRO_STEPS, STEPS, Block, Net, adam, batch, groups, loss_of
from torch import nn

from dumps_to_tb.discovery import find_runs
from dumps_to_tb.index.followed import FollowedRun
from dumps_to_tb.views import lines

pytestmark = pytest.mark.slow


def train(model, optimizer, *, replica=None, no_sync=None, clip=None, spoilt=None):
    """`spoilt` is the step in which rank 1 gets a NaN from inside the model."""
    losses, replica = [], dist.get_rank() if replica is None else replica
    for step in range(STEPS):
        optimizer.zero_grad()
        for micro_step in range(MICRO_STEPS):
            inputs, target = batch(step, micro_step, replica)
            Block.is_spoilt = step == spoilt and dist.get_rank() == 1
            with no_sync() if no_sync and micro_step < MICRO_STEPS - 1 else nullcontext():
                losses.append(loss_of(model(inputs), target) / MICRO_STEPS)
                losses[-1].backward()
        (clip or partial(nn.utils.clip_grad_norm_, list(model.parameters())))(CLIP)
        optimizer.step()
    Block.is_spoilt = False
    weights = [getattr(p, "_local_tensor", p).detach().clone() for p in model.parameters()]
    return [loss.detach() for loss in losses], weights, torch.get_rng_state()


def ddp(attach, sync_always=False, config=None, **options):
    model = nn.parallel.DistributedDataParallel(Net(), **options)
    attach(model, optimizer := adam(groups(model)), config=config)
    return train(model, optimizer, no_sync=None if sync_always else model.no_sync)


def zero_redundancy(attach):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = nn.parallel.DistributedDataParallel(Net())
    attach(model, optimizer := ZeroRedundancyOptimizer(groups(model), torch.optim.Adam, eps=1e-3))
    return train(model, optimizer, no_sync=model.no_sync)


def fsdp1(attach, use_orig_params, strategy="FULL_SHARD", syncs=True, spoilt=None):
    from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, wrap

    model = FullyShardedDataParallel(
        Net(),
        sharding_strategy=ShardingStrategy[strategy],
        auto_wrap_policy=wrap.ModuleWrapPolicy({Block}),
        use_orig_params=use_orig_params,
        device_id=torch.device("cpu"),
    )
    attach(model, optimizer := adam(groups(model) if use_orig_params else model.parameters()))
    return train(model, optimizer, no_sync=None if syncs else model.no_sync, clip=model.clip_grad_norm_, spoilt=spoilt)


def fsdp2(attach, recomputes=False, spoilt=None, config=None):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp import fully_shard

    model = Net()
    for index, block in enumerate(model.blocks):
        model.blocks[index] = fully_shard(checkpoint_wrapper(block) if recomputes else block)
    optimizer = adam(groups(fully_shard(model)))
    with torch.no_grad():  # which leaves the root's weights gathered
        model(batch(0, 0, 0)[0])
    attach(model, optimizer, config=config)
    clip = partial(nn.utils.clip_grad_norm_, [p for group in optimizer.param_groups for p in group["params"]])
    return train(model, optimizer, spoilt=spoilt, clip=clip)


def tensor_parallel(attach, spoilt=None):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    plan = {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}
    model = parallelize_module(Net(), init_device_mesh("cpu", (2,)), plan)
    attach(model, optimizer := adam(groups(model)))
    return train(model, optimizer, replica=0, clip=partial(clip_mixed, list(model.parameters())), spoilt=spoilt)


def clip_mixed(parameters, limit, across_ranks=False):
    whole = [p.grad.full_tensor() if hasattr(p.grad, "full_tensor") else p.grad for p in parameters]
    squares = sum(gradient.square().sum() for gradient in whole)
    if across_ranks:
        dist.all_reduce(squares)
    for parameter in parameters:
        parameter.grad.mul_(min(1.0, limit / (float(squares.sqrt()) + 1e-6)))


def pipeline(attach, schedule):
    from torch.distributed import pipelining

    net, rank, count = Net(), dist.get_rank(), 2 if schedule == "Schedule1F1B" else 4
    layers = [net.stem, *net.blocks, net.head]
    chunks = [nn.Sequential(*layers[at * 4 // count : (at + 1) * 4 // count]) for at in range(rank, count, 2)]
    stages = [pipelining.PipelineStage(one, rank + 2 * at, count, torch.device("cpu")) for at, one in enumerate(chunks)]
    plan = getattr(pipelining, schedule)(stages if count > 2 else stages[0], MICRO_STEPS, loss_of)
    attach(chunks, optimizer := adam(groups(nn.ModuleList(chunks))))
    parameters, losses = list(nn.ModuleList(chunks).parameters()), []
    for step in range(STEPS):
        optimizer.zero_grad()
        inputs, target = map(torch.cat, zip(*(batch(step, micro, 0) for micro in range(MICRO_STEPS)), strict=True))
        plan.step(inputs) if rank == 0 else plan.step(target=target, losses=losses)
        clip_mixed(parameters, CLIP, across_ranks=True)
        optimizer.step()
    return [loss.detach() for loss in losses], [parameter.detach() for parameter in parameters]


DATA_PARALLEL = {
    "ddp": ddp,
    "ddp_bucket_views": partial(ddp, sync_always=True, gradient_as_bucket_view=True),
    "zero_redundancy": zero_redundancy,
    "fsdp1_flat": partial(fsdp1, use_orig_params=False),
    "fsdp1_flat_no_sync": partial(fsdp1, use_orig_params=False, strategy="SHARD_GRAD_OP", syncs=False),
    "fsdp1_original": partial(fsdp1, use_orig_params=True),
    "fsdp1_unsharded": partial(fsdp1, use_orig_params=True, strategy="NO_SHARD", syncs=False),
    "fsdp2": fsdp2,
    "fsdp2_recomputed": partial(fsdp2, recomputes=True),
}
PIPELINES = {
    name: partial(pipeline, schedule=name)
    for name in ("Schedule1F1B", "ScheduleInterleaved1F1B", "ScheduleInterleavedZeroBubble")
}
SPOILT = {
    "fsdp1_spoilt": partial(fsdp1, use_orig_params=False, spoilt=1),
    "fsdp2_spoilt": partial(fsdp2, spoilt=1),
    "tensor_parallel_spoilt": partial(tensor_parallel, spoilt=1),
}
SCENARIOS = DATA_PARALLEL | PIPELINES | SPOILT
SCENARIOS |= {"tensor_parallel": tensor_parallel, "one_rank": partial(fsdp2, config={"module_ranks": [1]})}


@pytest.mark.parametrize("name", SCENARIOS)
def test_training_keeps_its_bits(on_ranks, name):
    stacks.assert_unharmed(on_ranks(name))


@pytest.mark.parametrize("name", DATA_PARALLEL)
def test_data_parallel_ranks_give_the_numbers_of_one_process(on_ranks, name):
    run, wanted = on_ranks(name).run, stacks.expected(replicas=2, has_groups="flat" not in name)
    assert run.ranks == [0, 1] and not run.incidents and not stacks.gaps(run)
    stacks.assert_whole_tensors(run, wanted)
    stacks.assert_own_gradients(run, wanted)
    stacks.assert_stable_ranks(run, wanted, stacks.LINEARS)
    outputs = run.stats("actv", names="head.output", merge_ranks=True)
    stacks.assert_close(oracle.one_row(outputs, "head.output", step=2, micro_step=0), wanted["output"][2], 2e-4)
    norms = run.stats("scalars", steps=2).query("name == 'grad_norm'").value
    whole = torch.cat([gradient.flatten() for gradient in wanted["grad_reduced"][2].values()]).norm()
    is_sharded = name.startswith("fsdp") and "unsharded" not in name
    assert list(norms) == pytest.approx([] if is_sharded else [float(whole)] * 2, rel=2e-4)


def test_tensor_parallel_shards_combine_and_replicas_count_once(on_ranks):
    run, wanted = on_ranks("tensor_parallel").run, stacks.expected(replicas=1)
    stacks.assert_whole_tensors(run, wanted)
    stacks.assert_stable_ranks(run, wanted, ["stem", "head"])
    assert "the stable rank of tensor-parallel weights" in stacks.gaps(run) and not run.incidents
    net, rows = Net(), run.stats("actv", steps=0, merge_ranks=True)
    entering = net.stem(batch(0, 0, 0)[0])
    hidden = net.blocks[0].up(net.blocks[0].norm(entering))
    tensors = {"up.output": hidden, "down.output": net.blocks[0].down(hidden.tanh()), "input": entering}
    for name, tensor in tensors.items():
        stacks.assert_close(oracle.one_row(rows, f"blocks.0.{name}", micro_step=0), tensor, 1e-5)
    own = run.stats("grad_unreduced", steps=0, merge_ranks=True)
    for name, tensor in wanted["own"][0, 1, 0].items():
        stacks.assert_close(oracle.one_row(own, name, micro_step=1), tensor, 2e-4)


@pytest.mark.parametrize("name", PIPELINES)
def test_pipeline_stages_stay_apart_though_their_names_are_alike(on_ranks, name):
    run, wanted = on_ranks(name).run, stacks.expected(replicas=1)
    places = [(0, 0, "0"), (0, 0, "1"), (1, 0, "0"), (1, 0, "1")]
    places = places if name == "Schedule1F1B" else [(at % 2, at // 2, "0") for at in range(4)]
    layers = dict(zip(("stem", "blocks.0", "blocks.1", "head"), places, strict=True))
    for kind in ("grad_reduced", "update", "exp_avg"):
        rows = run.stats(kind, steps=2, merge_ranks=True)
        assert len(rows) == len(wanted[kind][2])
        for whole, tensor in wanted[kind][2].items():
            layer = next(one for one in layers if whole.startswith(one))
            rank, stage, own = layers[layer]
            row = oracle.one_row(rows, whole.replace(layer, own), pipeline=rank, vpp_stage=stage)
            stacks.assert_close(row, tensor, 2e-4)
    outputs = run.stats("actv", names=".output", ranks=1)
    outputs = outputs[outputs.vpp_stage == outputs.vpp_stage.max()]
    assert list(zip(outputs.step, outputs.micro_step, strict=True)) == [(s, m) for s in range(STEPS) for m in (0, 1)]
    stacks.assert_close(oracle.one_row(outputs, ".output", step=2, micro_step=0), wanted["output"][2], 2e-4)
    assert "grad_norm" not in set(run.stats("scalars").name) and not run.incidents and not stacks.gaps(run)


@pytest.mark.parametrize("name", SPOILT)
def test_a_nan_on_one_rank_is_placed_there(on_ranks, name):
    (first,) = on_ranks(name).run.incidents
    assert (first.rule, first.step, first.rank, first.phase, first.name) == ("non_finite", 1, 1, "forward", "blocks.0")
    assert first.evidence["other_ranks"] == [0]


@pytest.mark.parametrize("name", ["fsdp2", "fsdp1_original", "tensor_parallel", "Schedule1F1B", "one_rank"])
def test_the_plugin_draws_the_whole_models_gradient_norm_or_none(on_ranks, name):
    (files,) = find_runs(on_ranks(name).directory)
    followed = FollowedRun(files)
    found = lines.headlines(followed.look(files).rows, 1, (0, STEPS), norm_from=lines.norm_holders(files, 1))
    followed.close()
    steps = [] if name == "one_rank" else stacks.expected(2 if "fsdp" in name else 1)["grad_reduced"].values()
    wanted = [float(torch.cat([one.flatten() for one in step.values()]).norm()) for step in steps]
    assert found.get("grad_norm", {"high": []})["high"] == pytest.approx(wanted, rel=2e-4)


def test_one_ranks_shard_is_not_passed_off_as_the_whole(on_ranks):
    run = on_ranks("one_rank").run
    assert run.ranks == [1]
    assert oracle.one_row(run.stats("param_origin"), "stem.weight", step=0)["shape"] == "[3, 5]"
    with pytest.warns(UserWarning, match="stem.weight is sharded"):
        assert run.stats("param_origin", names="stem.weight", merge_ranks=True).empty
