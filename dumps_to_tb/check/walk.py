"""Hands each call of a dump to a checker, here or in workers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from dumps_to_tb.dump_files import DumpFiles, Place, read_or_note
from dumps_to_tb.progress import report_progress
from dumps_to_tb.workers import Workers
from monitor.accuracy.checker import Checker
from monitor.accuracy.entries import CallEntries, api_calls
from monitor.accuracy.options import Options
from monitor.accuracy.results import ResultFiles
from monitor.accuracy.verdicts import Verdict
from monitor.messages import InputError
from monitor.records.dump import Entry, EntryName, Leaf
from monitor.records.dump_reader import DumpPart, tensor_path
from monitor.records.tensor_file import open_tensor

_MAPPED_BYTES = 2**26


@dataclass
class Findings:
    verdicts: list[Verdict] = field(default_factory=list)
    """In the order of steps, ranks and entries."""
    sources: dict[tuple[int, int, str], str] = field(default_factory=dict)
    """`file:line` of those that did not pass."""
    caveats: list[str] = field(default_factory=list)


def check_dump(
    files: DumpFiles,
    options: Options,
    results: ResultFiles | None = None,
    earlier: dict[tuple[int, int, str], Verdict] | None = None,
    *,
    processes: int = 1,
    unique: bool = False,
) -> Findings:
    """`earlier` holds the verdicts that need not be found again."""
    found, known, has_calls = Findings(), dict(earlier or {}), False
    seen: set[str] = set()
    with closing(Workers(processes)) as workers:
        for place in files.places:
            if (part := read_or_note(place, found.caveats)) is None:
                continue
            calls = api_calls(Entry(entry.name, entry.content) for entry in part.entries)
            has_calls = has_calls or bool(calls)
            calls = [call for call in calls if options.wants(call.names[0])]
            calls = list(_first_of_each(calls, seen)) if unique else calls
            keys = {name: (place.step, place.rank, name) for call in calls for name in call.names}
            left = [call for call in calls if any(keys[name] not in known for name in call.names)]
            what, done = f"Step {place.step}, rank {place.rank}", len(calls) - len(left)
            report_progress(what, done, len(calls))
            for count, (_, verdicts) in enumerate(workers.run([_job(options, part, place, one) for one in left]), 1):
                for verdict in verdicts:
                    known.setdefault(verdict.key, verdict)
                    if results:
                        results.add(verdict)
                report_progress(what, done + count, len(calls))
            for entry in (entry for entry in part.entries if entry.name in keys):
                found.verdicts.append(verdict := known[keys[entry.name]])
                if verdict.status in ("warning", "error") and entry.source:
                    found.sources[verdict.key] = entry.source
    if not found.verdicts:
        raise _nothing_to_check(files, found.caveats, has_calls)
    return found


def _nothing_to_check(files: DumpFiles, caveats: list[str], has_calls: bool) -> InputError:
    if has_calls:
        return InputError(f"The allow and deny lists leave no call of {files.root}. Name APIs as `gelu` or `Torch.*`.")
    fix = "Dump with the task `tensor` or `statistics`, at the level L1 or mix."
    return InputError(caveats[0] if caveats else f"{files.root} holds no API call. {fix}")


def _first_of_each(calls: list[CallEntries], seen: set[str]) -> Iterator[CallEntries]:
    """Of the calls with the same API, shapes, dtypes and other arguments."""
    for call in calls:
        leaves = call.forward.leaves() if call.forward else ()
        inputs = [(one.slot, one.dtype, one.shape, one.get("value")) for one in leaves if one.side == "input"]
        if (signature := repr((EntryName.parse(call.names[0]).label, len(call.backwards), inputs))) not in seen:
            seen.add(signature)
            yield call


def _job(options: Options, part: DumpPart, place: Place, call: CallEntries) -> Callable[[], list[Verdict]]:
    facts = {"framework": _framework(call), "is_ours": part.is_ours, "step": place.step, "rank": place.rank}
    return partial(_check, options, call, part.path, facts)


def _framework(call: CallEntries) -> str:
    """Old dumps do not name theirs."""
    kinds = (str(leaf.get("type")) for entry in (call.forward, *call.backwards) if entry for leaf in entry.leaves())
    return "mindspore" if any(kind.startswith("mindspore") for kind in kinds) else "pytorch"


_checker = cache(Checker)


def _check(options: Options, call: CallEntries, entry_file: Path, facts: dict[str, Any]) -> list[Verdict]:
    return _checker(options).check_entries(call, partial(_load, entry_file), **facts)


def _load(entry_file: Path, leaf: Leaf) -> np.ndarray | None:
    if not leaf.is_stored:
        return None
    stored = open_tensor(path := tensor_path(entry_file, leaf), _MAPPED_BYTES)
    if stored.elements.shape != leaf.shape:  # before its size, which nothing has limited, is read
        raise InputError(f"{path} has the shape {list(stored.elements.shape)}, and the dump says {list(leaf.shape)}.")
    return stored.part()
