"""Reads dumps with nothing but `json`, as any other tool would."""

import json
import sys
from contextlib import contextmanager

import numpy as np
import pytest

from monitor import PrecisionDebugger


def _no_repeats(pairs):
    assert len(dict(pairs)) == len(pairs), [key for key, _ in pairs]
    return dict(pairs)


class Files:
    """One step of one rank."""

    def __init__(self, root, step=0, rank="*", gaps=0):
        (self.directory,) = root.glob(f"step{step}/{rank}")
        self.header = self._read("debug.json") or self._read("dump.json")
        self.data = self.header.pop("data")
        self.parents = self._read("construct.json")
        self.frames = {name: frames for names, frames in (self._read("stack.json") or {}).values() for name in names}
        # The debugger survives its own faults, so a test has to ask whether it had any.
        log = self.directory / "dump_error_info.log"
        assert len(self.header.get("gaps", ())) == gaps, log.read_text() if log.exists() else self.header["gaps"]

    def __getitem__(self, name):
        return self.data[name]

    def names(self, part=""):
        return [name for name in self.data if part in name]

    def tensor(self, value):
        path = self.directory / "dump_tensor_data" / value["data_name"]
        if path.suffix == ".npy":
            return np.load(path)
        import torch

        return torch.load(path, weights_only=True)

    def _read(self, name):
        path = self.directory / name
        return json.loads(path.read_text(), object_pairs_hook=_no_repeats) if path.exists() else None


class Dumping:
    def __init__(self, root):
        self.root = root
        self.debuggers = []

    def debugger(self, task="statistics", level="mix", options=None, **config):
        config = {"task": task, "level": level, "dump_path": self.root, task: options or {}, **config}
        self.debuggers.append(PrecisionDebugger(config))
        return self.debuggers[-1]

    @contextmanager
    def step(self, model=None, task="statistics", level=None, options=None, **config):
        debugger = self.debugger(task, level or ("L1" if model is None else "mix"), options, **config)
        debugger.start(model)
        try:
            yield debugger
        finally:
            debugger.stop()
            debugger.step()

    def files(self, step=0, **options):
        return Files(self.root, step, **options)


@pytest.fixture
def dumping(tmp_path):
    for framework, seed in (("torch", "manual_seed"), ("mindspore", "set_seed")):
        if framework in sys.modules:
            getattr(sys.modules[framework], seed)(0)
    dumping = Dumping(tmp_path / "dump")
    yield dumping
    for debugger in dumping.debuggers:
        debugger.close()


def tensor_values(value):
    if isinstance(value, dict) and "shape" in value:
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensor_values(item)
