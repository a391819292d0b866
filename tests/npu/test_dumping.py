"""Dumps on a simulated NPU."""

import json

import pytest
import torch
from support.dumps import assert_value, tensor_values
from support.models import mlp

pytestmark = pytest.mark.slow


def leaf(*shape):
    return torch.randn(shape).to("npu").requires_grad_()


def test_custom_operators_have_their_names_and_wait_for_nothing(torch_npu, dumping):
    x, gamma = leaf(3, 4), leaf(4)
    torch_npu.chip.waits.clear()
    with dumping.step():
        first, _ = torch_npu.npu_rms_norm(x, gamma, epsilon=1e-5)
        second, _ = torch.ops.npu.npu_rms_norm.default(first, gamma.detach())
        second.sum().backward()
        torch_npu.get_npu_format(x)
        torch_npu.empty_with_format([2], device="npu")
        assert torch_npu.chip.waits == []
    files = dumping.files()
    ends = ("0.forward", "1.forward", "1.backward", "0.backward")
    assert files.names("NPU") == [*(f"NPU.npu_rms_norm.{end}" for end in ends), "NPU.empty_with_format.0.forward"]
    assert_value(files["NPU.npu_rms_norm.0.forward"]["input_args"][0], x)
    assert_value(files["NPU.npu_rms_norm.1.forward"]["output"][0], second)
    assert files["NPU.npu_rms_norm.0.forward"]["input_kwargs"] == {"epsilon": {"type": "float", "value": 1e-5}}
    by_shape = {len(value["shape"]): value for value in tensor_values(files["NPU.npu_rms_norm.0.backward"]["output"])}
    assert_value(by_shape[2], x.grad)
    assert_value(by_shape[1], gamma.grad)
    assert files["NPU.empty_with_format.0.forward"]["output"][0]["Max"] is None


def test_tensors_are_saved_for_the_cpu(torch_npu, dumping):
    x = leaf(3, 4)
    with dumping.step(task="tensor", options={"summary_mode": "md5"}):
        result = x.T.tanh()
    files = dumping.files()
    saved = files.tensor(files["Tensor.tanh.0.forward"]["output"][0])
    assert saved.is_cpu and torch.equal(saved, result.cpu())


def test_a_weight_is_read_again_after_a_fused_step(torch_npu, dumping):
    model, inputs = mlp().to("npu"), leaf(5, 8)
    optimizer = torch_npu.optim.NpuFusedAdam(model.parameters(), 0.1)
    model(inputs).sum().backward()
    optimizer.step()
    with dumping.step():
        model(inputs)
        optimizer.step()
        model(inputs)
    assert_value(dumping.files()["Functional.linear.3.forward"]["input_args"][1], model[2].weight)


def test_nothing_is_added_to_a_captured_graph(torch_npu, dumping):
    x = leaf(3)
    torch_npu.chip.reset()
    torch_npu.chip.is_capturing = True
    with dumping.step():
        x.tanh()
    assert list(torch_npu.chip.operators) == ["aten::tanh"]


def two_products(x, weight):
    hidden = torch.mm(x.tanh(), weight)
    torch.mm(hidden.exp(), weight).sum().backward()
    return x.grad.cpu(), weight.grad.cpu()


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("Torch.mm.1.forward", ["mm"]),
        ("Torch.mm.0.backward", ["mm", "mm"]),
        ("Tensor.tanh.0.backward", ["tanh_backward"]),
    ],
)
def test_the_kernel_dump_is_on_for_one_call(torch_npu, dumping, name, kernels):
    plain = two_products(leaf(3, 3), leaf(3, 3))
    torch.manual_seed(0)
    x, weight = leaf(3, 3), leaf(3, 3)
    with dumping.step(task="tensor", level="L2", options={"list": [name]}):
        torch.testing.assert_close(two_products(x, weight), plain, rtol=0, atol=0)
    assert torch_npu.chip.kernels == kernels
    assert torch_npu.chip.dump_calls == ["synchronize", "init_dump", "set_dump", "synchronize", "finalize_dump"]
    files, step = dumping.files(rank="proc*"), dumping.root / "step0"
    assert files.names() == [name]
    options = {"dump_list": [{}], "dump_path": str(step), "dump_op_switch": "on", "dump_mode": "all"}
    assert json.loads((step / "kernel_config_0.json").read_text()) == {"dump": options}
    assert files[name]["kernel_config"] == "kernel_config_0.json"


def test_the_kernel_dump_ends_with_a_call_that_raises(torch_npu, dumping):
    with dumping.step(task="tensor", level="L2", options={"list": ["Torch.mm.0.forward"], "data_mode": ["input"]}):
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            torch.mm(leaf(2, 3), leaf(2, 3))
        assert torch_npu.chip.dump_calls[-1] == "finalize_dump"
    assert json.loads((dumping.root / "step0" / "kernel_config_0.json").read_text())["dump"]["dump_mode"] == "input"


def test_a_kernel_dump_that_fails_costs_no_training(torch_npu, dumping, monkeypatch):
    def refuse(path):
        raise RuntimeError("aclmdlSetDump failed")

    monkeypatch.setattr(torch_npu.npu, "set_dump", refuse)
    with dumping.step(task="tensor", level="L2", options={"list": ["Torch.mm.0.backward"]}):
        two_products(leaf(3, 3), leaf(3, 3))
    assert torch_npu.chip.dump_calls[-1] == "finalize_dump"
    assert "aclmdlSetDump failed" in dumping.files(rank="proc*", gaps=1).header["gaps"][0]


def flags(files):
    return {name: entry["is_nan"] for name, entry in files.data.items()}


def test_nan_check_names_the_call_and_leaves_the_register_set(torch_npu, dumping, caplog):
    x = torch.full((3,), 6.0, dtype=torch.float16, device="npu")
    torch_npu.chip.reset(saturates=True)
    with dumping.step(task="nan_check"):
        x.exp().exp().log()
        assert torch_npu.chip.waits == []
    files = dumping.files(gaps=1)
    assert flags(files) == {"Tensor.exp.0.forward": False, "Tensor.exp.1.forward": True, "Tensor.log.0.forward": None}
    assert files["Tensor.exp.1.forward"]["output"][0]["Max"] == 65504
    assert torch_npu.chip.overflowed and "Tensor.exp.1.forward overflowed" in caplog.text


def test_nan_check_finds_a_backward(torch_npu, dumping):
    x = torch.zeros(3, device="npu", requires_grad=True)
    torch_npu.chip.reset(saturates=True)
    with dumping.step(task="nan_check"):
        x.sqrt().sum().backward()
    found = flags(dumping.files())
    assert found.pop("Tensor.sqrt.0.backward") is True and list(found.values()) == [False] * 3


def test_nan_check_blames_no_listed_call_for_another(torch_npu, dumping):
    x = torch.zeros(3, device="npu")
    torch_npu.chip.reset(saturates=True)
    with dumping.step(task="nan_check", options={"list": ["tanh"]}):
        x.tanh().log().tanh()
    assert flags(dumping.files(gaps=1)) == {"Tensor.tanh.0.forward": False, "Tensor.tanh.1.forward": None}


def test_nan_check_says_when_there_is_no_register(torch_npu, dumping):
    x = torch.zeros(3, device="npu")
    with dumping.step(task="nan_check"):
        x.log()
    files = dumping.files(gaps=1)
    assert flags(files) == {"Tensor.log.0.forward": None} and "INF_NAN mode" in files.header["gaps"][0]
