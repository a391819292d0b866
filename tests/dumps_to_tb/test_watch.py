import json
import os
import shlex
import subprocess
import sys
import time
from dataclasses import replace
from math import nan

import pytest
from records.written_runs import incident, put, rank_directory, table, write_launch
from support.models import mlp, sgd, train
from typer.testing import CliRunner

from dumps_to_tb.cli import app
from dumps_to_tb.watch import Watcher
from monitor.records.description import Process
from monitor.records.incidents import write_incidents

PATIENCE_SECONDS = 60


def watch_once(*arguments):
    return CliRunner().invoke(app, ["watch", "--once", *map(str, arguments)], catch_exceptions=False)


def seen(*arguments):
    return [json.loads(line) for line in watch_once(*arguments).stdout.splitlines()]


def job(root, quiet, steps=10, step_seconds=1, rank=0, tag="0a1b2c3d", **described):
    """An unclosed launch that last wrote `quiet` seconds ago."""
    ended = time.time() - quiet
    described = {"closed": False, "started_at": ended - steps * step_seconds} | described
    rows = [table("scalars", step, ["loss"], value=1) for step in range(steps)]
    directory = write_launch(rank_directory(root, rank, tag=tag), rows, **described)
    for path in directory.iterdir():
        os.utime(path, (ended, ended))
    return directory


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_an_incident_is_reported_once_however_it_is_revised(tmp_path):
    watcher = Watcher(tmp_path / "later")
    assert watcher.look() == []
    first = incident(9, name="fc2")
    directory = write_launch(rank_directory(tmp_path / "later"), [], incidents=[first])
    assert [event.incident for event in watcher.look()] == [first.to_dict()]
    write_incidents(directory, 0, [incident(2, number=1), replace(first, step=5, name="fc1", rule="other")])
    assert [event.incident["step"] for event in watcher.look()] == [2]
    write_launch(directory, [], incidents=[first], launch=1)
    write_launch(rank_directory(tmp_path / "later", 1), [], incidents=[incident(3, rank=1)], run_id="new")
    assert [(event.run_id, event.incident["step"]) for event in watcher.look()] == [("new", 3), ("run", 9)]
    assert watcher.look() == []


def test_a_half_written_file_is_read_when_it_is_whole(tmp_path):
    directory = write_launch(rank_directory(tmp_path), [], incidents=[incident(1)])
    whole, watcher = (directory / "incidents.json").read_text(), Watcher(tmp_path)
    put(directory, "incidents.json", whole[:50])
    with pytest.warns(UserWarning, match="incidents.json is not valid JSON"):
        assert watcher.look() == []
    put(directory, "incidents.json", whole)
    assert len(watcher.look()) == 1


def test_what_exists_at_the_start_is_reported_unless_asked_otherwise(tmp_path):
    job(tmp_path, quiet=1000, incidents=[incident(1), incident(4)])
    assert [found["rule"] for found in seen(tmp_path)] == ["non_finite", "non_finite", "stalled"]
    assert (watch_once(tmp_path).exit_code, watch_once(tmp_path, "--new-only").exit_code) == (1, 0)


@pytest.mark.parametrize(
    ("state", "stalls"),
    [
        ({"quiet": 200}, False),
        ({"quiet": 400}, True),
        ({"quiet": 400, "events": True}, True),
        ({"quiet": 400, "step_seconds": 60}, False),
        ({"quiet": 700, "step_seconds": 60}, True),
        ({"quiet": 400, "config": {"step_interval": 100}}, False),
        ({"quiet": 400, "steps": 0}, False),
        ({"quiet": 2000, "steps": 0}, True),
        ({"quiet": 2000, "steps": 0, "config": {"start_step": 500}}, False),
        ({"quiet": 2000, "config": {"collect_times": 10}}, False),
        ({"quiet": 2000, "config": {"collect_times": 11}}, True),
        ({"quiet": 2000, "closed": True}, False),
        ({"quiet": 0, "closed": True, "failure": "RuntimeError: out of memory"}, True),
    ],
)
def test_when_a_job_has_stalled(tmp_path, state, stalls):
    job(tmp_path, **state)
    found = seen(tmp_path)
    assert len(found) == stalls
    for stall in found:
        assert stall.keys() == incident(0).to_dict().keys()
        assert (stall["rule"], stall["step"]) == ("stalled", max(state.get("steps", 10) - 1, 0))
        assert state.get("failure", "") in stall["message"]


