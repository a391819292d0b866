"""Two dumps compared, with every aligned call of the step and rank in which they part. It is kept in the cache."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from dumps_to_tb.compare import Mapping, compare_dumps
from dumps_to_tb.compare.measures import Gap
from dumps_to_tb.compare.walk import Pair
from dumps_to_tb.discovery import written_at
from dumps_to_tb.dump_files import DumpFiles, Place
from dumps_to_tb.dump_index.calls import MAX_SLOTS, Json, plain
from dumps_to_tb.dump_index.index_file import IndexFile
from monitor.records.dump import Frame
from monitor.records.json_file import replace_text

Status = Literal["equal", "rounding", "first", "differs", "skipped", "only_a", "only_b"]
"""`rounding` is a difference before the first one that the inputs and the dtype do not explain."""

_FORMAT_VERSION = 1
"""Raise it also when the comparison changes."""
_KEPT_FILES = 8
"""Each change of a growing dump gives another."""


def comparison_file(a: DumpFiles, b: DumpFiles, cache: Path) -> Path:
    """Another one when either dump changes."""
    sides = [[(str(place.path), IndexFile(place, cache).revision()) for place in own.places] for own in (a, b)]
    return cache / f"{hashlib.sha256(ascii((_FORMAT_VERSION, sides)).encode()).hexdigest()[:24]}.compared"


def write_comparison(a: DumpFiles, b: DumpFiles, path: Path) -> None:
    """A line for the verdict, a line for all rows, then a line for the tensors of each row."""
    listings: list[_Listing] = []

    def watch(place: Place, other: Place) -> Callable[[Pair], None]:
        listings[1:] = [listing for listing in listings[1:] if listing.has_parted]
        listings.append(_Listing(place, other))
        return listings[-1].add

    result = compare_dumps(a, b, Mapping(), 0.0, None, watch)
    first = result.first
    shown = next((one for one in listings if first and one.places[0][:2] == (first.step, first.rank)), listings[0])
    verdict = json.loads(result.to_json()) | {
        "extent": result.extent,
        "code": shown.code,
        "places": [{"step": place.step, "rank": place.rank} for place in shown.places],
    }
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    for old in sorted(path.parent.glob(f"*{path.suffix}"), key=written_at)[: 1 - _KEPT_FILES]:
        old.unlink(missing_ok=True)
    replace_text(path, "\n".join([json.dumps(verdict), json.dumps(shown.rows), *shown.tensors]))


class _Listing:
    def __init__(self, place: Place, other: Place) -> None:
        self.places = place, other
        self.rows: list[tuple[str | None, str | None, str | None, Status, float | str | None]] = []
        self.tensors: list[str] = []
        self.has_parted = False
        self.code = ""

    def add(self, pair: Pair) -> None:
        a, b, gaps, fault = pair
        call = a or b
        assert call
        measured = [gap for gap in gaps if gap.is_measured]
        outputs = [gap for gap in measured if gap.a.leaf.side == "output"] or measured
        relative = fault.gap.relative if fault else max((gap.relative for gap in outputs), default=None)
        status = self._status(pair, outputs)
        name_a, name_b = (one.entry.name if one else None for one in (a, b))
        self.rows.append((name_a, name_b, call.entry.module_path, status, plain(relative)))
        blamed = (fault.gap, fault.because) if fault else ()
        self.tensors.append(json.dumps([_measures(gap, gap in blamed) for gap in gaps[:MAX_SLOTS]]))
        if fault:
            source = Frame.source_among(call.entry.frames or (b.entry.frames if b else ()))
            self.has_parted, self.code = True, source.code if source else ""

    def _status(self, pair: Pair, outputs: list[Gap]) -> Status:
        if pair.a is None or pair.b is None:
            return "only_a" if pair.a else "only_b"
        if pair.fault:
            return "first"
        if any(gap.differs for gap in outputs):
            return "differs" if self.has_parted else "rounding"
        return "equal" if outputs else "skipped"


_MEASURES = ("a", "b", "is_blamed", "differs", "relative", "cosine", "max_error")


def _measures(gap: Gap, is_blamed: bool) -> tuple[Any, ...]:
    elements = (gap.elementwise.cosine, gap.elementwise.max_error) if gap.elementwise else (None, None)
    numbers = map(plain, (gap.relative if gap.is_measured else None, *elements))
    return gap.a.leaf.slot, gap.b.leaf.slot, is_blamed, gap.differs, *numbers


class SideBySide:
    """Raises OSError or ValueError where the file is missing or damaged."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self.verdict: Json = json.loads(file.readline())
            self._rows = json.loads(file.readline())
            self._tensors = file.readlines()
        if len(self._tensors) != len(self._rows):
            raise ValueError("cut short")
        self.counts = Counter(row[3] for row in self._rows)
        self._texts = [" ".join(filter(None, row[:3])).lower() for row in self._rows]

    def select(self, words: Sequence[str], only_differing: bool) -> list[int]:
        found = [at for at, row in enumerate(self._rows) if not only_differing or row[3] not in ("equal", "skipped")]
        for word in map(str.lower, dict.fromkeys(words)):
            found = [at for at in found if word in self._texts[at]]
        return found

    def first(self) -> int | None:
        """The row where they part, or else where they differ at all."""
        statuses = [row[3] for row in self._rows]
        for status in ("first", "rounding"):
            with suppress(ValueError):
                return statuses.index(status)
        return None

    def row(self, at: int) -> Json:
        tensors = [dict(zip(_MEASURES, values, strict=True)) for values in json.loads(self._tensors[at])]
        fields = zip(("a", "b", "module", "status", "relative"), self._rows[at], strict=True)
        return {"index": at, **dict(fields), "tensors": tensors}
