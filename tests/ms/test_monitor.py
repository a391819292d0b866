"""What is recorded in PyNative mode, against float64 NumPy."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, amp, nn, ops
from support import oracle
from support.ms_jobs import (
    Mlp,
    ScaledOnCpu,
    array,
    assert_mlp_step,
    batches,
    mlp_by_hand,
    scalars,
    seeded,
    stepper,
    weights,
)

from monitor import InputError, TrainerMon, TrainingStopped
from monitor.mindspore import arrays
from monitor.mindspore.graphs import Runtime


def test_every_kind_of_a_value_and_grad_loop(recording, path):
    net = seeded(Mlp())
    opt = nn.Adam(net.trainable_params(), 0.01)
    monitor, step, history = recording.start(net, opt, {"feature_interval": 2}), stepper(net, opt), [weights(net)]
    for batch in (data := batches(3)):
        momenta = [array(one) for one in opt.moment1]
        monitor.log(loss=step(*batch))
        history.append(weights(net))
    run = recording.finish()
    for number, batch in enumerate(data):
        assert_mlp_step(run, number, *history[number : number + 2], batch)
    first, second = (dict(zip(history[0], map(array, state), strict=True)) for state in (opt.moment1, opt.moment2))
    oracle.assert_table(run.stats("exp_avg"), first, step=2)
    oracle.assert_table(run.stats("exp_avg_sq"), second, step=2)
    ratios = {name: first[name] / (1 - 0.9**3) / np.sqrt(second[name] / (1 - 0.999**3)) for name in first}
    oracle.assert_table(run.stats("adam_ratio"), ratios, 1e-4, step=2)
    for (name, gradient), momentum in zip(mlp_by_hand(history[2], *data[2])[3].items(), momenta, strict=True):
        agreement = np.mean(np.sign(gradient) == np.sign(momentum))
        assert oracle.one_row(run.stats("other"), name, step=2)["mean"] == pytest.approx(agreement, 1e-5)
    for name in ("first", "last"):
        row, matrix = oracle.one_row(run.stats("linear_hook"), name, step=2), history[2][f"{name}.weight"]
        assert [row.kernel_norm, row.sr * row.kernel_norm] == pytest.approx(
            [np.linalg.norm(matrix, n) for n in (2, "fro")], 1e-3
        )
    assert scalars(run, "lr") == pytest.approx({0: 0.01, 1: 0.01, 2: 0.01})
    for kind in ("actv", "actv_grad", "grad_reduced", "param_origin"):
        assert set(run.stats(f"histogram_{kind}").step) == {0, 2}


@pytest.mark.parametrize(
    ("path", "dtype"),
    [("cpu", dtype) for dtype in (ms.float32, ms.float16, ms.bfloat16, ms.float64, ms.int32, ms.int64, ms.bool_)]
    + [("device", ms.float32), ("device", ms.bfloat16)],
    indirect=["path"],
    ids=str,
)
def test_any_tensor_matches_the_oracle(path, dtype):
    random, net = np.random.default_rng(0), Mlp()
    sizes = [1.0, 1e30, 1e-30] if dtype in (ms.float32, ms.bfloat16, ms.float64) else [100.0]
    tensors = [Tensor(random.normal(size=(70, 33)) * size).astype(dtype) for size in sizes]
    tensors += [tensors[0].T, tensors[0][3:], Tensor(np.float32(3)).astype(dtype)]
    if ops.is_floating_point(tensors[0]):
        tensors += [Tensor(np.array([0, 1, odd], np.float32)).astype(dtype) for odd in (np.nan, np.inf, -np.inf)]
    with TrainerMon({"format": "api", "ndigits": 12}).monitor(net) as monitor:
        for number, tensor in enumerate([*tensors, Tensor(np.zeros((0, 3))).astype(dtype)]):
            monitor.adhoc_check(tensor, "case", str(number))
        monitor.step()
        *rows, empty = monitor.latest()["adhoc"]
    for row, tensor in zip(rows, tensors, strict=True):
        oracle.assert_describes(row, array(tensor))
        assert row["dtype"] == str(dtype)
    assert (empty["norm"], empty["max"]) == (0, None)


def test_histograms_and_large_updates_are_alike_on_both_paths(recording, path):
    net = seeded(nn.Dense(300, 256, has_bias=False))
    opt = nn.SGD(net.trainable_params(), 0.1)
    recording.start(net, opt)
    x, before = Tensor(np.random.default_rng(0).normal(size=(64, 300)), ms.float32), weights(net)["weight"]
    stepper(net, opt)(x, ops.zeros((64, 256)))
    run = recording.finish()
    row = oracle.one_row(run.stats("update"), "weight")
    assert row.sampled and row.norm == pytest.approx(np.linalg.norm(weights(net)["weight"] - before), 0.05)
    histogram = oracle.one_row(run.histograms("actv"), ".input")
    np.testing.assert_array_equal(histogram.counts, np.histogram(array(x), histogram.edges)[0])


@pytest.mark.parametrize("kind", ["cell", "sens", "Model.train"])
def test_training_cells_bring_their_loss(recording, kind):
    net, data = seeded(Mlp()), batches(2)
    opt = nn.Momentum(net.trainable_params(), 0.1, 0.9, loss_scale=64.0 if kind == "sens" else 1.0)
    before = weights(net)
    if kind == "Model.train":
        recording.start(net, opt)
        columns = ms.dataset.NumpySlicesDataset(
            tuple(np.stack([b[i].asnumpy() for b in data]) for i in (0, 1)), shuffle=False
        )
        ms.train.Model(net, nn.MSELoss(), opt).train(1, columns.take(1))
    else:
        trainer = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), opt, 64.0 if kind == "sens" else None)
        recording.start(*((trainer,) if kind == "cell" else (net, opt)))
        trainer(*data[0])
    run = recording.finish()
    assert_mlp_step(run, 0, before, weights(net), data[0])
    assert set(run.stats("moments").name) == set(before)


@pytest.mark.parametrize("kind", ["dynamic", "static", "cell"])
def test_the_loss_scale_is_divided_out_and_skipped_steps_count(recording, kind):
    net, data = seeded(Mlp()), batches(4)
    opt = nn.SGD(net.trainable_params(), 0.1)
    data[1] = (data[1][0], data[1][1] * 1e37)
    if kind == "cell":
        step = ScaledOnCpu(nn.WithLossCell(net, nn.MSELoss()), opt, nn.DynamicLossScaleUpdateCell(1024, 2, 100))
        recording.start(net, opt)
    else:
        scaler = amp.DynamicLossScaler(1024, 2, 100) if kind == "dynamic" else amp.StaticLossScaler(1024)
        monitor = recording.start(net, opt, scaler=scaler)
        differentiate = ms.value_and_grad(lambda x, y: scaler.scale(ops.mse_loss(net(x), y)), None, opt.parameters)

        def step(x, y):
            loss, gradients = differentiate(x, y)
            monitor.log(loss=scaler.unscale(loss))
            if is_finite := amp.all_finite(gradients):
                opt(scaler.unscale(gradients))
            scaler.adjust(is_finite)

    for batch in data:
        before = weights(net)
        step(*batch)
    run = recording.finish()
    assert_mlp_step(run, 3, before, weights(net), data[3])
    assert scalars(run, "skipped") == {0: 0, 1: 1, 2: 0, 3: 0}
    assert list(scalars(run, "loss_scale").values()) == [1024, 1024, *[1024 if kind == "static" else 512] * 2]
    assert run.stats("update").query("step == 1").norm.tolist() == [0] * 4


@pytest.mark.parametrize(("path", "then"), [("cpu", "mean"), ("cpu", "clip"), ("device", "nothing")], indirect=["path"])
def test_accumulated_gradients_are_recorded_before_clipping(recording, path, then):
    net, data = seeded(Mlp()), batches(3)
    opt = nn.SGD(net.trainable_params(), 0.1)
    recording.start(net, opt)
    differentiate = ms.grad(lambda x, y: ops.mse_loss(net(x), y), None, opt.parameters)
    for _ in range(2):
        before = weights(net)
        total = tuple(
            sum(parts) / (3 if then == "mean" else 1) for parts in zip(*(differentiate(*b) for b in data), strict=True)
        )
        opt(ops.clip_by_global_norm(total, 0.01) if then == "clip" else total)
    run, expected = recording.finish(), [mlp_by_hand(before, *batch) for batch in data]
    for micro_step, (_, activations, _, gradients) in enumerate(expected):
        oracle.assert_table(run.stats("actv"), activations, 2e-5, step=1, micro_step=micro_step)
        oracle.assert_table(run.stats("grad_unreduced"), gradients, 2e-5, step=1, micro_step=micro_step)
    whole = {name: sum(one[3][name] for one in expected) / (3 if then == "mean" else 1) for name in before}
    oracle.assert_table(run.stats("grad_reduced"), whole, 2e-5, step=1)


@pytest.mark.parametrize("clipped_step", [0, 1])
def test_clipping_a_mean_never_changes_the_scale_within_a_run(recording, caplog, clipped_step):
    net, data, means = seeded(Mlp()), batches(3), []
    opt = nn.SGD(net.trainable_params(), 0.1)
    recording.start(net, opt)
    differentiate = ms.grad(lambda x, y: ops.mse_loss(net(x), y), None, opt.parameters)
    for step in range(3):
        mean = tuple(sum(parts) / 3 for parts in zip(*(differentiate(*b) for b in data), strict=True))
        means.append(np.linalg.norm([np.linalg.norm(array(one)) for one in mean]))
        opt(ops.clip_by_global_norm(mean, 0.01) if step == clipped_step else mean)
    stays_sum = clipped_step == 0
    norms = scalars(recording.finish(gaps=int(stays_sum)), "grad_norm")
    assert list(norms.values()) == pytest.approx(np.array(means) * (3 if stays_sum else 1), 1e-4)
    assert ("3 times the mean" in caplog.text) == stays_sum


def test_on_a_device_the_host_waits_only_when_the_step_ends(device, one_thread, monkeypatch):
    monkeypatch.setattr(Runtime, "was_compiled", False)
    net, (batch,), waits = seeded(nn.Dense(6, 3)), batches(1), []
    opt, read = nn.Momentum(net.trainable_params(), 0.1, 0.9), Tensor.asnumpy
    with TrainerMon({"format": "api"}).monitor(net, opt):
        stepper(net, opt)(*batch)
        monkeypatch.setattr(arrays, "wait", lambda: waits.append("wait"))
        monkeypatch.setattr(Tensor, "asnumpy", lambda tensor: (waits.append("copy"), read(tensor))[1])
        gradients = ms.grad(lambda x, y: ops.mse_loss(net(x), y), None, opt.parameters)(*batch)
        assert waits == []
        opt(gradients)
        assert waits == ["copy"]


def test_a_scale_that_we_were_not_told_of_is_noticed(recording, caplog):
    net, (batch,) = seeded(Mlp()), batches(1)
    opt, before = nn.SGD(net.trainable_params(), 0.1), weights(net)
    recording.start(net, opt)
    gradients = ms.grad(lambda x, y: 256 * ops.mse_loss(net(x), y), None, opt.parameters)(*batch)
    opt(tuple(gradient / 256 for gradient in gradients))
    oracle.assert_table(recording.finish().stats("grad_reduced"), mlp_by_hand(before, *batch)[3], 2e-5)
    assert "look scaled by 256" in caplog.text


class Twice(nn.Cell):
    def __init__(self, how):
        super().__init__()
        self.stem, self.block, self.how = nn.Dense(6, 3), nn.SequentialCell(nn.Dense(3, 3), nn.Tanh()), how
        if how in ("reentrant", "not reentrant"):
            self.block.recompute(use_reentrant=how == "reentrant")

    def construct(self, x):
        x = self.stem(x)
        for _ in range(2):
            x = ms.recompute(self.block, x) if self.how == "function" else self.block(x)
        return x


@pytest.mark.parametrize("how", ["reentrant", "not reentrant", "function"])
def test_recomputation_changes_no_row(how):
    def rows(how):
        net = seeded(Twice(how))
        opt = nn.SGD(net.trainable_params(), 0.1)
        with TrainerMon({"format": "api"}).monitor(net, opt) as monitor:
            for batch in batches(2):
                stepper(net, opt)(*batch)
            found = monitor.latest()
        kinds = ("actv", "actv_grad", "grad_unreduced", "grad_reduced")
        return sorted(
            (kind, row["name"], row.get("call"), round(row["norm"], 5)) for kind in kinds for row in found[kind]
        )

    plain = rows(None)
    assert {call for kind, name, call, _ in plain if name == "block.0.output" and kind == "actv_grad"} == {0, 1}
    assert rows(how) == plain


def test_evaluation_starts_no_step_and_set_train_is_not_needed(recording):
    net, data = seeded(Mlp()).set_train(False), batches(2)
    opt = nn.SGD(net.trainable_params(), 0.1)
    monitor = recording.start(net, opt)
    for batch in data:
        net(batch[0])
        before = weights(net)
        monitor.log(loss=stepper(net, opt)(*batch))
    net(data[0][0])
    run = recording.finish()
    assert_mlp_step(run, 1, before, weights(net), data[1])
    assert set(run.stats("actv").step) == {0, 1}


def test_groups_schedules_buffers_and_two_optimizers(recording):
    net = seeded(nn.SequentialCell(nn.Dense(6, 4), nn.BatchNorm1d(4), nn.Dense(4, 3)))
    groups = [{"params": net[0].trainable_params(), "lr": [0.1, 0.2, 0.3]}, {"params": net[1].trainable_params()}]
    early = nn.AdamWeightDecay(groups, nn.ExponentialDecayLR(0.01, 0.5, 1))
    late = ms.experimental.optim.SGD(net[2].trainable_params(), 0.05, momentum=0.9)
    recording.start(net, [early, late])
    for batch in batches(2):
        gradients = ms.grad(lambda x, y: ops.mse_loss(net(x), y), None, net.trainable_params())(*batch)
        early(gradients[:4])
        late(gradients[4:])
    run = recording.finish()
    assert [scalars(run, name)[1] for name in ("lr", "lr/1", "lr/2")] == pytest.approx([0.2, 0.005, 0.05])
    updates = run.stats("update").query("step == 1")
    assert updates.optimizer.tolist() == [1, 1, 1, 1, 2, 2]
    assert updates.lr.tolist() == pytest.approx([0.2, 0.2, 0.005, 0.005, 0.05, 0.05])
    buffers = {"1.moving_mean": array(net[1].moving_mean), "1.moving_variance": array(net[1].moving_variance)}
    oracle.assert_table(run.stats("buffer"), buffers, step=1)
    assert (len(run.stats("exp_avg_sq")), len(run.stats("accum"))) == (8, 4)


@pytest.mark.parametrize("key", ["skip_on", "stop_on"])
def test_a_bad_step_changes_no_weight(recording, key):
    net, data = seeded(Mlp()), batches(3)
    opt = nn.Adam(net.trainable_params())
    monitor, step = recording.start(net, opt, {key: "error"}), stepper(net, opt)
    step(*data[0])
    before = weights(net)
    if key == "stop_on":
        with pytest.raises(TrainingStopped):
            step(data[1][0] * np.nan, data[1][1])
    else:
        step(data[1][0] * np.nan, data[1][1])
    np.testing.assert_equal(weights(net), before)
    step(*data[2])
    assert [(one.step, one.phase, one.action) for one in monitor.incidents] == [(1, "data", key[:4])]
    assert all(np.isfinite(after).all() and (after != before[name]).any() for name, after in weights(net).items())


def test_msprobes_config_chooses_cells_and_steps(recording):
    net = seeded(Mlp())
    opt = nn.Adam(net.trainable_params())
    config = {"targets": {"last": {}}, "xy_distribution": True, "mv_distribution": True, "step_interval": 2}
    recording.start(net, opt, config | {"print_struct": True, "stack_info": True})
    for batch in batches(4):
        stepper(net, opt)(*batch)
    run = recording.finish()
    assert set(zip(run.stats("actv_grad").name, run.stats("actv_grad").step, strict=True)) == {
        (f"last.{side}", step) for side in ("input", "output") for step in (0, 2)
    }
    assert set(run.stats("exp_avg").name) == {"last.weight", "last.bias"}
    assert not list(recording.directory.rglob("grad_*.csv"))
    assert "size=(8, 16), dtype=Float32" in next(recording.directory.rglob("module_struct.json")).read_text()
    assert "ms_jobs.py" in next(recording.directory.rglob("stack_info.csv")).read_text()


def test_bad_arguments_are_refused():
    net = Mlp()
    opt = nn.SGD(net.trainable_params())
    for arguments, options, message in [
        ((object(), opt), {}, "mindspore.nn.Cell"),
        ((net, net.first), {}, "Expected an optimizer"),
        ((net, opt), {"scaler": 1024}, "LossScaler"),
    ]:
        with pytest.raises(InputError, match=message):
            TrainerMon({"format": "api"}).monitor(*arguments, **options)
