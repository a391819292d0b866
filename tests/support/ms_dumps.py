"""Small MindSpore models, and a check of a dump's values in float64 NumPy."""

import json

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from typer.testing import CliRunner

from dumps_to_tb.cli import app


def randn(*shape, seed=0):
    return ms.Tensor(np.random.default_rng(seed).standard_normal(shape).astype(np.float32))


def assert_value(value, expected):
    expected = np.asarray(expected.asnumpy() if isinstance(expected, ms.Tensor) else expected, np.float64)
    norm = np.sqrt((expected**2).sum()) if expected.ndim else expected
    assert value["shape"] == list(expected.shape)
    found = [value[key] for key in ("Max", "Min", "Mean", "Norm")]
    np.testing.assert_allclose(
        found, [expected.max(), expected.min(), expected.mean(), norm], rtol=1e-5, atol=1e-5 * abs(norm)
    )


class Mlp(nn.Cell):
    def __init__(self, act=ops.tanh):
        super().__init__()
        self.fc1, self.act, self.fc2 = nn.Dense(3, 4), act, nn.Dense(4, 2)

    def construct(self, x):
        return self.fc2(self.act(self.fc1(x)))


def backward(model, x):
    """The gradients of the sum of its output: the input's, and those of the parameters."""
    return ms.grad(lambda x: model(x).sum(), 0, model.trainable_params())(x)


def incidents_in(dump):
    """What `trainermon report` finds."""
    result = CliRunner().invoke(app, ["report", str(dump), "--json"])
    assert result.exit_code in (0, 1), result.stderr
    return json.loads(result.stdout)["incidents"]
