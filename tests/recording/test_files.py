import csv
import io
import json
import re
import threading
import time

import numpy as np
import pytest
import torch
from records.written_dumps import answer
from support.models import Lambda, mlp, sgd, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from dumps_to_tb import load_run
from monitor import InputError, TrainerMon
from monitor.recording import recorder, writer
from monitor.records.append_file import AppendFile


def job(recording, steps, config=None, state=None, **options):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    monitor = recording.start(model, optimizer, config, **options)
    if state:
        monitor.load_state_dict(state)
    for _ in range(steps):
        monitor.log(loss=train(model, optimizer)[0])
    monitor.close()
    return monitor


def rank_directory(recording):
    (directory,) = recording.directory.glob("*-rank0-*")
    return directory


def rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def steps_of(run):
    return list(run.stats("grad_reduced", names="0.bias").step)


def test_names_and_headers_are_msprobes(recording, samples):
    ops = ["norm", "min", "max", "mean", "zeros", "nans"]
    job(recording, 6, {"step_count_per_record": 3, "ops": ops, "feature_interval": 1})
    ours = rank_directory(recording)
    assert re.fullmatch(r"[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d-rank0-[0-9a-f]{8}", ours.name)
    theirs = next(samples.glob("monitor-26.2/monitor_output/*-rank0-*"))
    compared = [path for path in theirs.glob("*-*.csv") if not path.name.startswith(("moe", "attention"))]
    assert len(compared) == 20
    for path in compared:
        header = rows(path)[0]
        assert rows(ours / path.name)[0][: len(header)] == header


def test_ops_in_order_and_significant_digits(recording):
    model = Lambda(lambda self, *inputs: None)
    monitor = recording.start(model, config={"ops": ["max", "id", "zeros", "infs"], "ndigits": 3, "eps": 0.5})
    model(torch.tensor(1.23456e-12), torch.tensor([0.25, 98765.0]))
    monitor.step(), monitor.close()
    header, scalar, vector = rows(rank_directory(recording) / "actv_0-999.csv")
    assert header[4:10] == ["max", "id", "zeros", "shape", "dtype", "infs"]
    assert (scalar[4:7], vector[4:7]) == (["1.23e-12", "1.23e-12", "1"], ["9.88e+04", "", "0.5"])


def test_names_stay_text(recording):
    names = ["=SUM(A1)", 'a,"b"', "line\nbreak", "100%d", "'quoted", "層"]
    model = Lambda(lambda self, x: sum(child(x) for child in self.children()), **{n: nn.Linear(8, 2) for n in names})
    optimizer = sgd(model)
    monitor = recording.start(model, optimizer)
    train(model, optimizer)
    monitor.log(**{"@home": 1})
    run = recording.finish()
    assert list(run.stats("linear_hook").name) == names
    assert "@home" in set(run.stats("scalars").name)
    for path in rank_directory(recording).glob("*.csv"):
        assert not any(row[1].startswith(("=", "@")) for row in rows(path))


def test_the_description(recording):
    model = Lambda(lambda self, x: self.first(self.second(x)), first=nn.Linear(4, 2), second=nn.Linear(8, 4))
    optimizer = sgd(model)
    monitor = recording.start(nn.DataParallel(model), optimizer, {"run_id": "mine"})
    train(model, optimizer)
    monitor.flush()
    description = json.loads((rank_directory(recording) / "run.json").read_text())
    assert (description["format_version"], description["run_id"], description["closed"]) == (1, "mine", False)
    assert description["execution_order"] == [[0, ""], [0, "second"], [0, "first"]]
    assert description["modules"][1] == {
        "vpp_stage": 0,
        "name": "first",
        "type": "Linear",
        "parameters": {"weight": [2, 4], "bias": [2]},
    }
    assert description["process"]["versions"]["torch"] == torch.__version__
    assert description["process"]["device"] == "cpu"


