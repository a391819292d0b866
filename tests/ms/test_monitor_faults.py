"""The faults of tests/reliability that take another path in MindSpore."""

import os

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops
from mindspore.graph.api import _pynative_executor as executor
from support import oracle
from support.interruptions import cutting_in
from support.ms_jobs import Mlp, assert_mlp_step, batches, mlp_by_hand, recover, scalars, seeded, stepper, weights


def job():
    net = seeded(Mlp())
    return net, nn.SGD(net.trainable_params(), 0.1)


@pytest.mark.parametrize("fault", ["forward", "Ctrl-C in the forward", "gradients dropped", "NaN dropped", "optimizer"])
def test_a_try_that_fails_is_no_part_of_the_steps_gradient(recording, monkeypatch, fault):
    (net, opt), data = job(), batches(4)
    monitor, step = recording.start(net, opt, {"feature_interval": 1}), stepper(net, opt)
    step(*data[0])
    differentiate, (x, y) = ms.grad(lambda x, y: ops.mse_loss(net(x), y), None, opt.parameters), data[1]
    if fault.endswith("dropped"):
        differentiate(x * np.nan if "NaN" in fault else x, y)
    elif fault == "optimizer":
        with pytest.raises(TypeError):
            opt(differentiate(x, y), "one too many")
    else:

        def fail(_):
            raise KeyboardInterrupt if "Ctrl-C" in fault else KeyError

        with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, KeyError)):
            patch.setattr(net.act, "construct", fail)
            differentiate(x, y)
        recover()
    history = [weights(net)]
    for batch in data[2:]:
        monitor.log(loss=step(*batch))
        history.append(weights(net))
    run = recording.finish()
    oracle.assert_table(run.stats("grad_reduced"), mlp_by_hand(history[0], *data[2])[3], 2e-5, step=1)
    for kind in ("param_origin", "other", "update"):
        assert sorted(run.stats(kind, steps=1).name) == sorted(history[0])
    assert_mlp_step(run, 2, *history[1:], data[3])
    assert [(one.step, one.phase) for one in run.incidents] == [(1, "data")] * ("NaN" in fault)


def test_ctrl_c_in_any_function_of_a_step(recording, one_thread):
    (net, opt), data = job(), batches(2)
    monitor, step = recording.start(net, opt, {"feature_interval": 1}), stepper(net, opt)
    step(*data[0])
    with cutting_in(package="mindspore") as calls:
        step(*data[0])
    expected = {}
    for name in sorted(set(calls))[:: 1 if "TRAINERMON_TEST_ROUNDS" in os.environ else 6]:
        with cutting_in(calls.index(name), package="mindspore"):
            step(*data[0])
        assert executor.enable_grad(), name
        recover()
        step(*data[1])
        before = weights(net)
        monitor.log(loss=step(*data[0]))
        expected[monitor.state_dict()["step"] - 1] = before, weights(net), data[0]
    run = recording.finish()
    for number, facts in expected.items():
        assert_mlp_step(run, number, *facts, rtol=1e-3)


@pytest.mark.parametrize("compiled", [False, True], ids=["pynative", "jit"])
def test_a_thinned_step_still_finds_a_nan(recording, one_thread, compiled):
    (net, opt), data = job(), batches(14)
    monitor = recording.start(net, opt, {"overhead_budget": 1e-4})
    step = ms.jit(stepper(net, opt)) if compiled else stepper(net, opt)
    for x, y in data:
        step(x * np.nan if x is data[-1][0] else x, y)
    (incident,) = monitor.incidents
    assert (incident.step, incident.phase, incident.evidence["thinned"]) == (13, "data", True)
    run = recording.finish(gaps=1 + 2 * compiled)
    assert scalars(run, "thinned")[12] and run.stats("update", steps=12).empty


def test_forked_data_workers_leave_the_run_alone(recording):
    (net, opt), data = job(), batches(3)
    monitor, step, parent = recording.start(net, opt), stepper(net, opt), os.getpid()
    step(*data[0])

    def in_a_worker(x):
        monitor.log(in_worker=1.0)
        monitor.close()
        return x * (os.getpid() != parent)

    columns = tuple(np.stack([batch[side].asnumpy() for batch in data]) for side in (0, 1))
    dataset = ms.dataset.NumpySlicesDataset(columns, ["x", "y"], shuffle=False)
    dataset = dataset.map(in_a_worker, "x", num_parallel_workers=2, python_multiprocessing=True)
    for batch in dataset.create_tuple_iterator(num_epochs=1):
        before = weights(net)
        monitor.log(loss=step(*batch))
    run = recording.finish()
    assert_mlp_step(run, 3, before, weights(net), data[2])
    assert not scalars(run, "in_worker")


@pytest.mark.parametrize("compiled", [False, True], ids=["pynative", "jit"])
def test_steps_after_an_earlier_checkpoint_supersede_those_before(recording, compiled):
    (net, opt), data = job(), batches(4)
    monitor = recording.start(net, opt)
    step = ms.jit(stepper(net, opt)) if compiled else stepper(net, opt)
    step(*data[0])
    state, before = monitor.state_dict(), weights(net)
    step(*data[1]), step(*data[2])
    for name, parameter in net.parameters_and_names():  # a compiled graph does not notice load_checkpoint
        ops.assign(parameter, ms.Tensor(before[name], ms.float32))
    monitor.load_state_dict(state)
    monitor.log(loss=step(*data[3]))
    run = recording.finish(gaps=4 * compiled)  # each launch has the graph's two
    assert_mlp_step(run, 1, before, weights(net), data[3])
