"""Points a second that csv2tb converts, as a ratio to a loop over SummaryWriter.add_scalar, interleaved."""

from __future__ import annotations

import argparse
import contextlib
import io
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from dumps_to_tb import csv2tensorboard_by_step
from monitor.records.csv_writer import CsvFiles
from monitor.records.kinds import COUNT_OPS, TENSOR_OPS
from monitor.records.layout import RankDirectory
from monitor.records.table import Table, object_column

KINDS = ("grad_reduced", "param_updated", "exp_avg", "exp_avg_sq")
LOOP_STEPS = 4
_MSPROBE = """
import sys, time
from msprobe.pytorch.monitor.csv2tb import csv2tensorboard_by_step
start = time.perf_counter()
csv2tensorboard_by_step(sys.argv[1], output_dirpath=sys.argv[2])
print(time.perf_counter() - start)
"""


def write_run(root: Path, names: list[str], steps: int) -> None:
    rng, rows = np.random.default_rng(0), len(names)
    objects = {"shape": object_column(["[768, 3072]"] * rows), "dtype": object_column(["torch.float32"] * rows)}
    files = CsvFiles(RankDirectory.create(root, 0).path, launch=0)
    for step in range(steps):
        keys = {"vpp_stage": np.zeros(rows, np.int64), "step": np.full(rows, step)}
        for kind in KINDS:
            values = {op: np.zeros(rows) if op in COUNT_OPS else rng.normal(size=rows) for op in TENSOR_OPS}
            files.write(Table(kind, object_column(names), keys, values, objects=objects), step, 1000, 6)
    files.close()
    # A run of ours has its incidents on disk, so converting it does not replay the rules.
    (next(root.iterdir()) / "incidents.json").write_text('{"format_version": 1, "incidents": []}')


def msprobe_seconds(python: Path, run: Path, output: Path) -> float:
    """Of its converter in another environment, without its imports."""
    done = subprocess.run([python, "-c", _MSPROBE, run, output], capture_output=True, text=True, check=True)
    return float(done.stdout.split()[-1])


def own_seconds(run: Path, output: Path, processes: int = 1) -> float:
    start = time.perf_counter()
    with contextlib.redirect_stderr(io.StringIO()):
        csv2tensorboard_by_step(run, process_num=processes, data_type_list=list(KINDS), output_dirpath=output)
    return time.perf_counter() - start


def layer_names(count: int) -> list[str]:
    return [f"decoder.layers.{row // 8}.mlp.fc{row % 8}.weight" for row in range(count)]


def loop_rate(directory: Path, names: list[str]) -> float:
    """The loop is given its numbers; it reads no CSV."""
    from torch.utils.tensorboard import SummaryWriter

    tags = [f"vp0:{name}/{op}" for name in names for op in TENSOR_OPS]
    start = time.perf_counter()
    with SummaryWriter(str(directory)) as writer:
        for step in range(LOOP_STEPS):
            for tag in tags:
                writer.add_scalar(tag, 0.5, step)
    return LOOP_STEPS * len(tags) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=400, help="rows a step in each of four kinds")
    parser.add_argument("--steps", type=int, default=250)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    names = layer_names(arguments.rows)
    points = len(KINDS) * len(TENSOR_OPS) * arguments.rows * arguments.steps
    ours, loop = [], []
    with tempfile.TemporaryDirectory() as scratch:
        run, output = Path(scratch, "run"), Path(scratch, "events")
        write_run(run, names, arguments.steps)
        for _ in range(arguments.rounds):
            ours.append(points / own_seconds(run, output, arguments.processes))
            loop.append(loop_rate(Path(scratch, "loop"), names))
    ratios = [a / b for a, b in zip(ours, loop, strict=True)]
    print(f"csv2tb, {points:,} points, {arguments.processes} process(es): {statistics.median(ours):,.0f} points/s")
    print(f"add_scalar loop: {statistics.median(loop):,.0f} points/s")
    print(f"ratio: {statistics.median(ratios):.0f}x (from {min(ratios):.0f}x to {max(ratios):.0f}x)")


if __name__ == "__main__":
    main()
