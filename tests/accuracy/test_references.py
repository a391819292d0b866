"""Operators that torch does not have: Ascend's, MindSpore's and one's own. NumPy computes what they returned."""

import json
import subprocess

import numpy as np
import pytest
import torch
from accuracy.checked import check, dumped, having
from support.kernels import ascend

random = np.random.default_rng(0)


def values(*shape):
    return random.normal(size=shape).astype(np.float32)


class Written:
    """A tensor dump, as msprobe writes one."""

    def __init__(self, path, framework):
        self.path, self.framework, self.data = path, framework, {}
        (path / "dump_tensor_data").mkdir(parents=True)

    def add(self, label, args, kwargs, *outputs, gradients=None):
        """Twice: as it should be, and with its first result 1% too large."""
        for factor in (1, 1.01):
            name = f"{label}.{sum(key.startswith(f'{label}.') and 'forward' in key for key in self.data)}"
            results = [np.float32(outputs[0] * factor), *map(np.float32, outputs[1:])]
            self.data[f"{name}.forward"] = self._described(
                {"input_args": args, "input_kwargs": kwargs, "output": results}
            )
            if gradients:
                sides = {"input": gradients[:1], "output": [np.float32(one * factor) for one in gradients[1:]]}
                self.data[f"{name}.backward"] = self._described(sides)

    def expect_only_the_second_of_each_to_fail(self, *options):
        (self.path / "dump.json").write_text(json.dumps({"task": "tensor", "data": self.data}))
        calls = check(self.path, *options)
        expected = {name: ("pass", "error")[int(name.split(".")[-2]) % 2] for name in self.data}
        found = {name: call["status"] for name, call in calls.items()}
        assert found == expected, [(name, calls[name]["message"]) for name in found if found[name] != expected[name]]

    def _described(self, value):
        if isinstance(value, dict):
            return {key: self._described(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._described, value))
        if not isinstance(value, np.ndarray | np.generic):
            return None if value is None else {"type": type(value).__name__, "value": value}
        name = f"{len(list((self.path / 'dump_tensor_data').iterdir()))}.npy"
        np.save(self.path / "dump_tensor_data" / name, value)
        dtype = f"torch.{value.dtype}" if self.framework == "torch" else value.dtype.name.capitalize()
        described = {"type": f"{self.framework}.Tensor", "dtype": dtype, "shape": value.shape, "data_name": name}
        return described | ({"requires_grad": value.dtype.kind == "f"} if self.framework == "torch" else {})


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def test_rms_norm_rotary_and_swiglu(tmp_path):
    dump, (x, cos, sin, given), gamma = Written(tmp_path / "dump", "torch"), values(4, 2, 3, 8), values(8)
    inverse = 1 / np.sqrt(np.mean(x.astype(float) ** 2, -1, keepdims=True) + 0.01)
    normed, pulled = x * inverse, given * gamma
    to_x = inverse * (pulled - normed * np.mean(pulled * normed, -1, keepdims=True))
    gradients = [given, to_x, (given * normed).sum((0, 1))]
    dump.add("NPU.npu_rms_norm", [x, gamma], {"epsilon": 0.01}, normed * gamma, inverse, gradients=gradients)
    turned = 1j * (x[..., :4] + 1j * x[..., 4:])
    dump.add("NPU.npu_rotary_mul", [x, cos, sin], {}, x * cos + np.concatenate([turned.real, turned.imag], -1) * sin)
    paired = (1j * x.view(np.complex64)).view(np.float32)
    dump.add("NPU.npu_rotary_mul", [x, cos, sin, "interleave"], {}, x * cos + paired * sin)
    dump.add("NPU.npu_swiglu", [x], {"dim": -1}, x[..., :4] / (1 + np.exp(-x[..., :4])) * x[..., 4:])
    dump.expect_only_the_second_of_each_to_fail()


