"""Each case is real torch code under the debugger, read as we record it and as msprobe would."""

import json
import math

import pytest
import torch
from records.written_dumps import Net, answer, as_msprobe_records, dump, entry_file, trained, transformer
from torch import nn
from torch.nn import functional

from monitor.diagnosis.origin import OriginFinder
from monitor.records.dump import Entry
from monitor.records.dump_reader import read_part

INF, LOWEST = math.inf, torch.finfo(torch.float32).min
ALLOWED = torch.ones(4, 4, dtype=torch.bool).tril()
OUTSIDE_MASK = torch.zeros(4, 4).masked_fill(~ALLOWED, -INF)


@pytest.fixture(params=["ours", "msprobe"])
def incidents(request, tmp_path):
    def of(code, model=None, **options):
        torch.manual_seed(0)
        scores = torch.randn(4, 4, requires_grad=True)
        path = dump(tmp_path / "dump", lambda step: code(scores), model, **options)
        return answer("report", as_msprobe_records(path) if request.param == "msprobe" else path)["incidents"]

    return of


def attend(scores):
    (scores.softmax(-1) @ torch.randn(4, 4, dtype=scores.dtype)).sum().backward()


def assigned(scores):
    masked = scores.clone()
    masked[~ALLOWED] = -INF
    return masked


def garbage(*shape):
    """Uninitialised as far as the dump can tell, and surely full of NaN."""
    buffer = torch.empty(*shape)
    buffer.numpy()[...] = math.nan
    return buffer


def partly_written(scores):
    cache = garbage(8, 4)
    cache[:4] = scores.detach()
    cache.view(-1)[16:20].copy_(scores.detach()[0])
    return cache.half()[:5] * 2


HARMLESS = {
    "masked_fill": lambda x: attend(x.masked_fill(~ALLOWED, -INF)),
    "triu of full": lambda x: attend((x + torch.full((4, 4), -INF).triu(1)) / 2),
    "fill_": lambda x: attend(x + torch.zeros(4, 4).fill_(-INF).triu_(1)),
    "new_full": lambda x: attend(x + x.new_full((4, 4), -INF).triu(1)),
    "where": lambda x: attend(torch.where(ALLOWED, x, torch.tensor(-INF))),
    "setitem": lambda x: attend(assigned(x)),
    "ones times -inf": lambda x: attend(x + (torch.ones(4, 4) * -INF).triu(1)),
    "lowest, cast": lambda x: attend(x.half() + torch.full((4, 4), LOWEST).triu(1).half()),
    "lowest, twice": lambda x: attend(x + ~ALLOWED * LOWEST + ~ALLOWED * LOWEST),
    "-1e9, cast": lambda x: attend(x.masked_fill(~ALLOWED, -1e9).half()),
    "from outside": lambda x: attend(x + OUTSIDE_MASK),
    "log of a mask": lambda x: attend(x + ALLOWED.float().log()),
    "log_softmax": lambda x: (x + OUTSIDE_MASK).log_softmax(-1)[:, 0].sum().backward(),
    "cross_entropy": lambda x: functional.cross_entropy(x + OUTSIDE_MASK, torch.zeros(4).long()).backward(),
    "+inf for a minimum": lambda x: (x.masked_fill(~ALLOWED, INF) + 1).min(-1).values.sum().backward(),
    "NaN for nanmean": lambda x: (x.detach().masked_fill(~ALLOWED, math.nan) * 2).nanmean(),
    "a norm that overflows": lambda x: (x * 1e37).abs().max(),
    "an infinite argument": lambda x: torch.linalg.vector_norm(x, INF).clamp(-INF, INF).backward(),
    "partly written": partly_written,
    "out=": lambda x: torch.add(x.detach(), 1, out=garbage(4, 4)) * 2,
    "initialised": lambda x: garbage(4).normal_() + garbage(4).zero_() + garbage(4).copy_(x[0]),
    "beta=0": lambda x: torch.baddbmm(garbage(1, 4, 4), x[None], x[None], beta=0),
}

FAULTS = {
    "a fully masked row": (lambda x: attend(x.masked_fill(~ALLOWED.tril(-1), -INF)), "Tensor.softmax.0.forward"),
    "log(0)": (lambda x: torch.log(x.relu()).mean().backward(), "Torch.log.0.forward"),
    "log(0) of probabilities": (lambda x: (x * 99).softmax(-1).log() * 2, "Tensor.log.0.forward"),
    "overflow": (lambda x: (x.half() * 1e3) @ (x.half() * 1e3), "Tensor.__matmul__.0.forward"),
    "overflow in a cast": (lambda x: (x.abs() * -1e6).half() + 1, "Tensor.half.0.forward"),
    "0 / 0": (lambda x: attend(x.relu() / x.relu()), "Tensor.__truediv__.0.forward"),
    "times NaN": (lambda x: x.sum() * math.nan, "Tensor.__mul__.0.forward"),
    "a loss times Inf": (lambda x: x.abs().sum() * INF, "Tensor.__mul__.0.forward"),
    "a mask times 0": (lambda x: attend(x + ~ALLOWED * -INF), "Tensor.__mul__.0.forward"),
    "a masked label": (
        lambda x: functional.cross_entropy(x + OUTSIDE_MASK, torch.ones(4).long()),
        "Functional.cross_entropy.0.forward",
    ),
    "after a mask": (lambda x: (x + OUTSIDE_MASK).softmax(-1).log().sum(), "Tensor.log.0.forward"),
    "into a buffer": (lambda x: torch.log(x.detach(), out=garbage(4, 4)), "Torch.log.0.forward"),
    "entropy of counts": (lambda x: torch.arange(4).float().log() * torch.arange(4), "Tensor.log.0.forward"),
    "sqrt at 0": (lambda x: torch.sqrt(x * ALLOWED * x).sum().backward(), "Torch.sqrt.0.backward"),
}


