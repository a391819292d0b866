import copy
import csv
import json
import pickle
from importlib import import_module

import pytest
import torch
from support import oracle, stacks
from support.stacks import MICRO_STEPS, STEPS, batch, loss_of
from support.trainers import (
    assert_like_the_oracle,
    assert_same_weights,
    config,
    expected_losses,
    finished,
    lightning_module,
    lightning_trainer,
    loader,
    samples,
    scalar,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from monitor import Anomaly, TrainerMonWarning

lightning = pytest.importorskip("lightning.pytorch")
from monitor.integrations.lightning import TrainerMonCallback  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
Module = lightning_module(lightning)
BY_HAND = {"accumulate_grad_batches": 1, "gradient_clip_val": None}


def fit(callbacks, model=None, data=None, checkpoint=None, **arguments):
    trainer, model = lightning_trainer(lightning, callbacks, **arguments), model or Module()
    trainer.fit(model, loader(data), loader(samples(1)), ckpt_path=checkpoint)
    return trainer, model


def float16(scale):
    return [lightning.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale))]


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_the_numbers_are_those_of_a_plain_loop_and_validation_is_left_out(output, package):
    library, models = import_module(package), []
    for callbacks in ([], [TrainerMonCallback(config(output))]):
        models.append(lightning_module(library)())
        trainer = lightning_trainer(library, callbacks, val_check_interval=1)  # also between two micro-batches
        trainer.fit(models[-1], loader(), loader(samples(1)))
    trainer.validate(models[-1], loader(), verbose=False)
    run = finished(output)
    stacks.assert_own_gradients(run, assert_like_the_oracle(run))
    assert_same_weights(*models)
    assert "backward" not in vars(trainer.strategy) and "advance" not in vars(trainer.fit_loop)
    assert "save_checkpoint" not in vars(trainer) and not models[-1].head._forward_hooks


def test_a_model_that_trains_in_eval_mode_has_each_loss_in_its_own_step(output):
    """As one from `from_pretrained` does: Lightning leaves the mode alone."""
    fit([TrainerMonCallback(config(output))], Module().eval())
    assert_like_the_oracle(finished(output))


def test_the_scaler_is_found_and_divided_out(output):
    fit([TrainerMonCallback(config(output))], plugins=float16(2.0**8))
    run, wanted = finished(output), stacks.expected(1)
    assert list(scalar(run, "loss")) == pytest.approx(expected_losses(wanted), rel=0.01)
    assert list(scalar(run, "loss_scale")) == [256] * STEPS
    for name, gradient in wanted["grad_reduced"][0].items():
        stacks.assert_close(oracle.one_row(run.stats("grad_reduced"), name, step=0), gradient, 0.02)


def test_overflows_are_steps_and_no_incidents(output):
    _, plain = fit([], data=samples(8), plugins=float16(2.0**19))
    trainer, model = fit([TrainerMonCallback(config(output))], data=samples(8), plugins=float16(2.0**19))
    run = finished(output)
    skipped = scalar(run, "skipped")
    assert_same_weights(model, plain)
    assert len(skipped) == 8 and 0 < skipped.sum() < 8 and not run.incidents
    assert trainer.precision_plugin.scaler.get_scale() == 2.0 ** (19 - skipped.sum())


class Manual(Module):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch) / MICRO_STEPS)
        if (batch_idx + 1) % MICRO_STEPS == 0:
            nn.utils.clip_grad_norm_(self.parameters(), stacks.CLIP)
            self.optimizers().step()
            self.optimizers().zero_grad()


def test_manual_optimization_gives_the_same_tensors_and_the_loss_that_it_backpropagates(output):
    fit([TrainerMonCallback(config(output))], Manual(), **BY_HAND)
    run, wanted = finished(output), stacks.expected(1)
    stacks.assert_whole_tensors(run, wanted)
    stacks.assert_own_gradients(run, wanted)
    assert list(MICRO_STEPS * scalar(run, "loss")) == pytest.approx(expected_losses(wanted), rel=1e-4)


class Adversaries(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.automatic_optimization = False
        self.maker, self.judge = nn.Linear(5, 1), nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1))

    def judges_loss(self, x, labels):
        return loss_of(self.judge(self.maker(x).detach()), 0) + loss_of(self.judge(labels), 1)

    def makers_loss(self, x, labels):
        return loss_of(self.judge(self.maker(x)), 1)

    def training_step(self, batch):
        for optimizer, loss in zip(self.optimizers()[::-1], (self.judges_loss, self.makers_loss), strict=True):
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(loss(**batch))
                optimizer.step()

    def validation_step(self, batch):
        self.makers_loss(**batch)

    def configure_optimizers(self):
        return [torch.optim.SGD(self.maker.parameters(), 0.1), torch.optim.SGD(self.judge.parameters(), 0.2)]


