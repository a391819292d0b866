"""The results of `trainermon check` in the view of a dump."""

import os

import pytest
from accuracy.checked import check, dumped, small_step
from playwright.sync_api import expect
from records.written_dumps import entry_file
from support.tab import Tab
from support.wrong_kernels import Planted, aten, other_gelu

pytestmark = pytest.mark.slow


def test_a_wrong_call_is_listed_marked_and_explained(page, board):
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
