"""Writes one step of grad_probe's output, in msprobe's form."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from monitor.records.csv_writer import text_cell
from monitor.records.json_file import replace_text, write_json
from monitor.records.layout import file_name

FORMAT_VERSION = 1


class Summary(NamedTuple):
    name: str
    extra: Sequence[Any]
    """The level's own columns."""
    high: float
    low: float
    norm: float
    shape: list[int]


class GradProbeWriter:
    def __init__(self, directory: Path, step: int, level: str, bounds: Sequence[float]) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        write_json(directory / "grad_probe.json", {"format_version": FORMAT_VERSION})
        self._directory, self._step = directory, step
        intervals = [
            f"({low}, {high}{')' if high == 'inf' else ']'}" for low, high in pairwise(["-inf", *bounds, "inf"])
        ]
        extra = {"L0": ["MD5"], "L1": [], "L2": [*map(text_cell, intervals), "=0"]}[level]
        self._text = ",".join(["\ufeffparam_name", *extra, "max,min,norm,shape\n"])

    def add(self, summaries: Iterable[Summary]) -> int:
        """Returns the bytes that it added. Each of a step's optimizers adds its own."""
        cells = ([text_cell(s.name), *s.extra, s.high, s.low, s.norm, text_cell(str(s.shape))] for s in summaries)
        rows = "".join(",".join(map(str, row)) + "\n" for row in cells)
        self._text += rows
        replace_text(self._directory / f"grad_summary_{self._step}.csv", self._text)
        return len(rows)

    def direction_path(self, name: str) -> Path:
        return self._directory / f"step{self._step}" / file_name(name, ".npy")
