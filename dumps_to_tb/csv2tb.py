"""Converts a run to event files in msprobe's layout: `<output>/rank<r>/<kind>/events.out.tfevents.*`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

from dumps_to_tb.converting import INCIDENTS, for_each_kind
from dumps_to_tb.discovery import RunFiles
from dumps_to_tb.dump_events import convert_dump, dump_kind
from dumps_to_tb.dump_files import DumpFiles, dumps_at
from dumps_to_tb.event_directory import replace_events
from dumps_to_tb.file_access import Streaming
from dumps_to_tb.history import History
from dumps_to_tb.jobs import stamp_text
from dumps_to_tb.selection import choose, known_kind, refuse_run_options, runs_at
from dumps_to_tb.text import listed
from dumps_to_tb.verdicts import run_verdict
from monitor.messages import InputError, did_you_mean, warn
from monitor.records.event_writer import encode_incidents, encode_table
from monitor.records.kinds import KINDS
from monitor.records.layout import RankDirectory, Stamp, parse_stamp

_USUAL_KINDS = {*KINDS, "exp_avg", "exp_avg_sq"}

StrPath = str | os.PathLike[str]


def csv2tensorboard_by_step(
    monitor_path: StrPath,
    time_start: str | None = None,
    time_end: str | None = None,
    process_num: int = 1,
    data_type_list: Iterable[str] | None = None,
    output_dirpath: StrPath | None = None,
) -> Path:
    """Writes the newest run, a dump or grad_probe's output as event files. Returns the directory for TensorBoard.

    `time_start` and `time_end` are stamps such as `Dec03_21-34-40`; only directories in that range are read.
    `data_type_list` names the kinds; by default all, and `incidents`. Converting again replaces the event files.
    """
    if dumps := dumps_at(monitor_path):
        refuse_run_options(time_start=time_start, time_end=time_end)
        return convert_dumps(dumps, output_dirpath, data_type_list)
    return convert(pick_run(monitor_path, time_start, time_end), output_dirpath, data_type_list, process_num)


def convert_dumps(dumps: list[DumpFiles], output: StrPath | None, kinds: Iterable[str] | None) -> Path:
    root = dumps[0].root
    target = Path(os.path.expanduser(output or root.with_name(f"{root.name}-csv2tensorboard_by_step")))
    by_kind = {dump_kind(files): files for files in dumps}
    asked = [kinds] if isinstance(kinds, str) else list(kinds or ())
    for kind in asked:
        if kind not in by_kind:
            raise InputError(f"{root} has no kind {kind!r}.{did_you_mean(kind, by_kind)} Its kinds: {listed(by_kind)}.")
    try:
        for kind in dict.fromkeys(asked or by_kind):
            convert_dump(by_kind[kind], target)
    except OSError as error:
        raise _unwritable(target, error) from error
    return target


def pick_run(
    path: StrPath,
    time_start: str | None = None,
    time_end: str | None = None,
    run_id: str | None = None,
    launch: str | None = None,
) -> RunFiles:
    start, end = _stamp(time_start), _stamp(time_end)
    everything = runs_at(path)
    in_range = (replace(r, launches=[x for x in r.launches if x.directory.within(start, end)]) for r in everything)
    runs = [run for run in in_range if run.launches]
    if not runs:
        stamps = list(dict.fromkeys(_stamp_of(run) for run in everything))
        wanted = f"from {time_start or 'the first'} to {time_end or 'the last'}"
        raise InputError(f"No directory in {path} has a stamp {wanted}. Its runs began at {listed(stamps)}.")
    files = choose(runs, run_id, launch)
    if len(runs) > 1 and run_id is None and launch is None:
        warn(
            f"Converting the newest run, {files.run_id}, and leaving out {listed([run.run_id for run in runs[1:]])}. "
            "Pick another by a time range, or with csv2tb --run-id."
        )
    return files


def convert(files: RunFiles, output: StrPath | None, kinds: Iterable[str] | None, processes: int) -> Path:
    if not isinstance(processes, int) or processes < 1:
        raise InputError(f"The number of processes must be a whole number from 1, not {processes!r}.")
    target = Path(os.path.expanduser(output or files.root / f"{_stamp_of(files)}-csv2tensorboard_by_step"))
    histories = [History(files, rank, Streaming()) for rank in files.ranks]
    present = set().union(*(history.kinds() for history in histories))
    if not present:
        raise InputError(
            f"Run {files.run_id} in {files.root} has no CSV or event files, so there is nothing to convert."
        )
    tasks = list(product(histories, _wanted_kinds(kinds, present)))
    _check_outside_runs(_directory(target, *task) for task in tasks)
    try:
        target.mkdir(parents=True, exist_ok=True)
        for_each_kind("Converting", tasks, partial(_write, target), processes)
    except ChildProcessError:
        raise
    except OSError as error:
        raise _unwritable(target, error) from error
    return target


def _unwritable(target: Path, error: OSError) -> InputError:
    return InputError(f"Cannot write to {target}: {error.strerror}. Choose another output directory.")


def _stamp(text: str | None) -> Stamp | None:
    try:
        return None if text is None else parse_stamp(str(text))
    except ValueError as error:
        raise InputError(f"{error}.") from None


def _stamp_of(files: RunFiles) -> str:
    return stamp_text(files.launches[0].directory)


def _wanted_kinds(asked: Iterable[str] | None, present: set[str]) -> list[str]:
    present = present | {INCIDENTS}
    asked = [asked] if isinstance(asked, str) else list(asked or present)
    # A script that lists msprobe's kinds should work on a run that lacks some.
    absent = [kind for kind in asked if kind in _USUAL_KINDS and kind not in present]
    if absent and len(absent) < len(asked):
        warn(f"The run has no {listed(absent)} to convert.")
        asked = [kind for kind in asked if kind not in absent]
    return sorted({known_kind(kind, present) for kind in asked})


def _check_outside_runs(directories: Iterable[Path]) -> None:
    for directory in directories:
        real = Path(os.path.realpath(directory))
        if inside := next(filter(RankDirectory.at, [real, *real.parents]), None):
            raise InputError(f"The output would go into {inside}, which is part of a run. Choose another directory.")


def _directory(target: Path, history: History, kind: str) -> Path:
    return target / f"rank{history.rank}" / kind


def _write(target: Path, history: History, kind: str) -> None:
    summaries = _incidents(history) if kind == INCIDENTS else _rows(history, kind)
    # CSV rows have no time; one that never changes lets a second conversion add to the first.
    replace_events(_directory(target, history, kind), summaries, history.launches[0].started_at)


def _rows(history: History, kind: str) -> Iterator[tuple[int, bytes]]:
    return ((step, encode_table(table)) for step, table in history.steps(kind))


def _incidents(history: History) -> Iterator[tuple[int, bytes]]:
    found = run_verdict([history]).incidents
    for step in sorted({incident.step for incident in found}):
        yield step, encode_incidents(incident for incident in found if incident.step == step)
