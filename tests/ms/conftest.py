"""These run in an environment of their own, which has MindSpore and no torch: see the Makefile."""

import importlib.util

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("mindspore") else ["*"]


def pytest_collection_modifyitems(items):
    def has_one_thread(item):
        is_on_device = hasattr(item, "callspec") and item.callspec.params.get("path") == "device"
        return is_on_device or "one_thread" in item.fixturenames

    if not collect_ignore_glob:
        items.sort(key=has_one_thread)


@pytest.fixture
def one_thread():
    """Handing tiny operators from thread to thread costs several times their work.

    This cannot be undone, so such tests come last. The others show that we wait for operators that run behind Python.
    """
    from mindspore._c_expression import disable_multi_thread

    disable_multi_thread()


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
        request.getfixturevalue("one_thread")


@pytest.fixture(autouse=True)
def outside_a_gradient():
    yield
    from support.ms_jobs import recover

    recover()
