"""The dumps under the log directory, by id. A request names a dump only by its id, never by a path."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from dumps_to_tb.discovery import RunFiles
from dumps_to_tb.dump_index.finder import DumpFinder, Found
from dumps_to_tb.dump_index.incident_call import incident_call, rank_directory_of
from monitor.records.incidents import Incident


class DumpShelf:
    def __init__(self, root: Path | None) -> None:
        """`root` is None where TensorBoard was given no local directory."""
        self._root = root or Path()
        self._finder = DumpFinder(root) if root else None
        self._found: Found | None = None

    def entries(self) -> list[dict[str, Any]]:
        """The user's own dumps, then the monitor's."""
        dumps = sorted(self._look().dumps, key=lambda dump: rank_directory_of(dump) is not None)
        return [{"id": self._id(dump), "title": self._title(dump)} for dump in dumps]

    def place_of(self, incident: Incident, files: RunFiles) -> dict[str, Any] | None:
        """The changes to the page's selection that show the incident's call."""
        call = self._finder and incident_call(incident, files, self._finder, self._found or self._look())
        return call._asdict() | {"dump": self._id(call.dump)} if call else None

    def _look(self) -> Found:
        self._found = found = self._finder.find() if self._finder else Found([], [])
        return found

    def _id(self, dump: Path) -> str:
        return dump.relative_to(self._root).as_posix()

    def _title(self, dump: Path) -> str:
        if not (made_in := rank_directory_of(dump)):
            return self._root.name if dump == self._root else self._id(dump)
        what = "steps after a fault" if dump.name == "following" else dump.name.replace("replay", "replay ")
        launch = dump.parent.name.removeprefix("dumps")
        words = [what, f"rank {made_in.rank}", launch and f"launch {launch}"]
        output = [self._id(made_in.path.parent)] if self._root in made_in.path.parent.parents else []
        return f"{', '.join(filter(None, words))} ({'/'.join([*output, made_in.path.name.partition('-rank')[0]])})"
