"""Correct kernels pass, and each wrong one is found, alone."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from accuracy.checked import check, dumped, having, small_step
from support import wrong_kernels as wrong
from support.operators import run_all
from support.wrong_kernels import Planted, aten
from torch.nn import functional as F

from monitor.accuracy.known import RANDOM, UNWRITTEN

BENCHMARK = Path(__file__).parents[2] / "benchmarks" / "check.py"


def unexplained(calls):
    return [(name, call["message"]) for name, call in calls.items() if call["status"] != "pass"]


def without_excuse(calls):
    return [(name, message) for name, message in unexplained(calls) if message not in (RANDOM, UNWRITTEN)]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("model", ["GPT-2", "Llama", "conv net"])
def test_every_deterministic_call_of_a_correct_step_passes(tmp_path, model, precision):
    step = runpy.run_path(str(BENCHMARK))["training_step"](model, precision, width=32, layers=1)
    calls = check(dumped(tmp_path, step))
    assert without_excuse(calls) == []
    assert sum(name.endswith("backward") for name in having("pass", calls)) >= 10


@pytest.mark.parametrize(
    ("precision", "task"),
    [("float32", "tensor"), ("autocast", "tensor"), ("float16", "statistics")],
)
def test_no_error_in_correct_operators_of_many_kinds(tmp_path, precision, task):
    calls = check(dumped(tmp_path, lambda: run_all(precision), task))
    assert [(name, calls[name]["message"]) for name in having("error", calls)] == []
    assert len(without_excuse(calls)) <= 0.02 * len(having("pass", calls)), without_excuse(calls)


def test_rms_norm_may_have_an_eps_of_zero(tmp_path):
    x = 1e-3 * torch.randn(4, 8)
    assert unexplained(check(dumped(tmp_path, lambda: [F.rms_norm(x, [8], eps=eps) for eps in (0.0, None)]))) == []


FAULTS = {
    "half sums": ((aten.addmm, wrong.half_sums, 1), "Functional.linear.1.forward"),
    "other gelu": ((aten.gelu, wrong.other_gelu), "Functional.gelu.0.forward"),
    "other gelu's backward": ((aten.gelu_backward, wrong.other_gelu), "Functional.gelu.0.backward"),
    "other axis": ((aten._softmax, wrong.other_axis), "Torch.softmax.0.forward"),
    "backward": ((aten.native_layer_norm_backward, wrong.scaled(1.08)), "Functional.layer_norm.0.backward"),
    "one element": ((aten.convolution, wrong.corrupt(lambda value: value * 1.1)), "Functional.conv1d.0.forward"),
    "one NaN": ((aten.convolution_backward, wrong.corrupt(lambda _: torch.nan)), "Functional.conv1d.0.backward"),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_kernel_is_found_and_no_other(tmp_path, fault, dtype):
    step, (planted, culprit) = small_step(dtype), FAULTS[fault]
    with Planted(*planted):
        path = dumped(tmp_path, step)
    calls = check(path, "--deny", "Aten.*,Tensor.__getitem__,Tensor.float,Tensor.to,Tensor.__mul__,Tensor.__add__")
    assert (having("error", calls), having("warning", calls)) == ([culprit], [])
    assert "checked.py:" in calls[culprit]["source"]
    assert ("the other GELU" in calls[culprit]["message"]) == ("gelu" in fault)
    assert bool(re.search(r"is 1\.0[78]\d* times the reference", calls[culprit]["message"])) == (fault == "backward")


def cell_in_a_loop():
    cell, state = torch.nn.LSTMCell(24, 16), None
    with torch.autocast("cpu", torch.bfloat16):
        for x in torch.randn(2, 6, 24):
            state = cell(x, state)
    state[0].square().sum().backward()


def experts():
    """The second gets no row."""
    rows, weights = (torch.randn(shape, dtype=torch.bfloat16, requires_grad=True) for shape in [(12, 16), (3, 16, 8)])
    torch._grouped_mm(rows, weights, offs=torch.tensor([5, 5, 12], dtype=torch.int32)).backward(torch.randn(12, 8))


@pytest.mark.parametrize(
    ("step", "api", "kernel"),
    [(cell_in_a_loop, "lstm_cell", aten.tanh_backward), (experts, "_grouped_mm", aten._grouped_mm)],
)
def test_recurrent_cells_and_experts(tmp_path, step, api, kernel):
    torch.manual_seed(0)
    for task in ("tensor", "statistics"):
        assert unexplained(check(dumped(tmp_path / task, step, task), "--allow", api)) == []
    with Planted(kernel, wrong.scaled(1.1)):
        path = dumped(tmp_path, step)
    assert f"Torch.{api}.0.backward" in having("error", check(path, "--allow", api))


def test_with_statistics_it_is_the_device_that_is_judged(tmp_path):
    path = dumped(tmp_path, small_step(), "statistics")
    right = check(path)
    assert unexplained(right) == [] and all(call["generated"] for call in right.values())
    assert check(path, "--allow", "gelu")["Functional.gelu.0.forward"] == right["Functional.gelu.0.forward"]
    assert (
        check(path, "--allow", "gelu", "--seed", 1)["Functional.gelu.0.forward"] != right["Functional.gelu.0.forward"]
    )

    def wrong_in_float32(func, *args):
        return (wrong.half_sums if args[0].dtype is torch.float32 else wrong.scaled(1))(func, *args)

    with Planted(aten.addmm, wrong_in_float32):
        assert having("error", check(path)) == [f"Functional.linear.{n}.forward" for n in range(2)]


def test_the_bound_follows_the_length_of_a_sum_and_cancellation(tmp_path):
    def one_by_one(func, x, **_):
        return torch.tensor(np.cumsum(x.numpy(), dtype=np.float32)[-1])

    torch.manual_seed(0)
    positive, signed = torch.rand(100_000), torch.randn(50_000)
    cancelling, short = torch.cat([signed, -signed])[torch.randperm(100_000)], torch.rand(8)
    with Planted(aten.sum, one_by_one):
        path = dumped(tmp_path / "right", lambda: (positive.sum(), cancelling.sum()))
    calls = check(path, "--allow", "Tensor.sum")
    assert having("pass", calls) == ["Tensor.sum.0.forward", "Tensor.sum.1.forward"]
    ulps = [call["outputs"][0]["measures"]["max_ulp"] for call in calls.values()]
    assert ulps[0] > 3 and ulps[1] > 1e6
    with Planted(aten.sum, wrong.scaled(1 + 3e-5)):
        path = dumped(tmp_path / "wrong", lambda: (positive.sum(), short.sum()))
    calls = check(path, "--allow", "Tensor.sum")
    assert [call["status"] for call in calls.values()] == ["pass", "error"]


@pytest.mark.parametrize(
    ("kernel", "step", "culprit"),
    [
        (aten.cat, lambda x: torch.cat([x, x]), "Torch.cat.0.forward"),
        (aten._to_copy, lambda x: x.bfloat16(), "Tensor.bfloat16.0.forward"),
        (aten.mul, lambda x: (x.long() + 2**60) * 2, "Tensor.__mul__.0.forward"),
    ],
)
def test_integers_casts_and_moves_are_exact(tmp_path, kernel, step, culprit):
    def next_number(value):
        return torch.nextafter(value, 2 * value) if value.is_floating_point() else value + 1

    x = torch.linspace(1, 9, 50)
    with Planted(kernel, wrong.corrupt(next_number), 0):
        path = dumped(tmp_path, lambda: step(x))
    calls = check(path)
    assert having("error", calls) == [culprit] and calls[culprit]["message"].startswith("1 of ")


def test_swapped_gradients_and_wrong_results_in_place_are_found(tmp_path):
    a, b = torch.randn(2, 5, 5, requires_grad=True)
    with Planted(aten.add_, wrong.corrupt(torch.neg)), Planted(aten.exp, wrong.corrupt(torch.neg)):
        path = dumped(tmp_path, lambda: ((a * b).add_(b).sum().backward(), torch.exp(b.detach(), out=torch.ones(5, 5))))
    first, second = sorted(path.rglob("Tensor.__mul__.0.backward.output.*"))
    held = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(held)
    assert having("error", check(path)) == ["Tensor.add_.0.forward", "Tensor.__mul__.0.backward", "Torch.exp.0.forward"]


def test_any_of_several_equal_elements_may_be_chosen(tmp_path):
    def last_of_equals(func, x, dim, *rest):
        values, places = func(x.flip(dim), dim, *rest)
        return values, x.shape[dim] - 1 - places

    x = torch.tensor([[1.0, 3, 3, 2], [5, 0, 5, 5]], requires_grad=True)
    with Planted(aten.max, last_of_equals):
        path = dumped(tmp_path / "tie", lambda: x.max(1)[0].sum().backward())
    calls = check(path, "--allow", "max")
    assert [call["status"] for call in calls.values()] == ["pass", "skipped"]
    with Planted(aten.max, lambda func, *args: (func(*args)[0], torch.tensor([3, 0]))):
        path = dumped(tmp_path / "other", lambda: x.max(1))
    assert having("error", check(path)) == ["Tensor.max.0.forward"]


def test_what_is_random_or_unwritten_is_skipped_and_says_so(tmp_path):
    x = torch.randn(1, 1, 4, 8, requires_grad=True)

    def step():
        (F.dropout(x) + F.scaled_dot_product_attention(x, x, x, dropout_p=0.1)).sum().backward()
        return torch.empty(3).uniform_(), F.dropout(x, training=False)

    path, state = dumped(tmp_path, step), torch.get_rng_state()
    calls = check(path)
    random = ["Functional.dropout.0", "Functional.scaled_dot_product_attention.0"]
    assert dict(unexplained(calls)) == {
        **{f"{name}.{direction}": RANDOM for name in random for direction in ("forward", "backward")},
        "Torch.empty.0.forward": UNWRITTEN,
        "Tensor.uniform_.0.forward": RANDOM,
    }
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("bits", "cut"), [(10, False), (10, True), (11, False)])
def test_tf32_and_hf32_are_told_from_half_precision(tmp_path, bits, cut):
    a, b = torch.rand(2, 64, 64)
    with Planted(aten.mm, wrong.short_operands(bits, cut)), Planted(aten.bmm, wrong.scaled(1.02)):
        path = dumped(tmp_path, lambda: (a @ b, torch.bmm(a[None], b[None])))
    strict, allowing = (check(path, "--allow", "__matmul__,bmm", *flag) for flag in ([], ["--tf32"]))
    assert [call["status"] for call in strict.values()] == ["warning", "error"]
    assert "--tf32" in strict["Tensor.__matmul__.0.forward"]["message"]
    assert [call["status"] for call in allowing.values()] == ["pass", "error"]
