"""The commands that read a run: beside msprobe's converter, and on ten times the steps or ranks."""

import contextlib
import io
import statistics
import time
from pathlib import Path

from csv2tb import layer_names, msprobe_seconds, own_seconds, write_run
from generated_run import GeneratedRank

from dumps_to_tb import csv2tensorboard_by_step, load_run


def converters(python, scratch, steps):
    """Seconds of ours and of msprobe's, in one process each. Ours also converts the column `infs`."""
    run = Path(scratch, "to_convert")
    write_run(run, layer_names(200), steps)
    own_seconds(run, Path(scratch, "ours"))
    ours = [own_seconds(run, Path(scratch, "ours")) for _ in range(2)]
    theirs = msprobe_seconds(python, run, Path(scratch, "theirs"))
    ours += [own_seconds(run, Path(scratch, "ours")) for _ in range(2)]
    if len(list(Path(scratch, "theirs").glob("rank0/*/events*"))) != len(list(Path(scratch, "ours").glob("rank0/*/"))):
        raise RuntimeError("The converters have not written the same kinds.")
    return statistics.median(ours), theirs


def growth(scratch, steps):
    """By command, its time on ten times the steps and on ten times the ranks, over that on the small run."""
    runs = [
        _generate(Path(scratch, f"run{n}"), *size) for n, size in enumerate(((2, steps), (2, 10 * steps), (20, steps)))
    ]
    commands = {
        "load_run, all kinds": lambda path: [(run := load_run(path)), *map(run.stats, run.kinds)],
        "rules, offline": lambda path: load_run(path).diagnose(),
        "csv2tb": lambda path: csv2tensorboard_by_step(path, output_dirpath=path.with_suffix(".events")),
    }
    ratios = {}
    for name, command in commands.items():
        _, before, longer, wider, after = (_seconds(command, runs[n]) for n in (0, 0, 1, 2, 0))
        ratios[name] = 2 * longer / (before + after), 2 * wider / (before + after)
    return ratios


def _generate(root, ranks, steps):
    for rank in range(ranks):
        with contextlib.closing(GeneratedRank(root, rank, ranks, blocks=4)) as files:
            files.write(steps)
    return root


def _seconds(command, path):
    start = time.perf_counter()
    with contextlib.redirect_stderr(io.StringIO()):
        command(path)
    return time.perf_counter() - start
