"""overhead_budget. No result rests on the real clock: costs are made up, or the budget is out of all reach."""

import copy
import itertools
import random
import time
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from support.loop import Loop
from support.models import Lambda, sgd
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.zoo import cases, models
from benchmarks.zoo.healthy import HEALTHY
from monitor import TrainerMon, TrainingStopped
from monitor.config import load_settings
from monitor.messages import InputError
from monitor.recording.costs import COSTS
from monitor.recording.overhead import LEAST_SHARE, WARM_UP, OverheadBudget, Totals
from monitor.recording.schedule import SPARE_STEPS, Schedule
from monitor.records.thinning import is_sampled

NOTHING = {"overhead_budget": 1e-9}


def simulate(budget, thinned, full, features, background=0.0, steps=4000):
    """A plain step takes 1. Returns the overhead, and the detail of each step."""
    noise, details, wall, spent = random.Random(0), [], 0.0, 0.0
    schedule, planner = Schedule(load_settings({}), 0, 0), OverheadBudget(budget, 50)
    for step in range(steps):
        details.append(
            "thinned" if schedule.is_thinned(step) else "features" if schedule.has_features(step) else "full"
        )
        cost = {"thinned": thinned, "full": full, "features": features}[details[-1]] * noise.uniform(0.9, 1.1)
        wall, spent = wall + cost + noise.uniform(0.9, 1.1), spent + cost
        schedule.count(step)
        planner.add_step(details[-1], Totals(wall, spent, background * spent))
        schedule.plan = planner.plan
    return spent * (1 + background) / steps, details, planner


def marked(run):
    return set(run.stats("scalars", names="thinned").step)


def finish(recording):
    return recording.finish(
        gaps=len([gap for gap in gaps_after_close(recording) if "overhead_budget" in gap["reason"]])
    )


def gaps_after_close(recording):
    for monitor in recording.monitors:
        monitor.close()
    return recording.gaps()


@pytest.mark.parametrize("seed", range(8))
def test_any_budget_in_reach_is_kept_and_mostly_used(seed):
    draw = random.Random(seed)
    full = 10 ** draw.uniform(-1.3, 0.3)
    costs = (full * draw.uniform(0.02, 0.1), full, full * draw.uniform(2, 10))
    budget = full * draw.uniform(0.4, 0.9)
    overhead, _, planner = simulate(budget, *costs, background=draw.uniform(0, 0.5))
    assert 0.7 * budget < overhead <= budget
    assert not planner.is_out_of_reach


def test_features_go_first_and_nothing_goes_within_the_budget():
    _, details, _ = simulate(0.05, 0.001, 0.02, 4)
    assert "thinned" not in details
    assert 10 < details.count("features") < 40
    assert simulate(0.05, 0.001, 0.02, 0.5)[1] == (["features"] + ["full"] * 49) * 80


def test_a_budget_out_of_reach_keeps_the_least_share():
    _, details, planner = simulate(0.01, 0.05, 0.5, 1)
    assert planner.is_out_of_reach
    assert details.count("full") == pytest.approx(WARM_UP + 4000 * LEAST_SHARE, abs=4)


@pytest.mark.parametrize("share", [0.5, 1 / 3, 0.1, 0.02])
def test_the_sampled_steps_are_spread_out_nested_and_of_every_phase(share):
    steps = np.array([step for step in range(20_000) if is_sampled(step, share)])
    assert len(steps) == pytest.approx(20_000 * share, abs=5)
    assert np.diff(steps).max() <= 2 / share
    assert all(is_sampled(int(step), 1.5 * share) for step in steps)
    assert all(len(set(steps % period)) == period for period in range(2, 11))


@pytest.mark.parametrize(
    ("given", "meant"), [(0.02, 0.02), ("2.5 %", 0.025), (1, 1), (3, None), ("2", None), (0, None)]
)
def test_the_budget_is_a_part_or_a_percentage(given, meant):
    if meant is None:
        with pytest.raises(InputError, match="overhead_budget"):
            TrainerMon({"overhead_budget": given})
    else:
        assert load_settings({"overhead_budget": given}).overhead_budget == meant


def test_the_cost_is_measured_and_the_plan_follows_it(recording, monkeypatch):
    """Each look at this clock takes a tick, and training takes as many as the test says."""
    ticks, training = itertools.count(), [0]
    monkeypatch.setattr(COSTS, "now", lambda: next(ticks) + training[0])
    monkeypatch.setattr(time, "thread_time", lambda: 0.0)
    loop = Loop(recording, {"overhead_budget": 0.1})
    for step in range(120):
        training[0] += 10 if 30 <= step < 70 else 10**5
        loop.run()
    run = finish(recording)
    assert set(range(45, 50)) <= marked(run) <= set(range(31, 85))
    overhead = run.stats("scalars", names="overhead").set_index("step").value
    assert 0 < overhead[29] < overhead[70] < 0.01


