"""Rows that are recorded because a rule needs them."""

import numpy as np
import pytest
import torch
from support import oracle
from support.models import Lambda, mlp, sgd, train
from torch import nn

from benchmarks.zoo import models


def test_each_update_has_its_optimizer_rate_and_whether_its_state_is_new(recording):
    model = mlp()
    adam = torch.optim.Adam([{"params": [model[0].weight], "lr": 0.25}, {"params": [model[0].bias]}], lr=0.5)
    plain = torch.optim.SGD([model[2].weight], lr=0.125)
    recording.start(model, [adam, plain])
    for _ in range(2):
        model.zero_grad()
        model(torch.randn(5, 8)).sum().backward()
        adam.step(), plain.step()
    rows = recording.finish().stats("update").sort_values(["step", "name"])
    np.testing.assert_array_equal(rows.lr, [0.5, 0.25, np.nan, 0.125] * 2)
    assert list(rows.optimizer) == [1, 1, 0, 2] * 2
    assert list(rows.new_state) == [1, 1, 0, 0] + [0] * 4


@pytest.mark.parametrize("set_to_none", [True, False])
def test_only_gradients_that_were_not_zeroed_are_recorded_as_carried(recording, set_to_none):
    model = mlp()
    optimizer = sgd(model)
    recording.start(model, optimizer)
    for step in range(4):
        if step == 2:
            left = oracle.gradients(model)
        else:
            optimizer.zero_grad(set_to_none)
        for _ in range(2):
            model(torch.randn(5, 8)).sum().backward()
        optimizer.step()
    rows = recording.finish().stats("grad_carried")
    assert set(rows.step) == {2}
    oracle.assert_table(rows, left)


@pytest.mark.parametrize("zeroes", [True, False])
def test_with_no_hook_on_a_module_a_new_gradient_is_not_taken_for_a_carried_one(recording, zeroes):
    model = mlp()
    recording.start(model, optimizer := sgd(model), {"leave_graph_alone": True})
    for _ in range(3):
        model(torch.randn(5, 8)).square().mean().backward()
        optimizer.step()
        if zeroes:
            optimizer.zero_grad()
    found = [incident.rule for incident in recording.finish(gaps=1).incidents]
    assert found == ([] if zeroes else ["gradients_not_zeroed"])


def test_an_optimizer_that_accumulates_over_the_others_steps_carries_nothing(recording):
    model = mlp()
    often, seldom = sgd(model[0]), sgd(model[2])
    monitor = recording.start(model, [often, seldom])
    for step in range(12):
        model(torch.randn(5, 8)).square().mean().backward()
        for optimizer in (often, seldom) if step % 4 == 3 else (often,):
            optimizer.step(), optimizer.zero_grad(set_to_none=False)
    assert monitor.incidents == []
    assert "grad_carried" not in recording.finish().kinds


@pytest.mark.parametrize(("make", "top_k"), [(models.mixture, 1), (models.mixtral, 2)])
def test_the_load_of_each_expert_over_a_steps_micro_batches(recording, make, top_k):
    job, scores = make(), []
    job.accumulation = 2
    job.model.get_submodule(job.router).register_forward_hook(
        lambda _module, _args, output: scores.append(oracle.as_float64(output[0] if top_k > 1 else output))
    )
    job.run(1, {"output_dir": recording.directory})
    chosen = np.argsort(-np.concatenate(scores).reshape(-1, 8))[:, :top_k]
    rows = recording.finish().stats("expert_load")
    assert list(rows.name) == [f"{job.router}.expert_{index}" for index in range(8)]
    assert list(rows.tokens) == list(np.bincount(chosen.ravel(), minlength=8))
    np.testing.assert_allclose(rows.load, rows.tokens / len(chosen), rtol=1e-5)


def test_the_load_is_what_the_experts_are_given_whatever_the_model_calls_its_k(recording):
    def forward(self, x):
        chosen, result = self.gate(x).topk(2).indices, torch.zeros_like(x)
        for index in chosen.unique().tolist():
            result[(chosen == index).any(1)] += self.experts[index](x[(chosen == index).any(1)])
        return result

    model = Lambda(forward, gate=nn.Linear(8, 4), experts=nn.ModuleList(nn.Linear(8, 8) for _ in range(4)))
    model.gate.requires_grad_(False).bias.data = torch.tensor([9.0, 0, 9, 0])
    optimizer = sgd(model)
    recording.start(model, optimizer)
    train(model, optimizer, 25)
    run = recording.finish()
    assert list(run.stats("expert_load", steps=3).tokens) == [5, 0, 5, 0]
    assert [(i.rule, i.step, i.name) for i in run.incidents] == [("router_collapse", 0, "gate")]


def test_a_router_that_the_config_lists(recording):
    model = Lambda(lambda self, x: self.pick(x), pick=nn.Linear(8, 4))
    nn.init.zeros_(model.pick.weight)
    model.pick.bias.data = torch.tensor([0, 0, 9.0, 0])
    optimizer = sgd(model, lr=0)
    recording.start(model, optimizer, {"l2_targets": {"moe_router_logit_hook": ["0:pick"]}})
    train(model, optimizer, 25)
    run = recording.finish()
    assert list(run.stats("expert_load", steps=0).load) == [0, 0, 1, 0]
    assert [(i.rule, i.step, i.name) for i in run.incidents] == [("router_collapse", 0, "pick")]


def test_a_classifier_with_as_many_classes_as_layers_is_no_router(recording):
    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.classify(x)

    model = Lambda(forward, classify=nn.Linear(8, 3), layers=nn.ModuleList(nn.Linear(8, 8) for _ in range(3)))
    optimizer = sgd(model)
    recording.start(model, optimizer)
    train(model, optimizer, 2)
    assert "expert_load" not in recording.finish().kinds
