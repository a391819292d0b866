import sys

import mindspore as ms
import numpy as np
import pytest
from support import mindtorch
from support.ms_dumps import assert_value, randn


@pytest.mark.parametrize("level", ["mix", "L1"])
def test_a_mindtorch_model_is_dumped_under_torchs_names(dumping, monkeypatch, level):
    torch = mindtorch.package()
    monkeypatch.setitem(sys.modules, "mindtorch", torch)
    monkeypatch.setitem(sys.modules, "torch", torch)

    class Net(torch.nn.Module):
        def forward(self, x):
            return torch.is_tensor(x) and torch.tanh(self.fc(x)).sum()

    model, x, weight, call = Net(), randn(5, 3), randn(2, 3, seed=1), torch.nn.Module.__call__
    model.fc = torch.nn.Linear(weight)
    with dumping.step(model if level == "mix" else None):
        ms.grad(lambda x: model(x), None, [model.fc.weight])(x)
    files = dumping.files()
    modules = ["Module.fc.Linear.forward.0"] * (level == "mix")
    apis = ["Functional.linear.0.forward", *modules, "Torch.tanh.0.forward", "Tensor.sum.0.forward"]
    assert files.names("forward") == apis and torch.nn.Module.__call__ is call
    expected = (1 - np.tanh(x.asnumpy() @ weight.asnumpy().T) ** 2).T @ x.asnumpy()
    assert_value(files["Functional.linear.0.backward"]["output"][1], expected)
    if level == "mix":
        assert_value(files["Module.fc.Linear.parameters_grad.0"]["weight"][0], expected)
