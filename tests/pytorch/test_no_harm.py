import contextlib
import copy
import gc
import io
import pickle
import random
import re
import threading
import warnings
import weakref
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.models import Lambda, gpt2, mlp, sgd, train
from torch import nn

from monitor import TrainerMon
from monitor.pytorch.measure import Meter
from monitor.pytorch.probes import PROBES

EVERY_STEP = {"feature_interval": 1, "stack_info": True, "print_struct": True}


def assert_identical(recording, job):
    """Runs `job(attach)` twice: it returns tensors, and only the second `attach` starts a monitor."""
    outcomes = []
    for attach in (lambda *args, **options: None, partial(recording.start, config=EVERY_STEP)):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        tensors = [tensor.detach().clone() for tensor in job(attach)]
        state = (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist())
        outcomes.append((tensors, state, torch.get_num_threads()))
    torch.testing.assert_close(outcomes[1][0], outcomes[0][0], rtol=0, atol=0, equal_nan=True)
    assert outcomes[1][1:] == outcomes[0][1:]
    run = recording.finish()
    assert {"actv", "actv_grad", "grad_reduced"} <= set(run.kinds)
    return run


def trained(model, loss_of, attach, steps=3, make_optimizer=torch.optim.AdamW):
    optimizer = make_optimizer(model.parameters())
    attach(model, optimizer)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(loss_of(model))
        losses[-1].backward()
        optimizer.step()
    return [*losses, *model.state_dict().values()]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_gpt2_with_dropout(recording, implementation, autocast):
    def loss_of(model):
        tokens = torch.randint(64, (4, 32))
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            return model(tokens, labels=tokens).loss

    run = assert_identical(recording, lambda attach: trained(gpt2(implementation, n_embd=128), loss_of, attach))
    assert len(run.stats("attention_hook")) == 6
    assert not run.incidents


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_the_fused_path_of_a_frozen_encoder_and_of_evaluation(recording):
    def forward(self, x):
        padding = torch.arange(40) >= torch.tensor([[40], [30], [9]])
        with torch.no_grad():
            x = self.frozen(x, src_key_padding_mask=padding)
            x = self.attention(x, x, x)[0]
        return self.trained(x)

    def job(attach):
        layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
        frozen, attention = nn.TransformerEncoder(layer, 2), nn.MultiheadAttention(64, 4, batch_first=True)
        model = Lambda(forward, frozen=frozen.eval(), attention=attention.eval(), trained=layer)
        results = trained(model, lambda model: model(torch.randn(3, 40, 64)).abs().mean(), attach)
        with torch.no_grad():
            return [*results, model.eval()(torch.randn(3, 40, 64))]

    run = assert_identical(recording, job)
    assert len(run.stats("actv", names="frozen.layers.1.output")) == 3


def test_a_function_that_drops_an_argument_under_a_mode(recording):
    def forward(self, x):
        return F.l1_loss(self.fc(x), x, weight=torch.rand_like(x))

    def job(attach):
        return trained(Lambda(forward, fc=nn.Linear(8, 8)), lambda model: model(torch.randn(5, 8)), attach)

    assert_identical(recording, job)


def test_transforms_and_the_users_own_modes(recording):
    def forward(self, x):
        with torch.device("cpu"):
            slopes = torch.func.vmap(torch.func.jacrev(self.inner))(x)
            return self.inner(x).sum() + slopes.square().sum()

    def job(attach):
        return trained(Lambda(forward, inner=mlp()), lambda model: model(torch.randn(5, 8)), attach)

    assert_identical(recording, job)
    assert torch._C._len_torch_function_stack() == 0


def saved(thing):
    file = io.BytesIO()
    torch.save(thing, file)
    return file.getvalue()


def test_copies_hold_no_trace_and_record_nothing(recording):
    model = nn.Sequential(mlp(), nn.TransformerEncoderLayer(4, 2, 8))
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu")
    monitor = recording.start(model, optimizer, scaler=scaler)
    train(model, optimizer)
    with warnings.catch_warnings(action="error"):
        stored = saved((model, optimizer, scaler)) + pickle.dumps((model, optimizer, scaler))
        twin, twin_optimizer, twin_scaler = copy.deepcopy((model, optimizer, scaler))
    assert b"monitor" not in stored
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in twin.modules())
    for copied in (twin, torch.load(io.BytesIO(saved(model)), weights_only=False)):
        twin_scaler.scale(copied(torch.randn(5, 8)).sum()).backward()
    twin_scaler.step(twin_optimizer), twin_scaler.update()
    assert scaler._scale is None
    torch.jit.script(twin[0])
    assert pickle.loads(pickle.dumps(monitor)).incidents == []
    assert set(recording.finish().stats("actv").step) == {0}


def footprint(model, optimizer, scaler):
    def tables(owner):
        return {
            key: (len(value), vars(value)) for key, value in vars(owner).items() if "hook" in key and value is not None
        }

    hooks = [
        (p._backward_hooks or None, p._post_accumulate_grad_hooks or None, dict(vars(p))) for p in model.parameters()
    ]
    modules = [(set(vars(module)), copy.deepcopy(tables(module))) for module in model.modules()]
    shared = (len(nn.modules.module._global_forward_hooks), torch._C._len_torch_function_stack())
    return modules, hooks, tables(optimizer), set(vars(scaler)), shared, threading.active_count()


