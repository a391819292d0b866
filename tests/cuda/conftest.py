"""The tests here take `device`: a GPU, or with TRITON_INTERPRET=1 the CPU, on which Triton interprets the kernels.

tests/stats/test_cuda_kernels.py starts the second kind of run.
"""

import os
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from monitor.pytorch.measure import cuda
from monitor.pytorch.measure.cuda import choice, streams

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.fixture
def device(request, monkeypatch):
    if INTERPRETED:
        request.getfixturevalue("device_path")
        backend = SimpleNamespace(
            Stream=torch.cpu.Stream,
            stream=torch.cpu.stream,
            current_stream=torch.cpu.current_stream,
            device=nullcontext,
            is_current_stream_capturing=lambda: False,
        )
        monkeypatch.setattr(streams, "backend", backend)
        monkeypatch.setattr(streams, "DEVICE_TYPE", "cpu")
    elif not torch.cuda.is_available():
        pytest.skip("no CUDA GPU; the same test runs in Triton's interpreter")
    device = torch.device("cpu" if INTERPRETED else "cuda:0")
    assert cuda.serves(device)
    torch.manual_seed(0)
    return device


@pytest.fixture
def first_use(device, monkeypatch):
    """Makes the kernels check themselves again."""
    monkeypatch.setattr(choice, "_verdicts", {})
    monkeypatch.setattr(choice, "_reasons", set())


@pytest.fixture
def queued(device, monkeypatch):
    """What is queued from now on, each with its stream: kernels by name, and "copy" for a page that leaves."""
    from monitor.pytorch.measure.cuda import pages
    from monitor.stats.cuda.kernel import Kernel

    log, launch, fetch = [], Kernel.__call__, pages.fetch

    def launch_and_log(kernel, *arguments):
        log.append((kernel.function.__name__.strip("_"), streams.current_stream(device)))
        launch(kernel, *arguments)

    def fetch_and_log(tensor):
        log.append(("copy", streams.current_stream(device)))
        return fetch(tensor)

    monkeypatch.setattr(Kernel, "__call__", launch_and_log)
    monkeypatch.setattr(pages, "fetch", fetch_and_log)
    return log
