import copy
import json

import pytest
import torch
from support import oracle, stacks
from support.models import gpt2
from support.stacks import MICRO_STEPS, STEPS
from support.trainers import (
    assert_like_the_oracle,
    assert_same_weights,
    config,
    finished,
    hugging_face,
    samples,
    scalar,
    use_float16,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn import functional
from transformers import LlamaConfig, LlamaForCausalLM

from monitor import Anomaly, InputError
from monitor.integrations.transformers import TrainerMonCallback

pytest.importorskip("accelerate")


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def texts(steps, length=12):
    """Their labelled parts differ in length, so a mean of the micro-batches' means is not the step's loss."""
    tokens = torch.randint(1, 64, (8 * steps, length), generator=torch.Generator().manual_seed(0))
    kept = [3 if index // 4 % 2 else length for index in range(len(tokens))]
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(length) >= n, -100)}
        for row, n in zip(tokens, kept, strict=True)
    ]


def test_the_numbers_are_those_of_a_plain_loop_and_evaluation_is_left_out(tmp_path, output):
    callback = TrainerMonCallback(config(output))
    trainer = hugging_face(tmp_path, [callback], eval_strategy="steps", eval_steps=1, eval_on_start=True)
    trainer.train()
    run = finished(output)
    stacks.assert_own_gradients(run, assert_like_the_oracle(run))
    assert len(logged(trainer, "eval_loss")) == STEPS + 1
    assert list(scalar(run, "grad_norm")) == pytest.approx(logged(trainer, "grad_norm"), rel=1e-5)
    assert callback.monitor.latest()["scalars"][0]["step"] == STEPS - 1


