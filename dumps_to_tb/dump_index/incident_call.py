"""Which dump shows an incident of a run, and which call in it. No dump is parsed for that."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from dumps_to_tb.discovery import RunFiles
from dumps_to_tb.dump_files import Place
from dumps_to_tb.dump_index.finder import MONITOR_DUMPS, DumpFinder, Found
from monitor.messages import InputError
from monitor.records.dump_reader import read_json_bytes
from monitor.records.incidents import Incident
from monitor.records.layout import RankDirectory

_FOLLOWING_STEPS = 3
"""How long after an incident's last step a `following` dump can be for its sake."""


class IncidentCall(NamedTuple):
    dump: Path
    step: int
    rank: int
    call: str | None
    """An entry's name, or `Module.<path>.*.<direction>` for the call of a module whose class is not known."""


def incident_call(incident: Incident, files: RunFiles, finder: DumpFinder, found: Found) -> IncidentCall | None:
    if own := _by_the_monitor(incident, files, finder):
        return own
    for dump in _users_dumps(files.root, found):
        for place in finder.places(dump, incident.step, incident.rank):
            module = _module_in(place, incident.name)
            if module or not incident.name:
                direction = "forward" if incident.phase in ("data", "forward") else "backward"
                return IncidentCall(dump, incident.step, incident.rank, module and f"Module.{module}.*.{direction}")
    return None


def rank_directory_of(dump: Path) -> RankDirectory | None:
    """Where the monitor made the dump."""
    return RankDirectory.at(dump.parent.parent) if MONITOR_DUMPS.fullmatch(dump.parent.name) else None


def _by_the_monitor(incident: Incident, files: RunFiles, finder: DumpFinder) -> IncidentCall | None:
    replay = incident.evidence.get("replay")
    if not isinstance(replay, dict):
        return None
    directories = {one.directory.path for one in files.by_rank.get(incident.rank, ())}
    dumps = [dump for directory in sorted(directories) for dump in finder.monitor_dumps(directory)]
    # The run may have been moved, so the recorded path only picks among the dumps that are here.
    words = tuple(re.split(r"[/\\]", str(replay.get("dump"))))
    named = [dump for dump in dumps if dump.parts[-3:] == words[-5:-2]]
    for dump in named or [dump for dump in dumps if dump.parts[-2:] == words[-4:-2]]:
        for step, directory in finder.steps(dump).items():
            if directory.name == words[-2] and (ranks := finder.ranks(directory)):
                entry = replay.get("entry")
                return IncidentCall(dump, step, min(ranks), entry if isinstance(entry, str) else None)
    for dump in (dump for dump in dumps if dump.name == "following"):
        for step, directory in finder.steps(dump).items():
            if incident.step <= step <= incident.last_step + _FOLLOWING_STEPS and (ranks := finder.ranks(directory)):
                return IncidentCall(dump, step, min(ranks), None)
    return None


def _users_dumps(output: Path, found: Found) -> Iterator[Path]:
    """Nearest first. One that lies nearer to another output directory belongs to that job."""
    dumps = [dump for dump in found.dumps if not rank_directory_of(dump)]
    for dump in sorted(dumps, key=lambda dump: -_shared_depth(dump, output)):
        if all(_shared_depth(dump, other) <= _shared_depth(dump, output) for other in found.outputs):
            yield dump


def _shared_depth(one: Path, other: Path) -> int:
    return len(Path(os.path.commonpath([one, other])).parts)


def _module_in(place: Place, name: str) -> str | None:
    """The module of that name, or the one that holds the parameter."""
    tree = place.path.with_name("construct.json")
    try:
        status = tree.stat()
        modules = _modules(tree, place.boundary, (status.st_size, status.st_mtime_ns))
    except (OSError, InputError):
        return None
    return next((path for path in (name, name.rpartition(".")[0]) if path and f".{path}\n" in modules), None)


@lru_cache(maxsize=128)
def _modules(tree: Path, boundary: Path | None, version: tuple[int, int]) -> str:
    """A line for each path, which may begin with a wrapper such as `module`."""
    paths = re.findall(rb'"(?:Module|Cell)(\.[^"]+)\.\w+\.forward\.0":', read_json_bytes(tree, boundary))
    return b"".join(path + b"\n" for path in paths).decode("unicode_escape", "replace")
