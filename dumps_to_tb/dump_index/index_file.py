"""The index of one step of one rank, as a file in the cache: a line for the `Summary`, and one for the `Columns`.

It holds no entry, only where each lies in the dump. A file that `find_spans` cannot follow is read in full, and
written again beside the index.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from dumps_to_tb.dump_files import Place
from dumps_to_tb.dump_index.non_finite import GRADES, grades_in, positions_to_observe
from dumps_to_tb.dump_index.spans import Spans, find_spans, parse_entry
from dumps_to_tb.progress import report_progress
from dumps_to_tb.report.dump import Suspect, first_suspect
from dumps_to_tb.workers import apart_if
from monitor.diagnosis.origin import OriginFinder
from monitor.messages import InputError
from monitor.records import dump_reader as reader
from monitor.records.dump import Entry, Frame
from monitor.records.json_file import replace_text

FORMAT_VERSION = 1
"""Raise it also when the search for an origin changes."""
LARGE_BYTES = 256 * 2**20
"""More than this is read in another process."""

_FULL_READ_BYTES = 8 * 2**20
"""Parsed in full, a file takes seven times its size."""
_FILES = ("stack.json", "construct.json", "dump_error_info.log")
_HAS_STATISTICS = re.compile(rb'"Max": [^n]')
_STAGES = 4
_building = [threading.Lock() for _ in range(16)]


@dataclass
class Summary:
    revision: str
    error: str | None = None
    """Why not one entry can be read."""
    task: str = ""
    level: str = ""
    entries: int = 0
    non_finite: dict[str, int] = field(default_factory=dict)
    """How many entries have each of the `GRADES` as their worst."""
    has_statistics: bool = False
    suspect: Suspect | None = None
    code: str = ""
    """The suspect's source line."""
    caveats: list[str] = field(default_factory=list)
    is_rewritten: bool = False


@dataclass
class Columns:
    names: list[str]
    """The entries in order, then the parents that have no entry: filtered out, unfinished, or such as `optimizer`."""
    offsets: list[int]
    parents: list[int]
    """-1 for none, as in `stack_numbers`."""
    stack_numbers: list[int]
    stacks: list[tuple[str, ...]]
    grades: list[tuple[int, int]]
    """Position and grade."""


_SUMMARY = TypeAdapter(Summary)


class IndexFile:
    def __init__(self, place: Place, cache: Path) -> None:
        self.place = place
        self._path = cache / (hashlib.sha256(ascii(place).encode()).hexdigest()[:24] + ".jsonl")

    def revision(self) -> str:
        """Changes when any of the dump's files does."""
        directory = os.path.dirname(self.place.path)
        stamps = [_stamp(os.path.join(directory, name)) for name in (self.place.path.name, *_FILES)]
        return hashlib.sha256(ascii(stamps).encode()).hexdigest()[:16]

    def size(self) -> int:
        return (_stamp(self.place.path) or (0,))[0]

    def cached_summary(self) -> Summary | None:
        """None unless it is up to date."""
        with suppress(OSError, ValueError), self._path.open("rb") as file:
            summary = _SUMMARY.validate_python(json.loads(file.readline()))
            is_whole = not summary.is_rewritten or self.entry_file(summary).exists()
            return summary if is_whole and summary.revision == self.revision() else None
        return None

    def summary(self) -> Summary:
        with _building[hash(self._path) % len(_building)]:
            return self.cached_summary() or self._build()[0]

    def load(self) -> tuple[Summary, Columns]:
        with _building[hash(self._path) % len(_building)]:
            if self.size() > LARGE_BYTES and not self.cached_summary():
                return apart_if(True, self._build)
            if summary := self.cached_summary():
                with suppress(OSError, ValueError, TypeError, IndexError):
                    return summary, Columns(**json.loads(self._path.read_bytes().split(b"\n", 1)[1]))
            return self._build()

    def entry_file(self, summary: Summary) -> Path:
        """That which the offsets are of."""
        return self._path.with_suffix(".entries") if summary.is_rewritten else self.place.path

    def _build(self) -> tuple[Summary, Columns]:
        revision = self.revision()  # taken first: what is written meanwhile then changes the next one
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            summary, columns = self._in_place(Summary(revision)) or self._rewritten(revision)
        except InputError as error:
            return Summary(revision, str(error)), Columns([], [0], [], [], [], [])
        with suppress(OSError):  # with a full disk, it is only slower next time
            replace_text(self._path, json.dumps(_SUMMARY.dump_python(summary)) + "\n" + json.dumps(vars(columns)))
        return summary, columns

    def _in_place(self, summary: Summary) -> tuple[Summary, Columns] | None:
        path = self.place.path
        report_progress("Reading the dump", 0, _STAGES)
        raw = reader.read_json_bytes(path, self.place.boundary)
        if not (spans := find_spans(raw)) or reader.was_reordered(spans.names):
            return None
        reader.check_version(path, spans.header)
        if spans.is_cut and self.size() > len(raw):
            spans.header["complete"] = False
        elif spans.is_cut:
            summary.caveats.append(
                f"{path} is cut short, or damaged at its end. The {len(spans.names)} entries before that were read."
            )
        summary.caveats += reader.own_caveats(path, spans.header)
        with suppress(ValueError):  # an entry that the search needs is damaged
            return summary, _index(self.place, raw, spans, summary)
        return None

    def _rewritten(self, revision: str) -> tuple[Summary, Columns]:
        summary = Summary(revision, is_rewritten=True)
        copy = self.entry_file(summary)
        report_progress("Reading the dump in full")
        rewrite = partial(_rewrite, self.place, copy)
        spans, summary.caveats = apart_if(self.size() > _FULL_READ_BYTES, rewrite)
        return summary, _index(self.place, copy.read_bytes(), spans, summary)


