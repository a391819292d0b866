"""Replaces the events in one TensorBoard run directory, in a way that an open TensorBoard follows."""

from __future__ import annotations

import shutil
import struct
from collections.abc import Iterable
from contextlib import ExitStack, closing
from pathlib import Path

from monitor.records.event_writer import DRAFT_PREFIX, EVENT_FILE_PREFIX, EventFile

_CHUNK_BYTES = 2**20


def replace_events(directory: Path, summaries: Iterable[tuple[int, bytes]], wall_time: float) -> None:
    """Where the old events are the start of the new, their file just grows. On an error it stays as it was."""
    old = list(directory.glob(f"{EVENT_FILE_PREFIX}*"))
    abandoned = list(directory.glob(f"{DRAFT_PREFIX}*"))
    draft = None
    with ExitStack() as cleanup:
        for step, summary in summaries:
            if draft is None:
                draft = cleanup.enter_context(closing(EventFile(directory, draft=True)))
                cleanup.callback(draft.path.unlink, missing_ok=True)
            draft.write(step, wall_time, summary)
            draft.flush()
        if draft and len(old) == 1 and not old[0].is_symlink() and _extend(old[0], draft.path):
            old = []
        elif draft:
            # Its name sorts after the old ones, so TensorBoard moves on to it.
            draft.path.rename(directory / draft.path.name.replace(DRAFT_PREFIX, EVENT_FILE_PREFIX, 1))
    for path in old + abandoned:
        path.unlink(missing_ok=True)


def _extend(path: Path, draft: Path) -> bool:
    with path.open("rb") as old, draft.open("rb") as new:
        # The first event holds only the time at which the file was opened.
        head = new.read(12)
        if old.read(12) != head:
            return False
        for file in (old, new):
            file.seek(struct.unpack("<Q", head[:8])[0] + 16)
        while chunk := old.read(_CHUNK_BYTES):
            if chunk != new.read(len(chunk)):
                return False
        with path.open("ab") as grown:
            shutil.copyfileobj(new, grown)
    return True
