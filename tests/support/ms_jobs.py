"""Small MindSpore jobs, and what they should record by float64 NumPy."""

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops
from mindspore.graph.api import _pynative_executor

from support import oracle


def recover():
    """After an exception in a gradient's forward, MindSpore takes all that follows for a part of that forward."""
    if _pynative_executor.grad_flag():
        _pynative_executor.clear_res()


def seeded(cell, seed=0):
    random = np.random.default_rng(seed)
    for parameter in cell.trainable_params():
        if parameter.ndim > 1:
            values = random.normal(0, np.prod(parameter.shape[1:]) ** -0.5, parameter.shape)
            parameter.set_data(Tensor(values, parameter.dtype))
        elif "bias" in parameter.name:
            parameter.set_data(Tensor(random.normal(0, 0.1, parameter.shape), parameter.dtype))
    return cell.set_train()


class Mlp(nn.Cell):
    def __init__(self):
        super().__init__()
        self.first, self.act, self.last = nn.Dense(6, 16), nn.Tanh(), nn.Dense(16, 3)

    def construct(self, x):
        return self.last(self.act(self.first(x)))


def batches(count, seed=1):
    random = np.random.default_rng(seed)
    return [tuple(Tensor(random.normal(size=(8, width)), ms.float32) for width in (6, 3)) for _ in range(count)]


def array(tensor):
    return tensor.astype(ms.float32).asnumpy().astype(np.float64)


def weights(cell):
    return {name: array(parameter) for name, parameter in cell.parameters_and_names() if parameter.requires_grad}


def mlp_by_hand(w, x, y):
    """The loss, activations, their gradients and the weights' gradients of `Mlp` under a mean squared error."""
    x, y = array(x), array(y)
    first = x @ w["first.weight"].T + w["first.bias"]
    act = np.tanh(first)
    last = act @ w["last.weight"].T + w["last.bias"]
    d_last = 2 * (last - y) / y.size
    d_act = d_last @ w["last.weight"]
    d_first = d_act * (1 - act**2)

    def named(first, act, last):
        values = (first, first, act, act, last, last)
        return dict(
            zip(
                ("first.output", "act.input", "act.output", "last.input", "last.output", ".output"), values, strict=True
            )
        )

    gradients = {"first.weight": d_first.T @ x, "first.bias": d_first.sum(0)}
    gradients |= {"last.weight": d_last.T @ act, "last.bias": d_last.sum(0)}
    activations = named(first, act, last) | {".input": x, "first.input": x}
    return np.mean((last - y) ** 2), activations, named(d_first, d_act, d_last), gradients


def assert_mlp_step(run, step, before, after, batch, rtol=2e-5):
    loss, activations, activation_gradients, gradients = mlp_by_hand(before, *batch)
    expected = {"actv": activations, "actv_grad": activation_gradients, "param_origin": before, "param_updated": after}
    expected |= {"grad_unreduced": gradients, "grad_reduced": gradients}
    expected["update"] = {name: after[name] - before[name] for name in before}
    for kind, values in expected.items():
        oracle.assert_table(run.stats(kind), values, rtol, step=step)
    np.testing.assert_allclose(scalars(run, "loss")[step], loss, rtol)


def scalars(run, name):
    rows = run.stats("scalars")
    return rows[rows.name == name].set_index("step").value.to_dict()


def stepper(net, opt, loss=ops.mse_loss):
    def forward(x, y):
        return loss(net(x), y)

    differentiate = ms.value_and_grad(forward, None, opt.parameters)

    def step(x, y):
        value, gradients = differentiate(x, y)
        opt(gradients)
        return value

    return step


class ScaledOnCpu(nn.TrainOneStepWithLossScaleCell):
    """MindSpore's own test for an overflow needs a device."""

    def get_overflow_status(self, status, gradients):
        total = Tensor(0.0, ms.float32)
        for gradient in gradients:
            total = total + gradient.abs().sum()
        return ~ops.isfinite(total)


class Block(nn.Cell):
    """Uses its input several times, so that the order of the backward's sums shows in the bits."""

    def __init__(self, width=8, heads=2, drop=None):
        super().__init__()
        self.heads = heads
        self.q, self.k, self.v, self.out = (nn.Dense(width, width) for _ in range(4))
        self.norm, self.drop = nn.LayerNorm((width,)), drop or nn.Identity()

    def split(self, x):
        return x.reshape(x.shape[0], x.shape[1], self.heads, -1).swapaxes(1, 2)

    def construct(self, x, *, gain=1.0):
        scores = ops.matmul(self.split(self.q(x)), self.split(self.k(x)).swapaxes(2, 3)) * gain
        mixed = ops.matmul(ops.softmax(scores), self.split(self.v(x))).swapaxes(1, 2).reshape(x.shape)
        return self.norm(x + self.drop(self.out(mixed))), scores
