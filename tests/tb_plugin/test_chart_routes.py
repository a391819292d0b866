"""The chart routes of a real TensorBoard, on a real job's files. `load_run` and `diff` say what to expect."""

import json
import shutil
import time
from math import inf, nan
from urllib.parse import urlencode

import numpy as np
import pytest
import torch
from records.written_dumps import answer
from records.written_runs import put, rank_directory, table, write_launch
from support.indexed import ONE_FILE, rows_of
from torch import nn

from dumps_to_tb import load_run
from monitor import TrainerMon
from monitor.records.description import Process
from monitor.records.layout import RankDirectory

pytestmark = pytest.mark.slow

STEPS = 6
WEIGHT = "1.0.weight"


def train(output, nudge=0.0):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Sequential(nn.Linear(8, 2), nn.Tanh()))
    optimizer = torch.optim.Adam(model.parameters())
    with TrainerMon({"output_dir": output}).monitor(model, optimizer) as monitor:
        for step in range(STEPS):
            model[1][0].weight.data += nudge * (step == 3)
            loss = model(torch.randn(16, 4)).square().mean()
            loss.backward()
            monitor.log(loss=loss)
            optimizer.step()
            optimizer.zero_grad()


@pytest.fixture(scope="module")
def job(board):
    train(board.logdir / "charts")
    return board.run_id("charts"), load_run(board.logdir / "charts")


@pytest.fixture
def here(board, request):
    return board.logdir / f"charts-{request.node.name}"


@pytest.fixture
def ask(board, here):
    return lambda route, status=200, **given: board.get(route, status, **{"run": f"{here.name}/run"} | given)


def column(run, kind, name, op):
    stats = run.stats(kind)
    return pytest.approx(stats[stats["name"] == name][op].tolist(), rel=1e-5)


def test_the_timeline_has_what_the_job_logged(board, job):
    run_id, run = job
    timeline = board.get("timeline", run=run_id)
    assert {"loss", "grad_norm"} <= timeline.keys()
    for name, line in timeline.items():
        assert line["step"] == list(range(STEPS)) and line["low"] == column(run, "scalars", name, "value")
    assert board.get("timeline", run=run_id, first=2, last=3)["loss"]["high"] == timeline["loss"]["high"][2:4]


def test_where_no_gradient_norm_was_logged_the_gradients_give_one(ask, here):
    norms = [[3, 4], [1e200, 1e200], [nan, 1], [inf, 1], [5, 12]]
    write_launch(rank_directory(here), [table("grad_reduced", n, ["a", "b"], norm=v) for n, v in enumerate(norms)])
    assert ask("timeline") == {}
    line = ask("timeline", derived=1)["grad_norm"]
    assert (line["step"], line["high"]) == ([0, 4], [5, 13])
    assert line["non_finite"] == {"NaN": [2], "Inf": [1, 3], "-Inf": []}


def test_a_module_lists_its_tensors_and_each_has_its_line(board, job):
    run_id, run = job
    found = board.get("module", run=run_id, kind="grad_reduced", layer=WEIGHT)
    assert (found["module"], found["type"]) == ("1.0", "Linear")
    expected = {
        kind: {name for name in run.stats(kind)["name"] if "1.0" in (name, name.rpartition(".")[0])}
        for kind in run.kinds
        if not kind.startswith("histogram")
    }
    assert {one["kind"]: set(one["layers"]) for one in found["tensors"]} == {k: v for k, v in expected.items() if v}
    for one in found["tensors"]:
        kind, layer, op = one["kind"], one["layers"][0], found["ops"][one["kind"]][0]
        tensor = board.get("tensor", run=run_id, kind=kind, layer=layer, op=op)
        assert tensor["line"]["high"] == column(run, kind, layer, op) and tensor["spread"] is None
    histograms = board.get("tensor", run=run_id, kind="grad_reduced", layer=WEIGHT, op="norm")["histograms"]
    assert np.sum(histograms["counts"], axis=0).tolist() == [2 * 8] * len(histograms["step"])


