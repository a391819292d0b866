"""Picks the run and launch that a user means, or says what there is to pick from."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from dumps_to_tb.discovery import RunFiles, find_runs
from dumps_to_tb.text import listed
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


def choose_two(
    a: Path, b: Path | None, run_ids: tuple[str | None, str | None], launches: tuple[str | None, str | None]
) -> tuple[RunFiles, RunFiles]:
    """As `choose` for each. With no `b`, a side that is not named gets the newest other run in `a`, B first."""
    runs = [runs_at(a), runs_at(b or a)]
    if b is None and launches == (None, None) and None in run_ids:
        others = [run.run_id for run in runs[0] if run.run_id not in run_ids]
        if len(others) < run_ids.count(None):
            fix = "Name a second directory, or two of its launches with --launch-a and --launch-b."
            raise InputError(f"{a} holds only the run {runs[0][0].run_id!r}. {fix}")
        second = run_ids[1] or others.pop(0)
        run_ids = (run_ids[0] or others.pop(0), second)
    chosen = [choose(*side) for side in zip(runs, run_ids, launches, strict=True)]
    for letter, found, run_id, launch in zip("ab", runs, run_ids, launches, strict=True):
        if len(found) > 1 and run_id is None and launch is None:
            others = [run.run_id for run in found[1:]]
            warn(f"{letter.upper()} is the newest run there. --run-id-{letter} picks another: {listed(others)}.")
    if chosen[0].launches == chosen[1].launches:
        warn("A and B are the same run.")
    return chosen[0], chosen[1]


def refuse_run_options(**options: object) -> None:
    if given := [name for name, value in options.items() if value not in (None, False)]:
        raise InputError(f"--{given[0].replace('_', '-')} is for the monitor's runs, and this is none. Leave it out.")


def known_kind(kind: str, kinds: Iterable[str]) -> str:
    kinds = sorted(kinds)
    if _KIND_ALIASES.get(kind) in kinds:
        return _KIND_ALIASES[kind]
    if kind not in kinds:
        near = did_you_mean(str(kind), kinds)
        raise InputError(f"The run has no kind {kind!r}.{near} Its kinds: {', '.join(kinds) or 'none yet'}.")
    return kind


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
