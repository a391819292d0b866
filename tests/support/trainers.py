"""The job of `support.stacks`, as the Hugging Face Trainer and Lightning train it."""

import json

import pytest
import torch
from torch.utils.data import DataLoader, SequentialSampler

from dumps_to_tb import load_run
from support import stacks
from support.stacks import CLIP, MICRO_STEPS, STEPS, Net, adam, batch, groups, loss_of


def config(directory, **more):
    return {"output_dir": directory, "feature_interval": 2, "ndigits": 9, **more}


def finished(directory):
    """The monitor survives its own faults, so a test has to ask whether it had any."""
    descriptions = [json.loads(path.read_text()) for path in directory.glob("*/run*.json")]
    assert descriptions and all(one["closed"] and not one["gaps"] for one in descriptions), descriptions
    return load_run(directory)


def scalar(run, name, rank=0):
    rows = run.stats("scalars", ranks=rank)
    return rows[rows.name == name].set_index("step").value


def samples(steps=STEPS, replicas=1, spoilt=None):
    """In an order in which batches of four, dealt to the replicas in turn, are those of the oracle."""
    found = []
    for step in range(steps):
        for micro_step in range(MICRO_STEPS):
            for replica in range(replicas):
                inputs, target = batch(step, micro_step, replica)
                inputs = inputs * torch.nan if step == spoilt else inputs
                found += [{"x": x, "labels": labels} for x, labels in zip(inputs, target, strict=True)]
    return found


def expected_losses(wanted, replica=0):
    """Each step's mean over its micro-batches, from the oracle's weights."""
    model, losses = Net(), []
    for step in range(STEPS):
        model.load_state_dict(wanted["param_origin"][step])
        batches = (batch(step, micro_step, replica) for micro_step in range(MICRO_STEPS))
        losses.append(sum(loss_of(model(inputs), target).item() for inputs, target in batches) / MICRO_STEPS)
    return losses


def assert_like_the_oracle(run, replicas=1, has_groups=True):
    wanted = stacks.expected(replicas, has_groups)
    assert not run.incidents and not stacks.gaps(run)
    stacks.assert_whole_tensors(run, wanted)
    for rank in range(replicas):
        assert list(scalar(run, "loss", rank)) == pytest.approx(expected_losses(wanted, rank), rel=1e-4)
    outputs = run.stats("actv", names="head.output", ranks=0)
    assert list(zip(outputs.step, outputs.micro_step, outputs.call, strict=True)) == [
        (step, micro_step, 0) for step in range(STEPS) for micro_step in range(MICRO_STEPS)
    ]
    return wanted


def assert_same_weights(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


class NetWithLoss(Net):
    def forward(self, x, labels):
        return {"loss": loss_of(super().forward(x), labels)}


def hugging_face(directory, callbacks, model=None, data=None, own_optimizer=True, **arguments):
    from transformers import Trainer, TrainingArguments

    class InOrder(Trainer):
        def _get_train_sampler(self, *_):
            return SequentialSampler(self.train_dataset)

    model = NetWithLoss() if model is None else model
    defaults = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": MICRO_STEPS, "max_grad_norm": CLIP}
    defaults |= {"num_train_epochs": 1, "lr_scheduler_type": "constant", "save_strategy": "no", "logging_steps": 1}
    defaults |= {"use_cpu": True, "disable_tqdm": True, "report_to": "none"}
    return InOrder(
        model,
        TrainingArguments(str(directory), **defaults | arguments),
        train_dataset=samples() if data is None else data,
        eval_dataset=samples(1),
        optimizers=(adam(groups(model)) if own_optimizer else None, None),
        callbacks=callbacks,
    )


def lightning_module(library):
    class Module(Net, library.LightningModule):
        def training_step(self, batch):
            return loss_of(self(batch["x"]), batch["labels"])

        def validation_step(self, batch):
            self.log("validation", loss_of(self(batch["x"]), batch["labels"]), batch_size=4)

        def configure_optimizers(self):
            return adam(groups(self))

    return Module


def lightning_trainer(library, callbacks, **arguments):
    defaults = {"accelerator": "cpu", "max_epochs": 1, "logger": False, "enable_checkpointing": False}
    defaults |= {"enable_progress_bar": False, "enable_model_summary": False, "use_distributed_sampler": False}
    defaults |= {"accumulate_grad_batches": MICRO_STEPS, "gradient_clip_val": CLIP}
    return library.Trainer(callbacks=callbacks, **defaults | arguments)


def loader(data=None):
    return DataLoader(samples() if data is None else data, batch_size=4)


def use_float16(accelerator, scale=2.0**8):
    """Accelerate makes a scaler only for an accelerator. This sets what it would set there."""
    accelerator.scaler, accelerator.native_amp = torch.amp.GradScaler("cpu", init_scale=scale), True