@pytest.mark.parametrize("arguments", [{}, {"bf16": True, "gradient_checkpointing": True}], ids=["plain", "bf16"])
def test_training_keeps_its_bits_and_nothing_stays_behind(tmp_path, output, arguments, recwarn):
    def train(callbacks):
        torch.manual_seed(0)
        trainer = hugging_face(tmp_path, callbacks, gpt2(), texts(3), False, save_strategy="epoch", **arguments)
        trainer.train()
        return trainer, torch.get_rng_state(), len(recwarn)

    plain, plain_generator, warnings = train([])
    monitored, generator, more_warnings = train([TrainerMonCallback(config(output), to_loggers=True)])
    assert_same_weights(monitored.model, plain.model)
    assert logged(monitored, "loss") == logged(plain, "loss") and torch.equal(generator, plain_generator)
    assert more_warnings <= 2 * warnings
    assert not finished(output).incidents
    assert "log" not in vars(monitored) and "backward" not in vars(monitored.accelerator)
    assert type(monitored.optimizer.step) is type(plain.optimizer.step)


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_the_loss_is_the_mean_over_all_tokens_of_the_step(tmp_path, output, smoothing):
    """With smoothing the Trainer computes it, and the model returns none. The last step has one micro-batch."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model, data = LlamaForCausalLM(LlamaConfig(vocab_size=64, initializer_range=0.5, **sizes)), texts(2)[:12]
    arguments = {"learning_rate": 0.0, "label_smoothing_factor": smoothing}
    hugging_face(tmp_path, [TrainerMonCallback(config(output))], model, data, False, **arguments).train()
    wanted = []
    for rows in (data[:8], data[8:]):
        tokens, labels = (torch.stack([row[key] for row in rows]) for key in ("input_ids", "labels"))
        logits = model(tokens).logits[:, :-1].flatten(0, 1)
        wanted.append(functional.cross_entropy(logits, labels[:, 1:].flatten(), label_smoothing=smoothing).item())
    assert list(scalar(finished(output), "loss")) == pytest.approx(wanted, rel=1e-5)


def in_float16(tmp_path, callbacks, scale, **arguments):
    trainer = hugging_face(tmp_path, callbacks, fp16=True, **arguments)
    use_float16(trainer.accelerator, scale)
    return trainer


def test_the_scaler_is_found_and_its_skipped_steps_count(tmp_path, output, caplog):
    plain = in_float16(tmp_path, [], 2.0**19, data=samples(8))
    plain.train()
    trainer = in_float16(tmp_path, [TrainerMonCallback(config(output))], 2.0**19, data=samples(8))
    trainer.train()
    run, norms = finished(output), torch.tensor(logged(plain, "grad_norm"))
    assert_same_weights(trainer.model, plain.model)
    assert list(scalar(run, "skipped")) == (~norms.isfinite()).tolist() and 0 < norms.isfinite().sum() < 8
    assert scalar(run, "loss_scale")[0] == 2.0**19
    assert list(scalar(run, "grad_norm"))[-1] == pytest.approx(norms[-1].item(), rel=1e-5)
    assert list(scalar(run, "loss")) == pytest.approx(logged(plain, "loss"), rel=1e-5)
    assert not run.incidents and "scaler=" not in caplog.text


@pytest.mark.parametrize("restores_callbacks", [False, True])
def test_a_resumed_training_continues_the_run_and_knows_its_checkpoint(tmp_path, output, restores_callbacks):
    first = TrainerMonCallback(config(output))
    hugging_face(tmp_path, [first], data=samples(4), save_strategy="steps", save_steps=2).train()
    checkpoint = tmp_path / "checkpoint-2"
    hugging_face(tmp_path / "other", [TrainerMonCallback(config(output))]).train()  # a newer run, of the same model

    second = TrainerMonCallback(config(output))
    restores = {"restore_callback_states_from_checkpoint": restores_callbacks}
    hugging_face(tmp_path, [second], data=samples(4, spoilt=3), **restores).train(str(checkpoint))
    run = finished(output)
    assert second.monitor.state_dict()["run_id"] == first.monitor.state_dict()["run_id"]
    assert scalar(run, "loss").isna().to_dict() == {0: False, 1: False, 2: False, 3: True}
    assert [(one.step, one.checkpoint) for one in run.incidents] == [(3, {"name": str(checkpoint), "step": 2})]


def test_the_rules_go_on_with_what_they_had_learnt(tmp_path, output):
    whole, resumed = TrainerMonCallback(config(output)), TrainerMonCallback(config(output))
    hugging_face(tmp_path, [whole], data=samples(6), save_strategy="steps", save_steps=4).train()
    hugging_face(tmp_path, [resumed], data=samples(6)).train(str(tmp_path / "checkpoint-4"))
    learnt = [callback.monitor.state_dict()["rules"]["spike"] for callback in (whole, resumed)]
    assert learnt[0] and json.dumps(learnt[0]) == json.dumps(learnt[1])


@pytest.mark.parametrize("state", [None, "{", '{"version": 99}'])
def test_a_checkpoint_without_a_usable_state_gives_the_step(tmp_path, output, state):
    hugging_face(tmp_path, [], save_strategy="steps", save_steps=1).train()
    if state:
        (tmp_path / "checkpoint-1" / "trainermon_state_0.json").write_text(state)
    callbacks = [TrainerMonCallback(config(output))]
    hugging_face(tmp_path, callbacks, save_strategy="steps", save_steps=1).train(str(tmp_path / "checkpoint-1"))
    rows = finished(output).stats("grad_reduced")
    assert set(rows.step) == {1, 2}
    oracle.assert_table(rows, stacks.expected(1)["grad_reduced"][2], rtol=2e-4, step=2)


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_a_stop_returns_from_train_with_sound_weights_and_no_further_checkpoint(tmp_path, output, strategy):
    callback = TrainerMonCallback(config(output, stop_on=["non_finite"]))
    trainer = hugging_face(tmp_path, [callback], data=samples(5, spoilt=2), save_strategy=strategy, save_steps=1)
    assert trainer.train().global_step == 3
    (incident,) = finished(output).incidents
    assert (incident.step, incident.phase, incident.action) == (2, "data", "stop") and callback.stopped_by == incident
    torch.testing.assert_close(oracle.weights(trainer.model), stacks.expected(1)["param_updated"][1])
    saved = sorted(path.name for path in tmp_path.glob("checkpoint-*"))
    assert saved == (["checkpoint-1", "checkpoint-2"] if strategy == "steps" else [])


def test_after_a_stop_under_a_scaler_the_trainer_can_train_again(tmp_path, output):
    callback = TrainerMonCallback(config(output, stop_on=["non_finite"]))
    trainer = in_float16(tmp_path, [callback], 2.0**8, data=samples(spoilt=0), own_optimizer=False)
    trainer.train()
    stopped_run = callback.monitor.state_dict()["run_id"]
    assert callback.stopped_by.step == 0
    trainer.train_dataset = samples()
    assert trainer.train().global_step == STEPS and callback.stopped_by is None
    assert callback.monitor.state_dict()["run_id"] != stopped_run
    assert list(scalar(finished(output), "skipped")) == [0] * STEPS


def test_a_skipped_step_spares_the_weights(tmp_path, output):
    callback = TrainerMonCallback(config(output, skip_on=["non_finite"]))
    trainer = hugging_face(tmp_path, [callback], data=samples(spoilt=1))
    trainer.train()
    assert scalar(finished(output), "skipped").to_dict() == {1: 1}
    assert all(parameter.isfinite().all() for parameter in trainer.model.parameters())


def test_scalars_and_incidents_reach_the_trainers_loggers(tmp_path, output):
    callback = TrainerMonCallback(config(output), to_loggers=True)
    trainer = hugging_face(
        tmp_path / "hf", [callback], data=samples(5, spoilt=4), report_to="tensorboard", logging_steps=2
    )
    metrics = trainer.train().metrics
    events = EventAccumulator(str(next((tmp_path / "hf").rglob("events.out.*")))).Reload()
    norms = {event.step: event.value for event in events.Scalars("train/trainermon/grad_norm")}
    assert [norms[2], norms[4]] == pytest.approx(logged(trainer, "grad_norm"), rel=1e-5)
    assert [event.value for event in events.Scalars("train/trainermon/incidents")] == [0, 0, 1]
    (text,) = events.Tensors("train/trainermon/incident/text_summary")
    assert text.tensor_proto.string_val[0].decode().startswith("Step 4, rank 0, phase data")
    assert not [key for key in metrics if "trainermon" in key]


def test_rules_and_callbacks_added_to_the_monitor_serve_every_training(tmp_path, output):
    callback, told = TrainerMonCallback(config(output)), []
    callback.monitor.on_incident(told.append)

    @callback.monitor.add_rule
    def second_step(step):
        return Anomaly("head", "It is the second step.") if step.step == 1 else None

    for _ in range(2):
        hugging_face(tmp_path, [callback]).train()
    assert [(incident.rule, incident.step) for incident in told] == [("second_step", 1)] * 2


def test_a_training_that_raised_is_ended_by_the_next(tmp_path, output):
    """As `auto_find_batch_size` retries."""
    data = samples()
    data[4 * MICRO_STEPS + 4 : 8 * MICRO_STEPS] = [{"x": torch.ones(2), "labels": torch.ones(1)}] * 4
    trainer = hugging_face(tmp_path, [TrainerMonCallback(config(output))], data=data)
    start = copy.deepcopy((trainer.model.state_dict(), trainer.optimizer.state_dict()))
    with pytest.raises(RuntimeError, match="shapes"):
        trainer.train()
    trainer.model.load_state_dict(start[0])
    trainer.optimizer.load_state_dict(start[1])
    trainer.train_dataset = samples()
    trainer.train()
    assert_like_the_oracle(finished(output))


def test_a_checkpoint_that_cannot_take_the_state_costs_one_warning(tmp_path, output, caplog):
    (tmp_path / "checkpoint-1" / "trainermon_state_0.json").mkdir(parents=True)
    trainer = hugging_face(tmp_path, [TrainerMonCallback(config(output))], save_strategy="steps", save_steps=1)
    assert trainer.train().global_step == STEPS
    assert caplog.text.count("Switched off: the state in checkpoints") == 1


def test_a_bad_config_raises_before_training(tmp_path, output):
    with pytest.raises(InputError, match="output_dir"):
        TrainerMonCallback({"output_dri": "x"})
    trainer = hugging_face(tmp_path, [TrainerMonCallback(config(output, targets={"haed": {}}))])
    with pytest.raises(InputError, match="haed"):
        trainer.train()
    assert trainer.state.global_step == 0
