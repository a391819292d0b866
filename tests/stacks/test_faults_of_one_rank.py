"""The monitor of rank 1 has a fault, and that of rank 0 has none. Training has the bits of a job without either."""

import resource
import shutil
import sys
import threading
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist
from support import stacks
from support.ranks import unmonitored
from support.stacks import Block, Net, adam, batch, loss_of
from torch import nn

from monitor import TrainingStopped
from monitor.pytorch.probes import PROBES
from monitor.recording import writer
from monitor.recording.responder import Responder

pytestmark = pytest.mark.slow
PRELOAD = ["torch.distributed.fsdp"]

FAULT_STEP, NAN_STEP, STEPS = 2, 10, 13
"""A budget thins nothing before step 8."""


def full(undo, directory):
    undo.callback(resource.setrlimit, resource.RLIMIT_FSIZE, limits := resource.getrlimit(resource.RLIMIT_FSIZE))
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))


def vanished(undo, directory):
    shutil.rmtree(directory)


def stalled(undo, directory):
    """Whichever thread opens or makes a file there waits until training has ended."""
    responds = threading.Event()

    def wait(event, arguments):
        if not responds.is_set() and event in ("open", "os.mkdir") and directory.name in str(arguments[0]):
            responds.wait()

    sys.addaudithook(wait)
    undo.enter_context(mock.patch.multiple(writer, STALL_SECONDS=0.1, CAPACITY=4))
    undo.callback(responds.set)


def failing_probes(undo, directory):
    for probe in PROBES:
        for event in ("leave", "before_update", "detach"):
            undo.enter_context(mock.patch.object(probe, event, side_effect=RuntimeError("planted")))


def failing_rules(undo, directory):
    undo.enter_context(mock.patch.object(Responder, "decide", side_effect=RuntimeError("planted")))


def failing_steps(undo, directory):
    undo.enter_context(mock.patch("monitor.pytorch.stepping.fetch_scalar", side_effect=RuntimeError("planted")))


def sharded(net):
    from torch.distributed.fsdp import fully_shard

    return [fully_shard(module) for module in (*net.blocks, net)][-1]


def job(attach, fault, action=None, spoilt_rank=0, wrap=nn.parallel.DistributedDataParallel):
    """With an action there is a NaN, and the job without a monitor carries the action out by hand."""
    model, rank, stopped = wrap(Net()), dist.get_rank(), None
    config = {"feature_interval": 1000, "step_count_per_record": 4} | ({action: ["non_finite"]} if action else {})
    config |= {"overhead_budget": 1e-6} if fault is None and rank == 1 else {}
    earlier = set(Path().glob("*/*-rank1-*"))
    monitor = attach(model, optimizer := adam(model.parameters()), config=config)
    with ExitStack() as undo:
        for step in range(STEPS):
            if step == FAULT_STEP and rank == 1 and fault and attach is not unmonitored:
                monitor.flush()
                fault(undo, *set(Path().glob("*/*-rank1-*")) - earlier)
            is_bad = step == NAN_STEP and action is not None
            Block.is_spoilt = is_bad and rank == spoilt_rank
            optimizer.zero_grad()
            loss_of(model((pair := batch(step, 0, rank))[0]), pair[1]).backward()
            try:
                if not (is_bad and attach is unmonitored):
                    optimizer.step()
                elif action == "stop_on":
                    stopped = step
            except TrainingStopped as stop:
                stopped = stop.is_agreed and step
            if stopped is not None:
                break
        Block.is_spoilt = False
        monitor.flush()
    return [getattr(one, "_local_tensor", one).detach() for one in model.parameters()], stopped


FAULTS = {
    "full": (full, "CSV files"),
    "vanished": (vanished, "all files"),
    "stalled": (stalled, "all rows"),
    "thinned": (None, "the detail of some steps"),
    "probes": (failing_probes, "parameters"),
    "rules": (failing_rules, "stop_on and skip_on"),
    "steps": (failing_steps, "the optimizer's scalars"),
}
"""With the part that the run must call missing."""
SCENARIOS = {
    f"{name}-{action}": partial(job, fault=fault, action=action)
    for name, (fault, _) in FAULTS.items()
    for action in ("skip_on", "stop_on")
}
for name in ("stalled", "thinned"):
    SCENARIOS[f"{name}-healthy"] = partial(job, fault=FAULTS[name][0])
    SCENARIOS[f"{name}-own_nan"] = partial(job, fault=FAULTS[name][0], action="skip_on", spoilt_rank=1)
SCENARIOS["thinned-sharded"] = partial(SCENARIOS["thinned-own_nan"], wrap=sharded)


@pytest.mark.parametrize("name", SCENARIOS)
def test_training_is_unharmed_and_only_that_rank_has_a_gap(on_ranks, name):
    trained, (fault, _, case) = on_ranks(name), name.partition("-")
    stacks.assert_unharmed(trained)
    assert not stacks.gaps(trained.run, rank=0)
    assert FAULTS[fault][1] in stacks.gaps(trained.run, rank=1)
    assert stacks.gaps(trained.run, rank=1).isdisjoint(["decisions of all ranks together", "optimizer steps"])
    steps = trained.run.stats("param_updated", names="head.weight", ranks=0).step
    assert list(steps) == list(range(NAN_STEP + 1 if case == "stop_on" else STEPS))
    wanted = [] if case == "healthy" else [("non_finite", NAN_STEP, int(case in ("own_nan", "sharded")))]
    assert [(one.rule, one.step, one.rank) for one in trained.run.incidents] == wanted
