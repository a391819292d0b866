"""Real processes: one that is killed, one that forks, and two that talk over loopback."""

import signal
import subprocess
import sys
import textwrap

import pytest
from support.dumps import Files

from dumps_to_tb import load_run

pytestmark = pytest.mark.slow

HEAD = """
import os, sys, torch
import torch.distributed as dist
from torch.distributed import all_reduce, batch_isend_irecv
from monitor import PrecisionDebugger
"""


def run(directory, body, ranks=1):
    (directory / "job.py").write_text(HEAD + textwrap.dedent(body))
    jobs = [subprocess.Popen([sys.executable, "job.py", str(rank)], cwd=directory) for rank in range(ranks)]
    try:
        return [job.wait(180) for job in jobs]
    finally:
        for job in jobs:
            job.kill()


def test_a_killed_process_leaves_every_call_that_it_made(tmp_path):
    body = """
    PrecisionDebugger(dump_path="dump").start()
    x = torch.ones(3)
    for _ in range(200):
        x = x + 1
    torch.log(-x)
    os.kill(os.getpid(), 9)
    """
    assert run(tmp_path, body) == [-signal.SIGKILL]
    files = Files(tmp_path / "dump")
    assert (files.header["complete"], len(files.data)) == (False, 203)
    assert "torch.log(-x)" in files.frames["Torch.log.0.forward"][0]


def test_forked_workers_write_nothing_and_exit_completes_the_files(tmp_path):
    body = """
    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return torch.cosh(torch.ones(2))

    PrecisionDebugger(dump_path="dump").start()
    for batch in torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork"):
        torch.sinh(batch)
    """
    assert run(tmp_path, body) == [0]
    files = Files(tmp_path / "dump")
    assert (files.header["complete"], len(files.names("sinh")), files.names("cosh")) == (True, 4, [])


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    body = """
    from torch.distributed.fsdp import fully_shard
    import time

    rank = int(sys.argv[1])
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    mine = lambda: torch.full((4,), rank + 1.0)
    debugger = PrecisionDebugger(dump_path="dump")
    debugger.start()
    all_reduce(mine())
    time.sleep(0.3 * rank)
    work = dist.all_reduce(mine(), op=dist.ReduceOp.MAX, async_op=True)
    torch.cos(mine())
    work.wait()
    dist.all_gather_into_tensor(torch.zeros(8), mine())
    dist.broadcast(tensor=mine(), src=1)
    (dist.irecv(mine(), 0) if rank else dist.isend(mine(), 1)).wait()
    dist.send(mine(), 0) if rank else dist.recv(mine(), 1)
    for work in batch_isend_irecv([dist.P2POp(dist.isend, mine(), 1 - rank), dist.P2POp(dist.irecv, mine(), 1 - rank)]):
        work.wait()
    late = dist.all_reduce(mine(), async_op=True)
    debugger.step()
    late.wait()
    assert "<locals>" not in dist.Work.wait.__qualname__

    def train(wrap, debugger):
        torch.manual_seed(0)
        model = wrap(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2)))
        optimizer = torch.optim.AdamW(model.parameters())
        torch.manual_seed(rank)
        debugger and debugger.start(model)
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.randn(5, 8)).square().sum().backward()
            optimizer.step()
        debugger and debugger.step()
        return [getattr(value, "_local_tensor", value) for value in model.parameters()]

    def shard(model):
        fully_shard(model[0])
        return fully_shard(model)

    for name, wrap in [("ddp", torch.nn.parallel.DistributedDataParallel), ("fsdp", shard)]:
        debugger = PrecisionDebugger({"dump_path": name, "level": "mix", "rank": [1]})
        assert all(map(torch.equal, train(wrap, None), train(wrap, debugger)))
    dist.destroy_process_group()
    """
    directory = tmp_path_factory.mktemp("ranks")
    assert run(directory, body, ranks=2) == [0, 0]
    return directory


@pytest.mark.parametrize("rank", [0, 1])
def test_collectives_are_read_once_they_have_finished(two_ranks, rank):
    files = Files(two_ranks / "dump", rank=f"rank{rank}", gaps=1)

    def before_and_after(name):
        entry = files[f"Distributed.{name}.forward"]
        given = entry["input_args"][0] if entry["input_args"] else entry["input_kwargs"]["tensor"]
        return given["Mean"], entry["output"][0]["Mean"]

    own = rank + 1
    assert before_and_after("all_reduce.0") == (own, 3)
    assert before_and_after("all_reduce.1") == before_and_after("broadcast.0") == (own, 2)
    assert before_and_after("all_gather_into_tensor.0") == (0, 1.5)
    assert before_and_after("irecv.0" if rank else "isend.0") == (own, 1)
    assert before_and_after("send.0" if rank else "recv.0") == (own, 2)
    assert files["Distributed.all_reduce.1.forward"]["input_kwargs"]["op"]["value"] == "RedOpType.MAX"
    (batch,) = files["Distributed.batch_isend_irecv.0.forward"]["output"]
    assert [(op["op"], op["tensor"]["Mean"]) for op in batch] == [("isend", own), ("irecv", 3 - own)]
    assert files["Distributed.all_reduce.2.forward"]["output"] == []
    assert len(files.names("Distributed")) == 8


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_parallel_models_are_dumped_on_the_chosen_rank(two_ranks, name):
    files = Files(two_ranks / name)
    assert files.directory.name == "rank1"
    (forward,) = [name for name in files.names("Module.0.") if name.endswith("forward.1")]
    assert files[forward]["parameters"]["weight"]["shape"] == [8, 8]
    assert files[forward]["parameters"]["weight"]["Norm"] > 0
    assert files.names("Module.2.Linear.backward.1")


def test_a_replay_on_one_rank_enters_no_collective(tmp_path):
    body = """
    from torch.distributed.fsdp import fully_shard
    from monitor import TrainerMon

    rank = int(sys.argv[1])
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)

    class Layer(torch.nn.Linear):
        def forward(self, x):
            if talks == "barrier":
                dist.barrier()
            if talks == "all_reduce":
                all_reduce(total := torch.ones(1))
                assert total == 2
            y = super().forward(x)
            return y + torch.sqrt(y - y.detach()) if rank == 1 and step == 1 else y

    def shard(model):
        fully_shard(model[0])
        return fully_shard(model)

    ddp = torch.nn.parallel.DistributedDataParallel
    for talks, wrap in [("barrier", ddp), ("all_reduce", ddp), ("ddp", ddp), ("fsdp", shard)]:
        model = wrap(torch.nn.Sequential(Layer(8, 8), torch.nn.Linear(8, 2)))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with TrainerMon({"output_dir": talks}).monitor(model, optimizer):
            for step in range(4):
                optimizer.zero_grad()
                model(torch.randn(5, 8, requires_grad=True)).sum().backward()
                optimizer.step()
    dist.destroy_process_group()
    """
    assert run(tmp_path, body, ranks=2) == [0, 0]
    for name, reason in [("barrier", "collective"), ("all_reduce", "collective"), ("fsdp", "sharded")]:
        assert reason in load_run(tmp_path / name).incidents[0].evidence["replay"]["failed"]
        assert list(tmp_path.glob(f"{name}/*rank1*/dumps/following/step2/rank1/dump.json"))
    first, *others = load_run(tmp_path / "ddp").incidents
    assert (first.rank, first.op) == (1, "Torch.sqrt")
    assert not any(other.source for other in others)
