"""Megatron-core. It expects CUDA, so a few of torch's CUDA calls are stood in for; its own code runs as it is."""

from contextlib import nullcontext
from functools import cache, partial
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from support import oracle, stacks
from support.stacks import CLIP, MICRO_STEPS, RATE, STEPS, Block, Net, batch, loss_of

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("megatron"), reason="needs the extra `dev`, on Linux")]
PRELOAD = ["megatron.core.optimizer"]


@cache
def pretend_cuda():
    def on_cpu(make):
        return lambda *args, **kwargs: make(
            *args, **kwargs | ({"device": "cpu"} if kwargs.get("device") == "cuda" else {})
        )

    import megatron.core.optimizer  # noqa: F401  (before the stand-ins, which would mislead its imports)

    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.tensor, torch.zeros = on_cpu(torch.tensor), on_cpu(torch.zeros)
    torch.cuda.FloatTensor = torch.FloatTensor
    kind = torch.Tensor.type
    torch.Tensor.type = lambda self, *to: kind(self, *to) if to else kind(self).replace("torch.", "torch.cuda.")


def split_blocks(model, config):
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

    options = {"config": config, "init_method": torch.nn.init.zeros_, "bias": True, "skip_bias_add": False}
    for block in model.blocks:
        up = ColumnParallelLinear(6, 10, **options)
        down = RowParallelLinear(10, 6, input_is_parallel=True, **options)
        up.weight.data.copy_(block.up.weight.chunk(2)[dist.get_rank()])
        up.bias.data.copy_(block.up.bias.chunk(2)[dist.get_rank()])
        down.weight.data.copy_(block.down.weight.chunk(2, 1)[dist.get_rank()])
        down.bias.data.copy_(block.down.bias)
        for name, layer in (("up", up), ("down", down)):
            layer.register_forward_hook(lambda _module, _args, output: output[0])
            setattr(block, name, layer)


def megatron(attach, is_distributed=False, dtype=torch.float32, tensor=1, loss_scale=None, spoilt=None):
    pretend_cuda()
    from megatron.core import parallel_state
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.transformer import TransformerConfig

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tensor)
    sizes = {"num_layers": 1, "hidden_size": 6, "num_attention_heads": 2, "tensor_model_parallel_size": tensor}
    config, net = TransformerConfig(**sizes, use_cpu_initialization=True), Net()
    if tensor > 1:
        split_blocks(net, config)
    reduction = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=is_distributed)
    model = DistributedDataParallel(config, reduction, net.to(dtype))
    settings = {"lr": RATE, "adam_eps": 1e-3, "weight_decay": 0.0, "clip_grad": CLIP, "loss_scale": loss_scale}
    settings |= {"bf16": dtype is torch.bfloat16, "fp16": dtype is torch.float16, "params_dtype": dtype}
    optimizer = get_megatron_optimizer(OptimizerConfig(use_distributed_optimizer=is_distributed, **settings), [model])
    attach([model], optimizer)
    losses = []
    for step in range(STEPS):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        for micro_step in range(MICRO_STEPS):
            inputs, target = batch(step, micro_step, parallel_state.get_data_parallel_rank())
            Block.is_spoilt = step == spoilt and dist.get_rank() == 1
            with model.no_sync() if micro_step < MICRO_STEPS - 1 else nullcontext():
                losses.append(loss_of(model(inputs.to(dtype)), target) / MICRO_STEPS)
                optimizer.scale_loss(losses[-1]).backward()
        model.finish_grad_sync()
        optimizer.step()
    Block.is_spoilt = False
    return [loss.detach() for loss in losses], [parameter.detach().clone() for parameter in model.parameters()]


EXACT = {"replicated": megatron, "distributed": partial(megatron, is_distributed=True)}
HALF = {
    "bfloat16": partial(megatron, dtype=torch.bfloat16),
    "bfloat16_distributed": partial(megatron, is_distributed=True, dtype=torch.bfloat16),
    "float16_distributed": partial(megatron, is_distributed=True, dtype=torch.float16, loss_scale=256.0),
}
SCENARIOS = EXACT | HALF | {"tensor_parallel": partial(megatron, tensor=2, is_distributed=True)}
SCENARIOS["spoilt"] = partial(megatron, is_distributed=True, spoilt=1)


@pytest.mark.parametrize("name", SCENARIOS)
def test_training_keeps_its_bits(on_ranks, name):
    stacks.assert_unharmed(on_ranks(name))


@pytest.mark.parametrize("name", EXACT)
def test_its_optimizers_give_the_numbers_of_one_process(on_ranks, name):
    run, wanted = on_ranks(name).run, stacks.expected(replicas=2, has_groups=False)
    assert not run.incidents and not stacks.gaps(run)
    stacks.assert_whole_tensors(run, wanted)
    stacks.assert_own_gradients(run, wanted)
    stacks.assert_stable_ranks(run, wanted, stacks.LINEARS)
    whole = torch.cat([gradient.flatten() for gradient in wanted["grad_reduced"][2].values()]).norm()
    assert oracle.one_row(run.stats("scalars"), "grad_norm", step=2, rank=1).value == pytest.approx(
        float(whole), rel=2e-4
    )


@pytest.mark.parametrize("name", HALF)
def test_half_precision_gives_unscaled_gradients_and_the_master_weights(on_ranks, name):
    run, wanted = on_ranks(name).run, stacks.expected(replicas=2, has_groups=False)
    assert not run.incidents and not stacks.gaps(run)
    for kind in ("grad_reduced", "update", "exp_avg"):
        row = oracle.one_row(run.stats(kind, merge_ranks=True), "stem.weight", step=0)
        stacks.assert_close(row, wanted[kind][0]["stem.weight"], 0.03)
        assert row["dtype"] == "torch.float32"


def test_tensor_parallel_shards_combine(on_ranks):
    run, wanted = on_ranks("tensor_parallel").run, stacks.expected(replicas=1, has_groups=False)
    stacks.assert_whole_tensors(run, wanted)
    stacks.assert_stable_ranks(run, wanted, ["stem", "head"])
    assert stacks.gaps(run) == {"the stable rank of tensor-parallel weights"} and not run.incidents


def test_a_nan_on_one_rank_is_placed_there(on_ranks):
    first = on_ranks("spoilt").run.incidents[0]
    assert (first.rule, first.step, first.rank, first.phase, first.name) == ("non_finite", 1, 1, "forward", "blocks.0")
