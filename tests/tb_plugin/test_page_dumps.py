"""The views of a dump, and of two."""

import os
import re

import numpy as np
import pytest
import torch
from accuracy.checked import check, dumped, small_step
from playwright.sync_api import expect
from records.written_dumps import entry_file, trainermon
from support.tab import Job, Tab
from support.wrong_kernels import Planted, aten, other_gelu
from torch import nn

from monitor import PrecisionDebugger

pytestmark = pytest.mark.slow

LINE = "return (x + self.offset).sqrt()"


class Shifted(nn.Module):
    def __init__(self, offset):
        super().__init__()
        self.offset = offset

    def forward(self, x):
        self.shifted = x + self.offset
        return torch.log(self.shifted)


def dump(path, *offsets):
    """A step for each offset. Returns what the logarithm was last taken of."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 40), nn.Sequential(nn.Tanh(), Shifted(0)), nn.Linear(40, 1))
    debugger = PrecisionDebugger(task="tensor", level="mix", dump_path=str(path))
    for model[1][1].offset in offsets:
        inputs = torch.randn(3, 4)
        debugger.start(model)
        model(inputs).sum().backward()
        debugger.stop()
        debugger.step()
    return model[1][1].shifted.detach().numpy()


def test_from_an_incident_to_the_line_of_code_in_one_click_also_in_an_exported_slice(page, board):
    with Job(board.logdir / "replayed") as job:
        job.train(4)
        job.spoil()
        job.train(2)
    assert not trainermon("export", board.logdir / "replayed", "--incident", 1, "-o", board.logdir / "slice").exit_code
    for folder in ("replayed", "slice"):
        tab = Tab(page, board, folder)
        tab.press("Show the call")
        tab.expect_view("Dumps")
        expect(tab.picker("Dump")).to_have_value(re.compile(f"^{folder}/"))
        expect(tab.region("Call")).to_contain_text(re.compile(r"Tensor\.sqrt.*tab\.py:\d+.*NaN or Inf begins here"))
        expect(tab.frame.get_by_role("treeitem", selected=True)).to_contain_text("origin")
        expect(tab.region("Call")).to_contain_text(LINE)
    tab.open("Heatmap")
    expect(tab.button("Open in Dumps")).to_be_visible()
    tab.enter("Step", 2)
    expect(tab.button("Open in Dumps")).to_be_hidden()
    tab.open("Dumps")
    expect(tab.frame.get_by_text("This dump has no step 2.")).to_be_visible()


def test_a_dump_opens_on_its_first_nan_and_can_be_walked_and_searched(page, board):
    shifted = dump(board.logdir / "walked", 2.0, 0.5)
    tab = Tab(page, board, view="dumps", dump="walked")
    tree, call = tab.frame.get_by_role("tree", name="Calls"), tab.region("Call")
    rows, chosen = tree.get_by_role("treeitem"), tree.get_by_role("treeitem", selected=True)
    expect(tab.alerts).to_contain_text(re.compile(r"Step 1 .*Torch\.log\.0\.forward.*torch\.log\(self\.shifted\)"))
    expect(chosen).to_contain_text("Torch.log.0")
    expect(call.get_by_role("list", name="Stack")).to_contain_text("model(inputs).sum().backward()")
    slots = {row["slot"]: row for row in tab.download(call)}
    assert float(slots["input.0"]["min"]) == pytest.approx(shifted.min())
    assert int(slots["output.0"]["nans"]) == (shifted < 0).sum()

    call.get_by_role("row", name="input.0").click()
    tensor = tab.region("Stored tensor")
    expect(tensor.get_by_role("heading").first).to_have_text("Stored tensor input.0")
    expect(tensor.locator(".plot .point").first).to_be_attached()
    assert [int(row["count"]) for row in tab.download(tensor)] == np.histogram(shifted, 64)[0].tolist()
    tab.enter("Index on axis 1", 30)
    expect(tensor.get_by_role("columnheader").last).to_have_text("39")
    values = tab.download(tensor.locator(".dump-heading", has_text="Values from"))
    np.testing.assert_allclose([float(row["35"]) for row in values], shifted[:, 35], rtol=1e-5)

    tree.press("ArrowUp")
    expect(call.get_by_role("heading").first).to_have_text("Tensor.__add__.0.forward")
    tab.frame.get_by_label("Search calls").fill("tanh backward")
    expect(rows).to_have_count(2)
    rows.first.click()
    expect(call.get_by_role("heading").first).to_contain_text(re.compile("tanh.*backward", re.IGNORECASE))
    link = page.url
    tab.press("First non-finite")
    expect(chosen).to_contain_text("Torch.log.0")
    tab.pick("Step", "0")
    expect(tab.button("First non-finite")).to_be_disabled()
    expect(chosen).not_to_contain_text("NaN")
    assert "Torch.log.0.backward" in {row["name"] for row in tab.download(tab.region("Calls of the dump"))}

    page.goto("about:blank")
    Tab(page, url=link)
    expect(rows).to_have_count(2)
    expect(chosen).to_contain_text("backward")


def test_a_damaged_step_is_named_and_hides_no_other(page, board):
    dump(board.logdir / "cut", 2.0, 2.0)
    entries = next((board.logdir / "cut" / "step1").glob("*/dump.json"))
    entries.write_text("<html>")
    tab = Tab(page, board, view="dumps", dump="cut", step=1)
    expect(tab.region("Calls of the dump")).to_contain_text("dump.json")
    expect(tab.region("Verdict on the dump")).to_contain_text("could be read")
    tab.pick("Step", "0")
    expect(tab.frame.get_by_role("treeitem").first).to_be_visible()


def test_two_dumps_side_by_side(page, board):
    for name, offset in (("left", 2.0), ("twin", 2.0), ("right", 3.0)):
        dump(board.logdir / name, 2.0, offset)
    tab = Tab(page, board, view="compare", compare="dumps", dump="left")
    verdict, pair = tab.region("Verdict on the two dumps"), tab.region("Pair of calls")
    tab.pick("Dump B", "twin")
    expect(verdict).to_contain_text("The dumps agree")
    tab.pick("Dump B", "right")
    expect(verdict).to_contain_text(re.compile(r"They part at step 1 .*Tensor\.__add__\.0\.forward"))
    expect(tab.frame.get_by_role("treeitem", selected=True)).to_contain_text("first")
    expect(pair).to_contain_text("self.shifted = x + self.offset")
    tab.frame.get_by_label("Only differences").check()
    rows = tab.download(tab.region("Calls of both dumps"))
    assert (rows[0]["a"], rows[0]["status"]) == ("Tensor.__add__.0.forward", "first")
    tab.press("Open B in Dumps")
    expect(tab.picker("Dump")).to_have_value("right")
    expect(tab.picker("Step")).to_have_value("1")
    expect(tab.region("Call").get_by_role("heading").first).to_have_text("Tensor.__add__.0.forward")


def test_a_call_that_the_accuracy_check_found_wrong_is_listed_marked_and_explained(page, board):
    step, culprit, place = small_step(), "Functional.gelu.0.forward", {"dump": "checked/dump"}
    with Planted(aten.gelu, other_gelu):
        path = dumped(board.logdir / "checked", step)
    assert board.get("dump", **place)["check"] is None
    calls = check(path)
    tab = Tab(page, board, view="dumps", **place)
    summary, call = tab.region("Accuracy check"), tab.region("Call")
    expect(summary).to_contain_text(f"1 wrong call, 0 doubtful{len(calls) - 1} passed")
    expect(call).to_contain_text("Against the CPU reference: passed")
    summary.get_by_role("button", name=culprit).click()
    expect(call).to_contain_text(calls[culprit]["message"])
    expect(call.get_by_role("table", name="Against the CPU reference")).to_contain_text("bound, in float64")
    expect(tab.frame.get_by_role("treeitem").filter(has_text="wrong")).to_have_count(1)
    expect(tab.frame.get_by_role("treeitem", selected=True)).to_contain_text("wrong")

    journal = board.logdir / "checked" / "dump-check" / "verdicts.jsonl"
    journal.write_text(journal.read_text() + "[]\n")
    assert "this is no verdict" in board.get("dump", **place)["check"]["damage"]
    os.utime(entry_file(path), (2e9, 2e9))
    assert board.get("dump", **place)["check"]["is_stale"]
    assert board.get("dump_call", call=culprit, **place)["call"]["check"] is None
