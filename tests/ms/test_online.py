"""MindSpore's calls reach the inbox. Judging them needs torch, which this environment lacks."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import mint

from monitor import PrecisionDebugger
from monitor.accuracy.online.arrivals import Arrivals
from monitor.accuracy.online.inbox import Inbox


@pytest.mark.slow
def test_a_backward_arrives_with_its_forward(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ms.nn.layer.__path__[0])  # as amp does when it rewrites a layer
    values = np.linspace(-2, 2, 12, dtype=np.float32).reshape(3, 4)
    gradient_of = ms.grad(lambda x: mint.sum(mint.tanh(x)))
    debugger = PrecisionDebugger({"task": "run_ut", "run_ut": {"nfs_path": tmp_path, "wait_seconds": 240}})
    debugger.start()
    gradient = gradient_of(ms.Tensor(values))
    debugger.close()
    assert np.array_equal(gradient.asnumpy(), gradient_of(ms.Tensor(values)).asnumpy())

    (sender,) = map(Arrivals, Inbox(tmp_path).senders())
    found = []
    while (number := sender.next_number()) is not None:
        for arrived in sender.read(number):
            if arrived.sent.name == "Mint.tanh.0.backward":
                for part in (sender.forward_of(arrived.sent), arrived):
                    found += [part.tensor(leaf.get("data_name")) for leaf in part.sent.entry().leaves()]
    exact = np.tanh(values.astype(np.float64))
    np.testing.assert_allclose(found, [values, exact, np.ones((3, 4)), 1 - exact**2], atol=1e-5)
    assert sender.progress.standing.finished
