"""What holds for the whole tab: links, the keyboard, dark mode, a running job, and its empty and failed states."""

import re

import pytest
from playwright.sync_api import expect
from support.tab import Job, Tab

from monitor.records.description import Gap

pytestmark = pytest.mark.slow

VIEWS = ("Overview", "Heatmap", "Layer", "Attention", "Dumps", "Compare")


def test_a_link_restores_the_selection_and_back_returns_to_the_last_view(page, board, write_run):
    norms = {"a&b=c +%.output": range(1, 41), "d.output": range(2, 42)}
    for rank in (0, 1):
        write_run(board.logdir / "by-link", norms, rank=rank)
    tab = Tab(page, board, "by-link", framed=True)
    tab.open("Heatmap")
    tab.pick("Rank", "1")
    tab.pick("Scale", "log")
    tab.heatmap.drag("d.output", 10, 30)
    tab.heatmap.click("a&b=c +%.output", 20)
    expect(tab.box("Step")).to_have_value("20")
    link, zoomed = page.url, tab.heatmap.shown()
    tab.open("Layer")
    page.go_back()
    tab.expect_view("Heatmap")

    page.goto("about:blank")
    tab = Tab(page, url=link, framed=True)
    expect(tab.heatmap.chosen).to_have_text("a&b=c +%.output")
    for control, value in ((tab.picker("Rank"), "1"), (tab.picker("Scale"), "log"), (tab.box("Step"), "20")):
        expect(control).to_have_value(value)
    assert tab.heatmap.shown() == zoomed


def test_a_link_that_no_longer_fits_says_so(page, board, write_run, errors):
    write_run(board.logdir / "stale", {"fc.output": [1, 2, 3]})
    tab = Tab(page, board, "stale", view="heatmap", kind="actv", op="gone", step="x", rank=7, steps="9-1")
    expect(tab.frame.get_by_role("status").filter(has_text="'gone'")).to_be_visible()
    tab.press("Reset the selection")
    expect(tab.heatmap.names).to_have_text(["fc.output"])
    errors[:] = [error for error in errors if "400" not in error]
    tab = Tab(page, board, run="elsewhere/0")
    expect(tab.frame.get_by_text("There is no run elsewhere/0")).to_be_visible()


def test_by_keyboard_and_in_the_dark(page, board):
    with Job(board.logdir / "keys") as job:
        job.train(5)
    tab = Tab(page, board, "keys", framed=True)
    tab.frame.get_by_role("tab", name="Overview").press("ArrowRight")
    tab.expect_view("Heatmap")
    tab.frame.get_by_label("Filter layers", exact=True).fill("fc out")
    expect(tab.heatmap.names).to_have_text(["fc1.output", "fc2.output"])
    for key in ("Tab", "Tab", "Tab", "ArrowDown"):  # past the downloads of the loss and the gradient norm
        page.keyboard.press(key)
    expect(tab.preview.get_by_role("heading", level=2)).to_have_text("fc2.output")
    for box, step in (("Zoom to", 1), ("Zoom from", 2), ("Zoom to", 999)):
        tab.enter(box, step)
    expect(tab.box("Zoom to")).to_have_value("4")
    assert [row["step"] for row in tab.download(tab.heatmap.legend)] == ["2", "3", "4"] * 2

    light = tab.heatmap.colour_at("fc1.output", 2)
    page.locator("app-header-dark-mode-toggle button").click()
    page.get_by_role("menuitem", name="Dark").click()
    expect(page.get_by_role("menu")).to_have_count(0)
    expect(tab.frame.locator("body")).to_have_css("background-color", "rgb(48, 48, 48)")
    tab.heatmap.name("fc2.output").click()
    assert tab.heatmap.colour_at("fc1.output", 2) != light


def test_a_running_job_is_followed_without_losing_zoom_or_selection(page, board):
    with Job(board.logdir / "live") as job:
        job.train(20)
        tab = Tab(page, board, "live", view="heatmap")
        grid = tab.heatmap
        tab.pick("Kind", "grad_reduced")
        grid.name("fc2.weight").click()
        grid.drag("fc1.weight", 4, 12)
        zoomed = grid.shown()
        job.train(10)
        job.spoil()
        job.train(2)
        expect(tab.frame.get_by_role("note", name="Incident")).to_contain_text("Step 30")
    expect(tab.frame.locator("header")).to_contain_text("steps 0\N{EN DASH}31 · finished")
    expect(tab.picker("Kind")).to_have_value("grad_reduced")
    expect(grid.chosen).to_have_text("fc2.weight")
    assert grid.shown() == zoomed
    tab.press("Reset zoom")
    expect(grid.legend.locator(".nan")).to_have_css("background-color", grid.colour_at("fc1.weight", 31))
    grid.drag("fc1.weight", 20, 30)
    page.mouse.dblclick(*grid.point("fc1.weight", 25))
    expect(tab.reset).to_be_disabled()
    page.wait_for_timeout(400)
    expect(grid.chosen).to_have_text("fc2.weight")


