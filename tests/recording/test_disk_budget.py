"""disk_budget_gb: what goes, what stays, and what a reader or a killed job meets."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from records.written_dumps import trainermon
from records.written_runs import incident
from support.long_job import KINDS, NAMES, LongJob
from support.loop import Loop

from dumps_to_tb import load_run
from dumps_to_tb.index.followed import FollowedRun
from dumps_to_tb.selection import choose, runs_at
from dumps_to_tb.watch import Watcher
from monitor import TrainerMon
from monitor.messages import InputError
from monitor.records.csv_thinning import thin_files
from monitor.records.incidents import Verdict

BUDGET = 0.001


def size_of(root):
    return sum(path.stat().st_size for path in root.rglob("*") if path.is_file())


def steps_of(root, rank=0, settled=True, last=None):
    """Those that are whole and those that are marked, after checking that each is one or the other, and true."""
    run = load_run(root)
    tables = [run.stats(kind, ranks=rank) for kind in KINDS]  # before the marks, which are written first
    scalars = load_run(root).stats("scalars", ranks=rank)
    every, marked = (set(scalars.step[scalars.name == name]) for name in ("loss", "thinned"))
    every = {step for step in every if last is None or step <= last}
    for rows in tables:
        assert (rows.norm == rows.step).all()
        names = rows[rows.step.isin(every)].groupby("step").name.agg(list)
        assert all(own == NAMES for own in names)
        assert every - marked <= set(names.index)
        assert not settled or marked.isdisjoint(names.index)
    return every - marked, marked


def test_a_long_run_stays_within_its_budget_and_is_sparser_the_older_it_is(tmp_path):
    job = LongJob(tmp_path, disk_budget_gb=BUDGET)
    sizes = [job.run(50) and size_of(tmp_path) for _ in range(18)]
    job.close()
    assert 0.6 * BUDGET * 1e9 < max(sizes) <= BUDGET * 1e9
    whole, marked = steps_of(tmp_path)
    assert whole | marked == set(range(900))
    assert {0, *range(890, 900)} <= whole
    old, middle, new = (len(whole & set(range(first, first + 300))) for first in (0, 300, 600))
    assert 0 < old <= middle < new
    (gap,) = job.launch.description.gaps
    assert (gap.first_step, gap.last_step) == (min(marked), max(marked))
    assert "disk_budget_gb" in gap.reason


def test_ranks_share_the_budget_and_keep_the_steps_around_each_others_incidents(tmp_path):
    jobs = [LongJob(tmp_path, rank=rank, world_size=2, disk_budget_gb=2 * BUDGET) for rank in range(2)]
    jobs[1].launch.verdict = Verdict([incident(100, rank=1, last_step=300)])
    for _ in range(5):
        for job in reversed(jobs):
            job.run(100)
    for job in jobs:
        job.close()
    assert size_of(tmp_path) <= 2 * BUDGET * 1e9
    for rank in range(2):
        whole, marked = steps_of(tmp_path, rank)
        assert {*range(90, 111), *range(290, 311)} <= whole
        assert len(marked & set(range(120, 280))) > 80


def test_earlier_launches_count_and_are_thinned_and_another_run_is_left_alone(tmp_path):
    other = LongJob(tmp_path, run_id="other").run(100)
    other.close()
    before = {path: path.read_bytes() for path in other.launch.directory.iterdir()}
    for first in (0, 200, 400):
        LongJob(tmp_path, first, disk_budget_gb=BUDGET).run(200).close()
    assert {path: path.read_bytes() for path in other.launch.directory.iterdir()} == before
    assert size_of(tmp_path) - size_of(other.launch.directory) <= BUDGET * 1e9
    whole, marked = steps_of(tmp_path)
    assert whole | marked == set(range(600))
    assert len(marked & set(range(200))) > 100
    (gap,) = json.loads(trainermon("report", tmp_path, "--json").stdout)["gaps"]
    assert (gap["first_step"], gap["last_step"]) == (min(marked), max(marked))


def test_files_that_the_config_makes_long_are_cut_to_fit(tmp_path):
    LongJob(tmp_path, disk_budget_gb=BUDGET, step_count_per_record=1000).run(600).close()
    assert size_of(tmp_path) <= BUDGET * 1e9


def test_a_budget_that_the_scalars_outgrow_gives_one_warning(tmp_path, caplog):
    LongJob(tmp_path, disk_budget_gb=1e-5).run(100).close()
    assert caplog.text.count("have outgrown") == 1
    whole, marked = steps_of(tmp_path)
    assert whole | marked == set(range(100))


def test_at_every_moment_of_the_work_each_step_is_whole_or_marked(tmp_path):
    job = LongJob(tmp_path).run(250)
    job.close()
    scalars, others = [], []
    for path in job.launch.directory.glob("*.csv"):
        (scalars if path.name.startswith("scalars") else others).append(path)
    moments = 0
    for _ in thin_files(scalars, others, lambda step: step % 7 == 0, set()):
        moments += 1
        assert set.union(*steps_of(tmp_path, settled=False)) == set(range(250))
    assert moments > len(others) + 1
    assert steps_of(tmp_path)[0] == set(range(0, 250, 7))


def test_a_real_job_keeps_its_incident_and_the_rows_that_remain(recording, tmp_path):
    runs = []
    for config in ({}, {"disk_budget_gb": 0.0006}):
        recording.directory = tmp_path / str(len(runs))
        Loop(recording, config).run(40).run(1, targets=1000).run(109)
        runs.append(recording.finish(gaps=len(config)))
    plain, thinned = runs
    assert size_of(thinned.path) <= 600_000 < 0.8 * size_of(plain.path)
    assert thinned.incidents == plain.incidents
    assert [(one.rule, one.step) for one in thinned.diagnose()] == [("spike", 40)]
    assert thinned.kinds == plain.kinds
    for kind in ("actv", "update", "exp_avg"):
        kept = thinned.stats(kind)
        assert set(range(35, 46)) <= set(kept.step)
        pd.testing.assert_frame_equal(kept, plain.stats(kind, steps=set(kept.step)))


def test_with_both_budgets_each_step_is_whole_or_says_why_not(recording, monkeypatch):
    monkeypatch.setattr("monitor.recording.overhead.LEAST_SHARE", 0.5)
    Loop(recording, {"disk_budget_gb": 0.0004, "overhead_budget": 1e-9}).run(150).monitor.close()
    run = load_run(recording.directory)
    marks = run.stats("scalars", names="thinned")
    assert size_of(run.path) <= 400_000 and set(marks.value) == {1, 2} and marks.step.is_unique
    assert sorted([*marks.step, *run.stats("update", names="0.bias").step]) == list(range(150))
    assert run.incidents == run.diagnose() == []


def test_event_files_are_refused():
    with pytest.raises(InputError, match="disk_budget_gb cannot thin event files"):
        TrainerMon({"disk_budget_gb": 1, "format": ["csv", "tensorboard"]})


@pytest.mark.slow
def test_readers_follow_a_job_that_thins_until_it_is_killed(tmp_path):
    tests = Path(__file__).parents[1]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (tests, tests.parent)))}
    command = [sys.executable, "-m", "support.long_job", tmp_path, "0", str(BUDGET)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as job:
        try:
            for _ in range(30):
                assert job.stdout.readline()
            followed, watcher = FollowedRun(choose(runs_at(tmp_path), None, None)), Watcher(tmp_path)
            for _ in range(2):
                assert steps_of(tmp_path, settled=False, last=299)[0]
                followed.look(choose(runs_at(tmp_path), None, None))
                assert list(watcher.look()) == []
        finally:
            job.kill()
    run = load_run(tmp_path)
    last = min(run.stats(kind).step.max() for kind in KINDS) - 1
    assert steps_of(tmp_path, settled=False, last=last)[1]
    counts = followed.look(choose(runs_at(tmp_path), None, None)).rows.row_counts
    followed.close()
    assert counts == {0: sum(len(run.stats(kind)) for kind in run.kinds)}
