import sys
import threading
import types
import zlib

import mindspore as ms
import numpy as np
import pytest
from mindspore import mint, nn, ops
from mindspore.ops import sin
from support.ms_dumps import Mlp, assert_value, backward, randn

from monitor import InputError, module_dump, module_dump_end


def test_names_tree_and_stacks(dumping):
    model, x = Mlp(), randn(5, 3)
    with dumping.step(model):
        backward(model, x)
    files = dumping.files()
    assert (files.header["framework"], files.header["complete"]) == ("mindspore", True)
    assert files.names("forward") == [
        "Primitive.matmul.MatMul.0.forward",
        "Primitive.bias_add.BiasAdd.0.forward",
        "Cell.fc1.Dense.forward.0",
        "Functional.tanh.0.forward",
        "Primitive.matmul.MatMul.1.forward",
        "Primitive.bias_add.BiasAdd.1.forward",
        "Cell.fc2.Dense.forward.0",
        "Tensor.sum.0.forward",
    ]
    assert [name for name in files.names("Cell") if "forward" not in name] == [
        "Cell.fc2.Dense.parameters_grad.0",
        "Cell.fc2.Dense.backward.0",
        "Cell.fc1.Dense.parameters_grad.0",
        "Cell.fc1.Dense.backward.0",
    ]
    assert files.parents["Primitive.matmul.MatMul.1.backward"] == "Cell.fc2.Dense.backward.0"
    assert "self.fc2(self.act(self.fc1(x)))" in files.frames["Functional.tanh.0.forward"][0]
    assert files["Primitive.matmul.MatMul.0.forward"]["input_kwargs"]["transpose_b"] == {"type": "bool", "value": True}
    weight = files["Primitive.matmul.MatMul.0.forward"]["input_args"][1]
    assert (weight["type"], weight["dtype"], weight["parameter"]) == ("mindspore.Tensor", "Float32", "fc1.weight")


def test_values_and_gradients_equal_those_worked_out_in_numpy(dumping):
    model, x = Mlp(), randn(5, 3)
    with dumping.step(model, "tensor"):
        backward(model, x)
    files = dumping.files()
    w1, b1, w2, _ = (parameter.asnumpy().astype(np.float64) for parameter in model.trainable_params())
    hidden = np.tanh(x.asnumpy() @ w1.T + b1)
    d_hidden = np.ones((5, 2)) @ w2
    d_fc1 = d_hidden * (1 - hidden**2)
    expected = [
        (files["Functional.tanh.0.forward"]["output"][0], hidden),
        (files["Cell.fc1.Dense.forward.0"]["parameters"]["weight"], w1),
        (files["Cell.fc2.Dense.backward.0"]["output"][0], d_hidden),
        (files["Functional.tanh.0.backward"]["output"][0], d_fc1),
        (files["Cell.fc1.Dense.backward.0"]["input"][0], d_fc1),
        (files["Cell.fc1.Dense.backward.0"]["output"][0], d_fc1 @ w1),
        (files["Primitive.matmul.MatMul.0.backward"]["output"][1], d_fc1.T @ x.asnumpy()),
        (files["Cell.fc1.Dense.parameters_grad.0"]["weight"][0], d_fc1.T @ x.asnumpy()),
    ]
    for value, array in expected:
        assert_value(value, array)
        np.testing.assert_allclose(files.tensor(value), array, rtol=1e-4, atol=1e-6)
    assert expected[0][0]["data_name"] == "Functional.tanh.0.forward.output.0.npy"


class Gated(nn.Cell):
    def construct(self, x):
        return x * ops.sigmoid(x) + x


class Residual(nn.Cell):
    def __init__(self):
        super().__init__()
        self.gated, self.same = Gated(), nn.Dropout(p=0.5)

    def construct(self, x):
        h = x * 2
        return self.same(self.gated(h) * 3) + h * h + h


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_a_gradient_is_that_through_the_call_alone(dumping, level):
    model, x = Residual(), randn(4, 3)
    with dumping.step(model, level=level):
        backward(model, x)
    files, h = dumping.files(), 2 * x.asnumpy().astype(np.float64)
    gate = 1 / (1 + np.exp(-h))
    assert_value(files["Cell.gated.Gated.backward.0"]["output"][0], 3 * (gate + h * gate * (1 - gate) + 1))
    assert_value(files["Cell.same.Dropout.backward.0"]["output"][0], np.ones((4, 3)))
    if level == "mix":
        for gradient in files["Tensor.__mul__.3.backward"]["output"]:
            assert_value(gradient, h)
    else:
        assert files.names("Cell.") == files.names()


