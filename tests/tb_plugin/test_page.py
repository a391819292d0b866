import base64
import re
from math import inf, nan

import pytest
import torch
from playwright.sync_api import expect
from torch import nn

from monitor import TrainerMon
from monitor.records.description import Gap
from monitor.records.incidents import Effect, Incident, write_incidents

pytestmark = pytest.mark.slow


class Tab:
    """Our frame inside TensorBoard, as a user meets it."""

    def __init__(self, page, board, folder=None):
        self.page = page
        page.goto(f"{board.url}#trainermon")
        self.frame = page.frame_locator("iframe")
        self.alerts = self.frame.get_by_role("alert")
        self.verdict = self.frame.get_by_role("region", name="Verdict")
        self.heatmap = self.frame.get_by_role("region", name="Heatmap")
        self.layer = self.frame.get_by_role("region", name="Layer", exact=True)
        self.names = self.frame.get_by_role("listbox", name="Layers").get_by_role("option")
        self.chosen = self.names.and_(self.frame.locator("[aria-selected=true]"))
        self.cells = self.heatmap.locator(".grid .plot")
        self.reset = self.frame.get_by_role("button", name="Reset zoom")
        if folder:
            self.pick("Run", board.run_id(folder))

    def picker(self, label):
        return self.frame.get_by_role("combobox", name=label, exact=True)

    def pick(self, label, value):
        self.picker(label).select_option(value)
        self.settle()

    def settle(self):
        expect(self.frame.locator("main[aria-busy]")).to_have_count(0)

    def name(self, layer):
        return self.names.and_(self.frame.get_by_title(layer, exact=True))

    def steps_shown(self):
        return self.cells.evaluate("plot => plot.layout.xaxis.range")

    def point(self, layer, step):
        """Where the cell is on the screen."""
        self.settle()
        row, box, (left, right) = self.name(layer).bounding_box(), self.cells.bounding_box(), self.steps_shown()
        return box["x"] + box["width"] * (step - left) / (right - left), row["y"] + row["height"] / 2

    def colour_at(self, layer, step):
        """Read from the screen."""
        x, y = self.point(layer, step)
        shot = self.page.screenshot(clip={"x": x, "y": y, "width": 1, "height": 1})
        script = """async (png) => {
            const bytes = Uint8Array.from(atob(png), (c) => c.charCodeAt(0));
            const canvas = new OffscreenCanvas(1, 1).getContext("2d");
            canvas.drawImage(await createImageBitmap(new Blob([bytes])), 0, 0);
            return `rgb(${canvas.getImageData(0, 0, 1, 1).data.slice(0, 3).join(", ")})`;
        }"""
        return self.page.evaluate(script, base64.b64encode(shot).decode())

    def zoom(self, layer, first, last):
        self.page.mouse.move(*self.point(layer, first))
        self.page.mouse.down()
        self.page.mouse.move(*self.point(layer, last), steps=5)
        self.page.mouse.up()
        expect(self.reset).to_contain_text(f"steps {first}\N{EN DASH}{last}")
        self.settle()


class Root(nn.Module):
    offset = 100.0

    def forward(self, x):
        return (x + self.offset).sqrt()


class Job:
    """Real training, recorded by the monitor. After `spoil`, `root` takes the root of a negative number."""

    def __init__(self, directory, root_name="root"):
        torch.manual_seed(0)
        self.root = Root()
        self.model = nn.Sequential()
        for name, module in {"fc1": nn.Linear(4, 8), root_name: self.root, "fc2": nn.Linear(8, 1)}.items():
            self.model.add_module(name, module)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.monitor = TrainerMon({"output_dir": str(directory)}).monitor(self.model, self.optimizer)

    def train(self, steps):
        for _ in range(steps):
            loss = self.model(torch.randn(16, 4)).square().mean()
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.monitor.log(loss=loss)
        self.monitor.flush()

    def spoil(self):
        self.root.offset = 0.0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.monitor.close()


