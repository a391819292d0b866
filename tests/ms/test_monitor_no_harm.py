import copy
import gc
import weakref

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, nn, ops
from support.ms_jobs import Mlp, batches, seeded, stepper, weights

from monitor import TrainerMon
from monitor.mindspore.meter import Meter


def job():
    net = seeded(Mlp())
    return net, nn.SGD(net.trainable_params(), 0.1)


def test_closing_leaves_nothing_behind():
    net, opt = job()
    trainer, initialise = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), opt), nn.TrainOneStepCell.__init__
    with TrainerMon({"format": "api"}).monitor(net, opt):
        trainer(*(batch := batches(1)[0]))
    assert not any(cell._forward_hook or cell._forward_pre_hook for _, cell in trainer.cells_and_names())
    assert not any(tensor.hooks() for tensor in (*opt.parameters, *batch))
    assert "construct" not in vars(opt)
    assert nn.TrainOneStepCell.__init__ is initialise


def test_a_copy_trains_and_records_nothing():
    (net, opt), (batch,) = job(), batches(1)
    with TrainerMon({"format": "api"}).monitor(net, opt) as monitor:
        stepper(net, opt)(*batch)
        before, twin = weights(net), copy.deepcopy(net)
        stepper(twin, nn.SGD(twin.trainable_params(), 0.1))(*batch)
        assert monitor.state_dict()["step"] == 1
    assert not any(cell._forward_hook for _, cell in twin.cells_and_names())
    assert (weights(twin)["last.bias"] != before["last.bias"]).all()


def test_a_fault_of_ours_leaves_training_alone(recording, monkeypatch):
    def train(net, opt):
        return [stepper(net, opt)(*batch).asnumpy() for batch in batches(3)]

    expected = train(*job())
    monkeypatch.setattr(Meter, "measure", lambda *_: 1 / 0)
    recording.start(*(monitored := job()))
    np.testing.assert_equal(train(*monitored), expected)
    recording.monitors[0].close()
    assert {"activations", "gradients", "parameters"} <= {gap["part"] for gap in recording.gaps()}


class Lookup(nn.Cell):
    def __init__(self):
        super().__init__()
        self.table = ms.Parameter(ops.ones((3, 2)), name="table")

    def construct(self, places):
        return ops.gather(self.table, places, 0)


def test_an_error_of_the_users_operators_still_reaches_them(recording):
    net = Lookup().set_train()
    opt = nn.SGD(net.trainable_params())
    recording.start(net, opt)
    with pytest.raises((RuntimeError, ValueError, IndexError)):
        stepper(net, opt)(Tensor([7]), ops.zeros((1, 2))).asnumpy()
    stepper(net, opt)(Tensor([1]), ops.zeros((1, 2)))
    assert recording.finish().stats("update").norm.tolist()[-1] > 0


def test_no_activation_outlives_its_step_and_memory_does_not_grow(one_thread):
    (net, opt), (batch,), outputs = job(), batches(1), []
    net.act.register_forward_hook(lambda _, __, output: outputs.append(weakref.ref(output)))
    counts, step = [], stepper(net, opt)
    with TrainerMon({"format": "api", "feature_interval": 1000}).monitor(net, opt):
        for _ in range(2):
            for _ in range(20):
                step(*batch)
            gc.collect()
            counts.append(sum(type(one).__module__ == "monitor.recording.calls" for one in gc.get_objects()))
        assert not any(output() is not None for output in outputs)
    assert counts[1] <= counts[0]


def test_an_exported_model_holds_nothing_of_ours(tmp_path):
    (net, opt), ((x, _),) = job(), batches(1)
    with TrainerMon({"format": "api"}).monitor(net, opt):
        ms.export(net, x, file_name=str(tmp_path / "net"), file_format="MINDIR")
    assert b"Custom" not in (tmp_path / "net.mindir").read_bytes()
    np.testing.assert_allclose(nn.GraphCell(ms.load(str(tmp_path / "net.mindir")))(x).asnumpy(), net(x).asnumpy(), 1e-5)
