"""Picks the run and launch that a user means, or says what there is to pick from."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from dumps_to_tb.discovery import RunFiles, find_runs
from monitor.messages import InputError, did_you_mean, warn
from monitor.records.layout import CsvName

_EXPECTED = (
    "Expected the monitor's output directory, which holds a directory for each rank, such as "
    "Dec03_21-34-40-rank0-1a2b3c4d, with CSV or event files in it."
)
_KIND_ALIASES = {"mg_direction": "other"}


def runs_at(path: str | os.PathLike[str]) -> list[RunFiles]:
    """The runs of the one output directory that `path` is, holds or lies in, newest first. Never empty."""
    path = Path(os.path.expanduser(path))
    try:
        names = sorted(os.listdir(path))
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. {_EXPECTED}") from None
    except NotADirectoryError:
        raise InputError(f"{path} is a file. {_EXPECTED}") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    runs = find_runs(path, confined=False)
    if not runs:
        raise InputError(f"Found no run in {path}: {_contents(names)}. {_EXPECTED}")
    runs = [run for run in runs if run.root == path] or runs
    roots = sorted({str(run.root) for run in runs})
    if len(roots) > 1:
        raise InputError(f"{path} holds {len(roots)} output directories. Name one of them: {listed(roots)}.")
    return runs


def choose(runs: list[RunFiles], run_id: str | None = None, launch: int | str | None = None) -> RunFiles:
    """The newest run unless `run_id` or a launch's id names another; with `launch`, that launch alone."""
    candidates = runs if run_id is None else [run for run in runs if run.run_id == str(run_id)]
    if not candidates:
        known = [run.run_id for run in runs]
        near = did_you_mean(str(run_id), known)
        raise InputError(f"{runs[0].root} has no run {run_id!r}.{near} Its runs, newest first: {listed(known)}.")
    chosen = candidates[0] if launch is None else _one_launch(candidates, launch)
    if chosen.problems:
        raise InputError(chosen.problems[0])
    for problem in (problem for run in runs for problem in run.problems):
        warn(f"A directory was left out, and may belong to this run. {problem}")
    return chosen


def known_kind(kind: str, kinds: Iterable[str]) -> str:
    kinds = sorted(kinds)
    if _KIND_ALIASES.get(kind) in kinds:
        return _KIND_ALIASES[kind]
    if kind not in kinds:
        near = did_you_mean(str(kind), kinds)
        raise InputError(f"The run has no kind {kind!r}.{near} Its kinds: {', '.join(kinds) or 'none yet'}.")
    return kind


def listed(items: list[str], limit: int = 8) -> str:
    return ", ".join(items[:limit]) + (f" and {len(items) - limit} more" if len(items) > limit else "")


def _one_launch(runs: list[RunFiles], launch: int | str) -> RunFiles:
    run = next((run for run in runs if launch in run.launch_ids), runs[0])
    ids = run.launch_ids
    try:
        launch_id = launch if launch in ids else ids[int(launch)]
    except (ValueError, IndexError):
        near = did_you_mean(launch, (i for run in runs for i in run.launch_ids)) if isinstance(launch, str) else ""
        known = listed([f"{ordinal} ({launch_id})" for ordinal, launch_id in enumerate(ids)])
        raise InputError(f"Run {run.run_id!r} has no launch {launch!r}.{near} Its launches: {known}.") from None
    return replace(run, launches=[one for one in run.launches if one.launch_id == launch_id])


def _contents(names: list[str]) -> str:
    if any(map(CsvName.parse, names)):
        return "it holds a rank's CSV files, but its name no longer gives their time and rank"
    return f"it holds {listed(names, 4)}" if names else "it is empty"
