"""These run in an environment of their own, which has MindSpore and no torch: see the Makefile."""

import importlib.util

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("mindspore") else ["*"]


@pytest.fixture(autouse=True)
def outside_a_gradient():
    """After an exception inside `value_and_grad`, MindSpore's optimizers silently update nothing until this is done."""
    yield
    from mindspore.graph.api import _pynative_executor

    _pynative_executor.set_grad_flag(False)


@pytest.fixture
def device(monkeypatch):
    """Sends CPU tensors down the path of Ascend's."""
    from monitor.mindspore import arrays

    monkeypatch.setattr(arrays, "on_host", lambda tensor: False)
    monkeypatch.setattr(arrays, "device_target", lambda: "Ascend")


@pytest.fixture(params=["cpu", "device"])
def path(request):
    if request.param == "device":
        request.getfixturevalue("device")
