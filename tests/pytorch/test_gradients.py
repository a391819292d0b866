import copy
import logging

import numpy as np
import pytest
import torch
from support.models import Lambda, mlp, sgd, train
from support.oracle import assert_describes, assert_table, gradients, one_row, summary
from torch import nn

from monitor import TrainerMon


def own_gradients(model, loss):
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    return dict(zip(named, torch.autograd.grad(loss, list(named.values())), strict=True))


def scalars(run, name):
    return list(run.stats("scalars", names=name).value)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("declared", [None, 3])
def test_accumulation_and_clipping(recording, set_to_none, declared):
    model = mlp()
    optimizer = sgd(model)
    recording.start(model, optimizer, grad_acc_steps=declared)
    shares, wholes, norms = {}, [], []
    for step in range(2):
        for micro_step in range(3):
            x, twin = torch.randn(5, 8), copy.deepcopy(model)
            shares[step, micro_step] = own_gradients(twin, twin(x).square().sum())
            model(x).square().sum().backward()
        wholes.append(gradients(model))
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.01).item())
        optimizer.step()
        optimizer.zero_grad(set_to_none)
    run = recording.finish()
    for (step, micro_step), share in shares.items():
        assert_table(run.stats("grad_unreduced"), share, step=step, micro_step=micro_step)
    for step, whole in enumerate(wholes):
        assert_table(run.stats("grad_reduced"), whole, step=step)
    assert scalars(run, "grad_norm") == pytest.approx(norms, rel=1e-5)


def test_without_monitor_mbs_grad_the_local_gradient_is_the_sum(recording):
    model = mlp()
    optimizer = sgd(model)
    recording.start(model, optimizer, {"wg_distribution": True})
    for _ in range(2):
        model(torch.randn(5, 8)).sum().backward()
    whole = gradients(model)
    optimizer.step()
    local = recording.finish().stats("grad_unreduced")
    assert "micro_step" not in local
    assert_table(local, whole)


def test_autograd_grad_is_not_a_gradient_of_the_step(recording):
    model = mlp()
    optimizer = sgd(model)
    recording.start(model, optimizer)
    x = torch.randn(5, 8, requires_grad=True)
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    loss = slope.square().sum() + model(x).square().sum()
    torch.autograd.grad(100 * loss, list(model.parameters()), retain_graph=True)
    loss.backward()
    whole = gradients(model)
    optimizer.step()
    run = recording.finish()
    assert_table(run.stats("grad_unreduced"), whole, micro_step=0)
    assert_table(run.stats("grad_reduced"), whole)


def test_tied_frozen_unused_and_sparse(recording):
    model = Lambda(
        lambda self, tokens: self.head(self.frozen(self.embed(tokens) + self.sparse(tokens))),
        embed=nn.Embedding(20, 8),
        sparse=nn.Embedding(20, 8, sparse=True),
        frozen=nn.Linear(8, 8).requires_grad_(False),
        unused=nn.Linear(8, 8),
        head=nn.Linear(8, 20, bias=False),
    )
    model.head.weight = model.embed.weight
    optimizer = sgd(model)
    recording.start(model, optimizer)
    expected = []
    for step in range(2):
        model.frozen.requires_grad_(step == 1)
        optimizer.zero_grad()
        model(torch.tensor([1, 1, 4, 7])).square().mean().backward()
        expected.append(gradients(model))
        optimizer.step()
        assert not model.sparse.weight.grad.is_coalesced()
    run = recording.finish()
    assert [len(names) for names in expected] == [2, 4]
    for step, whole in enumerate(expected):
        assert_table(run.stats("grad_unreduced"), whole, step=step)
        assert_table(run.stats("grad_reduced"), whole, step=step)


def test_gradients_that_were_set_by_hand_or_kept_in_main_grad(recording):
    model = mlp()
    optimizer = sgd(model)
    recording.start(model, optimizer)
    model[0].weight.grad = torch.randn(16, 8)
    model[2].weight.main_grad = torch.randn(4, 16)
    optimizer.step()
    expected = {"0.weight": model[0].weight.grad, "2.weight": model[2].weight.main_grad}
    assert_table(recording.finish().stats("grad_reduced"), expected)


def scaled_steps(model, optimizer, scaler, steps, unscale=True):
    """Returns each step's scale, true gradients, and true gradient at the output."""
    history = []
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            output = model(torch.randn(5, 8))
        output.retain_grad()
        scale = scaler.get_scale()
        scaler.scale(output.float().square().mean()).backward()
        history.append(
            (scale, {n: g.double() / scale for n, g in gradients(model).items()}, output.grad.double() / scale)
        )
        if unscale:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        scaler.step(optimizer)
        scaler.update()
    return history


