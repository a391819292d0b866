"""A check's directory: a journal of verdicts, which is the record, and msprobe's two sheets, which follow from it."""

from __future__ import annotations

import json
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from monitor.accuracy import sheets
from monitor.accuracy.verdicts import Status, Verdict
from monitor.messages import InputError
from monitor.records.json_file import replace_text

FORMAT_VERSION = 1
JOURNAL = "verdicts.jsonl"
MAX_LINE_BYTES = 64 * 2**20

_VERDICT = TypeAdapter(Verdict)
_START_AGAIN = "Check again without --resume."


def default_directory(dump_root: Path) -> Path:
    """Beside the dump, which a reader leaves as it is."""
    return Path(f"{os.path.realpath(dump_root)}-check")


class ResultFiles:
    """A verdict is on disk when `add` returns. Without `resume`, earlier results in the directory are replaced.

    `settings` says what was checked and how: results are resumed only under the same.
    """

    def __init__(self, directory: Path, *, resume: bool = False, settings: dict[str, Any] | None = None) -> None:
        self.directory = directory
        self.counts: Counter[Status] = Counter()
        self._verdicts: dict[tuple[int, int, str], Verdict] = {}
        journal, settings = directory / JOURNAL, settings or {}
        with self._writing():
            directory.mkdir(parents=True, exist_ok=True)
            earlier = read_header(journal) if resume and journal.exists() else None
            if earlier and (before := earlier["settings"]) != settings:
                changed = ", ".join(sorted(key for key in before | settings if before.get(key) != settings.get(key)))
                raise InputError(f"The results in {directory} differ from this check in: {changed}. {_START_AGAIN}")
            self.stamp: str = earlier["stamp"] if earlier else time.strftime("%Y%m%d%H%M%S")
            if not earlier:
                self._remove_sheets(journal)
                header = {"format_version": FORMAT_VERSION, "stamp": self.stamp, "settings": settings}
                replace_text(journal, json.dumps(header) + "\n")
            self._details = sheets.create(directory / sheets.DETAILS.format(self.stamp), sheets.DETAIL_COLUMNS)
            self._journal = journal.open("ab")
            if earlier:
                end = 0
                for end, verdict in _lines(journal):  # noqa: B007
                    if verdict:
                        self._note(verdict)
                self._journal.truncate(end)

    def __contains__(self, key: tuple[int, int, str]) -> bool:
        """By step, rank and entry name."""
        return key in self._verdicts

    def add(self, verdict: Verdict) -> bool:
        """False, and nothing is written, where that entry has its verdict already."""
        if verdict.key in self:
            return False
        with self._writing():
            self._journal.write(json.dumps(asdict(verdict)).encode() + b"\n")
            self._journal.flush()
            self._note(verdict)
            self._details.flush()
        return True

    def write_summary(self) -> None:
        """The sheet with a row for each call. It joins forward and backward, so it is written whole."""
        with self._writing():
            sheets.write_summary(self.directory / sheets.RESULT.format(self.stamp), self._verdicts.values())

    def write_comparison(self, columns: Iterable[str], lines: list[str], verdicts: list[Verdict]) -> None:
        """The two sheets of `--baseline`."""
        details, result = (name.format(self.stamp) for name in (sheets.COMPARED_DETAILS, sheets.COMPARED_RESULT))
        with self._writing(), sheets.create(self.directory / details, columns) as file:
            file.writelines(lines)
            sheets.write_summary(self.directory / result, verdicts, "API Name")

    def close(self) -> None:
        with self._writing(), self._journal, self._details:
            self.write_summary()

    def __enter__(self) -> ResultFiles:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _note(self, verdict: Verdict) -> None:
        self._verdicts[verdict.key] = replace(verdict, outputs=())
        self.counts[verdict.status] += 1
        self._details.writelines(sheets.detail_lines(verdict))

    def _remove_sheets(self, journal: Path) -> None:
        """Those of the journal that is replaced, and no others."""
        try:
            stamp = read_header(journal)["stamp"]
        except InputError:
            return
        for pattern in sheets.NAMES:
            (self.directory / pattern.format(stamp)).unlink(missing_ok=True)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"Cannot write to {self.directory}: {error.strerror}. Name another with -o.") from error


def read_header(journal: Path) -> dict[str, Any]:
    try:
        with journal.open("rb") as file:
            header = json.loads(file.readline(MAX_LINE_BYTES))
        version, is_sound = int(header["format_version"]), header["stamp"].isdigit() and header["settings"].keys
    except OSError as error:
        raise InputError(f"Cannot read {journal}: {error.strerror}.") from error
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        version, is_sound = 0, False
    if version > FORMAT_VERSION:
        raise InputError(
            f"{journal} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade trainermon."
        )
    if not is_sound:
        raise InputError(f"{journal}, line 1: this is no journal of `trainermon check`. {_START_AGAIN}")
    return header


def read_verdicts(directory: Path) -> Iterator[Verdict]:
    """Also while the check runs, or after it was killed."""
    return (verdict for _, verdict in located_verdicts(directory))


def located_verdicts(directory: Path) -> Iterator[tuple[int, Verdict]]:
    """Each with where it begins in the journal."""
    read_header(directory / JOURNAL)
    for (start, _), (_, verdict) in pairwise(_lines(directory / JOURNAL)):
        if verdict:
            yield start, verdict


def verdict_at(directory: Path, offset: int) -> Verdict | None:
    """None where the journal has been replaced or removed."""
    with suppress(OSError, ValueError, RecursionError), (directory / JOURNAL).open("rb") as file:
        file.seek(offset)
        return _VERDICT.validate_python(json.loads(file.readline(MAX_LINE_BYTES)))
    return None


def _lines(journal: Path) -> Iterator[tuple[int, Verdict | None]]:
    """Each whole line's end, and its verdict. The first line has none."""
    with journal.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), 1):
            if not line.endswith(b"\n") and len(line) < MAX_LINE_BYTES:
                return
            try:
                verdict = _VERDICT.validate_python(json.loads(line)) if number > 1 else None
            except (ValueError, RecursionError):
                raise InputError(f"{journal}, line {number}: this is no verdict. {_START_AGAIN}") from None
            yield file.tell(), verdict