def test_print_struct_and_stack_info(recording):
    job(recording, 2, {"print_struct": True, "stack_info": True})
    structure = json.loads((recording.directory / "module_struct/rank0/module_struct.json").read_text())
    assert structure["0:0"] == {
        "input": {"config": "list[1]", "0": "size=(5, 8), dtype=torch.float32"},
        "output": {"config": "tensor", "tensor": "size=(5, 16), dtype=torch.float32"},
        "input_grad": {"config": "tuple[1]", "0": "<class 'NoneType'>"},
        "output_grad": {"config": "tuple[1]", "0": "size=(5, 16), dtype=torch.float32"},
    }
    header, *stacks = rows(rank_directory(recording) / "stack_info.csv")
    assert header == ["module_name", "stack_info"]
    assert [name for name, _ in stacks] == ["0:", "0:0", "0:1", "0:2"]
    assert re.match(r"File .*models.py, line \d+, in train, \n loss = model", stacks[0][1])


def test_the_default_event_file_has_the_headlines(recording):
    job(recording, 3)
    events = EventAccumulator(str(rank_directory(recording))).Reload()
    assert set(events.Tags()["scalars"]) == {"loss", "lr", "grad_norm", "step_time"}
    losses = recording.finish().stats("scalars", names="loss")
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(list(losses.value), rel=1e-5)
    assert events.Histograms("param_origin/vp0:0.weight")[0].histogram_value.num == 128


@pytest.mark.parametrize(
    ("formats", "has_csv", "has_events"),
    [("csv", True, False), ("tensorboard", False, True), (["csv", "tensorboard"], True, True), ("api", False, False)],
)
def test_formats(recording, formats, has_csv, has_events):
    monitor = job(recording, 2, {"format": formats})
    assert any(recording.directory.glob("*/*.csv")) == has_csv
    assert any(recording.directory.glob("*/grad_reduced/events.out.tfevents.*")) == has_events
    assert recording.directory.exists() == (formats != "api")
    row = monitor.latest()["grad_reduced"][0]
    assert (row["name"], row["step"], row["shape"]) == ("0.weight", 1, "[16, 8]")


def test_logged_scalars(recording):
    model = Lambda(lambda self, x: {"loss": self.fc(x).square().mean()}, fc=nn.Linear(8, 2))
    optimizer = sgd(model)
    monitor = recording.start(model, optimizer)
    own = []
    for step in range(3):
        for micro_step in range(2):
            loss = model(torch.randn(5, 8))["loss"]
            loss.backward()
            own.append(loss.item())
            monitor.log(tokens=np.int64(10 * step + micro_step))
        optimizer.step()
        if step == 2:
            monitor.flush()  # what follows is late, and must still replace the model's own loss
        if step:
            monitor.log(loss=torch.tensor([float(step)]))
    scalars = recording.finish().stats("scalars")
    assert list(scalars[scalars.name == "loss"].value) == pytest.approx([np.mean(own[:2]), 1, 2], rel=1e-5)
    assert list(scalars[scalars.name == "tokens"].value) == [0.5, 10.5, 20.5]


def test_steps_reach_the_disk_with_no_flush_and_no_next_step(recording):
    model = mlp()
    optimizer = sgd(model)
    recording.start(model, optimizer)
    train(model, optimizer, 2)
    deadline = time.monotonic() + 60
    while not any(b"0.bias,1," in path.read_bytes() for path in recording.directory.glob("*/grad_reduced_*.csv")):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_the_projected_size_is_printed_once_and_is_about_right(recording, caplog):
    job(recording, 200)
    (megabytes,) = re.findall(r"about ([\d.]+) MB per 1,000 steps", caplog.text)
    written = sum(path.stat().st_size for path in rank_directory(recording).iterdir())
    assert float(megabytes) * 1e6 == pytest.approx(5 * written, rel=0.25)


