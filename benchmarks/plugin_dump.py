"""The Dumps view on a large dump, against a real TensorBoard process: first open, requests, memory and reopening."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

from generated_dump import write_dump

WAIT_MS = 150
REPEATS = 5


class Server:
    def __init__(self, url, pid):
        self._url, self._pid = url, pid
        self.worker_peak_mb = 0
        self.pending_answers = 0

    def get(self, route, **parameters):
        """As the page does: it asks again while the answer is the progress."""
        url = f"{self._url}data/plugin/trainermon/{route}?{urlencode(parameters | {'wait': WAIT_MS})}"
        while True:
            with build_opener(ProxyHandler({})).open(url) as response:
                if response.status == 200:
                    return json.load(response)
            self.pending_answers += 1

    def peak_mb(self):
        return _peak_mb(self._pid)

    def watch_workers(self):
        while Path(f"/proc/{self._pid}").exists():
            for children in Path(f"/proc/{self._pid}/task").glob("*/children"):
                with suppress(OSError, TypeError):
                    self.worker_peak_mb = max([self.worker_peak_mb, *map(_peak_mb, children.read_text().split())])
            time.sleep(0.2)


def _peak_mb(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) // 1024


@contextmanager
def serving(scratch):
    log, flags = scratch / "tensorboard.log", [f"--logdir={scratch / 'logs'}", "--host=127.0.0.1", "--port=0"]
    environment = os.environ | {"TRAINERMON_CACHE_DIR": str(scratch / "cache"), "TMPDIR": str(scratch)}
    with log.open("w") as output:
        command = [sys.executable, "-m", "tensorboard.main", *flags]
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
    try:
        while not (started := re.search(r" at (http://\S+) ", log.read_text())):
            assert process.poll() is None, log.read_text()
            time.sleep(0.1)
        server = Server(started[1], process.pid)
        threading.Thread(target=server.watch_workers, daemon=True).start()
        server.get("dump", dump="small")  # the plugin's imports are no part of opening a dump
        yield server
    finally:
        process.terminate()
        process.wait()


def timed(call):
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def open_dump(server, origin):
    """Until the verdict, the tree and the origin's call are there."""
    server.get("dump", dump="a")
    assert server.get("dump_verdict", dump="a")["incidents"][0]["name"] == origin
    server.get("dump_calls", dump="a")
    server.get("dump_call", dump="a", call=origin)


def requests(server, origin):
    parent = server.get("dump_call", dump="a", call=origin)["call"]["ancestors"][0]
    return {
        "poll": ("dump", {}),
        "verdict": ("dump_verdict", {}),
        "a module's calls": ("dump_calls", {"parent": parent}),
        "search": ("dump_calls", {"show": "all", "search": "layers.9 softmax backward"}),
        "calls with NaN or Inf": ("dump_calls", {"show": "non_finite", "around": origin}),
        "one call": ("dump_call", {"call": origin}),
        "a module's call, by its path": ("dump_call", {"call": "Module.decoder.layers.9.mlp.fc1.*.backward"}),
        "aligned calls": ("dump_compare", {"other": "b"}),
        "search in aligned calls": ("dump_compare", {"other": "b", "search": "layers.9 gelu", "show": "differing"}),
    }


def measure(calls, scratch):
    logs = scratch / "logs"
    origin = write_dump(logs / "a", calls)
    write_dump(logs / "b", calls, changed=True)
    write_dump(logs / "small", 100)
    files = list((logs / "a").rglob("*.json"))
    figures = {"JSON files": f"{sum(file.stat().st_size for file in files) / 2**20:.0f} MiB"}
    figures["json.load of them"] = f"{timed(lambda: [json.loads(file.read_bytes()) for file in files]):.2f} s"
    with serving(scratch) as server:
        server.pending_answers = 0
        figures["First open"] = f"{timed(lambda: open_dump(server, origin)):.2f} s"
        figures["Progress reports in it"] = str(server.pending_answers)
        figures["Server's peak memory by then"] = f"{server.peak_mb()} MB"
        figures["First comparison"] = f"{timed(lambda: server.get('dump_compare', dump='a', other='b')):.1f} s"
        for name, (route, parameters) in requests(server, origin).items():
            times = [timed(lambda: server.get(route, dump="a", **parameters)) for _ in range(REPEATS)]  # noqa: B023
            figures[f"Slowest of {REPEATS}: {name}"] = f"{max(times) * 1000:.0f} ms"
        figures["Server's peak memory"] = f"{server.peak_mb()} MB"
        figures["Comparing process's peak memory"] = f"{server.worker_peak_mb} MB"
    with serving(scratch) as server:
        figures["Open after a restart"] = f"{timed(lambda: open_dump(server, origin)):.2f} s"
        figures["Comparison after a restart"] = (
            f"{timed(lambda: server.get('dump_compare', dump='a', other='b')):.2f} s"
        )
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, nargs="+", default=[10_000, 100_000])
    sizes, columns = parser.parse_args().calls, []
    for calls in sizes:
        with tempfile.TemporaryDirectory() as scratch:
            columns.append(measure(calls, Path(scratch)))
    print("| |", " | ".join(f"{calls:,} calls" for calls in sizes), "|\n|---|" + "---|" * len(sizes))
    for name in columns[0]:
        print(f"| {name} |", " | ".join(column[name] for column in columns), "|")


if __name__ == "__main__":
    main()
