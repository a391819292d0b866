import copy
from collections import namedtuple
from dataclasses import dataclass
from functools import partial

import pandas as pd
import pytest
import torch
from support.models import Lambda, gpt2, mlp, sgd, train
from support.oracle import assert_describes, assert_table, one_row
from torch import nn
from torch.utils import checkpoint as checkpoints

from dumps_to_tb import load_run
from monitor import TrainerMon


def chain_by_hand(model, x):
    """The values and gradients at each module of a Sequential, with nothing in place."""
    values = [x]
    for module in copy.deepcopy(model):
        values.append(module(values[-1].clone()))
    named = {".input": x, ".output": values[-1]}
    for index in range(len(model)):
        named |= {f"{index}.input": values[index], f"{index}.output": values[index + 1]}
    wanted = {name: value for name, value in named.items() if value.requires_grad}
    found = torch.autograd.grad(values[-1].square().sum(), list(wanted.values()))
    return named, dict(zip(wanted, found, strict=True))


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("shape", [(5, 8), (3, 5, 8)], ids=["matrix", "linear returns a view"])
def test_inputs_outputs_and_their_gradients(recording, inplace, shape):
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(inplace), nn.Linear(16, 4), nn.LeakyReLU(0.1, inplace))
    x = torch.randn(shape, requires_grad=True)
    values, gradients = chain_by_hand(model, x)
    optimizer = sgd(model)
    recording.start(model, optimizer)
    model(x).square().sum().backward()
    optimizer.step()
    run = recording.finish()
    assert_table(run.stats("actv"), values)
    assert_table(run.stats("actv_grad"), gradients)


def test_a_slice_that_is_changed_in_place_later(recording):
    def forward(self, x):
        hidden = self.fc(x)
        self.part(hidden).mul_(3)
        return hidden

    model = Lambda(forward, fc=nn.Linear(8, 6), part=Lambda(lambda self, x: x[1:, ::2]))
    monitor = recording.start(model)
    upstream = torch.randn(5, 6)
    model(torch.randn(5, 8)).backward(upstream)
    monitor.step()
    assert_describes(one_row(recording.finish().stats("actv_grad"), "part.output"), 3 * upstream[1:, ::2])


def test_a_module_that_writes_through_data(recording):
    def clamp(self, x):
        x.data.clamp_(-0.1, 0.1)
        return x

    model = nn.Sequential(nn.Linear(8, 4), Lambda(clamp))
    monitor = recording.start(model)
    output = model(torch.randn(5, 8))
    monitor.step()
    assert_describes(one_row(recording.finish().stats("actv"), "1.output"), output)


def test_nested_outputs_and_keyword_inputs(recording):
    @dataclass
    class Result:
        hidden: torch.Tensor
        label: str
        extras: dict

    Pair = namedtuple("Pair", "left right")
    made = []

    def forward(self, x, *, mask, flag):
        made.extend(self.fc(x) * factor for factor in (1, 2, 3, 4))
        loop = {"pair": Pair(made[1], None), "deep": [(made[2],)]}
        loop["self"] = loop
        return Result(made[0], "text", loop), made[3]

    model = Lambda(forward, fc=nn.Linear(8, 4))
    monitor = recording.start(model, config={"targets": [""]})
    x, mask = torch.randn(5, 8), torch.rand(5) > 0.5
    model(x, mask=mask, flag=True)
    upstream = [torch.randn(5, 4) for _ in made]
    torch.autograd.backward(made, upstream)
    monitor.step()
    run = recording.finish()
    assert_table(run.stats("actv"), {".input_0": x, ".input_1": mask} | {f".output_{i}": t for i, t in enumerate(made)})
    assert_table(run.stats("actv_grad"), {f".output_{i}": t for i, t in enumerate(upstream)})


def test_each_call_of_a_repeated_module_has_its_row(recording):
    outputs = []

    def forward(self, x):
        for _ in range(3):
            x = self.cell(x)
            x.retain_grad()
            outputs.append(x)
        return x

    model = Lambda(forward, cell=nn.Linear(8, 8))
    optimizer = sgd(model)
    recording.start(model, optimizer)
    (model(torch.randn(5, 8)) * model(torch.randn(5, 8))).sum().backward()
    optimizer.step()
    run = recording.finish()
    for call, output in enumerate(outputs):
        assert_describes(one_row(run.stats("actv"), "cell.output", micro_step=0, call=call), output)
        assert_describes(one_row(run.stats("actv_grad"), "cell.output", micro_step=0, call=call), output.grad)


