"""Trains a small model with FSDP2, and reads the whole tensors' statistics back from the ranks' shards.

torchrun --nproc-per-node 2 examples/fsdp2.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from dumps_to_tb import load_run
from monitor import TrainerMon


def train(steps, output, device):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64), nn.GELU()) for _ in range(3)]
    model = nn.Sequential(*blocks, nn.Linear(64, 1)).to(device)
    for module in (*blocks, model):
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    torch.manual_seed(dist.get_rank())

    # After sharding, and on every rank.
    with TrainerMon({"output_dir": output}).monitor(model, optimizer) as monitor:
        for _ in range(steps):
            inputs = torch.randn(32, 64, device=device)
            loss = nn.functional.mse_loss(model(inputs), inputs[:, :1].sin())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            monitor.log(loss=loss)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--output", default="monitor_output")
    options = parser.parse_args()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(options.steps, options.output, device)
    dist.barrier()
    if dist.get_rank() == 0:
        run = load_run(options.output)
        gradients = run.stats("grad_reduced", steps=options.steps - 1, merge_ranks=True)
        print(gradients[["name", "shape", "norm"]].to_string(index=False))
        print(f"{len(run.incidents)} incidents on {len(run.ranks)} ranks.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