def test_thinning_changes_no_bit_and_no_row_that_it_keeps(recording, tmp_path, caplog):
    states, runs = [], []
    for config in ({}, NOTHING):
        recording.directory = tmp_path / str(len(runs))
        states.append(Loop(recording, config).run(120).state())
        runs.append(finish(recording))
    plain, thinned = runs
    assert all(map(torch.equal, *states))
    full = set(range(120)) - marked(thinned)
    assert set(range(WARM_UP)) < full
    assert len(full) < WARM_UP + 6
    for kind in ("grad_reduced", "update", "exp_avg", "param_updated"):
        pd.testing.assert_frame_equal(thinned.stats(kind), plain.stats(kind, steps=full))
    for kind, names in (("scalars", ["loss", "lr", "grad_norm"]), ("actv", [".input", ".output"])):
        pd.testing.assert_frame_equal(thinned.stats(kind, names=names), plain.stats(kind, names=names))
    pd.testing.assert_frame_equal(thinned.stats("actv", steps=full), plain.stats("actv", steps=full))
    assert set(thinned.stats("actv", steps=marked(thinned)).name) == {".input", ".output"}
    assert thinned.incidents == thinned.diagnose() == []
    assert caplog.text.count("costs more than overhead_budget") == 1


@pytest.mark.parametrize(
    ("fault", "phase", "name"),
    [("data", "data", ""), ("log", "forward", "1"), ("root", "backward", "1"), ("target", "loss", "loss")],
)
def test_a_nan_in_a_thinned_step_is_dated_and_placed(recording, fault, phase, name):
    now = [None]
    kinks = {"log": lambda x: (x - 99).log(), "root": lambda x: x + (x * 0).sqrt()}
    model = nn.Sequential(nn.Linear(8, 8), Lambda(lambda _, x: kinks.get(now[0], torch.tanh)(x)), nn.Linear(8, 2))
    optimizer = sgd(model)
    monitor = recording.start(model, optimizer, NOTHING)
    for step in range(26):
        now[0] = fault if step == 20 else None
        inputs, targets = (torch.randn(5, n) / (now[0] != which) for n, which in ((8, "data"), (2, "target")))
        loss = (model(inputs) - targets).square().mean()
        optimizer.zero_grad(), loss.backward(), optimizer.step(), monitor.log(loss=loss)
    run = finish(recording)
    assert [(one.rule, one.step, one.phase, one.name) for one in run.incidents] == [("non_finite", 20, phase, name)]
    assert run.incidents[0].evidence["thinned"]
    assert max(marked(run)) == 20
    assert [(one.step, one.phase) for one in run.diagnose()] == [(20, phase)]


def test_a_weight_that_goes_bad_in_a_thinned_step_is_told_from_a_mask(recording):
    loop = Loop(recording, NOTHING)
    with torch.no_grad():
        loop.model[0].bias[0] = -torch.inf  # the rectifier makes it 0
    loop.run(20)
    assert loop.found() == []
    loop.optimizer.state[loop.model[2].bias]["exp_avg"][0] = torch.nan
    (found,) = loop.run(1).monitor.incidents
    assert (found.step, found.phase, found.name) == (20, "update", "2.bias")


def test_a_weight_that_is_spoilt_before_a_thinned_step_is_named(recording):
    loop = Loop(recording, NOTHING).run(20)
    loop.model[2].weight.data[0, 0] = torch.nan
    (found,) = loop.run(1).monitor.incidents
    assert (found.step, found.name) == (20, "2") and "2.weight was not finite before" in found.message
    assert 20 in marked(finish(recording))


def test_without_a_replay_a_thinned_nan_says_that_its_layer_is_unknown(recording):
    loop = Loop(recording, NOTHING | {"replay": False}).run(20)
    loop.model[2].register_forward_hook(lambda _module, _args, output: output + (output * 0).sqrt())
    (found,) = loop.run(1).monitor.incidents
    assert (found.step, found.phase) == (20, "backward") and "layers were not seen" in found.message


def test_a_divergence_is_found_as_soon_in_thinned_steps(recording, tmp_path):
    found = []
    for config in ({}, NOTHING):
        recording.directory = tmp_path / str(len(found))
        loop = Loop(recording, config | {"rules": {"spike": False}}).run(150)
        for step in range(120):
            loop.run(1, targets=1 + (-1) ** step * step / 40)
        (incident,) = loop.monitor.incidents
        found.append(incident)
        run = finish(recording)
    assert [one.rule for one in found] == ["divergence"] * 2
    assert abs(found[0].step - found[1].step) <= 3 and abs(found[0].found_step - found[1].found_step) <= 15
    assert len(marked(run)) > 200
    assert [(one.rule, one.step) for one in run.diagnose()] == [("divergence", found[1].step)]


