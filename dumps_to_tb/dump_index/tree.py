"""The calls of one step of one rank as a tree. An entry is read from the dump when it is asked for."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from dumps_to_tb.dump_index.index_file import IndexFile
from dumps_to_tb.dump_index.spans import parse_entry
from monitor.messages import InputError
from monitor.records.dump import MODULE_PREFIXES, Entry, EntryName, Frame
from monitor.records.dump_reader import check_inside

ROOT = -1
MAX_DEPTH = 200
"""Deeper calls, and those of a damaged tree that runs in a circle, stand at the top."""

_ANY_CLASS = re.compile(r"Module\.(.+)\.\*\.(forward|backward)", re.S)


class CallTree:
    """A call is known by its position: entries in the dump's order, then the parents that have none."""

    def __init__(self, file: IndexFile) -> None:
        self.place = file.place
        self.summary, columns = file.load()
        self.names = columns.names
        self._entry_file, self._offsets = file.entry_file(self.summary), np.array(columns.offsets, dtype=np.int64)
        self._positions = {name: position for position, name in enumerate(self.names)}
        self._stacks = [*columns.stacks, ()]
        self._stack_numbers = np.array(columns.stack_numbers, dtype=np.int64)
        self._parents = _without_circles(np.array([*columns.parents, ROOT], dtype=np.int64))
        self.grades = np.zeros(len(self.names), np.int8)
        graded = np.array(columns.grades, dtype=np.int64).reshape(-1, 2)
        self.grades[graded[:, 0]] = graded[:, 1]
        self.grades_within = self._greatest_within(self.grades)
        positions = np.arange(len(self.names))
        is_entry = positions < self.summary.entries
        order = np.where(is_entry, positions, self._greatest_within(np.where(is_entry, positions, 0)))
        self._by_parent = np.lexsort((order, self._parents[:-1]))
        self._first_children = np.searchsorted(self._parents[self._by_parent], np.arange(ROOT, len(self.names) + 1))

    @property
    def is_intact(self) -> bool:
        """The entries of a rewritten file lie in the cache, which the user may clear at any time."""
        return not self.summary.is_rewritten or self._entry_file.exists()

    def children(self, parent: int) -> np.ndarray:
        return self._by_parent[self._first_children[parent + 1] : self._first_children[parent + 2]]

    def ancestors(self, position: int) -> list[int]:
        """Outermost first."""
        found = []
        while (position := int(self._parents[position])) != ROOT:
            found.append(position)
        return found[::-1]

    def position(self, name: str) -> int | None:
        """`Module.<path>.*.forward` is that module's first call with NaN or Inf, or else its first."""
        if name in self._positions or not (wanted := _ANY_CLASS.fullmatch(name)):
            return self._positions.get(name)
        path, direction = wanted.groups()
        named = ((EntryName.parse(one), at) for at, one in enumerate(self.names) if f".{path}." in one)
        fitting = [
            (len(one.module_path), one.direction != direction, self.grades[at] < 2, at)
            for one, at in named
            if one.is_module and f".{one.module_path}".endswith(f".{path}")
        ]
        return min(fitting)[-1] if fitting else None

    def search(self, words: Sequence[str], least_grade: int) -> np.ndarray:
        """The entries that have each word in their name, their module's name or their source line."""
        fits = self.grades >= least_grade
        for word in map(str.lower, dict.fromkeys(words)):
            named = np.array([word in name for name in self._lowered] + [False])
            in_source = np.array([word in source for source in self._sources])
            fits &= named[:-1] | (named & self._is_module)[self._parents[:-1]] | in_source[self._stack_numbers]
            if not fits.any():
                break
        return np.flatnonzero(fits[: self.summary.entries])

    def entries(self, positions: Sequence[int]) -> Iterator[Entry | None]:
        """The content is None for a parent that has no entry. A damaged entry is None."""
        check_inside(self.place.path, self.place.boundary)
        try:
            with self._entry_file.open("rb") as file:
                for position in positions:
                    name, content = self.names[position], None
                    if position < self.summary.entries:
                        file.seek(self._offsets[position])
                        content = _content(name, file.read(self._offsets[position + 1] - self._offsets[position]))
                    parent = None if self._parents[position] == ROOT else self.names[self._parents[position]]
                    frames = self._stacks[self._stack_numbers[position]]
                    yield None if content is _DAMAGED else Entry(name, content, parent, frames)
        except OSError as error:
            raise InputError(f"Cannot read {self._entry_file}: {error.strerror}.") from error

    def entry(self, position: int) -> Entry:
        (entry,) = self.entries([position])
        if entry is None:
            raise InputError(
                f"{self.place.path} is damaged in {self.names[position]}, or has just been written again. "
                "The other calls can still be opened."
            )
        return entry

    @cached_property
    def _lowered(self) -> list[str]:
        return [name.lower() for name in self.names]

    @cached_property
    def _is_module(self) -> np.ndarray:
        """With one more for the root."""
        return np.array([name.startswith(MODULE_PREFIXES) or "." not in name for name in self.names] + [False])

    @cached_property
    def _sources(self) -> list[str]:
        frames = map(Frame.source_among, self._stacks)
        # Of the path only the file's name, or every word of a directory would find every call.
        return [re.sub(r".*[/\\]", "", frame.place).lower() if frame else "" for frame in frames]

    def _greatest_within(self, values: np.ndarray) -> np.ndarray:
        """For each call, over all that it holds."""
        greatest = np.zeros(len(values) + 1, values.dtype)
        above, values = self._parents[:-1][values > 0], values[values > 0]
        while len(above):
            np.maximum.at(greatest, above, values)
            above, values = self._parents[above[above != ROOT]], values[above != ROOT]
        return greatest[:-1]


_DAMAGED = object()


def _content(name: str, text: bytes) -> object:
    try:
        found, content = parse_entry(text)
    except ValueError:
        return _DAMAGED
    return content if found == name else _DAMAGED


def _without_circles(parents: np.ndarray) -> np.ndarray:
    """The last is the root's own."""
    above = parents
    for _ in range(MAX_DEPTH):
        if (above := parents[above]).max() == ROOT:
            break
    return np.where(above == ROOT, parents, ROOT)
