"""Which calls are seen, what they are called, and that their numbers are true."""

import collections
import dataclasses
import random
import sys
import threading
import types
import zlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.dumps import Files, assert_value, tensor_values
from support.models import Lambda, gpt2, mlp
from torch import nn
from torch.nn.functional import gelu
from torch.utils.checkpoint import checkpoint

from monitor import InputError, module_dump, module_dump_end


class SampleModel(nn.Module):
    """The MLP that msprobe's samples were made with."""

    def __init__(self):
        super().__init__()
        self.fc1, self.act, self.fc2 = nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 16)
        self.norm, self.fc3 = nn.LayerNorm(16), nn.Linear(16, 4)

    def forward(self, x):
        hidden = self.act(self.fc1(x))
        return self.fc3(self.norm(hidden + self.fc2(hidden)))


def test_the_step_of_msprobes_sample_gives_its_entries(dumping, samples):
    theirs, model = Files(samples / "compare-a" / "dump"), SampleModel()
    for name in theirs.names("Module"):
        for key, value in theirs[name].get("parameters", {}).items():
            getattr(model, name.split(".")[1]).get_parameter(key).data = theirs.tensor(value)
    x = theirs.tensor(theirs["Functional.linear.0.forward"]["input_args"][0])
    labels = theirs.tensor(theirs["Functional.cross_entropy.0.forward"]["input_args"][1])
    with dumping.step(model, "tensor"):
        F.cross_entropy(model(x), labels).backward()
    ours = dumping.files()
    assert sorted(ours.data) == sorted(theirs.data)
    assert ours.names("forward") == theirs.names("forward")
    for name in theirs.names("forward"):
        assert ours.parents[name] == theirs.parents[name]
    del theirs["Functional.cross_entropy.0.backward"]["output"]  # theirs is the gradient of no input
    for name, entry in theirs.data.items():
        for key, their_part in entry.items():
            for mine, other in zip(tensor_values(ours[name][key]), tensor_values(their_part), strict=True):
                assert mine["data_name"] == other["data_name"]
                torch.testing.assert_close(ours.tensor(mine), theirs.tensor(other))


def test_names_follow_the_spelling(dumping):
    x, y = torch.rand(3, 3) + 1, torch.rand(3, 3)
    with dumping.step():
        _ = x + y, x.add(y), torch.add(x, y), 2 * x, x * 2, 2 * (x - 1), 1 - x, x / y, x @ y, x**2, x > y, x[0]
        y += 1
        y[0] = 5
        _ = gelu(x), torch.linalg.norm(x), torch.ops.aten.sin(x), torch.ops.aten.sin.default(x), x.shape, x.size()
    assert [name.removesuffix(".forward") for name in dumping.files().data] == [
        *("Tensor.__add__.0", "Tensor.add.0", "Torch.add.0", "Tensor.__rmul__.0", "Tensor.__mul__.0"),
        *("Tensor.__sub__.0", "Tensor.__rmul__.1", "Tensor.__rsub__.0", "Tensor.__truediv__.0", "Tensor.__matmul__.0"),
        *("Tensor.__pow__.0", "Tensor.__gt__.0", "Tensor.__getitem__.0", "Tensor.__iadd__.0", "Tensor.__setitem__.0"),
        *("Functional.gelu.0", "Torch.linalg.norm.0", "Aten.sin.0", "Aten.sin.1"),
    ]


def test_arguments_stand_as_they_were_given(dumping):
    x, options = torch.randn(2, 4), {"eps": 0.5}
    with dumping.step():
        F.layer_norm(x, (4,), None, None, 1e-5)
        F.layer_norm(x, normalized_shape=(4,), eps=1e-5)
        F.layer_norm(x, (4,), **options)
        x.norm(1, dim=0)
    entries = dumping.files().data.values()
    assert [(len(entry["input_args"]), list(entry["input_kwargs"])) for entry in entries] == [
        (5, []),
        (1, ["normalized_shape", "eps"]),
        (2, ["eps"]),
        (2, ["dim"]),
    ]


def test_in_place_calls_and_out_show_before_and_after(dumping):
    x, out = torch.randn(6), torch.zeros(6)
    before = x.clone()
    with dumping.step(task="tensor"):
        F.relu(x, inplace=True)
        torch.exp(x, out=out)
    files = dumping.files()
    relu, exp = files["Functional.relu.0.forward"], files["Torch.exp.0.forward"]
    for value, expected in [
        (relu["input_args"][0], before),
        (relu["output"][0], x),
        (exp["input_kwargs"]["out"], torch.zeros(6)),
        (exp["output"][0], x.exp()),
    ]:
        assert_value(value, expected)
        assert torch.equal(files.tensor(value), expected)


