"""Decides when one job, with all its ranks, has stopped without closing."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from dumps_to_tb.gaps import is_silent_by_config
from dumps_to_tb.text import counted
from dumps_to_tb.watch.directory import FollowedDirectory
from monitor.records.description import Description
from monitor.records.incidents import Incident

SHORTEST_TIMEOUT = 300.0
FIRST_STEP_TIMEOUT = 1800.0
"""Loading data and compiling come before there is any pace to go by."""
STEPS_PER_TIMEOUT = 10
PAUSES_PER_TIMEOUT = 3


class Stall(NamedTuple):
    rank: FollowedDirectory
    """The one that failed, or else the first to go quiet."""
    incident: dict[str, Any]


class StallDetector:
    def __init__(self, timeout: float | None) -> None:
        """With no timeout, it follows the job's pace."""
        self._fixed = timeout
        self._armed = True
        self._failure_reported = False
        self._longest_pause = 0.0
        self._timeout = SHORTEST_TIMEOUT
        self._waiting_since: float | None = None
        self._last_steps: dict[FollowedDirectory, tuple[float | None, int | None]] = {}

    def check(self, ranks: Sequence[FollowedDirectory], relaunched: bool) -> Stall | None:
        """Gives a stall once, and again only after steps have arrived on every rank."""
        if self._failure_reported:
            return None
        if failed := [rank for rank in ranks if rank.latest and rank.latest.failure]:
            self._failure_reported = True
            return self._stall(max(failed, key=self._quiet), len(failed), len(ranks), None)
        if relaunched:
            return None
        # A stall that ended counts only as far as the timeout, or one bad night would blind the next.
        self._longest_pause = max(self._longest_pause, *(min(rank.pause, self._timeout) for rank in ranks))
        running = [rank for rank in ranks if not (rank.latest and rank.latest.closed)]
        least = self._fixed or max(SHORTEST_TIMEOUT, PAUSES_PER_TIMEOUT * self._longest_pause)
        # Only a suspect's files are opened.
        timeouts = {rank: self._timeout_of(rank, least) for rank in running if self._quiet(rank) > least}
        quiet = [rank for rank, timeout in timeouts.items() if self._quiet(rank) > timeout]
        self._timeout = max([least, *(timeout for timeout in timeouts.values() if timeout < float("inf"))])
        was_armed, self._armed = self._armed, not quiet
        if not (quiet and was_armed):
            return None
        first = min(quiet, key=lambda rank: (self._last_step(rank) or 0, rank.written_at or 0))
        return self._stall(first, len(quiet), len(ranks), timeouts[first])

    def _quiet(self, rank: FollowedDirectory) -> float:
        now = time.monotonic()
        if rank.quiet_since is not None and _has_steps(rank):
            return now - rank.quiet_since
        if self._waiting_since is None:
            self._waiting_since = now - max(0.0, time.time() - rank.latest.started_at if rank.latest else 0.0)
        return now - self._waiting_since

    def _timeout_of(self, rank: FollowedDirectory, least: float) -> float:
        description, step = rank.latest, self._last_step(rank)
        if description and _records_nothing(description, step):
            return float("inf")
        if self._fixed or description is None:
            return least
        if step is None or rank.written_at is None:
            return FIRST_STEP_TIMEOUT
        pace = (rank.written_at - description.started_at) / max(step - description.first_step + 1, 1)
        return max(least, STEPS_PER_TIMEOUT * pace * description.step_interval)

    def _last_step(self, rank: FollowedDirectory) -> int | None:
        if not _has_steps(rank):
            return None
        if rank not in self._last_steps or self._last_steps[rank][0] != rank.quiet_since:
            self._last_steps[rank] = (rank.quiet_since, rank.last_step())
        return self._last_steps[rank][1]

    def _stall(self, rank: FollowedDirectory, affected: int, ranks: int, timeout: float | None) -> Stall:
        description, step, quiet = rank.latest, self._last_step(rank), self._quiet(rank)
        failure = description.failure if description else None
        since = "before its first recorded step" if step is None else f"after step {step}"
        where = f" on {affected} of {counted(ranks, 'rank')}" if ranks > 1 else ""
        if failure:
            message, advice = f"The job failed{where} {since}: {failure}", "See the traceback in the job's log."
        else:
            message = f"Steps stopped{where} {since}: none has arrived for {quiet:.0f} s."
            advice = "The job hangs, was killed, or is in a long pause such as an evaluation."
            advice += "" if description else " Or it has ended: msprobe's files do not say."
        step = (description.first_step if description else 0) if step is None else step
        evidence = {"quiet_seconds": round(quiet, 1), "timeout": timeout, "ranks": affected, "failure": failure}
        host = description.process.host if description else None
        incident = Incident(
            "stalled", "error", step, step, rank.directory.rank, "data", "", message, evidence, advice, host or None
        )
        return Stall(rank, incident.to_dict() | {"phase": None, "number": None})


def _has_steps(rank: FollowedDirectory) -> bool:
    """With `append_output`, the files may all be an earlier launch's."""
    latest = rank.latest
    return rank.written_at is not None and not (latest and latest.launch and rank.written_at < latest.started_at)


def _records_nothing(description: Description, last_step: int | None) -> bool:
    """Whether the config explains the silence: recording has not begun, is over, or waits to be switched on."""
    return description.config.get("dynamic_on") is not None or is_silent_by_config(description, last_step)
