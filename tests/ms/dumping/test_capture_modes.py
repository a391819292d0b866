import subprocess
import sys
from pathlib import Path

import pytest
from support.dump_files import Files
from support.ms_dumps import assert_value


@pytest.mark.slow
def test_functions_that_jit_traces_or_captures_as_bytecode(tmp_path):
    subprocess.run(
        [sys.executable, Path(__file__).with_name("captured.py"), tmp_path], cwd=tmp_path, check=True, timeout=600
    )
    for step in range(2):
        files = Files(tmp_path, step)
        assert files.names("forward") == ["Jit.traced.0.forward", "Jit.captured.0.forward", "Tensor.sum.0.forward"]
        assert_value(files["Jit.captured.0.forward"]["output"][0], [3])
        assert_value(files["Jit.traced.0.backward"]["output"][0], [6])
