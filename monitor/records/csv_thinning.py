"""Takes steps out of CSV files that no job writes to any more. Each file is replaced whole, under its own name.

The scalars stay, and their file is rewritten first with a mark on each such step. So whenever the job is killed, no
step lacks rows without saying so.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from monitor.records.kinds import WEIGHTS_DIGEST
from monitor.records.thinning import FOR_SPACE, THINNED

DRAFT = ".thinning.tmp"

_HEADER = re.compile(rb"vpp_stage,name,step,.*,launch\n")
_ROW = re.compile(rb'\d+,("(?:[^"]|"")*"|[^",\n]*),(\d{1,18}),')
_MARK = b"0,%b,%%d,%d,%%b" % (THINNED.encode(), FOR_SPACE)
_REPLACED = (THINNED.encode(), WEIGHTS_DIGEST.encode())
"""A digest sends a reader to the rows of its step."""
_ROWS_AT_ONCE = 4096


def thin_files(
    scalars: Sequence[Path], others: Sequence[Path], keeps: Callable[[int], bool], gone: set[int]
) -> Iterator[int]:
    """Works a little at a time, and yields the bytes that it has read. `gone` gets the steps that lose their rows."""

    def marked(rows: Iterable[bytes]) -> Iterator[bytes]:
        for row in rows:
            found = _ROW.match(row)
            if found is None or not row.endswith(b"\n") or keeps(step := int(found[2])):
                yield row
                continue
            if (step, launch := row.rpartition(b",")[2]) not in marks:
                marks.add((step, launch))
                yield _MARK % (step, launch)
            if found[1] not in _REPLACED:
                yield row

    def standing(rows: Iterable[bytes]) -> Iterator[bytes]:
        return (row for row in rows if not ((found := _ROW.match(row)) and int(found[2]) in gone))

    for path in scalars:
        marks: set[tuple[int, bytes]] = set()
        yield from _rewrite(path, marked)
        gone.update(step for step, _ in marks)
    for path in others if gone else ():
        yield from _rewrite(path, standing)


def _rewrite(path: Path, change: Callable[[Iterable[bytes]], Iterable[bytes]]) -> Iterator[int]:
    draft = path.with_name(DRAFT)
    try:
        with path.open("rb") as old:
            if not _HEADER.fullmatch(header := old.readline(4096)):  # msprobe's, or edited by hand
                return
            with draft.open("wb") as new:
                new.write(header)
                rows, is_changed = _rows(old), False
                while some := list(islice(rows, _ROWS_AT_ONCE)):
                    kept = list(change(some))
                    new.writelines(kept)
                    is_changed |= kept != some
                    yield sum(map(len, some))
                if not is_changed:
                    return
                new.flush()
                os.fsync(new.fileno())
        shutil.copystat(path, draft)  # a file's time tells when its job last wrote
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _rows(file: BinaryIO) -> Iterator[bytes]:
    """A quoted name may hold line breaks."""
    for line in file:
        row = line
        while row.count(b'"') % 2 and (more := file.readline()):
            row += more
        yield row