def test_fused_attention_in_each_layout_and_sparse_mode(tmp_path):
    dump, triangle = Written(tmp_path / "dump", "torch"), np.triu(np.ones((8, 8), bool), 1)
    query, key, value = values(2, 5, 4, 8), values(2, 6, 2, 8), values(2, 6, 2, 8)
    layouts = {
        "BSND": lambda x: x,
        "BNSD": lambda x: x.swapaxes(1, 2),
        "BSH": lambda x: x.reshape(*x.shape[:2], -1),
        "SBH": lambda x: x.reshape(*x.shape[:2], -1).swapaxes(0, 1),
        "TND": lambda x: x.reshape(-1, *x.shape[2:]),
    }
    for layout, options in [
        ("BSND", {"pse": values(2, 4, 5, 6)}),
        ("BNSD", {"atten_mask": triangle[:5, :6], "sparse_mode": 1}),
        ("BSH", {"atten_mask": triangle, "sparse_mode": 2}),
        ("SBH", {"atten_mask": triangle, "sparse_mode": 4, "pre_tockens": 2, "next_tockens": 1}),
        ("BSH", {"atten_mask": triangle, "sparse_mode": 6, "prefix": [3, 4]}),
        ("TND", {"atten_mask": triangle, "sparse_mode": 3, "actual_seq_qlen": [5, 10], "actual_seq_kvlen": [6, 12]}),
    ]:
        operands, options = [layouts[layout](one) for one in (query, key, value)], options | {"scale": 0.25}
        tensors = {name: torch.tensor(one) if isinstance(one, np.ndarray) else one for name, one in options.items()}
        rows = ascend.fusion_attention(*map(torch.tensor, operands), 4, layout, **tensors)[0].numpy()
        dump.add(
            "NPU.npu_fusion_attention", [*operands, 4, layout], options, layouts[layout](rows.reshape(query.shape))
        )
    dump.expect_only_the_second_of_each_to_fail()


def test_mindspore_calls(tmp_path):
    dump, (x, y), given = Written(tmp_path / "dump", "mindspore"), values(2, 4, 4), values(4, 4)
    cube, classes = values(2, 3, 4), np.array([1, 0, 3, 1], np.int32)
    dump.add("Mint.matmul", [x, y], {}, x @ y, gradients=[given, given @ y.T, x.T @ given])
    dump.add("Tensor.__sub__", [x, y], {}, x - y, gradients=[given, given, -given])
    dump.add("MintFunctional.softmax", [x, 0], {}, softmax(x, 0))
    dump.add("MintFunctional.cross_entropy", [x, classes], {}, -np.log(softmax(x))[range(4), classes].mean())
    dump.add("Tensor.sum", [cube], {"axis": 1, "keepdims": True}, cube.sum(1, keepdims=True))
    dump.add("Tensor.transpose", [cube, 2, 0, 1], {}, cube.transpose(2, 0, 1))
    dump.add("Functional.softmax", [cube], {}, softmax(cube))
    dump.add("Functional.leaky_relu", [x], {}, np.maximum(x, 0.2 * x))
    dump.add("Functional.gather", [x, classes, 1], {}, x[:, classes])
    dump.add("Primitive.matmul.MatMul", [x, y], {"transpose_a": False, "transpose_b": True}, x @ y.T)
    dump.add("Primitive.bias_add.BiasAdd", [cube, x[0, :3]], {"data_format": "NCHW"}, cube + x[0, :3, None])
    dump.expect_only_the_second_of_each_to_fail()


def test_mindspores_losses_take_their_reduction_by_position(tmp_path):
    dump, (x, y), classes = Written(tmp_path / "dump", "mindspore"), values(2, 4, 4), np.array([1, 0, 3, 2], np.int32)
    gap, chance, truth = np.abs(x.astype(float) - y), 1 / (1 + np.exp(-x.astype(float))), np.float32(y > 0)
    dump.add("Functional.mse_loss", [x, y, "sum"], {}, (gap**2).sum())
    dump.add("MintFunctional.l1_loss", [x, y, "none"], {}, gap)
    dump.add("MintFunctional.smooth_l1_loss", [x, y, "sum", 16.0], {}, (gap**2).sum() / 32)
    entropy = -np.log(np.where(truth, chance, 1 - chance)).sum()
    dump.add("MintFunctional.binary_cross_entropy_with_logits", [x, truth, None, "sum"], {}, entropy)
    dump.add("MintFunctional.nll_loss", [x, classes, None, 1, "none"], {}, -x[range(4), classes] * (classes != 1))
    dump.add(
        "Functional.cross_entropy", [x, classes, None, 1, "sum"], {}, -np.log(softmax(x))[[1, 2, 3], [0, 3, 2]].sum()
    )
    dump.expect_only_the_second_of_each_to_fail()


def test_mindspore_has_other_defaults_for_grids_and_another_order_to_flatten(tmp_path):
    dump, (x, y), cube = Written(tmp_path / "dump", "mindspore"), values(2, 4), values(2, 3, 4)
    dump.add("Functional.meshgrid", [x, y], {}, *np.meshgrid(x, y))
    dump.add("Functional.meshgrid", [x, y], {"indexing": "ij"}, *np.meshgrid(x, y, indexing="ij"))
    dump.add("Functional.flatten", [cube], {}, cube.reshape(2, 12))
    dump.add("Functional.flatten", [cube, "F"], {}, cube.T.reshape(4, 6))
    dump.expect_only_the_second_of_each_to_fail()


