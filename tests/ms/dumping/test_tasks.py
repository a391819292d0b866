import csv
import zlib

import mindspore as ms
import numpy as np
import pytest
from mindspore import mint, nn, ops
from support.ms_dumps import Mlp, assert_value, backward, randn

from monitor import InputError, PrecisionDebugger, seed_all
from monitor.integrations.mindspore import DumpCallback, MsprobeInitStep, MsprobeStep


def test_structure(dumping):
    model = Mlp()
    with dumping.step(model, "structure"):
        backward(model, randn(5, 3))
    files = dumping.files()
    assert files.data == {}
    assert files.parents["Primitive.matmul.MatMul.0.backward"] == "Cell.fc1.Dense.backward.0"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"list": ["tanh"]}, ["Functional.tanh.0.forward", "Functional.tanh.0.backward"]),
        ({"list": ["tanh"], "data_mode": ["backward"]}, ["Functional.tanh.0.backward"]),
        (
            {"scope": ["Functional.tanh.0.forward", "Primitive.matmul.MatMul.1.forward"]},
            ["Functional.tanh.0.forward", "Primitive.matmul.MatMul.1.forward"],
        ),
    ],
)
def test_filters(dumping, options, expected):
    model = Mlp()
    with dumping.step(model, options=options):
        backward(model, randn(5, 3))
    assert dumping.files().names() == expected


def test_the_risk_level_keeps_a_cast_that_can_overflow(dumping):
    with dumping.step(risk_level="FOCUS"):
        ops.Reshape()(randn(4).reshape(2, 2), (4,)).to(ms.float64).to(ms.float16).exp()
    assert dumping.files().names() == ["Tensor.to.1.forward", "Tensor.exp.0.forward"]


def test_overflow_check_passes_over_a_mask_and_keeps_the_input_as_it_was(dumping):
    x = randn(4)
    with dumping.step(task="overflow_check"):
        ops.softmax(x.masked_fill(x > 0.5, float("-inf")))
        ops.log(x - 100).sum()
    files = dumping.files()
    assert files.names() == ["Functional.log.0.forward"]
    np.testing.assert_array_equal(files.tensor(files["Functional.log.0.forward"]["input_args"][0]), x.asnumpy() - 100)


def test_saved_values_and_gradients(dumping):
    debugger, x = dumping.debugger("tensor", "debug"), randn(3)

    def loss(x):
        h = x * 2
        debugger.save({"h": h, "n": 4}, "state")
        debugger.save(x, "plain", save_backward=False)
        return (debugger.save_grad(h * h, "square") * 3).sum()

    ms.grad(loss)(x)
    debugger.step()
    files, h = dumping.files(), 2 * x.asnumpy()
    assert files.names() == ["state.0.debug", "plain.0.debug", "square_grad.0.debug", "state_grad.0.debug"]
    assert_value(files["state.0.debug"]["h"], h)
    assert_value(files["square_grad.0.debug"], np.full(3, 3))
    np.testing.assert_allclose(files.tensor(files["state_grad.0.debug"]["h"]), 6 * h, rtol=1e-6)


