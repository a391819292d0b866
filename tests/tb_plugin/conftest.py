"""Real TensorBoard processes on loopback, and a real browser. Both are shared, since they are slow to start."""

import os
import shutil
import time

import numpy as np
import pytest
from support.board import PATIENCE_SECONDS, tensorboard

from monitor.records.csv_writer import CsvFiles
from monitor.records.description import Description, Process, write_description
from monitor.records.layout import RankDirectory
from monitor.records.table import Table, object_column

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="session")
def board(tmp_path_factory):
    """Each test writes its run into a folder of its own under `logdir`."""
    with tensorboard(tmp_path_factory.mktemp("logs"), tmp_path_factory.mktemp("board")) as started:
        yield started


@pytest.fixture(scope="session")
def samples_board(samples, tmp_path_factory):
    with tensorboard(samples, tmp_path_factory.mktemp("board"), "--path_prefix=/some/prefix") as started:
        yield started


@pytest.fixture
def empty_board(tmp_path):
    (tmp_path / "logs").mkdir()
    with tensorboard(tmp_path / "logs", tmp_path) as started:
        yield started


@pytest.fixture(scope="session")
def write_run():
    """Writes one rank's CSV and description, and no event file: `norms` maps each name to its norm at each step."""

    def write(root, norms, kind="actv", rank=0, gaps=()):
        directory = RankDirectory.create(root, rank).path
        write_description(directory, Description("job", "launch", time.time(), 0, Process(rank), gaps=list(gaps)))
        files = CsvFiles(directory, launch=0)
        for step, values in enumerate(np.array(list(norms.values()), dtype=float).T):
            keys = {"vpp_stage": np.zeros(len(norms), dtype=int), "step": np.full(len(norms), step)}
            if kind == "actv":
                keys["micro_step"] = keys["vpp_stage"]
            files.write(Table(kind, object_column(list(norms)), keys, {"norm": values}), step, 1000, ndigits=6)
        files.close()
        return directory

    return write


@pytest.fixture(scope="module")
def window():
    """One for all tests of a file: opening one takes longer than most of them."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        missing = pytest.fail if os.environ.get("CI") else pytest.skip
        missing("The browser tests need `chromium` on PATH: on Debian, `apt-get install chromium`.")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=PATIENCE_SECONDS * 500)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)
        yield browser.new_page(viewport={"width": 1400, "height": 900})


@pytest.fixture
def errors():
    return []


@pytest.fixture
def page(window, errors):
    """Fails the test on an error from our frame, and on any request of ours that leaves TensorBoard."""

    def on_console(message):
        if message.type == "error" and "trainermon" in message.location["url"]:
            errors.append(message.text)

    def on_request(request):
        if "plugin_entry" in request.frame.url and not request.url.startswith(("http://127.0.0.1:", "data:", "blob:")):
            errors.append(f"requested {request.url}")

    listeners = {"console": on_console, "request": on_request, "pageerror": lambda error: errors.append(error.stack)}
    for event, listener in listeners.items():
        window.on(event, listener)
    yield window
    for event, listener in listeners.items():
        window.remove_listener(event, listener)
    window.unroute_all(behavior="ignoreErrors")
    window.goto("about:blank")
    window.mouse.move(0, 0)
    assert errors == []