def test_a_leaf_input_that_is_used_again_and_again(recording):
    model, x = mlp(), torch.randn(5, 8, requires_grad=True)
    optimizer = sgd(model)
    recording.start(model, optimizer)
    expected = {}
    for step in range(2):
        for micro_step in range(2):
            x.grad = None
            (model(x).square().sum() * (micro_step + 1)).backward()
            expected[step, micro_step] = x.grad
        optimizer.step()
    gradients = recording.finish().stats("actv_grad")
    for (step, micro_step), gradient in expected.items():
        assert_describes(one_row(gradients, ".input", step=step, micro_step=micro_step), gradient)
    assert not x._backward_hooks


def test_two_backwards_through_one_graph(recording):
    model = mlp()
    optimizer = sgd(model)
    recording.start(model, optimizer)
    output, upstream = model(torch.randn(5, 8)), torch.randn(2, 5, 4)
    output.backward(upstream[0], retain_graph=True)
    output.backward(upstream[1])
    optimizer.step()
    gradients = recording.finish().stats("actv_grad")
    for call in range(2):
        assert_describes(one_row(gradients, "2.output", call=call), upstream[call])


def save_products(ctx, op, *args, **kwargs):
    policy = checkpoints.CheckpointPolicy
    return policy.MUST_SAVE if "mm" in str(op) else policy.PREFER_RECOMPUTE


CHECKPOINTS = {
    "reentrant": partial(checkpoints.checkpoint, use_reentrant=True),
    "not reentrant": partial(checkpoints.checkpoint, use_reentrant=False),
    "selective": partial(
        checkpoints.checkpoint,
        use_reentrant=False,
        context_fn=partial(checkpoints.create_selective_checkpoint_contexts, save_products),
    ),
    "nested": lambda block, x: checkpoints.checkpoint(
        lambda y: checkpoints.checkpoint(block, y, use_reentrant=True), x, use_reentrant=True
    ),
}


