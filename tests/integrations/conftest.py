import gc
import os
import sys
from unittest import mock

import pytest


def reset_accelerate():
    if accelerate := sys.modules.get("accelerate"):
        if accelerate.state.AcceleratorState._shared_state.get("_mixed_precision") == "fp16":
            gc.collect()  # its scaler could be found
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.state.GradientState._reset_state()


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Accelerate keeps its settings in classes and in the environment."""
    reset_accelerate()
    gc.freeze()  # the trainers collect at each training, which takes a second with so many libraries loaded
    with mock.patch.dict(os.environ):
        yield
    reset_accelerate()
    gc.unfreeze()


@pytest.fixture
def output(tmp_path):
    return tmp_path / "output"
