"""Tells which of msprobe's directories belong to one job. They have only a stamp, with no year, to go by."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple

from monitor.records.layout import STAMP_ZONE, RankDirectory

MAX_START_GAP = 300
"""Seconds between the start of a rank and that of the next, within one job."""

_DAY = 86400


class Start(NamedTuple):
    directory: RankDirectory
    time: float


def stamp_text(directory: RankDirectory) -> str:
    """As its name has it, such as `Dec03_21-34-40`."""
    return directory.path.name.partition("-rank")[0]


def start_times(written_at: dict[RankDirectory, float]) -> list[Start]:
    """Earliest first. A stamp's year is the last that does not put it after the directory was written."""
    starts = sorted((Start(d, _latest_time(d, limit)) for d, limit in written_at.items()), key=lambda s: s.time)
    if starts and max(written_at.values()) - min(written_at.values()) < 3600:
        # These were copied together, so the day of the copy may fall between two stamps that are weeks apart.
        for index, (before, after) in enumerate(pairwise(starts), 1):
            if after.time - before.time > 270 * _DAY:
                earlier = [Start(d, _latest_time(d, time - 2 * _DAY)) for d, time in starts[index:]]
                return sorted(earlier + starts[:index], key=lambda start: start.time)
    return starts


def group_jobs(starts: list[Start]) -> list[list[Start]]:
    """Splits at the longest pause until no job has a long pause or a rank twice."""
    jobs, pending = [], [starts] if starts else []
    while pending:
        group = pending.pop()
        pauses = [after.time - before.time for before, after in pairwise(group)]
        longest = max(pauses, default=0)
        if longest == 0:
            jobs += _deal(group)
        elif longest > MAX_START_GAP or len({start.directory.rank for start in group}) < len(group):
            cut = pauses.index(longest) + 1
            pending += [group[cut:], group[:cut]]
        else:
            jobs.append(group)
    return jobs


def _deal(simultaneous: list[Start]) -> list[list[Start]]:
    jobs: dict[int, list[Start]] = {}
    seen: Counter[int] = Counter()
    for start in simultaneous:
        jobs.setdefault(seen[start.directory.rank], []).append(start)
        seen[start.directory.rank] += 1
    return list(jobs.values())


def _latest_time(directory: RankDirectory, limit: float) -> float:
    month, day, hour, minute, second = directory.stamp
    with suppress(ValueError, OverflowError, OSError):
        this_year = datetime.fromtimestamp(limit, STAMP_ZONE).year
        for year in range(this_year + 1, this_year - 8, -1):
            with suppress(ValueError):  # 29 February
                time = datetime(year, month, day, hour, minute, second, tzinfo=STAMP_ZONE).timestamp()
                if time <= limit + _DAY:  # Clocks and time zones differ between machines.
                    return time
    return limit
