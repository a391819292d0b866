"""Which entries hold NaN or Inf, told from their text, and which of the others the search for the origin needs."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import lru_cache

from dumps_to_tb.dump_index.spans import Spans, spans_with
from monitor.diagnosis.origin import OriginFinder
from monitor.diagnosis.origin_calls import ALLOCATES, LOGARITHMS, MOVES, Holds, holds
from monitor.records.dump import EntryName, Leaf

GRADES = (None, "-Inf", "Inf", "NaN")
"""From harmless to worst. -Inf alone is what a mask holds."""

_NEEDLES = (b"NaN", b"Inf", b'"nan', b"inf")
"""Old files spell the numbers as text."""
_NAN = re.compile(rb'"(?:Max|Min)": "?[Nn]a[Nn]|"nans": [1-9]')
_PLUS = re.compile(rb'"Max": "?[Ii]nf')
_MINUS = re.compile(rb'"Min": "?-[Ii]nf')
_COUNTED = re.compile(rb'"infs": [1-9]')
_MAXIMUM = re.compile(rb'"Max": ([^,}\s]+)')


def grade_of(leaf: Leaf) -> int:
    held = holds(leaf)
    return 3 if Holds.NAN in held else 2 if Holds.PLUS in held else int(Holds.MINUS in held)


def grades_in(raw: bytes, spans: Spans) -> dict[int, int]:
    """The worst of each entry that holds any, by position."""
    grades = {}
    for position in sorted({at for needle in _NEEDLES for at in spans_with(raw, spans.offsets, needle)}):
        text = raw[spans.offsets[position] : spans.offsets[position + 1]]
        for grade, pattern in ((3, _NAN), (2, _PLUS), (1, _MINUS), (2, _COUNTED)):
            if pattern.search(text):
                grades[position] = grade
                break
    return grades


def positions_to_observe(raw: bytes, spans: Spans, grades: dict[int, int], finder: OriginFinder) -> Iterator[int]:
    """Until it has a first cause, the finder learns two things from finite entries, each for one kind of call.

    It follows integers for the sake of a logarithm, and unwritten memory for the sake of a call that moves it.
    """
    if not grades:
        return
    operations = {position: _operation(spans.names[position]) for position in grades}
    last_logarithm = max((at for at, operation in operations.items() if operation in LOGARITHMS), default=-1)
    last_move = max((at for at, operation in operations.items() if operation in MOVES), default=-1)
    unwritten_maxima: set[bytes] = set()
    for position, name in enumerate(spans.names):
        is_needed = finder.first or position in grades or position < last_logarithm
        if position < last_move and (operation := _operation(name)):
            allocates = ALLOCATES.fullmatch(operation)
            if allocates or (unwritten_maxima and operation in MOVES):
                maxima = _MAXIMUM.findall(raw, spans.offsets[position], spans.offsets[position + 1]) or [b"null"]
                if allocates or not unwritten_maxima.isdisjoint(maxima):
                    unwritten_maxima.update(maxima)
                    is_needed = True
        if is_needed:
            yield position


def _operation(name: str) -> str:
    """Of an API's forward call; empty for any other entry."""
    is_forward = name.endswith(".forward") and not name.startswith(("Module.", "Cell."))
    return _api_operation(name.rsplit(".", 2)[0]) if is_forward else ""


@lru_cache(maxsize=4096)
def _api_operation(label: str) -> str:
    return EntryName.parse(f"{label}.0.forward").operation
