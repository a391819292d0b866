"""Real processes: how they end, fork and work together."""

import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from dumps_to_tb import load_run

pytestmark = pytest.mark.slow

JOB = """
import os, sys, time, torch
from monitor import TrainerMon

def job(wrap=lambda model: model, **config):
    torch.manual_seed(0)
    model = wrap(torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.ReLU(), torch.nn.Linear(64, 2)))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    TrainerMon({"output_dir": "output", **config}).monitor(model, optimizer)

    def step(x=None):
        optimizer.zero_grad()
        model(torch.randn(5, 8) if x is None else x).square().mean().backward()
        optimizer.step()

    return model, step
"""


def start(tmp_path, body, *arguments):
    (tmp_path / "job.py").write_text(JOB + textwrap.dedent(body))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "job.py", *arguments], cwd=tmp_path, text=True, **pipes)


def finish(process):
    try:
        return process.communicate(timeout=180)
    finally:
        process.kill()


def steps(tmp_path):
    return list(load_run(tmp_path / "output").stats("grad_reduced", names="0.bias").step)


def test_a_script_that_crashes_without_close_reports_on_the_console(tmp_path):
    body = """
    _, step = job()
    step(), step(torch.full((5, 8), torch.nan))
    raise RuntimeError("the user's own")
    """
    _, errors = finish(start(tmp_path, body))
    assert errors.count("[TrainerMon] Step 1, rank 0, phase data") == 1
    assert steps(tmp_path) == [0, 1]


@pytest.mark.filterwarnings("ignore::monitor.TrainerMonWarning")
def test_kill_leaves_files_that_open_and_all_but_the_last_seconds(tmp_path):
    body = """
    _, step = job()
    for _ in range(20):
        step()
    until = time.monotonic() + 3
    while time.monotonic() < until:
        step()
    print("now", flush=True)
    while True:
        step()
    """
    process = start(tmp_path, body)
    assert process.stdout.readline() == "now\n"
    process.kill()
    finish(process)
    assert process.returncode == -signal.SIGKILL
    run, kept = load_run(tmp_path / "output"), steps(tmp_path)
    assert kept == list(range(len(kept)))
    assert len(kept) > 20
    assert all(len(run.stats(kind)) for kind in run.kinds if not kind.startswith("histogram"))


def test_forked_children_write_nothing_and_hang_nothing(tmp_path):
    body = """
    model, step = job()
    step()
    if os.fork() == 0:
        torch.set_num_threads(1)
        step(), step()
        sys.exit()
    assert os.wait()[1] == 0
    loader = torch.utils.data.DataLoader(
        torch.randn(15, 8), 5, num_workers=2, collate_fn=lambda rows: (model(torch.stack(rows)), torch.stack(rows))[1]
    )
    for x in loader:
        step(x)
    """
    process = start(tmp_path, body)
    _, errors = finish(process)
    assert process.returncode == 0, errors
    assert steps(tmp_path) == [0, 1, 2, 3]
    assert len(load_run(tmp_path / "output").stats("actv", names=".input")) == 4


def test_two_ddp_ranks_are_one_run_with_gradients_before_and_after_reduction(tmp_path):
    body = """
    import numpy, torch.distributed as dist
    rank = int(sys.argv[1])
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    model, step = job(torch.nn.parallel.DistributedDataParallel)
    for index in range(3):
        x = torch.arange(40.0).view(5, 8) / 40 * (1 + 3 * rank)
        plain = model.module
        with torch.no_grad():
            own = 2 * plain(x).sum(0) / 10
        step(x)
    numpy.save(f"own{rank}.npy", own.numpy())
    dist.barrier()
    dist.destroy_process_group()
    """
    for process in [start(tmp_path, body, str(rank)) for rank in range(2)]:
        _, errors = finish(process)
        assert process.returncode == 0, errors
    run, own = load_run(tmp_path / "output"), [np.load(tmp_path / f"own{rank}.npy") for rank in range(2)]
    assert run.ranks == [0, 1]
    local, reduced = (run.stats(kind, names="2.bias", steps=2).norm for kind in ("grad_unreduced", "grad_reduced"))
    assert list(local) == pytest.approx([np.linalg.norm(gradient) for gradient in own], rel=1e-4)
    assert list(reduced) == pytest.approx([np.linalg.norm(np.mean(own, 0))] * 2, rel=1e-4)
