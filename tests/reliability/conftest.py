import itertools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

PATIENCE_SECONDS = 300
"""Only a hang takes this long."""


def until(found, what):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while (result := found()) is None:
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return result


class Job:
    """A process that runs a function of jobs.py."""

    def __init__(self, ask, marks, **request):
        self._ask, self._marks, self._status = ask, marks, None
        marks.touch()
        self._pid = ask(marks=str(marks), **request)

    @property
    def log(self):
        return Path(f"{self._marks}.log").read_text()

    def marks(self, word):
        lines = map(json.loads, self._marks.read_text().split("\n")[:-1])
        return [line[1:] for line in lines if line[0] == word]

    def reach(self, word, count=1):
        def reached():
            has_ended = self.poll() is not None
            marks = self.marks(word)
            assert len(marks) >= count or not has_ended, self.log
            return self if len(marks) >= count else None

        return until(reached, word)

    def poll(self):
        if self._status is None:
            self._status = self._ask(poll=self._pid)
        return self._status

    def end(self, number=None):
        """Returns the exit status."""
        if number and self.poll() is None:
            os.kill(self._pid, number)
        return until(self.poll, "the job's end")

    def finish(self):
        """Returns the number of steps, and a digest of the weights."""
        assert self.end() == 0, self.log
        if self.marks("no small disk"):
            pytest.skip("this user may not mount a file system")
        return tuple(self.marks("done")[0])


@pytest.fixture(scope="session")
def ask_parent():
    command = [sys.executable, str(Path(__file__).with_name("jobs.py"))]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as parent:

        def ask(**request):
            print(json.dumps(request), file=parent.stdin, flush=True)
            return json.loads(parent.stdout.readline())

        yield ask


@pytest.fixture
def start(ask_parent, tmp_path):
    jobs, numbers = [], itertools.count()
    (tmp_path / "disk").mkdir()

    def start(job, **options):
        marks = tmp_path / f"marks{next(numbers)}"
        jobs.append(Job(ask_parent, marks, job=job, options=options, directory=str(tmp_path)))
        return jobs[-1]

    yield start
    for job in jobs:
        job.end(signal.SIGKILL)
