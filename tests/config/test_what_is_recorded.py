import json
import os

import pytest
import torch
from support.models import Lambda, gpt2, mlp, sgd, train
from torch import nn

from monitor import TrainerMon

ACTIVATIONS = {"actv", "actv_grad"}
GRADIENTS = {"grad_unreduced", "grad_reduced"}
LAYERS = {"linear_hook", "attention_hook", "attention_head"}
ADAM = {"adam_update", "adam_ratio", "histogram_adam_update", "histogram_adam_ratio"}
HISTOGRAMS = {f"histogram_{kind}" for kind in ("actv", "actv_grad", "grad_reduced", "param_origin")}
EVERYTHING = ACTIVATIONS | GRADIENTS | LAYERS | ADAM | HISTOGRAMS
EVERYTHING |= {"param_origin", "param_updated", "update", "buffer", "exp_avg", "exp_avg_sq", "other"}


def run_gpt2(recording, config, steps=1):
    model = gpt2()
    model.register_buffer("note", torch.ones(1))
    optimizer = torch.optim.AdamW(model.parameters())
    recording.start(model, optimizer, config)
    for _ in range(steps):
        tokens = torch.randint(64, (2, 8))
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    return recording.finish()


@pytest.mark.parametrize(
    ("config", "kinds"),
    [
        ({}, EVERYTHING),
        ({"histograms": False}, {kind for kind in EVERYTHING if not kind.startswith("histogram")}),
        ({"recording_l2_features": False}, EVERYTHING - LAYERS),
        ({"xy_distribution": True}, ACTIVATIONS),
        ({"xy_distribution": True, "forward_only": True, "histograms": True}, {"actv", "histogram_actv"}),
        ({"xy_distribution": True, "backward_only": True}, {"actv_grad"}),
        ({"xy_distribution": True, "backward_only": True, "forward_only": True}, set()),
        ({"wg_distribution": True, "mv_distribution": True}, GRADIENTS | {"exp_avg", "exp_avg_sq"}),
        ({"param_distribution": True}, {"param_origin", "param_updated"}),
        ({"mg_direction": True, "updates": True}, {"other", "update"}),
        ({"ur_distribution": True}, ADAM),
        ({"recording_l2_features": True}, LAYERS),
        ({"recording_l2_features": True, "l2_targets": {"linear_hook": []}}, {"linear_hook"}),
    ],
)
def test_switches(recording, config, kinds):
    assert set(run_gpt2(recording, config).kinds) == kinds | {"scalars"}


@pytest.mark.parametrize("target", ["transformer.h.1.mlp.c_fc", "0:module.transformer.h.1.mlp.c_fc"])
def test_a_target_selects_a_module_and_its_parameters(recording, target):
    run = run_gpt2(recording, {"targets": {target: {"input": "tuple[1]:0"}}})
    name = "transformer.h.1.mlp.c_fc"
    assert set(run.stats("actv").name) == {f"{name}.input", f"{name}.output"}
    assert set(run.stats("grad_reduced").name) == {f"{name}.weight", f"{name}.bias"}
    assert set(run.stats("linear_hook").name) == {name}
    assert "grad_norm" not in set(run.stats("scalars").name)


def test_a_prefix_selects_parameters_and_all_xy_every_activation(recording):
    run = run_gpt2(recording, {"targets": ["transformer.w"], "all_xy": True})
    assert set(run.stats("param_origin").name) == {"transformer.wte.weight", "transformer.wpe.weight"}
    assert "lm_head.output" in set(run.stats("actv").name)


def test_squashed_names_stay_unique(recording):
    def tower():
        return Lambda(lambda self, x: self.layers[0](x), layers=nn.ModuleList([nn.Linear(8, 8)]))

    model = Lambda(lambda self, x: self.decoder(self.encoder(x)), encoder=tower(), decoder=tower())
    optimizer = sgd(model)
    recording.start(model, optimizer, {"squash_name": True, "targets": ["layers.0"]})
    train(model, optimizer)
    run = recording.finish()
    assert list(run.stats("actv").name[1::2]) == ["layers.0.output", "decoder.layers.0.output"]
    assert list(run.stats("grad_reduced").name[::2]) == ["layers.0.weight", "decoder.layers.0.weight"]


