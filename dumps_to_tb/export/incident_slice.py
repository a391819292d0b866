"""A small output directory around one incident, for someone who may not see the training data.

Each rank's launches become one, with the rows that stand.
"""

from __future__ import annotations

import math
import os
import shlex
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from rich.console import Console
from rich.filesize import decimal as size_text

from dumps_to_tb.discovery import Launch, RunFiles
from dumps_to_tb.export.destination import choose_target, drafted, file_sizes
from dumps_to_tb.export.private_dump import write_shared_dump
from dumps_to_tb.export.private_notes import shared_description, shared_incident
from dumps_to_tb.export.private_rows import RowFilter, is_shared_kind
from dumps_to_tb.export.window import MAX_ROWS, STEPS_BEFORE, Window, nearest, peers, records, rows_in
from dumps_to_tb.file_access import Streaming
from dumps_to_tb.gaps import run_gaps
from dumps_to_tb.history import History
from dumps_to_tb.report import diagnose
from dumps_to_tb.text import counted, listed
from monitor.config.selection import parameter_names
from monitor.diagnosis import RULE_NAMES
from monitor.messages import InputError, warn
from monitor.records.csv_writer import CsvFiles
from monitor.records.description import Description, Gap, Process, write_description
from monitor.records.dump_reader import read_part
from monitor.records.incidents import Incident, write_incidents
from monitor.records.kinds import COUNT_OPS
from monitor.records.table import StepRecord, Table

MAX_DUMP_BYTES = 20 * 10**6
_MAX_STEPS = 10**9
_STEPS_PER_FILE = 1000
_USUAL_FEATURE_INTERVAL = 50
_EXACT_DIGITS = 15
"""A number that was written with fewer comes out as it went in."""
_OF_PARAMETERS = ("grad_reduced", "grad_unreduced", "param_origin", "param_updated")


@dataclass(frozen=True)
class _Rank:
    launch: Launch
    steps: list[StepRecord]
    scalars: list[StepRecord]


def export_slice(files: RunFiles, number: int, output: Path | None, steps: int | None) -> str:
    """`number` is the report's. `steps` lifts the limit on rows. Returns sentences that say what was written."""
    target = choose_target(files, output, f"incident{number}")
    summary: dict[str, Any] = {"content": "slice", "run_id": files.run_id, "incident": number}
    with drafted(target, summary) as draft, Console(stderr=True).status("Slicing"):
        verdict = diagnose(files).verdict
        if not 1 <= number <= len(verdict.incidents):
            has = counted(len(verdict.incidents), "incident")
            raise InputError(f"Run {files.run_id} has {has}, so no number {number}. `trainermon report` lists them.")
        incident = verdict.incidents[number - 1]
        if incident.rank not in files.by_rank:
            raise InputError(f"Incident {number} is of rank {incident.rank}, which has no directory in {files.root}.")
        ranks = _read(files, incident, verdict.incidents, steps)
        held = [record.step for record in ranks[incident.rank].steps] or [incident.step]
        first, last = min(held[0], incident.step), max(held[-1], incident.step)
        told = [one for one in verdict.incidents if one.rank in ranks and one.step <= last and one.last_step >= first]
        extent = f"{counted(len(held), 'step')} from {first} to {last}, of rank {listed(sorted(ranks))}"
        reason = (
            f"This is a slice of the run, around its incident at step {incident.step} on rank {incident.rank}: "
            f"{extent}. Values that may be training data are withheld. The rules cannot be replayed on it."
        )
        dump = _copy_dump(incident, ranks[incident.rank].launch, draft)
        gaps = run_gaps(files).ranks
        for rank, content in ranks.items():
            directory = draft / content.launch.directory.path.name
            own_gaps = [gap for gap, affected in gaps.items() if rank in affected]
            description = _description(files, content.launch, ranks[incident.rank].launch, reason, own_gaps)
            rows = _write_rows(directory, content, description)
            own = [shared_incident(one, rows, dump if one is incident else None) for one in told if one.rank == rank]
            write_description(directory, description)
            # With a stored verdict, even an empty one, no reader runs the rules.
            write_incidents(directory, 0, own, verdict.unchecked)
        size = size_text(sum(file_sizes(draft).values()))
    return (
        f"Wrote {extent} ({size}). The incident is number {told.index(incident) + 1} there. "
        f"To see it: tensorboard --logdir {shlex.quote(str(target))}"
    )


