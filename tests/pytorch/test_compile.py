"""Compiled training, against hooks of the test's own on an eager twin."""

import copy
import gc
import logging
import weakref
from collections import Counter

import pytest
import torch
from support.models import Lambda, gpt2, mlp, sgd, train
from support.oracle import assert_describes, assert_table, gradients, one_row
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor import config as inductor_config
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from dumps_to_tb import load_run

NO_ATTENTION = {"recording_l2_features": False}


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch):
    # Else pytest gives this logger a handler, and torch spends its time printing graphs for it.
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "propagate", True)
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])
    torch.compiler.reset()
    yield
    torch.compiler.reset()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(8, 12), nn.ReLU(inplace=True), nn.Linear(12, 8)

    def forward(self, x, index=0):
        return x + self.down(self.act(self.up(x)))


class Net(nn.Module):
    def __init__(self, depth=2, call=None):
        super().__init__()
        self.embed = nn.Linear(8, 8)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
        self.call = call

    def forward(self, x):
        x = first = self.embed(x)
        for index, block in enumerate(self.blocks):
            x = self.call(block, x) if self.call else block(x, index)
        return x * first


class Oracle:
    """Each module's input and output in an eager copy, and their gradients."""

    def __init__(self, model):
        self.model = copy.deepcopy(model)
        self.model.call = None
        self.rows = {"actv": {}, "actv_grad": {}}
        for name, module in self.model.named_modules():
            if isinstance(module, nn.ReLU):
                module.inplace = False
            module.register_forward_pre_hook(lambda _, args, name=name: self.keep(f"{name}.input", args[0]))
            module.register_forward_hook(lambda _, __, output, name=name: self.keep(f"{name}.output", output))

    def start(self, step, micro_step):
        self.place, self.calls = (step, micro_step), Counter()

    def keep(self, name, tensor):
        key = (*self.place, self.calls[name], name)
        self.calls[name] += 1
        self.rows["actv"][key] = tensor.detach().clone()
        if tensor.requires_grad:
            tensor.register_hook(lambda gradient: self.rows["actv_grad"].update({key: gradient.clone()}))

    def check(self, run, rtol=1e-5, only=lambda name: True):
        for kind, expected in self.rows.items():
            found = [
                ((r["step"], r["micro_step"], r["call"], r["name"]), r) for r in run.stats(kind).to_dict("records")
            ]
            assert sorted(key for key, _ in found) == sorted(key for key in expected if only(key[-1])), kind
            for key, row in found:
                assert_describes(row, expected[key], rtol)


def once(model, x):
    return model(x).square().mean()


def twice(model, x):
    return model(x).square().mean() + model(x.flip(0) / 2).abs().mean()


def fit(loss_of, optimizer, oracle=None, steps=2, micro_steps=2, rows=lambda step: 2):
    batches = torch.Generator().manual_seed(1)
    for step in range(steps):
        optimizer.zero_grad()
        for micro_step in range(micro_steps):
            if oracle:
                oracle.start(step, micro_step)
            loss_of(torch.randn(rows(step), 3, 8, generator=batches)).backward()
        optimizer.step()


def oracle_of(model, loss=once, **options):
    oracle = Oracle(model)
    fit(lambda x: loss(oracle.model, x), sgd(oracle.model), oracle, **options)
    return oracle


def wrap(model, **options):
    compiled = torch.compile(model, **options)
    return lambda x: twice(compiled, x)


def in_place(model, **options):
    model.compile(**options)
    return lambda x: twice(model, x)


def function(model, **options):
    return torch.compile(lambda x: twice(model, x), **options)


def blocks_in_place(model, **options):
    for block in model.blocks:
        block.compile(**options)
    return lambda x: twice(model, x)


def blocks_wrapped(model, **options):
    for index, block in enumerate(model.blocks):
        model.blocks[index] = torch.compile(block, **options)
    return lambda x: twice(model, x)


