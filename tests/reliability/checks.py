"""What a job of jobs.py must have trained and left behind."""

import csv
import json

import numpy as np
import torch
from records.written_dumps import answer
from records.written_runs import event_values
from reliability.jobs import Training
from support.oracle import summary

from dumps_to_tb import load_run


def assert_unharmed(steps, digest, lr=0.01):
    with torch.random.fork_rng():
        assert Training(lr).run(steps).digest() == digest


def assert_true(run, lr=0.01):
    """Each step that is there has the numbers of an unmonitored job. Returns those steps."""
    rows = run.stats("grad_reduced", names="0.weight")
    job = Training(lr)
    norms = [summary(job.run().model[0].weight.grad)["norm"] for _ in range(rows.step.max() + 1)]
    np.testing.assert_allclose(rows.norm, np.array(norms)[rows.step], rtol=1e-5)
    return list(rows.step)


def assert_files_open(root):
    """With other programs' readers."""
    for path in root.rglob("*.json"):
        json.loads(path.read_text())
    for path in root.rglob("*.csv"):
        header, *rows = list(csv.reader(path.read_text().splitlines())) or [[]]
        assert all(len(row) == len(header) for row in rows[:-1]), path
    for directory in {path.parent for path in root.rglob("*tfevents*")}:
        list(event_values(directory))


def assert_all_is_there_or_told(root, steps):
    """Returns the report."""
    report, run = answer("report", root), load_run(root)
    spans = [(gap["first_step"], gap["last_step"]) for gap in report["gaps"] if gap["part"] != "event files"]
    told = {step for first, last in spans for step in range(first, steps if last is None else last + 1)}
    for kind, rows in (("actv", 8), ("grad_reduced", 4), ("param_updated", 4)):
        counts = run.stats(kind).step.value_counts()
        assert set(counts.index[counts == rows]) | told >= set(range(steps)), (kind, report["gaps"])
    return report