@pytest.mark.parametrize(
    ("config", "first", "steps", "feature_steps"),
    [
        ({"feature_interval": 4}, 0, range(12), [0, 4, 8]),
        ({"feature_interval": 4}, 7, range(7, 19), [8, 12, 16]),
        ({"start_step": 3, "step_interval": 2, "collect_times": 4, "feature_interval": 8}, 0, [3, 5, 7, 9], [3, 9]),
        ({"recording_l2_features": True, "wg_distribution": True}, 0, range(12), range(12)),
    ],
)
def test_step_windows(recording, config, first, steps, feature_steps):
    model = mlp()
    optimizer = sgd(model)
    monitor = recording.start(model, optimizer, config, start_iteration=first)
    for step in range(first, first + 12):
        train(model, optimizer)
        monitor.log(step=step)
    assert bool(model._forward_hooks) == ("collect_times" not in config)
    run = recording.finish()
    assert list(run.stats("grad_reduced", names="0.bias").step) == list(steps)
    assert list(run.stats("grad_unreduced", names="0.bias").step) == list(steps)
    assert run.stats("scalars", names="step")[["step", "value"]].values.tolist() == [[step, step] for step in steps]
    assert sorted(set(run.stats("linear_hook").step)) == list(feature_steps)


def test_a_rank_that_is_not_chosen_records_nothing(recording):
    model = mlp()
    optimizer = sgd(model)
    monitor = recording.start(model, optimizer, {"module_ranks": [1]})
    train(model, optimizer, 2)
    monitor.log(loss=1), monitor.flush()
    assert (monitor.incidents, monitor.state_dict()["step"]) == ([], 2)
    assert not recording.directory.exists()
    assert not model._forward_hooks


@pytest.fixture
def edited_job(recording, tmp_path):
    """Runs a step for each entry, after saving the entry (unless None) as the config."""

    def run(initial, edits):
        path, model = tmp_path / "config.json", mlp()

        def save(config, time):
            text = config if isinstance(config, str) else json.dumps({"output_dir": str(recording.directory), **config})
            path.write_text(text)
            os.utime(path, (time, time))

        save(initial, 0)
        optimizer = sgd(model)
        recording.monitors.append(TrainerMon(path).monitor(model, optimizer))
        for step, edit in enumerate(edits):
            if edit is not None:
                save(edit, step + 1)
            train(model, optimizer)
        return recording.finish()

    return run


def test_switching_on_and_off_by_editing_the_file(edited_job, monkeypatch, caplog):
    monkeypatch.setenv("DYNAMIC_MONITOR", "True")
    on = {"dynamic_on": True, "wg_distribution": True, "start_step": 99}
    edits = [None, on, None, '{"dynamic_on": fal', {**on, "targets": ["absent"]}, {"dynamic_on": False}, None]
    edits += [{"dynamic_on": True, "collect_times": 2, "ops": ["max"]}, None, None, None]
    run = edited_job({"dynamic_on": False}, edits)
    rows = run.stats("grad_reduced", names="0.bias")
    assert list(rows.step) == [2, 3, 4, 5, 8, 9]
    assert list(rows.norm.isna()) == [False] * 4 + [True] * 2
    assert sorted(set(run.stats("actv").step)) == [8, 9]
    assert caplog.text.count("edited config is not used") == 2


def test_without_the_environment_variable_only_dynamic_on_makes_an_edit_count(edited_job):
    edits = [None, {"step_interval": 5}, None, {"dynamic_on": False}, None, {"dynamic_on": True}, None]
    assert list(edited_job({}, edits).stats("grad_reduced", names="0.bias").step) == [0, 1, 2, 3, 6]
