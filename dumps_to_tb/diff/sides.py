"""One rank of one run as the comparison reads it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from dumps_to_tb.diff.tolerance import Precision
from dumps_to_tb.discovery import Launch, RunFiles
from dumps_to_tb.file_access import Streaming
from dumps_to_tb.history import History
from dumps_to_tb.naming.ports import port_names
from dumps_to_tb.sources import reading
from dumps_to_tb.tables import join_kinds
from monitor.records.csv_text import open_utf8, read_header
from monitor.records.kinds import HISTOGRAM_PREFIX, is_optimizer_state
from monitor.records.table import Table
from monitor.records.thinning import THINNED

Step = dict[str, Table]

_MSPROBE = Precision(decimals=6)
_FLOAT32 = Precision()


class Side:
    def __init__(self, files: RunFiles, rank: int) -> None:
        self.rank = rank
        self._history = History(files, rank, Streaming())
        self.kinds = {kind for kind in self._history.kinds() if not kind.startswith(HISTOGRAM_PREFIX)}
        stored = [self._precision(launch) for launch in self._history.launches]
        self.is_msprobe = _MSPROBE in stored
        self.precision = _MSPROBE if self.is_msprobe else min(stored, key=lambda one: one.digits or 7)
        last = self._history.launches[-1].description
        self.closed = bool(last and last.closed)
        self.eps = last.config.get("eps", 1e-8) if last else 1e-8
        self.is_mindspore = "mindspore" in last.process.versions if last else None
        """None where the run does not say."""
        self.pipeline_stage = last.process.parallel.get("pipeline", 0) if last else 0
        self.seen: set[str] = set()
        """The kinds that have had rows."""
        self._last_steps: dict[str, int] = {}
        """Of the kinds that have been read to their end. `steps` reads ahead, so it knows in time."""

    def steps(self, beside_ours: bool, ported: bool) -> Iterator[tuple[int, Step]]:
        # msprobe reads the optimizer's state before the update, so it shows what we record a step earlier.
        shifted = set(filter(is_optimizer_state, self.kinds)) if self.is_msprobe and beside_ours else set()
        for record in join_kinds(self.kinds, lambda kind: self._kind(kind, -1 if kind in shifted else 0)):
            step, tables = record.step, dict(record.tables)
            for own, common in port_names().states.items() if ported else ():
                if own in tables and common not in tables:
                    tables[common] = replace(tables.pop(own), kind=common)
            self.seen |= tables.keys()
            if step >= 0:
                yield step, tables

    def may_be_cut(self, kind: str, step: int) -> bool:
        """A job that was killed may have written only some of its last step's rows."""
        return self._last_steps.get(kind) == step and not self.closed

    def _kind(self, kind: str, shift: int) -> Iterator[tuple[int, Table]]:
        step = -1
        for step, table in self._history.steps(kind):
            yield step + shift, table
        self._last_steps[kind] = step + shift

    def _precision(self, launch: Launch) -> Precision:
        sources = (source for kind in sorted(self.kinds) for source in self._history.sources(launch, kind))
        source = next(sources, None)
        if source and source.steps is None:
            return _FLOAT32
        if launch.description is None and source:  # msprobe's, unless run.json was lost
            with reading(source.path), open_utf8(source.path) as file:
                header = read_header(file, source.path)
            if header and "launch" not in header[0].columns:
                return _MSPROBE
        digits = launch.description.config.get("ndigits") if launch.description else None
        return Precision(digits=digits if isinstance(digits, int) and 0 < digits <= 20 else 6)


def is_thinned(step: Step) -> bool:
    return "scalars" in step and THINNED in step["scalars"].name.tolist()


def is_port(sides: tuple[Side, Side]) -> bool:
    return {side.is_mindspore for side in sides} == {True, False}
