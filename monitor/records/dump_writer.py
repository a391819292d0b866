"""Writes one step of one rank. Every file is whole JSON at every moment, so that a killed process leaves a dump."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from json.encoder import encode_basestring_ascii as quoted
from pathlib import Path
from typing import Any

from monitor.records.dump import ERROR_LOG, FORMAT_VERSION
from monitor.records.growing_file import GrowingFile
from monitor.records.json_file import replace_text

_REWRITE_SHARE = 0.01
"""Of the time, what may go into rewriting the stacks and the tree while the step runs."""
_REWRITE_SECONDS = 1.0
_ROOM_FOR_GAPS = 1024
"""Bytes that an open file holds back, to say that the disk is full."""


def _closing(gaps: list[str], complete: bool) -> bytes:
    return f"\n}}, {json.dumps({'gaps': gaps, 'complete': complete})[1:]}\n".encode()


class DumpWriter:
    def __init__(self, directory: Path, header: dict[str, Any], *, extra_info: bool = True) -> None:
        """`header` holds `task`, `level`, `framework` and `dump_data_dir`."""
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        is_debug = header["level"] == "debug"
        self._has_side_files = extra_info and not is_debug
        self._has_tree = header["level"] != "L1"
        self._names_by_stack: dict[int, tuple[list[str], str]] = {}
        self._stacks: list[Sequence[str]] = []
        """Keeps their ids in use."""
        self._parents: dict[str, str | None] = {}
        self._side_files_behind = self._has_side_files
        self._side_size = 0
        self._rewrite_at = 0.0
        self._gaps: list[str] = []
        self._complete = False
        opening = json.dumps(header | {"format_version": FORMAT_VERSION})[:-1] + ', "data": {'
        path = directory / ("debug.json" if is_debug else "dump.json")
        self._entries = GrowingFile(path, opening.encode(), _closing([], False), _ROOM_FOR_GAPS)
        # An earlier dump's would be read as this one's.
        for name in (ERROR_LOG, *(() if extra_info or is_debug else ("stack.json", "construct.json"))):
            (directory / name).unlink(missing_ok=True)
        self.write_side_files()

    @property
    def size(self) -> int:
        return self._entries.size + self._side_size

    def add(self, name: str, text: str | None, parent: str | None, frames: Sequence[str] | None) -> None:
        """An entry with no text goes into the tree and the stacks only. Equal stacks should be one object."""
        if text is not None:
            separator = ",\n" if self._entries.has_grown else "\n"
            self._entries.append(f"{separator}{quoted(name)}: {text}".encode())
        if not self._has_side_files:
            return
        if self._has_tree:
            self._parents[name] = parent
        if frames is not None:
            if id(frames) not in self._names_by_stack:
                self._stacks.append(frames)
                self._names_by_stack[id(frames)] = ([], json.dumps(frames))
            self._names_by_stack[id(frames)][0].append(name)
        self._side_files_behind = True
        if time.monotonic() > self._rewrite_at:
            self.write_side_files()

    def add_gap(self, sentence: str) -> None:
        self._gaps.append(sentence)
        self.mark(complete=self._complete)

    def add_error(self, traceback: str) -> None:
        with (self.directory / ERROR_LOG).open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(traceback)

    def mark(self, *, complete: bool) -> None:
        self._complete = complete
        try:
            self.write_side_files()
        finally:
            self._entries.end_with(_closing(self._gaps, complete))

    def write_side_files(self) -> None:
        if not self._side_files_behind:
            return
        started = time.monotonic()
        groups = enumerate(self._names_by_stack.values())
        stacks = ",\n".join(f'"{index}": [{json.dumps(names)}, {frames}]' for index, (names, frames) in groups)
        tree = json.dumps(self._parents, separators=(",\n", ": "))
        replace_text(self.directory / "stack.json", f"{{\n{stacks}\n}}\n")
        replace_text(self.directory / "construct.json", tree + "\n")
        self._side_files_behind, self._side_size = False, len(stacks) + len(tree)
        self._rewrite_at = started + max((time.monotonic() - started) / _REWRITE_SHARE, _REWRITE_SECONDS)

    def close(self) -> None:
        self._entries.close()
