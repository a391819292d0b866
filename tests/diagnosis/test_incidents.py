import copy
import gc
import io
import json
import math
import random
import sys
import types
import warnings

import numpy as np
import pytest
import torch
from support.loop import Loop
from support.models import Lambda
from torch import nn

from dumps_to_tb import load_run
from monitor import Anomaly, InputError, TrainerMon


def test_a_flood_of_nan_is_one_incident_one_message_and_one_callback(recording, caplog):
    loop, told = Loop(recording), []
    loop.monitor.on_incident(told.append)
    (incident,) = loop.run(10).run(inputs=math.nan).run(100).monitor.incidents
    assert (incident.step, incident.last_step, incident.phase) == (10, 110, "data")
    assert len(told) == len([record for record in caplog.records if record.levelname != "INFO"]) == 1


def test_later_separate_faults_are_their_own_incidents(recording):
    loop = Loop(recording).run(20).run(targets=50).run(60).run(inputs=300).run(40)
    loop.optimizer.state.clear()
    loop.run(30).run(inputs=math.nan)
    assert loop.found() == [("spike", 20), ("bad_batch", 81), ("state_reset", 122), ("non_finite", 152)]


def test_a_lasting_fault_does_not_hide_a_later_one(recording):
    loop = Loop(recording, make_optimizer=lambda parameters: torch.optim.Adam(list(parameters)[:4])).run(40)
    loop.model[0].register_forward_hook(lambda _module, _args, output: output.detach())
    assert loop.run(20).run(inputs=math.inf).found() == [
        ("stale_optimizer", 0),
        ("no_gradient", 40),
        ("non_finite", 60),
    ]


@pytest.mark.parametrize("shock", [1e30, math.nan])
def test_a_shock_does_not_poison_the_baselines(recording, shock):
    loop = Loop(recording, {"skip_on": True}).run(20).run(targets=shock).run(40).run(targets=30)
    assert [step for _, step in loop.found()] == [20, 61]


def test_divergence_is_dated_to_the_update_and_takes_the_nan_as_its_effect(recording):
    loop = Loop(recording, make_optimizer=lambda parameters: torch.optim.SGD(parameters, 0.05)).run(30)
    loop.optimizer.param_groups[0]["lr"] = 50
    (incident,) = loop.run(15).monitor.incidents
    assert (incident.rule, incident.step, incident.phase, incident.severity) == ("spike", 30, "update", "error")
    assert "non_finite" in [effect.rule for effect in incident.effects]


def test_a_fault_that_keeps_coming_back_stops_opening_incidents(recording):
    loop = Loop(recording, {"skip_on": "non_finite"})
    for _ in range(12):
        loop.run(4).run(inputs=math.nan)
    assert loop.found() == [("non_finite", 4), ("non_finite", 9), ("non_finite", 14)]
    assert loop.monitor.incidents[-1].evidence["came_back_at"] == list(range(19, 60, 5))


def test_a_huge_first_batch_is_found_by_the_second(recording):
    assert Loop(recording).run(inputs=1e6).run(40).run(inputs=1e3).found()[:2] == [("bad_batch", 0), ("bad_batch", 41)]


def test_an_input_of_zeros_in_a_bad_step_does_not_become_the_measure(recording):
    assert Loop(recording, {"skip_on": "non_finite"}).run(2).run(inputs=0, targets=math.nan).run(3).found() == [
        ("non_finite", 2)
    ]


def test_a_matrix_of_rank_one_from_the_start(recording):
    loop = Loop(recording)
    nn.init.constant_(loop.model[2].weight, 0.01)
    assert [(i.rule, i.step, i.name) for i in loop.run(3).monitor.incidents] == [("rank_collapse", 0, "2")]