def test_a_thinned_step_can_be_stopped_and_its_spike_is_found(recording):
    loop = Loop(recording, NOTHING | {"stop_on": "non_finite"}).run(30).run(1, targets=1000).run(30)
    before = loop.state()
    with pytest.raises(TrainingStopped):
        loop.run(1, inputs=torch.nan)
    assert all(map(torch.equal, before, loop.state()))
    assert loop.found() == [("spike", 30), ("non_finite", 61)]
    assert {30, 61} <= marked(finish(recording))


LASTING_FAULTS = {
    "no_gradient": lambda loop: loop.model[0].register_forward_hook(lambda _module, _args, output: output.detach()),
    "stale_optimizer": lambda loop: loop.model.set_submodule("2", copy.deepcopy(loop.model[2])),
    "dead_layer": lambda loop: loop.model[2].bias.data.fill_(-20),
    "state_reset": lambda loop: loop.optimizer.state.clear(),
}


@pytest.mark.parametrize("rule", LASTING_FAULTS)
def test_a_fault_that_begins_in_a_thinned_step_is_dated_there_and_thinning_goes_on(recording, rule):
    loop = Loop(recording, NOTHING).run(20)
    LASTING_FAULTS[rule](loop)
    assert loop.run(12).found() == loop.run(30).found() == [(rule, 20)]
    run = finish(recording)
    assert 20 in marked(run) and len(marked(run)) > 30
    assert [(one.rule, one.step) for one in run.diagnose()] == loop.found()


def test_a_rule_that_never_decides_cannot_spend_the_budget(recording):
    loop = Loop(recording, NOTHING | {"rules": {"no_gradient": {"patience": 10**6}}})
    LASTING_FAULTS["no_gradient"](loop)
    loop.run(100)
    assert len(marked(finish(recording))) == pytest.approx(100 - WARM_UP - SPARE_STEPS, abs=3)


def test_a_weight_that_shrinks_brings_the_features_forward(recording):
    loop = Loop(recording, {"feature_interval": 1000}).run(10)
    weight = loop.model[2].weight.data
    left, values, right = torch.linalg.svd(weight)
    weight.copy_(left[:, :1] * values[0] @ right[:1] + 0.05 * weight)
    (incident,) = loop.run(45).monitor.incidents
    assert (incident.rule, incident.name, incident.found_step) == ("rank_collapse", "2", 51)


@pytest.mark.slow
@pytest.mark.parametrize(
    "scenario", ["scaler_that_skips", "freezing_and_unfreezing", "variable_sizes", "two_optimizers_in_turn"]
)
def test_a_thinned_healthy_run_is_silent(recording, scenario):
    job, steps, _ = cases.build(scenario, HEALTHY[scenario][1][0], 2)
    monitor, _ = job.run(min(steps, 150), {"output_dir": recording.directory, **NOTHING})
    run = finish(recording)
    assert len(marked(run)) > 100
    assert monitor.incidents == run.diagnose() == []


def test_a_layer_that_grew_from_zero_between_two_full_steps_is_no_spike():
    job, _, _ = cases.build("head_that_starts_at_zero", models.deep_lstm, 7)
    assert job.run(40, {"format": "api", **NOTHING})[0].incidents == []


@pytest.mark.parametrize("way", ["checkpointed", "encoder", pytest.param("compiled", marks=pytest.mark.slow)])
def test_hooks_that_come_and_go_change_no_bit_and_leave_no_trace(recording, monkeypatch, way):
    monkeypatch.setattr("monitor.recording.overhead.LEAST_SHARE", 0.3)
    outputs = []
    for is_monitored in (False, True):
        torch.manual_seed(0)
        inner = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True) if way == "encoder" else nn.Linear(8, 8)
        call = partial(checkpoint, use_reentrant=True) if way == "checkpointed" else lambda module, x: module(x)
        model = Lambda(lambda m, x, call=call: call(m.inner, m.first(x)), first=nn.Linear(8, 8), inner=inner)
        model.first.register_forward_hook(lambda _module, _inputs, output: 2 * output)
        optimizer = sgd(model)
        if is_monitored:
            recording.start(model, optimizer, NOTHING)
        run = torch.compile(model, backend="aot_eager", fullgraph=True) if way == "compiled" else model
        outputs.append([])
        for _ in range(20):
            model.train(), optimizer.zero_grad()
            for _ in range(2):
                run(torch.randn(2, 3, 8)).square().mean().backward()
            optimizer.step(), model.eval()
            with torch.no_grad():
                outputs[-1].append(model(torch.ones(2, 3, 8)))
    assert all(map(torch.equal, *outputs))
    stored = finish(recording) if way != "compiled" else recording.finish(len(gaps_after_close(recording)))
    assert len(marked(stored)) > 5
    rows = stored.stats("actv_grad", names="inner.output")
    assert list(rows.step) == [step for step in range(20) if step not in marked(stored) for _ in range(2)]
    assert way == "compiled" or not any(module._forward_pre_hooks for module in model.modules())
