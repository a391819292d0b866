"""Accelerate and PEFT need no callback."""

import pytest
import torch
from support import oracle, stacks
from support.models import gpt2
from support.stacks import CLIP, MICRO_STEPS, STEPS, adam, batch, groups
from support.trainers import (
    NetWithLoss,
    assert_like_the_oracle,
    assert_same_weights,
    config,
    finished,
    hugging_face,
    scalar,
    use_float16,
)

from monitor import TrainerMon

accelerate = pytest.importorskip("accelerate")
peft = pytest.importorskip("peft")
WAYS = ["prepared", "originals", "before_prepare"]


def train(directory, way, scale=None, steps=STEPS):
    precision = "fp16" if scale else "no"
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=MICRO_STEPS, mixed_precision=precision)
    if scale:
        use_float16(accelerator, scale)
    model, monitor = NetWithLoss(), TrainerMon(config(directory))
    originals = model, adam(groups(model))
    if way == "before_prepare":
        monitor.monitor(*originals)
    model, optimizer = accelerator.prepare(*originals)
    if way in ("prepared", "originals"):
        monitor.monitor(*(model, optimizer) if way == "prepared" else originals)
    skipped = []
    with monitor:
        for index in range(steps * MICRO_STEPS):
            with accelerator.accumulate(model):
                accelerator.backward(model(*batch(*divmod(index, MICRO_STEPS), 0))["loss"])
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), CLIP)
                optimizer.step()
                optimizer.zero_grad()
                skipped += [optimizer.step_was_skipped] * accelerator.sync_gradients
    return model, skipped, accelerator


@pytest.mark.parametrize("way", WAYS)
def test_the_numbers_are_those_of_a_plain_loop(output, way):
    assert_same_weights(train(output, way)[0], train(output, None)[0])
    run = finished(output)
    stacks.assert_own_gradients(run, assert_like_the_oracle(run))


@pytest.mark.parametrize("way", WAYS)
def test_the_scaler_is_found_before_its_first_step(output, way, caplog):
    plain, skipped, _another_accelerator = train(output, None, 2.0**19, steps=8)
    assert_same_weights(train(output, way, 2.0**19, steps=8)[0], plain)
    run, first = finished(output), skipped.index(False)
    assert first > 0 and list(scalar(run, "skipped")) == skipped
    assert not run.incidents and "scaler=" not in caplog.text
    model = NetWithLoss()
    for micro_step in range(MICRO_STEPS):
        (model(*batch(first, micro_step, 0))["loss"] / MICRO_STEPS).backward()
    for name, gradient in oracle.gradients(model).items():
        stacks.assert_close(oracle.one_row(run.stats("grad_reduced"), name, step=first), gradient, 0.02)


def test_the_scaler_of_another_training_is_not_taken(output):
    _, _, _kept_alive = train(output, None, 2.0**8)
    model = NetWithLoss()
    optimizer = adam(model.parameters())
    with TrainerMon(config(output)).monitor(model, optimizer):
        model(*batch(0, 0, 0))["loss"].backward()
        optimizer.step()
    oracle.assert_table(finished(output).stats("grad_reduced"), oracle.gradients(model))


def with_lora(**options):
    torch.manual_seed(0)
    targets = ["c_attn", "c_proj", "c_fc"]
    settings = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=targets, fan_in_fan_out=True, **options)
    return peft.get_peft_model(gpt2(n_layer=1, initializer_range=0.05), settings)


def counting(rows, length=12):
    """Something to learn."""
    starts = torch.randint(64, (rows, 1), generator=torch.Generator().manual_seed(0))
    return (starts + torch.arange(length)) % 64


def test_lora_is_recorded_as_it_is_and_raises_no_alarm(output):
    def fine_tune(monitor):
        model = with_lora(lora_dropout=0.1)
        optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
        with monitor.monitor(model, optimizer) if monitor else TrainerMon():
            for tokens in counting(4 * 120).split(4):
                optimizer.zero_grad()
                loss = model(tokens, labels=tokens).loss
                loss.backward()
                optimizer.step()
        return model, loss.item()

    plain, loss = fine_tune(None)
    assert_same_weights(fine_tune(TrainerMon({"output_dir": output, "ndigits": 9}))[0], plain)
    run = finished(output)
    assert run.incidents == []
    assert scalar(run, "loss")[119] == pytest.approx(loss) and loss < scalar(run, "loss")[0] - 0.1
    oracle.assert_table(run.stats("grad_reduced", steps=119), oracle.gradients(plain))
    oracle.assert_table(run.stats("param_updated", steps=119), oracle.weights(plain))
    first = run.stats("grad_reduced", steps=0)
    assert list(first.norm == 0) == ["lora_A" in name for name in first.name]


def test_lora_raises_no_alarm_while_the_trainer_warms_it_up(tmp_path, output):
    from monitor.integrations.transformers import TrainerMonCallback

    data = [{"input_ids": row, "labels": row} for row in counting(4 * 80)]
    arguments = {"learning_rate": 1e-3, "lr_scheduler_type": "cosine", "warmup_steps": 30, "logging_steps": 100}
    arguments |= {"gradient_accumulation_steps": 1, "gradient_checkpointing": True, "max_grad_norm": 1.0}
    hugging_face(tmp_path, [TrainerMonCallback({"output_dir": output})], with_lora(), data, False, **arguments).train()
    run = finished(output)
    assert run.incidents == [] and len(scalar(run, "loss")) == 80
