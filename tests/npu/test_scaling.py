"""torch_npu's GradScaler, in INF_NAN mode and in saturation mode."""

import pytest
import torch
import torch.nn.functional as F
from support import oracle
from support.models import Lambda
from torch import nn

pytestmark = pytest.mark.slow
both_modes = pytest.mark.parametrize("saturates", [False, True], ids=["INF_NAN", "saturation"])
SCALE, STEPS = 2.0**18, 5


def train(torch_npu, saturates, start=None):
    """The gradient passes through float16, where it is half the scale: too much in the first two steps."""

    def forward(self, x, mask):
        heads = self.first(x)[None, None]
        return self.last(F.scaled_dot_product_attention(heads, heads, heads, mask)).half().float()

    torch.manual_seed(0)
    model = Lambda(forward, first=nn.Linear(4, 6), last=nn.Linear(6, 1)).to("npu")
    batches, mask = torch.randn(STEPS, 2, 2, 4).to("npu"), torch.tensor([[0, -3e38], [0, 0]]).to("npu")
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch_npu.npu.amp.GradScaler(SCALE)
    torch_npu.chip.reset(saturates)
    if start:
        start(model, optimizer, scaler=scaler)
    gradients = []
    for micro_batches in batches:
        optimizer.zero_grad()
        for inputs in micro_batches:  # the second forward comes after the scaler has cleared the register
            scaler.scale(model(inputs, mask).mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        gradients.append(oracle.gradients(model))
    waits = list(torch_npu.chip.waits)
    return {name: weight.cpu() for name, weight in oracle.weights(model).items()}, gradients, waits


def scalar(run, name):
    return run.stats("scalars", names=name).value.tolist()


@both_modes
def test_the_scale_is_divided_out_and_skips_are_counted(torch_npu, recording, saturates):
    plain, _, own_waits = train(torch_npu, saturates)
    weights, gradients, waits = train(
        torch_npu, saturates, lambda *parts, scaler: recording.start(*parts, {"feature_interval": 3}, scaler=scaler)
    )
    torch.testing.assert_close(weights, plain, rtol=0, atol=0)
    assert waits == own_waits
    run = recording.finish(gaps=int(saturates))
    assert scalar(run, "skipped") == [1, 1, 0, 0, 0]
    assert scalar(run, "loss_scale") == [SCALE, SCALE / 2, SCALE / 4, SCALE / 4, SCALE / 4]
    assert scalar(run, "overflow") == ([1, 1, 0, 0, 0] if saturates else [])
    assert all("saturation mode" in gap["reason"] for gap in recording.gaps())
    for step in (2, 3, 4):
        oracle.assert_table(run.stats("grad_reduced"), gradients[step], step=step)
    assert not run.incidents


def test_a_scaler_that_was_not_passed_is_noticed(torch_npu, recording, caplog):
    _, gradients, _ = train(torch_npu, False, lambda *parts, scaler: recording.start(*parts))
    rows = recording.finish().stats("grad_reduced")
    assert "given no scaler=" in caplog.text
    oracle.assert_table(rows, gradients[-1], step=rows.step.max())


def test_an_optimizer_is_skipped_for_the_overflow_of_another(torch_npu, recording):
    model = Lambda(lambda self, x: self.sound(x) + self.spoilt(x / 0), sound=nn.Linear(2, 1), spoilt=nn.Linear(2, 1))
    optimizers = [torch.optim.SGD(part.parameters(), 0.1) for part in model.to("npu").children()]
    scaler = torch_npu.npu.amp.GradScaler()
    recording.start(model, optimizers, scaler=scaler)
    scaler.scale(model(torch.ones(2, device="npu")).sum()).backward()
    for action in (scaler.unscale_, scaler.step):
        for optimizer in optimizers:
            action(optimizer)
    run = recording.finish()
    assert scalar(run, "skipped") == [1] and not run.stats("update")["norm"].any()


def test_an_activation_that_saturates_is_named(torch_npu, recording):
    factor = torch.ones((), device="npu")
    model = nn.Sequential(nn.Linear(4, 4), Lambda(lambda self, x: (x * factor).half()), Lambda(lambda _, x: x.tanh()))
    optimizer, inputs = torch.optim.SGD(model.to("npu").parameters(), 0.01), torch.randn(8, 4).to("npu")
    torch_npu.chip.reset(saturates=True)
    recording.start(model, optimizer)
    for step in range(3):
        factor.fill_(1e6 if step == 2 else 1)
        optimizer.zero_grad()
        model(inputs).mean().backward()
        optimizer.step()
    run = recording.finish(gaps=1)
    assert scalar(run, "overflow") == [0, 0, 1]
    assert [(incident.rule, incident.name) for incident in run.incidents] == [("overflow_risk", "1")]
