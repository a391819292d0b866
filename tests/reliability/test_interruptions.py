"""Ctrl-C and signal handlers cut in wherever a function starts. These tests choose such places in our own code."""

import copy
import os
import random
import sys
from functools import partial

import pytest
import torch
from records.written_dumps import answer
from reliability.conftest import until
from reliability.jobs import Training
from support.dumps import Files
from support.interruptions import cutting_in, interrupt
from support.oracle import assert_table, gradients, weights

from dumps_to_tb import load_run
from monitor import PrecisionDebugger

PLACES = int(os.environ.get("TRAINERMON_TEST_ROUNDS", "1")) * 6
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def places(calls, seed):
    """Each function is as likely as any other, however often it runs."""
    rng, names = random.Random(seed), sorted(set(calls))
    chosen = rng.sample(names, min(PLACES, len(names)))
    return [rng.choice([place for place, call in enumerate(calls) if call == name]) for name in chosen]


def assert_nothing_is_left_on():
    assert torch._C._len_torch_function_stack() == torch._C._len_torch_dispatch_stack() == 0
    assert torch.is_grad_enabled() and not torch._C._is_torch_function_all_disabled()


def twin_of(job):
    """Unmonitored, from wherever the cut has left the weights."""
    twin = Training()
    twin.model.load_state_dict(job.model.state_dict())
    twin.optimizer.load_state_dict(copy.deepcopy(job.optimizer.state_dict()))
    twin.next = job.next
    return twin


@pytest.mark.parametrize("action", ["Ctrl-C, and on", "Ctrl-C, and exit", "a checkpoint", "close, and exit"])
def test_a_cut_anywhere_in_a_monitored_step(tmp_path, action):
    def act(monitor):
        if action == "a checkpoint":
            return monitor.state_dict()
        if action == "close, and exit":
            monitor.close()
        raise KeyboardInterrupt

    def started(name):
        return Training().monitored(output_dir=tmp_path / name, feature_interval=2, format="csv").run(2)

    job = started("counted")
    with job.monitor, cutting_in() as calls:
        job.run()
    for place in places(calls, action):
        job = started(str(place))
        with job.monitor:
            with cutting_in(place, partial(act, job.monitor)):
                job.run()
            if not action.endswith("exit"):
                assert twin_of(job).run(3).digest() == job.run(3).digest(), calls[place]
        while action == "close, and exit" and torch._C._len_torch_function_stack():
            torch._C._pop_torch_function_stack()  # torch puts back the mode that was running, and the process would end
        assert_nothing_is_left_on()
        run, report = load_run(tmp_path / str(place)), answer("report", tmp_path / str(place))
        assert (report["incidents"], report["gaps"], report["endings"]) == ([], [], []), (calls[place], report)
        steps = list(run.stats("grad_reduced", names="0.bias").step)
        assert steps == list(range(max(len(steps), 2 if action.endswith("exit") else 5))), calls[place]
        if not action.endswith("exit"):
            assert_table(run.stats("grad_reduced"), gradients(job.model), step=steps[-1])
            assert len(run.stats("actv", steps=steps[-1])) == 8, calls[place]


def test_ctrl_c_anywhere_in_a_dumped_step(tmp_path):
    def dumped(name, place=None):
        job, debugger = Training().run(2), PrecisionDebugger(level="mix", dump_path=tmp_path / name)
        debugger.start(job.model)
        with cutting_in(place, interrupt) as calls:
            job.run()
        debugger.step()
        assert_nothing_is_left_on()
        twin = twin_of(job)
        debugger.start(job.model), job.run(), debugger.close()
        assert job.digest() == twin.run().digest()
        return calls

    calls = dumped("counted")
    for place in places(calls, "dump"):
        dumped(str(place), place)
        assert Files(tmp_path / str(place)).data is not None
        assert Files(tmp_path / str(place), 1).names() == Files(tmp_path / "counted", 1).names(), calls[place]


def test_a_callback_that_exits_on_the_writer_thread_ends_no_recording(recording):
    job = Training().monitored(output_dir=recording.directory)
    recording.monitors.append(job.monitor)
    seen = []
    job.monitor.on_incident(lambda incident: (seen.append(incident), sys.exit()))
    job.run(batch=torch.full((16, 8), torch.nan))
    until(lambda: seen or None, "the held step")
    job.run(2)
    assert list(recording.finish().stats("grad_reduced", names="0.bias").step) == [0, 1, 2]


def test_a_rollback_on_an_unusable_directory_is_an_outage(tmp_path, caplog):
    job = Training().monitored(output_dir=tmp_path / "output").run(2)
    with job.monitor:
        state = job.monitor.state_dict()
        job.run().monitor.flush()
        (tmp_path / "output").rename(tmp_path / "away"), (tmp_path / "output").touch()
        job.monitor.load_state_dict(state)
        job.run(2).monitor.flush()
        (tmp_path / "output").unlink(), (tmp_path / "away").rename(tmp_path / "output")
        job.run(2)
    assert list(load_run(tmp_path / "output", launch=1).stats("grad_reduced", names="0.bias").step) == [4, 5]
    assert {(gap["first_step"], gap["last_step"]) for gap in answer("report", tmp_path / "output")["gaps"]} == {(2, 3)}


def test_a_step_that_is_tried_again_after_its_optimizer_raised_has_the_rows_of_the_second_try(recording):
    job = Training().monitored(output_dir=recording.directory, feature_interval=1).run()
    recording.monitors.append(job.monitor)
    with job.optimizer.register_step_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        job.run()
    job.next, before = 7, weights(job.model)
    job.run()
    for kind, rows in job.monitor.latest().items():  # a reader would keep only the last of two such rows
        places = [tuple(row.get(key) for key in ("name", "micro_step", "call", "head")) for row in rows]
        assert len(set(places)) == len(places), kind
    run = recording.finish()
    for kind, tensors in (("param_origin", before), ("grad_reduced", gradients(job.model))):
        assert_table(run.stats(kind), tensors, step=1)
    assert_table(run.stats("param_updated"), weights(job.model), step=1)


def test_a_handler_closes_the_monitor_while_the_listeners_of_attention_are_locked(tmp_path):
    job = Training().monitored(output_dir=tmp_path / "counted")
    with job.monitor, cutting_in() as calls:
        job.run()
    job = Training().monitored(output_dir=tmp_path / "closed")
    with cutting_in(calls.index("compiled._contexts"), lambda: (job.monitor.close(), interrupt())):
        job.run()
    assert answer("report", tmp_path / "closed")["endings"] == []
