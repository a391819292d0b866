"""From the monitor's incident to the call and its line."""

import itertools
import linecache
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.dumps import Files
from support.models import Lambda, gpt2, mlp, sgd
from torch import nn
from torch.utils.checkpoint import checkpoint

from monitor import TrainerMon


class Faulty(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.armed = fault, False
        self.exponent = nn.Parameter(torch.ones(()))

    def forward(self, x):
        x = x * self.exponent
        return self.fault(self, x) if self.armed else x


def log_of_negative(_, x):
    shifted = x - 100
    return torch.log(shifted)  # here


def in_place(_, x):
    return x.sub_(100).sqrt_()  # here


def half_overflow(_, x):
    return (x * 1e9).to(torch.float16).float()  # here


def log_of_zero(_, x):
    return torch.log(x.abs() * 0)  # here


def after_dropout(_, x):
    return x / F.dropout(torch.ones_like(x), 0.3)  # here


def masked_row(_, x):
    scores = x.masked_fill(torch.ones_like(x, dtype=torch.bool), -torch.inf)
    return scores.softmax(-1)  # here


def after_a_harmless_one(_, x):
    x = torch.nan_to_num(torch.acos(x + 5))
    return torch.rsqrt(x - 1)  # here


def root_at_zero(_, x):
    return x + torch.sqrt(x - x.detach())  # here


def unused_branch(_, x):
    roots = torch.sqrt(x)  # here
    return torch.where(x > 0, roots, 0)


def weight_gradient_only(self, x):
    return x + torch.pow(-x.detach().abs(), self.exponent.round() + self.exponent - self.exponent.detach())  # here


def planted(_, x):
    x[0, 0] = torch.nan  # here
    return x


def planted_infinity(_, x):
    return x.masked_fill(x > 0, torch.inf)  # here


def by_chance(_, x):
    chosen = random.random() + np.random.rand()
    CHANCES.append(chosen)
    return x / float(chosen != CHANCES[0])  # here


CHANCES = []


class Inverse(torch.autograd.Function):
    @staticmethod
    def forward(_context, x):
        return x.clone()

    @staticmethod
    def backward(_context, gradient):
        return gradient / 0  # here


FAULTS = [
    (log_of_negative, "forward", "Torch.log"),
    (in_place, "forward", "Tensor.sqrt_"),
    (half_overflow, "forward", "Tensor.to"),
    (log_of_zero, "forward", "Torch.log"),
    (after_dropout, "forward", "Tensor.__truediv__"),
    (masked_row, "forward", "Tensor.softmax"),
    (after_a_harmless_one, "forward", "Torch.rsqrt"),
    (planted, "forward", "Tensor.__setitem__"),
    (planted_infinity, "forward", "Tensor.masked_fill"),
    (by_chance, "forward", "Tensor.__truediv__"),
    (root_at_zero, "backward", "Torch.sqrt"),
    (unused_branch, "backward", "Torch.sqrt"),
    (weight_gradient_only, "backward", "Torch.pow"),
    (lambda _, x: Inverse.apply(x), "backward", "Tensor.__truediv__"),
]


def build(fault, wrap=lambda inner, x: inner(x)):
    faulty = Faulty(fault)
    block = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), faulty, nn.Linear(8, 8))
    return Lambda(
        lambda self, x: self.head(wrap(self.block, self.stem(x))), stem=nn.Linear(8, 8), block=block, head=mlp()
    )


def train(model, optimizer, bad_steps=(2,), steps=4, loss=lambda output: output.square().mean(), skip=False):
    for step in range(steps):
        for module in model.modules():
            if isinstance(module, Faulty):
                module.armed = step in bad_steps
        optimizer.zero_grad()
        loss(model(torch.randn(6, 8))).backward()
        if skip:
            for parameter in model.parameters():
                parameter.grad.nan_to_num_(0, 0, 0)
        optimizer.step()


def only_incident(recording, model, config=None, **options):
    optimizer = sgd(model, 0.01)
    recording.start(model, optimizer, config)
    train(model, optimizer, **options)
    (incident,) = [incident for incident in recording.finish().incidents if incident.severity == "error"]
    return incident


def assert_names_the_line(incident, op):
    assert incident.op == op, incident.evidence
    path, line = incident.source.rsplit(":", 1)
    assert path == __file__
    assert linecache.getline(path, int(line)).endswith("# here\n")


@pytest.mark.parametrize(("fault", "phase", "op"), FAULTS, ids=lambda value: getattr(value, "__name__", ""))
def test_the_incident_names_the_call_and_its_line(recording, fault, phase, op, caplog):
    incident = only_incident(recording, build(fault))
    assert (incident.step, incident.phase) == (2, phase)
    assert_names_the_line(incident, op)
    assert incident.source in caplog.text
    assert not list(recording.directory.glob("*/dumps/following"))