@pytest.mark.parametrize(
    ("compile_", "attach_first", "backend"),
    [
        (wrap, True, "aot_eager"),
        (in_place, False, "eager"),
        (function, True, "aot_eager"),
        (blocks_in_place, True, "aot_eager"),
        (blocks_wrapped, False, "aot_eager"),
    ],
)
def test_one_compilation_records_every_step(recording, compile_, attach_first, backend):
    model, counter = Net(), CompileCounterWithBackend(backend)
    oracle, optimizer = oracle_of(model, twice, steps=5), sgd(model)
    config = {"feature_interval": 4, "step_interval": 2}
    if attach_first:
        recording.start(model, optimizer, config)
    loss_of = compile_(model, backend=counter, fullgraph=True)
    if not attach_first:
        recording.start(model, optimizer, config)
    fit(loss_of, optimizer, steps=5)
    run = recording.finish(gaps=1)
    fit(loss_of, optimizer, steps=1)
    assert counter.frame_count == 1
    oracle.rows = {kind: {k: v for k, v in rows.items() if k[0] % 2 == 0} for kind, rows in oracle.rows.items()}
    oracle.check(run)
    assert recording.gaps()[0]["part"] == "attention inside compiled code"
    assert list(run.stats("histogram_actv_grad", names="blocks.1.up.output").step) == [0, 4]


def test_a_graph_break_adds_no_other_and_hides_nothing(recording):
    def call(block, x):
        torch._dynamo.graph_break()
        return block(x)

    def frames(attach):
        torch.compiler.reset()
        torch.manual_seed(0)
        model, counter = Net(call=call), CompileCounterWithBackend("aot_eager")
        optimizer, compiled = sgd(model), torch.compile(model, backend=counter)
        oracle = attach and oracle_of(model)
        if attach:
            recording.start(model, optimizer, {"feature_interval": 2})
        fit(lambda x: once(compiled, x), optimizer)
        return counter.frame_count, oracle, model

    (plain, _, alone), (monitored, oracle, model) = frames(False), frames(True)
    assert monitored == plain
    assert all(map(torch.equal, model.parameters(), alone.parameters()))
    oracle.check(recording.finish(gaps=1))


def test_attention_outside_the_compiled_parts_is_still_recorded(recording):
    def forward(self, x):
        return self.block(self.attention(x, x, x, need_weights=False)[0])

    model = Lambda(forward, attention=nn.MultiheadAttention(8, 2, batch_first=True), block=Block())
    optimizer, counter = sgd(model), CompileCounterWithBackend("eager")
    recording.start(model, optimizer, {"feature_interval": 2})
    model.block.compile(backend=counter)
    fit(lambda x: once(model, x), optimizer, steps=3, micro_steps=1)
    assert list(recording.finish(gaps=1).stats("attention_hook").step) == [0, 2]
    assert counter.frame_count == 1


def save_matmuls(_context, operator, *_args, **_kwargs):
    return CheckpointPolicy.MUST_SAVE if operator is torch.ops.aten.addmm.default else CheckpointPolicy.PREFER_RECOMPUTE


def selectively():
    return create_selective_checkpoint_contexts(save_matmuls)


@pytest.mark.parametrize(
    ("compile_", "options"),
    [
        (function, {"use_reentrant": False}),
        (function, {"use_reentrant": False, "context_fn": selectively}),
        (blocks_in_place, {"use_reentrant": False}),
        (blocks_in_place, {"use_reentrant": True}),
    ],
)
def test_checkpointing_adds_no_rows(recording, compile_, options):
    model = Net(1 if compile_ is function else 2, lambda block, x: checkpoint(block, x, **options))
    for block in model.blocks:
        block.act.inplace = False
    oracle, optimizer = oracle_of(model, twice), sgd(model)
    recording.start(model, optimizer, NO_ATTENTION)
    fit(compile_(model, backend="aot_eager", fullgraph=True), optimizer)
    oracle.check(recording.finish())


def saved_for_backward(loss_of):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        loss = loss_of(torch.randn(2, 3, 8))
    loss.backward()
    return sum(sizes)


@pytest.mark.parametrize("call", [None, lambda block, x: checkpoint(block, x, use_reentrant=False)])
def test_nothing_more_is_saved_for_the_backward(recording, call):
    model, backend = Net(depth=1, call=call), "aot_eager_decomp_partition"  # inductor's partitioner
    for block in model.blocks:
        block.act = nn.Sequential(nn.RMSNorm(12), nn.SiLU())
    plain = saved_for_backward(torch.compile(lambda x: once(model, x), backend=backend, fullgraph=True))
    monitor = recording.start(model, config=NO_ATTENTION)
    assert saved_for_backward(torch.compile(lambda x: once(model, x), backend=backend, fullgraph=True)) <= plain
    assert torch._functorch.config.ban_recompute_used_far_apart
    monitor.step()
    assert len(recording.finish().stats("actv_grad", names="blocks.0.act.1.input")) == 1


