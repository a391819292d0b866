"""A dump, for use from Python."""

from __future__ import annotations

import os

import numpy as np
import pandas as pd

from dumps_to_tb.dump_files import DumpFiles, Place, dump_at
from dumps_to_tb.text import listed
from monitor.messages import InputError, did_you_mean, warn
from monitor.records.dump import STATISTICS, Entry
from monitor.records.dump_reader import DumpPart, read_part

_COLUMNS = ("name", "slot", "module", "source", "dtype", "shape", *map(str.lower, STATISTICS), "md5")


def load_dump(path: str | os.PathLike[str]) -> Dump:
    """Opens a dump, ours or msprobe's: its `dump_path`, a step's or a rank's directory, or one `dump.json`."""
    return Dump(dump_at(path))


class Dump:
    """Holds one step of one rank in memory, the last that was asked for. By default that is the first of each."""

    def __init__(self, files: DumpFiles) -> None:
        self._files = files
        self._part: DumpPart | None = None
        self._entries: dict[str, Entry] = {}

    @property
    def steps(self) -> list[int]:
        return self._files.steps

    @property
    def ranks(self) -> list[int]:
        return self._files.ranks

    def stats(self, *, step: int | None = None, rank: int | None = None) -> pd.DataFrame:
        """A row for each tensor of each entry, in the dump's order."""
        rows = []
        for entry in self._read(step, rank).entries:
            place = (entry.parent, entry.source)
            for leaf in entry.leaves():
                if leaf.is_tensor:
                    numbers = map(leaf.number, STATISTICS)
                    rows.append((entry.name, leaf.slot, *place, leaf.dtype, leaf.shape, *numbers, leaf.get("md5")))
        return pd.DataFrame(rows, columns=_COLUMNS).astype(dict.fromkeys(map(str.lower, STATISTICS), float))

    def tensor(self, name: str, slot: str, *, step: int | None = None, rank: int | None = None) -> np.ndarray:
        """The stored values of a row of `stats`. bfloat16 and float8 come as float32."""
        part = self._read(step, rank)
        if name not in self._entries:
            raise InputError(f"{part.path} has no entry {name!r}. Dump.stats() lists its entries.")
        leaves = {leaf.slot: leaf for leaf in self._entries[name].leaves() if leaf.is_tensor}
        if slot not in leaves:
            raise InputError(f"{name} has no tensor {slot!r}.{did_you_mean(slot, leaves)} It has {listed([*leaves])}.")
        values = part.tensor(leaves[slot])
        if values is None:
            raise InputError(f"{part.path} holds only the statistics of {name}.{slot}. Dump it with the task `tensor`.")
        return values

    def __repr__(self) -> str:
        return f"<Dump {str(self._files.root)!r}: {self._files.extent}>"

    def _read(self, step: int | None, rank: int | None) -> DumpPart:
        path = self._place(step, rank).path
        if self._part is None or self._part.path != path:
            self._part = read_part(path)
            self._entries = {entry.name: entry for entry in self._part.entries}
            for caveat in self._part.caveats:
                warn(caveat)
        return self._part

    def _place(self, step: int | None, rank: int | None) -> Place:
        for place in self._files.places:
            if step in (None, place.step) and rank in (None, place.rank):
                return place
        asked = " of ".join(f"{word} {n!r}" for word, n in (("step", step), ("rank", rank)) if n is not None)
        raise InputError(f"{self._files.root} has no {asked}. It has {self._files.extent}.")