def _through_pointer(x):
    np.ctypeslib.as_array((np.ctypeslib.ctypes.c_float * 4).from_address(x.data_ptr()))[:] = 7


def _fused_optimizer(x):
    x.grad = torch.ones(4)
    torch.optim.AdamW([x], lr=1.0, fused=True).step()


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.data.mul_(3),
        lambda x: x.data[1:].zero_(),
        lambda x: x.numpy().fill(7),
        lambda x: setattr(x, "data", torch.ones(4)),
        lambda x: F.batch_norm(torch.arange(8.0).view(2, 4), x, torch.ones(4), training=True),
        lambda x: torch._foreach_add_([x.data], 1),
        _through_pointer,
        _fused_optimizer,
    ],
)
def test_a_write_that_moves_no_version_is_noticed(dumping, write):
    x = torch.randn(4)
    with dumping.step():
        torch.sinh(x)
        write(x)
        torch.sinh(x)
    files = dumping.files()
    assert_value(files["Torch.sinh.1.forward"]["input_args"][0], x)
    assert files["Torch.sinh.0.forward"]["input_args"] != files["Torch.sinh.1.forward"]["input_args"]


def test_memory_shared_with_numpy_is_read_each_time(dumping):
    array = np.ones(4, np.float32)
    x = torch.from_numpy(array)
    with dumping.step():
        x.sum()
        array[:] = 2
        x.sum()
    assert dumping.files()["Tensor.sum.1.forward"]["input_args"][0]["Max"] == 2


STEPS = [
    lambda a, b: a + b,
    lambda a, b: a.t(),
    lambda a, b: a.mul_(0.5),
    lambda a, b: a.data.add_(1),
    lambda a, b: a[1:].neg_().new_ones(4, 4),
    lambda a, b: a[:1].expand(4, 4).clone(),
    lambda a, b: a.detach().view(4, 4) if a.is_contiguous() else a.contiguous(),
    lambda a, b: torch.tanh(b.clone(), out=a),
    lambda a, b: a[::2, 1:].sum() + b,
    lambda a, b: a.to(torch.bfloat16).float(),
]


@pytest.mark.parametrize("seed", range(4))
def test_statistics_match_the_tensors_of_a_random_program(dumping, seed):
    choose, pool = random.Random(seed).choice, [torch.randn(4, 4) for _ in range(3)]
    with dumping.step(task="tensor"):
        for turn in range(60):
            pool[turn % 3] = choose(STEPS)(choose(pool), choose(pool))
    files = dumping.files()
    values = list(tensor_values(files.data))
    assert len(values) > 150
    for value in values:
        assert_value(value, files.tensor(value))


def test_statistics_match_the_tensors_of_a_real_training_step(dumping):
    model, tokens = gpt2(n_layer=1), torch.randint(64, (2, 8))
    optimizer = torch.optim.AdamW(model.parameters())
    with dumping.step(model, "tensor"):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    files = dumping.files()
    for value in tensor_values(files.data):
        if value["Norm"] is not None:
            assert_value(value, files.tensor(value))
    assert {"optimizer", "clip_grad"} < set(files.parents.values())
    weight = files["Module.lm_head.Linear.forward.0"]["parameters"]["weight"]
    assert weight["parameter"] == "transformer.wte.weight"


def test_entries_that_wait_for_a_device_keep_their_order_and_values(dumping, request):
    model, x = mlp(), torch.randn(5, 8)

    def dump():
        with dumping.step(model, "tensor"):
            model(x).sum().backward()
        return dumping.files()

    order = list(dump().data)
    request.getfixturevalue("device_path")
    files = dump()
    assert list(files.data) == order
    for value in tensor_values(files.data):
        assert_value(value, files.tensor(value))


