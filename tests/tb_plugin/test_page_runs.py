"""The views of a run, and of two."""

import re
from math import inf, nan

import numpy as np
import pytest
import torch
from playwright.sync_api import expect
from support.tab import Grid, Job, Tab
from torch import nn

from monitor import TrainerMon
from monitor.records.incidents import Effect, Incident, write_incidents

pytestmark = pytest.mark.slow


def column(rows, name):
    return [float(row[name]) for row in rows]


def test_from_a_real_nan_to_its_layer(page, board):
    with Job(board.logdir / "nan") as job:
        job.train(12)
        job.spoil()
        job.train(3)
    tab = Tab(page, board, "nan")
    expect(tab.alerts).to_contain_text(re.compile(r"Step 12 · rank 0 · phase forward · root.*NaN.*negative number"))
    titles = ["Incidents", "Loss", "Gradient norm", "Learning rate", "Activations"]
    expect(tab.region("Timeline").get_by_role("heading")).to_have_text(titles)
    losses = tab.download(tab.frame.get_by_role("figure", name="Loss"))
    np.testing.assert_allclose(column(losses, "high"), job.losses, rtol=1e-5)

    tab.press("Show in heatmap")
    grid = tab.heatmap
    expect(grid.chosen).to_have_text("root.output")
    ends = [f"{module}.{side}" for module in ("fc1", "root", "fc2") for side in ("input", "output")]
    expect(grid.names).to_have_text(["(model).input", *ends, "(model).output"])
    nan_key = grid.legend.locator(".nan")
    expect(nan_key).to_have_css("background-color", grid.colour_at("fc2.output", 12.3))
    expect(nan_key).not_to_have_css("background-color", grid.colour_at("fc1.output", 12.3))
    grid.hover("root.output", 12)
    expect(grid.tooltip).to_contain_text(re.compile("step 12: NaN.*non_finite"))
    grid.click("fc2.output", 13)
    expect(tab.preview).to_contain_text(re.compile("fc2.output.*step 13"))
    norm, crosses = tab.preview.locator(".plot").first.evaluate("plot => plot.data.map((trace) => trace.x)")
    assert (norm, crosses) == (list(range(12)), [12, 13, 14])

    for kind in board.get("run", run=board.run_id("nan"))["kinds"]:
        tab.pick("Kind", kind)
        expect(grid.cells.locator(".hm image")).to_be_visible()
    tab.press("Zoom to it")
    expect(tab.picker("Kind")).to_have_value("actv")
    expect(grid.chosen).to_have_text("root.output")
    tab.frame.get_by_label("Filter layers", exact=True).fill("nothing like it")
    expect(grid.element).to_contain_text("Shorten the filter")


def test_a_healthy_run_says_what_was_checked(page, board):
    with Job(board.logdir / "healthy") as job:
        job.train(5)
    tab = Tab(page, board, "healthy")
    expect(tab.verdict.get_by_role("status")).to_contain_text("Healthy")
    expect(tab.verdict.get_by_role("list", name="Checked", exact=True)).to_contain_text("non_finite")
    expect(tab.verdict.get_by_role("list", name="Not checked")).to_contain_text("attention_collapse: needs")
    expect(tab.alerts).to_have_count(0)


def test_warnings_stand_apart_from_errors_which_show_their_effects(page, board, write_run):
    directory = write_run(board.logdir / "mixed", {"fc.output": [1, 2, 3, 4], "head.output": [1, 1, 1, 1]})
    notes = {"batch": {"ids": ["<b>7</b>"]}, "checkpoint": {"name": "ckpt-1", "step": 1}, "action": "skip"}
    notes |= {"evidence": {"kind": "actv", "row": "fc.output", "usual": 1.5}}
    effects = [Effect("non_finite", 3, "forward", "head", "It holds NaN.")]
    incidents = [
        Incident("dead_layer", "warning", 1, 3, 0, "forward", "relu", "It is dead."),
        Incident("spike", "error", 2, 3, 0, "forward", "fc", "It jumped.", effects=effects, number=1, **notes),
    ]
    write_incidents(directory, 0, incidents, {"rank_collapse": "switched off"})
    tab = Tab(page, board, "mixed")
    errors, warnings = (tab.verdict.get_by_role("group", name=name) for name in ("Errors", "Warnings"))
    expect(warnings.get_by_role("alert")).to_contain_text("Warning: dead_layer Step 1")
    for text in ("non_finite in head at step 3", "<b>7</b>", "ckpt-1 (step 1)", "update was skipped", "usual 1.5"):
        expect(errors.get_by_role("alert")).to_contain_text(text)
    expect(tab.verdict.get_by_text("rank_collapse: switched off")).to_be_visible()
    tab.press("Show in heatmap")
    expect(tab.heatmap.legend).to_contain_text(re.compile("incident began.*its effect"))
    tab.heatmap.hover("head.output", 3)
    expect(tab.heatmap.tooltip).to_contain_text("It holds NaN.")