def test_each_namespace_has_its_prefix_and_inner_calls_are_left_out(dumping):
    x, early = randn(2, 2), ops.Exp()
    with dumping.step():
        ops.gelu(x), mint.add(x, x), mint.nn.functional.relu(x), sin(x), early(x), ops.tensor_add(x, x)
        x.t() @ (1 - x), x.shape, x.size, ops.shape(x), ops.is_tensor(x), x.asnumpy(), repr(x), list(x.shape)
        x[0] = 7
        with pytest.raises(ValueError):
            x.reshape(3)
        ops.Shape()(x), ops.typeof(x), ops.Primitive("TensorMove")(x)
    files = dumping.files()
    assert [name.removesuffix(".0.forward") for name in files.names()] == [
        "Functional.gelu",
        "Mint.add",
        "MintFunctional.relu",
        "Functional.sin",
        "Primitive.Exp.Exp",
        "Functional.tensor_add",
        "Tensor.t",
        "Tensor.__rsub__",
        "Tensor.__matmul__",
        "Tensor.__setitem__",
        "Tensor.reshape",
        "Primitive.TensorMove.TensorMove",
    ]
    assigned = files["Tensor.__setitem__.0.forward"]
    assert assigned["input_args"][0]["Max"] < assigned["output"][0]["Max"] == 7
    assert files["Tensor.reshape.0.forward"]["raised"] == "ValueError"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "int8", "int32", "int64", "uint8", "complex64"])
def test_any_dtype_shape_and_view(dumping, dtype):
    random = np.random.default_rng(zlib.crc32(dtype.encode()))
    array = random.integers(1, 100, random.integers(2, 6, 3))
    x = ms.Tensor(array.astype(np.float32)).astype(getattr(ms, dtype))
    with dumping.step(task="tensor", options={"summary_mode": "md5"}):
        x.transpose(2, 0, 1)
    files, expected = dumping.files(), array.transpose(2, 0, 1)
    (value,) = files["Tensor.transpose.0.forward"]["output"]
    assert_value(value, expected)
    np.testing.assert_array_equal(files.tensor(value), expected)
    bits = expected.astype(np.float32).view(np.uint32) >> 16
    raw = bits.astype(np.uint16) if dtype == "bfloat16" else expected.astype(dtype)
    assert (value["dtype"].lower(), value["md5"]) == (dtype, f"{zlib.crc32(raw.tobytes()):08x}")


def test_special_values(dumping):
    x = ms.Tensor([1.0, np.nan, np.inf])
    with dumping.step(task="tensor"):
        x > 0, x[:0], x[0], x.astype(ms.float16), mint.empty(3)
    files = dumping.files()
    flags, nothing, one = (
        files[f"Tensor.{name}.forward"]["output"][0] for name in ("__gt__.0", "__getitem__.0", "__getitem__.1")
    )
    assert (flags["Max"], flags["Min"], nothing["Max"], one["Norm"]) == (True, False, None, 1)
    assert files.tensor(one).shape == ()
    bad, dtype = files["Tensor.astype.0.forward"]["input_args"]
    assert (bad["nans"], bad["infs"], dtype) == (1, 1, {"type": "mindspore.dtype", "value": "Float16"})
    assert files["Mint.empty.0.forward"]["output"][0]["Max"] is None


def scaled_sine(a, b):
    return ops.sin(a) * b


def test_a_compiled_function_is_one_call(dumping):
    compiled, a, b = ms.jit(scaled_sine), randn(3), randn(3, seed=1)
    with dumping.step():
        for _ in range(2):
            ms.grad(compiled, (0, 1))(a, b)
    files = dumping.files()
    assert files.names() == [f"Jit.scaled_sine.{n}.{way}" for n in range(2) for way in ("forward", "backward")]
    a, b = a.asnumpy(), b.asnumpy()
    assert_value(files["Jit.scaled_sine.1.forward"]["output"][0], np.sin(a) * b)
    for value, expected in zip(files["Jit.scaled_sine.1.backward"]["output"], (np.cos(a) * b, np.sin(a)), strict=True):
        assert_value(value, expected)


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_recomputed_calls_are_marked(dumping, use_reentrant):
    model = nn.SequentialCell(Mlp(), nn.Tanh())
    model[0].recompute(use_reentrant=use_reentrant)
    with dumping.step(model):
        (_, gradients) = backward(model, randn(5, 3))
    files = dumping.files()
    assert [files[name]["is_recompute"] for name in files.names("fc1.Dense.forward")] == [False, True]
    assert len(files.names("fc1.Dense.backward")) == len(files.names("0.Mlp.backward")) == 1
    (name,) = files.names("fc1.Dense.parameters_grad")
    assert_value(files[name]["weight"][0], gradients[0])


