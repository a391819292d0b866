"""Recording under `jit` and in graph mode."""

import copy

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, nn, ops
from support import ms_jobs, oracle
from support.ms_jobs import Mlp, assert_mlp_step, batches, scalars, seeded, stepper, weights

from monitor import InputError, TrainerMon

INPUTS = "in graphs, the gradients of inputs that no watched cell returned"


@pytest.fixture
def graph_mode():
    ms.set_context(mode=ms.GRAPH_MODE)
    yield
    ms.set_context(mode=ms.PYNATIVE_MODE)


def test_a_jitted_step_is_recorded(recording, caplog):
    net, data = seeded(Mlp()), batches(3)
    opt = nn.Adam(net.trainable_params(), nn.ExponentialDecayLR(0.01, 0.5, 1))
    step = ms.jit(stepper(net, opt))
    monitor, history = recording.start(net, opt), [weights(net)]
    for batch in data[1:]:
        monitor.log(loss=step(*batch))
        history.append(weights(net))
    run = recording.finish(gaps=2)
    for number in (0, 1):
        assert_mlp_step(run, number, *history[number : number + 2], data[number + 1])
    assert scalars(run, "lr") == pytest.approx({0: 0.01, 1: 0.005})
    assert recording.gaps()[0]["part"] == INPUTS
    for kind in ("exp_avg", "exp_avg_sq", "other", "adam_ratio", "histogram_grad_reduced"):
        assert set(run.stats(kind).name) == set(history[0])
    assert run.stats("linear_hook").kernel_norm[0] == pytest.approx(np.linalg.norm(history[0]["first.weight"], 2), 1e-3)
    with TrainerMon({"format": "api"}).monitor(net, opt) as late:
        late.log(loss=step(*data[0]))
    assert "graphs that were compiled before" in caplog.text


def test_a_compiled_cell_inside_an_eager_one(recording, caplog):
    class Compiled(Mlp):
        @ms.jit
        def construct(self, x):
            return self.last(self.act(self.first(x)))

    net, (batch,) = seeded(Compiled()), batches(1)

    class Outer(nn.Cell):
        def __init__(self):
            super().__init__()
            self.inner, self.head = net, nn.Identity()

        def construct(self, x):
            return self.head(self.inner(x))

    outer, opt, before = Outer().set_train(), nn.SGD(net.trainable_params(), 0.1), weights(net)
    recording.start(outer, opt)
    assert INPUTS in caplog.text
    stepper(outer, opt)(*batch)
    run = recording.finish(gaps=2)
    names = [f"{cell}.{side}" for cell in ("inner.first", "inner.act", "inner.last") for side in ("input", "output")]
    assert run.stats("actv").name.tolist() == [
        ".input",
        "inner.input",
        *names,
        "inner.output",
        "head.input",
        "head.output",
        ".output",
    ]
    _, _, activation_gradients, gradients = ms_jobs.mlp_by_hand(before, *batch)
    oracle.assert_table(run.stats("grad_reduced"), {f"inner.{name}": one for name, one in gradients.items()}, 2e-5)
    oracle.assert_describes(
        oracle.one_row(run.stats("actv_grad"), "inner.act.input"), activation_gradients["act.input"], 2e-5
    )


def test_model_train_in_graph_mode(recording, graph_mode, caplog):
    net, data = seeded(Mlp()), batches(1)
    opt, before = nn.Momentum(net.trainable_params(), 0.1, 0.9), weights(net)
    recording.start(net, opt)
    assert INPUTS in caplog.text
    dataset = ms.dataset.NumpySlicesDataset(tuple(column.asnumpy()[None] for column in data[0]), shuffle=False)
    model = ms.train.Model(net, nn.MSELoss(), opt, metrics={"mse"})
    model.train(1, dataset)
    model.eval(dataset)
    run = recording.finish(gaps=2)
    assert_mlp_step(run, 0, before, weights(net), data[0])
    assert set(run.stats("actv").step) == {0}
    with pytest.raises(InputError, match="compiled graph"):
        TrainerMon({"format": "api", "stop_on": "error"}).monitor(net, opt)


