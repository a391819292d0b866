"""One rank of a test file's scenarios. A scenario gets a function that attaches a monitor, and returns plain data."""

import datetime
import os
import runpy
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from monitor import TrainerMon


def run(name, scenario):
    """Once without a monitor and once with, so that the two can be compared."""
    monitors = []

    def attach(*arguments, config=None, **options):
        settings = {"output_dir": name, "feature_interval": 2, "ndigits": 9, **(config or {})}
        monitors.append(TrainerMon(settings).monitor(*arguments, **options))
        return monitors[-1]

    results = {"plain": scenario(lambda *_, **__: TrainerMon()), "monitored": scenario(attach)}
    for monitor in monitors:
        monitor.close()
    Path(name).mkdir(exist_ok=True)
    torch.save(results, Path(name) / f"rank{dist.get_rank()}.pt")


def main():
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    patience = datetime.timedelta(seconds=90)
    dist.init_process_group("gloo", f"file://{Path.cwd()}/store", patience, world, rank)
    only = os.environ.get("SCENARIOS")
    for name, scenario in runpy.run_path(sys.argv[1])["SCENARIOS"].items():
        if not only or name in only.split(","):
            run(name, scenario)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