def _stamp(path: str | Path) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_ctime_ns  # which, unlike the time of modification, a copy or chmod changes too


def _rewrite(place: Place, copy: Path) -> tuple[Spans, list[str]]:
    part, offsets = reader.read_part(place.path, place.boundary), [0]
    lines = [f"\n{json.dumps(entry.name)}: {json.dumps(entry.content)}" for entry in part.entries]
    for line in lines:
        offsets.append(offsets[-1] + len(line))
    replace_text(copy, "".join(lines))
    return Spans({"task": part.task}, [entry.name for entry in part.entries], offsets, False), part.caveats


def _index(place: Place, raw: bytes, spans: Spans, summary: Summary) -> Columns:
    """Fills in the summary too."""
    names, offsets = spans.names, spans.offsets
    report_progress("Reading the stacks and the module tree", 1, _STAGES)
    parents, stacks = reader.read_side_files(place.path, place.boundary, summary.caveats)

    def frames(name: str) -> tuple[str, ...]:
        return stacks.get(name) or stacks.get(reader.forward_of(name), ())

    def entry(position: int) -> Entry:
        name, content = parse_entry(raw[offsets[position] : offsets[position + 1]])
        return Entry(name, content, parents.get(name), frames(name))

    report_progress("Looking for the first NaN or Inf", 2, _STAGES)
    grades, finder = grades_in(raw, spans), OriginFinder()
    summary.task, summary.level = (str(spans.header.get(key, "")) for key in ("task", "level"))
    observed = ((position, entry(position)) for position in positions_to_observe(raw, spans, grades, finder))
    if suspect := first_suspect(place, summary.task, finder, observed):
        source = Frame.source_among(frames(suspect.incident.name))
        summary.suspect, summary.code = suspect, source.code if source else ""
    summary.entries, summary.caveats = len(names), list(dict.fromkeys(summary.caveats))
    summary.non_finite = {str(GRADES[grade]): count for grade, count in Counter(grades.values()).items()}
    summary.has_statistics = bool(_HAS_STATISTICS.search(raw)) if names else summary.task != "structure"

    report_progress("Building the tree of calls", 3, _STAGES)
    nodes, positions = list(names), {name: position for position, name in enumerate(names)}
    parent_positions = []
    for name in nodes:  # grows by the parents that have no entry
        if (parent := parents.get(name)) is not None and parent not in positions:
            positions[parent] = len(nodes)
            nodes.append(parent)
        parent_positions.append(-1 if parent is None else positions[parent])
    numbers: dict[Any, int] = {(): -1}
    stack_numbers = [numbers.setdefault(frames(name), len(numbers) - 1) for name in nodes]
    return Columns(nodes, offsets, parent_positions, stack_numbers, list(numbers)[1:], list(grades.items()))