@pytest.mark.parametrize("fault", [log_of_negative, root_at_zero])
@pytest.mark.parametrize("reentrant", [True, False])
def test_inside_a_checkpoint(recording, fault, reentrant):
    model = build(fault, lambda inner, x: checkpoint(inner, x, use_reentrant=reentrant))
    assert only_incident(recording, model).source.startswith(__file__)


@pytest.mark.parametrize(("fault", "op"), [(log_of_negative, "Torch.log"), (root_at_zero, "Torch.sqrt")])
@pytest.mark.parametrize(
    "config", [{"wg_distribution": True}, {"targets": ["stem", "head.0"]}, {"format": "api"}], ids=str
)
def test_with_little_recorded(recording, fault, op, config):
    model = build(fault)
    optimizer = sgd(model)
    monitor = recording.start(model, optimizer, config)
    train(model, optimizer)
    assert_names_the_line(monitor.incidents[0], op)


@pytest.mark.parametrize(("fault", "op"), [(log_of_negative, "Torch.log"), (root_at_zero, "Torch.sqrt")])
def test_in_a_real_model_with_a_cache_accumulation_and_autocast(recording, fault, op):
    model = gpt2("eager")
    faulty, attention = Faulty(fault), model.transformer.h[1].attn
    attention.c_proj = nn.Sequential(faulty, attention.c_proj)
    optimizer, tokens = sgd(model, 1e-3), torch.randint(64, (2, 8))
    recording.start(model, optimizer)
    for step in range(3):
        for micro_step in range(3):
            faulty.armed = (step, micro_step) == (1, 1)
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(tokens, labels=tokens).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    (incident,) = recording.finish().incidents
    assert_names_the_line(incident, op)


@pytest.mark.parametrize(("fault", "op"), [(log_of_negative, "Torch.log"), (root_at_zero, "Torch.sqrt")])
def test_on_the_path_of_a_device(recording, device_path, fault, op):
    assert_names_the_line(only_incident(recording, build(fault), {"replay": True}), op)


def test_after_evaluation_that_kept_gradients_on(recording):
    model = build(root_at_zero)
    optimizer = sgd(model)
    monitor = recording.start(model, optimizer)
    model.eval()
    for _ in range(100):
        model(torch.randn(6, 8))
    train(model.train(), optimizer, bad_steps=[0], steps=1)
    assert_names_the_line(monitor.incidents[0], "Torch.sqrt")


class Counting(nn.Module):
    def __init__(self, fault, in_buffer):
        super().__init__()
        self.fault = fault
        if in_buffer:
            self.register_buffer("calls", torch.zeros(()))
        else:
            self.calls = 0

    def forward(self, x):
        self.calls += 1
        return self.fault(self, x) if self.calls == 3 else x


@pytest.mark.parametrize(("fault", "op"), [(log_of_negative, "Torch.log"), (root_at_zero, "Torch.sqrt")])
@pytest.mark.parametrize("in_buffer", [False, True])
def test_a_module_that_counts_its_calls(recording, fault, op, in_buffer):
    model = nn.Sequential(nn.Linear(8, 8), Counting(fault, in_buffer), nn.Linear(8, 2))
    assert_names_the_line(only_incident(recording, model), op)
    assert model[1].calls == 4


def test_a_harmless_nan_is_not_taken_for_a_fault_that_stayed_away(recording):
    class Both(Counting):
        def forward(self, x):
            return super().forward(x + torch.nan_to_num(torch.zeros(8) / 0))

    model = nn.Sequential(nn.Linear(8, 8), Both(log_of_negative, in_buffer=False))
    assert_names_the_line(only_incident(recording, model), "Torch.log")


def test_a_hook_on_a_weights_gradient(recording):
    model = build(lambda _, x: x)
    model.stem.weight.register_hook(lambda gradient: gradient / (not model.block[3].armed))  # here
    assert_names_the_line(only_incident(recording, model), "Tensor.__truediv__")


def test_tensors_whose_memory_was_freed_are_never_touched(recording, dumping):
    """Sharding and offloading leave such tensors in arguments, buffers and attributes."""

    def freed():
        tensor = torch.ones(8)[2:]
        tensor.untyped_storage().resize_(0)
        return tensor

    inner = Lambda(lambda self, x, spare: (spare.detach(), self.faulty.forward(x))[1], faulty=Faulty(log_of_negative))
    inner.register_buffer("offloaded", freed())
    inner.plain = freed()
    model = Lambda(lambda self, x, spare: self.inner(x, spare), inner=inner)
    model.register_forward_pre_hook(lambda _, args: (*args, freed()))
    optimizer = sgd(model)
    monitor = recording.start(model, optimizer)
    with dumping.step(model, "tensor", options={"summary_mode": "md5"}):
        train(model, optimizer)
    monitor.flush()
    assert_names_the_line(monitor.incidents[0], "Torch.log")
    assert torch.load(monitor.incidents[0].evidence["replay"]["module"], weights_only=True)["args"][1] is None
    assert dumping.files()["Module.inner.Lambda.forward.0"]["input_args"][1]["Max"] is None


