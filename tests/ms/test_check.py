import importlib.util

import mindspore
import pytest
from typer.testing import CliRunner

from dumps_to_tb.cli import app
from monitor import PrecisionDebugger


@pytest.mark.skipif(bool(importlib.util.find_spec("torch")), reason="torch is installed")
def test_without_torch_the_check_says_what_to_install(tmp_path):
    x = mindspore.Tensor([1.0, 2.0])
    debugger = PrecisionDebugger({"task": "tensor", "level": "L1", "dump_path": tmp_path / "dump"})
    debugger.start()
    mindspore.mint.exp(x)
    debugger.stop()
    result = CliRunner().invoke(app, ["check", str(tmp_path / "dump")], catch_exceptions=False)
    assert result.exit_code == 2 and "pip install torch" in result.stderr
    assert not (tmp_path / "dump-check").exists()