def test_modules_are_searched_in_the_order_of_their_calls(board, job):
    found = board.get("module", run=job[0], search="1.")
    assert [one["module"] for one in found["modules"]] == ["1.0", "1.1"] and found["module"] == "1.0"
    assert found["modules"][1]["place"] == {"kind": "actv", "layer": "1.1.output"}
    assert board.get("module", run=job[0], kind="actv", layer="none.output")["tensors"] == []
    scalar = board.get("module", run=job[0], kind="scalars", layer="loss")
    assert scalar["tensors"] == [{"kind": "scalars", "of": "module", "layers": ["loss"]}]


def test_a_tensor_that_its_rank_lacks_still_has_its_spread(ask, here):
    for rank, name in enumerate(["a", "b", "b"]):
        write_launch(rank_directory(here, rank), [table("exp_avg", 0, [name], norm=rank)])
    found = ask("tensor", kind="exp_avg", layer="b", op="norm", rank=0)
    assert found["line"] is found["histograms"] is None
    assert [found["spread"][key] for key in ("low", "high", "high_rank")] == [[1], [2], [2]]


def test_attention_shows_each_heads_worst_micro_step_at_the_last_sample(ask, here):
    values = np.random.default_rng(0).uniform(1, 9, (2, 3, 2, 2, 3)).round(3)  # op, sample, micro-step, layer, head
    values[1, 1, 0, 1, 2] = nan
    tables = [
        table(
            "attention_head",
            50 * sample,
            ["z.attn"] * 3 + ["a.attn"] * 3,
            keys={"micro_step": micro, "head": [0, 1, 2] * 2},
            entropy=values[0, sample, micro].ravel(),
            softmax_max=0.5,
            max_logit=values[1, sample, micro].ravel(),
        )
        for sample in range(3)
        for micro in range(2)
    ]
    write_launch(rank_directory(here), tables, execution_order=[(0, "z.attn"), (0, "a.attn")])
    found = ask("attention", step=99)
    assert (found["step"], found["steps"], found["heads"]) == (50, [0, 50, 100], [0, 1, 2])
    entropy, logit = found["maps"]
    assert found["modules"] == ["z.attn", "a.attn"] and (entropy["op"], logit["op"]) == ("entropy", "max_logit")
    assert entropy["value"] == values[0, 1].min(axis=0).tolist() and logit["value"][1][2] == "NaN"
    np.testing.assert_array_equal(np.array(logit["value"], float), values[1, 1].max(axis=0))
    assert logit["limits"] == [np.nanmin(values[1]), np.nanmax(values[1])]
    assert ask("attention", search="A.ATTN")["maps"][0]["value"] == [values[0, 2, :, 1].min(axis=0).tolist()]
    assert ask("attention", search="nothing")["modules"] == []


def test_attention_without_heads_and_after_it_was_superseded(ask, here):
    write_launch(rank_directory(here), [table("attention_hook", 0, ["attn"], entropy=2, softmax_max=0.5)])
    found = ask("attention")
    assert found["heads"] == [-1] and [one["value"] for one in found["maps"]] == [[[2]], [[0.5]]]
    again = rank_directory(here, stamp="Jan01_00-00-00")
    write_launch(again, [table("exp_avg", 0, ["w"], norm=1)], launch_id="second", started_at=2e9)
    ask("run")
    assert ask("attention") == {"kind": None}


def test_two_runs_part_where_diff_says(board, job, here):
    train(here, nudge=0.5)
    sides = {"run": job[0], "other": board.run_id(here.name)}
    found = board.get("diff", **sides)
    assert found["parted"] and found["first"] == answer("diff", board.logdir / "charts", here)["first"]
    assert found["first"]["step"] == 3 and found["growth"][0]["step"] == 3
    for run_id, place, value in zip(sides.values(), found["places"], "ab", strict=True):
        line = board.get("tensor", run=run_id, op=found["first"]["op"], first=3, last=3, **place)["line"]
        assert line["high"] == [pytest.approx(found["first"][value], rel=1e-5)]
    assert not board.get("diff", **sides, rtol="1e9")["parted"]
    same = board.get("diff", run=job[0], other=job[0])
    assert (same["parted"], same["first"], same["places"]) == (False, None, None)


def test_runs_with_nothing_in_common_are_refused_with_the_reason(ask, job, here):
    write_launch(rank_directory(here), [table("exp_avg", 99, ["w"], norm=1)])
    assert "no row in common" in ask("diff", 400, other=job[0])["error"]


