"""Real processes on loopback. Each side is killed in turn."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.online import PATIENCE, CheckerProcess, Relay, judged, wait_for
from support.online_training import run

from monitor import PrecisionDebugger

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[2]

JOB = """
import multiprocessing, os, sys, torch
from support.online import judged, wait_for
from support.online_training import run
from monitor import PrecisionDebugger
from pathlib import Path

def debugger(**keys):
    return PrecisionDebugger({"task": "run_ut", "run_ut": {"port": int(sys.argv[1])} | keys})
"""


@pytest.fixture
def started(monkeypatch):
    """Ends what a test has left running."""
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), str(ROOT / "tests")]))
    things = []
    yield lambda thing: things.append(thing) or thing
    for thing in things:
        thing.close() if hasattr(thing, "close") else thing.kill()


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    """The calls of three steps, from a dump."""
    root = tmp_path_factory.mktemp("dump")
    run(PrecisionDebugger(dump_path=root), steps=3)
    return [sorted(json.loads(path.read_text())["data"]) for path in sorted(root.glob("step*/*/dump.json"))]


def job(directory, body, port):
    (directory / "job.py").write_text(JOB + body)
    # A courier that outlived the job would keep stderr open, and this from returning.
    command = [sys.executable, "job.py", str(port)]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=PATIENCE)


def test_each_call_is_judged_once_across_cut_connections_and_a_killed_checker(names, started, tmp_path):
    results = tmp_path / "results"
    checker = started(CheckerProcess(results, "127.0.0.1:0", "--senders", "2"))
    relay = started(Relay(checker.port(), cut_after=150_000))
    keys = {"port": relay.port, "queue_mb": 0.2, "wait_seconds": PATIENCE}
    ranks = [started(PrecisionDebugger({"task": "run_ut", "run_ut": keys})) for _ in range(2)]
    run(ranks[0], steps=3, close=False, rank_id=0)

    def kill_and_restart(step):
        nonlocal checker
        if step == 0:
            wait_for(lambda: any(rank == 1 for _, rank, *_ in judged(results)))  # while training runs
            relay.target = None
            checker.kill()
            checker = started(CheckerProcess(results, "127.0.0.1:0", "--senders", "2"))
            relay.target = checker.port()

    weights = run(ranks[1], steps=3, after_step=kill_and_restart, rank_id=1)
    ranks[0].close()
    status, printed = checker.result()
    expected = [(step, rank, name) for step in range(3) for rank in range(2) for name in names[step]]
    assert [found[:3] for found in judged(results)] == expected
    assert (status, len(printed["calls"]), printed["caveats"]) == (0, len(expected), [])
    assert relay.cuts >= 3
    assert all(map(torch.equal, weights, run(None, steps=3)))


def test_the_checker_outlives_killed_training_whose_workers_were_unharmed(names, started, tmp_path):
    body = f"""
def load_and_die(step):
    data = torch.utils.data.DataLoader(range(6), 2, num_workers=2, multiprocessing_context="fork", timeout={PATIENCE})
    print(sum(int(batch.sum()) for batch in data), "grpc" in sys.modules, flush=True)
    if step == 1:
        wait_for(lambda: len(judged(Path("results"))) == {len(names[0]) + len(names[1])})
        os.kill(os.getpid(), 9)

run(debugger(wait_seconds={PATIENCE}), steps=3, after_step=load_and_die)
"""
    checker = started(CheckerProcess(tmp_path / "results", "0", "--silence", str(PATIENCE)))
    ended = job(tmp_path, body, checker.port())
    assert (ended.returncode, ended.stdout, ended.stderr) == (-signal.SIGKILL, "15 False\n15 False\n", "")
    checker.process.terminate()
    status, printed = checker.result()
    assert (status, len(printed["calls"])) == (0, len(names[0]) + len(names[1]))
    assert re.match(r"Rank 0 \(process \d+ on .*\) had not finished", *printed["caveats"])


def test_training_and_its_exit_go_on_when_the_checker_is_dead_or_mute(names, started, tmp_path):
    body = """
import socket
from monitor.accuracy.online import outbox
outbox._LEAST_EXIT_SECONDS = 0.2
mute = socket.create_server(("127.0.0.1", 0))
plain = run(None, steps=3)
for keys in ({"queue_mb": 0.1}, {"port": mute.getsockname()[1]}):
    print(all(map(torch.equal, plain, run(debugger(wait_seconds=0.2, **keys), steps=3, close=False))))
"""
    ended = job(tmp_path, body, started(Relay()).port)
    assert (ended.returncode, ended.stdout) == (0, "True\nTrue\n"), ended.stderr
    backward = sum(name.endswith("backward") for step in names for name in step)
    counts = f"Not sent: {sum(map(len, names)) - backward} forward, {backward} backward."
    assert (ended.stderr.count(counts), ended.stderr.count("Calls are left out")) == (2, 1), ended.stderr
