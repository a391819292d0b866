"""What the kernels compute, against float64 NumPy."""

import mmap

import numpy as np
import pytest
import torch
from support.oracle import as_float64, assert_describes

from monitor.pytorch.measure import Meter, portable
from monitor.pytorch.measure.changes import Snapshot
from monitor.records.histogram import LAST_BIN
from monitor.records.kinds import TENSOR_OPS
from monitor.stats import cpu
from monitor.stats.sampling import update_sample

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter computes with NumPy


@pytest.fixture
def meter(device):
    return Meter(1e-8, lambda tensor: pytest.fail("unreadable"))


def numbers(reading):
    return dict(zip(TENSOR_OPS, reading.source.result()[reading.row], strict=True), shape=str(list(reading.shape)))


def names(queued):
    return [name for name, _ in queued]


def check(meter, *tensors, scale=1.0):
    readings = meter.measure_each(tensors, scale)
    meter.send()
    for reading, tensor in zip(readings, tensors, strict=True):
        assert_describes(numbers(reading), torch.from_numpy(np.asarray(as_float64(tensor) / float(scale))))
        assert reading.dtype == str(tensor.dtype)


def test_every_size_and_float_type_in_one_launch(device, meter, queued):
    sizes = [(), 1025, 4096, (3, 5, 7), 8191, 4097, 16_385, 50_001]
    check(meter, *(torch.randn(size).to(device, FLOATS[place % 4]) for place, size in enumerate(sizes)))
    assert names(queued) == ["summarise", "combine", "copy"]


def test_extreme_magnitudes_neither_overflow_nor_vanish(device, meter):
    values = torch.randn(4200, device=device)
    mixed, denormal = torch.cat([values * 1e-30, values * 1e30]), torch.tensor([1e-42, -3e-45], device=device)
    largest = torch.full((9,), 3e38, device=device)
    check(meter, values * 1e30, values * 1e-30, (values * 1e-30).bfloat16(), mixed.bfloat16(), denormal, largest)


def test_one_signed_and_offset_values(device, meter):
    values = torch.rand(1500, device=device) + 0.5
    check(meter, values, -values, values + 1e4, torch.zeros(9, device=device))


def test_nan_and_inf_propagate_and_are_counted_apart(device, meter):
    tensors = []
    for place, spoilers in enumerate(([np.nan], [-np.nan], [np.inf], [np.inf, -np.inf], [np.nan, np.inf, np.inf])):
        tensor = torch.randn(4200 if place else 17_000)
        tensor[torch.randperm(len(tensor))[: len(spoilers)]] = torch.tensor(spoilers)
        tensors.append(tensor.to(device, FLOATS[place % 4]))
    check(meter, *tensors, torch.full((5,), np.nan, device=device))


def test_zeros_are_strictly_below_eps(device, meter):
    edge = torch.tensor(1e-8)
    around = torch.stack([edge, edge.nextafter(torch.tensor(1.0)), -edge.nextafter(torch.tensor(0.0))])
    check(meter, around.to(device), torch.tensor([1e-8, 9e-9], dtype=torch.float64, device=device))


def test_the_scale_is_the_one_at_the_time_of_the_call(device, meter):
    values = torch.randn(100, device=device) * torch.logspace(-8, 0, 100, device=device)
    scale = torch.full((1,), 3000.0, device=device)
    readings = [meter.measure(values, each) for each in (scale, 3000.0, scale.cpu(), scale.double()[0])]
    scale.mul_(2)
    meter.send()
    for reading in readings:
        assert_describes(numbers(reading), values.double() / 3000)


def test_other_layouts_and_types(device, meter, queued, monkeypatch):
    monkeypatch.setattr(portable, "PIECE", 1000)
    block = torch.randn(6, 8, 10, 12, device=device)
    in_place = [block.transpose(1, 3), block.flatten().half()[3:], torch.nn.Parameter(block[2])]
    copied = [block[1:, ::2, 3], (block[0] * 9).long(), block[0] > 0, block[0, 0].relu().to_sparse()]
    too_large_to_copy = block[:1].expand(7, -1, -1, -1)
    check(meter, *in_place, *copied, too_large_to_copy)
    assert names(queued).count("summarise") == 1 + len(copied)


def test_empty_and_freed_tensors_are_not_launched_on(device, queued):
    freed, unreadable = torch.ones(5000, device=device)[100:], []
    freed.untyped_storage().resize_(0)
    empty, missing = Meter(1e-8, unreadable.append).measure_each([torch.empty(0, 3, device=device), freed])
    assert (numbers(empty)["norm"], missing, len(unreadable), queued) == (0, None, 1, [])


def test_a_tensor_gives_the_same_bits_alone_and_among_others(device, meter):
    values = torch.randn(17_000, device=device)
    alone, (_, among) = meter.measure(values), meter.measure_each([values[:5], values.clone()])
    meter.send()
    assert numbers(alone) == numbers(among)


def test_full_pages_are_replaced(device, meter, monkeypatch):
    from monitor.pytorch.measure.cuda import pages

    for name, size in (("ROWS", 3), ("PARTIALS", 2), ("HISTOGRAMS", 1)):
        monkeypatch.setattr(pages, name, size)
    tensors = [torch.randn(size, device=device) for size in range(1, 9)]
    readings = [*map(meter.measure, tensors[:4]), *meter.measure_each(tensors[4:])]
    counts = [meter.count_bins(tensors[0]), *meter.count_bins_each(tensors[1:3])]
    meter.send()
    for reading, tensor in zip(readings, tensors, strict=True):
        assert_describes(numbers(reading), tensor)
    assert [each.result().sum() for each in counts] == [1, 2, 3]


