"""Writes one step of one rank. Every file is whole JSON at every moment, so that a killed process leaves a dump."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Sequence
from json.encoder import encode_basestring_ascii as quoted
from pathlib import Path
from typing import Any

from monitor.records.dump import FORMAT_VERSION
from monitor.records.json_file import replace_text

_REWRITE_SHARE = 0.01
"""Of the time, what may go into rewriting the stacks and the tree while the step runs."""
_REWRITE_SECONDS = 1.0


class _GrowingJson:
    """An object whose `data` grows by a line at a time. Each write puts the closing text back behind it."""

    def __init__(self, path: Path, header: dict[str, Any]) -> None:
        self._file = path.open("wb", buffering=0)
        self._closing = b""
        self._separator = "\n"
        self.size = 0
        self._append(json.dumps(header)[:-1].encode() + b', "data": {')

    def add(self, name: str, text: str) -> None:
        self._append(f"{self._separator}{quoted(name)}: {text}".encode())
        self._separator = ",\n"

    def end_with(self, footer: dict[str, Any]) -> None:
        # Never shorter than the text that it replaces, so that no truncation has to follow the write.
        self._closing = f"\n}}, {json.dumps(footer)[1:]}".encode().ljust(len(self._closing) - 1) + b"\n"
        self._append(b"")

    def close(self) -> None:
        self._file.close()

    def _append(self, text: bytes) -> None:
        try:
            self._write_at_end(text + self._closing)
        except OSError:  # a full disk may have taken part of it
            self._file.truncate(self.size + len(self._closing))
            self._write_at_end(self._closing)
            raise
        self.size += len(text)

    def _write_at_end(self, text: bytes) -> None:
        done = 0
        while done < len(text):
            done += os.pwrite(self._file.fileno(), text[done:], self.size + done)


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
        self._entries = _GrowingJson(
            directory / ("debug.json" if is_debug else "dump.json"), header | {"format_version": FORMAT_VERSION}
        )
        self.mark(complete=False)

    @property
    def size(self) -> int:
        return self._entries.size + self._side_size

    def add(self, name: str, text: str | None, parent: str | None, frames: Sequence[str] | None) -> None:
        """An entry with no text goes into the tree and the stacks only. Equal stacks should be one object."""
        if text is not None:
            self._entries.add(name, text)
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

    def mark(self, *, complete: bool) -> None:
        self._complete = complete
        try:
            self.write_side_files()
        finally:
            self._entries.end_with({"gaps": self._gaps, "complete": complete})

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
