"""A dump changes no bit, survives its own faults, and leaves nothing behind."""

import copy
import gc
import pickle
import warnings
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.models import Lambda, gpt2, mlp, sgd, train
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from monitor import TrainerMon


def language(attention, autocast=False, recompute=False):
    model, tokens = gpt2(attention), torch.randint(64, (2, 16))
    if recompute:
        model.gradient_checkpointing_enable()

    def loss():
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            return model(tokens, labels=tokens, use_cache=False).loss

    return model, loss


def convolutional():
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Dropout2d()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(2))
    model(torch.randn(2, 3, 8, 8))
    weight = torch.rand(2, 2)
    return model, lambda: F.l1_loss(model(torch.randn(2, 3, 8, 8)), torch.ones(2, 2), weight=weight)


def recurrent():
    model = Lambda(lambda self, ids: self.lstm(self.embed(ids))[0], embed=nn.Embedding(9, 4), lstm=nn.LSTM(4, 4, 2))
    return model, lambda: model(torch.randint(9, (5, 2))).square().sum()


def frozen_teacher():
    """In evaluation torch's encoder takes a fused path, which any mode or hook would switch off."""
    teacher = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
    model = nn.ModuleDict({"teacher": teacher.requires_grad_(False), "student": nn.Linear(16, 16)})
    padding = torch.arange(6) >= torch.tensor([[6], [4]])

    def loss():
        x = torch.randn(2, 6, 16)
        return (model["student"](x) - teacher(x) - teacher(x, src_key_padding_mask=padding)).square().sum()

    return model, loss


def selective_checkpoint():
    def policy(_context, operator, *_args, **_kwargs):
        keep = operator in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    model, contexts = mlp(), partial(create_selective_checkpoint_contexts, policy)
    return model, lambda: checkpoint(model, torch.randn(5, 8), use_reentrant=False, context_fn=contexts).square().sum()


def gradient_penalty():
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))

    def loss():
        x = torch.randn(5, 8, requires_grad=True)
        scores = model(x).sum()
        return scores + torch.autograd.grad(scores, x, create_graph=True)[0].norm()

    return model, loss


def transformed():
    model = mlp()
    return model, lambda: torch.func.vmap(torch.func.grad(lambda x: model(x).square().sum()))(torch.randn(5, 8)).sum()


def scripted():
    model = nn.Sequential(torch.jit.script(nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Dropout())), nn.Linear(8, 2))
    return model, lambda: model(torch.randn(3, 5, 8)).square().sum()


def traced():
    inner = Lambda(lambda self, x: self.fc(x.view(x.size(0) * 2, -1)) * 2 / x.size(1) ** 0.5, fc=nn.Linear(4, 2))
    model = nn.Sequential(torch.jit.trace(inner, torch.randn(3, 8)))
    return model, lambda: model(torch.randn(5, 8)).square().sum()


def vectorised_jacobian():
    model, jacobian = mlp(), partial(torch.autograd.functional.jacobian, vectorize=True, create_graph=True)
    return model, lambda: jacobian(lambda x: model(x).tanh(), torch.randn(8)).square().sum()


JOBS = {
    "gpt2": partial(language, "sdpa"),
    "gpt2, eager, autocast, recompute": partial(language, "eager", True, True),
    **{job.__name__: job for job in (convolutional, recurrent, frozen_teacher, selective_checkpoint)},
    **{job.__name__: job for job in (gradient_penalty, transformed, scripted, traced, vectorised_jacobian)},
}


def run(job, debugger=None):
    torch.manual_seed(1)
    model, loss = job()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        if debugger:
            debugger.start(model)
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        if debugger:
            debugger.stop()
            debugger.step()
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    return [*model.state_dict().values(), *gradients, torch.get_rng_state()]


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:.*nested tensors")
@pytest.mark.parametrize("level", ["mix", "L1"])
@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_training_is_bit_identical(dumping, job, level):
    expected, found = run(job), run(job, dumping.debugger(level=level, options={"summary_mode": "md5"}))
    assert all(torch.equal(one, other) for one, other in zip(expected, found, strict=True))
    assert dumping.files(2).names("backward")


def traces(model):
    classes = (torch.Tensor, torch._C.ScriptFunction, torch._C.ScriptMethod, torch.distributed.Work, nn.Module)
    return [
        [dict(vars(owner)) for owner in (*classes, F)],
        [(len(module._forward_hooks), len(module._forward_pre_hooks)) for module in model.modules()],
        [len(parameter._backward_hooks or ()) for parameter in model.parameters()],
        nn.modules.module._has_any_global_hook(),
        torch._C._len_torch_function_stack(),
        torch._dynamo.eval_frame._stance.stance,
        list(warnings.filters),
    ]