@pytest.mark.parametrize(
    ("layer", "sr", "has_collapsed"), [(2, 1.05, False), (2, 1.02, True), (0, 1.02, False), (0, 1.01, True)]
)
def test_a_first_direction_may_grow_as_under_adam_and_further_in_an_outer_layer(recording, layer, sr, has_collapsed):
    loop = Loop(recording, {"feature_interval": 1, "rules": {"spike": False, "weight_growth": False}}).run(2)
    weight = loop.model[layer].weight.data
    left, values, right = torch.linalg.svd(weight, full_matrices=False)
    values[0] = values[1:].norm() / math.sqrt(sr**2 - 1)
    weight.copy_(left * values @ right)
    assert loop.run(2).found() == [("rank_collapse", 2)] * has_collapsed


def test_attention_that_is_saturated_from_the_start(recording):
    model = Lambda(lambda self, x: self.attention(x, x, x)[0], attention=nn.MultiheadAttention(16, 2))
    nn.init.normal_(model.attention.in_proj_weight, std=5)
    monitor = recording.start(model, optimizer := torch.optim.Adam(model.parameters()))
    model(torch.randn(10, 2, 16)).mean().backward()
    optimizer.step()
    assert [(i.rule, i.step, i.name) for i in monitor.incidents] == [("attention_collapse", 0, "attention")]


@pytest.mark.parametrize("make_optimizer", [torch.optim.Adam, lambda p: torch.optim.SGD(p, 0.01, momentum=0.9)])
def test_moments_that_are_zeroed_in_place(recording, make_optimizer):
    loop = Loop(recording, make_optimizer=make_optimizer).run(12)
    for state in loop.optimizer.state.values():
        for key in state.keys() - {"step"}:
            state[key].zero_()
    assert loop.run(5).found() == [("state_reset", 12)]


@pytest.mark.parametrize("by", ["state_dict", "run_id"])
@pytest.mark.parametrize("loads_optimizer", [True, False])
def test_moments_lost_on_resume(recording, by, loads_optimizer):
    first = Loop(recording, {"run_id": "job"}).run(15)
    file = io.BytesIO()
    torch.save([part.state_dict() for part in (first.model, first.optimizer, first.monitor)], file)
    first.monitor.close()
    weights, moments, rules = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    second = Loop(recording, {"run_id": "job"}, start_iteration=15)
    second.model.load_state_dict(weights)
    if by == "state_dict":
        second.monitor.load_state_dict(rules)
    if loads_optimizer:
        second.optimizer.load_state_dict(moments)
    assert second.run(5).found() == ([] if loads_optimizer else [("state_reset", 15)])


def test_a_fault_that_lasts_through_a_resume_is_one_incident(recording):
    state = None
    for _ in range(2):
        loop = Loop(recording, {"rules": {"state_reset": False}}, lambda every: torch.optim.Adam(list(every)[2:]))
        if state:
            loop.monitor.load_state_dict(state)
        state = loop.run(15).monitor.state_dict()
        assert [rule for rule, _ in loop.found()] == ["stale_optimizer"]
    run = recording.finish()
    for incidents in (run.incidents, run.diagnose()):
        assert [(one.rule, one.step, one.last_step) for one in incidents] == [("stale_optimizer", 0, 29)]


def test_baselines_go_through_a_checkpoint(recording):
    first = Loop(recording).run(40)
    state = json.loads(json.dumps(first.monitor.state_dict()))
    second = Loop(recording)
    second.model.load_state_dict(first.model.state_dict())
    second.optimizer.load_state_dict(copy.deepcopy(first.optimizer.state_dict()))
    second.monitor.load_state_dict(state)
    assert second.run(targets=20).found() == [("spike", 40)]


def test_a_spike_names_its_micro_batch_with_the_note_and_the_checkpoint(recording):
    loop = Loop(recording)
    for step in range(30):
        loop.optimizer.zero_grad()
        for micro_step in range(3):
            loop.monitor.note(ids=torch.arange(2) + 10 * step + micro_step, shard="=a.bin")
            loop.backward(targets=100 if (step, micro_step) == (24, 1) else 1)
        loop.optimizer.step()
        if step % 5 == 4:
            loop.monitor.mark_checkpoint(f"after_{step}.pt")
    (incident,) = recording.finish().incidents
    assert (incident.rule, incident.step, incident.micro_step) == ("spike", 24, 1)
    assert incident.batch == {"ids": [241, 242], "shard": "=a.bin"}
    assert incident.checkpoint == {"name": "after_19.pt", "step": 20}


