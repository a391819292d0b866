"""Jobs that are killed, terminated, interrupted and resumed."""

import random
import signal
import time

import numpy as np
import pytest
from records.written_dumps import answer
from records.written_runs import rank_directory, table, write_launch
from reliability.checks import assert_all_is_there_or_told, assert_files_open, assert_true, assert_unharmed
from reliability.conftest import until
from support.dumps import Files

from dumps_to_tb import load_dump, load_run
from monitor.records.description import Gap

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::monitor.TrainerMonWarning")]


@pytest.mark.parametrize(
    "config", [{}, {"format": "tensorboard"}, {"step_count_per_record": 1, "format": "csv"}], ids=str
)
def test_a_job_that_is_killed_again_and_again_is_one_whole_run(start, tmp_path, config):
    rng, output = random.Random(str(config)), tmp_path / "output"
    for seed in range(3):
        job = start("resumable", seed=seed, run_id="job", **config).reach("safe")
        time.sleep(rng.random() * 0.2)
        assert job.end(signal.SIGKILL) == -signal.SIGKILL
        assert_files_open(output)
        assert set(assert_true(load_run(output))) >= set(range(job.marks("safe")[-1][0]))
    assert "was killed" in answer("report", output)["endings"][0]
    steps, digest = start("resumable", steps=20, run_id="job", **config).finish()
    assert_unharmed(steps, digest)
    run, report = load_run(output), answer("report", output)
    assert assert_true(run)[:steps] == list(range(steps))
    assert (len(run.launches), report["incidents"], report["gaps"], report["endings"]) == (4, [], [], [])


def test_a_job_that_never_flushes_keeps_its_steps_through_a_kill(start, tmp_path):
    job, output = start("never_flushing"), tmp_path / "output"
    until(lambda: any(b"0.bias,40," in path.read_bytes() for path in output.glob("*/update_*")) or None, "step 40")
    assert job.end(signal.SIGKILL) == -signal.SIGKILL
    assert_files_open(output)
    steps = assert_true(load_run(output))
    assert steps == list(range(max(len(steps), 1)))
    assert len(load_run(output).stats("update", names="0.bias")) > 40


@pytest.mark.parametrize("place", ["forward", "backward", "update"])
def test_an_exception_in_mid_step_is_the_users_own_and_loses_nothing(start, tmp_path, place):
    job = start("crashing", place=place)
    assert job.end() == 1
    assert job.log.count("Traceback") == job.log.count("[TrainerMon] Step 1, rank 0, phase data") == 1
    report = assert_all_is_there_or_told(tmp_path / "output", 2)
    assert (report["gaps"], [one["step"] for one in report["incidents"]]) == ([], [1])
    assert "failed with KeyError" in report["endings"][0]
    assert "1.output" in set(load_run(tmp_path / "output").stats("actv", steps=2).name)


def test_two_ddp_ranks_are_one_run_with_gradients_before_and_after_reduction(start, tmp_path):
    jobs = [start("one_of_two_ranks", rank=rank) for rank in range(2)]
    assert jobs[0].finish() == jobs[1].finish()
    run, own = load_run(tmp_path / "output"), [job.marks("own")[0][0] for job in jobs]
    assert run.ranks == [0, 1]
    local, reduced = (run.stats(kind, names="2.bias", steps=2).norm for kind in ("grad_unreduced", "grad_reduced"))
    assert list(local) == pytest.approx(np.linalg.norm(own, axis=1), rel=1e-4)
    assert list(reduced) == pytest.approx([np.linalg.norm(np.mean(own, 0))] * 2, rel=1e-4)


def test_a_kill_while_a_job_starts_hides_no_earlier_run(start, tmp_path):
    steps, _ = start("resumable", steps=12).finish()
    (
        tmp_path / "output" / time.strftime("%b%d_%H-%M-%S-rank0-0a1b2c3d", time.gmtime(time.time() + 8.01 * 3600))
    ).mkdir()
    assert assert_true(load_run(tmp_path / "output")) == list(range(steps))


