"""Where records go. A sink is `write`, `flush` and `close`, all called on the writer thread."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from monitor.config import Settings
from monitor.config.selection import Named, parameter_names, short_names
from monitor.records.csv_writer import CsvFiles
from monitor.records.description import ModuleInfo
from monitor.records.event_writer import EventFile, encode_incidents, encode_table
from monitor.records.incidents import Incident
from monitor.records.kinds import HISTOGRAM_PREFIX, TENSOR_OPS, kind_of
from monitor.records.table import StepRecord, Table, object_column


class Presentation:
    """The settings that shape the output, and never what the rules see."""

    def __init__(self, settings: Settings, modules: Sequence[ModuleInfo]) -> None:
        self.ndigits = settings.ndigits
        self.steps_per_file = settings.step_count_per_record
        self._ops = [op for op in dict.fromkeys(settings.ops or TENSOR_OPS) if op not in ("shape", "dtype")]
        self._short: dict[Named, str] = {}
        if settings.squash_name:
            self._short = short_names([(module.vpp_stage, module.name) for module in modules], settings.targets)
            self._short |= short_names(parameter_names(modules))

    def apply(self, record: StepRecord) -> StepRecord:
        return replace(record, tables={kind: self._table(table) for kind, table in record.tables.items()})

    def _table(self, table: Table) -> Table:
        if table.kind in ("scalars", "adhoc"):
            return table
        if self._short:
            rows = zip(table.keys["vpp_stage"].tolist(), table.name, strict=True)
            table = replace(table, name=object_column([self._name(table.kind, *row) for row in rows]))
        if not kind_of(table.kind).describes_tensors:
            return table
        values, missing = {**table.values, "id": table.values["mean"]}, dict(table.missing)
        if "id" in self._ops:
            missing["id"] = table.objects["shape"] != "[]"
        ops = (*self._ops, *kind_of(table.kind).values[len(TENSOR_OPS) :])
        return replace(
            table, values={op: values[op] for op in ops}, missing={op: missing[op] for op in ops if op in missing}
        )

    def _name(self, kind: str, stage: int, name: str) -> str:
        if kind.removeprefix(HISTOGRAM_PREFIX) in ("actv", "actv_grad", "buffer"):
            module, dot, last = name.rpartition(".")
            return self._short.get((stage, module), module) + dot + last
        return self._short.get((stage, name), name)


class Sink(Protocol):
    def write(self, record: StepRecord, incidents: Sequence[Incident], style: Presentation) -> Mapping[str, int]:
        """Returns the bytes written for each kind."""

    def flush(self) -> None: ...

    def close(self) -> None: ...


class CsvSink:
    def __init__(self, directory: Path, launch: int) -> None:
        self._files = CsvFiles(directory, launch)
        self.flush, self.close = self._files.flush, self._files.close

    def write(self, record: StepRecord, incidents: Sequence[Incident], style: Presentation) -> Mapping[str, int]:
        return {
            kind: self._files.write(table, record.step, style.steps_per_file, style.ndigits)
            for kind, table in record.tables.items()
        }


class EventSink:
    """The headline file holds scalars, histograms and incidents. With `every_kind`, each other kind has its own."""

    def __init__(self, directory: Path, every_kind: bool) -> None:
        self._directory = directory
        self._every_kind = every_kind
        self._files: dict[str, EventFile] = {}

    def write(self, record: StepRecord, incidents: Sequence[Incident], style: Presentation) -> Mapping[str, int]:
        summaries = {"": [encode_incidents(incidents)]}
        sizes = {}
        for kind, table in record.tables.items():
            headline = kind == "scalars" or kind.startswith(HISTOGRAM_PREFIX)
            if headline or self._every_kind:
                summary = encode_table(table)
                summaries.setdefault("" if headline else kind, []).append(summary)
                sizes[kind] = len(summary)
        for folder, parts in summaries.items():
            if folder not in self._files:
                self._files[folder] = EventFile(self._directory / folder)
            self._files[folder].write(record.step, record.wall_time, b"".join(parts))
        return sizes

    def flush(self) -> None:
        for file in self._files.values():
            file.flush()

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()
