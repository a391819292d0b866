"""Whole monitored runs through the kernels."""

import copy
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch
from support import oracle
from support.models import Lambda, mlp
from torch import nn

from benchmarks import gpu
from monitor.pytorch.measure import Meter
from monitor.pytorch.measure.cuda import streams

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter computes with NumPy


class Job:
    def __init__(self, model, scaled=False):
        self.model, self.device = model, next(model.parameters()).device
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        self.scaler = torch.amp.GradScaler(self.device.type, init_scale=1024.0, enabled=scaled)

    def step(self, inputs):
        self.optimizer.zero_grad()
        with torch.autocast(self.device.type, torch.float16, enabled=self.scaler.is_enabled()):
            self.outputs = self.model(inputs)
        self.outputs.retain_grad()
        self.scaler.scale(self.outputs.float().square().mean()).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()


def test_a_run_has_true_numbers_and_the_bits_of_an_unmonitored_one(device, recording, queued):
    model = mlp().to(device)
    plain, monitored = Job(copy.deepcopy(model), scaled=True), Job(model, scaled=True)
    recording.start(model, monitored.optimizer, {"ndigits": 12, "replay": False}, scaler=monitored.scaler)
    batches = torch.randn(2, 5, 8, device=device)
    generators = torch.get_rng_state(), torch.cuda.get_rng_state_all()
    expected = []
    for inputs in batches:
        before = oracle.weights(plain.model)
        plain.step(inputs)
        monitored.step(inputs)
        after, state = oracle.weights(plain.model), plain.optimizer.state
        tables = {
            "param_origin": before,
            "param_updated": after,
            "update": {name: after[name].double() - before[name].double() for name in after},
            "grad_reduced": oracle.gradients(plain.model),
            "exp_avg_sq": {name: state[p]["exp_avg_sq"].clone() for name, p in plain.model.named_parameters()},
        }
        expected.append((tables, plain.outputs))
    run = recording.finish()
    for step, (tables, outputs) in enumerate(expected):
        for kind, tensors in tables.items():
            oracle.assert_table(run.stats(kind), tensors, step=step)
        oracle.assert_describes(oracle.one_row(run.stats("actv"), "2.output", step=step), outputs)
        unscaled = outputs.grad.double() / 1024
        oracle.assert_describes(oracle.one_row(run.stats("actv_grad"), "2.output", step=step), unscaled)
    for name, gradient in expected[0][0]["grad_reduced"].items():
        histogram, values = oracle.one_row(run.histograms("grad_reduced"), name, step=0), oracle.as_float64(gradient)
        assert histogram.counts[histogram.edges[:-1] < 0].sum() == np.sum(values < 0)
        assert histogram.counts.sum() == values.size
    assert all(map(torch.equal, model.parameters(), plain.model.parameters()))
    torch.testing.assert_close((torch.get_rng_state(), torch.cuda.get_rng_state_all()), generators, rtol=0, atol=0)
    assert {name for name, _ in queued} == {"summarise", "combine", "count", "balance", "gather", "copy"}


@contextmanager
def no_synchronisation():
    """The monitor turns the error into a gap, which `recording.finish` finds."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_step_waits_for_nothing_and_its_rows_leave_in_one_copy(device, recording, queued):
    job, inputs = Job(mlp().to(device)), torch.randn(5, 8, device=device)
    recording.start(job.model, job.optimizer, {"replay": False})  # as by default on a GPU
    copies = []
    with no_synchronisation() if device.type == "cuda" else nullcontext():
        for _ in range(2):
            queued.clear()
            job.step(inputs)
            copies.append([name for name, _ in queued if name in ("combine", "copy")])
    assert copies == [["combine", "copy", "copy"], ["combine", "copy"]]  # the first step has histograms too
    assert set(recording.finish().stats("update").step) == {0, 1}


def test_rows_leave_on_the_stream_that_wrote_them(device, queued):
    meter, main, side = Meter(1e-8, print), streams.current_stream(device), streams.backend.Stream()
    with streams.backend.stream(side):
        if device.type == "cuda":
            torch.cuda._sleep(10**8)
        late = meter.measure(torch.full((9,), 2.0, device=device))
    early = meter.measure(torch.ones(4, device=device))
    meter.send()
    assert [reading.source.result()[reading.row, 0] for reading in (late, early)] == [6, 2]
    for stream in (main, side):
        assert [name for name, where in queued if where == stream] == ["summarise", "combine", "copy"]
    assert streams.current_stream(device) == main


@contextmanager
def capture(device):
    if device.type == "cuda":
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            yield
    else:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(streams.backend, "is_current_stream_capturing", lambda: True)
            yield


def test_nothing_is_queued_into_a_cuda_graph(device, queued):
    values, unread = torch.ones(4, device=device), []
    meter = Meter(1e-8, unread.append)
    earlier = meter.measure(values)
    with capture(device):
        values.neg()
        found = [meter.measure(values), *meter.measure_each([values]), meter.sign_agreement(values, values)]
        meter.send()
    assert (found, len(unread), len(queued)) == ([None] * 3, 2, 1)
    meter.send()
    assert earlier.source.result()[earlier.row, 0] == 2


def test_parameters_on_two_devices(device, recording):
    other = torch.device("cuda:1" if torch.cuda.device_count() > 1 and device.type == "cuda" else "cpu")
    weights = nn.ParameterList([torch.randn(7, device=where) for where in (device, other, device)])
    model = Lambda(lambda self: sum(weight.square().sum().to(device) for weight in weights), weights=weights)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    recording.start(model, optimizer, {"ndigits": 12})
    before = oracle.weights(model)
    model().backward()
    optimizer.step()
    run, after = recording.finish(), oracle.weights(model)
    oracle.assert_table(run.stats("grad_reduced"), oracle.gradients(model))
    oracle.assert_table(run.stats("update"), {name: after[name].double() - before[name].double() for name in after})


def test_the_benchmark_runs(device, capsys):
    gpu.main(["--device", str(device), "--tiny"])
    assert "losses identical   True" in capsys.readouterr().out
