"""Dumps from inside compiled graphs. The oracle is the same model run eagerly with no debugger, or NumPy."""

import json
import subprocess
import sys

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, nn, ops

from dumps_to_tb import load_dump
from monitor import PrecisionDebugger
from monitor.integrations import graph_saving

X = np.linspace(-1, 2, 12, dtype=np.float32).reshape(3, 4)


class Gate(nn.Cell):
    def __init__(self):
        super().__init__()
        self.dense = nn.Dense(4, 4, has_bias=False)

    def construct(self, x, scale=1.0):
        return self.dense(x) * x * scale


class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.first, self.gate = nn.Dense(4, 4, has_bias=False), Gate()
        self.first.weight.set_data(Tensor(np.cos(np.arange(16, dtype=np.float32)).reshape(4, 4)))
        self.gate.dense.weight.set_data(Tensor(np.sin(np.arange(16, dtype=np.float32)).reshape(4, 4)))

    def construct(self, x):
        h = self.first(x)
        if h.sum() > -1000:
            h = self.gate(h, scale=0.5) + h
        return (self.gate(h) ** 2).sum()


def by_hand(net):
    """Values and gradients in float64, by entry and slot."""
    x, a, w = X.astype(float), net.first.weight.asnumpy().astype(float), net.gate.dense.weight.asnumpy().astype(float)
    h = x @ a.T
    mixed = (h @ w.T) * h * 0.5 + h
    out = (mixed @ w.T) * mixed
    to_mixed = 2 * out * (mixed @ w.T) + (2 * out * mixed) @ w
    to_h = 0.5 * (to_mixed * (h @ w.T) + (to_mixed * h) @ w)
    return {
        ("first.Dense.forward.0", "output.0"): h,
        ("gate.Gate.forward.1", "input.0"): mixed,
        ("gate.dense.Dense.forward.0", "parameters.weight"): w,
        ("gate.Gate.backward.1", "input.0"): 2 * out,
        ("gate.Gate.backward.1", "output.0"): to_mixed,
        ("first.Dense.backward.0", "input.0"): to_h + to_mixed,
        ("first.Dense.parameters_grad.0", "output.weight.0"): (to_h + to_mixed).T @ x,
        ("gate.dense.Dense.parameters_grad.0", "output.weight.0"): (2 * out * mixed).T @ mixed
        + (0.5 * to_mixed * h).T @ h,
    }


def read(root, name, step=0):
    (path,) = root.glob(f"step{step}/*/{name}.json")
    return json.loads(path.read_text())


def assert_values(root, expected):
    dump = load_dump(root)
    for (name, slot), values in expected.items():
        np.testing.assert_allclose(dump.tensor(f"Cell.{name}", slot), values, rtol=1e-4, atol=1e-4, err_msg=name)


