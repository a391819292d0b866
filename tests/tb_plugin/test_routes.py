import subprocess
import sys
from math import inf, nan

import pytest
from tensorboard.plugins.base_plugin import TBContext

from tb_plugin.logdir import MAX_OPEN_RUNS
from tb_plugin.plugin import TrainerMonPlugin

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(board, write_run):
    root = board.logdir / "routes" / "deep" / "down"
    write_run(root, {"fc.input": [1, 1, 1, 1], "fc.output": [1, 2, 3, 4]})
    write_run(root, {"fc.weight": [1, 2, nan, inf]}, kind="grad_reduced", rank=1)
    return board.run_id("routes")


def test_the_tab_shows_without_an_event_file(board, run):
    assert run == "routes/deep/down/job"
    listing = board.listing()
    assert (listing["enabled"], listing["tab_name"]) == (True, "TrainerMon")


def test_a_run_opens_on_the_rank_of_its_incident(board, run):
    summary = board.get("run", run=run)
    (incident,) = summary["incidents"]["first"]
    assert (summary["rank"], summary["steps"], summary["kinds"]) == (1, [0, 3], ["actv", "grad_reduced"])
    assert (incident["step"], incident["place"]) == (2, {"kind": "grad_reduced", "layer": "fc.weight"})


def test_non_finite_values_are_strict_json(board, run):
    heatmap = board.get("heatmap", run=run, rank=1, kind="grad_reduced")
    assert heatmap["value"] == [[1, 2, "NaN", "Inf"]]
    assert heatmap["marks"] == [{"step": 2, "row": 0, "layer": "fc.weight"}]
    (panel,) = board.get("layer", run=run, rank=1, kind="grad_reduced", layer="fc.weight")["panels"]
    assert panel["lines"]["norm"]["non_finite"] == {"NaN": [2], "Inf": [3], "-Inf": []}


def test_what_a_rank_lacks_is_empty_and_no_error(board, run):
    assert board.get("heatmap", run=run, rank=1, kind="actv")["rows"] == []
    assert board.get("layer", run=run, rank=1, kind="actv", layer="fc.output") == {"panels": []}
    assert board.get("timeline", run=run, rank=1) == {}


@pytest.mark.parametrize(
    ("route", "bad", "reason"),
    [
        ("run", {"run": "routes/deep/down/jab"}, "Did you mean 'routes/deep/down/job'"),
        ("run", {"run": "../routes"}, "no run '../routes'"),
        ("run", {"rank": 7}, "no rank 7"),
        ("timeline", {"rank": "one"}, "whole number"),
        ("timeline", {"first": -1}, "whole number"),
        ("timeline", {"last": 10**30}, "whole number"),
        ("heatmap", {"first": 3, "last": 2}, "comes after"),
        ("heatmap", {"kind": "../actv"}, "one of: actv, grad_reduced"),
        ("heatmap", {"op": "median"}, "one of: norm"),
        ("heatmap", {"scale": "cubic"}, "one of: relative, log, raw"),
        ("heatmap", {"search": "x" * 5000}, "longer than"),
        ("layer", {}, "'layer' is missing"),
    ],
)
def test_a_bad_parameter_gets_a_400_with_the_reason(board, run, route, bad, reason):
    assert reason in board.get(route, 400, **{"run": run, "kind": "actv"} | bad)["error"]


def test_nothing_outside_the_log_directory_is_read(board, write_run, tmp_path):
    outside = write_run(tmp_path, {"outside.output": [1, 1]})
    inside = write_run(board.logdir / "links", {"fc.weight": [1]}, kind="grad_reduced")
    (board.logdir / "linked").symlink_to(tmp_path)
    (inside / "actv_0-999.csv").symlink_to(outside / "actv_0-999.csv")
    assert not any(run["id"].startswith("linked") for run in board.get("runs")["runs"])
    board.get("run", 400, run=tmp_path / "job")
    assert board.get("run", run=board.run_id("links"))["steps"] == [0, 0]


@pytest.mark.parametrize("name", ["../plugin.py", "..%2Fplugin.py", "../static/index.js", "absent.js"])
def test_only_the_pages_own_files_are_served(board, name):
    assert board.fetch(f"data/plugin/trainermon/static/{name}")[0] == 404


def test_a_run_that_was_dropped_from_memory_opens_again(board, write_run):
    for index in range(MAX_OPEN_RUNS + 1):
        write_run(board.logdir / f"many{index}", {"fc.output": [index]})
    for index in [*range(MAX_OPEN_RUNS + 1), 0]:
        assert board.get("heatmap", run=f"many{index}/job", kind="actv")["value"] == [[index]]


@pytest.mark.parametrize(("folder", "spikes"), [("monitor-8.2.1", 0), ("monitor-26.2", 2)])
def test_every_kind_and_op_of_msprobes_samples_is_charted(samples_board, folder, spikes):
    run = samples_board.run_id(folder)
    summary = samples_board.get("run", run=run)
    assert (summary["incidents"]["count"], summary["problems"]["count"], summary["steps"]) == (spikes, 0, [0, 5])
    for kind in summary["kinds"]:
        first = samples_board.get("heatmap", run=run, kind=kind)
        assert samples_board.get("layer", run=run, kind=kind, layer=first["rows"][-1]["layer"])["panels"]
        for op in first["ops"]:
            cells = samples_board.get("heatmap", run=run, kind=kind, op=op)["value"]
            assert not any("NaN" in row for row in cells), (kind, op)


@pytest.mark.parametrize("logdir", ["", "gs://bucket/logs"])
def test_without_a_local_logdir_the_working_directory_is_not_searched(logdir, write_run, tmp_path, monkeypatch):
    write_run(tmp_path, {"fc.output": [1]})
    monkeypatch.chdir(tmp_path)
    assert not TrainerMonPlugin(TBContext(logdir=logdir)).is_active()
    assert TrainerMonPlugin(TBContext(logdir=".")).is_active()


def test_loading_the_plugin_is_cheap_and_needs_no_framework():
    script = """
import sys
import tb_plugin.plugin
assert not {"dumps_to_tb", "monitor", "pandas", "plotly"} & sys.modules.keys()
import tb_plugin.routes
assert not {"torch", "numba"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