def test_two_optimizers_make_one_step_and_each_has_its_loss(output):
    _, model = fit([TrainerMonCallback(config(output))], Adversaries(), **BY_HAND)
    run, plain = finished(output), Adversaries()
    makers, judges = plain.configure_optimizers()
    turns = [(judges, plain.judges_loss, "judge", "loss/1"), (makers, plain.makers_loss, "maker", "loss")]
    for step in range(STEPS * MICRO_STEPS):
        gradients = {}
        for optimizer, loss_function, part, name in turns:
            optimizer.zero_grad()
            loss = loss_function(*batch(*divmod(step, MICRO_STEPS), 0))
            loss.backward()
            gradients |= {key: value for key, value in oracle.gradients(plain).items() if key.startswith(part)}
            optimizer.step()
            assert scalar(run, name)[step] == pytest.approx(loss.item())
        oracle.assert_table(run.stats("grad_reduced"), gradients, step=step)
    assert_same_weights(model, plain)
    assert not run.incidents


@pytest.mark.parametrize("was_monitored", [True, False])
def test_two_optimizers_resume_at_their_common_step(tmp_path, output, was_monitored):
    trainer, _ = fit([TrainerMonCallback(config(tmp_path / "first"))] * was_monitored, Adversaries(), **BY_HAND)
    trainer.save_checkpoint(tmp_path / "saved.ckpt")
    fit([TrainerMonCallback(config(output))], Adversaries(), None, tmp_path / "saved.ckpt", max_epochs=2, **BY_HAND)
    assert list(scalar(finished(output), "loss").index) == list(range(6, 12))


def test_a_resumed_fit_continues_the_run_and_knows_its_checkpoint(tmp_path, output):
    saver = lightning.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    whole, resumed, spoilt = (TrainerMonCallback(config(output)) for _ in range(3))
    fit([whole, saver], enable_checkpointing=True, max_epochs=2)
    fit([TrainerMonCallback(config(output))])  # a newer run, of the same model
    checkpoint = tmp_path / "epoch=0.ckpt"
    assert torch.load(checkpoint, weights_only=True)["callbacks"]["TrainerMonCallback"]["step"] == STEPS

    fit([resumed], checkpoint=checkpoint, max_epochs=2)
    states = [callback.monitor.state_dict() for callback in (whole, resumed)]
    assert states[0]["run_id"] == states[1]["run_id"]
    assert states[0]["rules"]["spike"] and json.dumps(states[0]["rules"]["spike"]) == json.dumps(
        states[1]["rules"]["spike"]
    )

    fit([spoilt], data=samples(spoilt=2), checkpoint=checkpoint, max_epochs=2)
    run = finished(output)
    assert list(scalar(run, "loss").index) == list(range(2 * STEPS))
    assert [(one.step, one.checkpoint) for one in run.incidents] == [(5, {"name": str(checkpoint), "step": STEPS})]


def test_a_rank_that_records_nothing_hands_the_run_on(tmp_path, output):
    """Only rank 0's state is saved."""
    trainer, _ = fit([first := TrainerMonCallback(config(output))])
    trainer.save_checkpoint(tmp_path / "saved.ckpt")
    silent = TrainerMonCallback(config(output, module_ranks=[1]))
    fit([silent], checkpoint=tmp_path / "saved.ckpt", max_epochs=2)
    assert (silent.state_dict()["run_id"], silent.state_dict()["step"]) == (first.state_dict()["run_id"], 2 * STEPS)


def test_a_further_fit_goes_on_and_a_new_trainer_starts_a_run(output):
    callback = TrainerMonCallback(config(output))
    trainer, model = fit([callback])
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, loader())
    assert list(scalar(finished(output), "loss").index) == list(range(2 * STEPS))
    fit([callback])
    assert_like_the_oracle(finished(output))


