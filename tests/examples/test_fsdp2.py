from pathlib import Path

import pytest
from support.ranks import launch, torchrun

EXAMPLE = Path(__file__).parents[2] / "examples" / "fsdp2.py"


@pytest.mark.slow
def test_it_prints_whole_tensors_and_stays_silent(tmp_path):
    succeeded, log = launch(torchrun, tmp_path, EXAMPLE, "--steps", 9, preload=["torch.distributed.fsdp"])
    assert succeeded and "2.1.weight [64, 64]" in log and "0 incidents on 2 ranks." in log, log
