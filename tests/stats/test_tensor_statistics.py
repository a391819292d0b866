"""The ops and histograms of any tensor, on the fused kernels and on the portable path."""

import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from support.models import Lambda
from support.oracle import as_float64, assert_describes, one_row
from torch import nn

from monitor.pytorch.measure import portable

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64, torch.uint16, torch.bool]


@pytest.fixture(params=["fused", "portable"])
def observe(request, recording, monkeypatch):
    """Passes tensors to a model, and returns their rows and histograms."""
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)  # so that the kernels share the work, whatever OMP_NUM_THREADS says
    if request.param == "portable":
        request.getfixturevalue("device_path")
        monkeypatch.setattr(portable, "PIECE", 50_000)

    def observe(*tensors):
        model = Lambda(lambda self, *inputs: None)
        monitor = recording.start(model, config={"ndigits": 12})
        model(*tensors, torch.zeros(1))
        monitor.step()
        run = recording.finish()
        frames = run.stats("actv"), run.histograms("actv")
        return [[one_row(frame, f".input_{index}") for frame in frames] for index in range(len(tensors))]

    return observe


def check(observe, *tensors):
    for tensor, (row, histogram) in zip(tensors, observe(*tensors), strict=True):
        assert_describes(row, tensor)
        assert row["dtype"] == str(tensor.dtype)
        values = as_float64(tensor).ravel()
        assert (histogram.nans, histogram.infs) == (np.isnan(values).sum(), np.isinf(values).sum())
        finite = np.sort(values[np.isfinite(values)])
        assert histogram.counts.sum() == len(finite)
        # The k-th smallest value lies in the bin that holds the k-th count.
        bins = np.repeat(np.arange(len(histogram.counts)), histogram.counts)
        lower, upper = histogram.edges[bins], histogram.edges[bins + 1]
        slack = 1e-6 * np.abs(finite)
        assert np.all((lower - slack <= finite) & (finite <= upper + slack))
        normal = np.abs(finite) > 1e-37
        assert np.all((upper - lower)[normal] <= 0.2501 * np.abs(finite[normal]))


@pytest.mark.parametrize("dtype", FLOATS + FP8)
def test_floats_of_any_size(observe, dtype):
    check(observe, *(torch.randn(size).to(dtype) for size in [(), 1, 7, 4096, 4097, (3, 5, 7), 300_001]))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers(observe, dtype):
    check(observe, torch.randint(-3 if dtype.is_signed else 0, 100, (70_000,)).to(dtype))


def test_large_integers_and_complex_magnitudes(observe):
    numbers = torch.randn(50, 3, dtype=torch.complex64)
    check(observe, torch.tensor([2**62, -(2**61), 3]), numbers, numbers.conj(), numbers.to(torch.complex128).T)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_extreme_magnitudes_neither_overflow_nor_vanish(observe, dtype):
    values = torch.randn(70_000, dtype=torch.float64)
    mixed = torch.cat([values * 1e-30, values * 1e30, values])
    check(observe, *(tensor.to(dtype) for tensor in (values * 1e30, values * 1e-30, values * 1e-19, mixed)))


def test_every_half_precision_value(observe):
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    halves = bits.view(torch.float16)
    check(observe, halves, halves[halves.isfinite()], halves[halves.abs() < 1e-4], bits.view(torch.bfloat16))


def test_one_signed_constant_and_offset_values(observe):
    values = torch.rand(200_000) + 0.5
    check(observe, values, -values, torch.full((1_000_000,), 0.1), values + 1e4, torch.zeros(9), -torch.zeros(9))


@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_and_inf_propagate_and_are_counted_apart(observe, dtype):
    tensors = []
    for spoilers in ([np.nan], [-np.nan], [np.inf], [-np.inf], [np.inf, -np.inf], [np.nan, np.inf, np.inf]):
        tensor = torch.randn(100_000).to(dtype)
        tensor[torch.randperm(len(tensor))[: len(spoilers)]] = torch.tensor(spoilers).to(dtype)
        tensors.append(tensor)
    check(observe, *tensors, torch.full((5,), np.nan, dtype=dtype))


def test_zeros_are_strictly_below_eps(observe):
    edge = torch.tensor(1e-8)
    around = torch.stack([edge, edge.nextafter(torch.tensor(1.0)), edge.nextafter(torch.tensor(0.0))])
    check(observe, torch.cat([around[1:], -around[1:], torch.ones(1)]), torch.tensor([1e-8, 9e-9], dtype=torch.float64))


def test_layouts(observe):
    block = torch.randn(6, 10, 12, 14)
    sparse = torch.sparse_coo_tensor([[0, 3, 3]], [1.0, 2.0, 4.0], (9,), check_invariants=True)
    check(
        observe,
        block.transpose(1, 3),
        block.contiguous(memory_format=torch.channels_last),
        block[1:, ::2, 3],
        block[2],
        block[:1].expand(7, -1, -1, -1),
        torch.randn(9, dtype=torch.complex64).conj().imag,
        sparse,
        torch.zeros(4, 4).to_sparse(),
        block[0, 0].relu().to_sparse_csr(),
        nn.Parameter(block),
    )


def test_an_empty_tensor_has_missing_values_and_no_nan(observe, recording):
    ((row, histogram),) = observe(torch.empty(0, 3))
    assert (row["norm"], row["nans"], row["shape"], histogram.counts.sum()) == (0, 0, "[0, 3]", 0)
    (path,) = recording.directory.glob("*/actv_0-*.csv")
    assert '0,.input_0,0,0,0,,,,,0,"[0, 3]"' in path.read_text()


@pytest.mark.parametrize("seed", range(4))
def test_random_views_of_random_tensors(observe, seed):
    rng = np.random.default_rng(seed)
    tensors = []
    for _ in range(25):
        shape = rng.integers(1, 24, rng.integers(1, 5))
        dtype = FLOATS[rng.integers(4)]
        exponent = rng.uniform(-3, 3) if dtype is torch.float16 else rng.uniform(-28, 28)
        tensor = torch.from_numpy((rng.standard_normal(shape) + rng.normal()) * 10**exponent).to(dtype)
        view = tensor.permute(*rng.permutation(len(shape)).tolist())
        tensors.append(view[rng.integers(len(view)) :: rng.integers(1, 3)])
    check(observe, *tensors)


def test_a_tensor_with_no_readable_memory_is_skipped_with_a_notice(recording):
    model = Lambda(lambda self, *inputs: None)
    monitor = recording.start(model)
    freed = torch.ones(5000)[100:]
    freed.untyped_storage().resize_(0)
    model(freed, torch.ones(2, device="meta"), torch.ones(2))
    monitor.step()
    assert list(recording.finish(gaps=2).stats("actv").name) == [".input_2"]


@pytest.mark.slow
def test_half_precision_on_a_processor_that_cannot_convert_it(tmp_path):
    script = """
import numpy as np
from monitor.stats import cpu
halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
out = np.empty(7)
for value in halves[::7].reshape(-1, 1):
    cpu.summarise(cpu.summary_worker("float16").address, 0, 1, value.ctypes.data, 1, 0.0, 1.0, out.ctypes.data)
    np.testing.assert_equal(out[2] + 0.0, float(value[0]) + 0.0)
"""
    environment = {**os.environ, "NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=120)
