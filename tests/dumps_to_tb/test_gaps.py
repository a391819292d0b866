"""Every reader tells of what a run lacks, and takes no step that a budget thinned for a finding."""

import json
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from records.written_dumps import answer, trainermon
from records.written_runs import incident, rank_directory, scalars, table, write_launch
from support.long_job import KINDS, LongJob
from support.loop import Loop
from werkzeug.datastructures import MultiDict

from dumps_to_tb import load_run
from dumps_to_tb.watch import Watcher
from monitor import TrainerMon
from monitor.records.csv_reader import CsvReader
from monitor.records.csv_thinning import thin_files
from monitor.records.description import Process
from tb_plugin import chart_routes, routes
from tb_plugin.logdir import Logdir
from tb_plugin.parameters import Parameters

STEPS = 60
BUDGETS = {"overhead_budget": 1e-9, "disk_budget_gb": 0.0002}


def tab(root):
    """Asks a route about the one run under `root`."""
    logdir = Logdir(root)
    (run,) = routes.runs(logdir, Parameters(MultiDict()))["runs"]
    return lambda route, **given: route(logdir, Parameters(MultiDict({"run": run["id"], **given})))


def gaps_in_report_and_tab(root):
    reported, shown = answer("report", root)["gaps"], tab(root)(routes.run)
    by_rank = [gap | {"rank": rank} for gap in reported for rank in gap["ranks"]]
    assert shown["gaps"]["first"] == [{key: gap[key] for key in gap if key != "ranks"} for gap in by_rank]
    printed = " ".join(trainermon("report", root).stdout.split())
    assert [line in printed for line in shown["not_recorded"]["first"]] == [True] * len(reported)
    return reported


def launch(root, number, steps, rank=0, **described):
    rows = [table("scalars", step, ["loss"], value=1) for step in steps]
    fields = {"launch_id": str(number), "started_at": 1e9 + number, "first_step": steps.start, "closed": False}
    write_launch(rank_directory(root, rank, tag=f"{number:08}"), rows, **fields | described)


@pytest.mark.parametrize(
    ("launches", "config", "lost"),
    [
        ([range(5), range(8, 10)], {}, [(5, 7)]),
        ([range(5), range(3, 10)], {}, []),
        ([range(0, 5, 2), range(6, 10, 2)], {"step_interval": 2}, []),
        ([range(5), range(8, 10)], {"collect_times": 5}, []),
        ([range(9), range(3, 5), range(7, 10)], {}, []),
        ([range(7), range(3, 3), range(9, 10)], {}, [(7, 8)]),
        ([range(3), range(9, 10), range(5, 7)], {}, [(3, 4), (7, 8)]),
    ],
)
def test_the_steps_that_no_launch_has_are_a_gap(tmp_path, launches, config, lost):
    for rank in (0, 1):
        for number, steps in enumerate(launches):
            launch(tmp_path, number, steps, rank, config=config)
    gaps = gaps_in_report_and_tab(tmp_path)
    assert [(gap["first_step"], gap["last_step"], gap["ranks"]) for gap in gaps] == [(*ends, [0, 1]) for ends in lost]


def test_absent_ranks_are_told(tmp_path):
    launch(tmp_path, 0, range(3), process=Process(0, 4))
    (sentence,) = tab(tmp_path)(routes.run)["not_recorded"]["first"]
    assert sentence.startswith("3 of the job's 4 ranks") and sentence in trainermon("report", tmp_path).stdout


def test_a_slice_keeps_the_gap_between_two_launches(tmp_path):
    launch(tmp_path / "run", 0, range(5))
    launch(tmp_path / "run", 1, range(8, 10), incidents=[incident(9)])
    assert trainermon("export", tmp_path / "run", "--incident", 1, "-o", tmp_path / "slice").exit_code == 0
    _, lost = answer("report", tmp_path / "slice")["gaps"]
    assert (lost["first_step"], lost["last_step"]) == (5, 7)


def train(output, config, changed_at=None):
    def start(model, optimizer, config, rules):
        return TrainerMon({"output_dir": output, **config}).monitor(model, optimizer)

    loop = Loop(SimpleNamespace(start=start), config)
    for step in range(STEPS):
        with torch.no_grad():
            loop.model[2].weight += 1e-3 * (step == changed_at)
        loop.run()
    loop.monitor.close()
    return output


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return train(tmp_path_factory.mktemp("plain"), {})


