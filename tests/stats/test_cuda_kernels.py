"""What can be known of the Triton kernels without a GPU. Triton chooses its mode at import, hence the processes."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

pytestmark = [pytest.mark.slow, pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")]


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_gpu_tests_pass_in_the_interpreter(tmp_path):
    arguments = "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/run", "tests/cuda"
    assert "skipped" not in python(*arguments, TRITON_INTERPRET="1").splitlines()[-1]


COMPILE = """
import json, sys
import triton
from triton.backends.compiler import GPUTarget

class Hopper:
    get_current_device = staticmethod(lambda: 0)
    get_current_stream = staticmethod(lambda device: 0)
    get_current_target = staticmethod(lambda: GPUTarget("cuda", 90, 32))

triton.runtime.driver.set_active(Hopper())
from monitor.stats.cuda.kernel import Kernel

found = {}
for module in [module for name, module in sys.modules.items() if name.startswith("monitor.stats.cuda.")]:
    for kernel in [value for value in vars(module).values() if isinstance(value, Kernel)]:
        function = kernel.function
        builds = [
            function.warmup(*[value] * len(function.arg_names), grid=(1,), **kernel.options)
            for value in (0, 1, 16, 17, 2**31, 2**40)
        ]
        code = builds[0].asm
        found[function.__name__] = len(set(map(id, builds))), len(code["cubin"]), code["ptx"]
print(json.dumps([found, "torch" in sys.modules]))
"""


def test_each_kernel_compiles_for_sm_90_once_whatever_its_arguments(tmp_path):
    kernels, loaded_torch = json.loads(python("-c", COMPILE, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path)))
    assert set(kernels) == {"_summarise", "_combine", "_balance", "_count", "_gather"}
    assert not loaded_torch
    for builds, cubin_bytes, ptx in kernels.values():
        assert (builds, cubin_bytes > 0, ".target sm_90" in ptx) == (1, True, True)
        # The interpreter would show neither.
        assert ".ftz" not in ptx and ".approx" not in ptx
    assert "ld.global.v4" in kernels["_summarise"][2]
