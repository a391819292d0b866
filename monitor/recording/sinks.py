"""Where records go. A sink is `write`, `flush`, `reset` and `close`, all called on the writer thread."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np

from monitor.config import Settings
from monitor.config.selection import Named, parameter_names, short_names
from monitor.diagnosis.alerts import AlertRule, Alerts, Hits
from monitor.messages import InputError, logger
from monitor.records.anomalies import AnomalyFile
from monitor.records.csv_writer import CsvFiles
from monitor.records.description import Description, ModuleInfo, Process
from monitor.records.event_writer import EventFile, encode_incidents, encode_table
from monitor.records.incidents import Incident
from monitor.records.kinds import HISTOGRAM_PREFIX, TENSOR_OPS, kind_of
from monitor.records.table import StepRecord, Table, object_column

ALERT_LINES = 16
"""A rule logs one line for each of its first so many steps with hits, and then each time that their number doubles."""
ALERTS_SAVED_PER_TAG = 100
ALERT_BYTES_PER_RULE = 2**23
"""With these two, neither a few noisy tags nor one noisy rule can take the room that a late NaN needs."""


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

    def reset(self) -> None:
        """After a fault: lets go of its files, so that the next `write` starts new ones."""

    def close(self) -> None: ...


class CsvSink:
    def __init__(self, directory: Path, launch: int) -> None:
        self._files = CsvFiles(directory, launch)
        self.flush = self._files.flush
        self.reset = self.close = self._files.close

    def write(self, record: StepRecord, incidents: Sequence[Incident], style: Presentation) -> Mapping[str, int]:
        return {
            kind: self._files.write(table, record.step, style.steps_per_file, style.ndigits)
            for kind, table in record.tables.items()
        }


class EventSink:
    """The headline file holds scalars, histograms and incidents. With `every_kind`, each other kind has its own."""

    def __init__(self, directory: Path, every_kind: bool, histograms: bool = True) -> None:
        self._directory = directory
        self._every_kind = every_kind
        self._histograms = histograms
        self._files: dict[str, EventFile] = {}

    def write(self, record: StepRecord, incidents: Sequence[Incident], style: Presentation) -> Mapping[str, int]:
        summaries = {"": [encode_incidents(incidents)]}
        sizes = {}
        for kind, table in record.tables.items():
            headline = kind == "scalars" or (self._histograms and kind.startswith(HISTOGRAM_PREFIX))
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
        with ExitStack() as closing:
            while self._files:
                closing.callback(self._files.popitem()[1].close)

    reset = close


class AlertSink:
    """Logs the hits of msprobe's alert rules and, given a file, saves them."""

    def __init__(self, alerts: Alerts, process: Process, file: AnomalyFile | None) -> None:
        self._alerts = alerts
        self._process = process
        self._file = file
        self._hits, self._steps, self._saved, self._bytes = (Counter[str]() for _ in range(4))

    def write(self, record: StepRecord, incidents: Sequence[Incident], style: Presentation) -> Mapping[str, int]:
        found = self._alerts.scan(record)
        for rule in dict.fromkeys(hits.rule for hits in found):
            self._log(rule, [hits for hits in found if hits.rule == rule])
        for hits in found:
            self._save(hits)
        return {}

    def flush(self) -> None:
        if self._file:
            self._file.flush()

    def reset(self) -> None:
        if self._file:
            self._file.close()

    def close(self) -> None:
        self.flush()
        self.reset()
        for rule, count in self._hits.items():
            saved = f" Saved in {self._file.path}: {self._saved[rule]}." if self._file else ""
            logger.info("Alert: %s in all. Hits: %d. Steps with hits: %d.%s", rule, count, self._steps[rule], saved)
        self._hits.clear()

    def _log(self, rule: str, found: list[Hits]) -> None:
        count = sum(len(hits.rows) for hits in found)
        self._hits[rule] += count
        self._steps[rule] += 1
        steps = self._steps[rule]
        if steps < ALERT_LINES or steps.bit_count() == 1:
            others = f" {count - 1:,} more in this step." if count > 1 else ""
            later = f" It has fired in {steps:,} steps; next message at {2 * steps:,}." if steps >= ALERT_LINES else ""
            logger.warning("Alert: %s%s%s", found[0].anomaly(0, self._process).message, others, later)

    def _save(self, hits: Hits) -> None:
        if self._file is None or self._bytes[hits.rule] >= ALERT_BYTES_PER_RULE:
            return
        for index in np.flatnonzero(hits.repeats < ALERTS_SAVED_PER_TAG).tolist():
            self._bytes[hits.rule] += self._file.add(hits.anomaly(index, self._process))
            self._saved[hits.rule] += 1
            if self._bytes[hits.rule] >= ALERT_BYTES_PER_RULE:
                logger.warning("%s has no room for more hits of %s. Raise its threshold.", self._file.path, hits.rule)
                return


def alert_sink(directory: Path, settings: Settings, description: Description, *, open_now: bool = True) -> Sink | None:
    """`directory` is the rank's own. None where the config has no alert rules."""
    rules = [AlertRule(rule.rule_name, rule.args.threshold if rule.args else None) for rule in settings.alert.rules]
    if not rules:
        return None
    file = AnomalyFile(directory.parent, description.process.rank) if settings.alert.dump else None
    try:
        if file and open_now:
            file.open()
    except OSError as error:
        raise InputError(
            f"Cannot write {error.filename}: {error.strerror}. Make it writable, or set alert.dump to false."
        ) from error
    return AlertSink(Alerts(rules), description.process, file)