def test_many_ranks_make_one_stall_that_names_the_first_to_stop(tmp_path):
    for rank in range(4):
        job(tmp_path, 500, steps=7 if rank == 2 else 8, rank=rank, process=Process(rank, 4, f"node{rank}"))
    (stall,) = seen(tmp_path)
    assert (stall["rank"], stall["host"], stall["step"], stall["evidence"]["ranks"]) == (2, "node2", 6, 4)


@pytest.mark.parametrize("run_id", ["run", "other"])
def test_a_job_that_was_replaced_before_the_start_is_no_news(tmp_path, run_id):
    job(tmp_path, 5000)
    job(tmp_path, 0, tag="ffffffff", run_id=run_id, launch_id="second")
    watcher = Watcher(tmp_path)
    assert watcher.look() == watcher.look() == []


def test_msprobes_output_can_only_stall(tmp_path):
    for rank in range(2):
        put(rank_directory(tmp_path, rank), "actv_4-4.csv", "vpp_stage,name,step,norm\n0,a.output,4,nan\n")
    assert "only a stall is reported" in watch_once(tmp_path).stderr
    assert [(found["rule"], found["step"]) for found in seen(tmp_path)] == [("stalled", 4)]


def test_bad_input_exits_with_2(tmp_path):
    (tmp_path / "file").touch()
    for arguments in [(tmp_path / "file",), (tmp_path / "nowhere",), (tmp_path, "--stall-timeout", 0)]:
        assert watch_once(*arguments).exit_code == 2


@pytest.mark.slow
def test_text_from_the_run_reaches_the_command_only_as_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "$(touch ran) `touch ran` '; touch ran; ' {name}"
    found = incident(1, name=text, evidence={"long": "x" * 200_000})
    write_launch(rank_directory(tmp_path), [], incidents=[found], run_id=text)
    watch_once(tmp_path, "--exec", 'cat > got; printf %s "$TRAINERMON_RUN_ID" > id')
    assert json.loads((tmp_path / "got").read_text()) == found.to_dict()
    assert (tmp_path / "id").read_text() == text and not (tmp_path / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("command", "message"), [("exit 3", "status 3"), ("sleep 600 | cat", "was killed after")])
def test_a_failing_or_hanging_command_does_not_stop_the_watch(tmp_path, command, message):
    write_launch(rank_directory(tmp_path), [], incidents=[incident(1), incident(5, number=1)])
    assert watch_once(tmp_path, "--exec", command, "--exec-timeout", 1).stderr.count(message) == 2


@pytest.mark.slow
def test_a_real_job_from_before_its_start_to_its_end(recording, tmp_path):
    log = tmp_path / "log"
    log.touch()
    options = ["--exec", f"cat >> {shlex.quote(str(log))}", "--interval", "0.05", "--stall-timeout", "1"]
    command = [sys.executable, "-m", "dumps_to_tb", "watch", recording.directory, *options]

    def reported(rule):
        events = map(json.loads, log.read_text().split("\n")[:-1])
        return [event["step"] for event in events if event["rule"] == rule]

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "does not exist yet" in process.stderr.readline()
            model = mlp()
            optimizer = sgd(model)
            recording.start(model, optimizer)
            train(model, optimizer, 3)
            wait_for(lambda: 2 in reported("stalled"))
            model[0].bias.data[0] = nan
            train(model, optimizer, 3)
            wait_for(lambda: 5 in reported("stalled"))
        finally:
            process.terminate()
        assert process.wait() == 1
    assert reported("non_finite") == [3] and reported("stalled").count(5) == 1