def test_changing_shapes_compile_no_more_than_without_a_monitor(recording):
    model, counter = Net(depth=1), CompileCounterWithBackend("aot_eager")
    options = {"steps": 4, "micro_steps": 1, "rows": lambda step: 2 + step}
    oracle, optimizer = oracle_of(model, twice, **options), sgd(model)
    recording.start(model, optimizer, NO_ATTENTION)
    fit(wrap(model, backend=counter, fullgraph=True, dynamic=True), optimizer, **options)
    assert counter.frame_count == 1
    oracle.check(recording.finish())


def test_targets_in_a_late_block_are_found_in_the_shared_graph(recording):
    model, counter = Net(depth=10), CompileCounterWithBackend("aot_eager")
    oracle, optimizer = oracle_of(model, twice, steps=1), sgd(model)
    targets = ["blocks.3.up", "blocks.9.down"]
    recording.start(model, optimizer, {"targets": targets, **NO_ATTENTION})
    fit(blocks_in_place(model, backend=counter, fullgraph=True), optimizer, steps=1)
    assert counter.frame_count == 1
    oracle.check(recording.finish(), only=lambda name: name.rpartition(".")[0] in targets)


def test_the_gradient_of_a_graphs_input_includes_what_comes_from_outside(recording):
    model = Net(call=lambda block, x: block(x) * x)
    oracle = Oracle(model)
    oracle.model.call = model.call
    fit(lambda x: twice(oracle.model, x), sgd(oracle.model), oracle, steps=1)
    optimizer = sgd(model)
    recording.start(model, optimizer, NO_ATTENTION)
    fit(blocks_in_place(model, backend="aot_eager"), optimizer, steps=1)
    oracle.check(recording.finish())


def test_evaluation_is_not_recorded_and_its_graph_is_left_alone(recording):
    model, counter = Net(depth=1), CompileCounterWithBackend("aot_eager")
    oracle, optimizer = oracle_of(model, twice), sgd(model)
    recording.start(model, optimizer, NO_ATTENTION)
    compiled = function(model, backend=counter, fullgraph=True)

    def loss_of(x):
        with torch.no_grad():
            model.eval(), compiled(x + 1)
        compiled(x + 2)
        with torch.inference_mode():
            compiled(x + 3)
        model.train()
        return compiled(x)

    fit(loss_of, optimizer)
    oracle.check(recording.finish())
    assert ["trainermon" in graph.code for graph in counter.graphs] == [False, True, False]


def test_a_call_without_gradients_inside_a_training_graph_is_not_training(recording):
    def loss(model, x):
        with torch.no_grad():
            target = model(x + 1)
        return (model(x) - target).square().mean()

    model = Net(depth=1)
    optimizer, x = sgd(model), torch.randn(2, 8)
    recording.start(model, optimizer, NO_ATTENTION)
    torch.compile(loss, backend="aot_eager", fullgraph=True)(model, x).backward()
    optimizer.step()
    assert_describes(one_row(recording.finish().stats("actv"), ".input"), x)


def test_a_whole_step_with_its_optimizer_is_compiled_once(recording):
    def job(attach):
        torch.compiler.reset()
        torch.manual_seed(0)
        model, counter = Net(depth=1), CompileCounterWithBackend("aot_eager")
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        monitor = attach and recording.start(model, optimizer, {"feature_interval": 3, **NO_ATTENTION})

        @torch.compile(backend=counter)
        def step(x):
            optimizer.zero_grad()
            loss = once(model, x)
            loss.backward()
            optimizer.step()
            if monitor:
                monitor.log(loss=loss)
            return loss

        losses = [step(torch.randn(2, 3, 8)).item() for _ in range(5)]
        return counter.frame_count, losses, model

    (plain, expected, _), (frames, losses, model) = job(False), job(True)
    run = recording.finish()
    assert (frames, losses) == (plain, expected)
    assert list(run.stats("scalars", names="loss").value) == pytest.approx(losses, rel=1e-5)
    assert_table(run.stats("grad_reduced"), gradients(model), step=4)
    assert list(run.stats("actv_grad", names="blocks.0.up.output").step) == [0, 1, 2, 3, 4]


class Root(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.tensor(1.0))

    def forward(self, x):
        return (x.abs() + self.shift).sqrt()


