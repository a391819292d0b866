"""Two real gloo ranks. They are slow to start, so each file's scenarios share one pair of processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from dumps_to_tb import load_run

TESTS = Path(__file__).parents[1]
PATIENCE_SECONDS = 600


class Trained:
    """What `support.ranks.run` left of one scenario."""

    def __init__(self, directory, logs):
        files = [directory / f"rank{rank}.pt" for rank in range(len(logs))]
        assert all(file.exists() for file in files), "\n".join(log.read_text()[-4000:] for log in logs)
        self.directory = directory
        self.ranks = [torch.load(file, weights_only=False) for file in files]

    @property
    def run(self):
        return load_run(self.directory)


@pytest.fixture(scope="module")
def on_ranks(request, tmp_path_factory):
    """Runs the `SCENARIOS` of the test's own file, and returns a function from a scenario's name to its result."""
    root, world = tmp_path_factory.mktemp("ranks"), getattr(request.module, "WORLD", 2)
    logs, processes = [root / f"rank{rank}.log" for rank in range(world)], []
    paths = os.pathsep.join([str(TESTS.parent), str(TESTS)])
    for rank, log in enumerate(logs):
        environment = os.environ | {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(world)}
        environment |= {"OMP_NUM_THREADS": "1", "PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo"}
        command = [sys.executable, "-m", "support.ranks", request.module.__file__]
        with log.open("w") as output:
            processes.append(subprocess.Popen(command, cwd=root, env=environment, stdout=output, stderr=output))
    try:
        for process in processes:
            process.wait(PATIENCE_SECONDS)
    finally:
        for process in processes:
            process.kill()
    return lambda name: Trained(root / name, logs)