def test_histograms_have_the_bins_of_the_cpu_kernel(device, meter, queued):
    bits = torch.arange(-(2**15), 2**15, 5, dtype=torch.int16)
    doubles = torch.tensor([1e300, -1e-300, 0.0, -0.0, 3.0, 3.75, np.nan, -np.inf], dtype=torch.float64)
    tensors = [bits.view(torch.float16), bits.view(torch.bfloat16), torch.randn(17_000), doubles]
    counts = meter.count_bins_each([None, *(t.to(device) for t in tensors)], torch.tensor(3.0, device=device))
    meter.send()
    assert (names(queued), counts[0]) == (["count", "copy"], None)
    for tensor, found in zip(tensors, counts[1:], strict=True):
        expected = cpu.count_bins("float64", 0, 1, (wide := tensor.double()).data_ptr(), len(wide), 3.0)
        np.testing.assert_array_equal(found.result(), expected)
        values = as_float64(tensor)
        assert found.result()[:LAST_BIN].sum() == np.sum((values < 0) & np.isfinite(values))


def test_sign_agreements(device, meter, queued):
    left, right = torch.randn(2, 170, 100, device=device).relu() - torch.randn(2, 170, 100, device=device).relu()
    left[0, 0] = np.nan
    fused = [(left.bfloat16(), right), (left[:9].T, right[:9].double().T), (right[0] + 9, -9 - right[1].half())]
    pairs = [*fused, (left[:9].T, right[:9].T.contiguous())]
    *readings, unequal = meter.sign_agreement_each([*pairs, (left, right[0])])
    meter.send()
    assert (names(queued).count("balance"), unequal) == (1, None)
    for reading, (a, b) in zip(readings, pairs, strict=True):
        agreement = (np.nan_to_num(np.sign(as_float64(a)) * np.sign(as_float64(b))).mean() + 1) / 2
        assert_describes(numbers(reading), torch.tensor(agreement))


def sampled(tensor):
    values = as_float64(tensor).ravel()
    if len(values) <= 2**16:
        return values
    run, runs = update_sample(len(tensor), len(values))
    return values.reshape(-1, run)[runs].ravel()


def assert_changes(meter, snapshot, before, after):
    readings, sizes = snapshot.changes(meter)
    meter.send()
    for reading, size, old, new in zip(readings, sizes, before, after, strict=True):
        assert size == len(sampled(old))
        if old.shape == new.shape:
            change = torch.from_numpy(sampled(new) - sampled(old))
            assert_describes(numbers(reading._replace(shape=change.shape)), change)
        else:
            assert reading is None


def test_updates_of_all_parameters_take_three_launches(device, meter, queued):
    shapes = [(), (300, 256), (1100, 64), (70, 3)]
    weights = [torch.randn(shape).to(device, FLOATS[place % 3]) for place, shape in enumerate(shapes)]
    before, snapshot = [weight.clone() for weight in weights], Snapshot(weights)
    for weight in weights:
        weight.add_(torch.randn_like(weight), alpha=0.1)
    assert_changes(meter, snapshot, before, weights)
    assert names(queued) == ["gather", "gather", "summarise", "combine", "copy"]


@pytest.mark.parametrize("reshaped", [False, True])
def test_updates_of_parameters_that_the_kernel_does_not_take(device, meter, reshaped):
    weights = [torch.randn(4, 6, device=device) for _ in range(4)]
    weights[:2] = weights[0].double(), weights[1].T
    before, snapshot = [weight.clone() for weight in weights], Snapshot(weights)
    for weight in weights:
        weight.add_(torch.rand_like(weight), alpha=1e-9 if weight.dtype is torch.float64 else 0.1)
    weights[3].data = torch.ones(2, device=device) if reshaped else weights[3].T.contiguous().T
    assert_changes(meter, snapshot, before, weights)


@pytest.fixture
def huge(device):
    """Zeros, with more elements than an int32 counts."""
    size = 2**31 + 2**20 + 8
    if device.type == "cpu":  # its pages exist only once they are touched
        return torch.frombuffer(mmap.mmap(-1, 2 * size, flags=mmap.MAP_PRIVATE), dtype=torch.bfloat16)
    if torch.cuda.mem_get_info(device)[0] < 3 * size:
        pytest.skip("needs 6 GiB of GPU memory")
    return torch.zeros(size, dtype=torch.bfloat16, device=device)


def test_statistics_past_two_to_the_31(device, meter, huge, monkeypatch):
    huge[-4:] = torch.tensor([3.0, -4.0, 0.0, 12.0])
    if device.type == "cpu":
        # The interpreter would take hours over the zeros, so each chunk is cut to its last elements.
        from monitor.stats.cuda import histogram, summary, work

        def shortened(chunk, chunks, size):
            first, last = work.bounds(chunk, chunks, size)
            return work.tl.maximum(first, last - 8), last

        monkeypatch.setattr(work, "_MIN_CHUNK", 2**30)
        for module in (summary, histogram):
            monkeypatch.setattr(module, "bounds", shortened)
    readings, counts = [meter.measure(huge), *meter.measure_each([huge])], meter.count_bins(huge)
    meter.send()
    for reading in readings:
        assert [numbers(reading)[op] for op in ("norm", "min", "max", "mean")] == [13, -4, 12, 11 / len(huge)]
    assert counts.result().sum() - counts.result()[LAST_BIN] == 3


def test_updates_past_two_to_the_31(meter, huge):
    snapshot = Snapshot([huge])
    huge[2**31 :] = 1
    (reading,), _ = snapshot.changes(meter)
    meter.send()
    run, runs = update_sample(len(huge), len(huge))
    assert numbers(reading)["mean"] == np.mean(runs * run >= 2**31) > 0
