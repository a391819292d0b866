"""Faults of one rank among several, actions that all ranks take together, and their collectives."""

import time
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from records.written_dumps import answer, trainermon
from support import oracle, stacks
from support.ranks import unmonitored
from support.stacks import Block, Net, adam, batch, loss_of
from torch import nn

from dumps_to_tb import load_run
from dumps_to_tb.discovery import find_runs
from dumps_to_tb.index.followed import FollowedRun
from monitor import TrainingStopped
from monitor.recording import agreement

pytestmark = pytest.mark.slow

FAULT_STEP = 8


def job(attach, fault=None, steps=14, config=None, ranks=(0, 1)):
    """`fault` happens on rank 1, but for the bypass, which all ranks must make."""
    model, rank, stopped = nn.parallel.DistributedDataParallel(Net()), dist.get_rank(), None
    optimizer = adam(model.parameters())
    if rank in ranks:
        attach(model, optimizer, config={"feature_interval": 50, **(config or {})})
    for step in range(steps):
        now = fault if rank == 1 and step == FAULT_STEP else None
        time.sleep(0.5 if fault == "slow" and rank == 1 and step >= 3 and attach is not unmonitored else 0)
        Block.is_spoilt = now == "nan"
        inputs, target = batch(step, 0, rank)
        loss = loss_of((model.module if fault == "bypass" and step >= FAULT_STEP else model)(inputs), target)
        (loss * (500 if now == "spike" else 50 if fault == "outlier" and rank == 1 else 1)).backward()
        if now == "own update":
            model.module.head.weight.grad *= 50
        try:
            optimizer.step()
        except TrainingStopped as stop:
            stopped = step, stop.incident.rule, stop.incident.rank
            break
        optimizer.zero_grad()
    Block.is_spoilt = False
    return [parameter.detach() for parameter in model.parameters()], stopped


@mock.patch.object(agreement, "_ROLL_CALL_SECONDS", 0.1)
def lonely(attach):
    return job(attach, fault="nan", config=SKIP, ranks=(1,))


def uneven(attach):
    model, rank = nn.parallel.DistributedDataParallel(Net()), dist.get_rank()
    attach(model, optimizer := torch.optim.SGD(model.parameters(), 0.01), config=SKIP)
    for epoch in range(2):
        with model.join():
            for step in range(4 + 2 * rank):
                loss_of(model(batch(step, epoch, rank)[0]), 0).backward()
                optimizer.step()
                optimizer.zero_grad()
    return [parameter.detach() for parameter in model.parameters()]


def communicate(attach, **options):
    model, rank = nn.parallel.DistributedDataParallel(Net()), dist.get_rank()
    config = {"cc_distribution": {"enable": True, **options}}
    attach(model, optimizer := adam(model.parameters()), config=config)
    for step in range(2):
        optimizer.zero_grad()
        loss_of(model(batch(step, 0, rank)[0]), 0).backward()
        seen = {"gradients": torch.cat([parameter.grad.flatten() for parameter in model.parameters()])}
        total = torch.arange(4.0) + rank
        work = dist.all_reduce(total, async_op=True)
        work.wait()
        seen["total"] = total.clone()
        total.zero_()
        seen["part"] = torch.empty(2)
        dist.reduce_scatter_tensor(seen["part"], torch.arange(4.0) * (1 + rank))
        seen["sent"] = torch.full((3,), 7.0 * rank)
        (dist.isend(seen["sent"], 0) if rank else dist.irecv(seen["sent"], 1)).wait()
        gather_elsewhere(seen)
        optimizer.step()
    return seen


def gather_elsewhere(seen):
    seen["gathered"] = [torch.empty(2) for _ in range(2)]
    dist.all_gather(seen["gathered"], torch.ones(2) * dist.get_rank())


GATHER_LINE = gather_elsewhere.__code__.co_firstlineno + 2
SKIP, STOP = {"skip_on": ["non_finite"]}, {"stop_on": ["non_finite"]}
UNHARMED = {name: partial(job, fault=name) for name in ("nan", "spike", "outlier", "bypass", "own update", "slow")}
UNHARMED |= {"healthy": partial(job, steps=60), "healthy_and_voting": partial(job, config=SKIP)}
UNHARMED |= {"uneven": uneven, "cc": partial(communicate, cc_pre_hook=True)}
UNHARMED |= {"cc_by_line": partial(communicate, cc_codeline=[rf"across_ranks.py\[{GATHER_LINE}\]"])}
SCENARIOS = UNHARMED | {
    "skipped": partial(job, fault="nan", config=SKIP | {"module_ranks": [1]}),
    "stopped": partial(job, fault="nan", config=STOP | {"module_ranks": [1]}),
    # Last, since it leaves the ranks with different counts of launches.
    "lonely": lonely,
}


@pytest.mark.parametrize("name", UNHARMED)
def test_training_keeps_its_bits(on_ranks, name):
    stacks.assert_unharmed(on_ranks(name))