def test_a_model_that_amp_has_rewritten_keeps_its_names(dumping, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    model = ms.amp.auto_mixed_precision(nn.SequentialCell(nn.Dense(3, 4), nn.ReLU()), "O1")
    with dumping.step(model, level="L0"):
        model(randn(5, 3))
    assert dumping.files().names() == ["Cell.0.Dense.forward.0", "Cell.1.ReLU.forward.0"]


def test_lists_of_models_tokens_and_units(dumping):
    models, x = [Mlp(), Mlp()], randn(5, 3)
    debugger = dumping.debugger(level="L0")
    debugger.start(models, token_range=[1, 1])
    for model in (*models, *models):
        model(x)
    debugger.step()
    assert dumping.files().names() == ["Cell.1.fc1.Dense.forward.0", "Cell.1.fc2.Dense.forward.0"]
    with dumping.step(step=1) as debugger:
        debugger.step()
        debugger.start()
        module_dump(models[0], "head")
        out = models[0](x)
        module_dump_end()
        out.sum()
    assert dumping.files(1).names() == ["Cell.head.Mlp.forward.0", "Tensor.sum.0.forward"]


def test_other_threads_count_only_inside_the_model(dumping):
    model, x = Mlp(), randn(5, 3)
    with dumping.step(model):
        thread = threading.Thread(target=lambda: model(x * 2))
        thread.start()
        thread.join()
    assert dumping.files().names("tanh") and not dumping.files().names("__mul__")


@pytest.fixture
def kernels(monkeypatch):
    module = types.ModuleType("kernels")
    module.fused, module.other = lambda x: ops.exp(x) * 2, lambda x: x + 1
    monkeypatch.setitem(sys.modules, "kernels", module)
    return module


def test_a_registered_function(dumping, kernels):
    debugger, fused, x = dumping.debugger(level="L1"), kernels.fused, randn(3)
    debugger.register_custom_api(kernels, "fused", "My")
    debugger.start()
    ms.grad(lambda x: kernels.fused(x))(x)
    debugger.restore_custom_api(kernels, "fused")
    debugger.step()
    assert kernels.fused is fused
    assert dumping.files().names() == ["My.fused.0.forward", "My.fused.0.backward"]
    assert_value(dumping.files()["My.fused.0.backward"]["output"][0], 2 * np.exp(x.asnumpy()))


def test_the_config_extends_the_list_of_apis(dumping, kernels):
    fused = kernels.fused
    groups = [{"prefix": "My", "owner": "kernels", "skip": "other"}, {"prefix": "Lost", "owner": "this"}]
    with dumping.step(extra_apis=groups):
        kernels.other(kernels.fused(randn(3)))
    files = dumping.files(gaps=1)
    assert files.names() == ["My.fused.0.forward", "Tensor.__add__.0.forward"]
    assert "this is not imported" in files.header["gaps"][0] and kernels.fused is fused
    with pytest.raises(InputError, match="owner"):
        dumping.debugger(extra_apis=[{"prefix": "My"}])


def test_a_collective_that_returns_its_result_is_read_after_wait(dumping, kernels):
    """As `comm_func` does, which has no kernels for the CPU."""

    class Handle:
        def wait(self):
            result[:] = 5

    result, wait = ops.zeros(2), Handle.wait
    kernels.all_sum = lambda x, async_op: (result, Handle())
    with dumping.step(extra_apis=[{"prefix": "My", "owner": "kernels", "communicates": True}]):
        kernels.all_sum(randn(2), async_op=True)[1].wait()
    total, handle = dumping.files()["My.all_sum.0.forward"]["output"]
    assert (total["Min"], handle, Handle.wait) == (5, None, wait)
