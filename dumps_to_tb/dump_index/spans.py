"""Finds where each entry of a `dump.json` lies, without parsing it.

Both tools start each entry on a line of its own, and JSON has no line break inside a string. So the lines that have
the first entry's indent are the entries. A file that is laid out otherwise, or damaged before its end, gives None.
"""

from __future__ import annotations

import json
import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from monitor.records.dump import MODULE_PREFIXES

_HEAD_BYTES = 2**16
_PARSED_BYTES = 2**21
"""Up to this size every entry is checked. In a larger file, damage inside a line shows when that call is opened."""
_DATA = re.compile(rb'"data": \{\r?(?=\n([ \t]*)")')
_ENDINGS = (".forward", ".backward", ".debug")
_decode = json.JSONDecoder().raw_decode


@dataclass(frozen=True)
class Spans:
    header: dict[str, Any]
    """All members but `data`."""
    names: list[str]
    offsets: list[int]
    """Of each entry's line, and of the end of the last."""
    is_cut: bool


def find_spans(raw: bytes) -> Spans | None:
    data = _DATA.search(raw, 0, _HEAD_BYTES)
    if data is None or b"\0" in raw:
        return None
    member = re.compile(b"\n" + data[1] + rb'("[^"\\\n]*(?:\\.[^"\\\n]*)*"): ')
    offsets, quoted = [], []
    for found in member.finditer(raw, data.end()):
        offsets.append(found.start())
        quoted.append(found[1])
    try:
        names = json.loads(b"[" + b",".join(quoted) + b"]")
        header, is_cut = _header(raw[: data.end()], raw[offsets[-1] :])
        is_last_whole = not is_cut or _is_entry(raw[offsets[-1] :])
        spans = Spans(header, *((names, [*offsets, len(raw)]) if is_last_whole else (names[:-1], offsets)), is_cut)
        if len(raw) <= _PARSED_BYTES:
            json.loads(b"{" + raw[data.end() : offsets[-1]].rstrip(b",\r") + b"}")
    except (ValueError, IndexError, RecursionError):
        return None
    return spans if _is_sound(raw, spans) else None


def parse_entry(text: bytes) -> tuple[str, Any]:
    """The name and the content at the start of a span. Raises ValueError where it is damaged."""
    decoded = text.decode(errors="replace").lstrip()
    try:
        name, end = _decode(decoded)
        return name, _decode(decoded, end + len(": "))[0]
    except RecursionError:
        raise ValueError("nested too deep") from None


def spans_with(raw: bytes, offsets: list[int], needle: bytes) -> Iterator[int]:
    """The positions of the entries whose text holds it."""
    at = raw.find(needle, offsets[0], offsets[-1])
    position = 0
    while at >= 0:
        position = bisect_right(offsets, at, position) - 1
        yield position
        at = raw.find(needle, offsets[position + 1], offsets[-1])


def _header(before: bytes, last: bytes) -> tuple[dict[str, Any], bool]:
    """From the text before the first entry, and from the last on. Also whether the file ends inside that."""
    try:
        content, is_cut = json.loads(before + last), False
    except json.JSONDecodeError:
        content, is_cut = json.loads(before + b'"": 0}}'), True
    if len(content.pop("data", ())) != 1:
        raise ValueError("the last line is not the last entry")
    return content, is_cut


def _is_entry(text: bytes) -> bool:
    try:
        parse_entry(text)
    except ValueError:
        return False
    return True


def _is_sound(raw: bytes, spans: Spans) -> bool:
    names, codes = spans.names, np.frombuffer(raw, np.uint8)
    ends = np.array(spans.offsets[1:-1], dtype=np.int64) - 1
    ends -= codes[ends] == ord("\r")
    is_saved = np.array([name.endswith(".debug") for name in names[:-1]], dtype=bool)
    are_closed = (codes[ends] == ord(",")) & ((codes[ends - 1] == ord("}")) | is_saved)
    are_entries = all(name.endswith(_ENDINGS) or name.startswith(MODULE_PREFIXES) for name in names)
    return bool(names and are_entries and are_closed.all()) and len(set(names)) == len(names)