def test_a_request_that_cannot_wait_gets_the_progress_until_it_gets_the_answer(board, here):
    """The runs are large enough to be compared in another process, which no request can outrun."""
    steps = np.arange(40_000) // 2000
    for name, last in (("a", 1), ("b", 2)):
        rows = rows_of(
            [f"m{n % 2000}.output" for n in range(len(steps))], step=steps, norm=np.where(steps < 19, 1, last)
        )
        write_launch(rank_directory(here / name), [rows], steps_per_file=ONE_FILE)
    query = urlencode({"run": f"{here.name}/a/run", "other": f"{here.name}/b/run", "wait": 30})
    told = []
    while (reply := board.fetch(f"data/plugin/trainermon/diff?{query}"))[0] == 202:
        told.append(json.loads(reply[1]))
    assert reply[0] == 200 and json.loads(reply[1])["first"]["step"] == 19
    assert told[-1]["what"] == "Comparing the runs" and all(0 <= one["done"] <= one["total"] for one in told)


def test_without_wait_the_first_heatmap_has_the_marks_of_rules_that_had_to_run(ask, here):
    lines = "".join(f"0,w,{step},{'nan' if step == 900 else 1},[2],torch.float32\n" for step in range(1000))
    put(rank_directory(here), "grad_reduced_0-999.csv", "vpp_stage,name,step,norm,shape,dtype\n" + lines)
    heatmap = ask("heatmap", run=f"{here.name}/Dec03_21-34-40", kind="grad_reduced")
    assert heatmap["marks"] == [{"step": 900, "row": 0, "layer": "w"}]


def test_a_cache_that_is_cleared_between_two_charts_is_made_again(ask, here, cache_directory):
    write_launch(rank_directory(here), [table("exp_avg", 0, ["w"], norm=1, max=2)])
    before = set(cache_directory.iterdir())
    assert ask("heatmap", kind="exp_avg", op="norm")["value"] == [[1]]
    (own,) = set(cache_directory.iterdir()) - before
    shutil.rmtree(own)
    assert ask("heatmap", kind="exp_avg", op="max")["value"] == [[2]]


@pytest.mark.parametrize("name", ["exp_avg_0-999.csv", "incidents.json", "run.json", "exp_avg/events.out.tfevents"])
def test_one_damaged_file_is_named_and_hides_nothing_else(board, name):
    here = board.logdir / f"damaged-{name.partition('/')[0]}"
    directories = [RankDirectory.create(here, rank).path for rank in range(3)]
    for rank in range(3):
        tables = [table(kind, 0, ["w"], norm=rank + 1) for kind in ("exp_avg", "update")]
        write_launch(directories[rank], tables, process=Process(rank, 3), events="/" in name, started_at=time.time())
    (damaged,) = directories[1].glob(f"{name}*")
    damaged.write_bytes(b"\x08" + b"<html>\n" * 9)
    run = f"{here.name}/run"
    problems = board.get("run", run=run)["problems"]
    assert problems["count"] == 1 and str(damaged) in problems["first"][0]
    by_rank = {"run": run, "axes": "rank-step", "op": "norm"}
    assert board.get("heatmap", kind="update", **by_rank)["value"] == [[1], [2], [3]]
    assert board.get("heatmap", kind="exp_avg", **by_rank)["value"] == [[1], [None if "exp" in name else 2], [3]]


def test_names_stay_text_in_every_query(ask, here):
    names = ["x'); DROP TABLE layers; --", 'a"b', "%_*?[", "<img src=x>", "back\\slash", "{a}", "层", "$1 ?", "a:b"]
    for rank in range(2):
        tables = [table("exp_avg", 0, names, norm=range(len(names)))]
        write_launch(rank_directory(here, rank), tables)
    for number, name in enumerate(names):
        given = {"kind": "exp_avg", "op": "norm", "layer": name}
        assert ask("tensor", **given)["spread"]["median"] == [number]
        assert ask("heatmap", axes="rank-step", **given)["value"] == [[number]] * 2
        assert ask("heatmap", search=name, **given)["rows"][0]["layer"] == name