@pytest.fixture
def graph_mode(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ms.set_context(mode=ms.GRAPH_MODE)
    yield
    ms.set_context(mode=ms.PYNATIVE_MODE)


def test_a_later_step_of_graph_mode_is_dumped_and_training_keeps_its_bits(graph_mode, tmp_path):
    def train(debugger):
        net, expected = Net(), None
        step = nn.TrainOneStepCell(net, nn.SGD(net.trainable_params(), 1e-4))
        for number in range(3):
            expected = by_hand(net) if number == 1 else expected
            if debugger:
                debugger.start(net)
            step(Tensor(X))
            if debugger:
                debugger.step()
        assert not any("construct" in vars(cell) for _, cell in net.cells_and_names())
        return [parameter.asnumpy().tobytes() for parameter in net.trainable_params()], expected

    root = tmp_path / "dump"
    weights, expected = train(PrecisionDebugger(task="tensor", level="L0", dump_path=root, step=[1]))
    assert weights == train(None)[0]
    assert_values(root, expected)
    dump = read(root, "dump", 1)
    assert [path.name for path in root.iterdir()] == ["step1"] and dump["complete"] and not dump["gaps"]
    assert dump["data"]["Cell.gate.Gate.forward.0"]["input_kwargs"] == {"scale": {"type": "float", "value": 0.5}}
    names = list(dump["data"])
    assert names.index("Cell.gate.dense.Dense.backward.0") < names.index("Cell.gate.Gate.backward.0") < len(names) - 2
    assert read(root, "construct", 1)["Cell.gate.dense.Dense.backward.1"] == "Cell.gate.Gate.backward.1"
    (frames,) = (frames for own, frames in read(root, "stack", 1).values() if "Cell.gate.dense.Dense.forward.0" in own)
    assert "self.dense(x)" in frames[0] and "self.gate(h" in frames[1]


def test_pynative_differentiates_a_jit_function_that_calls_a_cell_twice(tmp_path):
    """A cell with `bprop` in place of our tap made MindSpore's gradients wrong here."""
    net = Net()

    @ms.jit
    def loss(x):
        return net(x)

    gradients = ms.grad(loss, None, net.trainable_params())
    debugger = PrecisionDebugger(task="tensor", level="L0", dump_path=tmp_path)
    debugger.start(net)
    found = gradients(Tensor(X))
    debugger.close()

    expected = by_hand(net)
    for gradient, name in zip(found, ("first", "gate.dense"), strict=True):
        values = expected[f"{name}.Dense.parameters_grad.0", "output.weight.0"]
        np.testing.assert_allclose(gradient.asnumpy(), values, rtol=1e-4, atol=1e-4)
    assert_values(tmp_path, expected)
    assert not read(tmp_path, "dump")["gaps"]


def test_a_forward_dump_keeps_the_order_of_the_gradients_sums(graph_mode, tmp_path):
    class Inner(nn.Cell):
        def construct(self, x):
            return ops.sin(x) * x + ops.exp(x)

    class Outer(nn.Cell):
        def __init__(self):
            super().__init__()
            self.inner = Inner()

        def construct(self, x):
            return (ops.cos(x) * self.inner(x) * ops.tanh(x) + x * x).sum()

    x, net = Tensor(np.random.default_rng(0).normal(size=1000).astype(np.float32)), Outer()
    debugger = PrecisionDebugger({"level": "L0", "dump_path": tmp_path, "statistics": {"data_mode": ["forward"]}})
    debugger.start(net)
    dumped = ms.grad(net)(x).asnumpy()
    debugger.close()
    np.testing.assert_array_equal(dumped, ms.grad(Outer())(x).asnumpy())
    assert list(read(tmp_path, "dump")["data"]) == ["Cell.inner.Inner.forward.0"]


def test_what_a_graph_cannot_report_is_said(graph_mode, tmp_path):
    early, dynamic = Gate(), Gate()
    early(Tensor(X))
    dynamic.set_inputs(Tensor(shape=[None, 4], dtype=ms.float32))
    debugger = PrecisionDebugger(level="mix", dump_path=tmp_path / "dump")
    debugger.start([early, dynamic])
    early(Tensor(X))
    dynamic(Tensor(X))
    debugger.close()

    apis, too_late, unknown = read(tmp_path / "dump", "dump")["gaps"]
    assert "no API calls" in apis and "before start(model)" in too_late and "dynamic" in unknown


def test_values_and_gradients_are_saved_inside_a_graph(graph_mode, tmp_path):
    debugger = PrecisionDebugger(task="tensor", level="debug", dump_path=tmp_path / "own", step=[1])
    directory = str(tmp_path / "functions")

    class Saving(nn.Cell):
        def construct(self, x):
            debugger.save({"half": x.astype(ms.bfloat16), "rest": [3, x.sum(), ops.stop_gradient(x)[:0]]}, "seen")
            graph_saving.save(directory, "x", x)
            return (PrecisionDebugger.save_grad(x * 2, "doubled") * graph_saving.save_grad(directory, "x", x)).sum()

    gradient = ms.grad(Saving())
    for _ in range(2):
        np.testing.assert_array_equal(gradient(Tensor(X)).asnumpy(), 4 * X)
        debugger.step()
        graph_saving.step()

    seen = read(tmp_path / "own", "debug", 1)["data"]["seen.0.debug"]
    assert (seen["half"]["dtype"], seen["half"]["Max"], seen["rest"][0]["value"]) == ("BFloat16", 2, 3)
    assert [one["shape"] for one in seen["rest"][1:]] == [[], [0, 4]]
    np.testing.assert_array_equal(load_dump(tmp_path / "own").tensor("doubled_grad.0.debug", "output"), X)
    np.testing.assert_array_equal(load_dump(directory).tensor("x_grad.1.debug", "output", step=1), 2 * X)


KERNEL_JOB = """
import mindspore as ms, numpy as np
from mindspore import nn, ops
from monitor import PrecisionDebugger

class Root(nn.Cell):
    def construct(self, x):
        return ops.sqrt(x)

class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.dense, self.root = nn.Dense(2, 2, weight_init="ones", bias_init="zeros"), Root()

    def construct(self, x):
        return self.root(self.dense(x)).sum()

debugger = PrecisionDebugger(task="tensor", level="L2", dump_path="dump", step=[1, 2])
ms.set_context(mode=ms.GRAPH_MODE)
net = Net()
train = nn.TrainOneStepCell(net, nn.SGD(net.trainable_params(), 0.0))
for value in (1, 2, -1, 3):
    net(ms.Tensor(np.full((3, 2), 8, np.float32)))  # another graph, outside the dump
    debugger.start()
    train(ms.Tensor(np.full((3, 2), value, np.float32)))
    debugger.stop()
    debugger.step()
"""


@pytest.mark.slow
def test_kernels_of_the_chosen_steps_are_read_back(tmp_path):
    """In a process of its own, since MindSpore reads the config once."""
    from dumps_to_tb.dump_files import dump_at
    from dumps_to_tb.dump_index.finder import DumpFinder
    from dumps_to_tb.report import diagnose_dump

    (tmp_path / "job.py").write_text(KERNEL_JOB)
    subprocess.run([sys.executable, "job.py"], cwd=tmp_path, check=True, timeout=600)

    dump = load_dump(root := tmp_path / "dump")
    assert dump.steps == [1, 2] and DumpFinder(tmp_path).find().dumps == [root]
    np.testing.assert_array_equal(dump.tensor("Kernel.Sqrt.0.forward", "output.0", step=1), np.full((3, 2), 2))
    assert "Kernel.Sqrt.1.forward" not in set(dump.stats(step=1).name) and not list(root.glob("kernels/**/*.npy"))
    incident = diagnose_dump(dump_at(root)).verdict.incidents[0]
    assert (incident.step, incident.name, incident.phase) == (2, "Kernel.Sqrt.0.forward", "forward")
    assert incident.source.endswith("job.py:8")
    assert read(root, "construct", 2)["Kernel.Sqrt.0.forward"] == "Cell.root.Root.forward.0"


def test_the_config_for_ascend_is_msprobes(tmp_path):
    from monitor.config.dump_settings import load_dump_settings
    from monitor.mindspore.dump.graph.kernels import kernel_config

    options = {"list": ["MatMul"], "data_mode": ["output"], "device": "device"}
    settings = load_dump_settings({"level": "L2", "step": [0, "4-6"], "statistics": options})
    by_kernel, whole = (kernel_config(settings, tmp_path, "Ascend", one) for one in (False, True))
    common = by_kernel["common_dump_settings"]
    assert [common[key] for key in ("saved_data", "dump_mode", "kernels", "input_output")] == [
        "statistic",
        1,
        ["MatMul"],
        2,
    ]
    assert by_kernel["e2e_dump_settings"]["stat_calc_mode"] == "device"
    assert whole["common_dump_settings"]["iteration"] == "0|4-6" and "e2e_dump_settings" not in whole
