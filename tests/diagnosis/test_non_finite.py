"""Real faults in real loops, and healthy runs that hold infinities."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.models import Lambda, gpt2, mlp, sgd, train
from torch import nn


def diagnose(recording, model, loss_of, steps=6, optimizer=None, config=None, scaler=None):
    """`loss_of(step)` runs the forward. Checks that the live and the stored incidents agree."""
    optimizer = optimizer or sgd(model, 0.01)
    monitor = recording.start(model, optimizer, config, scaler=scaler)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for step in range(steps):
        optimizer.zero_grad()
        loss = loss_of(step)
        scaler.scale(loss).backward()
        scaler.step(optimizer), scaler.update()
        monitor.log(loss=loss)
    live = monitor.incidents
    assert recording.finish().incidents == live
    return [(incident.step, incident.phase, incident.name) for incident in live]


def batch(step, bad_step=None, value=math.nan):
    x = torch.rand(5, 8) + 0.5
    if step == bad_step:
        x[1, 2] = value
    return x


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("bad_step", [0, 3])
def test_a_bad_batch(recording, value, bad_step):
    model = mlp()
    found = diagnose(recording, model, lambda step: model(batch(step, bad_step, value)).sum())
    assert found == [(bad_step, "data", "")]


def test_the_incident_is_told_once_and_is_followed_in_detail(recording, caplog):
    model, told = mlp(), []
    optimizer = sgd(model)
    monitor = recording.start(model, optimizer)
    monitor.on_incident(told.append)
    for step in range(20):
        for micro_step in range(2):
            model(batch(step, 4 if micro_step else None)).square().mean().backward()
        optimizer.step(), optimizer.zero_grad()
    run = recording.finish()
    (incident,) = run.incidents
    assert (incident.step, incident.last_step, incident.micro_step, incident.rank) == (4, 19, 1, 0)
    assert [other.step for other in told] == [4]
    assert caplog.text.count("Step 4, rank 0, phase data") == 1
    assert sorted(set(run.stats("linear_hook").step)) == [0, *range(5, 15)]


@pytest.mark.parametrize("own_module", [True, False])
def test_a_nan_made_in_the_forward(recording, own_module):
    def forward(self, x):
        return self.after(self.log(x) if own_module else x.log())

    block = Lambda(forward, log=Lambda(lambda self, x: x.log()), after=nn.Linear(8, 8))
    model = nn.Sequential(nn.Identity(), nn.Sequential(block), nn.Linear(8, 2))
    found = diagnose(recording, model, lambda step: model(batch(step, 2, -1)).sum())
    assert found == [(2, "forward", "1.0.log" if own_module else "1.0")]


def masked_attention():
    def attend(self, x, mask):
        return (self.query(x) @ x.mT + mask).softmax(-1) @ x

    def forward(self, x, keep):
        return self.head(self.attention(x, self.make_mask(keep))).masked_fill(torch.arange(4) == 0, -math.inf)

    make_mask = Lambda(lambda self, keep: torch.zeros(keep.shape).masked_fill(~keep, -math.inf))
    return Lambda(forward, make_mask=make_mask, attention=Lambda(attend, query=nn.Linear(8, 8)), head=nn.Linear(8, 4))


@pytest.mark.parametrize("bad_step", [None, 0, 3])
def test_masks_are_silent_until_a_row_is_fully_masked(recording, bad_step):
    model = masked_attention()

    def loss_of(step):
        keep = torch.ones(5, 5, dtype=torch.bool).tril(-1 if step == bad_step else 0)
        return F.cross_entropy(model(torch.randn(2, 5, 8), keep).flatten(0, 1), torch.randint(1, 4, (10,)))

    assert diagnose(recording, model, loss_of) == ([] if bad_step is None else [(bad_step, "forward", "attention")])


@pytest.mark.parametrize("sign", [1, -1])
def test_a_half_precision_overflow_of_either_sign(recording, sign):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 2)).half()

    def loss_of(step):
        if step == 3:
            model[0].weight.data[0] = sign * 3e4
        return model(batch(step).half()).float().mean()

    found = diagnose(recording, model, loss_of)
    assert found == [(3, "forward", "0")]


@pytest.mark.parametrize("place", ["own module", "between children", "beside a child"])
def test_a_nan_made_only_in_the_backward(recording, place):
    def forward(self, x):
        if place == "own module":
            return self.fc(self.root(x))
        return self.fc(self.gate(x).abs().sqrt() if place == "between children" else x) + (
            x.abs().sqrt() if place == "beside a child" else 0
        )

    root = Lambda(lambda self, x: torch.where(x > 0, x.sqrt(), x))
    block = Lambda(forward, root=root, gate=Lambda(lambda self, x: 2 * x), fc=nn.Linear(8, 8))
    scale = Lambda(lambda self, x: x * self.gain, gain=nn.Parameter(torch.ones(8)))
    model = nn.Sequential(scale, block, nn.Linear(8, 2))
    found = diagnose(recording, model, lambda step: model(batch(step, 3, 0)).mean())
    assert found == [(3, "backward", "1.root" if place == "own module" else "1")]


def test_every_label_ignored(recording):
    model = mlp()

    def loss_of(step):
        return F.cross_entropy(model(batch(step)), torch.full((5,), -100 if step in (1, 4) else 2))

    assert diagnose(recording, model, loss_of) == [(1, "loss", "loss"), (4, "loss", "loss")]


def test_every_label_ignored_in_a_model_that_returns_its_loss(recording):
    model, tokens = gpt2(), torch.randint(64, (2, 8))
    found = diagnose(
        recording, model, lambda step: model(tokens, labels=tokens * 0 - 100 if step == 2 else tokens).loss
    )
    assert found == [(2, "loss", "loss")]


def test_a_finite_loss_with_a_bad_gradient(recording):
    model = mlp()
    found = diagnose(recording, model, lambda step: (model(batch(step)) * (step != 2)).square().sum().sqrt())
    assert found == [(2, "loss", "loss")]


def test_adams_eps_is_zero_in_half_precision(recording):
    model = nn.Sequential(nn.Embedding(10, 4)).half()
    optimizer = torch.optim.Adam(model.parameters())
    found = diagnose(recording, model, lambda step: model(torch.tensor([step])).sum(), optimizer=optimizer)
    assert found == [(0, "update", "0.weight")]


def test_running_statistics_that_overflow(recording):
    model = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 2))
    found = diagnose(recording, model, lambda step: model(batch(step, 2, 1e20)).mean())
    assert found == [(2, "data", "0.running_var")]


def test_buffers_and_parameters_that_are_infinite_on_purpose(recording):
    model = Lambda(lambda self, x: self.fc(x) + self.prior, fc=nn.Linear(8, 3))
    model.prior = nn.Parameter(torch.tensor([0, 0, -math.inf]))
    model.register_buffer("lowest_seen", torch.tensor(math.inf))
    assert diagnose(recording, model, lambda step: F.cross_entropy(model(batch(step)), torch.zeros(5).long())) == []


@pytest.mark.parametrize("real_fault", [False, True])
def test_skipped_steps_are_silent_while_the_scale_can_fall(recording, real_fault):
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), Lambda(lambda self, x: x.sqrt() if real_fault else x))

    def loss_of(step):
        with torch.autocast("cpu", torch.float16):
            return model(batch(step)).float().mean()

    model[1] = Lambda(lambda self, x: x * (x > 0))
    found = diagnose(recording, model, loss_of, 45, scaler=torch.amp.GradScaler("cpu", 2.0**40))
    assert [place for _, *place in found] == ([["backward", "2"]] if real_fault else [])
    assert all(step < 25 for step, *_ in found)


def test_a_forward_overflow_is_reported_though_the_scaler_skips_it(recording):
    model = mlp()

    def loss_of(step):
        if step == 3:
            model[0].weight.data[0] = 3e4
        with torch.autocast("cpu", torch.float16):
            return model(batch(step)).float().mean()

    assert diagnose(recording, model, loss_of, scaler=torch.amp.GradScaler("cpu", 8.0)) == [(3, "forward", "0")]


def test_with_only_gradients_recorded_the_parameter_is_named(recording):
    model = mlp()
    config = {"wg_distribution": True, "ops": ["norm"]}
    optimizer = sgd(model)
    monitor = recording.start(model, optimizer, config)
    train(model, optimizer, 2)
    optimizer.zero_grad()
    model(batch(0, 0)).sum().backward()
    optimizer.step()
    assert [(i.step, i.phase, i.name) for i in monitor.incidents] == [(2, "backward", "2.weight")]


def test_a_loop_that_stops_at_a_nan_before_its_backward(recording):
    model = mlp()
    optimizer = sgd(model)
    with pytest.raises(FloatingPointError), recording.start(model, optimizer):
        train(model, optimizer, 2)
        if model(batch(0, 0)).isnan().any():
            raise FloatingPointError
    assert [(incident.step, incident.phase) for incident in recording.finish().incidents] == [(2, "data")]
