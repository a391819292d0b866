"""A disk that stalls holds up no dump for long, and the files say what that cost."""

import gc
import json
import os
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from support.dumps import Files
from support.models import Lambda, mlp, sgd, train
from support.online import wait_for

from monitor import PrecisionDebugger
from monitor.dumping import disk_thread
from monitor.recording import writer

pytestmark = pytest.mark.skipif(not os.path.exists("/proc/self/fd"), reason="needs /proc")

STALLED = "does not respond. Nothing is dumped"


class Disk:
    """Once stalled, every call for a path that holds `part` blocks. The test's own thread may make none."""

    def __init__(self, monkeypatch):
        self._responds, self._part = threading.Event(), None
        self._patience = writer.STALL_SECONDS
        for owner, name in [(Path, "open"), (os, "mkdir"), (os, "stat"), (os, "pwrite")]:
            monkeypatch.setattr(owner, name, self._stalling(getattr(owner, name)))

    def stall(self, part):
        self._part = str(part)

    def be_patient(self):
        writer.STALL_SECONDS = self._patience

    def recover(self):
        self._part = None
        self.be_patient()
        self._responds.set()

    def _stalling(self, call):
        def stalling(target, *args, **options):
            if (part := self._part) and part in self._path_of(target):
                assert threading.current_thread() is not threading.main_thread()
                writer.STALL_SECONDS = 0.02  # only now, so that a busy machine makes no stall of its own
                self._responds.wait()
            return call(target, *args, **options)

        return stalling

    @staticmethod
    def _path_of(target):
        return os.readlink(f"/proc/self/fd/{target}") if isinstance(target, int) else str(target)


@pytest.fixture
def disk(monkeypatch):
    disk = Disk(monkeypatch)
    yield disk
    disk.recover()


def wait_until_complete(root, step):
    wait_for(lambda: any('"complete": true' in path.read_text() for path in root.glob(f"step{step}/*/dump.json")))


@pytest.mark.parametrize("task", ["statistics", "tensor"])
def test_training_goes_on_and_each_step_says_what_it_lacks(dumping, disk, caplog, task):
    def weights(debugger):
        torch.manual_seed(0)
        model = mlp()
        optimizer = sgd(model)
        for step in range(4):
            if debugger and step == 3:
                disk.recover()
                wait_until_complete(dumping.root, 2)
            debugger and debugger.start(model)
            train(model, optimizer)
            if debugger and step == 1:
                disk.stall(dumping.root)
            train(model, optimizer)
            debugger and debugger.step()
        return list(model.parameters())

    assert all(map(torch.equal, weights(None), weights(dumping.debugger(task))))
    before, cut, skipped, after = (dumping.files(step, gaps=gaps) for step, gaps in enumerate([0, 1, 1, 0]))
    assert len(before.data) / 3 < len(cut.data) < 2 * len(after.data) / 3
    assert "did not respond at Torch.randn" in cut.header["gaps"][0]
    assert skipped.data == {} and "did not respond" in skipped.header["gaps"][0]
    assert caplog.text.count(STALLED) == 1
    named = cut.directory.joinpath("dump.json").read_text().count("data_name")
    assert len(list(cut.directory.glob("*/*.pt"))) == named


def test_a_stall_that_lasts_takes_no_more_and_more_memory(dumping, disk, monkeypatch):
    monkeypatch.setattr(disk_thread, "MAX_BACKLOG", 12)
    debugger = dumping.debugger(level="L1")
    disk.stall(dumping.root)
    for _ in range(50):
        debugger.start()
        torch.ones(1)
        debugger.step()
    disk.recover()
    wait_until_complete(dumping.root, 0)
    debugger.close()
    assert 1 < len(list(dumping.root.iterdir())) < 6


def test_a_large_tensor_goes_in_pieces(dumping, monkeypatch):
    monkeypatch.setattr(disk_thread, "_PIECE_BYTES", 100_000)
    values = torch.randn(300, 500)
    with dumping.step(task="tensor"):
        values.neg()
    files = dumping.files()
    assert torch.equal(files.tensor(files["Tensor.neg.0.forward"]["output"][0]), -values)


def test_grad_probe_leaves_out_the_steps_of_a_stall(dumping, disk, caplog):
    model, debugger = mlp(), dumping.debugger("grad_probe", "L1")
    optimizer = sgd(model)
    debugger.monitor(model)
    train(model, optimizer)
    disk.stall(dumping.root)
    train(model, optimizer, 2)
    disk.recover()
    wait_for(lambda: not debugger._grad_probe._thread.is_stalled)
    train(model, optimizer)
    assert sorted(path.stem for path in dumping.root.glob("*/*.csv")) == ["grad_summary_0", "grad_summary_3"]
    assert np.load(dumping.root / "rank0/step3/0.weight.npy").shape == model[0].weight.shape
    assert caplog.text.count(STALLED) == 1


def test_an_edited_config_leads_away_from_a_stalled_disk(dumping, disk, tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"dump_path": str(dumping.root), "dump_enable": True}))
    dumping.debuggers.append(debugger := PrecisionDebugger(config))
    disk.stall(dumping.root)
    debugger.start()
    debugger.step()
    disk.be_patient()
    config.write_text(json.dumps({"dump_path": str(tmp_path / "elsewhere"), "dump_enable": True}))
    debugger.start()
    torch.ones(1)
    debugger.step()
    assert list(Files(tmp_path / "elsewhere", 1).data) == ["Torch.ones.0.forward"]


@pytest.mark.parametrize("where", ["replay1", "following"])
def test_the_monitor_still_names_the_call_that_made_a_nan(recording, disk, caplog, where):
    def root(x):
        return torch.sqrt(x.square() * (step < 1))

    inside = where == "replay1"
    model = Lambda(lambda self, x: root(self.net(x)) if inside else self.net(x), net=mlp())
    optimizer = sgd(model)
    monitor = recording.start(model, optimizer)
    disk.stall(f"dumps/{where}")
    for step in range(4):  # noqa: B007
        output = model(torch.randn(5, 8))
        (output if inside else root(output)).sum().backward()
        for parameter in model.parameters():
            parameter.grad.nan_to_num_(0, 0, 0)
        optimizer.step()
        optimizer.zero_grad()
    monitor.flush()
    assert monitor.incidents[0].op == "Torch.sqrt"
    assert "does not respond" in caplog.text
    disk.recover()
    wait_until_complete(next(recording.directory.glob("*rank0*")) / "dumps" / where, 1 if inside else 2)


def test_the_thread_ends_with_its_debugger(tmp_path):
    before = set(threading.enumerate())
    for closes in (True, False):
        debugger = PrecisionDebugger(dump_path=tmp_path)
        debugger.start()
        (thread,) = set(threading.enumerate()) - before
        debugger.close() if closes else debugger.step()
        if not closes:
            debugger = PrecisionDebugger(dump_path=tmp_path)
            wait_for(lambda: gc.collect() < 0 or not thread.is_alive())  # noqa: B023
        assert not thread.is_alive()
