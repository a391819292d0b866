"""Jobs that need processes of their own. This script loads torch once, forks each, and prints how they ended."""

import gc
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import all_reduce, batch_isend_irecv
from torch.distributed.fsdp import fully_shard

from monitor import PrecisionDebugger, TrainerMon
from monitor.recording import writer


def killed(_rank):
    PrecisionDebugger(dump_path="dump").start()
    x = torch.ones(3)
    for _ in range(200):
        x = x + 1
    torch.log(-x)
    os.kill(os.getpid(), 9)


def forking(_rank):
    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return torch.cosh(torch.ones(2))

    PrecisionDebugger(dump_path="dump").start()
    for batch in torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork"):
        torch.sinh(batch)


def stalling(_rank):
    """Opening a pipe that nobody reads blocks in the kernel, as a call to a dead file server does."""
    PrecisionDebugger(task="tensor", dump_path="dump").start(rank_id=0)
    x = torch.ones(3)
    os.mkfifo("dump/step0/rank0/dump_tensor_data/Tensor.neg.0.forward.input.0.pt")
    writer.STALL_SECONDS = 0.1
    x.neg().exp()


def collectives(rank):
    def mine():
        return torch.full((4,), rank + 1.0)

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


def shard(model):
    fully_shard(model[0])
    return fully_shard(model)


def parallel_models(rank):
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

    for name, wrap in [("ddp", torch.nn.parallel.DistributedDataParallel), ("fsdp", shard)]:
        debugger = PrecisionDebugger({"dump_path": f"{name}-dump", "level": "mix", "rank": [1]})
        assert all(map(torch.equal, train(wrap, None), train(wrap, debugger)))


def replays(rank):
    class Layer(torch.nn.Linear):
        def forward(self, x):
            if talks == "barrier":
                dist.barrier()
            if talks == "all_reduce":
                all_reduce(total := torch.ones(1))
                assert total == 2
            y = super().forward(x)
            return y + torch.sqrt(y - y.detach()) if rank == 1 and step == 1 else y

    ddp = torch.nn.parallel.DistributedDataParallel
    for talks, wrap in [("barrier", ddp), ("all_reduce", ddp), ("ddp", ddp), ("fsdp", shard)]:
        model = wrap(torch.nn.Sequential(Layer(8, 8), torch.nn.Linear(8, 2)))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with TrainerMon({"output_dir": talks}).monitor(model, optimizer):
            for step in range(4):  # noqa: B007
                optimizer.zero_grad()
                model(torch.randn(5, 8, requires_grad=True)).sum().backward()
                optimizer.step()


def two_ranks(rank):
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    for part in (collectives, parallel_models, replays):
        part(rank)
    dist.destroy_process_group()


def warm_up():
    """Loads the kernels, and what torch imports late."""
    model, debugger = torch.nn.Linear(2, 2), PrecisionDebugger(dump_path="warm")
    optimizer = torch.optim.AdamW(model.parameters())
    with TrainerMon({"output_dir": "warm"}).monitor(model, optimizer):
        debugger.start()
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        debugger.close()
    gc.freeze()


def fork(job, rank):
    if child := os.fork():
        return child
    signal.alarm(180)
    os.chdir(job.__name__)
    job(rank)
    sys.exit()


if __name__ == "__main__":
    warm_up()
    statuses = {}
    for job, ranks in {killed: 1, forking: 1, stalling: 1, two_ranks: 2}.items():
        Path(job.__name__).mkdir()
        children = [fork(job, rank) for rank in range(ranks)]
        statuses[job.__name__] = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
    print(json.dumps(statuses))
