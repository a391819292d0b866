"""From the debugger to the commands' verdicts, for faults that are no arithmetic."""

import json

import pytest
import torch
import torch.nn.functional as F
from typer.testing import CliRunner

from dumps_to_tb import load_dump
from dumps_to_tb.cli import app


@pytest.fixture
def dump(dumping, tmp_path):
    layer, x = torch.nn.Linear(8, 8), torch.randn(4, 8)

    def dump(name, job, task="statistics"):
        with dumping.step(task=task, dump_path=tmp_path / name):
            job(layer, x)
        return str(tmp_path / name)

    return dump


def verdict(*arguments):
    return json.loads(CliRunner().invoke(app, [*arguments, "--json"], catch_exceptions=False).stdout)


@pytest.mark.parametrize(
    ("task", "constant"),
    [("statistics", "nan"), ("statistics", "inf"), ("statistics", "-inf"), ("overflow_check", "nan")],
)
def test_a_constant_that_does_harm_is_blamed_where_it_was_put(dump, task, constant):
    (incident,) = verdict("report", dump("a", lambda f, x: f(x.masked_fill(x > 0, float(constant))), task))["incidents"]
    assert (incident["name"], incident["phase"]) == ("Tensor.masked_fill.0.forward", "forward")


def test_a_constant_that_is_meant_is_passed_over(dump):
    def job(f, x):
        return f(x.masked_fill(x > 1, torch.nan).nanmean(0) + x.masked_fill(x > 1, torch.inf).amin(0))

    assert verdict("report", dump("a", job))["incidents"] == []


def test_a_call_in_a_gradients_hook_is_of_the_backward(dump):
    def job(f, x):
        y = f(x)
        y.register_hook(lambda gradient: gradient / 0)
        y.sum().backward()

    (incident,) = verdict("report", dump("a", job))["incidents"]
    assert (incident["op"], incident["phase"]) == ("Tensor.__truediv__", "backward")


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        (lambda f, x: f(F.relu(f(x))), lambda f, x: f(F.gelu(f(x))), "Functional.relu.0.forward"),
        (lambda f, x: F.l1_loss(f(x), x), lambda f, x: F.mse_loss(f(x), x), "Functional.l1_loss.0.forward"),
        (lambda f, x: f(F.relu(f(x))).sum().backward(), lambda f, x: f(f(x).clamp_min(0)).sum().backward(), None),
        (
            lambda f, x: f(f(x).sigmoid()).sum().backward(),
            lambda f, x: f(torch.special.expit(f(x))).sum().backward(),
            None,
        ),
        (lambda f, x: (x.norm(), f(x)), lambda f, x: (x.mean(), f(x)), None),
    ],
    ids=["activation", "loss", "same values", "another name", "only logged"],
)
def test_another_api_in_the_same_place(dump, one, other, expected):
    first = verdict("compare", dump("a", one), dump("b", other))["first"]
    assert (first and first["name"]) == expected


def test_a_sparse_tensor_is_saved_so_that_it_can_be_read(dump):
    saved = load_dump(dump("a", lambda f, x: x.relu().to_sparse(), "tensor"))
    assert (
        saved.tensor("Tensor.to_sparse.0.forward", "output.0") == saved.tensor("Tensor.relu.0.forward", "output.0")
    ).all()
