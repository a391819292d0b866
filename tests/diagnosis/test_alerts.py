import json
import logging
import re
import shutil
from math import inf, nan

import pytest
import torch
from support.models import Lambda, mlp, sgd, train
from typer.testing import CliRunner

from dumps_to_tb.cli import app
from monitor import TrainerMon
from monitor.recording import sinks

NAN_RULE = {"rule_name": "AnomalyNan"}


def turbulence(threshold):
    return {"rule_name": "AnomalyTurbulence", "args": {"threshold": threshold}}


def saved(recording):
    recording.finish()
    return json.loads((recording.directory / "anomaly_detected" / "rank0" / "anomaly.json").read_text())


def feed(recording, inputs, *rules, **config):
    """Each step's input is one number, or a list. Returns the alerts on it, by step."""
    model = Lambda(lambda self, x: self.fc(torch.ones(1)), fc=torch.nn.Linear(1, 1))
    optimizer = sgd(model, lr=0.0)
    monitor = recording.start(model, optimizer, {"alert": {"rules": list(rules), "dump": True}, **config})
    for value in inputs:
        model(torch.tensor(value, dtype=torch.float64).reshape(-1)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        monitor.flush()
    entries = saved(recording).values()
    assert {entry["tag_name"] for entry in entries} <= {"0:.input:0/rank0/actv"}
    return {entry["step"]: entry["message"] for entry in entries}


def anomalies(*arguments):
    return CliRunner().invoke(app, ["anomalies", *map(str, arguments)], catch_exceptions=False)


def test_turbulence_follows_a_slow_average_of_unrounded_values(recording):
    # The history is 1, then 1.0049, 1.109851 and 1.11535249.
    hits = feed(recording, [1, 1.49, -11.5, 1.66, 1.68], turbulence(0.5), ndigits=1)
    assert list(hits) == [2, 4]
    assert "('0:.input:0/rank0/actv', 'mean') is -11.5" in hits[2]
    assert float(re.search(r"history of (.*)\.$", hits[4])[1]) == pytest.approx(1.11535249)


@pytest.mark.parametrize("start", [[1, nan], [nan, 1], [1, inf]])
def test_a_value_that_is_not_finite_leaves_the_spike_rule_working(recording, start):
    assert 3 in feed(recording, [*start, 1, 5, 1], turbulence(1))


@pytest.mark.parametrize("ops", [[], ["norm"], ["nans", "infs"]])
def test_nan_and_inf_fire_whatever_is_recorded(recording, ops):
    assert list(feed(recording, [1, nan, 1e30, inf, -inf], NAN_RULE, ops=ops)) == [1, 3, 4]


def test_masks_and_missing_values_do_not_fire(recording):
    assert feed(recording, [[0, -inf], [], 1], NAN_RULE, ops=["min", "max", "id"]) == {}


def test_the_first_rule_that_fires_is_reported(recording):
    hits = feed(recording, [1, 200, 3], {**NAN_RULE, "args": {"threshold": 100}}, turbulence(1))
    assert {step: message.split()[0] for step, message in hits.items()} == {1: "AnomalyNan", 2: "AnomalyTurbulence"}


def test_entries_have_msprobes_fields_and_come_out_in_execution_order(recording, samples):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    recording.start(model, optimizer, {"alert": {"rules": [NAN_RULE], "dump": True}})
    for step in range(3):
        for micro_step in range(2):
            model(torch.randn(5, 8) * (nan if (step, micro_step) == (2, 1) else 1)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    entries = saved(recording)
    theirs = json.loads((samples / "monitor-8.2.1/monitor_output/anomaly_detected/rank0/anomaly.json").read_text())
    for key, entry in entries.items():
        assert entry.keys() == next(iter(theirs.values())).keys()
        assert key == f"{entry['tag_name']}_step_2_call_{entry['call_id']}"
    tags = {entry["tag_name"] for entry in entries.values()}
    assert {"0:0.weight:1/rank0/acc_grad", "0:0.weight/rank0/post_grad", "0:2.weight/rank0/exp_avg_sq"} <= tags
    assert anomalies("-d", recording.directory, "-k", 1000).exit_code == 1
    listed = json.loads((recording.directory / "anomaly_detected/anomaly_analyse.json").read_text()).values()
    kinds = list(dict.fromkeys(entry["tag_name"].rpartition("/")[2] for entry in listed))
    assert kinds == ["param_updated", "actv", "actv_grad", "acc_grad", "post_grad", "exp_avg", "exp_avg_sq"]


def test_a_flood_is_bounded_and_leaves_room_for_a_late_nan(recording, caplog, monkeypatch):
    monkeypatch.setattr(sinks, "ALERT_BYTES_PER_RULE", 20_000)
    model = mlp()
    optimizer = sgd(model)
    recording.start(model, optimizer, {"alert": {"rules": [NAN_RULE, turbulence(0)], "dump": True}})
    with caplog.at_level(logging.INFO, "trainermon"):
        train(model, optimizer, 200)
        model[0].bias.data[0] = nan
        train(model, optimizer)
        entries = saved(recording)
    assert len(json.dumps(entries)) < 41_000
    assert "AnomalyNan at step 200: ('0:0.bias/rank0/param_origin'" in json.dumps(entries)
    lines = [line for line in caplog.messages if "Anomaly" in line]
    assert len(lines) < 30 and any("AnomalyNan at step 200" in line for line in lines)


def test_one_noisy_tag_is_saved_a_limited_number_of_times(recording):
    assert list(feed(recording, [nan] * 110, NAN_RULE)) == list(range(100))


def test_without_dump_hits_are_only_logged_and_are_no_incidents(recording, caplog):
    model = mlp()
    optimizer = sgd(model)
    recording.start(model, optimizer, {"alert": {"rules": [turbulence(0)]}})
    train(model, optimizer, 3)
    assert recording.finish().incidents == []
    assert "Alert: AnomalyTurbulence at step 1" in caplog.text
    assert not (recording.directory / "anomaly_detected").exists()


def test_a_new_job_starts_with_an_empty_file(recording):
    assert feed(recording, [nan], NAN_RULE) and feed(recording, [1], NAN_RULE) == {}
    assert anomalies("-d", recording.directory).exit_code == 0


def test_a_file_that_cannot_be_written_fails_at_attach(tmp_path):
    (tmp_path / "anomaly_detected").touch()
    model = mlp()
    with pytest.raises(ValueError, match="anomaly_detected"):
        TrainerMon({"output_dir": tmp_path, "alert": {"rules": [NAN_RULE], "dump": True}}).monitor(model, sgd(model))


def test_the_analysis_equals_msprobes(samples, tmp_path):
    source = samples / "monitor-26.2/monitor_output/anomaly_detected"
    assert anomalies("-d", source, "-o", tmp_path / "new", "-s", "[4]", "-k", 8).exit_code == 1
    ours, theirs = (json.loads((path / "anomaly_analyse.json").read_text()) for path in (tmp_path / "new", source))
    assert list(ours.items()) == list(theirs.items())


def test_damaged_input_to_the_analysis(samples, tmp_path):
    assert "holds no rank<r>/anomaly.json" in anomalies("-d", tmp_path).stderr
    path = tmp_path / "rank0" / "anomaly.json"
    path.parent.mkdir()
    shutil.copyfile(samples / "monitor-8.2.1/monitor_output/anomaly_detected/rank0/anomaly.json", path)
    assert "'x' is not a step" in anomalies("-d", tmp_path, "-s", "[3,x]").stderr
    path.write_text(path.read_text()[:2000])
    cut = anomalies("-d", tmp_path)
    assert cut.exit_code == 1 and "half-written" in cut.stderr
    for content, message in [("[1", "not valid JSON"), ('{"a": {"rank": 0, "step": "x"}}', "a: step: ")]:
        path.write_text(content)
        result = anomalies("-d", tmp_path)
        assert result.exit_code == 2 and message in result.stderr and str(path) in result.stderr