def test_from_a_real_nan_to_its_layer(page, board):
    with Job(board.logdir / "nan") as job:
        job.train(12)
        job.spoil()
        job.train(3)
    tab = Tab(page, board, "nan")
    expect(tab.alerts).to_have_count(1)
    expect(tab.alerts).to_contain_text(re.compile(r"Step 12 · rank 0 · phase forward · root.*NaN.*negative number"))
    expect(tab.chosen).to_have_text("root.output")
    ends = [f"{module}.{side}" for module in ("fc1", "root", "fc2") for side in ("input", "output")]
    expect(tab.names).to_have_text(["(model).input", *ends, "(model).output"])
    expect(tab.heatmap.locator(".timeline .scatterlayer .js-line")).to_have_count(2)

    nan_key = tab.heatmap.locator(".legend .nan")
    expect(nan_key).to_have_css("background-color", tab.colour_at("fc2.output", 12))
    expect(nan_key).not_to_have_css("background-color", tab.colour_at("fc1.output", 12))

    page.mouse.move(*tab.point("fc2.output", 12))
    expect(tab.heatmap.locator(".tooltip")).to_contain_text("step 12: NaN")
    page.mouse.click(*tab.point("fc2.output", 12))
    expect(tab.layer.get_by_role("heading")).to_have_text(["fc2.output", "Activations", "Activation gradients"])
    tab.settle()
    norm, crosses = tab.layer.locator(".plot").first.evaluate("plot => plot.data.map((trace) => trace.x)")
    assert (norm, crosses) == (list(range(12)), [12, 13, 14])

    tab.pick("Kind", "grad_reduced")
    expect(tab.name("fc1.weight")).to_be_visible()
    tab.alerts.get_by_role("button", name="Show in heatmap").click()
    expect(tab.picker("Kind")).to_have_value("actv")
    expect(tab.chosen).to_have_text("root.output")


def test_warnings_stand_apart_from_errors_which_show_their_effects(page, board, write_run):
    directory = write_run(board.logdir / "mixed", {"fc.output": [1, 2, 3, 4]})
    notes = {"batch": {"ids": ["<b>7</b>"]}, "checkpoint": {"name": "ckpt-1", "step": 1}, "action": "skip"}
    effects = [Effect("non_finite", 3, "forward", "head", "It holds NaN.")]
    incidents = [
        Incident("dead_layer", "warning", 1, 3, 0, "forward", "relu", "It is dead."),
        Incident("spike", "error", 2, 3, 0, "forward", "fc", "It jumped.", effects=effects, number=1, **notes),
    ]
    write_incidents(directory, 0, incidents, {"rank_collapse": "switched off"})
    tab = Tab(page, board, "mixed")
    errors, warnings = (tab.verdict.get_by_role("group", name=name) for name in ("Errors", "Warnings"))
    expect(warnings.get_by_role("alert")).to_contain_text("Warning: dead_layer Step 1")
    for text in ("non_finite in head at step 3", "<b>7</b>", "ckpt-1 (step 1)", "The update was skipped."):
        expect(errors.get_by_role("alert")).to_contain_text(text)
    tab.verdict.get_by_text("Not checked: rank_collapse").click()
    expect(tab.verdict.get_by_text("rank_collapse: switched off")).to_be_visible()


def test_a_healthy_run_by_keyboard_and_in_the_dark(page, board):
    with Job(board.logdir / "healthy") as job:
        job.train(5)
    tab = Tab(page, board, "healthy")
    expect(tab.verdict).to_contain_text(re.compile("Healthy.*Checked: .*non_finite.*Not checked: .*attention_collapse"))
    expect(tab.alerts).to_have_count(0)

    tab.frame.get_by_label("Filter layers").fill("fc out")
    expect(tab.names).to_have_text(["fc1.output", "fc2.output"])
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowDown")
    expect(tab.layer.get_by_role("heading").first).to_have_text("fc2.output")
    tab.frame.get_by_label("Filter layers").fill("nothing like it")
    expect(tab.heatmap).to_contain_text("Shorten the filter")
    tab.frame.get_by_label("Filter layers").fill("")

    for kind in board.get("run", run=board.run_id("healthy"))["kinds"]:
        tab.pick("Kind", kind)
        expect(tab.cells.locator(".hm image")).to_be_visible()

    tab.pick("Kind", "actv")
    light = tab.colour_at("fc1.output", 2)
    page.locator("app-header-dark-mode-toggle button").click()
    page.get_by_role("menuitem", name="Dark").click()
    expect(page.get_by_role("menu")).to_have_count(0)
    expect(tab.frame.locator("body")).to_have_css("background-color", "rgb(48, 48, 48)")
    tab.name("fc1.input").click()
    assert tab.colour_at("fc1.output", 2) != light


def test_a_running_job_is_followed_without_losing_zoom_or_selection(page, board):
    with Job(board.logdir / "live") as job:
        job.train(20)
        tab = Tab(page, board, "live")
        tab.pick("Kind", "grad_reduced")
        tab.name("fc2.weight").click()
        tab.zoom("fc1.weight", 4, 12)
        zoomed = tab.steps_shown()
        job.train(10)
        job.spoil()
        job.train(2)
        expect(tab.alerts).to_contain_text("Step 30")
    expect(tab.frame.locator("header")).to_contain_text("steps 0\N{EN DASH}31 · finished")
    expect(tab.picker("Kind")).to_have_value("grad_reduced")
    expect(tab.chosen).to_have_text("fc2.weight")
    assert tab.steps_shown() == zoomed
    tab.reset.click()
    expect(tab.heatmap.locator(".legend .nan")).to_have_css("background-color", tab.colour_at("fc1.weight", 31))
    tab.zoom("fc1.weight", 20, 30)
    page.mouse.dblclick(*tab.point("fc1.weight", 25))
    expect(tab.reset).to_be_hidden()