def test_loss_scale_and_skipped_steps_in_graph_mode(recording, graph_mode):
    net, data = seeded(Mlp()), batches(3)
    opt = nn.SGD(net.trainable_params(), 0.1)
    step = ms_jobs.ScaledOnCpu(nn.WithLossCell(net, nn.MSELoss()), opt, nn.DynamicLossScaleUpdateCell(1024, 2, 100))
    recording.start(net, opt)
    for x, y in (data[0], (data[1][0], data[1][1] * 1e37), data[2]):
        before = weights(net)
        step(x, y)
    run = recording.finish(gaps=2)
    assert_mlp_step(run, 2, before, weights(net), data[2])
    assert (scalars(run, "skipped"), scalars(run, "loss_scale")) == ({0: 0, 1: 1, 2: 0}, {0: 1024, 1: 1024, 2: 512})


def test_on_a_device_the_graph_sends_only_summaries(recording, monkeypatch):
    from monitor.mindspore import arrays

    monkeypatch.setattr(arrays, "device_target", lambda: "Ascend")
    net, (batch,) = seeded(Mlp()), batches(1)
    opt, before = nn.SGD(net.trainable_params(), 0.1), weights(net)
    monitor = recording.start(net, opt, {"mv_distribution": False, "mg_direction": False, "ur_distribution": False})
    monitor.log(loss=ms.jit(stepper(net, opt))(*batch))
    assert_mlp_step(recording.finish(gaps=3), 0, before, weights(net), batch)
    assert not list(recording.directory.rglob("histogram_*"))


class Odd(nn.Cell):
    def construct(self, x, nothing=None):
        return {"positive": ops.masked_select(x.astype(ms.float32), x > 1e9), "same": [x, x[:0]], "number": 3}


class WithBprop(nn.Cell):
    def construct(self, x):
        return x * 2

    def bprop(self, x, out, gradient):
        return (gradient * 3,)


class Drop(nn.Cell):
    """Not `nn.Dropout`: with the same seed, its masks on the CPU differ between runs from about the sixth call on."""

    def __init__(self):
        super().__init__()
        self.draw = ops.UniformReal(seed=1)

    def construct(self, x):
        return x * (self.draw(x.shape) > 0.1)


class Awkward(nn.Cell):
    """Keyword arguments, a shared block under recompute, tied weights, dropout, half precision and empty tensors."""

    def __init__(self):
        super().__init__()
        self.stem, self.block, self.odd, self.own = nn.Dense(8, 8), ms_jobs.Block(drop=Drop()), Odd(), WithBprop()
        self.head = nn.Dense(8, 8).to_float(ms.float16)
        self.head.weight = self.stem.weight
        self.block.norm.recompute()

    def construct(self, x):
        x = self.stem(x)
        for _ in range(2):
            x = x + self.block(x, gain=0.5)[0]
        odd = self.odd(x, None)
        return self.head(self.own(odd["same"][0])).astype(ms.float32) * odd["number"]


@pytest.mark.parametrize("compiled", [False, True], ids=["pynative", "jit"])
def test_training_is_bit_identical(recording, compiled):
    def train(is_monitored):
        ms.set_seed(0)
        net = seeded(Awkward())
        opt = nn.SGD(net.trainable_params(), 0.001, 0.9)
        if is_monitored:
            recording.start(net, opt, {"feature_interval": 1})
        step = ms.jit(stepper(net, opt)) if compiled else stepper(net, opt)
        data = np.random.default_rng(0).normal(size=(3, 2, 4, 5, 8))
        losses = [step(Tensor(x, ms.float32), Tensor(y, ms.float32)).asnumpy() for x, y in data]
        assert np.isfinite(losses).all()
        return b"".join(np.asarray(values).tobytes() for values in (*losses, *weights(net).values()))

    assert train(True) == train(False)
    run = recording.finish(gaps=3 * compiled)
    gradients = run.stats("actv_grad").query("step == 2")
    assert gradients[gradients.name == "block.q.output"].call.tolist() == [1, 0]
    assert oracle.one_row(run.stats("actv"), "head.output", step=2)["dtype"] == "Float16"
    assert oracle.one_row(run.stats("actv"), "odd.output_2", step=2)["shape"] == "[0, 5, 8]"
    assert len(run.stats("grad_unreduced").query("step == 2").dropna(subset="norm")) == len(weights(Awkward()))


