"""The default monitor on a simulated NPU."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from support import oracle
from support.models import Lambda
from torch import nn

from monitor.pytorch.measure import portable

pytestmark = pytest.mark.slow
STEPS = 3


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(12, 3), nn.Parameter(torch.randn(3, 12, 4) / 4)

    def forward(self, x):
        return ((x @ self.experts) * self.router(x).softmax(-1).T[..., None]).sum(0)


def network():
    """Some rows of the embedding are never used, so that both of Adam's moments have zeros."""
    torch.manual_seed(0)
    layers = nn.Embedding(20, 8), nn.Linear(8, 12, bias=False), nn.BatchNorm1d(12), nn.Tanh(), Mixture()
    return nn.Sequential(*layers).to("npu")


def copies(tensors):
    return {name: tensor.detach().clone() for name, tensor in tensors}


def train(chip, model, optimizer, monitor=None):
    """Returns, by kind and step, what the monitor must record. The device is a step behind the host."""
    batches = torch.randint(15, (STEPS, 16), generator=torch.Generator().manual_seed(1)).to("npu")
    seen, named = defaultdict(list), dict(model.named_parameters())
    chip.waits.clear()
    for tokens in batches:
        optimizer.zero_grad()
        output = model(tokens)
        output.retain_grad()
        loss = output.square().mean()
        chip.catch_up()
        loss.backward()
        seen["grad_reduced"].append(copies((name, p.grad) for name, p in named.items()))
        seen["param_origin"].append(copies(named.items()))
        optimizer.step()
        if monitor:
            monitor.log(loss=loss)
        seen["param_updated"].append(copies(named.items()))
        seen["buffer"].append(copies(model.named_buffers()))
        for key in ("exp_avg", "exp_avg_sq"):
            seen[key].append(copies((name, optimizer.state[p][key]) for name, p in named.items()))
        seen["ends"].append(copies({"output": output, "gradient": output.grad, "loss": loss}.items()))
    seen["waits"] = list(chip.waits)
    return seen


def on_host(seen):
    return {kind: [{n: t.cpu() for n, t in step.items()} for step in seen[kind]] for kind in seen if kind != "waits"}


def test_the_simulator_counts_waits_and_refuses_float64(torch_npu):
    values = torch.ones(3, device="npu")
    late = values.to("cpu", non_blocking=True)
    assert type(values) is torch.Tensor and not torch_npu.chip.waits and late.tolist() != [1, 1, 1]
    for wait in (values.sum().item, values.cpu, values.nonzero, lambda: torch.ones(1).to("npu", non_blocking=True)):
        torch_npu.chip.waits.clear()
        wait()
        assert torch_npu.chip.waits
    assert late.tolist() == [1, 1, 1]
    for widen in (values.double, lambda: values.sum(dtype=torch.float64)):
        with pytest.raises(TypeError, match="no float64"):
            widen()


@pytest.mark.parametrize("is_fused", [False, True], ids=["Adam", "NpuFusedAdam"])
def test_true_numbers_the_same_bits_and_no_wait(torch_npu, recording, is_fused):
    make = torch_npu.optim.NpuFusedAdam if is_fused else torch.optim.Adam
    model = network()
    plain = on_host(train(torch_npu.chip, model, make(model.parameters(), 0.01)))
    model = network()
    optimizer = make(model.parameters(), 0.01)
    monitor = recording.start(model, optimizer, {"feature_interval": 2})
    seen = train(torch_npu.chip, model, optimizer, monitor)
    assert seen["waits"] == []
    seen, run = on_host(seen), recording.finish()
    torch.testing.assert_close(seen, plain, rtol=0, atol=0)
    assert not run.incidents and "grad_carried" not in run.kinds

    for step in range(STEPS):
        for kind in ("grad_reduced", "param_origin", "param_updated", "exp_avg", "exp_avg_sq", "buffer"):
            oracle.assert_table(run.stats(kind), seen[kind][step], step=step)
        before, after, ends = seen["param_origin"][step], seen["param_updated"][step], seen["ends"][step]
        oracle.assert_table(run.stats("grad_unreduced"), seen["grad_reduced"][step], step=step)
        oracle.assert_table(run.stats("update"), {name: after[name] - before[name] for name in after}, step=step)
        oracle.assert_describes(oracle.one_row(run.stats("actv"), ".output", step=step), ends["output"])
        oracle.assert_describes(oracle.one_row(run.stats("actv_grad"), ".output", step=step), ends["gradient"])
        assert oracle.one_row(run.stats("scalars"), "loss", step=step).value == pytest.approx(ends["loss"].item(), 1e-5)

    name, weight = "1.weight", oracle.as_float64(seen["param_origin"][2]["1.weight"])
    largest = oracle.one_row(run.stats("linear_hook"), "1", step=2).kernel_norm
    assert largest == pytest.approx(np.linalg.norm(weight, 2), rel=0.01)
    histogram = oracle.one_row(run.histograms("param_origin"), name, step=2)
    assert histogram.counts.tolist() == np.histogram(weight, histogram.edges)[0].tolist()
    first, second = seen["exp_avg"][2][name].double() / (1 - 0.9**3), seen["exp_avg_sq"][2][name] / (1 - 0.999**3)
    oracle.assert_describes(oracle.one_row(run.stats("adam_ratio"), name, step=2), first / second.sqrt())
    agreement = ((seen["grad_reduced"][2][name].sign() * seen["exp_avg"][1][name].sign()).mean() + 1) / 2
    assert oracle.one_row(run.stats("other"), name, step=2)["mean"] == pytest.approx(float(agreement), 1e-5)
    assert run.stats("expert_load", steps=2).tokens.sum() == 16