def test_close_removes_everything(recording):
    model = gpt2()
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu")
    tokens = torch.randint(64, (2, 8))
    before = footprint(model, optimizer, scaler)
    monitor = recording.start(model, optimizer, scaler=scaler)
    assert footprint(model, optimizer, scaler) != before
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    unfinished = model(tokens, labels=tokens).loss
    monitor.close(), monitor.close()
    assert footprint(model, optimizer, scaler) == before
    unfinished.backward()
    monitor.log(late=1), monitor.step(), monitor.flush()
    assert set(recording.finish().stats("actv_grad").step) == {0}


def test_a_dropped_model_is_freed_and_its_run_is_finished(recording):
    model = mlp()
    optimizer = sgd(model)
    threads = set(threading.enumerate())
    TrainerMon({"output_dir": recording.directory}).monitor(model, optimizer)
    (writer,) = set(threading.enumerate()) - threads
    gc.collect()
    train(model, optimizer, 3)
    weight = weakref.ref(model[0].weight)
    del model, optimizer
    gc.collect()
    assert weight() is None
    writer.join(30)
    assert not writer.is_alive()
    assert set(recording.finish().stats("actv").step) == {0, 1, 2}


def test_no_activation_outlives_its_use_and_memory_is_flat(recording):
    model, kept = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)), []
    model[0].register_forward_hook(lambda _, __, output: kept.append(weakref.ref(output.untyped_storage())))
    optimizer = sgd(model)
    monitor = recording.start(model, optimizer)
    loss = model(torch.randn(2, 5, 8)).sum()
    assert kept.pop()() is None
    loss.backward()
    model[0]._forward_hooks.popitem(last=False)
    counts = []
    for _ in range(2):
        train(model, optimizer, 300)
        monitor.flush(), gc.collect()
        counts.append(len(gc.get_objects()))
    assert counts[1] - counts[0] < 150


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_training_goes_on_after_an_exception_in_the_forward_or_the_backward(recording, error):
    def fail(*_):
        raise error

    model = mlp()
    optimizer = sgd(model)
    recording.start(model, optimizer, {"feature_interval": 1})
    for register in (model[1].register_forward_pre_hook, model[0].weight.register_hook):
        with register(fail), pytest.raises(error):
            train(model, optimizer)
        train(model, optimizer)
        assert torch._C._len_torch_function_stack() == 0
    train(model, optimizer)
    run = recording.finish()
    assert list(run.stats("grad_reduced", names="0.weight").step) == [0, 1, 2]
    assert len(run.stats("actv", steps=2)) == 8


@pytest.mark.parametrize(
    "probe",
    [probe for probe in PROBES if not re.search("routers|experts|rank's own|communication|overflow", probe.part)],
    ids=lambda probe: probe.part,
)
def test_a_probe_that_fails_is_switched_off_alone(recording, monkeypatch, caplog, probe):
    def fail(*_):
        raise RuntimeError("planted")

    for event in ("leave", "after_update", "before_update"):
        monkeypatch.setattr(probe, event, fail)
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    recording.start(model, optimizer, EVERY_STEP)
    with warnings.catch_warnings(action="error"):
        train(model, optimizer, 3)
    run = recording.finish(gaps=1)
    assert caplog.text.count("switched off") == 1
    assert recording.gaps()[0]["part"] == probe.part
    assert torch._C._len_torch_function_stack() == 0
    survivor = "param_updated" if probe.part != "parameters" else "actv"
    assert set(run.stats(survivor).step) == {0, 1, 2}


def test_training_survives_a_kernel_that_always_fails(recording, monkeypatch):
    model = mlp()
    twin = copy.deepcopy(model)
    optimizer = sgd(model)
    monitor = recording.start(model, optimizer)
    monitor.on_incident(lambda incident: 1 / 0)
    monkeypatch.setattr(Meter, "measure", lambda *_: 1 / 0)
    losses = []
    for pair in ((model, optimizer), (twin, sgd(twin))):
        torch.manual_seed(0)
        losses.append(train(*pair, 3))
    monitor.log(loss=float("nan"), text="not a number", several=torch.ones(2), nothing=None)
    monitor.close()
    assert losses[0] == losses[1]
    assert len(monitor.incidents) == 1


def test_evaluation_on_another_thread(recording):
    model, stop = mlp(), threading.Event()
    optimizer = sgd(model)
    recording.start(model, optimizer, {"feature_interval": 1})

    def evaluate():
        with torch.no_grad():
            while not stop.wait(0.0002):
                model(torch.randn(9, 8))

    thread = threading.Thread(target=evaluate)
    thread.start()
    with contextlib.ExitStack() as stack:
        stack.callback(thread.join), stack.callback(stop.set)
        train(model, optimizer, 30)
    assert list(recording.finish().stats("actv", names="1.output")["shape"]) == ["[5, 16]"] * 30
