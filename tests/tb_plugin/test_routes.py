import json
import subprocess
import sys
from math import inf, nan
from urllib.parse import urlencode

import pytest
import torch
from records.written_dumps import dump
from records.written_runs import incident, rank_directory, table, write_launch
from tensorboard.plugins.base_plugin import TBContext

from monitor.records.description import ModuleInfo, Process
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


WHOLE = ("-1", "1.5", "", "x", "9" * 19, "\N{ARABIC-INDIC DIGIT THREE}", "1\n")
WORD = ("", "../x", "'\0")
LONG = ("x" * 5000,)
BAD = {
    **dict.fromkeys(("wait", "rank", "first", "last", "step", "depth", "first_rank", "last_rank"), WHOLE),
    **dict.fromkeys(("start", "count", "other_step", "other_rank"), WHOLE),
    **dict.fromkeys(("run", "other", "dump", "kind", "op", "axes", "scale", "derived", "show", "fresh", "slot"), WORD),
    **dict.fromkeys(("search", "layer", "opened", "closed", "call", "parent", "around"), LONG),
    "rtol": ("-1", "nan", "inf", "1e999", ""),
    "at": ("-1", "0,", "x"),
}
TAKES = {
    "runs": "wait",
    "run": "wait run rank",
    "diff": "wait run other rtol",
    "timeline": "wait run rank first last derived",
    "heatmap": "wait run rank first last kind op axes scale first_rank last_rank search depth opened closed layer step",
    "layer": "wait run rank first last kind layer",
    "module": "wait run kind layer search",
    "tensor": "wait run rank first last kind layer op",
    "attention": "wait run rank step search",
    "dump": "wait dump step rank",
    "dump_verdict": "wait dump",
    "dump_calls": "wait dump step rank show parent around start count",
    "dump_call": "wait dump step rank call",
    "dump_tensor": "wait dump step rank call slot at",
    "dump_compare": "wait dump other step rank other_step other_rank show search fresh around start count",
}


@pytest.fixture(scope="module")
def good(board, run):
    """For any route."""
    dump(board.logdir / "routes-dump", lambda _: torch.ones(2, 2), task="tensor")
    charted = {"run": run, "kind": "actv", "op": "norm", "layer": "fc.output", "axes": "rank-step"}
    return charted | {"dump": "routes-dump", "call": "Torch.ones.0.forward", "slot": "output.0"}


def test_every_route_is_listed_with_its_parameters():
    assert {f"/{route}" for route in TAKES} == TrainerMonPlugin(TBContext()).get_plugin_apps().keys() - {"/static/*"}


@pytest.mark.parametrize("route", TAKES)
def test_every_bad_value_of_every_parameter_is_named_in_a_400(board, good, route):
    good = good | {"other": good["dump" if "dump" in route else "run"]}
    board.get(route, **good)
    for name in TAKES[route].split():
        for value in BAD[name]:
            reason = board.get(route, 400, **good | {name: value})["error"]
            assert repr(name) in reason or repr(value) in reason, (name, value)


@pytest.mark.parametrize("route", TAKES)
def test_a_missing_or_extreme_parameter_is_never_a_server_error(board, good, route):
    good = good | {"other": good["dump" if "dump" in route else "run"]}
    for name in TAKES[route].split():
        others = {key: value for key, value in good.items() if key != name}
        for given in (others, *(others | {name: value} for value in ("9" * 18, "0", "'\0\"%"))):
            code, body = board.fetch(f"data/plugin/trainermon/{route}?{urlencode(given)}")
            assert code in (200, 202) or (code == 400 and json.loads(body)["error"]), (given, body)


@pytest.mark.parametrize(
    "name", ["run.json", "incidents.json", "update", "update/events", "scalars_0-999.csv", "dumps"]
)
def test_no_link_in_a_run_leads_out_of_the_log_directory(board, tmp_path, name):
    secret = {"modules": [ModuleInfo(0, "w", "SECRET")], "process": Process(host="SECRET")}
    tables = [table("update", 0, ["SECRET"], norm=1), table("scalars", 0, ["SECRET"], value=1)]
    outside = write_launch(
        rank_directory(tmp_path), tables, events=True, incidents=[incident(0, name="SECRET")], **secret
    )
    write_launch(outside, tables, launch=1)
    dump(outside / "dumps" / "SECRET", lambda _: torch.ones(1))
    folder = f"link-{name.replace('/', '-')}"
    own = [table("exp_avg", 0, ["w"], norm=1)]
    inside = write_launch(rank_directory(board.logdir / folder), own, events=name.startswith("update"))
    (target,) = outside.glob(f"{name}*" if "/" in name else name)
    link = inside / target.relative_to(outside)
    link.parent.mkdir(exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(target)
    rank_directory(board.logdir / folder, 1).rmdir()
    inside.with_name(inside.name.replace("rank0", "rank1")).symlink_to(outside)

    run = board.run_id(folder)
    answers = [board.get(route, run=run, other=run) for route in ("run", "runs", "module", "timeline", "diff")]
    assert answers[0]["kinds"] == ["exp_avg"] and "SECRET" not in json.dumps(answers)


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


def test_a_new_run_is_not_refused_to_a_request_that_cannot_wait(board, run, write_run):
    write_run(board.logdir / "newest", {"fc.output": [1]})
    assert board.fetch("data/plugin/trainermon/run?run=newest/job&wait=0")[0] in (200, 202)


def test_a_run_that_was_dropped_from_memory_opens_again(board, write_run):
    for index in range(MAX_OPEN_RUNS + 1):
        write_run(board.logdir / f"many{index}", {"fc.output": [index]})
    for index in [*range(MAX_OPEN_RUNS + 1), 0]:
        assert board.get("heatmap", run=f"many{index}/job", kind="actv")["value"] == [[index]]


@pytest.mark.parametrize(("folder", "spikes"), [("monitor-8.2.1", 0), ("monitor-26.2", 1)])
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


def test_dumps_alone_show_the_tab(empty_board):
    assert not empty_board.listing()["enabled"]
    dump(empty_board.logdir / "dump", lambda _: torch.ones(1))
    assert empty_board.listing()["enabled"]
    listing = empty_board.get("runs")
    assert (listing["runs"], [one["id"] for one in listing["dumps"]]) == ([], ["dump"])


def test_loading_the_plugin_is_cheap_and_needs_no_framework():
    script = """
import sys
import tb_plugin.plugin
assert not {"dumps_to_tb", "monitor", "pandas", "plotly"} & sys.modules.keys()
import tb_plugin.routes
assert not {"torch", "numba"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
