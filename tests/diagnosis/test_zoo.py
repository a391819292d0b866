"""Each scenario of the zoo on its first model. `benchmarks/diagnosis.py` runs them all."""

import pytest

from benchmarks.zoo import cases, models
from benchmarks.zoo.faults import FAULTS
from benchmarks.zoo.healthy import HEALTHY

pytestmark = pytest.mark.slow
SEED = 2


def run(recording, scenario, model):
    job, steps, answer = cases.build(scenario, model, SEED)
    monitor, losses = job.run(min(steps, 300), {"output_dir": recording.directory})
    return answer, monitor.incidents, losses


def outline(incidents):
    return [(i.rule, i.step, i.last_step, i.phase, i.name) for i in incidents]


@pytest.mark.parametrize("scenario", FAULTS)
def test_a_fault_is_one_incident_in_the_right_place_live_and_offline(recording, scenario):
    answer, incidents, _ = run(recording, scenario, FAULTS[scenario][1][0])
    assert cases.is_right(answer, incidents), (answer, outline(incidents))
    assert -10 <= incidents[0].step - answer.step <= 70
    stored = recording.finish()
    assert stored.incidents == incidents
    assert outline(stored.diagnose()) == outline(incidents)


@pytest.mark.parametrize("scenario", [name for name in HEALTHY if name != "fine_tuning"])
def test_a_healthy_run_is_silent(recording, scenario):
    assert run(recording, scenario, HEALTHY[scenario][1][0])[1] == []
    recording.finish()


@pytest.mark.parametrize(
    ("scenario", "model"),
    [("lora", models.bert), ("freezing_and_unfreezing", models.lstm), ("variable_sizes", models.gpt2)],
    ids=["q and k begin with tiny gradients", "an output layer has low rank", "an embedding has low rank"],
)
def test_healthy_runs_that_resemble_faults(recording, scenario, model):
    assert run(recording, scenario, model)[1] == []


def test_attention_collapse_names_the_head_before_the_loss_moves(recording):
    answer, (incident,), losses = run(recording, "attention_collapse", models.transformer)
    assert incident.rule == "attention_collapse"
    head = incident.evidence["head"]
    rows = recording.finish().stats("attention_head", names=incident.name)
    assert rows[(rows["head"] == head) & (rows.step == incident.found_step)].max_logit.item() > 100
    found = incident.found_step
    assert sum(losses[found - 10 : found]) < sum(losses[answer.step - 10 : answer.step])


def test_an_overflow_is_foretold_and_then_folded_under_the_warning(recording):
    _, (incident,), _ = run(recording, "half_precision_overflow", models.conv)
    overflow = next(effect for effect in incident.effects if effect.rule == "non_finite")
    assert incident.found_step < overflow.step
    assert (incident.rule, incident.severity) == ("overflow_risk", "error")


def test_adam_may_give_q_a_low_rank(recording):
    job, steps, _ = cases.build("plain", models.electra, 6)
    monitor, _ = job.run(steps, {"output_dir": recording.directory})
    assert recording.finish().stats("linear_hook", names="electra.encoder.layer.0.attention.self.query").sr.min() < 1.1
    assert monitor.incidents == []
