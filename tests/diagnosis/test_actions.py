import json
import math

import pytest
import torch
from support.loop import Loop
from support.models import mlp

from monitor import Anomaly, InputError, TrainerMon, TrainingStopped

OPTIMIZERS = {
    "AdamW": torch.optim.AdamW,
    "fused": lambda parameters: torch.optim.AdamW(parameters, fused=True),
    "SGD": lambda parameters: torch.optim.SGD(parameters, 0.02, momentum=0.9, weight_decay=0.01),
}


def same(left, right):
    return all(torch.equal(a, b) for a, b in zip(left, right, strict=True))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("fault", [{"inputs": math.nan}, {"inputs": 1e4}, {"targets": 100}], ids=str)
def test_a_skipped_update_leaves_weights_and_moments_alone(recording, optimizer, fault):
    loop = Loop(recording, {"skip_on": True}, OPTIMIZERS[optimizer]).run(20)
    before = loop.state()
    loop.run(**fault)
    assert same(loop.state(), before)
    assert all(parameter.grad is not None for parameter in loop.model.parameters())
    assert not same(loop.run(20).state(), before)
    run = recording.finish()
    assert [(incident.step, incident.last_step, incident.action) for incident in run.incidents] == [(20, 20, "skip")]
    assert list(run.stats("scalars", names="skipped").step) == [20]


def test_a_skip_that_leaves_a_buffer_spoilt_names_it(recording):
    model = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.BatchNorm1d(4))
    monitor = recording.start(model, optimizer := torch.optim.Adam(model.parameters()), {"skip_on": "non_finite"})
    for factor in (1, 1, math.nan, 1):
        model(factor * torch.randn(5, 8)).exp().mean().backward()
        optimizer.step(), optimizer.zero_grad()
    assert [(i.step, i.phase, i.name, i.action) for i in monitor.incidents] == [(2, "data", "1.running_mean", "skip")]


def test_actions_change_nothing_in_a_healthy_run(recording):
    guarded = Loop(recording, {"skip_on": True, "stop_on": True}).run(40).state()
    assert same(guarded, Loop(recording, {"collect_times": 0}).run(40).state())


@pytest.mark.parametrize("with_closure", [False, True])
def test_a_stop_comes_before_the_update_with_the_incident_on_disk(recording, with_closure):
    loop = Loop(recording, {"stop_on": "error"}).run(10).run(targets=100).run(5)
    before = loop.state()
    loop.optimizer.zero_grad()
    with pytest.raises(TrainingStopped, match=r"Step 16.*phase data") as stopped:
        if with_closure:
            loop.optimizer.step(lambda: loop.backward(inputs=math.nan))
        else:
            loop.run(inputs=math.nan)
    assert same(loop.state(), before)
    stored = json.loads(next(recording.directory.glob("*/incidents.json")).read_text())["incidents"]
    assert stored[-1] == stopped.value.incident.to_dict()
    assert stored[-1]["action"] == "stop"
    assert not same(loop.run(3).state(), before)  # the user may catch it and go on


def test_a_slow_rule_stops_the_next_update_once(recording):
    loop = Loop(recording, {"stop_on": ["no_gradient"]})
    loop.model[0].register_forward_hook(lambda _module, _args, output: output.detach())
    before = loop.run(10).state()
    with pytest.raises(TrainingStopped) as stopped:
        loop.run()
    assert (stopped.value.incident.rule, stopped.value.incident.step) == ("no_gradient", 0)
    assert same(loop.state(), before)
    assert loop.run(5).found() == [("no_gradient", 0)]


def test_a_scalers_overflow_is_left_to_it_but_a_bad_batch_stops(recording):
    model, scaler = mlp(), torch.amp.GradScaler("cpu", 2.0**24)
    optimizer = torch.optim.Adam(model.parameters())
    recording.start(model, optimizer, {"stop_on": True}, scaler=scaler)

    def step(factor):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = model(factor * torch.randn(5, 8)).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer), scaler.update()

    for _ in range(15):
        step(1)
    assert scaler.get_scale() < 2.0**22
    with pytest.raises(TrainingStopped, match="Step 15"):
        step(math.nan)


def test_without_an_optimizer_step_raises(recording):
    model = mlp()
    monitor = recording.start(model, config={"stop_on": True})
    model(torch.full((5, 8), math.nan)).sum().backward()
    with pytest.raises(TrainingStopped):
        monitor.step()


def test_a_users_rule_can_skip(recording):
    def odd_step(step):
        return Anomaly("", "Odd.") if step.step == 3 else None

    loop = Loop(recording, {"skip_on": "odd_step"}, rules=[odd_step]).run(3)
    before = loop.state()
    assert same(loop.run().state(), before)
    assert [(i.rule, i.action) for i in loop.monitor.incidents] == [("odd_step", "skip")]


def test_an_exception_that_ends_the_job_is_in_its_description(recording):
    with pytest.raises(TrainingStopped), (loop := Loop(recording, {"stop_on": True})).monitor:
        loop.run(inputs=math.nan)
    description = json.loads(next(recording.directory.glob("*/run.json")).read_text())
    assert description["failure"].startswith("TrainingStopped: Step 0")


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"stop_on": "spikes"}, "stop_on: 'spikes' is no rule. Did you mean 'spike'"),
        ({"skip_on": "dead_layer"}, "known only after the update"),
        ({"stop_on": "spike", "rules": {"spike": False}}, "switched off"),
        ({"skip_on": "spike"}, "needs the optimizer"),
    ],
)
def test_mistakes_in_the_actions(tmp_path, config, said):
    with pytest.raises(InputError, match=said):
        TrainerMon({"output_dir": tmp_path, **config}).monitor(mlp())