@pytest.mark.parametrize(
    ("how", "number", "status", "ending"),
    [
        ("default", signal.SIGTERM, -signal.SIGTERM, "was killed"),
        ("exit", signal.SIGTERM, 143, ""),
        ("close", signal.SIGTERM, -signal.SIGTERM, ""),
        ("default", signal.SIGINT, -signal.SIGINT, "failed with KeyboardInterrupt (rank 0)"),
        ("with", signal.SIGINT, -signal.SIGINT, "failed with KeyboardInterrupt (rank 0)"),
    ],
)
def test_a_signal_ends_the_job_as_it_would_without_a_monitor(start, tmp_path, how, number, status, ending):
    job = start("terminated", how=how).reach("waits")
    assert job.end(number) == status, job.log
    assert_files_open(tmp_path / "output")
    report = assert_all_is_there_or_told(tmp_path / "output", job.marks("safe")[-1][0])
    assert (report["incidents"], report["gaps"], len(report["endings"])) == ([], [], bool(ending))
    assert ending in "".join(report["endings"])


def test_an_exception_that_ends_a_multiprocessing_worker_is_told(start, tmp_path):
    assert start("failing_in_a_worker").end() == 0
    assert "failed with KeyError" in assert_all_is_there_or_told(tmp_path / "output", 3)["endings"][0]


def test_data_loader_workers_leave_no_trace_whatever_they_call(start, tmp_path):
    assert_unharmed(*start("with_workers").finish())
    run = load_run(tmp_path / "output")
    assert assert_true(run) == list(range(20))
    assert sum(len(path.read_text().splitlines()) - 1 for path in run.path.glob("*/actv_[0-9]*.csv")) == 20 * 8
    assert "in_worker" not in set(run.stats("scalars").name)
    assert len(Files(tmp_path / "dump").names("Tanh.forward")) == 20
    assert [path.name for path in (tmp_path / "dump").iterdir()] == ["step0"]


@pytest.mark.parametrize("seed", range(2))
def test_a_dump_is_read_while_it_grows_and_after_a_kill(start, tmp_path, seed):
    job, dump = start("dumping").reach("safe"), tmp_path / "dump"
    assert answer("report", dump)["incidents"] == []
    time.sleep(random.Random(seed).random() * 0.1)
    job.end(signal.SIGKILL)
    whole, (done,) = Files(dump), job.marks("safe")[-1]
    assert answer("report", dump)["incidents"] == []
    for step in range(done):
        assert Files(dump, step).header["complete"]
    assert len(Files(dump, done - 1).names(".backward")) == len(whole.names(".backward")) > 0
    opened = load_dump(dump)
    last = max(int(path.parts[-3][4:]) for path in dump.glob("step*/*/dump.json"))
    for row in opened.stats(step=last).dropna(subset="max").itertuples():
        assert opened.tensor(row.name, row.slot, step=last).max() == pytest.approx(row.max)


def test_steps_between_a_killed_launch_and_the_next_are_told(tmp_path):
    def launch(tag, steps, **described):
        rows = [table("scalars", step, ["loss"], value=1.0) for step in steps]
        write_launch(rank_directory(tmp_path, tag=tag * 8), rows, launch_id=tag, first_step=steps[0], **described)

    launch("a", range(5), closed=False, started_at=1.0, gaps=[Gap("attention", "no memory", 2)])
    launch("b", range(8, 12), closed=False, started_at=2.0, gaps=[Gap("attention", "run again", 11)])
    launch("c", range(10, 20, 5), closed=False, started_at=3.0, config={"step_interval": 5})
    launch("d", range(19, 21), started_at=4.0)
    gaps = [(gap["part"], gap["first_step"], gap["last_step"]) for gap in answer("report", tmp_path)["gaps"]]
    assert gaps == [("attention", 2, 7), ("all rows", 5, 7)]