def test_a_fault_that_changes_the_batch_in_place(recording):
    model = nn.Sequential(Counting(in_place, in_buffer=False), nn.Linear(8, 2))
    assert_names_the_line(only_incident(recording, model), "Tensor.sqrt_")


def test_the_replayed_gradient_is_the_real_one_where_the_loss_is_an_output_too(recording):
    arrived = []

    def fault(_, x):
        roots = torch.sqrt(x - x.detach())
        roots.register_hook(arrived.append)
        return x + roots

    def forward(self, x):
        logits = self.faulty(self.fc(x))
        return logits.square().mean(), logits

    model = Lambda(forward, fc=nn.Linear(8, 8), faulty=Faulty(fault))
    replay = only_incident(recording, model, loss=lambda outputs: outputs[0] + outputs[1].sum()).evidence["replay"]
    assert torch.equal(torch.load(replay["call"], weights_only=True)["grad_outputs"][0], arrived[0])


def test_a_hook_of_the_users_that_makes_it(recording):
    model = build(lambda _, x: x)

    def hook(module, _args, output):
        return output * 0 / 0 if module.armed else output  # here

    model.block[3].register_forward_hook(hook)
    assert_names_the_line(only_incident(recording, model), "Tensor.__truediv__")


def test_the_saved_files_reproduce_a_forward_fault(recording):
    model = build(in_place)
    replay = only_incident(recording, model).evidence["replay"]
    call, module = (torch.load(replay[key], weights_only=True) for key in ("call", "module"))
    assert call["args"][0].isfinite().all()
    assert call["args"][0].detach().sqrt_().isnan().all()
    fresh = build(in_place).get_submodule(module["module"])
    fresh.load_state_dict(module["state_dict"])
    fresh.armed = True
    assert module["module"] == "block.3"
    assert fresh(*module["args"], **module["kwargs"]).isnan().all()
    assert replay["entry"] in Files(Path(replay["dump"]).parents[1], 2).data


def test_the_saved_files_reproduce_a_backward_fault(recording):
    call = torch.load(only_incident(recording, build(root_at_zero)).evidence["replay"]["call"], weights_only=True)
    torch.sqrt(*call["args"]).backward(*call["grad_outputs"])
    assert call["grad_outputs"][0].isfinite().all()
    assert call["args"][0].grad.isinf().any()


class Stateful(nn.Module):
    """Changes all that a forward can change."""

    def __init__(self, fault):
        super().__init__()
        self.faulty, self.table = Faulty(fault), nn.Embedding(4, 8, max_norm=0.5)
        self.norm, self.generator = nn.BatchNorm1d(8), torch.Generator().manual_seed(3)
        self.calls, self.history, self.ticks = 0, [], torch.zeros(())
        self.others = SimpleNamespace(numpy=np.random.default_rng(0), python=random.Random(0), count=itertools.count())
        seen = 0

        def hook(_module, _args, output):
            nonlocal seen
            seen += 1
            return output * (1 + seen / 100)

        self.norm.register_forward_hook(hook)

    def forward(self, x):
        self.calls += 1
        self.ticks += 1
        self.history.append(random.random() + np.random.rand())
        self.history.append((self.others.numpy.random(), self.others.python.random(), next(self.others.count)))
        self.table.weight.data.mul_(1.5)
        x = self.norm(x) + self.table.weight[0] + self.table(torch.tensor(1)) + torch.rand(8, generator=self.generator)
        x = F.dropout(x, 0.1)
        return self.faulty.forward(x)


@pytest.mark.parametrize("fault", [log_of_negative, root_at_zero])
def test_a_replay_leaves_no_trace(tmp_path, fault):
    def run(monitored):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        stateful = Stateful(fault)
        model = nn.Sequential(nn.Linear(8, 8), stateful, nn.Linear(8, 2))
        optimizer = sgd(model)
        monitor = monitored and TrainerMon({"output_dir": tmp_path}).monitor(model, optimizer)
        train(model, optimizer, skip=True, steps=5)
        if monitor:
            assert monitor.incidents[0].source
            monitor.close()
        gradients = [parameter.grad for parameter in model.parameters()]
        tensors = [*model.state_dict().values(), *gradients, stateful.ticks, stateful.generator.get_state()]
        return [tensor.numpy().tobytes() for tensor in (*tensors, torch.get_rng_state())], stateful.history

    assert run(monitored=True) == run(monitored=False)


GLOBALS = SimpleNamespace()