def test_mindspores_batch_norm_and_max_pool(tmp_path):
    dump, (x, given), (scale, bias, mean) = Written(tmp_path / "dump", "mindspore"), values(2, 2, 3, 4, 4), values(3, 3)
    operands, each = [x, scale, bias, mean, np.ones(3, np.float32)], np.s_[:, None, None]
    batch = x.astype(float).mean((0, 2, 3)), x.astype(float).var((0, 2, 3))
    for is_training, (centre, variance) in {True: batch, False: operands[3:]}.items():
        normed = (x - centre[each]) / np.sqrt(variance[each] + 0.01)
        attributes = {"is_training": is_training, "epsilon": 0.01, "momentum": 0.1}
        dump.add("Primitive.norm.BatchNorm", operands, attributes, normed * scale[each] + bias[each])
    largest = x.reshape(2, 3, 2, 2, 2, 2).max((3, 5))
    spread = np.kron(given[..., :2, :2], np.ones((2, 2))) * (x == np.kron(largest, np.ones((2, 2))))
    attributes = {"kernel_size": 2, "strides": 2, "pad_mode": "VALID"}
    dump.add("Primitive.pool.MaxPool", [x], attributes, largest, gradients=[given[..., :2, :2], spread])
    x[..., 3, :], x[..., 3] = -np.inf, -np.inf
    padded = x.reshape(2, 3, 2, 2, 2, 2).max((3, 5))
    dump.add("Primitive.pool.MaxPool", [x[..., :3, :3]], attributes | {"pad_mode": "SAME"}, padded)
    dump.expect_only_the_second_of_each_to_fail()


def test_mindspore_takes_the_dtype_of_a_new_tensor_by_position(tmp_path):
    dump, x = Written(tmp_path / "dump", "mindspore"), values(2)
    dump.add("Functional.ones", [[2, 3], None], {}, np.ones((2, 3)))
    dump.add("Functional.eye", [2, None, None], {}, np.eye(2))
    dump.add("Tensor.new_ones", [x, [3], None], {}, np.ones(3))
    dump.add("Functional.zeros", [[2, 3], None], {}, np.zeros((2, 3)))
    dump.data["Functional.zeros.1.forward"]["output"] = dump.data["Functional.ones.0.forward"]["output"]
    for name in ("ones", "eye", "zeros"):
        dump.data[f"Functional.{name}.0.forward"]["input_args"][-1] = {"type": "mindspore.dtype", "value": "Float32"}
    dump.expect_only_the_second_of_each_to_fail()


@pytest.mark.slow
def test_the_script_of_a_primitive_runs_in_mindspore(tmp_path, mindspore_python):
    dump, (x, y) = Written(tmp_path / "dump", "mindspore"), values(2, 4, 4)
    dump.add("Primitive.matmul.MatMul", [x, y], {"transpose_a": False, "transpose_b": True}, x @ y.T)
    dump.expect_only_the_second_of_each_to_fail("-o", tmp_path / "check", "--scripts")
    (script,) = (tmp_path / "check" / "scripts").glob("*.py")
    done = subprocess.run([mindspore_python, script], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "It is right on cpu." in done.stdout, done.stderr


def test_upstreams_dumps_say_what_is_missing_to_run_them(samples, tmp_path):
    root = samples / "upstream" / "mindspore_vs_pytorch"
    calls = check(root / "mindspore_data", "-o", tmp_path, "--allow", "RmsNorm,all_reduce")
    assert [call["message"].split()[-1] for call in calls.values()] == ["ranks.", "attributes."]
    calls = check(root / "pytorch_data", "-o", tmp_path, "--allow", "npu_fusion_attention,__or__")
    assert [call["status"] for call in calls.values()] == ["pass", "skipped", "skipped"]
    assert "kernel is not installed" in calls["NPU.npu_fusion_attention.0.backward"]["message"]


@pytest.mark.parametrize("task", ["tensor", "statistics"])
def test_a_reference_of_ones_own(tmp_path, task):
    @torch.library.custom_op(f"checked::cube_{task}", mutates_args=())
    def cube(x: torch.Tensor) -> torch.Tensor:
        return x * x * x

    def save(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    cube.register_autograd(lambda ctx, gradient: gradient * 2 * ctx.saved_tensors[0] ** 2, setup_context=save)
    x, label = torch.randn(9, requires_grad=True), f"checked.cube_{task}"
    path = dumped(tmp_path, lambda: cube(x).sum().backward(), task)
    assert having("skipped", check(path)) == [f"{label}.0.forward", f"{label}.0.backward"]
    file = tmp_path / "references.py"
    file.write_text(f"from monitor.accuracy import register_reference\nregister_reference({label!r})(lambda x: x**3)")
    calls = check(path, "--references", file)
    assert (having("error", calls), having("skipped", calls)) == ([f"{label}.0.backward"], [])
