"""DeepSpeed on its CPU accelerator."""

from functools import partial
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from support import stacks
from support.stacks import CLIP, MICRO_STEPS, STEPS, Block, Net, adam, batch, groups, loss_of

from monitor import TrainingStopped

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("deepspeed"), reason="needs the extra `dev`, on Linux"),
]
PRELOAD = ["deepspeed"]


def engine_for(stage, **settings):
    import deepspeed

    # It would compile C++ for a faster all-reduce. As an attribute, `deepspeed.comm.torch` is torch itself.
    import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch computes it on any CPU
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": MICRO_STEPS,
        "gradient_clipping": CLIP,
    }
    zero = {"stage": stage, "reduce_bucket_size": 100, "stage3_param_persistence_threshold": 0}
    model = Net()
    config |= {"zero_optimization": zero | settings.pop("zero", {}), "zero_force_ds_cpu_optimizer": False, **settings}
    return deepspeed.initialize(model=model, optimizer=adam(groups(model)), config=config)[0]


def zero(attach, stage, spoilt=None, config=None, passes_optimizer=False, **settings):
    engine, losses = engine_for(stage, **settings), []
    attach(*(engine.module, engine.optimizer) if passes_optimizer else (engine,), config=config)
    dtype = next(engine.parameters()).dtype
    for step in range(STEPS):
        for micro_step in range(MICRO_STEPS):
            inputs, target = batch(step, micro_step, dist.get_rank())
            Block.is_spoilt = step == spoilt and dist.get_rank() == 1
            losses.append(loss_of(engine(inputs.to(dtype)), target))
            engine.backward(losses[-1])
            engine.step()
    Block.is_spoilt = False
    weights = [getattr(p, "ds_tensor", p).detach().clone() for p in engine.parameters()]
    return [loss.detach() for loss in losses], weights, engine.skipped_steps


def stopped(attach):
    """The loss is NaN on both ranks."""
    engine = engine_for(2)
    attach(engine, config={"stop_on": ["non_finite"]})
    before = [parameter.detach().clone() for parameter in engine.parameters()]
    try:
        for _ in range(MICRO_STEPS):
            engine.backward(engine(batch(0, 0, 0)[0]).sum() * torch.nan)
            engine.step()
    except TrainingStopped:
        return "stopped", all(map(torch.equal, before, engine.parameters()))
    return "went on", None


EXACT = {f"stage{stage}": partial(zero, stage=stage) for stage in range(4)}
EXACT |= {f"stage{n}_offloaded": partial(zero, stage=n, zero={"offload_optimizer": {"device": "cpu"}}) for n in (2, 3)}
EXACT["stage2_by_optimizer"] = partial(zero, stage=2, passes_optimizer=True)
HALF = {f"stage{n}_bfloat16": partial(zero, stage=n, bf16={"enabled": True}) for n in (1, 3)}
HALF["stage1_float32_sums"] = partial(zero, stage=1, bf16={"enabled": True}, data_types={"grad_accum_dtype": "fp32"})
HALF |= {f"stage{n}_float16": partial(zero, stage=n, fp16={"enabled": True, "initial_scale_power": 8}) for n in (2, 3)}
UNHARMED = EXACT | HALF | {"spoilt": partial(zero, stage=3, spoilt=1)}
UNHARMED["overflow"] = partial(zero, stage=2, fp16={"enabled": True, "initial_scale_power": 20, "hysteresis": 1})
UNHARMED["one_rank"] = partial(zero, stage=3, config={"module_ranks": [0]})
SCENARIOS = UNHARMED | {"stopped": stopped}


@pytest.mark.parametrize("name", UNHARMED)
def test_training_keeps_its_bits(on_ranks, name):
    stacks.assert_unharmed(on_ranks(name))


def gradient_norm(wanted, step):
    return float(torch.cat([gradient.flatten() for gradient in wanted["grad_reduced"][step].values()]).norm())


@pytest.mark.parametrize("name", EXACT)
def test_each_stage_gives_the_numbers_of_one_process(on_ranks, name):
    run, wanted = on_ranks(name).run, stacks.expected(replicas=2)
    assert not run.incidents and not stacks.gaps(run)
    stacks.assert_whole_tensors(run, wanted)
    stacks.assert_own_gradients(run, wanted)
    stacks.assert_stable_ranks(run, wanted, stacks.LINEARS)
    scalars = run.stats("scalars", steps=2, ranks=1).set_index("name").value
    assert scalars["grad_norm"] == pytest.approx(gradient_norm(wanted, 2), rel=2e-4)
    assert (scalars["lr"], scalars["lr/1"]) == (0.01, 0.02)


@pytest.mark.parametrize("name", HALF)
def test_half_precision_gives_unscaled_gradients_and_the_master_weights(on_ranks, name):
    run, wanted = on_ranks(name).run, stacks.expected(replicas=2)
    assert not run.incidents and not stacks.gaps(run)
    for kind in ("grad_reduced", "grad_unreduced"):
        rows = run.stats(kind, names="stem.weight", steps=0, merge_ranks=kind == "grad_reduced")
        tensor = wanted["grad_reduced"][0] if kind == "grad_reduced" else wanted["own"][0, 0, 0]
        stacks.assert_close(rows.iloc[0], tensor["stem.weight"], 0.03)
    assert set(run.stats("param_origin").dtype) == {"torch.float32"}
    scales = run.stats("scalars").query("name == 'loss_scale'").value
    assert list(scales) == ([256] * 2 * STEPS if "_float16" in name else [])


def test_an_overflow_that_is_skipped_is_a_step_and_no_incident(on_ranks):
    trained = on_ranks("overflow")
    skipped = trained.run.stats("scalars", ranks=0).query("name == 'skipped'")
    assert list(skipped.step) == list(range(STEPS)) and skipped.value.sum() == trained.ranks[0]["plain"][2] > 0
    assert not trained.run.incidents


def test_a_nan_on_one_rank_is_placed_there(on_ranks):
    first = on_ranks("spoilt").run.incidents[0]
    assert (first.rule, first.step, first.rank, first.phase, first.name) == ("non_finite", 1, 1, "forward", "blocks.0")


def test_a_stop_comes_before_the_update(on_ranks):
    assert [results["monitored"] for results in on_ranks("stopped").ranks] == [("stopped", True)] * 2
