"""What `trainermon check` found in a dump, for the viewer. It may still be running."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dumps_to_tb.discovery import written_at
from dumps_to_tb.dump_files import Place
from dumps_to_tb.text import strict
from monitor.accuracy.results import JOURNAL, located_verdicts, verdict_at
from monitor.accuracy.verdicts import Status
from monitor.messages import InputError

MAX_LISTED = 100
_MAX_OUTPUTS = 200

Json = dict[str, Any]


def revision_of(directory: Path) -> str:
    """Empty where there are no results."""
    journal = directory / JOURNAL
    try:
        return f"{journal.stat().st_size}-{journal.stat().st_mtime_ns}" if journal.is_file() else ""
    except OSError:
        return ""


class Checked:
    def __init__(self, directory: Path, revision: str) -> None:
        self.revision = revision
        self._directory = directory
        self._found: dict[tuple[int, int, str], tuple[Status, int]] = {}
        self._failing: dict[Status, list[Json]] = {"error": [], "warning": []}
        self._damage: str | None = None
        try:
            for offset, verdict in located_verdicts(directory) if revision else ():
                self._found[verdict.key] = verdict.status, offset
                if verdict.status in self._failing and len(self._failing[verdict.status]) < MAX_LISTED:
                    told = {key: getattr(verdict, key) for key in ("name", "status", "step", "rank")}
                    self._failing[verdict.status].append(told)
        except (InputError, OSError) as error:
            self._damage = str(error)
        self._counts = Counter(status for status, _ in self._found.values())

    def summary(self, place: Place) -> Json | None:
        if not self.revision:
            return None
        failing = [*self._failing["error"], *self._failing["warning"]][:MAX_LISTED]
        return {"counts": self._counts, "failing": failing, "damage": self._damage, "is_stale": self._is_stale(place)}

    def statuses(self, place: Place, names: list[str]) -> list[Status | None]:
        found = {} if self._is_stale(place) else self._found
        return [found.get((place.step, place.rank, name), (None,))[0] for name in names]

    def details(self, place: Place, name: str) -> Json | None:
        key = (place.step, place.rank, name)
        verdict = verdict_at(self._directory, self._found[key][1]) if self.statuses(place, [name])[0] else None
        if verdict is None or verdict.key != key:  # a new check has replaced the file
            return None
        outputs = sorted(verdict.outputs, key=lambda output: output.status == "pass")[:_MAX_OUTPUTS]
        return strict(asdict(verdict) | {"outputs": list(map(asdict, outputs))})

    def _is_stale(self, place: Place) -> bool:
        """The dump was written again after the check."""
        return bool(self.revision) and written_at(place.path) > written_at(self._directory / JOURNAL)