def test_every_kind_of_value(dumping):
    @dataclasses.dataclass
    class Batch:
        ids: torch.Tensor

    loop, pair = [], collections.namedtuple("Pair", "left right")
    loop.append(loop)
    model = Lambda(lambda self, *args: self.inner(*args), inner=Lambda(lambda self, *args: args[0]))
    sparse, waves = torch.eye(3).to_sparse(), torch.tensor([3 + 4j])
    arguments = {
        "bool": torch.tensor([True, False]),
        "empty": torch.zeros(0, 2),
        "meta": torch.zeros(2, device="meta"),
        "scalar": torch.tensor(-2.0),
        "bad": torch.tensor([torch.nan, torch.inf, -torch.inf]),
        "ids": Batch(torch.tensor([1, 2**40])),
        "pair": pair(np.float32(2), np.arange(3.0)),
        "others": [slice(1, None), ..., torch.float16, torch.Size([2]), torch.device("cpu"), object(), "a"],
        "long": list(range(5000)),
        "loop": loop,
    }
    with dumping.step(model, level="L0"):
        model(arguments, sparse, waves)
    found, found_sparse, found_waves = dumping.files()["Module.inner.Lambda.forward.0"]["input_args"]

    def numbers(value):
        return [value[key] for key in ("Max", "Min", "Mean", "Norm")]

    assert numbers(found["bool"]) == [True, False, None, None]
    assert numbers(found["empty"]) == numbers(found["meta"]) == [None] * 4
    assert numbers(found["scalar"]) == [-2] * 4
    assert (found["bad"]["nans"], found["bad"]["infs"]) == (1, 2)
    assert found["ids"]["ids"]["Max"] == 2**40
    assert found["pair"]["left"] == {"type": "float32", "value": 2}
    assert (found["pair"]["right"]["type"], found["pair"]["right"]["Mean"]) == ("numpy.ndarray", 1)
    values = [value and value["value"] for value in found["others"]]
    assert values == [[1, None, None], "...", "torch.float16", [2], "cpu", None, "a"]
    assert found["long"] is None
    assert_value(found_sparse, sparse)
    assert_value(found_waves, waves)


def test_fresh_memory_is_not_read(dumping):
    with dumping.step():
        torch.empty(100).fill_(2)
    files = dumping.files()
    assert files["Torch.empty.0.forward"]["output"][0]["Max"] is None
    assert files["Tensor.fill_.0.forward"]["output"][0]["Max"] == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
def test_checksums_are_of_the_elements_in_order(dumping, dtype):
    x = (torch.randn(3, 5) * 50).to(dtype).t()
    raw = x.contiguous().view(torch.uint8).numpy().tobytes()
    xor = 0
    for start in range(0, len(raw), 8):
        xor ^= int.from_bytes(raw[start : start + 8], "little")
    for mode, expected in [("md5", f"{zlib.crc32(raw):08x}"), ("xor", f"0x{xor:016x}")]:
        with dumping.step(options={"summary_mode": mode}):
            result = torch.abs(x)
        assert dumping.files()["Torch.abs.0.forward"]["input_args"][0]["md5"] == expected
        assert result.untyped_storage().resizable()


@torch.library.custom_op("npu::npu_double", mutates_args=())
def npu_double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


npu_double.register_autograd(lambda _, gradient: gradient * 2)


@torch.library.custom_op("mine::bump", mutates_args=("x",))
def bump(x: torch.Tensor) -> None:
    x.add_(1)


def test_custom_operators_of_any_namespace(dumping):
    x, y = torch.randn(4, requires_grad=True), torch.zeros(2)
    with dumping.step():
        torch.ops.npu.npu_double(x).sum().backward()
        bump(y)
    files = dumping.files()
    assert_value(files["NPU.npu_double.0.forward"]["output"][0], 2 * x)
    assert_value(files["NPU.npu_double.0.backward"]["output"][0], x.grad)
    assert [value["Max"] for value in tensor_values(files["mine.bump.0.forward"])] == [0, 1]


def test_a_registered_function_is_seen_under_an_earlier_import_too(dumping, monkeypatch):
    def fused(x, scale=1):
        return torch.sin(x) * scale

    library, user = types.ModuleType("kernels"), types.ModuleType("user")
    library.fused = user.imported = fused
    monkeypatch.setitem(sys.modules, "user", user)
    x, debugger = torch.randn(4, requires_grad=True), dumping.debugger(level="L1")
    debugger.register_custom_api(library, "fused", "MindSpeed")
    debugger.start()
    (library.fused(x, scale=3) + user.imported(x)).sum().backward()
    debugger.restore_custom_api(library, "fused")
    assert library.fused is user.imported is fused
    debugger.stop()
    files = dumping.files()
    assert len(files.names("MindSpeed.fused")) == 4
    assert files["MindSpeed.fused.0.forward"]["input_kwargs"]["scale"]["value"] == 3
    assert_value(files["MindSpeed.fused.0.backward"]["output"][0], 3 * x.cos())
    with pytest.raises(InputError, match=r"no function 'fuse'\. Did you mean 'fused'"):
        debugger.register_custom_api(library, "fuse")