@pytest.mark.parametrize("case", HARMLESS)
def test_masks_and_unwritten_memory_are_passed_over(incidents, case):
    assert incidents(HARMLESS[case]) == []


@pytest.mark.parametrize("case", FAULTS)
def test_the_call_that_makes_the_bad_value_is_named(incidents, case):
    code, name = FAULTS[case]
    (found,) = incidents(code)
    assert (found["name"], found["phase"], found["op"]) == (name, name.rpartition(".")[2], name.rsplit(".", 2)[0])
    assert found["source"].startswith(f"{__file__}:") and found["evidence"]["cause"] == "call"


class Kernel(torch.autograd.Function):
    """Computes where no dump sees it."""

    @staticmethod
    def forward(context, hidden):
        return torch.from_numpy(hidden.detach().numpy() * math.nan)


class Fused(nn.Module):
    def forward(self, hidden):
        return Kernel.apply(hidden) * 2


class Logarithm(nn.Module):
    def forward(self, hidden):
        return hidden.relu().log()


@pytest.mark.parametrize(
    ("inner", "level", "name"),
    [
        (Logarithm, "mix", "Tensor.log.0.forward"),
        (Logarithm, "L0", "Module.between.0.Logarithm.forward.0"),
        (Fused, "mix", "Module.between.0.Fused.forward.0"),
        (Fused, "L0", "Module.between.0.Fused.forward.0"),
    ],
)
def test_a_module_is_blamed_only_where_no_call_in_it_is(incidents, inner, level, name):
    model = Net(nn.Sequential(inner()))
    (found,) = incidents(lambda _: model.loss(), model, level=level)
    assert (found["name"], found["evidence"]["module"]) == (name, "between.0")


@pytest.mark.parametrize("level", ["L0", "L1", "mix"])
@pytest.mark.parametrize("value", [math.nan, INF, -INF])
@pytest.mark.parametrize("cause", ["input", "weight"])
def test_a_value_that_no_call_made_is_said_to_arrive(incidents, cause, value, level):
    model = Net()
    (model.batch if cause == "input" else model.fc1.weight.data)[0, 0] = value
    (found,) = incidents(lambda _: model.loss().backward(), model, level=level)
    assert found["name"] == ("Module.fc1.Linear.forward.0" if level == "L0" else "Functional.linear.0.forward")
    assert found["evidence"]["cause"] == cause and "arrived" in found["message"]
    assert found["phase"] == ("data" if cause == "input" else "forward")


def test_every_origin_is_returned_and_no_consequence(tmp_path):
    model = Net(nn.Sequential(Logarithm()))

    def run(step):
        for _ in range(2):
            model.loss().backward()
        torch.zeros(3, requires_grad=True).sqrt().sum().backward()

    finder = OriginFinder()
    entries = read_part(entry_file(dump(tmp_path / "dump", run, model, level="mix"))).entries
    assert [(one.entry.name, one.slot, one.phase) for one in map(finder.observe, entries) if one] == [
        ("Tensor.log.0.forward", "output.0", "forward"),
        ("Tensor.log.1.forward", "output.0", "forward"),
        ("Tensor.sqrt.0.backward", "output.0", "backward"),
    ]


def test_a_receive_buffer_counts_only_once_it_is_filled():
    def cause(api, before, after):
        def tensors(values):
            return [
                {"type": "torch.Tensor", "dtype": "torch.float32", "shape": [2], "Max": v, "Min": v} for v in values
            ]

        finder = OriginFinder()
        entry = Entry(f"Distributed.{api}.0.forward", {"input_args": tensors(before), "output": tensors(after)})
        assert finder.observe(entry) is None
        return finder.first and finder.first.cause

    assert cause("all_gather_into_tensor", [math.nan, 1], [1, 1]) is cause("irecv", [INF], [INF]) is None
    assert cause("all_gather_into_tensor", [INF, 1], [math.nan, 1]) == cause("all_reduce", [1], [INF]) == "rank"
    assert cause("all_reduce", [math.nan], [math.nan]) == "input"


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "t5"])
def test_real_models_are_healthy(tmp_path, name, attention):
    model = transformer(name, attention)
    path = trained(tmp_path / "dump", model, level="mix", autocast=attention == "eager")
    assert len(json.loads(entry_file(path).read_text())["data"]) > 150
    assert answer("report", path)["incidents"] == answer("report", as_msprobe_records(path))["incidents"] == []