def test_one_odd_rank_is_found_by_rank_and_step_then_by_layer_and_rank(page, board, write_run):
    for rank in range(6):
        norms = {name: np.ones(600) for name in ("a.output", "b.output", "c.output")}
        norms["b.output"][301] = 50 if rank == 4 else 1
        write_run(board.logdir / "ranks", norms, rank=rank)
    tab = Tab(page, board, "ranks", view="heatmap", rank=0, kind="actv")
    grid = tab.heatmap
    tab.pick("Axes", "rank-step")
    expect(grid.names).to_have_text([f"rank {rank}" for rank in range(6)])
    odd = [row for row in tab.download(grid.legend) if row["norm"] != "1"]
    assert odd == [{"layer": "b.output", "rank": "4", "step": "301", "norm": "50"}]
    grid.click("rank 4", 301.5)
    expect(tab.preview).to_contain_text(re.compile("b.output.*Rank 4, step 301"))

    tab.pick("Axes", "layer-rank")
    tab.frame.get_by_label("Only the chosen step").check()
    expect(grid.legend).to_contain_text("at step 301")
    assert grid.colour_at("b.output", 4.3) == "rgb(199, 94, 8)" != grid.colour_at("b.output", 3.3)
    grid.drag("a.output", 3, 5)
    assert {row["rank"] for row in tab.download(grid.legend)} == {"3", "4", "5"}

    tab.pick("Rank", "0")
    tab.press("Open in Layer")
    rows = tab.download(tab.frame.get_by_role("figure", name="Activations output"))
    peak = max(rows, key=lambda row: float(row["high"]))
    assert [peak[key] for key in ("series", "step", "median", "high", "high_rank")] == [
        "all ranks",
        "301",
        "1",
        "50",
        "4",
    ]


def test_modules_fold_and_open(page, board, write_run):
    leaves = [f"block{block}.{part}.output" for block in (0, 1) for part in ("attn", "mlp")]
    write_run(board.logdir / "tree", {name: [1, 9 if name == leaves[3] else 1, 1] for name in leaves})
    tab = Tab(page, board, "tree", view="heatmap")
    grid = tab.heatmap
    tab.pick("Fold", "1")
    expect(grid.names).to_have_text(["block0 (2)", "block1 (2)"])
    grid.click("block1 (2)", 1)
    expect(grid.names).to_have_text(["block0 (2)", *leaves[2:]])
    expect(grid.chosen).to_have_text(leaves[3])
    grid.chosen.press("ArrowLeft")
    expect(grid.chosen).to_have_text("block1 (2)")
    page.keyboard.press("ArrowUp")
    page.keyboard.press("ArrowRight")
    expect(grid.names).to_have_text([*leaves[:2], "block1 (2)"])
    grid.element.get_by_title("Open block1").click()
    expect(grid.names).to_have_text(leaves)


def test_a_jump_scrolls_to_the_incident_on_its_rank(page, board, write_run):
    sound = {f"block{index}.weight": [1, 1, 1] for index in range(1000)}
    write_run(board.logdir / "tall", sound, kind="grad_reduced")
    write_run(board.logdir / "tall", sound | {"block700.weight": [1, inf, nan]}, kind="grad_reduced", rank=1)
    tab = Tab(page, board, "tall")
    tab.press("Show in heatmap")
    for _ in range(2):
        expect(tab.picker("Rank")).to_have_value("1")
        expect(tab.heatmap.chosen).to_have_text("block700.weight (+2)")
        expect(tab.heatmap.chosen).to_be_in_viewport()
        tab.pick("Rank", "0")
        tab.heatmap.names.first.click()
        tab.press("Zoom to it")


def test_a_layer_shows_all_its_tensors_on_one_axis(page, board):
    weights = []
    with Job(board.logdir / "layer", feature_interval=4) as job:
        for _ in range(9):
            weights.append(job.model.fc1.weight.detach().double().numpy().copy())
            job.train(1)
    tab = Tab(page, board, "layer", view="layer")
    view = tab.region("Layer")
    tab.frame.get_by_label("Filter modules").fill("fc")
    modules = tab.frame.get_by_role("listbox", name="Modules").get_by_role("option")
    expect(modules).to_have_text(["fc1", "fc2"])
    modules.first.click()
    expect(view.get_by_role("heading", level=2)).to_have_text("fc1 Linear")
    tab.settle()
    titles = set(view.get_by_role("heading", level=3).all_inner_texts())
    assert titles >= {
        "Activations",
        "Activation gradients",
        "Gradients",
        "Updates",
        "Optimizer's exp_avg",
        "Stable rank",
    }

    row = view.locator(".tensor-row", has_text="Weights before the step")
    np.testing.assert_allclose(column(tab.download(row), "high"), np.linalg.norm(weights, axis=(1, 2)), rtol=1e-4)
    bands = [one for one in tab.download(row.get_by_role("figure", name="Histograms")) if one["step"] == "4"]
    assert sum(column(bands, "count")) == weights[4].size
    for low, high, count in zip(*(column(bands, name) for name in ("from", "to", "count")), strict=True):
        assert ((weights[4] >= low) & (weights[4] < high)).sum() == count
    tab.pick("Statistic", "max")
    np.testing.assert_allclose(column(tab.download(row), "high"), np.max(weights, axis=(1, 2)), rtol=1e-4)
    tab.pick("Parameter", "fc1.bias")
    expect(row).to_contain_text("bias")
    tab.enter("Zoom to", 5)
    ranges = view.locator(".plot").evaluate_all("plots => plots.map((plot) => plot.layout.xaxis.range)")
    assert len(ranges) > 6 and all(own == ranges[0] for own in ranges) and 5 < ranges[0][1] < 6