def test_the_stack_starts_at_the_line_of_the_call(dumping):
    with dumping.step():
        F.softmax(torch.ones(2), dim=0)
        line = sys._getframe().f_lineno - 1
    frame = dumping.files().frames["Functional.softmax.0.forward"][0]
    function = "test_the_stack_starts_at_the_line_of_the_call"
    assert frame == f"File {__file__}, line {line}, in {function}, \n F.softmax(torch.ones(2), dim=0)"


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputed_calls_are_marked(dumping, reentrant):
    model = Lambda(lambda self, x: checkpoint(self.block, x, use_reentrant=reentrant), block=mlp())
    x = torch.randn(5, 8, requires_grad=True)
    with dumping.step(model):
        model(x).sum().backward()
    files = dumping.files()
    for first, again in [
        ("Functional.relu.0.forward", "Functional.relu.1.forward"),
        ("Module.block.1.ReLU.forward.0", "Module.block.1.ReLU.forward.1"),
    ]:
        assert (files[first]["is_recompute"], files[again]["is_recompute"]) == (False, True)
    (backward,) = files.names("Module.block.Sequential.backward")
    assert_value(files[backward]["output"][0], x.grad)


def test_threads_keep_their_own_trees(dumping):
    model, meet = nn.ModuleList(), threading.Barrier(4)
    for _ in range(4):
        model.append(Lambda(lambda self, x: (meet.wait(30), torch.cos(x), meet.wait(30))[1]))
    inputs = [torch.full((3,), float(index), requires_grad=True) for index in range(4)]
    stacks = []

    def work(index):
        for _ in range(5):
            model[index](inputs[index]).backward(torch.ones(3))
        stacks.append(torch._C._len_torch_function_stack())

    with dumping.step(model):
        threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    files = dumping.files()
    assert stacks == [0] * 4
    assert len(files.names("Torch.cos")) == 40
    for name in files.names("Torch.cos"):
        index = int(files.parents[name].split(".")[1])
        assert_value(files[name]["output"][0], inputs[index].cos() if "forward" in name else -inputs[index].sin())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_seen_from_outside_and_inside(dumping):
    def scaled_root(x):
        return torch.sqrt(x) * 2

    scripted = torch.jit.script(scaled_root)
    model = Lambda(lambda self, x: scripted(self.inner(x).abs()), inner=torch.jit.script(mlp()))
    x = torch.randn(5, 8, requires_grad=True)
    with dumping.step(model):
        output = model(x)
        output.sum().backward()
    files = dumping.files()
    assert_value(files["Jit.scaled_root.0.forward"]["output"][0], output)
    assert_value(files["Aten.sqrt.0.forward"]["output"][0], output / 2)
    assert_value(files["Module.inner.Sequential.backward.0"]["output"][0], x.grad)
    assert files.parents["Aten.relu.0.forward"] == "Module.inner.Sequential.forward.0"
    assert "Jit.Sequential.0.backward" in files.data


@pytest.mark.filterwarnings("error")
def test_a_compiled_model_is_dumped_and_then_compiled_again(dumping):
    runs, compilations = [], []

    def backend(graph, _inputs):
        compilations.append(graph)
        return lambda *args: (runs.append(1), graph(*args))[1]

    torch.compiler.reset()
    model, x = torch.compile(SampleModel(), backend=backend, fullgraph=True), torch.randn(5, 8)
    debugger = dumping.debugger(step=[1])
    for _ in range(3):
        debugger.start(model)
        model(x).sum().backward()
        debugger.stop()
        debugger.step()
    assert (len(compilations), len(runs)) == (1, 2)
    assert {"Module.fc2.Linear.backward.0", "Functional.gelu.0.forward"} < set(dumping.files(1).data)


def test_a_call_that_raises_is_noted(dumping):
    model = mlp()
    with dumping.step(model):
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            model(torch.ones(1, 3))
        torch.ones(1)
    files = dumping.files()
    assert files["Functional.linear.0.forward"]["raised"] == "RuntimeError"
    assert files.parents["Torch.ones.1.forward"] is None


def test_module_dump_takes_a_module_as_a_unit(dumping):
    model, x = mlp(), torch.randn(5, 8, requires_grad=True)
    with dumping.step():
        module_dump(model, "unit")
        y = model(x)
        module_dump_end()
        y.sum().backward()
    assert dumping.files().names("forward") == ["Module.unit.Sequential.forward.0", "Tensor.sum.0.forward"]
    assert_value(dumping.files()["Module.unit.Sequential.backward.0"]["output"][0], x.grad)


def test_an_interrupted_unit_keeps_its_entry(dumping):
    class Interrupted(nn.Module):
        def forward(self, x):
            raise KeyboardInterrupt

    module, x = Interrupted(), torch.randn(3)
    with dumping.step(), pytest.raises(KeyboardInterrupt):
        module_dump(module, "unit")
        module(x)
    assert_value(dumping.files()["Module.unit.Interrupted.forward.0"]["input_args"][0], x)