def _read(files: RunFiles, incident: Incident, incidents: list[Incident], steps: int | None) -> dict[int, _Rank]:
    found = max(incident.found_step or 0, incident.step)
    launch = _launch_at(files, incident.rank, found)
    config = launch.description.config if launch.description else {}
    intervals = config.get("step_interval") or 1, config.get("feature_interval") or _USUAL_FEATURE_INTERVAL
    window = Window(incident.step, found, STEPS_BEFORE if steps is None else min(steps, _MAX_STEPS), *intervals)

    def rows(rank: int, wants: Any) -> Iterator[StepRecord]:
        return records(files, rank, lambda kind: kind != "scalars" and is_shared_kind(kind), window.span, wants)

    def scalars(rank: int) -> list[StepRecord]:
        return list(records(files, rank, "scalars".__eq__, window.scalar_span, None))

    own = nearest(rows(incident.rank, window.wants), window, MAX_ROWS if steps is None else math.inf)
    ranks = {incident.rank: _Rank(launch, own, scalars(incident.rank))}
    room = MAX_ROWS - rows_in(own)
    for rank in peers(incident, incidents, files.ranks):
        if room < rows_in(own):  # a peer is most likely as large, so it is not worth reading
            break
        theirs = nearest(rows(rank, partial(np.isin, test_elements=[record.step for record in own])), window, room)
        ranks[rank] = _Rank(_launch_at(files, rank, found), theirs, scalars(rank))
        room -= rows_in(theirs)
    return ranks


def _launch_at(files: RunFiles, rank: int, step: int) -> Launch:
    history = History(files, rank, Streaming())
    later = zip(history.launches[1:], history.reruns(), strict=True)
    return [history.launches[0], *(launch for launch, steps in later if step in steps)][-1]


def _description(files: RunFiles, launch: Launch, of_incident: Launch, reason: str, gaps: list[Gap]) -> Description:
    process = Process(launch.directory.rank, files.last_rank + 1)
    stored = launch.description or Description("", "", launch.started_at, 0, process, closed=True)
    own = shared_description(replace(stored, gaps=gaps))
    # Without the earlier steps and the withheld values, a replay would find faults that the run did not have.
    rules = {"rules": dict.fromkeys(RULE_NAMES, False), "rules_of_the_job": own.config.get("rules", {})}
    return replace(
        own,
        run_id=files.run_id,
        launch_id=of_incident.launch_id,
        launch=0,
        first_step=0,
        config=own.config | rules,
        gaps=[Gap("Most of the run", reason, 0), *own.gaps],
    )


def _write_rows(directory: Path, rank: _Rank, description: Description) -> RowFilter:
    # msprobe describes no modules, but its rows name the parameters.
    named = (table for record in rank.steps[:1] for kind, table in record.tables.items() if kind in _OF_PARAMETERS)
    in_rows = [pair for table in named for pair in zip(table.keys["vpp_stage"].tolist(), table.name, strict=True)]
    rows = RowFilter(parameter_names(description.modules) or in_rows)
    digits = max(description.config.get("ndigits") or 0, _EXACT_DIGITS)
    directory.mkdir(exist_ok=True)
    with closing(CsvFiles(directory, 0)) as files:
        for record in (*rank.steps, *rank.scalars):
            for table in rows.apply(record):
                files.write(_writable(table), record.step, _STEPS_PER_FILE, digits)
            files.flush()
    return rows


def _writable(table: Table) -> Table:
    """A table that was read may have what a recorded one never does: a key of -1, and a count that is NaN."""
    keys = {key: np.maximum(column, 0) for key, column in table.keys.items() if column.max() >= 0}
    as_floats = {op: np.zeros(len(table), bool) for op in COUNT_OPS & table.values.keys()}
    return replace(table, keys=keys, missing=as_floats | dict(table.missing))


def _copy_dump(incident: Incident, launch: Launch, draft: Path) -> str | None:
    """Returns its place in the slice. The stored path is the job's, and the run may have been moved since."""
    replay = incident.evidence.get("replay")
    if not isinstance(replay, dict) or not isinstance(replay.get("dump"), str):
        return None
    directory = launch.directory.path
    place = PurePath(*PurePath(replay["dump"]).parts[-4:])  # dumps<launch>/<replay>/step<n>/<rank>
    source = directory / place / "dump.json"
    try:
        is_own = Path(os.path.realpath(source)).is_relative_to(os.path.realpath(directory))
        if place.is_absolute() or ".." in place.parts or not is_own:
            raise InputError(f"{replay['dump']} is not in {directory}.")
        if os.path.isfile(source) and source.stat().st_size > MAX_DUMP_BYTES:
            raise InputError(f"{source} is larger than {size_text(MAX_DUMP_BYTES)}.")
        part = read_part(source)
    except InputError as error:
        warn(f"The slice lacks the replay's dump. {error}")
        return None
    write_shared_dump(part, draft / directory.name / place)
    return PurePath(directory.name, place).as_posix()