class Lists(nn.Cell):
    def __init__(self):
        super().__init__()
        last = nn.SequentialCell(nn.Dense(3, 3).to_float(ms.float16), nn.Tanh())
        self.blocks = nn.CellList([nn.Dense(6, 3), nn.Dense(3, 3), nn.Dense(3, 3), last])

    def construct(self, x):
        for block in self.blocks:
            x = block(x)
        return x.astype(ms.float32)


def test_cells_in_lists_report_from_a_graph_as_they_do_in_python():
    def train(compiled, is_monitored=True):
        net = seeded(Lists())
        opt, monitor = nn.SGD(net.trainable_params(), 0.1), TrainerMon({"format": "api", "xy_distribution": True})
        if is_monitored:
            monitor.monitor(net, opt)
        assert "construct" not in vars(copy.deepcopy(net).blocks[0])
        with monitor:
            (ms.jit(stepper(net, opt)) if compiled else stepper(net, opt))(*batches(1)[0])
            return monitor.latest(), weights(net)

    (in_python, _), (in_graph, trained) = train(False), train(True)
    np.testing.assert_equal(trained, train(True, is_monitored=False)[1])
    for kind in ("actv", "actv_grad"):
        expected, found = ({row["name"]: row["norm"] for row in rows[kind]} for rows in (in_python, in_graph))
        assert "blocks.3.1.output" in found
        if kind == "actv_grad":
            del expected["blocks.3.0.input"]  # a graph shows it after its cast, which no cell returned
        assert found == pytest.approx(expected, 5e-3)


class Root(nn.Cell):
    def construct(self, x):
        return ops.sqrt(x)


def test_a_nan_of_the_last_cell_is_blamed_on_it_and_not_on_the_loss(graph_mode):
    net = seeded(nn.SequentialCell(nn.Dense(6, 3), Root()))
    trainer = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), nn.SGD(net.trainable_params()))
    with TrainerMon({"format": "api"}).monitor(trainer) as monitor:
        trainer(*batches(1)[0])
        assert [(one.phase, one.name) for one in monitor.incidents] == [("forward", "1")]


@pytest.mark.parametrize("sets_train", [True, False], ids=["set_train", "never set_train"])
def test_evaluation_in_graph_mode_joins_no_step(recording, graph_mode, sets_train):
    net, ((x, y),) = seeded(nn.SequentialCell(nn.Dense(6, 3))).set_train(False), batches(1)
    opt, spoilt = nn.SGD(net.trainable_params(), 0.1), Tensor(np.full((2, 6), np.nan, np.float32))
    monitor = recording.start(net, opt)
    trainer = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), opt)
    for evaluated in (net, net[0] if sets_train else net, net):
        trainer.set_train(sets_train)(x, y)
        net.set_train(False)
        evaluated(spoilt)
    net.set_train(sets_train)
    rows = recording.finish(gaps=2).stats("actv")
    assert rows[["step", "micro_step", "call", "name"]].values.tolist() == [
        [step, 0, 0, name] for step in range(3) for name in (".input", "0.input", "0.output", ".output")
    ]
    assert rows[rows.name == "0.input"].norm.tolist() == pytest.approx([np.linalg.norm(x.asnumpy())] * 3, 1e-5)
    assert not monitor.incidents
