"""Which part of the model, and of each tensor, the rows of a rank describe."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from monitor.records.description import Description
from monitor.records.kinds import describes_parameters
from monitor.records.table import Floats, Ints, Objects, Table


@dataclass(frozen=True)
class Placement:
    """An entry for each row."""

    pipeline: Ints
    """Ranks at other places of a pipeline may use one name for other layers."""
    tensor: Ints
    batch: Ints
    """Equal for the ranks that share a batch, as those of a tensor-parallel group do."""
    part: Objects
    """Of a sharded parameter; else empty."""
    elements: Floats
    """Of that part."""
    whole: Objects
    """The shape of the parameter that it is a part of."""

    def take(self, rows: Ints) -> Placement:
        return Placement(*(column[rows] for column in vars(self).values()))


def place(table: Table, descriptions: Sequence[Description]) -> Placement:
    """`table` has the key `rank`. The descriptions are oldest first: a later launch may be sharded in another way."""
    size, ranks = len(table), table.keys["rank"]
    pipeline, tensor, batch = np.zeros(size, np.int64), np.zeros(size, np.int64), ranks.copy()
    part, elements, whole = np.full(size, "", object), np.zeros(size), np.full(size, None, object)
    rows_of: dict[Any, Any] = pd.Series(ranks).groupby(ranks).indices
    for description in descriptions:
        rows = rows_of.get(description.process.rank, np.empty(0, np.int64))
        rows = rows[table.keys["step"][rows] >= description.first_step]
        parallel = description.process.parallel
        pipeline[rows], tensor[rows] = parallel.get("pipeline", 0), parallel.get("tensor", 0)
        batch[rows] = parallel.get("tensor_group", description.process.rank)
        part[rows], elements[rows], whole[rows] = "", 0, None
        if description.shards and describes_parameters(table.kind) and len(rows):
            known = pd.MultiIndex.from_tuples([(shard.vpp_stage, shard.name) for shard in description.shards])
            found = known.get_indexer(pd.MultiIndex.from_arrays([table.keys["vpp_stage"][rows], table.name[rows]]))
            rows, found = rows[found >= 0], found[found >= 0]
            part[rows] = np.array([f"part {shard.part}" for shard in description.shards], object)[found]
            elements[rows] = np.array([shard.elements for shard in description.shards])[found]
            whole[rows] = _whole_shapes(description)[found]
    return Placement(pipeline, tensor, batch, part, elements, whole)


def _whole_shapes(description: Description) -> Objects:
    shapes = {
        (module.vpp_stage, f"{module.name}.{name}" if module.name else name): str(shape)
        for module in description.modules
        for name, shape in module.parameters.items()
    }
    return np.array([shapes.get((shard.vpp_stage, shard.name)) for shard in description.shards], object)
