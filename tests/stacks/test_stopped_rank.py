"""Jobs that one rank brings to an end, and one that torchrun starts again."""

import datetime
import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from records.written_dumps import trainermon
from support.ranks import PATIENCE_SECONDS, join_group, launch, torchrun

from dumps_to_tb import load_run
from monitor import TrainerMon
from monitor.recording import pulse

pytestmark = pytest.mark.slow


def hang():
    time.sleep(PATIENCE_SECONDS)


HANGING_LINE = f"{Path(__file__).name}:{hang.__code__.co_firstlineno + 1}"


def train(fate, first=0):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    monitor = TrainerMon({"output_dir": "output"}).monitor(model, optimizer, start_iteration=first)
    for step in range(first, 6):
        if step == 4 and fate:
            monitor.flush()
            dist.barrier()
            meet(fate)
        optimizer.zero_grad()
        model(torch.randn(4, 3)).sum().backward()
        optimizer.step()


def meet(fate):
    if dist.get_rank() == 1:
        if fate == "raises":
            raise OSError("the data is gone")
        hang() if fate == "hangs" else os.kill(os.getpid(), signal.SIGKILL)
    elif fate == "hangs":  # gives up as soon as the other has said where it is
        while HANGING_LINE not in next(Path("output").glob("*rank1*/run.json")).read_text():
            time.sleep(0.05)
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=0.2))


def job(fate):
    if fate == "hangs":
        pulse._LEAST_STALL_SECONDS, pulse._STEPS_IN_A_STALL = 0.5, 0
    join_group()
    train(fate)


@pytest.mark.parametrize(
    ("fate", "words"),
    [("raises", "failed with OSError: the data is gone"), ("is killed", "was killed"), ("hangs", "had not moved")],
)
def test_the_rank_that_stopped_is_named_with_its_last_collective(tmp_path, fate, words):
    succeeded, log = launch(job, tmp_path, fate, world=2)
    assert not succeeded, log
    (found,) = load_run(tmp_path / "output").incidents
    assert (found.rule, found.severity, found.rank, found.step) == ("stopped_rank", "error", 1, 4)
    assert words in found.message and found.host in found.message
    assert "last collective was barrier" in found.message and "Left waiting in all_reduce of [8]" in found.message
    assert not trainermon("export", tmp_path / "output", "--incident", 1, "-o", tmp_path / "slice").exit_code
    (shared,) = load_run(tmp_path / "slice").incidents
    assert shared.rule == "stopped_rank" and "barrier" in shared.message and "is gone" not in shared.message
    assert fate != "hangs" or found.source.endswith(HANGING_LINE)


def test_an_elastic_restart_continues_the_run(tmp_path):
    succeeded, log = launch(torchrun, tmp_path, "--max-restarts=1", __file__)
    assert succeeded, log
    run = load_run(tmp_path / "output")
    assert len(run.launches) == 2 and run.ranks == [0, 1] and not run.incidents
    assert list(run.stats("update", names="bias", merge_ranks=True).step) == list(range(6))


if __name__ == "__main__":
    restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store{restarts}", world_size=2, rank=int(os.environ["RANK"]))
    train(None if restarts else "is killed", first=3 * restarts)