@pytest.mark.parametrize("use", ["write", "gradient"])
def test_a_replay_stops_before_it_touches_what_is_not_the_models(recording, use):
    counter = GLOBALS.counter = torch.zeros(())
    GLOBALS.weight = torch.ones(8, requires_grad=True)

    def forward(self, x):
        if use == "write":
            GLOBALS.counter.add_(1)
        return self.faulty(self.fc(x) * (GLOBALS.weight if use == "gradient" else 1))

    GLOBALS.weight.register_hook(lambda gradient: counter.add_(1) * 0 + gradient)
    incident = only_incident(recording, Lambda(forward, fc=nn.Linear(8, 8), faulty=Faulty(root_at_zero)))
    assert counter == 4
    assert incident.source is None
    assert ("would write" if use == "write" else "neither its own") in incident.evidence["replay"]["failed"]


def test_replays_are_few_and_healthy_masks_cause_none(recording):
    calls = GLOBALS.calls = []

    def attend(self, x):
        GLOBALS.calls.append(1)
        return self.faulty(self.mask(x).softmax(-1))

    mask = Lambda(lambda self, x: x.masked_fill(torch.eye(6, 8, dtype=torch.bool), -torch.inf))
    model = nn.Sequential(nn.Linear(8, 8), Lambda(attend, mask=mask, faulty=Faulty(root_at_zero)))
    optimizer = sgd(model, 1e-4)
    recording.start(model, optimizer)
    train(model, optimizer, bad_steps=(), steps=5)
    assert len(calls) == 5
    train(model, optimizer, bad_steps=range(0, 20, 3), steps=20, skip=True)
    assert len(calls) == 5 + 20 + 3


def test_a_loss_outside_the_model_is_found_in_the_following_steps(recording):
    steps = iter(range(100))

    def loss(output):
        return torch.sqrt(output.square().sum() * (next(steps) < 2))  # here

    incident = only_incident(recording, mlp(), loss=loss, steps=7, skip=True)
    assert (incident.step, incident.phase) == (2, "loss")
    assert_names_the_line(incident, "Torch.sqrt")
    (following,) = recording.directory.glob("*/dumps/following")
    assert sorted(path.name for path in following.iterdir()) == ["step3", "step4"]
    assert "Torch.sqrt.0.backward" in Files(following, 3).data
    assert not torch._C._len_torch_function_stack()
    assert not nn.modules.module._has_any_global_hook()


def test_compiled_parts_are_never_dumped_eagerly(recording):
    runs = []

    def backend(graph, _inputs):
        runs.append("compiled")
        return lambda *args: (runs.append("ran"), graph(*args))[1]

    torch.compiler.reset()
    model, steps = (
        nn.Sequential(nn.Linear(8, 8), torch.compile(Lambda(lambda _, x: x.sin()), backend=backend)),
        iter(range(9)),
    )
    config = {"recording_l2_features": False}
    only_incident(recording, model, config, loss=lambda output: output.sum() / (next(steps) < 2), steps=6, skip=True)
    assert runs.count("ran") == 6
    assert not list(recording.directory.glob("*/dumps"))


def test_under_a_loss_scaler_only_a_lasting_fault_is_replayed(recording):
    model = build(root_at_zero)
    optimizer, scaler = sgd(model, 0.01), torch.amp.GradScaler("cpu", init_scale=2.0**127)
    monitor = recording.start(model, optimizer, scaler=scaler)
    for step in range(30):
        model.block[3].armed = step >= 15
        optimizer.zero_grad()
        scaler.scale(100 * model(torch.randn(6, 8)).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        if step == 14:
            monitor.flush()
            assert scaler.get_scale() < 2.0**127
            assert not list(recording.directory.glob("*/dumps"))
    (incident,) = [incident for incident in recording.finish().incidents if incident.rule == "loss_scale"]
    assert_names_the_line(incident, "Torch.sqrt")


def test_bad_data_and_bad_weights_blame_no_call(recording):
    model = mlp()
    with torch.no_grad():
        model[2].weight[0, 0] = torch.nan
    incident = only_incident(recording, model)
    assert (incident.source, "replay" in incident.evidence) == (None, False)
    assert not list(recording.directory.glob("*/dumps"))


def test_running_the_rules_again_keeps_the_call(recording):
    only_incident(recording, build(log_of_negative))
    assert_names_the_line(recording.finish().diagnose()[0], "Torch.log")


def test_it_can_be_switched_off(recording):
    incident = only_incident(recording, build(log_of_negative), {"replay": False})
    assert (incident.op, incident.source) == ("nans", None)
    assert not list(recording.directory.glob("*/dumps"))


def test_a_debugger_that_is_running_sees_nothing_of_a_replay(recording, dumping):
    model = build(root_at_zero)
    with dumping.step(model):
        assert only_incident(recording, model).source
    assert len(dumping.files().names("Torch.sqrt")) == 2
