"""Real processes: one that is killed, one that forks, one whose disk stalls, and two that talk over loopback."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.dumps import Files

from dumps_to_tb import load_run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ended(tmp_path_factory):
    """Gives a job's directory, once its processes have ended as expected."""
    root, command = tmp_path_factory.mktemp("jobs"), [sys.executable, Path(__file__).with_name("jobs.py")]
    done = subprocess.run(command, cwd=root, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    def ended(job, *statuses):
        assert json.loads(done.stdout.splitlines()[-1])[job] == list(statuses), done.stderr
        return root / job

    return ended


def test_a_killed_process_leaves_every_call_that_it_made(ended):
    files = Files(ended("killed", -signal.SIGKILL) / "dump")
    assert (files.header["complete"], len(files.data)) == (False, 203)
    assert "torch.log(-x)" in files.frames["Torch.log.0.forward"][0]


def test_forked_workers_write_nothing_and_exit_completes_the_files(ended):
    files = Files(ended("forking", 0) / "dump")
    assert (files.header["complete"], len(files.names("sinh")), files.names("cosh")) == (True, 4, [])


def test_a_disk_that_never_responds_does_not_hold_up_the_exit(ended):
    files = Files(ended("stalling", 0) / "dump")
    assert (files.header["complete"], list(files.data)) == (False, ["Torch.ones.0.forward"])


@pytest.fixture
def two_ranks(ended):
    return ended("two_ranks", 0, 0)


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
    files = Files(two_ranks / f"{name}-dump")
    assert files.directory.name == "rank1"
    (forward,) = [name for name in files.names("Module.0.") if name.endswith("forward.1")]
    assert files[forward]["parameters"]["weight"]["shape"] == [8, 8]
    assert files[forward]["parameters"]["weight"]["Norm"] > 0
    assert files.names("Module.2.Linear.backward.1")


def test_a_replay_on_one_rank_enters_no_collective(two_ranks):
    for name, reason in [("barrier", "collective"), ("all_reduce", "collective"), ("fsdp", "sharded")]:
        assert reason in load_run(two_ranks / name).incidents[0].evidence["replay"]["failed"]
        assert list(two_ranks.glob(f"{name}/*rank1*/dumps/following/step2/rank1/dump.json"))
    first, *others = load_run(two_ranks / "ddp").incidents
    assert (first.rank, first.op) == (1, "Torch.sqrt")
    assert not any(other.source for other in others)
