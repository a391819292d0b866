"""Running the rules again over what real jobs stored."""

import json

import pytest
import torch
from records.written_runs import snapshot
from support.models import mlp, sgd
from typer.testing import CliRunner

from dumps_to_tb import load_run
from dumps_to_tb.cli import app
from monitor import Anomaly, TrainerMon

pytestmark = pytest.mark.filterwarnings("error::monitor.messages.TrainerMonWarning")


def report(*arguments):
    return CliRunner().invoke(app, ["report", *map(str, arguments)], catch_exceptions=False)


def verdict(*arguments):
    return json.loads(report(*arguments, "--json").stdout)


def job(root, steps, outlier=None, **config):
    torch.manual_seed(0)
    model = mlp()
    optimizer = sgd(model, lr=1e-7)
    monitor = TrainerMon({"output_dir": root, "run_id": "job", **config})
    with monitor.monitor(model, optimizer, start_iteration=steps[0]):
        for step in steps:
            monitor.note(ids=[step, "b"])
            loss = model(torch.randn(64, 8) * (1e3 if step == outlier else 1)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            monitor.log(loss=loss)
            if step == 9:
                monitor.mark_checkpoint("ckpt")
    return root


@pytest.fixture(scope="module")
def spiked(tmp_path_factory):
    return job(tmp_path_factory.mktemp("spiked"), range(45), outlier=40, rules={"lost_updates": False})


def test_a_replay_finds_what_the_job_found_and_keeps_its_notes(spiked):
    before, stored, replayed = snapshot(spiked), verdict(spiked), verdict(spiked, "--replay")
    for found in (stored, replayed):
        (incident,) = found["incidents"]
        assert (incident["step"], incident["phase"], incident["batch"]) == (40, "data", {"ids": [40, "b"]})
        assert incident["checkpoint"]["name"] == "ckpt"
    assert replayed["unchecked"] == stored["unchecked"] and stored["unchecked"]["lost_updates"] == "switched off"
    text = report(spiked).stdout
    assert "Batch: ids [40, 'b']" in text and "Last checkpoint: ckpt" in text and "lost_updates: switched off" in text
    assert snapshot(spiked) == before


def test_a_config_replaces_the_jobs_rules(spiked, tmp_path):
    config = tmp_path / "rules.yaml"
    config.write_text("rules: {bad_batch: false, spike: false, divergence: false}")
    found = verdict(spiked, "--config", config)
    assert 40 not in [incident["step"] for incident in found["incidents"]]
    assert found["unchecked"]["spike"] == "switched off" and "lost_updates" not in found["unchecked"]
    config.write_text("rules: {spiek: false}")
    result = report(spiked, "--config", config)
    assert result.exit_code == 2 and "rules.yaml" in result.stderr and "Did you mean 'spike'?" in result.stderr


def test_a_users_rule_from_python(spiked):
    def seventh(step):
        return Anomaly("0", "It is step 7.") if step.step == 7 else None

    run = load_run(spiked)
    assert ("seventh", 7) in [(incident.rule, incident.step) for incident in run.diagnose(rules=[seventh])]
    assert [incident.step for incident in run.incidents] == [40]
    with pytest.raises(ValueError, match="takes functions"):
        run.diagnose(rules=["spike"])


@pytest.mark.parametrize(("start", "found"), [(40, [40]), (36, [36]), (60, [])])
def test_baselines_pass_to_a_launch_that_continues_the_last(tmp_path, start, found):
    quiet = {"rules": {"lost_updates": False, "bad_batch": False}}
    job(tmp_path, range(40), **quiet)
    job(tmp_path, range(start, start + 7), outlier=start, **quiet)
    assert [incident.step for incident in load_run(tmp_path).diagnose()] == found
    assert load_run(tmp_path, launch=1).diagnose() == []


def test_a_replay_does_not_need_the_stored_incidents_to_be_whole(tmp_path):
    (path,) = job(tmp_path, range(2)).glob("*/incidents.json")
    path.write_text("{")
    assert (report(tmp_path).exit_code, report(tmp_path, "--replay").exit_code) == (2, 0)