@pytest.mark.parametrize(
    ("compile_", "phase"), [(wrap, "forward"), (wrap, "backward"), (function, "forward"), (blocks_in_place, "backward")]
)
def test_a_nan_is_placed_in_its_module(recording, compile_, phase):
    model = Net()
    for block in model.blocks:
        block.act = nn.Sequential(nn.ReLU(), Root())
    optimizer = sgd(model, 0.001)
    monitor = recording.start(model, optimizer, NO_ATTENTION)
    loss_of = compile_(model, backend="aot_eager", fullgraph=True)
    fit(loss_of, optimizer, micro_steps=1)
    model.blocks[1].act[1].shift.fill_(-1 if phase == "forward" else 0)
    fit(loss_of, optimizer, steps=1, micro_steps=1)
    recording.finish(gaps=compile_ is function)
    incident = monitor.incidents[0]
    assert (incident.rule, incident.step, incident.phase, incident.name) == ("non_finite", 2, phase, "blocks.1.act.1")
    assert (incident.op == "Tensor.sqrt") is (compile_ is not function)


@pytest.mark.parametrize("compile_", [wrap, function, blocks_in_place])
def test_attaching_too_late_is_explained(recording, compile_, caplog):
    model = Net()
    optimizer, loss_of = sgd(model), compile_(model, backend="eager")
    fit(loss_of, optimizer, steps=1)
    recording.start(model, optimizer, NO_ATTENTION)
    fit(loss_of, optimizer)
    assert "Call monitor() before the first compiled call" in caplog.text
    torch.compiler.reset()
    fit(loss_of, optimizer, steps=1)
    run = recording.finish(gaps=1)
    assert set(run.stats("grad_reduced").step) == {0, 1, 2}
    assert set(run.stats("actv", names="blocks.0.up.output").step) == {2}


def test_a_closed_monitor_is_freed_and_the_next_takes_over_its_graph(recording):
    model, counter = Net(depth=1), CompileCounterWithBackend("eager")
    optimizer, loss_of = sgd(model), function(model, backend=counter, fullgraph=True)
    first = recording.start(model, optimizer, {"output_dir": recording.directory.with_name("first")})
    fit(loss_of, optimizer)
    recorder = weakref.ref(first._session._recorder)
    recording.monitors.pop().close()
    del first
    gc.collect()
    assert recorder() is None
    assert not any(module._forward_hooks for module in copy.deepcopy(model).modules())
    oracle = oracle_of(model, twice)
    recording.start(model, optimizer, NO_ATTENTION)
    fit(loss_of, optimizer)
    oracle.check(recording.finish())
    assert counter.frame_count == 1


def test_graphs_that_take_no_side_effects_still_compile(recording):
    def forward(self, x):
        slopes = torch.func.vmap(self.inner)(x)
        return self.last(torch.cond(x.sum() > 0, self.inner, lambda x: -self.inner(x), (x,)) + slopes)

    model = Lambda(forward, inner=nn.Linear(8, 4), last=nn.Linear(4, 2))
    optimizer = sgd(model)
    recording.start(model, optimizer, NO_ATTENTION)
    train(torch.compile(model, backend="aot_eager", fullgraph=True), optimizer)
    for strict in (True, False):
        assert "trainermon" not in str(torch.export.export(model.last, (torch.randn(5, 4),), strict=strict))
    assert set(recording.finish(gaps=1).stats("actv").name) == {".input", "last.input", "last.output", ".output"}
    assert "torch.cond" in recording.gaps()[0]["reason"]


