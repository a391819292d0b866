"""The checker's side of one sender: its parcels in order, and each backward with its forward.

All that a restart needs is in the sender's directory. A parcel counts as read only when its calls have their verdicts,
and one with forward calls stays until its step ends, since their backward needs their arguments.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from monitor.accuracy.online.inbox import FORMAT_VERSION, parcel_numbers, parcel_path, pulse_in
from monitor.accuracy.online.parcel import Manifest, SentEntry, Standing, read_manifest, read_sent_tensor
from monitor.messages import InputError
from monitor.records.dump import EntryName
from monitor.records.json_file import read_versioned, write_json

PROGRESS = "progress.json"


class Progress(BaseModel):
    format_version: int = FORMAT_VERSION
    next_parcel: int = 0
    standing: Standing = Standing()
    round: int = -1
    """The one that is being judged."""
    place: tuple[int, int, int] | None = None
    """That round's step and rank, and how often they had come before."""
    damaged_parcels: int = 0
    first_tried: tuple[str, int] = ("", 0)
    """The entry that the last checker began with, and how many in a row did."""


class Arrived(NamedTuple):
    sent: SentEntry
    manifest: Manifest
    parcel: Path

    def tensor(self, key: object) -> np.ndarray | None:
        described = self.manifest.tensors.get(key) if isinstance(key, str) else None
        return read_sent_tensor(self.parcel, str(key), described) if described else None


class _Held(NamedTuple):
    size: int
    calls: list[tuple[int, EntryName]]


class Arrivals:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        known = directory / PROGRESS
        self.progress = read_versioned(known, Progress, FORMAT_VERSION) if known.exists() else Progress()
        self.held_bytes = 0
        self._held: dict[int, _Held] = {}
        self._forwards: dict[tuple[int, EntryName], tuple[int, int]] = {}
        """By round and name: the parcel, and the place in it."""
        self._manifest = lru_cache(4)(read_manifest)
        self._heard_at, self._pulse = time.monotonic(), ""
        for number in parcel_numbers(directory, "held"):
            self._put_away(number, parcel_path(directory, number, "held"))

    @property
    def silent_seconds(self) -> float:
        if (pulse := pulse_in(self.directory)) != self._pulse:
            self._heard_at, self._pulse = time.monotonic(), pulse
        return time.monotonic() - self._heard_at

    def next_number(self) -> int | None:
        """The parcel to judge now."""
        while True:
            numbers = parcel_numbers(self.directory, "new")
            if numbers and numbers[0] > self.progress.next_parcel:  # a listing can miss what arrives during it
                numbers = parcel_numbers(self.directory, "new")
            if not numbers or numbers[0] >= self.progress.next_parcel:
                return numbers[0] if numbers else None
            self._put_away(numbers[0], parcel_path(self.directory, numbers[0], "new"))

    def read(self, number: int) -> Iterator[Arrived]:
        """A damaged parcel is counted and dropped, and raises. Where the loop ends early, the parcel stays."""
        path, progress = parcel_path(self.directory, number, "new"), self.progress
        try:
            manifest = self._manifest(path)
        except InputError:
            progress.damaged_parcels += 1
            self._count_as_read(number, progress.standing)
            raise
        return self._entries(number, path, manifest)

    def _entries(self, number: int, path: Path, manifest: Manifest) -> Iterator[Arrived]:
        for index, sent in enumerate(manifest.entries):
            if sent.awaits_backward:
                self._forwards[sent.round, EntryName.parse(sent.name)] = (number, index)
            if sent.round >= self.progress.round:
                yield Arrived(sent, manifest, path)
        self._count_as_read(number, manifest.standing)

    def forward_of(self, backward: SentEntry) -> Arrived | None:
        found = self._forwards.get((backward.round, EntryName.parse(backward.name).forward_call))
        if found is None:
            return None
        path = parcel_path(self.directory, found[0], "held" if found[0] in self._held else "new")
        manifest = self._manifest(path)
        return Arrived(manifest.entries[found[1]], manifest, path)

    def save(self) -> None:
        write_json(self.directory / PROGRESS, self.progress.model_dump())

    def release_oldest(self) -> None:
        number = next(iter(self._held))
        size, calls = self._held.pop(number)
        self.held_bytes -= size
        self._delete(parcel_path(self.directory, number, "held"), calls)

    def _count_as_read(self, number: int, standing: Standing) -> None:
        self.progress.next_parcel, self.progress.standing = number + 1, standing
        self.save()
        while self._held and self._is_over(next(iter(self._held.values())).calls):
            self.release_oldest()
        self._put_away(number, parcel_path(self.directory, number, "new"))
        self._heard_at = time.monotonic()

    def _put_away(self, number: int, path: Path) -> None:
        try:
            entries = self._manifest(path).entries
        except InputError:
            entries = []
        places = {(e.round, EntryName.parse(e.name)): (number, at) for at, e in enumerate(entries) if e.awaits_backward}
        if number in self._held:  # it was sent again
            path.unlink()
        elif self._is_over(list(places)):
            self._delete(path, list(places))
        else:
            self._held[number] = held = _Held(path.stat().st_size, list(places))
            self.held_bytes += held.size
            self._forwards.update(places)
            path.replace(path.with_suffix(".held"))

    def _is_over(self, calls: list[tuple[int, EntryName]]) -> bool:
        standing = self.progress.standing
        return not calls or standing.finished or calls[-1][0] < standing.rounds_ended

    def _delete(self, path: Path, calls: list[tuple[int, EntryName]]) -> None:
        path.unlink(missing_ok=True)
        for call in calls:
            self._forwards.pop(call, None)