@pytest.mark.parametrize(("grad_level", "gives_model"), [("L0", False), ("L2", False), ("L1", True)])
def test_grad_probe(dumping, grad_level, gives_model):
    model, x = Mlp(), randn(5, 3)
    optimizer, other = nn.SGD(model.trainable_params(), 0.1), nn.SGD(Mlp().trainable_params(), 0.1)
    debugger = dumping.debugger("grad_probe", "L1", {"grad_level": grad_level, "param_list": ["fc1.weight"]}, step=[1])
    debugger.monitor(model if gives_model else optimizer)
    for _ in range(2):
        _, gradients = backward(model, x)
        other(tuple(one * 2 for one in gradients))
        optimizer(gradients)
    debugger.close()
    assert "__call__" not in vars(nn.Optimizer)
    (path,) = dumping.root.glob("rank0/*.csv")
    (row,), expected = csv.DictReader(path.read_text("utf-8-sig").splitlines()), gradients[0].asnumpy()
    assert (path.name, row["param_name"], row["shape"]) == ("grad_summary_1.csv", "fc1.weight", "[4, 3]")
    assert float(row["norm"]) == pytest.approx(np.linalg.norm(expected.astype(np.float64)))
    if grad_level == "L0":
        assert row["MD5"] == f"{zlib.crc32(expected.tobytes()):08x}"
    else:
        np.testing.assert_array_equal(np.load(dumping.root / "rank0/step1/fc1.weight.npy"), expected > 0)
    if grad_level == "L2":
        assert float(row["(0, 1]"]) == pytest.approx(np.mean((expected > 0) & (expected <= 1)))


def batches(count):
    columns = (randn(2 * count, 3).asnumpy(), randn(2 * count, 2).asnumpy())
    return ms.dataset.NumpySlicesDataset(columns, shuffle=False).batch(2)


def trainer(network):
    return ms.Model(network, nn.MSELoss(), nn.SGD(network.trainable_params(), 0.1))


def test_the_callback_dumps_the_chosen_steps_of_model_train(dumping):
    debugger = dumping.debugger(step=[1])
    debugger.set_init_step(40)
    trainer(Mlp()).train(1, batches(3), callbacks=[MsprobeInitStep(), MsprobeStep(debugger)])
    assert [path.name for path in dumping.root.iterdir()] == ["step1"]
    files = dumping.files(1)
    assert_value(files["Cell.fc1.Dense.forward.0"]["input_args"][0], randn(6, 3)[2:4])
    assert files.names("Cell.fc1.Dense.backward.0") and files.parents["Jit.SGD.0.forward"] == "optimizer"


def test_the_callback_lets_go_when_a_step_raises(dumping):
    tanh = ops.tanh
    with pytest.raises(ZeroDivisionError):
        trainer(Mlp(lambda x: 1 / 0)).train(1, batches(1), callbacks=[DumpCallback(dumping.debugger())])
    assert ops.tanh is tanh and dumping.files().names("Cell.fc1")


def test_seed_all():
    def draws():
        seed_all(7)
        weight, dropped = nn.Dense(3, 3).weight, nn.Dropout(p=0.5).set_train()(ops.ones(64))
        return [*(one.asnumpy().tolist() for one in (weight, dropped, ops.randn(3))), np.random.rand()]

    assert draws() == draws()


def test_seed_all_removes_dropout_until_it_is_called_again():
    x, cell, primitive = ops.ones(256), nn.Dropout(p=0.5).set_train(), ops.Dropout(0.5)

    def half(x):
        return ops.dropout(x, 0.5)

    def dropped():
        outputs = (cell(x), half(x), primitive(x)[0], ms.jit(half)(x))
        return [bool((output != 1).any()) for output in outputs]

    try:
        seed_all(rm_dropout=True)
        assert dropped() == [False] * 4 and mint.nn.functional.dropout(x, 0.5) is x
    finally:
        seed_all()
    assert dropped() == [True] * 4


def test_mistakes(dumping):
    with pytest.raises(InputError, match=r"must be a mindspore\.nn\.Cell"):
        dumping.debugger().start(ops.tanh)
    with pytest.raises(InputError, match="needs the model"):
        dumping.debugger().start()
    with pytest.raises(InputError, match="use overflow_check"):
        PrecisionDebugger(task="nan_check")
    with pytest.raises(InputError, match=r"Did you mean 'fc1\.weight'"):
        dumping.debugger("grad_probe", "L1", {"param_list": ["fc1.weigth"]}).monitor(nn.SGD(Mlp().trainable_params()))
    with pytest.raises(InputError, match="Give the callback a PrecisionDebugger"):
        DumpCallback("config.json")