def test_any_note_is_stored_and_none_is_large(recording):
    loop, circular = Loop(recording).run(2), []
    circular.append(circular)
    loop.monitor.note(odd=object(), nan=np.float32("nan"), circular=circular, many=torch.arange(10**6))
    loop.run(inputs=math.nan)
    batch = recording.finish().incidents[0].batch
    assert (batch["nan"], batch["many"][:2], batch["many"][-1]) == ("nan", [0, 1], "...")
    assert len(batch["many"]) <= 4097


def test_a_loss_that_is_logged_late_is_still_judged(recording):
    loop = Loop(recording, {"param_distribution": True})
    for step in range(45):
        loop.optimizer.zero_grad()
        loss = loop.model(torch.randn(32, 16)).sub(1).square().mean()
        loss.backward(), loop.optimizer.step(), loop.monitor.flush()
        loop.monitor.log(loss=loss + 100 * (step == 40))
    assert loop.found() == [("spike", 40)]


@pytest.mark.parametrize(
    ("rules", "found"),
    [
        ({}, [("bad_batch", 20)]),
        ({"bad_batch": False}, [("spike", 20)]),
        ({"bad_batch": {"factor": 1e4}, "spike": {"enabled": False}}, []),
    ],
)
def test_rules_are_tuned_and_switched_off(recording, rules, found):
    assert Loop(recording, {"rules": rules}).run(20).run(inputs=100).found() == found


@pytest.mark.parametrize(
    ("rules", "said"),
    [
        ({"spikes": False}, "unknown key 'rules.spikes'. Did you mean 'spike'"),
        ({"spike": {"sigma": 3}}, "Did you mean 'sigmas'"),
        ({"dead_layer": {"fraction": 90}}, "rules.dead_layer.fraction: should be less than or equal to 1"),
    ],
)
def test_mistakes_in_the_rules(rules, said):
    with pytest.raises(InputError, match=said):
        TrainerMon({"rules": rules})


def test_a_users_rule_runs_live_and_offline(recording):
    def large_output(step):
        rows = step.stats("actv")
        for name in rows["name"][(rows["max"] > 20) & (rows["name"] == "0.output")]:
            yield Anomaly(name, "Too large.", evidence={"loss": np.float32(step.scalar("loss"))})

    config = {"rules": {"spike": False, "bad_batch": False}}
    loop = Loop(recording, config, rules=[large_output]).run(3).run(2, inputs=50).run(3)
    (incident,) = loop.monitor.incidents
    assert (incident.rule, incident.step, incident.last_step, incident.name) == ("large_output", 3, 4, "0.output")
    run = recording.finish()
    assert run.incidents == [incident]
    assert [(i.rule, i.step) for i in run.diagnose(rules=[large_output])] == [("large_output", 3)]
    with pytest.raises(InputError, match="'large_output' is taken"):
        loop.monitor.add_rule(large_output)


@pytest.mark.parametrize("wrong", [lambda step: 1 / 0, lambda step: "text", lambda step: Anomaly("", "", phase="x")])
def test_a_users_rule_that_fails_is_switched_off_alone(recording, caplog, wrong):
    assert Loop(recording, rules=[wrong]).run(3).run(inputs=math.nan).found() == [("non_finite", 3)]
    recording.finish(gaps=1)
    assert caplog.text.count("The rule <lambda> is switched off") == 1


@pytest.mark.parametrize("seed", range(6))
def test_no_rule_fails_whatever_is_recorded(recording, seed):
    choose = random.Random(seed)
    switches = [
        "xy_distribution",
        "wg_distribution",
        "mv_distribution",
        "param_distribution",
        "mg_direction",
        "updates",
    ]
    config = dict.fromkeys(choose.sample([*switches, "recording_l2_features"], choose.randint(1, 4)), True)
    config |= {"ops": choose.sample(["norm", "min", "max", "mean", "zeros", "nans"], 2), "step_interval": seed % 2 + 1}
    loop = Loop(recording, config)
    for _ in range(12):
        loop.run(4).run(**{choose.choice(["inputs", "targets"]): choose.choice([0, 1, 1e-30, 1e3, 1e6])})
    loop.run(4, inputs=math.inf)
    run = recording.finish()  # a rule that failed would be a gap here, and a warning below
    with warnings.catch_warnings(action="error"):
        run.diagnose()


