import mindspore as ms
import pytest
from support.dump_files import Dumping


@pytest.fixture
def dumping(tmp_path):
    ms.set_seed(0)
    dumping = Dumping(tmp_path / "dump")
    yield dumping
    for debugger in dumping.debuggers:
        debugger.close()
