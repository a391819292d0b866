"""The plugin on large runs, against a real TensorBoard process: first open, requests, new steps, memory and reopening.

Each shape needs up to 2 GB in the temporary directory while it is measured.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from board import PAUSE_SECONDS, print_table, serving, timed
from generated_run import GeneratedRank


class Shape(NamedTuple):
    ranks: int
    steps: int
    blocks: int


SHAPES = {
    "large": Shape(16, 2000, 4),
    "tenth": Shape(16, 200, 4),
    "ranks": Shape(1024, 30, 4),
    "wide": Shape(1, 667, 192),
}
NEW_STEPS = 3
POLL_SECONDS = 3
RUN = "run/job"
BLOCK = "decoder.layers.2"
LAYER = f"{BLOCK}.mlp.fc1.output"
WEIGHT = f"{BLOCK}.mlp.fc1.weight"


def write_rank(root, shape, rank):
    """Returns its number of rows, and for each of the new steps what the job will add to its files."""
    generated = GeneratedRank(root, rank, shape.ranks, shape.blocks)
    generated.write(shape.steps)
    rows, sizes, later = generated.rows, {}, []
    for _ in range(NEW_STEPS):
        before = {path: path.stat().st_size for path in generated.directory.glob("*.csv")}
        generated.write(1)
        later.append({path: read_from(path, before.get(path, 0)) for path in generated.directory.glob("*.csv")})
        sizes = sizes or before
    generated.close()
    for path in later[-1]:
        with path.open("r+b") as file:
            file.truncate(sizes.get(path, 0))
        if path not in sizes:
            path.unlink()
    return rows, [{path: added for path, added in step.items() if added} for step in later]


def read_from(path, offset):
    with path.open("rb") as file:
        file.seek(offset)
        return file.read()


def write_run(root, shape):
    with ProcessPoolExecutor() as pool:
        rows, later = zip(*pool.map(partial(write_rank, root, shape), range(shape.ranks)), strict=True)
    return sum(rows), [{path: added for own in later for path, added in own[n].items()} for n in range(NEW_STEPS)]


@contextmanager
def warmed_up(scratch):
    """A server that has made its imports on a tiny run, as pandas has, but has not seen the large one."""
    run, hidden = scratch / "logs" / "run", scratch / "hidden"
    run.rename(hidden)
    with serving(scratch) as board:
        board.get("heatmap", run="small/job", kind="actv")
        board.progress.clear()
        hidden.rename(run)
        yield board


def read_with_pandas(files):
    for file in files:
        pd.read_csv(file)


def open_run(board):
    """From finding it until the verdict is there."""
    while RUN not in [run["id"] for run in board.get("runs")["runs"]]:
        time.sleep(PAUSE_SECONDS)
    assert board.get("run", run=RUN)["incidents"]["count"] == 1


def requests(shape):
    """By group. No two are the same, and each kind and op has its first turn, so that little is remembered."""
    rank, middle = shape.ranks - 1, shape.steps // 2
    zooms = [{"first": middle, "last": middle + 9}, {"first": 1, "last": middle}]
    views = [
        {},
        {"op": "max", "scale": "raw"},
        {"op": "zeros", "scale": "log"},
        {"kind": "grad_reduced"},
        {"kind": "attention_head"},
        *zooms,
        {"search": "mlp output"},
        {"search": LAYER},
    ]
    folds = [{"depth": 3}, {"depth": 3, "opened": [BLOCK, f"{BLOCK}.mlp"]}, {"closed": [BLOCK]}]
    own = {
        "layer-step": [*folds, {"rank": 0}],
        "rank-step": [{"layer": LAYER}, {"layer": LAYER, **zooms[0]}, {"first_rank": 0, "last_rank": rank // 2}],
        "layer-rank": [*folds, {"step": middle}, {"kind": "actv_grad", "op": "mean"}],
    }
    for axes, more in own.items():
        for view in views + more:
            yield f"heatmap, {axes}", "heatmap", {"axes": axes, "kind": "actv", "op": None, "depth": 0} | view
    for zoom in [{}, *zooms]:
        yield "timeline", "timeline", {"derived": 1, **zoom}
        for kind, layer in (("actv", LAYER), ("grad_reduced", WEIGHT), ("exp_avg", WEIGHT)):
            yield "layer", "layer", {"kind": kind, "layer": layer, **zoom}
            yield "tensor", "tensor", {"kind": kind, "layer": layer, "op": "norm", **zoom}
    for view in ({}, {"kind": "actv", "layer": LAYER}, {"search": "mlp fc2"}):
        yield "module", "module", view
    for view in ({}, {"step": middle}, {"search": BLOCK}):
        yield "attention", "attention", view
    for route in ("runs", "run") * 3:
        yield "polls", route, {}


def ask_all(board, shape, verbose):
    times = defaultdict(list)
    for group, route, own in requests(shape):
        given = {name: value for name, value in own.items() if value is not None}
        times[group].append(took := timed(board.get, route, **{"run": RUN, "rank": shape.ranks - 1} | given))
        if verbose:
            print(f"{took * 1000:6.0f} ms {route} {given}", file=sys.stderr)
    return times


def follow(board, step, added, meanwhile):
    """From when the job has written a step on every rank until the page has it."""
    for path, lines in added.items():
        with path.open("ab") as file:
            file.write(lines)
    started, read = time.perf_counter(), board.read_bytes()
    while board.get("run", run=RUN)["all_steps"][1] < step:
        meanwhile()
    return time.perf_counter() - started, board.read_bytes() - read


def size_of(files):
    return f"{sum(file.stat().st_size for file in files) / 2**20:,.0f} MiB"


def measure(shape, scratch, rounds, verbose):
    write_rank(scratch / "logs" / "small", Shape(1, 3, 1), 0)
    rows, later = write_run(scratch / "logs" / "run", shape)
    files = sorted((scratch / "logs" / "run").rglob("*.csv"))
    figures = {"Rows": f"{rows:,}", "CSV files": f"{len(files):,}, {size_of(files)}"}
    theirs, ours = [], []
    for turn in range(rounds):
        shutil.rmtree(scratch / "cache", ignore_errors=True)
        theirs.append(timed(read_with_pandas, files))
        with warmed_up(scratch) as board:
            ours.append(timed(open_run, board))
            if turn + 1 == rounds:
                figures |= opening_figures(theirs, ours, board.progress)
                figures["Cache"] = size_of((scratch / "cache").rglob("*.*"))
                figures |= request_figures(ask_all(board, shape, verbose))
                figures |= following_figures(board, shape, later)
                figures["Peak memory, with child processes"] = f"{board.peak_mb()} MiB"
    with warmed_up(scratch) as board:
        figures["Open after a restart"] = f"{timed(open_run, board):.1f} s"
    return figures


def opening_figures(theirs, ours, progress):
    ratio = statistics.median(own / other for own, other in zip(ours, theirs, strict=True))
    return {
        "pandas.read_csv": f"{statistics.median(theirs):.1f} s",
        "First open": f"{statistics.median(ours):.1f} s",
        "First open / pandas.read_csv": f"{ratio:.2f}",
        "Stages of progress shown": str(len({(one["what"], one["done"]) for one in progress})),
    }


def request_figures(times):
    every = [took for own in times.values() for took in own]
    figures = {f"Slowest {group}": f"{max(own) * 1000:.0f} ms" for group, own in times.items()}
    late = f"{sum(took > 0.3 for took in every)} of {len(every)}"
    return figures | {"Median request": f"{statistics.median(every) * 1000:.0f} ms", "Requests over 300 ms": late}


def following_figures(board, shape, later):
    def draw():
        heatmaps.append(timed(board.get, "heatmap", run=RUN, kind="actv", depth=0))

    heatmaps, pause = [], partial(time.sleep, PAUSE_SECONDS)
    follow(board, shape.steps, later[0], pause)  # it begins new files, and takes the features
    time.sleep(POLL_SECONDS)
    took, read = follow(board, shape.steps + 1, later[1], pause)
    time.sleep(POLL_SECONDS)
    follow(board, shape.steps + 2, later[2], draw)
    draw()
    return {
        "A new step on every rank": f"{sum(map(len, later[1].values())) / 2**20:.1f} MiB",
        "Read for it": f"{read / 2**20:.1f} MiB",
        "It shows after": f"{took:.2f} s",
        "Slowest heatmap during and after a new step": f"{max(heatmaps) * 1000:.0f} ms",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--rounds", type=int, default=1, help="of pandas and the first open in turn; gives medians")
    parser.add_argument("--verbose", action="store_true", help="print the time of each request")
    options, columns = parser.parse_args(), {}
    for shape in map(SHAPES.get, options.shapes):
        with tempfile.TemporaryDirectory() as scratch:
            title = f"ranks: {shape.ranks:,}, steps: {shape.steps:,}, blocks: {shape.blocks}"
            columns[title] = measure(shape, Path(scratch), options.rounds, options.verbose)
    print_table(columns)


if __name__ == "__main__":
    main()
