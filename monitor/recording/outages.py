"""What a launch could not record. A part that the disk refused is tried again later, since disks get emptied."""

from __future__ import annotations

import math
import time
from collections import Counter
from dataclasses import replace

from monitor.messages import logger
from monitor.records.description import Gap

FIRST_PAUSE_SECONDS = 5.0
LONGEST_PAUSE_SECONDS = 300.0
MAX_GAPS_PER_PART = 100
"""Past this the last gap grows, and also covers steps that were recorded."""


def with_gap(gaps: list[Gap], gap: Gap, *, extend_last: bool = False) -> list[Gap]:
    own = [index for index, other in enumerate(gaps) if other.part == gap.part]
    if not own or not (extend_last or len(own) >= MAX_GAPS_PER_PART):
        return [*gaps, gap]
    return [replace(one, last_step=gap.last_step) if index == own[-1] else one for index, one in enumerate(gaps)]


class Outages:
    """For the writer thread alone."""

    def __init__(self) -> None:
        self._retry_at: dict[str, float] = {}
        self._failures = Counter[str]()

    def __contains__(self, part: str) -> bool:
        return part in self._retry_at

    def allows(self, part: str) -> bool:
        return part not in self._retry_at or time.monotonic() >= self._retry_at[part]

    def note(self, part: str, error: Exception, step: int) -> Gap | None:
        """The gap that this failure opens; None where one is open."""
        is_new, is_disk = part not in self._retry_at, isinstance(error, OSError)
        pause = min(FIRST_PAUSE_SECONDS * 2 ** min(self._failures[part], 32), LONGEST_PAUSE_SECONDS)
        self._retry_at[part] = time.monotonic() + pause if is_disk else math.inf
        self._failures[part] += 1
        reason = f"{type(error).__name__}: {error}"
        if self._failures[part] == 1:
            until = " until the disk allows it" if is_disk else ""
            logger.warning("Writing %s is switched off from step %d%s; training goes on. %s", part, step, until, reason)
        return Gap(part, reason, step) if is_new else None

    def end(self, part: str) -> None:
        del self._retry_at[part]

    def retry_now(self) -> None:
        self._retry_at = {part: at if math.isinf(at) else 0.0 for part, at in self._retry_at.items()}
