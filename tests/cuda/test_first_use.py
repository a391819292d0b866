"""Kernels that are wrong or cannot run give one warning, and the same numbers by the portable path."""

import sys

import pytest
import torch
from support import oracle
from support.models import mlp, sgd

from monitor.pytorch.measure import Meter, cuda
from monitor.pytorch.measure.cuda import streams
from monitor.pytorch.measure.transfer import DevicePage


def assert_falls_back(device, recording, caplog, reason):
    model = mlp().to(device)
    optimizer = sgd(model)
    recording.start(model, optimizer, {"ndigits": 12})
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.randn(5, 8, device=device)).square().mean().backward()
        optimizer.step()
    oracle.assert_table(recording.finish().stats("grad_reduced"), oracle.gradients(model), step=1)
    warnings = [message for message in caplog.messages if "Triton kernels" in message]
    assert [reason in warning for warning in warnings] == ([True] if reason else [])
    assert not cuda.serves(device)


@pytest.mark.parametrize(
    ("launcher", "fault", "reason"),
    [
        ("summarise_each", lambda work, eps, *others: (work, 2 * eps, *others), "statistics differ"),
        ("summarise", lambda address, kind, size, *others: (address, kind, size - 20, *others), "statistics differ"),
        ("count_bins", lambda work, scale, out: (work, scale, out + 8), "histograms differ"),
        ("gather_each", lambda work, subtract: (work, False), "update samples differ"),
    ],
)
def test_a_planted_fault_is_found(device, first_use, recording, caplog, monkeypatch, launcher, fault, reason):
    from monitor.stats import cuda as kernels

    launch = getattr(kernels, launcher)
    monkeypatch.setattr(kernels, launcher, lambda *arguments: launch(*fault(*arguments)))
    assert_falls_back(device, recording, caplog, reason)


def test_a_kernel_that_does_not_compile(device, first_use, recording, caplog, monkeypatch):
    import triton.language as tl

    from monitor.stats.cuda import kernel, partials

    @kernel.kernel(warps=4)
    def broken(rows: tl.int64, eps_bits: tl.int64):
        tl.arange(0, 3)

    monkeypatch.setitem(globals(), "tl", tl)
    monkeypatch.setattr(partials, "_combine", broken)
    assert_falls_back(device, recording, caplog, "power of 2")


def test_without_triton(device, first_use, recording, caplog, monkeypatch):
    loaded_with_triton = ("monitor.stats.cuda", "monitor.pytorch.measure.cuda.check")
    for name in [name for name in sys.modules if name.startswith(loaded_with_triton)]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "triton", None)
    assert_falls_back(device, recording, caplog, "import of triton")


def test_switched_off_by_the_environment(device, first_use, recording, caplog, monkeypatch, queued):
    monkeypatch.setenv("TRAINERMON_TRITON", "0")
    assert_falls_back(device, recording, caplog, None)
    assert not queued


def test_the_interpreter_is_never_given_a_gpu_address(device, monkeypatch):
    from monitor.pytorch.measure.cuda import check

    monkeypatch.setattr(check, "INTERPRETED", True)
    with pytest.raises(check.KernelFault, match="TRITON_INTERPRET"):
        check.check(torch.device("cuda:0"))


def test_portable_rows_also_leave_on_their_own_stream(device, first_use, monkeypatch):
    monkeypatch.setenv("TRAINERMON_TRITON", "0")
    meter, side, sent_on, send = Meter(1e-8, print), streams.backend.Stream(), [], DevicePage.send
    monkeypatch.setattr(DevicePage, "send", lambda page: (sent_on.append(streams.current_stream(device)), send(page)))
    with streams.backend.stream(side):
        late = meter.measure(torch.full((9,), 2.0, device=device))
    early = meter.measure(torch.ones(4, device=device))
    meter.send()
    assert [reading.source.result()[reading.row, 0] for reading in (late, early)] == [6, 2]
    assert sent_on == [side, streams.current_stream(device)]
