"""Reading what the recorder itself wrote."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from records.written_runs import scalars
from typer.testing import CliRunner

from dumps_to_tb import csv2tensorboard_by_step, load_run
from dumps_to_tb.cli import app
from monitor import TrainerMon

pytestmark = pytest.mark.filterwarnings("error::monitor.messages.TrainerMonWarning")


def train(root, steps, *, seed=0, bad_step=None, **config):
    """Returns the norm of the first weight's gradient in each step."""
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    monitor = TrainerMon({"output_dir": str(root), "feature_interval": 2, **config})
    norms = []
    with monitor.monitor(model, optimizer, start_iteration=steps[0]):
        for step in steps:
            loss = model(torch.randn(5, 4) * (np.nan if step == bad_step else 1)).square().mean()
            loss.backward()
            norms.append(model[0].weight.grad.double().norm().item())
            optimizer.step()
            optimizer.zero_grad()
            monitor.log(loss=loss)
    return norms


def read_norms(root, **selection):
    return load_run(root, **selection).stats("grad_reduced", names="0.weight")["norm"].tolist()


@pytest.mark.parametrize(
    "formats", [(None, None), ("tensorboard",) * 2, ("csv", "tensorboard"), ("tensorboard", "csv")]
)
@pytest.mark.parametrize(
    "resume", [{"run_id": "job"}, {"append_output": ["Jan01_00-00-00", "Dec31_23-59-59"]}], ids=["run_id", "append"]
)
def test_a_resumed_job_is_one_run_without_the_fault_that_it_ran_past(tmp_path, resume, formats):
    earlier, later = ({"format": one} if one else {} for one in formats)
    first = train(tmp_path, range(5), bad_step=3, run_id="job", **earlier)
    assert CliRunner().invoke(app, ["report", str(tmp_path)]).exit_code == 1
    second = train(tmp_path, range(2, 6), seed=1, **resume, **later)
    run = load_run(tmp_path)
    assert (run.run_id, len(run.launches)) == ("job", 2)
    # The second launch made a new optimizer.
    assert [found.rule for found in run.incidents] == [found.rule for found in run.diagnose()] == ["state_reset"]
    assert read_norms(tmp_path) == pytest.approx(first[:2] + second, rel=1e-5)
    assert read_norms(tmp_path, launch=0) == pytest.approx(first, rel=1e-5, nan_ok=True)
    assert run.stats("scalars", names="loss")["step"].tolist() == list(range(6))
    verdict = CliRunner().invoke(app, ["report", str(tmp_path), "--launch", "0", "--json"])
    assert [(found["step"], found["phase"]) for found in json.loads(verdict.stdout)["incidents"]] == [(3, "data")]
    converted = scalars(csv2tensorboard_by_step(tmp_path) / "rank0" / "grad_reduced")["vp0:0.weight/norm"]
    assert [value for _, value in converted] == pytest.approx(first[:2] + second, rel=1e-5)


def test_both_formats_hold_the_same_numbers_and_tags(tmp_path):
    for name in ("csv", "tensorboard"):
        train(tmp_path / name, range(4), bad_step=2, format=name)
    ours, events = load_run(tmp_path / "csv"), load_run(tmp_path / "tensorboard")
    assert ours.kinds == events.kinds and "histogram_actv" in ours.kinds
    converted = csv2tensorboard_by_step(tmp_path / "csv") / "rank0"
    for kind in ours.kinds:
        if kind.startswith("histogram_"):
            frames = [run.histograms(kind) for run in (ours, events)]
        else:
            frames = [run.stats(kind).query("name != 'step_time'") for run in (ours, events)]
        keys = [key for key in ("step", "name", "micro_step") if key in frames[1]]
        frames = [frame[list(frames[1])].sort_values(keys, ignore_index=True) for frame in frames]
        pd.testing.assert_frame_equal(*frames, rtol=1e-5, atol=1e-30, obj=kind)
    for recorded in (tmp_path / "tensorboard").glob("*/*/"):
        if recorded.is_dir():
            assert scalars(recorded).keys() == scalars(converted / recorded.name).keys()


def test_the_rules_find_the_same_in_csv_files_alone(tmp_path):
    train(tmp_path, range(4), bad_step=2)
    (stored,) = load_run(tmp_path).incidents
    for path in tmp_path.glob("*/*.json"):
        path.unlink()
    (replayed,) = load_run(tmp_path).incidents
    assert (str(replayed), replayed.last_step) == (str(stored), stored.last_step)
