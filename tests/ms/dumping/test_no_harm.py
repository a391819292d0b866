import copy
import gc
import pickle
import weakref

import mindspore as ms
import numpy as np
import pytest
from mindspore import mint, nn, ops
from mindspore.ops import tanh
from support.dump_files import Files
from support.ms_dumps import Mlp, backward, randn

from monitor import PrecisionDebugger, TrainerMon, seed_all
from monitor.mindspore.dump.tensors import MindSporeTensors


class Doubled(nn.Cell):
    def construct(self, x):
        return x * 2

    def bprop(self, x, out, gradient):
        return (gradient * 2,)


class Compiled(nn.Cell):
    def __init__(self):
        super().__init__()
        self.fc, self.act = nn.Dense(8, 8), ops.relu

    @ms.jit
    def construct(self, x):
        return self.act(self.fc(x)) + tanh(x)


class Everything(nn.Cell):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(16, 8), nn.BatchNorm1d(8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, batch_first=True)
        self.again = nn.SequentialCell(nn.Dense(8, 8), nn.GELU())
        self.again.recompute()
        self.doubled, self.fused = Doubled(), Compiled()

    def construct(self, tokens):
        h = self.layer(self.embedding(tokens)).reshape(-1, 8)
        h = self.fused(self.doubled(self.again(self.norm(h)))) + h * h
        h[0] = 0.5
        return ops.cross_entropy(mint.matmul(h, self.embedding.embedding_table.T), tokens.reshape(-1))


def train(debugger):
    seed_all(3)
    model = Everything().set_train()
    step = nn.TrainOneStepCell(model, nn.Momentum(model.trainable_params(), 0.1, 0.9))
    for _ in range(3):
        tokens = ms.Tensor(np.random.randint(0, 16, (2, 5), np.int32))
        debugger and debugger.start(model)
        step(tokens)
        debugger and debugger.step()
    return [one.asnumpy().tobytes() for one in (*model.get_parameters(), ops.randn(2))]


def test_training_is_bit_identical(dumping):
    # Step 0 compiles under the dump, and step 1 runs what it compiled.
    assert train(dumping.debugger("tensor", step=[0, 2])) == train(None)
    for step in (0, 2):
        names = dumping.files(step).names("backward")
        assert {"Cell.layer.TransformerEncoderLayer.backward.0", "Cell.doubled.Doubled.backward.0"} < set(names)
        assert "Jit.Compiled.0.backward" in names


def everything_that_is_wrapped(model):
    owners = (ops, mint, mint.nn.functional, ms.Tensor, nn.Cell, ops.Primitive, ops.Add, ms.graph.api._JitExecutor)
    members = [dict(vars(owner)) for owner in (*owners, ms._c_expression.JitExecutor_)]
    ids = [{name: id(value) for name, value in one.items() if callable(value)} for one in members]
    return ids, tanh, model.act, [one.hooks() for one in model.trainable_params()]


def test_two_debuggers_are_independent_and_leave_nothing(dumping, tmp_path):
    model, x = Mlp(), randn(5, 3)
    backward(model, x)
    before = everything_that_is_wrapped(model)
    first, second = dumping.debugger(level="L0"), PrecisionDebugger(level="L1", dump_path=tmp_path / "second")
    first.start(model)
    second.start()
    backward(model, x)
    assert everything_that_is_wrapped(model) != before
    first.forward_backward_dump_end()
    model(x)
    second.close()
    assert everything_that_is_wrapped(model) == before
    assert len(dumping.files().names("Dense.forward")) == len(Files(tmp_path / "second").names("tanh.1")) * 2 == 2
    assert not dumping.files().names("tanh")


def test_a_monitor_changes_no_entry(dumping, tmp_path):
    def entries(config):
        seed_all()
        model = Mlp().set_train()
        optimizer = nn.SGD(model.trainable_params())
        monitor = config and TrainerMon(config).monitor(model, optimizer)
        with dumping.step(model):
            optimizer(backward(model, randn(5, 3))[1])
        monitor and monitor.close()
        return dumping.files().data

    plain = entries(None)
    assert entries({"output_dir": tmp_path / "run"}) == plain and "Jit.SGD.0.forward" in plain


def test_a_function_taken_during_a_dump_still_compiles_and_is_dumped_later(dumping):
    with dumping.step():
        model = Mlp(ops.relu)
    x = randn(5, 3)
    np.testing.assert_allclose(ms.jit(model)(x).asnumpy(), model(x).asnumpy(), rtol=1e-5)
    with dumping.step(model):
        model(x)
    assert dumping.files().names("relu") == ["Functional.relu.0.forward"]


def test_a_model_can_be_copied_during_a_dump_and_is_not_kept(dumping):
    model = Mlp()
    with dumping.step(model):
        backward(model, randn(5, 3))
        assert copy.deepcopy(model)(randn(5, 3)).shape == (5, 2)
        assert pickle.loads(pickle.dumps(model.fc1.weight)).shape == (4, 3)
    model = Mlp()
    with dumping.step(model):
        model(randn(5, 3))
    alive, model = weakref.ref(model), None
    gc.collect()
    assert alive() is None


def test_a_fault_of_the_debugger_costs_entries_only(dumping, monkeypatch):
    model, x = Mlp(), randn(5, 3)
    expected, _ = backward(model, x)
    monkeypatch.setattr(MindSporeTensors, "describe", lambda *_: 1 / 0)
    with dumping.step(model):
        found, _ = backward(model, x)
    np.testing.assert_array_equal(found.asnumpy(), expected.asnumpy())
    assert "ZeroDivisionError" in dumping.files(gaps=1).header["gaps"][0]


def test_an_error_that_an_operator_raises_late_is_not_swallowed(dumping):
    x, outside = randn(3), ms.Tensor([7])
    with dumping.step():
        with pytest.raises(RuntimeError):
            ops.gather(x, outside, 0)
        x.exp()
    assert dumping.files()["Functional.gather.0.forward"]["raised"] == "RuntimeError"
    assert dumping.files().names("exp")


def test_a_gradient_of_a_gradient(dumping):
    def curvature():
        return ms.grad(lambda x: (ms.grad(lambda x: (ops.sin(x) * x).sum())(x) ** 2).sum())(randn(3)).asnumpy()

    with dumping.step():
        found = curvature()
    np.testing.assert_array_equal(found, curvature())
    assert dumping.files().names("Functional.sin.0.backward")
