"""Each file's scenarios share one group of ranks."""

from functools import cache, cached_property

import pytest
import torch
from support.ranks import launch, run_scenarios

from dumps_to_tb import load_run


class Trained:
    """What `run_scenario` left of one scenario."""

    def __init__(self, directory, world, log):
        files = [directory / f"rank{rank}.pt" for rank in range(world)]
        assert all(file.exists() for file in files), log[-8000:]
        self.directory = directory
        self.ranks = [torch.load(file, weights_only=False) for file in files]

    @cached_property
    def run(self):
        return load_run(self.directory)


@pytest.fixture(scope="module")
def on_ranks(request, tmp_path_factory):
    """Runs the `SCENARIOS` of the test's own file, and returns a function from a scenario's name to its result."""
    root, module = tmp_path_factory.mktemp("ranks"), request.module
    world, preload = getattr(module, "WORLD", 2), getattr(module, "PRELOAD", ())
    _, log = launch(run_scenarios, root, module.__file__, world=world, preload=preload)
    return cache(lambda name: Trained(root / name, world, log))
