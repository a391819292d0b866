"""Output directories that fill up, vanish, stall, or are shared with other jobs and with readers."""

import json
import shutil
import signal

import pytest
from records.written_dumps import answer, trainermon
from reliability.checks import assert_all_is_there_or_told, assert_files_open, assert_true, assert_unharmed
from support.dumps import Files

from dumps_to_tb import load_run

pytestmark = pytest.mark.slow

full_disks = pytest.mark.parametrize("is_real", [False, True], ids=["file size limit", "small file system"])
ALERTS = {"rules": [{"rule_name": "AnomalyTurbulence", "args": {"threshold": 0.1}}], "dump": True}


@full_disks
@pytest.mark.parametrize("recovers", [False, True])
def test_a_full_disk_costs_only_the_steps_that_the_run_names(start, tmp_path, is_real, recovers):
    job, output = start("on_a_full_disk", is_real=is_real, recovers=recovers), tmp_path / "disk" / "output"
    steps, digest = job.finish()
    assert_unharmed(steps, digest)
    assert job.log.count("Writing CSV files is switched off") == 1
    assert_files_open(output)
    report = assert_all_is_there_or_told(output, steps)
    gaps = [gap for gap in report["gaps"] if gap["part"] == "CSV files"]
    assert gaps[0]["first_step"] == 30
    assert set(assert_true(load_run(output))) >= {*range(30), *range(150, steps)}
    assert gaps[-1]["last_step"] < 150 if recovers else gaps[-1]["last_step"] is None
    assert report["endings"] == []
    assert "CSV files, from step 30" in trainermon("report", output).stdout


@full_disks
@pytest.mark.parametrize("task", ["statistics", "tensor"])
def test_a_full_disk_ends_one_step_of_a_dump_which_says_so(start, tmp_path, is_real, task):
    assert_unharmed(*start("dump_on_a_full_disk", is_real=is_real, task=task).finish())
    dump = tmp_path / "disk" / "dump"
    assert_files_open(dump)
    counts = [len(json.loads(path.read_text())["data"]) for path in sorted(dump.glob("*/*/dump.json"))]
    assert counts[0] / 3 - 5 < counts[1] < counts[2] == len(Files(dump, 2).data)
    assert "Writing failed" in " ".join(trainermon("report", dump).stdout.split())


@pytest.mark.parametrize("how", ["deleted", "moved", "one file deleted", "replaced by a file"])
def test_a_directory_that_vanishes(start, tmp_path, how):
    job, output = start("pausing", alert=ALERTS).reach("waits"), tmp_path / "output"
    if how == "one file deleted":
        next(output.glob("*/grad_reduced_0*")).unlink()
    else:
        output.rename(tmp_path / "moved") if how == "moved" else shutil.rmtree(output)
    if how == "replaced by a file":
        output.touch()
    (tmp_path / "go").touch()
    assert_unharmed(*job.finish())
    if how == "replaced by a file":
        assert job.log.count("Writing CSV files is switched off") == 1
    elif how == "one file deleted":
        assert "grad_reduced_0" in answer("report", output)["gaps"][0]["reason"]
    else:
        (gap,) = assert_all_is_there_or_told(output, 30)["gaps"]
        assert (gap["first_step"], gap["last_step"]) == (0, 9)
        assert assert_true(load_run(output)) == list(range(10, 30))
        assert job.log.count("has vanished") == 1
        assert json.loads((output / "anomaly_detected/rank0/anomaly.json").read_text())


def test_a_dump_whose_directory_vanishes_says_so_and_goes_on(start, tmp_path):
    job = start("dumping", task="statistics", steps=2, pause="go").reach("waits")
    shutil.rmtree(tmp_path / "dump")
    (tmp_path / "go").touch()
    assert_unharmed(*job.finish())
    assert "Writing failed" in job.log
    assert Files(tmp_path / "dump", 1).header["complete"]


@pytest.mark.parametrize("recovers", [False, True])
def test_a_directory_that_stalls_holds_up_neither_training_nor_exit(start, tmp_path, recovers):
    job = start("stalling", recovers=recovers)
    steps, digest = job.finish()
    assert_unharmed(steps, digest)
    assert job.log.count("Steps are dropped") == 1
    report = assert_all_is_there_or_told(tmp_path / "output", steps if recovers else 10)
    assert [gap["last_step"] for gap in report["gaps"]] == [159] * recovers
    assert bool(report["endings"]) == ("the last steps are lost" in job.log) == (not recovers)


def test_two_jobs_in_one_directory_stay_apart(start, tmp_path):
    rates, output = {"a": 0.01, "b": 0.1}, tmp_path / "output"
    jobs = {name: start("pausing", lr=lr, run_id=name, alert=ALERTS, print_struct=True) for name, lr in rates.items()}
    for job in jobs.values():
        job.reach("waits")
    (tmp_path / "go").touch()
    for name, job in jobs.items():
        assert_unharmed(*job.finish(), rates[name])
        assert assert_true(load_run(output, run_id=name), rates[name]) == list(range(30))
    assert_files_open(output)
    alerts = [json.loads(path.read_text()).values() for path in output.glob("anomaly_detected/rank0/*")]
    assert [max(alert["step"] for alert in own) for own in alerts] == [29, 29]


def test_jobs_that_append_to_one_rank_directory_at_once(start, tmp_path):
    start("resumable", steps=3).finish()
    (directory,) = (tmp_path / "output").iterdir()
    rates, stamps = {"a": 0.01, "b": 0.1, "c": 0.03}, [directory.name.partition("-rank")[0]] * 2
    (tmp_path / "go").touch()
    jobs = [start("pausing", lr=lr, run_id=n, append_output=stamps, step_count_per_record=4) for n, lr in rates.items()]
    for job in jobs:
        job.finish()
    for name, lr in rates.items():
        assert assert_true(load_run(directory, run_id=name), lr) == list(range(30))
    assert not list(directory.glob(".*"))


def test_of_two_dumps_to_one_place_the_later_is_whole(start, tmp_path):
    first = start("dumping", task="statistics", steps=1, rank_id=0, pause="go").reach("waits")
    second = start("dumping", task="statistics", steps=1, rank_id=0, lr=0.1)
    second.finish()
    expected = Files(tmp_path / "dump").data
    (tmp_path / "go").touch()
    first.finish()
    assert Files(tmp_path / "dump").data == expected
    assert "holds an earlier dump" in second.log


@pytest.mark.filterwarnings("ignore::monitor.TrainerMonWarning")
@pytest.mark.parametrize("config", [{"step_count_per_record": 5}, {"format": "tensorboard"}], ids=str)
def test_a_reader_sees_a_growing_run_as_a_true_beginning_of_it(start, tmp_path, config):
    job, output, seen = start("resumable", **config), tmp_path / "output", []
    for count in range(1, 4):
        (safe,) = job.reach("safe", 2 * count).marks("safe")[-1]
        steps = assert_true(load_run(output))
        assert steps == list(range(len(steps))) and len(steps) >= max(safe, len(seen))
        seen = steps
    assert answer("report", output)["incidents"] == []
    assert job.end(signal.SIGKILL) == -signal.SIGKILL
