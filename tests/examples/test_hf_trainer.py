import json
import sys

import pytest
from support.trainers import finished, scalar

pytest.importorskip("accelerate")


def test_the_example_records_the_trainers_loss_and_resumes(tmp_path, monkeypatch, capsys):
    from examples.hf_trainer import main

    monkeypatch.chdir(tmp_path)
    for arguments in (["--steps", "10"], ["--steps", "20", "--resume"]):
        monkeypatch.setattr(sys, "argv", ["hf_trainer.py", *arguments])
        main()
    losses = scalar(finished(tmp_path / "monitor_output"), "loss")
    state = json.loads((tmp_path / "trainer_output" / "checkpoint-20" / "trainer_state.json").read_text())
    assert list(losses.index) == list(range(20))
    logged = [entry["loss"] for entry in state["log_history"]]
    assert [losses[:10].mean(), losses[10:].mean()] == pytest.approx(logged, rel=1e-4)
    assert capsys.readouterr().out.count("Incidents: 0") == 2