@pytest.mark.parametrize("unscale", [True, False])
@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_is_divided_out_and_its_skipped_steps_count(recording, fused, unscale):
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**23)
    monitor = recording.start(model, optimizer, {"feature_interval": 1}, scaler=scaler)
    history = scaled_steps(model, optimizer, scaler, 9, unscale)
    run = recording.finish()
    skipped = [float(not all(g.isfinite().all() for g in whole.values())) for _, whole, _ in history]
    assert 0 < sum(skipped) < 9
    assert scalars(run, "skipped") == skipped
    assert scalars(run, "loss_scale") == pytest.approx([scale for scale, _, _ in history], rel=1e-5)
    for step, (_, whole, at_output) in enumerate(history):
        assert_table(run.stats("grad_reduced"), whole, step=step)
        assert_table(run.stats("grad_unreduced"), whole, step=step)
        assert_describes(one_row(run.stats("actv_grad"), ".output", step=step), at_output)
        assert (run.stats("update", steps=step).norm == 0).all() == skipped[step]
    histogram = one_row(run.histograms("grad_reduced"), "2.weight", step=8)
    assert 1 <= histogram.edges[-1] / history[8][1]["2.weight"].max() <= 1.25
    assert not monitor.incidents


def test_a_loop_that_leaves_out_the_scalers_step_on_overflow(recording):
    model = mlp()
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu", init_scale=2.0**21)
    monitor = recording.start(model, optimizer, scaler=scaler)
    skipped = []
    for _ in range(6):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = model(torch.randn(5, 8)).float().square().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        skipped.append(not nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite())
        if not skipped[-1]:
            scaler.step(optimizer)
        scaler.update()
    assert any(skipped)
    assert scalars(recording.finish(), "skipped") == skipped
    assert not monitor.incidents


def test_a_scaler_that_was_not_given_is_named_and_then_followed(recording, caplog):
    model = mlp()
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu", init_scale=2.0**20)
    monitor = recording.start(model, optimizer)
    history = scaled_steps(model, optimizer, scaler, 8)
    run = recording.finish()
    warnings = [record.message for record in caplog.records if record.levelno >= logging.WARNING]
    assert len(warnings) == 1
    assert "scaler=" in warnings[0]
    reduced = run.stats("grad_reduced")
    assert_table(reduced, history[-1][1], step=reduced.step.max())
    assert reduced.step.min() == 1  # step 0 was clipped before the scaler was known
    assert reduced.norm[np.isfinite(reduced.norm)].max() < 100
    assert not monitor.incidents


def test_a_disabled_scaler_is_no_scaler(recording):
    model = mlp()
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu", enabled=False)
    recording.start(model, optimizer, scaler=scaler)
    history = scaled_steps(model, optimizer, scaler, 2)
    run = recording.finish()
    assert_table(run.stats("grad_reduced"), history[1][1], step=1)
    assert "loss_scale" not in set(run.stats("scalars").name)


@pytest.mark.parametrize("make", [lambda p: torch.optim.Adam(p), lambda p: torch.optim.LBFGS(p, max_iter=3)])
def test_closures(recording, make):
    model = mlp()
    optimizer = make(model.parameters())
    recording.start(model, optimizer)
    x, seen = torch.randn(5, 8), []

    def closure():
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        seen[-1].append(gradients(model))
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        return loss

    for _ in range(3):
        seen.append([])
        optimizer.step(closure)
    run = recording.finish()
    for step, evaluations in enumerate(seen):
        assert_table(run.stats("grad_reduced"), evaluations[-1], step=step)
        for micro_step, own in enumerate(evaluations):
            assert_table(run.stats("grad_unreduced"), own, step=step, micro_step=micro_step)


def test_two_optimizers_after_one_backward(recording):
    model = mlp()
    optimizers = [sgd(model[0], 0.1), torch.optim.Adam(model[2].parameters(), 0.01)]
    recording.start(model, optimizers)
    expected = []
    for _ in range(2):
        model.zero_grad()
        model(torch.randn(5, 8)).square().mean().backward()
        expected.append(gradients(model))
        for optimizer in optimizers:
            optimizer.step()
    run = recording.finish()
    for step, whole in enumerate(expected):
        assert_table(run.stats("grad_reduced"), whole, step=step)
    assert (scalars(run, "lr"), scalars(run, "lr/1")) == ([0.1, 0.1], [0.01, 0.01])
    assert set(run.stats("exp_avg").name) == {"2.weight", "2.bias"}


