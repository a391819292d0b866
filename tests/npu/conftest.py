"""A simulated device cannot be taken back, so these tests run in a second pytest, whose verdicts are repeated here."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

HERE = Path(__file__).parent
IS_SIMULATED = "TRAINERMON_SIMULATED_NPU" in os.environ
PATIENCE_SECONDS = 900

if IS_SIMULATED:
    sys.path.insert(0, str(HERE / "stand_in"))
    import torch_npu as stand_in


@pytest.fixture
def torch_npu():
    """In INF_NAN mode, with nothing counted yet."""
    if IS_SIMULATED:
        stand_in.chip.reset()
        return stand_in
    return None


@pytest.fixture(scope="session", autouse=True)
def verdicts(request, tmp_path_factory):
    """By the name of a test, what went wrong; and the output."""
    if IS_SIMULATED:
        return None
    report = tmp_path_factory.mktemp("npu") / "report.xml"
    chosen = [item.nodeid for item in request.session.items if item.path.parent == HERE]
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--tb=short", f"--junitxml={report}", *chosen]
    environment = os.environ | {"TRAINERMON_SIMULATED_NPU": "1"}
    done = subprocess.run(
        command, cwd=request.config.rootpath, env=environment, capture_output=True, text=True, timeout=PATIENCE_SECONDS
    )
    cases = ElementTree.parse(report).iter("testcase") if report.exists() else ()
    return {case.get("name"): [child.text or child.tag for child in case] for case in cases}, done.stdout + done.stderr


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if IS_SIMULATED:
        return None
    found, output = pyfuncitem.funcargs["verdicts"]
    if faults := found.get(pyfuncitem.name, [f"It did not run:\n{output[-4000:]}"]):
        pytest.fail("\n".join(faults), pytrace=False)
    return True
