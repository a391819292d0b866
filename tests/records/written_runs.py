"""Runs made with the file writers alone, and readers that share no code with ours."""

import csv
import os
from collections import defaultdict

import numpy as np
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from monitor.records.csv_writer import CsvFiles
from monitor.records.description import Description, Process, write_description
from monitor.records.event_writer import EventFile, encode_table
from monitor.records.incidents import Incident, write_incidents
from monitor.records.kinds import kind_of
from monitor.records.table import Table, object_column


def rank_directory(root, rank=0, stamp="Dec03_21-34-40", tag="0a1b2c3d"):
    path = root / f"{stamp}-rank{rank}-{tag}"
    path.mkdir(parents=True, exist_ok=True)
    return path


def put(directory, name, content):
    """An old file, so that no reader waits for its last line to grow."""
    path = directory / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    os.utime(path, (1e9, 1e9))
    return path


def table(kind, step, names, shape="[2, 3]", keys=None, missing=None, **values):
    def column(value, dtype):
        return np.broadcast_to(np.asarray(value, dtype), len(names)).copy()

    keys = {"vpp_stage": 0, "step": step, **dict.fromkeys(kind_of(kind).keys, 0), **(keys or {})}
    objects = {}
    if "bins" in values:
        objects["bins"] = object_column(values.pop("bins"))
    elif kind_of(kind).describes_tensors:
        objects = {"shape": column(shape, object), "dtype": column("torch.float32", object)}
    return Table(
        kind,
        object_column(names),
        {key: column(value, np.int64) for key, value in keys.items()},
        {op: column(value, np.float64) for op, value in values.items()},
        {op: column(gone, bool) for op, gone in (missing or {}).items()},
        objects,
    )


def histogram(kind, step, name, data):
    """Binned by the rule that histogram.py states."""
    data = np.asarray(data, np.float32)
    finite = data[np.isfinite(data)]
    bins = np.sign(finite).astype(np.int64) * ((np.abs(finite).view(np.int32) >> 21) + 1)
    pairs = np.column_stack(np.unique(bins, return_counts=True))
    low, high = (finite.min(), finite.max()) if len(finite) else (np.nan, np.nan)
    counts = {"nans": np.isnan(data).sum(), "infs": np.isinf(data).sum()}
    return table(f"histogram_{kind}", step, [name], bins=[pairs], min=low, max=high, **counts)


def incident(step, rank=0, name="fc", phase="forward", last_step=None, **fields):
    return Incident("non_finite", "error", step, last_step or step, rank, phase, name, "It holds NaN.", **fields)


def write_launch(directory, tables, *, events=False, incidents=(), steps_per_file=1000, ndigits=17, **described):
    rank = int(directory.name.split("-rank")[1].split("-")[0])
    fields = {"run_id": "run", "launch_id": "first", "started_at": 1e9, "first_step": 0, "launch": 0} | described
    write_description(directory, Description(**{"process": Process(rank), "closed": True} | fields))
    write_incidents(directory, fields["launch"], incidents)
    csv_files, event_files = CsvFiles(directory, fields["launch"]), {}
    for one in tables:
        step = int(one.keys["step"][0])
        if events:
            folder = "" if one.kind.startswith(("scalars", "histogram_")) else one.kind
            event_files[folder] = event_files.get(folder) or EventFile(directory / folder)
            event_files[folder].write(step, 0.0, encode_table(one))
        else:
            csv_files.write(one, step, steps_per_file, ndigits)
    for file in (csv_files, *event_files.values()):
        file.close()
    return directory


def csv_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def event_values(directory):
    """(step, value proto) pairs of one TensorBoard run, by TensorBoard's reader."""
    for path in sorted(directory.glob("*tfevents*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            yield from ((event.step, value) for value in event.summary.value)


def scalars(directory):
    points = defaultdict(list)
    for step, value in event_values(directory):
        if value.HasField("simple_value"):
            points[value.tag].append((step, value.simple_value))
    return dict(points)


def snapshot(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}
