"""Jobs that one rank brings to an end, and one that torchrun starts again."""

import os
import subprocess
import sys

import pytest
from records.written_dumps import trainermon

from dumps_to_tb import load_run

pytestmark = pytest.mark.slow

JOB = """
import datetime, os, sys, time, torch, torch.distributed as dist
from monitor import TrainerMon

fate, rank = sys.argv[1], int(os.environ["RANK"])
restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
dist.init_process_group("gloo", f"file://{os.getcwd()}/store{restarts}", datetime.timedelta(seconds=120), 2, rank)
group = dist.new_group(timeout=datetime.timedelta(seconds=12 if fate == "hangs" else 120))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 2), process_group=group)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
first = 3 * int(restarts)
monitor = TrainerMon({"output_dir": "output"}).monitor(model, optimizer, start_iteration=first)
for step in range(first, 6):
    if step == 4 and restarts == "0":
        monitor.flush()
        dist.barrier()
        if rank == 1 and fate == "raises":
            raise OSError("the data is gone")
        if rank == 1 and fate == "is killed":
            os.kill(os.getpid(), 9)
        if rank == 1 and fate == "hangs":
            time.sleep(300)  # the line that it hangs in
    optimizer.zero_grad()
    model(torch.randn(4, 3)).sum().backward()
    optimizer.step()
"""
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


@pytest.mark.parametrize(
    ("fate", "words"),
    [("raises", "failed with OSError: the data is gone"), ("is killed", "was killed"), ("hangs", "had not moved")],
)
def test_the_rank_that_stopped_is_named_with_its_last_collective(tmp_path, fate, words):
    (tmp_path / "job.py").write_text(JOB)
    environments = [os.environ | ENVIRONMENT | {"RANK": str(rank)} for rank in range(2)]
    processes = [subprocess.Popen([sys.executable, "job.py", fate], cwd=tmp_path, env=own) for own in environments]
    try:
        assert processes[0].wait(180) != 0
        if fate != "hangs":
            processes[1].wait(60)
    finally:
        for process in processes:
            process.kill()
    (found,) = load_run(tmp_path / "output").incidents
    assert (found.rule, found.severity, found.rank, found.step) == ("stopped_rank", "error", 1, 4)
    assert words in found.message and found.host in found.message
    assert "last collective was barrier" in found.message and "Left waiting in all_reduce of [8]" in found.message
    assert not trainermon("export", tmp_path / "output", "--incident", 1, "-o", tmp_path / "slice").exit_code
    (shared,) = load_run(tmp_path / "slice").incidents
    assert shared.rule == "stopped_rank" and "barrier" in shared.message and "is gone" not in shared.message
    if fate == "hangs":
        assert "the line that it hangs in" in JOB.splitlines()[int(found.source.rpartition(":")[2]) - 1]


def test_an_elastic_restart_continues_the_run(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    options = ["--nproc-per-node=2", "--max-restarts=1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, "--local-addr=127.0.0.1", "job.py", "is killed"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | ENVIRONMENT, check=True, timeout=300)
    run = load_run(tmp_path / "output")
    assert len(run.launches) == 2 and run.ranks == [0, 1] and not run.incidents
    assert list(run.stats("update", names="bias", merge_ranks=True).step) == list(range(6))