def test_a_large_projection_is_a_warning(recording, caplog, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4096")
    job(recording, 1)
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert "step_interval" in caplog.text


def test_a_new_job_is_a_new_run(recording):
    job(recording, 5), job(recording, 2)
    assert steps_of(recording.finish()) == [0, 1]


@pytest.mark.parametrize("how", ["run_id", "start_iteration", "append_output", "state"])
def test_a_resumed_job_continues_its_run(recording, how):
    config = {"run_id": "a/run"} if how == "run_id" else {}
    state = {**job(recording, 5, config).state_dict(), "step": 3}
    if how == "append_output":
        config = {"append_output": [rank_directory(recording).name.split("-rank")[0]] * 2}
    if how == "state":
        file = io.BytesIO()
        torch.save(state, file)
        job(recording, 4, state=torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    else:
        job(recording, 4, config, start_iteration=3)
    assert steps_of(recording.finish()) == list(range(7))
    assert steps_of(load_run(recording.directory, launch=0)) == list(range(5))
    assert len(list(recording.directory.iterdir())) == (1 if how == "append_output" else 2)


def test_another_model_that_starts_late_is_another_run(recording):
    job(recording, 2)
    recording.start(nn.Linear(2, 2), start_iteration=2).step()
    assert len(recording.finish().launches) == 1


def test_state_loaded_before_attaching(recording):
    state, model = job(recording, 2).state_dict(), mlp()
    monitor, optimizer = TrainerMon({"output_dir": recording.directory}), sgd(model)
    with pytest.raises(InputError, match="Upgrade"):
        monitor.load_state_dict({**state, "version": 2})
    monitor.load_state_dict(state)
    with monitor.monitor(model, optimizer):
        train(model, optimizer, 2)
    assert steps_of(recording.finish()) == [0, 1, 2, 3]


def test_rolling_back_within_one_process(recording):
    model = mlp()
    optimizer = sgd(model)
    monitor = recording.start(model, optimizer)
    train(model, optimizer, 2)
    state, weights = monitor.state_dict(), {name: value.clone() for name, value in model.state_dict().items()}
    optimizer.zero_grad()
    model(torch.full((5, 8), torch.nan)).sum().backward()
    optimizer.step()
    model.load_state_dict(weights), monitor.load_state_dict(state)
    train(model, optimizer, 2)
    run = recording.finish()
    assert (steps_of(run), run.incidents) == ([0, 1, 2, 3], [])
    assert [incident.step for incident in load_run(recording.directory, launch=0).incidents] == [2]


def test_what_stays_unrecorded_after_a_rollback_is_still_told(recording):
    model = mlp()
    optimizer = sgd(model)
    monitor = recording.start(model, optimizer, {"leave_graph_alone": True})
    train(model, optimizer, 2)
    state = monitor.state_dict()
    train(model, optimizer)
    monitor.load_state_dict(state)
    train(model, optimizer, 3)
    recording.finish(gaps=2)
    gaps = answer("report", recording.directory)["gaps"]
    assert {gap["part"] for gap in gaps} == {"activations and attention"}
    assert gaps[-1]["last_step"] is None


def test_a_full_disk_costs_one_warning_for_each_output(recording, monkeypatch, caplog):
    def full(self):
        raise OSError(28, "No space left on device")

    model = mlp()
    optimizer = sgd(model)
    monitor = recording.start(model, optimizer, {"format": "csv"})
    train(model, optimizer, 2), monitor.flush()
    monkeypatch.setattr(AppendFile, "flush", full)
    for _ in range(3):
        train(model, optimizer), monitor.flush()
    assert steps_of(recording.finish(gaps=1)) == [0, 1]
    assert recording.gaps()[0]["first_step"] == 2
    assert caplog.text.count("No space left") == 1


def test_a_disk_that_stalls_drops_steps_and_says_which(recording, monkeypatch):
    responding, flush = threading.Event(), AppendFile.flush
    monkeypatch.setattr(writer, "STALL_SECONDS", 0.5)
    monkeypatch.setattr(AppendFile, "flush", lambda self: responding.wait() and flush(self))
    model = mlp()
    optimizer = sgd(model)
    monitor = recording.start(model, optimizer)
    train(model, optimizer, 200)
    monitor.flush()
    monkeypatch.setattr(writer, "STALL_SECONDS", 1e9)
    responding.set()
    train(model, optimizer, 2)
    run = recording.finish(gaps=1)
    (gap,) = recording.gaps()
    assert gap["last_step"] == 199
    assert steps_of(run) == [*range(gap["first_step"]), 200, 201]


def test_a_step_that_never_ends_stops_growing(recording, monkeypatch, caplog):
    monkeypatch.setattr(recorder, "MAX_ROWS_PER_STEP", 100)
    model = mlp()
    recording.start(model)
    train(model, sgd(model), 50)
    assert len(recording.finish(gaps=1).stats("actv")) < 100
    assert "call step()" in caplog.text