class Attention(nn.Module):
    """Its second head can be sharpened."""

    sharpness = 1.0

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24)

    def forward(self, x):
        query, key, value = self.qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        query = query * torch.tensor([1.0, self.sharpness]).view(2, 1, 1)
        self.logits = (query @ key.mT).detach().double() / 2
        return nn.functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)


def test_attention_by_layer_and_head_over_time(page, board):
    torch.manual_seed(0)
    model, logits = nn.Sequential(Attention(), Attention()), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with TrainerMon({"output_dir": str(board.logdir / "heads"), "feature_interval": 4}).monitor(model, optimizer):
        for step in range(10):
            model[0].sharpness = 1.0 + step
            model(torch.randn(1, 6, 8)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            logits.append(torch.stack([layer.logits[0] for layer in model]).numpy())
    shares = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    expected = {"entropy": -(shares * np.log(shares)).sum(-1).mean(-1), "max_logit": np.max(logits, axis=(-1, -2))}

    tab = Tab(page, board, "heads", view="attention", step=7)
    slider = tab.frame.get_by_role("slider", name="Sampled step")
    for step in (8, 4):
        expect(tab.frame.get_by_text(f"Sample of step {step}")).to_be_visible()
        for title, op in (("Entropy", "entropy"), ("Max logit", "max_logit")):
            rows = tab.download(tab.region(title))
            np.testing.assert_allclose(column(rows, op), expected[op][step].ravel(), rtol=1e-3)
        slider.press("ArrowLeft")
    by_head, over_time = (Grid(tab, tab.region("Entropy").locator(".cell-grid").nth(index)) for index in (0, 1))
    by_head.click("0", 1)
    expect(over_time.chosen).to_have_text("0:head1")
    assert over_time.colour_at("0:head1", 9) == over_time.colour_at("0:head1", 8) != over_time.colour_at("0:head1", 1)
    over_time.click("1:head0", 5)
    expect(tab.box("Step")).to_have_value("4")
    expect(by_head.chosen).to_have_text("1")


def test_two_runs_are_overlaid_with_the_point_where_they_part(page, board, errors):
    losses = {}
    for folder, offset in (("pair-a", 100.0), ("pair-same", 100.0), ("pair-b", 100.2)):
        with Job(board.logdir / folder) as job:
            job.train(6)
            job.root.offset = offset
            job.train(4)
        losses[folder] = job.losses
    tab = Tab(page, board, "pair-a", view="compare", compare="runs")
    verdict = tab.region("Verdict on the two runs")
    expect(verdict).to_contain_text("Choose run B")
    tab.pick("Run B", board.run_id("pair-same"))
    expect(verdict).to_contain_text("The runs agree in all")
    tab.pick("Run B", board.run_id("pair-b"))
    expect(verdict).to_contain_text("The runs part at step 6, rank 0, actv of root.output")
    loss = tab.frame.get_by_role("figure", name="Loss")
    np.testing.assert_allclose(column(tab.download(loss), "high"), losses["pair-a"] + losses["pair-b"], rtol=1e-5)
    assert loss.locator(".plot").evaluate("plot => plot.layout.shapes.map((line) => line.x0)") == [6]
    expect(tab.frame.get_by_role("figure", name="First to differ")).to_contain_text("root.output")
    tab.press("Show in A's heatmap")
    expect(tab.heatmap.chosen).to_have_text("root.output")
    expect(tab.box("Step")).to_have_value("6")

    (next((board.logdir / "pair-b").iterdir()) / "update_0-999.csv").write_bytes(b"\xff\xfe not a table\n1,2\n")
    tab.open("Compare")
    expect(verdict).to_contain_text(re.compile("cannot be compared.*update_0-999.csv"))
    expect(loss).to_be_visible()
    page.goto("about:blank")
    errors[:] = [error for error in errors if "400" not in error]


def test_the_growth_marks_the_step_where_only_one_run_is_not_finite(page, board, write_run):
    write_run(board.logdir / "finite-a", {"fc.output": [1, 1, 1]})
    write_run(board.logdir / "finite-b", {"fc.output": [1, 2, nan]})
    tab = Tab(page, board, "finite-a", view="compare", compare="runs")
    tab.pick("Run B", board.run_id("finite-b"))
    rows = tab.download(tab.frame.get_by_role("figure", name="Relative difference"))
    assert [(row["step"], row["high"]) for row in rows if row["series"] == "largest"] == [("1", "0.5"), ("2", "Inf")]
