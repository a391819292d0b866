"""A transformer's run of any size, with random numbers, written by the monitor's own writers."""

from __future__ import annotations

import time
from pathlib import Path

import numpy as np

from monitor.records.csv_writer import CsvFiles
from monitor.records.description import Description, ModuleInfo, Process, write_description
from monitor.records.incidents import Incident, write_incidents
from monitor.records.kinds import kind_of
from monitor.records.layout import RankDirectory
from monitor.records.table import Table, object_column

ROWS_PER_BLOCK = 78
"""In a step that takes no features."""
FEATURE_INTERVAL = 50
HEADS = 8
_PARTS = ("", ".norm1", ".attention", ".attention.qkv", ".attention.out", ".norm2", ".mlp", ".mlp.fc1", ".mlp.fc2")
_OF_PARAMETERS = ("grad_unreduced", "grad_reduced", "param_origin", "param_updated", "update", "exp_avg", "exp_avg_sq")
_BINS = np.column_stack([np.r_[-520:-470, 470:520], np.tile([3, 40, 700, 9000], 25)])


class GeneratedRank:
    def __init__(self, root: Path, rank: int, world_size: int, blocks: int) -> None:
        self.directory = RankDirectory.create(root, rank).path
        self.steps = self.rows = 0
        self._rng = np.random.default_rng(rank)
        modules = [f"decoder.layers.{block}{part}" for block in range(blocks) for part in _PARTS]
        weights = [
            f"{name}.weight" for name in modules if name.endswith(("1", "2", "qkv", "out")) and name.count(".") > 2
        ]
        ends = [f"{name}.{side}" for name in modules for side in ("input", "output")]
        attention = [name for name in modules if name.endswith("attention")]
        self._every_step = {"actv": ends, "actv_grad": ends[::-1], "scalars": ["loss", "grad_norm", "lr"]}
        self._every_step |= dict.fromkeys(_OF_PARAMETERS, weights)
        self._features = {
            "histogram_actv": ends[1::2],
            "histogram_grad_reduced": weights,
            "linear_hook": [name.removesuffix(".weight") for name in weights if "norm" not in name],
            "attention_hook": attention,
            "attention_head": [name for name in attention for _ in range(HEADS)],
        }
        known = {
            "modules": [ModuleInfo(0, name, "Module") for name in modules],
            "execution_order": [(0, name) for name in modules],
        }
        write_description(self.directory, Description("job", "a", time.time(), 0, Process(rank, world_size), **known))
        evidence = {"kind": "actv", "row": ends[-1]}
        spike = Incident("spike", "error", 20, 20, rank, "forward", modules[-1], "It jumped.", evidence)
        write_incidents(self.directory, 0, [spike] if rank == world_size - 1 else [], {})
        self._files = CsvFiles(self.directory, launch=0)

    def write(self, steps: int) -> None:
        for step in range(self.steps, self.steps + steps):
            for kind, names in (self._every_step | ({} if step % FEATURE_INTERVAL else self._features)).items():
                self._files.write(self._table(kind, names, step), step, 1000, 6)
                self.rows += len(names)
        self.steps += steps
        self._files.flush()

    def close(self) -> None:
        self._files.close()

    def _table(self, kind: str, names: list[str], step: int) -> Table:
        spec, rows = kind_of(kind), len(names)
        keys = {key: np.zeros(rows, np.int64) for key in ("vpp_stage", *spec.keys)} | {"step": np.full(rows, step)}
        if "head" in keys:
            keys["head"] = np.arange(rows) % HEADS
        size = (1 + np.arange(rows) % 7) * (1 + step / 2000)
        values = {op: size * self._rng.lognormal(0, 0.1, rows) for op in spec.values}
        values |= {op: np.zeros(rows) for op in ("nans", "infs", "sampled", "optimizer", "new_state") if op in values}
        if "mean" in values:
            values |= {"min": -values["min"], "mean": self._rng.normal(0, 1e-3, rows), "zeros": values["zeros"] / 1e3}
        objects = {"shape": "[8, 1024, 768]", "dtype": "torch.float32"} if spec.describes_tensors else {}
        objects |= {"bins": _BINS} if kind.startswith("histogram") else {}
        columns = {title: object_column([cell] * rows) for title, cell in objects.items()}
        return Table(kind, object_column(names), keys, values, objects=columns)
