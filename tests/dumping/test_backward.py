"""Backward entries hold the gradients that flow through that call alone."""

import pytest
import torch
import torch.nn.functional as F
from support.dumps import assert_value
from support.models import Lambda, mlp
from torch import nn
from torch.utils.flop_counter import FlopCounterMode


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("Functional.normalize", lambda x: F.normalize(x)),
        ("Functional.cross_entropy", lambda x: F.cross_entropy(x, torch.tensor([0, 1, 2]))),
        ("Torch.einsum", lambda x: torch.einsum("ij,kj->ik", x, x)),
        ("Torch.logsumexp", lambda x: torch.logsumexp(x, 1)),
        ("Tensor.mul_", lambda x: x.mul_(3)),
    ],
)
def test_an_apis_output_is_the_gradient_of_its_input(dumping, name, call):
    leaf = torch.randn(3, 4, requires_grad=True)
    upstream = torch.randn_like(call(leaf.clone()))
    (expected,) = torch.autograd.grad(call(leaf.clone()), leaf, upstream)
    with dumping.step():
        x = leaf.clone()
        other_use = (x + 5).sum()
        ((call(x) * upstream).sum() + other_use).backward()
    entry = dumping.files()[f"{name}.0.backward"]
    assert_value(entry["input"][0], upstream)
    (found,) = filter(None, entry["output"])
    assert_value(found, expected)


def test_a_modules_input_gradient_leaves_out_the_residual(dumping):
    branch = Lambda(lambda self, x, *, gate: self.fc(x) * x.sin() * gate, fc=nn.Linear(4, 4))
    model = Lambda(lambda self, x, gate: x + self.branch(x, gate=gate), branch=branch)
    x, gate = torch.randn(2, 3, 4, requires_grad=True), torch.randn(4, requires_grad=True)
    upstream = torch.randn(2, 3, 4)
    expected = torch.autograd.grad(branch(x, gate=gate), (x, gate), upstream)
    with dumping.step(model):
        model(x * 1, gate).backward(upstream)
    files = dumping.files()
    entry = files["Module.branch.Lambda.backward.0"]
    assert_value(entry["input"][0], upstream)
    for value, gradient in zip(entry["output"], expected, strict=True):
        assert_value(value, gradient)
    assert_value(files["Module.branch.fc.Linear.parameters_grad.0"]["weight"][0], branch.fc.weight.grad)
    order = list(files.data)
    assert order.index("Module.branch.fc.Linear.backward.0") < order.index("Module.branch.Lambda.backward.0")
    assert files.parents["Module.branch.fc.Linear.backward.0"] == "Module.branch.Lambda.backward.0"


@pytest.mark.parametrize("shape", [(5, 8), (2, 5, 8)])
def test_an_in_place_module_after_a_linear(dumping, shape):
    model = nn.Sequential(nn.Linear(8, 6), nn.ReLU(inplace=True), nn.Identity())
    x, upstream = torch.randn(shape, requires_grad=True), torch.randn(*shape[:-1], 6)
    between = upstream * (model[0](x) > 0)
    with dumping.step(model):
        model(x).backward(upstream)
    files = dumping.files()
    for name, arriving, leaving in [
        ("Module.2.Identity.backward.0", upstream, upstream),
        ("Module.1.ReLU.backward.0", upstream, between),
        ("Module.0.Linear.backward.0", between, x.grad),
    ]:
        assert_value(files[name]["input"][0], arriving)
        assert_value(files[name]["output"][0], leaving)
    assert_value(files["Functional.linear.0.backward"]["input"][0], between)


def test_calls_that_share_a_weight_under_autocast_each_show_their_own_gradient(dumping):
    layer, x = nn.Conv1d(2, 2, 1), torch.ones(1, 2, 4)
    with dumping.step(), torch.autocast("cpu", torch.bfloat16):
        (layer(x) + 10 * layer(x)).sum().backward()
    files = dumping.files()
    for number, each in enumerate([4, 40]):
        assert [one["Mean"] for one in files[f"Functional.conv1d.{number}.backward"]["output"] if one] == [each, each]


def test_an_unused_output_has_no_gradient(dumping):
    model = Lambda(lambda self, x: self.two(x)[1], two=Lambda(lambda self, x: (x.exp(), x.cos())))
    x = torch.randn(4, requires_grad=True)
    with dumping.step(model):
        model(x).sum().backward()
    entry = dumping.files()["Module.two.Lambda.backward.0"]
    assert entry["input"][0] is None
    assert_value(entry["output"][0], -x.sin())


def test_a_second_backward_through_one_graph_loses_neither(dumping):
    x = torch.randn(4, requires_grad=True)
    with dumping.step():
        y = torch.sin(x)
        y.backward(torch.full((4,), 1.0), retain_graph=True)
        y.backward(torch.full((4,), 2.0))
    files = dumping.files()
    assert [files[f"Torch.sin.{number}.backward"]["input"][0]["Max"] for number in (0, 1_000_000)] == [1, 2]


def test_the_python_code_of_a_custom_backward_is_seen(dumping):
    class Clip(torch.autograd.Function):
        @staticmethod
        def forward(_context, x):
            return x.clone()

        @staticmethod
        def backward(_context, gradient):
            return gradient.clamp(max=0.25)

    with dumping.step():
        Clip.apply(torch.ones(3, requires_grad=True)).sum().backward()
    entry = dumping.files()["Tensor.clamp.0.forward"]
    assert (entry["output"][0]["Max"], entry["is_recompute"]) == (0.25, False)


def test_a_users_dispatch_mode_adds_no_calls(dumping):
    with dumping.step(), FlopCounterMode(display=False):
        torch.ones(2, 2, requires_grad=True).mm(torch.ones(2, 2)).sum().backward()
    assert dumping.files().names("Aten") == []


def test_a_backward_after_stop_is_not_recorded_until_the_next_start(dumping):
    model, debugger = mlp(), dumping.debugger()
    debugger.start(model)
    losses = [model(torch.randn(5, 8)).sum() for _ in range(3)]
    debugger.stop()
    losses[0].backward()
    debugger.start()
    losses[1].backward()
    debugger.step()
    debugger.start()
    losses[2].backward()
    debugger.stop()
    assert dumping.files().names("ReLU.backward") == ["Module.1.ReLU.backward.1"]
    assert dumping.files(1).data == {}