def test_markup_in_a_name_stays_text(page, board):
    name = "<a href='x'>link</a><img src=x><b>%{y}</b>&amp;"
    with Job(board.logdir / "markup", root_name=name) as job:
        job.train(2)
        job.spoil()
        job.train(1)
    tab = Tab(page, board, "markup")
    expect(tab.alerts).to_contain_text(name)
    expect(tab.chosen).to_have_text(f"{name}.output")
    expect(tab.layer).to_contain_text(name)
    page.mouse.move(*tab.point(f"{name}.input", 1))
    expect(tab.heatmap.locator(".tooltip")).to_contain_text(name)
    expect(tab.frame.locator("a, img, b")).to_have_count(0)


def test_a_jump_scrolls_to_the_incident_on_its_rank(page, board, write_run):
    sound = {f"block{index}.weight": [1, 1, 1] for index in range(1000)}
    write_run(board.logdir / "tall", sound, kind="grad_reduced")
    write_run(board.logdir / "tall", sound | {"block700.weight": [1, inf, nan]}, kind="grad_reduced", rank=1)
    tab = Tab(page, board, "tall")
    expect(tab.picker("Rank")).to_have_value("1")
    expect(tab.chosen).to_have_text("block700.weight (+2)")
    expect(tab.chosen).to_be_in_viewport()
    tab.pick("Rank", "0")
    tab.names.first.click()
    tab.alerts.get_by_role("button").click()
    expect(tab.chosen).to_have_text("block700.weight (+2)")
    expect(tab.chosen).to_be_in_viewport()
    expect(tab.picker("Rank")).to_have_value("1")


def test_a_damaged_file_and_a_gap_are_shown_and_hide_nothing_else(page, board, write_run):
    gap = Gap("attention", "<b>out of memory</b>", first_step=1)
    directory = write_run(board.logdir / "damaged", {"fc.output": [1, 2, 3]}, gaps=[gap])
    (directory / "update_0-999.csv").write_bytes(b"\xff\xfe not a table\n1,2\n")
    tab = Tab(page, board, "damaged")
    expect(tab.verdict.get_by_text("update_0-999.csv")).to_be_visible()
    expect(tab.verdict.get_by_text("attention on rank 0, from step 1: <b>out of memory</b>")).to_be_visible()
    expect(tab.verdict).not_to_contain_text("Healthy")
    expect(tab.alerts).to_have_count(0)
    expect(tab.names).to_have_text(["fc.output"])


def test_a_lost_connection_is_told_and_heals(page, board, write_run, errors):
    write_run(board.logdir / "offline", {"fc.output": [1, 2, 3]})
    tab = Tab(page, board, "offline")
    notice = tab.frame.get_by_text("TensorBoard does not answer")
    page.route("**/trainermon/runs", lambda route: route.abort())
    expect(notice).to_be_visible()
    expect(tab.names).to_have_text(["fc.output"])
    page.unroute("**/trainermon/runs")
    expect(notice).to_have_count(0)
    errors[:] = [error for error in errors if "ERR_FAILED" not in error]


def test_msprobes_output_under_a_path_prefix(page, samples_board):
    assert samples_board.url.endswith("/some/prefix/")
    tab = Tab(page, samples_board, "monitor-26.2")
    tab.pick("Rank", "1")
    tab.pick("Kind", "actv_grad")
    expect(tab.names.last).to_have_text("(model).output")
    # The sample's loss was multiplied by 100 on this rank at step 4. The list opens at that incident, far below.
    tab.name("embed.output").scroll_into_view_if_needed()
    assert tab.colour_at("embed.output", 4) == "rgb(199, 94, 8)" != tab.colour_at("embed.output", 3)
    page.mouse.click(*tab.point("embed.output", 4))
    expect(tab.layer.get_by_role("heading").first).to_have_text("embed.output")
    tab.pick("Run", samples_board.run_id("monitor-8.2.1"))
    expect(tab.picker("Rank").get_by_role("option")).to_have_text(["0"])
    expect(tab.cells.locator(".hm image")).to_be_visible()


def test_an_empty_logdir_says_what_to_do_until_a_job_writes(page, empty_board, write_run):
    assert not empty_board.listing()["enabled"]
    tab = Tab(page, empty_board)
    expect(tab.frame.get_by_role("status")).to_contain_text("TrainerMon().monitor(model, optimizer)")
    write_run(empty_board.logdir, {"fc.output": [1, 2]})
    expect(tab.names).to_have_text(["fc.output"])
    assert empty_board.listing()["enabled"]