@pytest.mark.parametrize("mode", ["automatic", "manual", "float16"])
def test_a_stop_returns_from_fit_with_sound_weights_and_no_further_checkpoint(tmp_path, output, mode):
    arguments = {"automatic": {}, "manual": {"model": Manual(), **BY_HAND}, "float16": {"plugins": float16(256.0)}}[
        mode
    ]
    callback = TrainerMonCallback(config(output, stop_on=["non_finite"]))
    saver = lightning.callbacks.ModelCheckpoint(tmp_path, "{step}")
    limits = {"min_epochs": 3, "max_epochs": 3, "enable_checkpointing": True}
    trainer, model = fit([callback, saver], data=samples(5, spoilt=2), **limits, **arguments)
    run = finished(output)
    (incident,) = run.incidents
    assert (incident.step, incident.phase, incident.action) == (2, "data", "stop") and callback.stopped_by == incident
    assert trainer.state.finished and list(scalar(run, "loss").isna()) == [False, False, True]
    tolerance = {"atol": 2e-3, "rtol": 0} if mode == "float16" else {}
    torch.testing.assert_close(oracle.weights(model), stacks.expected(1)["param_updated"][1], **tolerance)
    assert not list(tmp_path.glob("*.ckpt"))


@pytest.mark.parametrize("is_manual", [False, True])
def test_a_skipped_step_spares_the_weights(output, is_manual):
    arguments = {"model": Manual(), **BY_HAND} if is_manual else {}
    _, model = fit([TrainerMonCallback(config(output, skip_on=["non_finite"]))], data=samples(spoilt=1), **arguments)
    assert scalar(finished(output), "skipped").to_dict() == {1: 1}
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_the_loss_counts_in_the_decision_on_its_own_update(output):
    callback, seen = TrainerMonCallback(config(output, stop_on=["any_loss"])), []

    @callback.monitor.add_rule
    def any_loss(step):
        seen.append(step.scalar("loss"))
        return Anomaly("loss", "There is a loss.") if seen[-1] is not None else None

    _, model = fit([callback])
    assert seen[0] == pytest.approx(expected_losses(stacks.expected(1))[0])
    assert_same_weights(model, Module())


def test_scalars_and_incidents_reach_the_trainers_loggers(tmp_path, output):
    loggers = [lightning.loggers.CSVLogger(tmp_path, "csv"), lightning.loggers.TensorBoardLogger(tmp_path, "events")]
    callback = TrainerMonCallback(config(output), to_loggers=True)
    fit([callback], data=samples(5, spoilt=4), logger=loggers, log_every_n_steps=2)
    with open(f"{loggers[0].log_dir}/metrics.csv") as file:
        rows = [row for row in csv.DictReader(file) if row["trainermon/incidents"]]
    assert [(row["step"], row["trainermon/incidents"]) for row in rows] == [("1", "0"), ("3", "0"), ("4", "1")]
    assert float(rows[0]["trainermon/loss"]) == pytest.approx(expected_losses(stacks.expected(1))[1], rel=1e-4)
    (text,) = EventAccumulator(loggers[1].log_dir).Reload().Tensors("trainermon/incident/text_summary")
    assert text.tensor_proto.string_val[0].decode().startswith("Step 4, rank 0, phase data")


def test_a_logger_that_refuses_our_values_costs_one_warning(output, caplog):
    class Refusing(lightning.loggers.logger.DummyLogger):
        def log_metrics(self, metrics, step=None):
            if any("/" in key for key in metrics):
                raise ValueError("no slashes")

    fit([TrainerMonCallback(config(output), to_loggers=True)], logger=Refusing(), log_every_n_steps=1)
    assert caplog.text.count("no slashes") == 1
    assert_like_the_oracle(finished(output))


def test_an_exception_closes_the_run_and_is_noted_in_it(output):
    class Failing(Module):
        def on_train_epoch_end(self):
            raise KeyError("mine")

    with pytest.raises(KeyError):
        fit([TrainerMonCallback(config(output))], Failing())
    assert_like_the_oracle(finished(output))
    assert json.loads(next(output.glob("*/run.json")).read_text())["failure"] == "KeyError: 'mine'"


def second_step(step):
    return Anomaly("head", "It is the second step.") if step.step == 1 else None


def test_a_pickled_callback_keeps_its_config_and_rules(output):
    """As `ddp_spawn` hands it to each rank."""
    callback = TrainerMonCallback(config(output))
    callback.monitor.add_rule(second_step)
    callback.monitor.on_incident(lambda incident: None)
    with pytest.warns(TrainerMonWarning, match="lambda.* cannot be pickled"):
        pickled = pickle.dumps(callback)
    fit([pickle.loads(pickled)])
    assert [incident.rule for incident in finished(output).incidents] == ["second_step"]


def test_a_model_can_be_copied_while_it_trains(output):
    class Averaging(lightning.Callback):
        def on_train_batch_end(self, trainer, model, *_):
            copy.deepcopy(model)

    fit([TrainerMonCallback(config(output)), Averaging()])
    assert_like_the_oracle(finished(output))
