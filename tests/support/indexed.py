"""Written runs as the plugin holds them."""

import numpy as np

from dumps_to_tb.index.snapshot import ALL
from dumps_to_tb.views.cells import Measure
from dumps_to_tb.views.heatmap import Question, heatmap
from monitor.records.kinds import KEY_COLUMNS
from monitor.records.table import Table, object_column

ONE_FILE = 2**53
"""As `steps_per_file`, for a table that holds many steps."""


def rows_of(names, kind="actv", missing=None, **columns):
    """A table of any number of steps. Scalars are repeated for every row."""
    columns = {"vpp_stage": 0, "step": 0} | columns
    full = {key: np.broadcast_to(column, len(names)) for key, column in columns.items()}
    keys = {key: column.astype(np.int64) for key, column in full.items() if key in KEY_COLUMNS}
    values = {op: column.astype(float) for op, column in full.items() if op not in KEY_COLUMNS}
    return Table(kind, object_column(names), keys, values, {op: np.array(m) for op, m in (missing or {}).items()})


def heatmap_of(run, op="norm", scale="relative", *, kind=None, ranks=None, incidents=(), **asked):
    """Of the run's only kind unless told, and by layer and step of rank 0."""
    (kind,) = [kind] if kind else run.rows.kinds
    ranks = ranks or ((0, 0) if asked.get("axes", "layer-step") == "layer-step" else ALL)
    return heatmap(run, Question(Measure(kind, op, scale, ranks), **asked), incidents)