def recorded(directory, call_block, whole_model=False):
    def attend(self, x):
        query = self.query(self.norm(x))
        return x + self.out(self.act((query @ x.mT).softmax(-1) @ x))

    def forward(self, x):
        x = self.first(x)
        for block in (self.shared, self.other, self.shared):
            x = call_block(block, x)
        return self.last(x)

    def block():
        return Lambda(attend, norm=nn.LayerNorm(8), query=nn.Linear(8, 8), act=nn.GELU(), out=nn.Linear(8, 8))

    torch.manual_seed(0)
    model = Lambda(forward, first=nn.Linear(8, 8), shared=block(), other=block(), last=nn.Linear(8, 2))
    optimizer = sgd(model, 0.01)
    with TrainerMon({"output_dir": directory, "feature_interval": 1}).monitor(model, optimizer):
        for _ in range(2):
            for _ in range(2):
                x = torch.randn(2, 5, 8, requires_grad=True)
                (CHECKPOINTS["reentrant"](model, x) if whole_model else model(x)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return load_run(directory)


@pytest.mark.parametrize("style", [*CHECKPOINTS, "the whole model"])
def test_checkpointing_changes_no_row(tmp_path, style):
    def directly(block, x):
        return block(x)

    plain = recorded(tmp_path / "plain", directly)
    checked = recorded(tmp_path / "checkpointed", CHECKPOINTS.get(style, directly), style not in CHECKPOINTS)
    kinds = ["actv", "actv_grad", "grad_unreduced", "grad_reduced", "param_updated"]
    for kind in [*kinds, "attention_head"]:
        frames = [run.stats(kind) for run in (plain, checked)]
        keys = [key for key in ("step", "micro_step", "name", "call", "head") if key in frames[0]]
        frames = [frame.sort_values(keys, ignore_index=True) for frame in frames]
        pd.testing.assert_frame_equal(*frames, rtol=1e-4, atol=1e-6, obj=kind)


@pytest.mark.parametrize("reentrant", [False, True])
def test_hugging_face_checkpointing(recording, reentrant):
    model = gpt2(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)
    twin, tokens = copy.deepcopy(model), torch.randint(64, (2, 16))
    kept = []
    twin.transformer.h[0].mlp.c_fc.register_forward_hook(lambda _, __, out: out.retain_grad() or kept.append(out))
    twin(tokens, labels=tokens).loss.backward()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    optimizer = sgd(model)
    recording.start(model, optimizer)
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    run = recording.finish()
    assert_describes(one_row(run.stats("actv"), "transformer.h.0.mlp.c_fc.output"), kept[0])
    assert_describes(one_row(run.stats("actv_grad"), "transformer.h.0.mlp.c_fc.output"), kept[0].grad, rtol=1e-4)


@pytest.mark.parametrize("evaluation", ["no_grad", "inference_mode", "eval alone", "no_grad in train mode"])
def test_evaluation_between_steps_leaves_no_trace(recording, evaluation):
    model = mlp()
    optimizer = sgd(model)
    monitor = recording.start(model, optimizer)
    for step in range(3):
        train(model, optimizer)
        model.train(evaluation == "no_grad in train mode")
        contexts = {"inference_mode": torch.inference_mode, "eval alone": torch.enable_grad}
        with contexts.get(evaluation, torch.no_grad)():
            model(torch.full((9, 8), torch.nan))
        model.train()
        monitor.log(validation=step)
    run = recording.finish()
    outputs = run.stats("actv", names=".output")
    assert outputs[["step", "micro_step", "call", "shape"]].values.tolist() == [[s, 0, 0, "[5, 4]"] for s in range(3)]
    assert run.stats("scalars", names="validation")[["step", "value"]].values.tolist() == [[s, s] for s in range(3)]
    assert not run.incidents


def test_a_model_that_trains_in_eval_mode(recording):
    model = mlp().eval()
    optimizer = sgd(model)
    recording.start(model, optimizer)
    batches = torch.randn(2, 5, 8)
    expected = [chain_by_hand(model, x) for x in batches]
    for x in batches:
        model(torch.randn(3, 8))
        model(x).square().sum().backward()
    optimizer.step()
    run = recording.finish()
    for micro_step, (values, gradients) in enumerate(expected):
        assert_table(run.stats("actv"), values, micro_step=micro_step)
        assert_table(run.stats("actv_grad"), gradients, micro_step=micro_step)


def test_parts_of_a_model_that_are_called_on_their_own(recording):
    model = nn.ModuleDict({"encoder": nn.Linear(8, 4), "decoder": nn.Linear(4, 8)})
    optimizer = sgd(model)
    recording.start(model, optimizer)
    x = torch.randn(5, 8)
    code = model.encoder(x)
    output = model.decoder(code)
    output.sum().backward()
    optimizer.step()
    expected = {"encoder.input": x, "encoder.output": code, "decoder.input": code, "decoder.output": output}
    assert_table(recording.finish().stats("actv"), expected, micro_step=0, call=0)


def test_a_list_of_models_are_stages_and_declared_accumulation_numbers_their_calls(recording):
    stages = [nn.Linear(8, 8), nn.Linear(8, 2)]
    optimizer = sgd(nn.ModuleList(stages))
    recording.start(stages, optimizer, grad_acc_steps=2)
    hidden = [stages[0](torch.randn(5, 8)) for _ in range(2)]
    outputs = [stages[1](x) for x in hidden]
    for output in outputs:
        output.sum().backward()
    optimizer.step()
    run = recording.finish()
    for stage, tensors in enumerate((hidden, outputs)):
        for micro_step, tensor in enumerate(tensors):
            assert_describes(one_row(run.stats("actv"), ".output", vpp_stage=stage, micro_step=micro_step), tensor)
    assert list(run.stats("grad_unreduced", names="bias").micro_step) == [0, 0, 1, 1]


def test_autocast_rows_have_the_real_types(recording):
    model = mlp()
    monitor = recording.start(model)
    with torch.autocast("cpu", torch.bfloat16):
        output = model(torch.randn(5, 8))
    monitor.step()
    row = one_row(recording.finish().stats("actv"), "2.output")
    assert_describes(row, output)
    assert row["dtype"] == "torch.bfloat16"