def test_a_healthy_job_is_silent_and_says_that_its_ranks_were_compared(on_ranks):
    assert on_ranks("healthy").run.incidents == []
    assert "replica_drift" in trainermon("report", on_ranks("healthy").directory).stdout


@pytest.mark.parametrize(
    ("name", "rule", "phase", "words"),
    [
        ("nan", "non_finite", "forward", "24 NaN"),
        ("spike", "spike", "loss", "times"),
        ("own update", "replica_drift", "reduce", "the update depends on the rank"),
    ],
)
def test_a_fault_is_one_incident_of_the_rank_where_it_began(on_ranks, name, rule, phase, words):
    (found,) = answer("report", on_ranks(name).directory)["incidents"]
    assert (found["rule"], found["step"], found["rank"], found["phase"]) == (rule, FAULT_STEP, 1, phase)
    assert words in found["message"] and found["host"]
    assert found["name"] == {"nan": "blocks.0", "own update": "head.weight"}.get(name, found["name"])


def test_a_rank_whose_gradient_is_always_large_is_an_outlier(on_ranks):
    (found,) = on_ranks("outlier").run.incidents
    assert (found.rule, found.step, found.rank, found.phase) == ("outlier_rank", 0, 1, "backward")
    assert found.name in dict(Net().named_parameters())


@pytest.mark.parametrize("name", ["nan", "outlier", "own update", "slow"])
def test_the_plugin_and_a_slice_give_the_verdict_of_report(on_ranks, name, tmp_path):
    def outline(incidents):
        return [(one.rule, one.step, one.rank, one.host, one.name) for one in incidents]

    trained = on_ranks(name)
    (files,) = find_runs(trained.directory)
    followed = FollowedRun(files)
    assert outline(followed.look(files).judge.verdict(None)[0].incidents) == outline(trained.run.incidents)
    followed.close()
    assert not trainermon("export", trained.directory, "--incident", 1, "-o", tmp_path / "slice").exit_code
    assert outline(load_run(tmp_path / "slice").incidents) == outline(trained.run.incidents)


def test_replicas_drift_when_the_wrapper_is_bypassed(on_ranks):
    (found,) = on_ranks("bypass").run.incidents
    assert (found.rule, found.step) == ("replica_drift", FAULT_STEP) and "not reduced" in found.message


def test_a_straggler_is_named_though_every_rank_takes_as_long(on_ranks):
    (found,) = on_ranks("slow").run.incidents
    assert (found.rule, found.rank) == ("straggler", 1) and found.evidence["own_time"] >= 0.5
    assert found.step <= 3  # a busy machine may have held that rank up just before


def test_all_ranks_skip_the_update_that_one_of_them_objects_to(on_ranks):
    (a, _), (b, _) = (results["monitored"] for results in on_ranks("skipped").ranks)
    assert all(map(torch.equal, a, b)) and all(weight.isfinite().all() for weight in a)
    assert [(one.step, one.action) for one in on_ranks("skipped").run.incidents] == [(FAULT_STEP, "skip")]


def test_all_ranks_stop_at_one_step_and_name_the_rank_that_asked(on_ranks):
    for weights, stopped in (results["monitored"] for results in on_ranks("stopped").ranks):
        assert stopped == (FAULT_STEP, "non_finite", 1) and all(weight.isfinite().all() for weight in weights)


def test_a_rank_that_alone_has_a_monitor_neither_hangs_nor_skips(on_ranks):
    stacks.assert_unharmed(on_ranks("lonely"))
    assert "decisions of all ranks together" in stacks.gaps(on_ranks("lonely").run)
    assert on_ranks("lonely").run.incidents[0].action is None


def test_uneven_inputs_neither_wait_for_a_vote_nor_look_like_drift(on_ranks):
    run = on_ranks("uneven").run
    assert not run.incidents
    assert {gap.reason[:12] for one in run._files.descriptions for gap in one.gaps} == {"Under join()"}


def test_collectives_are_recorded_with_ddps_own_and_the_asynchronous(on_ranks):
    trained = on_ranks("cc")
    for rank, seen in enumerate(results["monitored"] for results in trained.ranks):
        rows = trained.run.stats("cc", ranks=rank, steps=1)
        wanted = {
            ("all_reduce.output", 0): seen["gradients"],
            ("all_reduce.input", 1): torch.arange(4.0) + rank,
            ("all_reduce.output", 1): seen["total"],
            ("reduce_scatter_tensor.output", 0): seen["part"],
            ("all_gather.output_1", 0): seen["gathered"][1],
            ("send.input" if rank else "recv.output", 0): torch.full((3,), 7.0),
        }
        for (name, call), tensor in wanted.items():
            oracle.assert_describes(oracle.one_row(rows, name, call=call), tensor)
    assert not stacks.gaps(trained.run)
    assert set(on_ranks("cc_by_line").run.stats("cc").name) == {"all_gather.output_0", "all_gather.output_1"}