def test_each_half_of_a_gan_has_the_gradient_that_it_stepped_with(recording):
    model = nn.ModuleDict({"generator": nn.Linear(8, 8), "critic": nn.Linear(8, 1)})
    optimizers = {name: sgd(part) for name, part in model.items()}
    monitor = recording.start(model, list(optimizers.values()), {"feature_interval": 2})
    expected = []
    # The critic steps again before the generator has: that ends a step too.
    for step, turns in enumerate(
        [["critic"], ["critic", "generator"], ["critic"], ["critic"], ["critic", "generator"]]
    ):
        expected.append({})
        for turn in turns:
            optimizers[turn].zero_grad()
            model.critic(model.generator(torch.randn(step + 1, 8))).square().mean().backward()
            expected[-1] |= {f"{turn}.{name}": gradient for name, gradient in gradients(model[turn]).items()}
            optimizers[turn].step()
            monitor.log(**{turn: step})
    run = recording.finish()
    for step, whole in enumerate(expected):
        assert_table(run.stats("grad_reduced"), whole, step=step)
    outputs = run.stats("actv", names="critic.output")
    assert list(outputs["shape"]) == [f"[{step + 1}, 1]" for step in outputs.step]
    assert list(outputs.micro_step) == [0, 0, 1, 0, 0, 0, 1]
    assert scalars(run, "critic") == list(run.stats("scalars", names="critic").step) == [0, 1, 2, 3, 4]
    assert sorted(set(run.histograms("actv").step)) == sorted(set(run.stats("linear_hook").step)) == [0, 2, 4]


def test_an_optimizer_whose_step_calls_its_parents(recording):
    class Subclass(torch.optim.SGD):
        def step(self, closure=None):
            super().step(closure)
            self.param_groups[0]["params"][0].data.add_(1)

    model = mlp()
    sgd(model)  # torch wraps a class's step when the first instance is made
    optimizer = Subclass(model.parameters(), lr=0.0)
    recording.start(model, optimizer)
    train(model, optimizer, 3)
    updates = recording.finish().stats("update", names="0.weight")
    assert list(updates.step) == [0, 1, 2]
    np.testing.assert_allclose(updates["mean"], 1, rtol=1e-5)


def test_steps_ended_by_hand(recording):
    model = mlp()
    monitor = recording.start(model)
    expected = []
    for _ in range(2):
        model(torch.randn(5, 8)).square().mean().backward()
        expected.append(gradients(model))
        for parameter in model.parameters():
            parameter.data -= 0.5 * parameter.grad
        model.zero_grad()
        monitor.step()
    run = recording.finish()
    for step, whole in enumerate(expected):
        assert_table(run.stats("grad_reduced"), whole, step=step)
        change = one_row(run.stats("update"), "0.weight", step=step)
        assert change["norm"] == pytest.approx(summary(whole["0.weight"])["norm"] / 2, rel=1e-4)


def test_a_needless_step_call_does_not_count_twice(recording):
    model = mlp()
    optimizer = sgd(model)
    monitor = recording.start(model, optimizer)
    for _ in range(2):
        train(model, optimizer)
        monitor.step()
    assert list(recording.finish().stats("grad_reduced", names="0.bias").step) == [0, 1]


def test_msprobes_methods(recording):
    model = mlp()
    optimizer = sgd(model)
    monitor = TrainerMon({"output_dir": recording.directory, "wg_distribution": True}, params_have_main_grad=False)
    recording.monitors.append(monitor)
    monitor.set_wrapped_optimizer(optimizer)
    monitor.monitor_gnorm_with_ad(model, grad_acc_steps=1, start_iteration=10)
    extra = torch.randn(7)
    for on in (True, False, False):
        monitor.adhoc_check(extra, "loss", "weights", [], ["norm"])
        monitor.adhoc_check(extra, "loss", "elsewhere", [5], ["norm"])
        train(model, optimizer)
        monitor.reload_xy(on)
    run = recording.finish()
    assert set(run.stats("actv").step) == {11}
    assert set(run.stats("grad_reduced").step) == {10, 11, 12}
    assert_table(run.stats("adhoc"), {"loss.weights": extra}, step=12)
