import json
import subprocess
import sys
from dataclasses import replace
from importlib import metadata

import pytest
from records.written_runs import incident, put, rank_directory, table, write_launch
from typer.testing import CliRunner

from dumps_to_tb.cli import app
from monitor.records.description import Gap


def report(*arguments):
    return CliRunner().invoke(app, ["report", *map(str, arguments)], catch_exceptions=False)


def test_a_healthy_run_says_what_was_checked(samples):
    sample = "monitor-8.2.1"
    result = report(samples / sample)
    assert result.exit_code == 0
    assert "No incidents." in result.stdout and "non_finite" in result.stdout.partition("Not checked:")[0]
    found = json.loads(report(samples / sample, "--json").stdout)
    assert found["incidents"] == [] and "update" in found["unchecked"]["stale_optimizer"]


def test_a_rows_column_is_not_shown_as_a_call(tmp_path):
    failed = replace(incident(7, 0), op="nans", evidence={"replay": {"failed": "It reached a collective."}})
    write_launch(rank_directory(tmp_path, 0), [], incidents=[failed])
    printed = report(tmp_path).stdout
    assert "Call:" not in printed and "Call unknown: It reached a collective." in printed


def test_incidents_of_all_ranks_fold_under_the_earliest_cause(tmp_path):
    write_launch(rank_directory(tmp_path, 0), [], incidents=[incident(7, 0, "w", "reduce")])
    gaps = [Gap("attention", "out of memory", 3)]
    write_launch(rank_directory(tmp_path, 1), [], incidents=[incident(7, 1, last_step=9)], gaps=gaps, closed=False)
    result = report(tmp_path)
    assert result.exit_code == 1
    assert "1. Error at step 7, rank 1, phase forward, in fc\n" in result.stdout
    assert "until step 9" in result.stdout and "still running" in result.stdout
    assert "attention, from step 3 on, rank 1: out of memory" in result.stdout
    [found] = json.loads(report(tmp_path, "--json").stdout)["incidents"]
    assert (found["phase"], found["rank"], found["evidence"]["other_ranks"]) == ("forward", 1, [0])


def test_names_stay_text_and_json_stays_strict(tmp_path):
    name = "[bold]层\x1b[2J\nNo incidents."
    directory = write_launch(rank_directory(tmp_path), [], incidents=[incident(1, name=name, evidence={"norm": 12.5})])
    put(directory, "incidents.json", (directory / "incidents.json").read_text().replace("12.5", "NaN"))
    assert r"[bold]层\x1b[2J\nNo incidents." in report(tmp_path).stdout
    (found,) = json.loads(report(tmp_path, "--json").stdout, parse_constant=pytest.fail)["incidents"]
    assert (found["name"], found["evidence"]) == (name, {"norm": "nan"})


def test_picking_a_run_or_a_launch(tmp_path):
    steps = [table("scalars", 1, ["loss"], value=1)]
    directory = write_launch(rank_directory(tmp_path), steps, incidents=[incident(1)], run_id="old")
    write_launch(directory, steps, run_id="old", launch=1, launch_id="second", started_at=1.1e9)
    write_launch(rank_directory(tmp_path, tag="ffffffff"), steps, run_id="new", launch_id="x", started_at=2e9)
    newest = report(tmp_path, "--json")
    assert json.loads(newest.stdout)["incidents"] == [] and "old" in newest.stderr
    assert report(tmp_path, "--run-id", "old").exit_code == 0
    assert report(tmp_path, "--run-id", "old", "--launch", "-2").exit_code == 1


def test_bad_input_exits_with_2(tmp_path):
    directory = rank_directory(tmp_path)
    for path, message in [(tmp_path / "nowhere", "does not exist"), (tmp_path, "nothing can be checked")]:
        result = report(path, "--json")
        assert (result.exit_code, result.stdout) == (2, "") and message in result.stderr
    put(directory, "actv_0-0.csv", "name,step,norm\na,0,oops\n")
    assert report(tmp_path).exit_code == 2


@pytest.mark.slow
def test_the_module_runs_as_a_command(tmp_path):
    result = subprocess.run([sys.executable, "-m", "dumps_to_tb", "report", tmp_path], capture_output=True, text=True)
    assert result.returncode == 2 and result.stderr.startswith("Error: Found no run")


def test_the_version():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"trainermon {metadata.version('trainermon')}\n"
