"""The Dumps view on a large dump, against a real TensorBoard process: first open, requests, memory and reopening."""

import argparse
import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

from board import print_table, serving, timed
from generated_dump import write_dump

REPEATS = 5


@contextmanager
def warmed_up(scratch):
    """The plugin's imports are no part of opening a dump."""
    with serving(scratch) as server:
        server.get("dump", dump="small")
        server.progress.clear()
        yield server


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
    with warmed_up(scratch) as server:
        figures["First open"] = f"{timed(open_dump, server, origin):.2f} s"
        figures["Progress reports in it"] = str(len(server.progress))
        figures["Peak memory by then"] = f"{server.peak_mb()} MiB"
        figures["First comparison"] = f"{timed(server.get, 'dump_compare', dump='a', other='b'):.1f} s"
        for name, (route, parameters) in requests(server, origin).items():
            times = [timed(server.get, route, dump="a", **parameters) for _ in range(REPEATS)]
            figures[f"Slowest of {REPEATS}: {name}"] = f"{max(times) * 1000:.0f} ms"
        figures["Peak memory, with the comparing process"] = f"{server.peak_mb()} MiB"
    with warmed_up(scratch) as server:
        figures["Open after a restart"] = f"{timed(open_dump, server, origin):.2f} s"
        figures["Comparison after a restart"] = f"{timed(server.get, 'dump_compare', dump='a', other='b'):.2f} s"
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, nargs="+", default=[10_000, 100_000])
    columns = {}
    for calls in parser.parse_args().calls:
        with tempfile.TemporaryDirectory() as scratch:
            columns[f"{calls:,} calls"] = measure(calls, Path(scratch))
    print_table(columns)


if __name__ == "__main__":
    main()