@pytest.fixture(scope="module", params=BUDGETS)
def thinned(request, tmp_path_factory):
    """The same job under one budget, and its thinned steps."""
    root = train(tmp_path_factory.mktemp("thinned"), {request.param: BUDGETS[request.param]})
    steps = load_run(root).stats("scalars", names="thinned").step.tolist()
    assert 10 < len(steps) < STEPS
    return SimpleNamespace(root=root, steps=steps, budget=request.param)


def test_a_thinned_run_is_healthy_and_says_what_it_lacks(thinned):
    assert answer("report", thinned.root)["incidents"] == answer("report", thinned.root, "--replay")["incidents"] == []
    assert Watcher(thinned.root).look() == []
    (gap,) = (gap for gap in gaps_in_report_and_tab(thinned.root) if "`thinned`" in gap["reason"])
    assert thinned.budget in gap["reason"]
    assert gap["first_step"] <= min(thinned.steps) and max(thinned.steps) <= (gap["last_step"] or STEPS)


def test_the_tab_leaves_thinned_steps_blank(thinned):
    ask = tab(thinned.root)
    cells = ask(chart_routes.heatmap, kind="update")["step"][0]
    assert [step for step in cells if step is not None] == sorted(set(range(STEPS)) - set(thinned.steps))
    assert ask(chart_routes.timeline)["loss"]["step"] == list(range(STEPS))


def test_a_thinned_run_agrees_with_the_whole_one(plain, thinned):
    for letter, sides in (("B", (plain, thinned.root)), ("A", (thinned.root, plain))):
        found = answer("diff", *sides, "--rtol", 0)
        assert found["first"] is None
        assert "the detail of thinned steps" in found["not_compared"]
        assert any(
            what.startswith(f"in {letter}") and thinned.budget in why for what, why in found["not_compared"].items()
        )


def test_a_change_in_a_thinned_step_is_still_dated(thinned, tmp_path):
    step = thinned.steps[5]
    assert answer("diff", thinned.root, train(tmp_path, {}, changed_at=step))["first"]["step"] == step


def test_conversions_keep_the_marks_and_tell_of_the_gap(thinned, tmp_path):
    for command in ("export", "csv2tb"):
        assert thinned.budget in trainermon(command, thinned.root, "-o", tmp_path / command).stderr
    assert [step for step, _ in scalars(tmp_path / "csv2tb" / "rank0" / "scalars")["thinned"]] == thinned.steps
    rows = pd.read_parquet(tmp_path / "export")
    assert rows.step[rows.name == "thinned"].tolist() == thinned.steps
    assert set(rows.step[rows.kind == "update"]) == set(range(STEPS)) - set(thinned.steps)
    manifest = json.loads((tmp_path / "export" / "_export.json").read_text())
    assert manifest["gaps"] == answer("report", thinned.root)["gaps"]


def test_an_open_tab_and_a_watch_follow_a_job_that_rewrites_its_files(tmp_path):
    job = LongJob(tmp_path, disk_budget_gb=0.0003).run(10)
    ask, watcher = tab(tmp_path), Watcher(tmp_path)
    for _ in range(5):
        job.run(30)
        summary, run = ask(routes.run), load_run(tmp_path)
        assert summary["problems"]["count"] == 0 and watcher.look() == []
        for kind in KINDS:
            (cells, *_) = ask(chart_routes.heatmap, kind=kind, scale="raw")["value"]
            assert [cell for cell in cells if cell is not None] == sorted(set(run.stats(kind).step))
    job.close()
    marked = run.stats("scalars", names="thinned").step.tolist()
    (panel,) = ask(chart_routes.layer, kind="scalars", layer="thinned")["panels"]
    assert panel["lines"]["value"]["step"] == marked and len(marked) > 50
    assert [(gap["first_step"], gap["last_step"]) for gap in summary["gaps"]["first"]] == [(marked[0], marked[-1])]


def test_the_rules_do_not_judge_a_step_that_loses_rows_while_they_read_it(tmp_path, monkeypatch):
    rows = [table("scalars", step, ["loss"], value=1) for step in (1, 2)]
    rows += [table("update", step, ["w"], norm=1) for step in (1, 2)]
    directory, read, judged = write_launch(rank_directory(tmp_path), rows), CsvReader.read, []

    def read_and_thin(reader):
        yield from read(reader)
        list(thin_files([*directory.glob("scalars*")], [*directory.glob("update*")], lambda step: step == 2, set()))

    monkeypatch.setattr(CsvReader, "read", read_and_thin)
    load_run(tmp_path).diagnose(rules=[lambda step: judged.append(step.step)])
    assert judged == [2]