def test_a_name_stays_text_in_every_view_and_download(page, board):
    name = "=1+1,\"<a href='x'>link</a><img src=x><i id=x>%{y}</i>&amp;"
    with Job(board.logdir / "markup", root_name=name) as job:
        job.train(2)
        job.spoil()
        job.train(1)
    tab = Tab(page, board, "markup")
    markup = tab.frame.locator("a, img, #x")
    expect(tab.alerts).to_contain_text(name)
    incidents = tab.frame.get_by_role("figure", name="Incidents")
    incidents.locator(".point").hover(force=True)
    expect(incidents.locator(".hovertext")).to_contain_text(name)
    assert tab.download(incidents)[0]["name"] == f"'{name}"
    tab.open("Heatmap")
    expect(tab.heatmap.chosen).to_have_text(f"{name}.output")
    tab.heatmap.hover(f"{name}.input", 1)
    expect(tab.heatmap.tooltip).to_contain_text(name)
    assert f"'{name}.input" in {row["layer"] for row in tab.download(tab.heatmap.legend)}
    tab.open("Layer")
    expect(tab.region("Layer").get_by_role("heading", level=2)).to_contain_text(name)
    tab.download(tab.region("Layer"))
    assert re.fullmatch(r"[\w.-]+\.csv", tab.downloaded)
    for view in VIEWS:
        tab.open(view)
        expect(markup).to_have_count(0)


def test_a_damaged_file_and_a_gap_are_shown_and_hide_nothing_else(page, board, write_run):
    gap = Gap("attention", "<b>out of memory</b>", first_step=1)
    directory = write_run(board.logdir / "damaged", {"fc.output": [1, 2, 3]}, gaps=[gap])
    (directory / "update_0-999.csv").write_bytes(b"\xff\xfe not a table\n1,2\n")
    tab = Tab(page, board, "damaged", view="heatmap")
    expect(tab.heatmap.names).to_have_text(["fc.output"])
    tab.press("Show which")
    expect(tab.verdict.get_by_text("update_0-999.csv")).to_be_visible()
    expect(tab.verdict.get_by_text("attention, from step 1 on, rank 0: <b>out of memory</b>")).to_be_visible()
    expect(tab.verdict).not_to_contain_text("Healthy")
    expect(tab.alerts).to_have_count(0)


def test_a_finished_run_tells_at_once_of_a_cut_file_and_of_its_restart(page, board):
    with Job(board.logdir / "restarted") as job:
        job.train(3)
        state = job.monitor.state_dict()
        job.train(2)
        job.monitor.load_state_dict(state)
        job.train(3)
    path = next((board.logdir / "restarted").glob("*/actv_0-999.csv"))
    path.write_bytes(path.read_bytes()[:-40])
    tab = Tab(page, board, "restarted")
    expect(tab.verdict).to_contain_text(re.compile("actv_0-999.csv.*started again at step 3"))


def test_a_lost_connection_and_slow_reading_are_told_while_they_last(page, board, write_run, errors):
    """The slow answer is a stand-in; test_chart_routes.py has the server give it."""
    write_run(board.logdir / "offline", {"fc.output": [1, 2, 3]})
    tab = Tab(page, board, "offline", view="heatmap")
    notice = tab.frame.get_by_text("TensorBoard does not answer")
    page.route("**/trainermon/runs?*", lambda route: route.abort())
    expect(notice).to_be_visible()
    expect(tab.heatmap.names).to_have_text(["fc.output"])
    progress = {"what": "Reading the run", "done": 1, "total": 4}
    page.route("**/trainermon/run?*", lambda route: route.fulfill(status=202, json=progress))
    page.unroute("**/trainermon/runs?*")
    expect(tab.frame.get_by_text("Reading the run… 25%")).to_be_visible()
    page.unroute("**/trainermon/run?*")
    expect(tab.frame.get_by_role("progressbar")).to_have_count(0)
    expect(notice).to_have_count(0)
    errors[:] = [error for error in errors if "ERR_FAILED" not in error]


def test_msprobes_output_under_a_path_prefix(page, samples_board):
    assert samples_board.url.endswith("/some/prefix/")
    tab = Tab(page, samples_board, "monitor-26.2", framed=True)
    expect(tab.frame.get_by_role("figure", name="Gradient norm")).to_be_visible()
    expect(tab.region("Timeline")).to_contain_text("No loss was recorded")
    tab.open("Heatmap")
    tab.pick("Rank", "1")
    tab.pick("Kind", "actv_grad")
    grid = tab.heatmap
    expect(grid.names.last).to_have_text("(model).output")
    # The sample's loss was multiplied by 100 on this rank at step 4. The list opens at that incident, far below.
    grid.name("embed.output").evaluate("name => name.scrollIntoView({block: 'center'})")
    assert grid.colour_at("embed.output", 4.3) == "rgb(199, 94, 8)" != grid.colour_at("embed.output", 3)
    grid.click("embed.output", 4)
    tab.press("Open in Layer")
    expect(tab.frame.get_by_role("figure", name="Activation gradients output")).to_contain_text("all ranks")
    tab.pick("Run", samples_board.run_id("monitor-8.2.1"))
    expect(tab.picker("Rank").get_by_role("option")).to_have_text(["0"])
    for view in VIEWS:
        tab.open(view)
        expect(tab.frame.locator(".failure:visible")).to_have_count(0)
    assert page.url.startswith(f"{samples_board.url}#trainermon&")


def test_an_empty_logdir_says_what_to_do_until_a_job_writes(page, empty_board, write_run):
    assert not empty_board.listing()["enabled"]
    tab = Tab(page, empty_board, framed=True)
    expect(tab.frame.get_by_role("status")).to_contain_text("TrainerMon().monitor(model, optimizer)")
    tab.open("Dumps")
    expect(tab.frame.get_by_role("heading")).to_have_text("No dumps in the log directory")
    tab.open("Heatmap")
    write_run(empty_board.logdir, {"fc.output": [1, 2]})
    expect(tab.heatmap.names).to_have_text(["fc.output"])
    assert empty_board.listing()["enabled"]
    for view, advice in (("Attention", "No attention was recorded"), ("Compare", "There is only one run")):
        tab.open(view)
        expect(tab.frame.get_by_role("heading")).to_contain_text(advice)
