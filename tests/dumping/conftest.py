import pytest
import torch
from support.dumps import Dumping


@pytest.fixture
def dumping(tmp_path):
    torch.manual_seed(0)
    dumping = Dumping(tmp_path / "dump")
    yield dumping
    for debugger in dumping.debuggers:
        debugger.close()