def test_a_transformer_has_the_rows_and_the_loss_of_its_eager_run(recording, tmp_path):
    def job(compile_, directory):
        torch.manual_seed(0)
        model = gpt2(n_layer=1, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
        model.loss_type = "ForCausalLM"
        optimizer, tokens = sgd(model), torch.randint(64, (2, 8))
        with recording.start(model, optimizer, {"output_dir": directory, **NO_ATTENTION}):
            compile_(lambda: model(tokens, labels=tokens, use_cache=False).loss)().backward()
            optimizer.step()
        return load_run(directory)

    eager = job(lambda function: function, tmp_path / "eager")
    compiled = job(torch.compile(backend="aot_eager", fullgraph=True), tmp_path / "compiled")
    for kind in ("actv", "actv_grad"):
        # Compiled, the model makes a mask, which is one more input of its blocks.
        found, expected = (run.stats(kind).query("name.str.contains('output')") for run in (compiled, eager))
        assert list(found.name) == list(expected.name)
        assert list(found.norm) == pytest.approx(list(expected.norm), rel=1e-4)
    assert list(compiled.stats("scalars", names="loss").value) == list(eager.stats("scalars", names="loss").value)


def test_views_that_change_in_place_and_the_load_of_experts(recording, device_path):
    def forward(self, x):
        weights, half = self.router(x).softmax(-1), self.front(x)
        half.mul_(2)
        return half * weights[..., :4]

    experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(5))
    first_half = Lambda(lambda self, x: self.linear(x)[..., :4], linear=nn.Linear(8, 8))
    model = Lambda(forward, router=nn.Linear(8, 5), experts=experts, front=first_half)
    optimizer, x = sgd(model), torch.randn(2, 3, 8)
    scores = model.router(x).detach()
    recording.start(model, optimizer)
    torch.compile(lambda x: model(x).sum(), backend="aot_eager", fullgraph=True)(x).backward()
    optimizer.step()
    run = recording.finish(gaps=1)
    assert_describes(one_row(run.stats("actv_grad"), "front.output"), 2 * scores.softmax(-1)[..., :4])
    assert list(run.stats("expert_load").tokens) == scores.argmax(-1).flatten().bincount(minlength=5).tolist()


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def test_ddp_can_split_the_graph_at_its_buckets(recording, one_rank):
    layers = nn.Sequential(nn.Linear(8, 520), nn.Linear(520, 520), nn.Tanh(), nn.Linear(520, 520))
    model, counter = Lambda(lambda self, x: self.layers(x), layers=layers), CompileCounterWithBackend("aot_eager")
    oracle, optimizer = oracle_of(model, steps=1), sgd(model)
    compiled = torch.compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1), backend=counter)
    recording.start(compiled, optimizer, NO_ATTENTION)
    fit(lambda x: once(compiled, x), optimizer, steps=1)
    assert counter.frame_count > 1
    oracle.check(recording.finish())
    assert not torch._functorch.config.unlift_effect_tokens


def test_dtensors_are_read_by_their_local_elements(recording, one_rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 8))
    oracle, plan = oracle_of(model, steps=1), {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()}
    optimizer = sgd(parallelize_module(model, init_device_mesh("cpu", (1,)), plan))
    recording.start(model, optimizer, {"targets": ["1"], **NO_ATTENTION})
    fit(torch.compile(lambda x: once(model, x), backend="aot_eager", fullgraph=True), optimizer, steps=1)
    oracle.check(recording.finish(), only=lambda name: name.startswith("1."))


@pytest.mark.parametrize("config", [{"leave_graph_alone": True}, {"wg_distribution": True}])
def test_without_activations_the_graph_is_the_unmonitored_one(recording, config):
    def operators(attach):
        torch.compiler.reset()
        model, counter = mlp(), CompileCounterWithBackend("eager")
        optimizer = sgd(model)
        if attach:
            recording.start(model, optimizer, config)
        train(torch.compile(model, backend=counter, fullgraph=True), optimizer, steps=2)
        return [[node.target for node in graph.graph.nodes if node.op != "placeholder"] for graph in counter.graphs]

    assert operators(attach=True) == operators(attach=False)
    assert set(recording.finish(gaps="leave_graph_alone" in config).stats("grad_reduced").step) == {0, 1}


@pytest.mark.slow
@inductor_config.patch({"cpp.vec_isa_ok": True, "cpp.simdlen": 1})  # less C++ to build
def test_under_inductor_numbers_are_true_and_a_graph_left_alone_is_bit_identical(recording, tmp_path):
    def job(config):
        torch.compiler.reset()
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.SiLU())
        oracle, optimizer = oracle_of(model), sgd(model)
        if config:
            recording.start(model, optimizer, config)
        fit(torch.compile(lambda x: once(model, x), fullgraph=True), optimizer)
        return model, oracle

    plain, _ = job(None)
    left_alone, _ = job({"leave_graph_alone": True, "output_dir": tmp_path / "alone"})
    _, oracle = job(NO_ATTENTION)
    oracle.check(recording.finish(), rtol=1e-4)
    assert all(map(torch.equal, left_alone.parameters(), plain.parameters()))
    assert_table(load_run(tmp_path / "alone").stats("grad_reduced"), gradients(plain), step=1)
