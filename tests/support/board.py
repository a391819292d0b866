"""A real TensorBoard on loopback."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest

PATIENCE_SECONDS = 60


@dataclass
class Board:
    url: str
    logdir: Path

    def fetch(self, path):
        try:
            with build_opener(ProxyHandler({})).open(self.url + path, timeout=PATIENCE_SECONDS) as response:
                return response.status, response.read()
        except HTTPError as error:
            with error:
                return error.code, error.read()

    def get(self, route, status=200, **parameters):
        code, body = self.fetch(f"data/plugin/trainermon/{route}?{urlencode(parameters)}")
        assert code == status, body
        return json.loads(body, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))

    def run_id(self, folder):
        (run_id,) = (run["id"] for run in self.get("runs")["runs"] if run["id"].startswith(f"{folder}/"))
        return run_id

    def listing(self):
        return json.loads(self.fetch("data/plugins_listing")[1])["trainermon"]


@contextmanager
def tensorboard(logdir, scratch, *flags, python=sys.executable):
    log = scratch / "tensorboard.log"
    command = [python, "-m", "tensorboard.main", f"--logdir={logdir}", "--host=127.0.0.1", "--port=0", *flags]
    with log.open("w") as output:
        environment = os.environ | {"TMPDIR": str(scratch)}
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment, cwd=scratch)
    try:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (started := re.search(r" at (http://127\.0\.0\.1:\S+) ", log.read_text())):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield Board(started[1], logdir)
    finally:
        process.terminate()
        process.wait()
