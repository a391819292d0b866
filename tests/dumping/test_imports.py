"""Each user of the package loads its own part, and no other."""

import subprocess
import sys

import pytest

import monitor


@pytest.mark.parametrize(
    ("statement", "unwanted"),
    [
        ("import monitor.accuracy.online.courier", ("numpy", "pydantic")),
        ("from monitor import TrainerMon", ("monitor.debugger", "monitor.accuracy")),
        ("import monitor; monitor.PrecisionDebugger()", ("monitor.trainer_mon", "monitor.accuracy")),
    ],
)
def test_only_what_is_asked_for_is_loaded(statement, unwanted):
    code = f"{statement}; import sys; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert [name for name in loaded if name.startswith(unwanted)] == []


def test_every_public_name_is_there():
    assert [getattr(monitor, name).__name__ for name in monitor.__all__] == monitor.__all__
    assert set(monitor.__all__) <= set(dir(monitor)) and not hasattr(monitor, "Monitor")
