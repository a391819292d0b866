"""A real TensorBoard process on loopback, asked as the plugin's page asks. Its memory is read from Linux's /proc."""

import gzip
import json
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, Request, build_opener

WAIT_MS = 150
PAUSE_SECONDS = 0.1

_opener = build_opener(ProxyHandler({}))


class Board:
    def __init__(self, url, pid):
        self._url, self._pid = url, pid
        self._children_mb = 0
        self.progress = []
        """Every answer that was one."""

    def get(self, route, **parameters):
        """Asks again while the answer is the progress."""
        url = f"{self._url}data/plugin/trainermon/{route}?{urlencode(parameters | {'wait': WAIT_MS}, doseq=True)}"
        while True:
            with _opener.open(Request(url, headers={"Accept-Encoding": "gzip"})) as response:
                answer = json.loads(gzip.decompress(response.read()))
            if response.status == 200:
                return answer
            self.progress.append(answer)
            time.sleep(PAUSE_SECONDS)

    def peak_mb(self):
        """The server's peak, plus the most that the processes which it started held together."""
        return _peak_mb(self._pid) + self._children_mb

    def read_bytes(self):
        """All that the server has read so far: the run, the cache and the requests."""
        return int(re.search(r"rchar: (\d+)", Path(f"/proc/{self._pid}/io").read_text())[1])

    def watch_children(self):
        while Path(f"/proc/{self._pid}").exists():
            with suppress(OSError, TypeError):  # a thread or a child has just ended
                lists = Path(f"/proc/{self._pid}/task").glob("*/children")
                children = [child for path in lists for child in path.read_text().split()]
                # Until it has started its own program, a child reports the server's memory.
                own = [child for child in children if _command(child) != _command(self._pid)]
                self._children_mb = max(self._children_mb, sum(map(_peak_mb, own)))
            time.sleep(0.2)


def _command(pid):
    return Path(f"/proc/{pid}/cmdline").read_bytes()


def _peak_mb(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) // 1024


@contextmanager
def serving(scratch):
    """Of `scratch/logs`, with its cache in `scratch/cache`."""
    log, flags = scratch / "tensorboard.log", [f"--logdir={scratch / 'logs'}", "--host=127.0.0.1", "--port=0"]
    environment = os.environ | {"TRAINERMON_CACHE_DIR": str(scratch / "cache"), "TMPDIR": str(scratch)}
    with log.open("w") as output:
        command = [sys.executable, "-m", "tensorboard.main", *flags]
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
    try:
        while not (started := re.search(r" at (http://\S+) ", log.read_text())):
            assert process.poll() is None, log.read_text()
            time.sleep(0.1)
        board = Board(started[1], process.pid)
        threading.Thread(target=board.watch_children, daemon=True).start()
        yield board
    finally:
        process.terminate()
        process.wait()


def timed(call, /, *arguments, **keywords):
    started = time.perf_counter()
    call(*arguments, **keywords)
    return time.perf_counter() - started


def print_table(columns):
    """`columns` has the figures by name under each title."""
    print("| |", " | ".join(columns), "|\n|---|" + "---|" * len(columns))
    for name in dict.fromkeys(name for figures in columns.values() for name in figures):
        print(f"| {name} |", " | ".join(figures.get(name, "") for figures in columns.values()), "|")