def test_a_sampled_update_waits_for_nothing(torch_npu, recording):
    model = nn.Linear(300, 300, bias=False).to("npu")
    optimizer, inputs = torch.optim.SGD(model.parameters(), 0.1), torch.randn(4, 300).to("npu")
    recording.start(model, optimizer)
    torch_npu.chip.waits.clear()
    model(inputs).square().mean().backward()
    optimizer.step()
    assert torch_npu.chip.waits == []
    row = oracle.one_row(recording.finish().stats("update"), "weight")
    assert row["norm"] == pytest.approx(0.1 * oracle.summary(model.weight.grad)["norm"], rel=0.1)


def test_only_checked_operators_run_and_none_overflows(torch_npu, recording):
    chip, routers = torch_npu.chip, {f"moe_router_{what}_hook": ["0:4.router"] for what in ("weight", "logit")}
    chip.reset(saturates=True)
    model = network()
    train(chip, model, torch.optim.Adam(model.parameters()))
    of_training = chip.operators.copy()
    chip.reset(saturates=True)
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    assert train(chip, model, optimizer, recording.start(model, optimizer, {"l2_targets": routers}))["waits"] == []
    assert not chip.overflowed
    ours = {re.split(r"::|\.", name)[1].strip("_") for name in chip.operators - of_training}
    page = (Path(__file__).parents[2] / "docs" / "npu.md").read_text(encoding="utf-8")
    checked = {name.strip("_") for name in re.search(r"```text\n(.*?)```", page, re.DOTALL)[1].split()}
    assert "amax" in ours and ours - checked == set()
    assert not recording.finish(gaps=1).stats("moe_router_logit_hook").empty


@pytest.mark.parametrize("piece", [portable.PIECE, 300], ids=["whole", "in pieces"])
def test_extreme_values_are_read_without_an_overflow(torch_npu, recording, monkeypatch, piece):
    monkeypatch.setattr(portable, "PIECE", piece)
    values = torch.randn(1000)
    masks = [torch.where(values > 0, 0, torch.finfo(dtype).min).to(dtype) for dtype in (torch.float32, torch.bfloat16)]
    tensors = [*masks, values * 1e30, values * 1e-30, values * 0, (values * 1e4).half(), values > 0, values.long()]
    on_device = [tensor.to("npu") for tensor in tensors]
    model = Lambda(lambda self, *inputs: None, weight=nn.Parameter(torch.ones(1))).to("npu")
    torch_npu.chip.reset(saturates=True)
    monitor = recording.start(model)
    model(*on_device)
    monitor.step()
    assert not torch_npu.chip.overflowed and not torch_npu.chip.waits
    oracle.assert_table(recording.finish().stats("actv"), {f".input_{at}": one for at, one in enumerate(tensors)})


def test_the_module_that_makes_a_nan_is_named_without_a_wait(torch_npu, recording):
    offset = torch.full((), 9.0, device="npu")
    model = nn.Sequential(nn.Linear(4, 4), Lambda(lambda self, x: (x + offset).sqrt()), nn.Linear(4, 1)).to("npu")
    optimizer, inputs = torch.optim.SGD(model.parameters(), 0.01), torch.randn(8, 4).to("npu")
    recording.start(model, optimizer)
    torch_npu.chip.waits.clear()
    for step in range(4):
        offset.fill_(9 if step < 2 else -9)
        optimizer.zero_grad()
        model(inputs).mean().backward()
        optimizer.step()
        torch_npu.chip.catch_up()
    assert torch_npu.chip.waits == []
    (incident,) = recording.finish().incidents
    assert (incident.rule, incident.step, incident.phase, incident.name) == ("non_finite", 2, "forward", "1")


@pytest.mark.parametrize("bad_step", [0, 2])
def test_a_fused_optimizer_is_skipped(torch_npu, recording, bad_step):
    def run(steps, config):
        torch.manual_seed(0)
        model, batches = nn.Linear(4, 2).to("npu"), torch.randn(4, 8, 4)
        batches[bad_step] = torch.nan
        optimizer = torch_npu.optim.NpuFusedAdam(model.parameters(), 0.1)
        if config:
            recording.start(model, optimizer, config)
        for step in steps:
            optimizer.zero_grad()
            model(batches[step].to("npu")).square().mean().backward()
            optimizer.step()
        return model.weight.cpu(), optimizer.state[model.weight]["step"], set(vars(optimizer))

    skipped, never_seen = run(range(4), {"skip_on": ["non_finite"]}), run(sorted({0, 1, 2, 3} - {bad_step}), None)
    assert torch.equal(skipped[0], never_seen[0]) and skipped[1:] == never_seen[1:]
    assert recording.finish().stats("scalars", names="skipped").step.tolist() == [bad_step]
