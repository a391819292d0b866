"""Both trainers on two gloo ranks. Each rank runs this file.

Accelerate and Lightning offer DeepSpeed and FSDP only on a GPU, so their checks of the device are stepped around.
"""

import datetime
import os
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import oracle, stacks, trainers
from support.stacks import CLIP, MICRO_STEPS, STEPS, Block
from support.trainers import assert_like_the_oracle, config, finished, samples, scalar

from monitor import TrainingStopped

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not all(map(find_spec, ["accelerate", "deepspeed", "lightning"])), reason="needs `dev`"),
]
TESTS = Path(__file__).parents[1]
CPU = torch.device("cpu")


def local_weights(model):
    tensors = (getattr(parameter, "ds_tensor", parameter).detach() for parameter in model.parameters())
    return [(tensor.to_local() if hasattr(tensor, "to_local") else tensor).clone() for tensor in tensors]


def data_for(spoilt):
    """Only rank 1 meets the NaN."""
    pairs = zip(samples(replicas=2), samples(replicas=2, spoilt=spoilt), strict=True)
    return [pair[index // 4 % 2] for index, pair in enumerate(pairs)]


def outcome(train, callbacks):
    try:
        train()
    except TrainingStopped as stop:
        callbacks[0].monitor.close()
        return "raised", stop.incident.step
    return "returned", callbacks and callbacks[0].stopped_by and callbacks[0].stopped_by.step


def hugging_face(name, settings, stack=None, spoilt=None, checkpoint=None):
    from accelerate import DistributedType, PartialState

    from monitor.integrations.transformers import TrainerMonCallback

    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 100}
    automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    arguments = {
        None: {"save_strategy": "steps", "save_steps": 2, "ddp_find_unused_parameters": False},
        "deepspeed": {"deepspeed": {"zero_optimization": zero, **dict.fromkeys(automatic, "auto")}},
        "fsdp": {"fsdp": True, "fsdp_config": {"version": 2, "transformer_layer_cls_to_wrap": ["Block"]}},
    }[stack]
    backend = ("gloo", DistributedType.MULTI_GPU if stack else DistributedType.MULTI_CPU)
    callbacks = [TrainerMonCallback(settings, to_loggers=True)] if settings else []
    with mock.patch.object(PartialState, "_prepare_backend", return_value=backend):
        arguments |= {"use_cpu": not stack, "adam_epsilon": 1e-3, "learning_rate": stacks.RATE, "optim": "adamw_torch"}
        trainer = trainers.hugging_face(f"{name}_trainer", callbacks, None, data_for(spoilt), False, **arguments)
        ended = outcome(partial(trainer.train, checkpoint), callbacks)
    return {"weights": local_weights(trainer.model), "logs": trainer.state.log_history, "ended": ended}


def lightning(name, settings, stack=None, spoilt=None):
    import lightning.pytorch as library

    from monitor.integrations.lightning import TrainerMonCallback

    class DeepSpeed(library.strategies.DeepSpeedStrategy):
        setup_environment = library.strategies.DDPStrategy.setup_environment
        root_device = torch.device("cpu", 0)

        def setup_distributed(self):
            self.set_world_ranks()

    class FSDP(library.strategies.FSDPStrategy):
        def _setup_model(self, model):
            from torch.distributed.fsdp import FullyShardedDataParallel, wrap

            policy = wrap.ModuleWrapPolicy([Block])
            return FullyShardedDataParallel(model, device_id=CPU, auto_wrap_policy=policy, use_orig_params=True)

    class Module(trainers.lightning_module(library)):
        def configure_gradient_clipping(self, optimizer, *args, **kwargs):
            if stack == "fsdp":
                self.trainer.model.clip_grad_norm_(CLIP)
            else:
                super().configure_gradient_clipping(optimizer, *args, **kwargs)

    strategy = {None: lambda: "ddp", "deepspeed": partial(DeepSpeed, stage=2, reduce_bucket_size=100), "fsdp": FSDP}
    callbacks = [TrainerMonCallback(settings, to_loggers=True)] if settings else []
    logger = library.loggers.CSVLogger(f"{name}_trainer", version=0)
    arguments = {"strategy": strategy[stack](), "devices": 2, "logger": logger, "log_every_n_steps": 1}
    trainer, model = trainers.lightning_trainer(library, callbacks, **arguments), Module()
    own = [sample for index, sample in enumerate(data_for(spoilt)) if index // 4 % 2 == dist.get_rank()]
    ended = outcome(partial(trainer.fit, model, trainers.loader(own), trainers.loader(samples(1))), callbacks)
    return {"weights": local_weights(model), "ended": ended}


TRAINERS = {"hugging_face": hugging_face, "lightning": lightning}
STACKS = [None, "fsdp", "deepspeed"]


def run_rank():
    import deepspeed
    from deepspeed.comm import torch as backend

    backend.build_shm_op = lambda: None  # it would compile C++ for a faster all-reduce
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", f"file://{Path.cwd()}/store", datetime.timedelta(seconds=90), 2, rank)
    deepspeed.init_distributed("gloo")

    def run(name, train, is_monitored=True, settings=None, **options):
        with mock.patch.dict(os.environ):
            result = train(name, is_monitored and config(name, **settings or {}), **options)
        torch.save(result, f"{name}_{rank}.pt")
        dist.barrier()

    for trainer, train in TRAINERS.items():
        for stack in STACKS:
            run(f"{trainer}_{stack}_plain", train, False, stack=stack)
            run(f"{trainer}_{stack}", train, stack=stack)
        for only in (0, 1):
            run(f"{trainer}_rank{only}", train, settings={"module_ranks": [only]})
        run(f"{trainer}_stopped", train, settings={"stop_on": ["non_finite"], "module_ranks": [1]}, spoilt=1)
    run("resumed", hugging_face, checkpoint="hugging_face_None_trainer/checkpoint-2")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, processes = tmp_path_factory.mktemp("ranks"), []
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"PYTHONPATH": os.pathsep.join([str(TESTS.parent), str(TESTS)])}
    shared |= {"DS_ACCELERATOR": "cpu", "ACCELERATE_TORCH_DEVICE": "cpu"}
    for rank in "01":
        environment = os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank}
        with (root / f"rank{rank}.log").open("w") as log:
            command = [sys.executable, __file__]
            processes.append(subprocess.Popen(command, cwd=root, env=environment, stdout=log, stderr=log))
    try:
        codes = [process.wait(600) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert codes == [0, 0], "\n".join(log.read_text()[-4000:] for log in root.glob("rank*.log"))
    return root


def results(root, name):
    return [torch.load(root / f"{name}_{rank}.pt", weights_only=False) for rank in (0, 1)]


def assert_unharmed(root, name, plain):
    weights = ([result["weights"] for result in results(root, one)] for one in (name, f"{plain}_plain"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("trainer", TRAINERS)
def test_training_keeps_its_bits(root, trainer, stack):
    assert_unharmed(root, f"{trainer}_{stack}", f"{trainer}_{stack}")


@pytest.mark.parametrize("name", [f"hugging_face_{stack}" for stack in STACKS] + ["lightning_None", "lightning_fsdp"])
def test_the_numbers_are_those_of_one_process(root, name):
    assert_like_the_oracle(finished(root / name), 2, has_groups=name.startswith("lightning"))


def test_lightning_with_deepspeed_has_the_gradients_that_deepspeed_clips(root):
    """Both of them divide the loss by the number of micro-batches. The scalar `grad_norm` is DeepSpeed's own."""
    run, wanted = finished(root / "lightning_deepspeed"), stacks.expected(2)
    norm = torch.cat([gradient.flatten() for gradient in wanted["grad_reduced"][0].values()]).norm().item()
    factor, rows = scalar(run, "grad_norm")[0] / norm, run.stats("grad_reduced", merge_ranks=True)
    assert factor in (pytest.approx(1 / MICRO_STEPS, rel=1e-4), pytest.approx(1, rel=1e-4))
    for name, gradient in wanted["grad_reduced"][0].items():
        stacks.assert_close(oracle.one_row(rows, name, step=0), gradient * factor, 2e-4)
    assert list(scalar(run, "loss", 1)) == pytest.approx(trainers.expected_losses(wanted, 1), rel=1e-3)


@pytest.mark.parametrize("only", [0, 1])
@pytest.mark.parametrize("trainer", TRAINERS)
def test_one_rank_may_record_alone(root, trainer, only):
    name = f"{trainer}_rank{only}"
    assert_unharmed(root, name, f"{trainer}_None")
    assert list(finished(root / name).stats("scalars", names="loss")["rank"]) == [only] * STEPS
    if trainer == "lightning":
        logged = (root / f"{name}_trainer" / "lightning_logs" / "version_0" / "metrics.csv").read_text()
    else:
        logged = str(results(root, name)[0]["logs"])
    assert ("trainermon/grad_norm" in logged) == (only == 0)


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_nan_on_one_rank_ends_the_training_of_both(root, trainer):
    wanted = stacks.expected(2, has_groups=trainer == "lightning")["param_updated"][0]
    for result in results(root, f"{trainer}_stopped"):
        assert result["ended"] == ("returned", 1)
        torch.testing.assert_close(result["weights"], list(wanted.values()))
    first = finished(root / f"{trainer}_stopped").incidents[0]
    assert (first.rank, first.phase) == (1, "data")


def test_each_rank_resumes_the_run(root):
    before, after = finished(root / "hugging_face_None"), finished(root / "resumed")
    assert after.run_id == before.run_id
    for rank in (0, 1):
        assert scalar(after, "loss", rank).to_dict() == {2: scalar(before, "loss", rank)[2]}


if __name__ == "__main__":
    run_rank()