def test_the_spike_in_msprobes_own_run_is_traced_to_its_rank(samples):
    (first,) = load_run(samples / "monitor-26.2" / "monitor_output").incidents
    assert (first.rule, first.step, first.rank, first.phase) == ("spike", 4, 1, "loss")
    assert first.evidence["other_ranks"] == [0]
    assert load_run(samples / "monitor-8.2.1" / "monitor_output").incidents == []


def bytes_held_by(root):
    seen, waiting = {}, [root]
    while waiting:
        one = waiting.pop()
        if id(one) not in seen and not isinstance(one, type | types.ModuleType | types.FunctionType):
            seen[id(one)] = one
            waiting += gc.get_referents(one)
    return sum(map(sys.getsizeof, seen.values()))


def test_the_monitors_memory_does_not_grow(recording):
    loop = Loop(recording, {"format": "api", "feature_interval": 4}).run(220)
    state, held = len(json.dumps(loop.monitor.state_dict())), bytes_held_by(loop.monitor)
    assert held > state / 10 and loop.run(200).found() == []
    assert len(json.dumps(loop.monitor.state_dict())) < 1.05 * state
    assert bytes_held_by(loop.monitor) - held < 20_000


@pytest.mark.parametrize("earlier", ["dead_layer", "state_reset", "spike"])
def test_bad_labels_are_not_put_down_to_an_earlier_fault(recording, earlier):
    loop = Loop(recording).run(20)
    if earlier == "dead_layer":
        loop.model[2].bias.data[2:] = -10
    elif earlier == "state_reset":
        loop.optimizer.state.clear()
    loop.run(targets=100 if earlier == "spike" else 1).run(14).run(targets=100)
    assert loop.run(15).found() == [(earlier, 20), ("spike", 35)]


def test_a_summed_loss_grows_with_its_batch(recording):
    loop = Loop(recording)
    for step in range(120):
        x = torch.randn(256 if step % 37 == 36 else 2 + step % 5, 16)
        loss = (loop.model(x) - x @ loop.teacher).square().sum()
        loss.backward(), loop.optimizer.step(), loop.optimizer.zero_grad()
        loop.monitor.log(loss=loss)
    assert loop.found() == []


def test_updates_that_round_away_after_the_rate_drops(recording):
    loop = Loop(recording, {"rules": {"spike": False}}, lambda parameters: torch.optim.Adam(parameters, 5e-3))
    loop.model.bfloat16().register_forward_pre_hook(lambda _module, args: args[0].bfloat16(), prepend=True)
    loop.model.register_forward_hook(lambda _module, _args, output: output.float())
    assert loop.run(20).found() == []
    loop.optimizer.param_groups[0]["lr"] = 1e-6
    assert loop.run(10).found() == [("lost_updates", 20)]


def test_growth_inside_multihead_attention_brings_the_next_sample_forward(recording):
    model = Lambda(lambda self, x: self.attention(x, x, x)[0], attention=nn.MultiheadAttention(16, 2))
    monitor = recording.start(model, optimizer := torch.optim.SGD(model.parameters(), 0.01), {"feature_interval": 1000})
    model.attention.in_proj_weight.data[:32] *= 0.4
    for step in range(90):
        model.attention.in_proj_weight.data[:32] *= 1.05 if step >= 20 else 1
        model(torch.randn(10, 4, 16)).square().mean().backward()
        optimizer.step(), optimizer.zero_grad()
    assert [(i.rule, i.name) for i in monitor.incidents] == [("attention_collapse", "attention")]
    (incident,) = monitor.incidents
    first = recording.finish().stats("attention_head", steps=0).iloc[incident.evidence["head"]]
    assert first.max_logit < 1 and f"they were {first.max_logit:.3g} and {first.entropy:.3g}." in incident.message