def test_nothing_is_there_outside_the_chosen_steps(dumping):
    model, debugger = mlp(), dumping.debugger(step=["1-2", 4])
    optimizer = sgd(model)
    train(model, optimizer)
    before, changed = traces(model), []
    for _ in range(6):
        debugger.start(model)
        train(model, optimizer)
        changed.append(traces(model) != before)
        debugger.stop()
        assert traces(model) == before
        debugger.step()
    assert changed == [False, True, True, False, True, False]
    assert sorted(path.name for path in dumping.root.iterdir()) == ["step1", "step2", "step4"]


def test_two_debuggers_and_a_monitor_are_independent(dumping, tmp_path):
    model = mlp()
    optimizer = sgd(model)
    with dumping.step(model):
        train(model, optimizer)
    alone, before = dumping.files().data, traces(model)
    debuggers = [dumping.debugger(dump_path=tmp_path / name) for name in "ab"]
    with TrainerMon({"format": "api"}).monitor(model, optimizer):
        for debugger in debuggers:
            debugger.start(model)
        train(model, optimizer)
        for debugger in debuggers:
            debugger.stop()
    assert traces(model) == before
    for name in "ab":
        dumping.root = tmp_path / name
        assert sorted(dumping.files().data) == sorted(alone)


def test_the_users_modes_may_end_during_a_dump(dumping):
    class Counting(TorchFunctionMode):
        calls = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.calls += 1
            return func(*args, **(kwargs or {}))

    debugger = dumping.debugger(level="L1")
    with torch.device("cpu"), Counting() as mode:
        debugger.start()
        torch.ones(2)
    torch.ones(2)
    debugger.stop()
    torch.set_default_device("cpu")
    debugger.start()
    torch.set_default_device(None)
    debugger.stop()
    assert (mode.calls, torch._C._len_torch_function_stack()) == (1, 0)
    assert len(dumping.files().data) == 2


def test_copies_and_pickles_take_no_hooks_along(dumping):
    model = mlp()
    with dumping.step(model):
        model(torch.randn(5, 8))
        copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    assert not any(module._forward_hooks for twin in copies for module in twin.modules())
    dumping.files()


def test_no_activation_or_model_is_kept(dumping):
    model, debugger = mlp(), dumping.debugger()
    debugger.start(model)
    gc.disable()
    try:
        hidden = model[1](model[0](torch.randn(5, 8)))
        storage = weakref.ref(hidden.untyped_storage())
        model[2](hidden)
        del hidden
        assert storage() is None
    finally:
        gc.enable()
    debugger.step()
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_a_fault_of_ours_costs_one_entry(dumping, caplog):
    class Hostile(dict):
        def items(self):
            raise KeyError("no")

    model = Lambda(lambda self, x, extra: self.inner(x, extra) + 1, inner=Lambda(lambda self, x, extra: x * 2))
    with dumping.step(model):
        assert model(torch.ones(1), Hostile(a=1)).item() == 3
    files = dumping.files(gaps=1)
    assert files.parents["Tensor.__add__.0.forward"] is None
    assert "KeyError" in (files.directory / "dump_error_info.log").read_text()
    assert caplog.text.count("Training goes on") == 1
    with dumping.step(extra_info=False):
        torch.ones(1)
    assert [path.name for path in files.directory.iterdir()] == ["dump.json"]


def test_a_directory_that_turns_unusable_stops_only_the_dump(dumping, caplog):
    model, debugger = mlp(), dumping.debugger("tensor")
    dumping.root.write_text("now a file")
    for _ in range(2):
        debugger.start(model)
        train(model, sgd(model))
        debugger.stop()
        debugger.step()
    assert caplog.text.count("Writing failed") == 1


def test_tensors_stop_at_the_budget_and_then_entries_do(dumping):
    debugger, x = dumping.debugger("tensor", "L1", disk_budget_gb=4e-4), torch.randn(10_000)
    for _ in range(12):
        debugger.start()
        for _ in range(40):
            x.sum()
        debugger.stop()
        debugger.step()
    first = dumping.files(gaps=1)
    assert "disk_budget_gb" in first.header["gaps"][0]
    assert len(first.data) == 40
    assert "data_name" in first["Tensor.sum.3.forward"]["input_args"][0]
    assert not (dumping.root / "step11").exists()
    assert sum(path.stat().st_size for path in dumping.root.rglob("*.*")) < 4.2e5


def test_names_stay_text_in_file_names(dumping):
    model = nn.ModuleDict({"/a/b\\x\n": nn.ReLU(), "é" * 300: nn.ReLU()})
    with dumping.step(model, "tensor", "L0"):
        for index, layer in enumerate(model.values()):
            layer(torch.full((1,), float(index)))
    files = dumping.files()
    assert [files.tensor(entry["output"][0]).item() for entry in files.data.values()] == [0, 1]
    assert {path.parent.name for path in dumping.root.parent.rglob("*.pt")} == {"dump_tensor_data"}
