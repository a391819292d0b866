"""The rank that the others were left waiting for: it failed, was killed, ended early or hangs."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator

from dumps_to_tb.ranks.vitals import Ranks
from dumps_to_tb.text import listed
from monitor.records.description import Description, Whereabouts
from monitor.records.incidents import Incident

_ADVICE = "Read that rank's log, and its host's for a kill or a hardware fault. All ranks need equally many batches."
_LONG_WAIT_SECONDS = 60
_STALE_SECONDS = 120
"""A stalled rank writes where it is more often than this, for as long as it lives."""


def stopped_rank(ranks: Ranks) -> Iterator[Incident]:
    newest = max(ranks.latest.values(), key=lambda description: description.started_at)
    launch = [one for one in ranks.latest.values() if one.launch_id == newest.launch_id]
    waiting = {one.process.rank: one.whereabouts for one in launch if one.whereabouts and one.whereabouts.is_waiting}
    has_ended = any(ranks.latest[rank].closed or time.time() - at.time > _STALE_SECONDS for rank, at in waiting.items())
    others = [one for one in launch if one.process.rank not in waiting]
    failed = [one for one in others if one.whereabouts and one.failure and "TrainingStopped" not in one.failure]
    is_alone = bool(failed) and len({one.failure for one in launch}) > 1
    if not (has_ended or is_alone or any(at.stalled_seconds >= _LONG_WAIT_SECONDS for at in waiting.values())):
        return
    witness = min(waiting.values(), key=lambda at: (at.step, at.time), default=None)
    if witness and not others:
        yield from _mismatch(ranks, waiting) if len(launch) == newest.process.world_size else ()
        return
    # torchrun kills the ranks that are left, so one that failed by itself comes first.
    one = min(failed or others, key=lambda one: (one.whereabouts.time if one.whereabouts else 0, one.process.rank))
    own, rank = one.whereabouts, one.process.rank
    last = own.last if own else witness and witness.last
    step = own.step if own else witness.step if witness else one.first_step
    sentences = [
        f"The job stopped at {ranks.title(rank)}, which {_fate(one)}.",
        f"Its last collective was {last}." if last else "",
        f"Left waiting in {witness.pending or 'a transfer'}: rank {listed(waiting)}." if witness else "",
    ]
    suspects = [other.process.rank for other in others if other is not one and not failed]
    yield ranks.incident(
        "stopped_rank",
        rank,
        severity="error" if has_ended or is_alone else "warning",
        step=step,
        last_step=step,
        phase="reduce",
        name="",
        source=own and own.source,
        message=" ".join(filter(None, sentences)),
        evidence={"last_collective": last and str(last), "waiting_ranks": list(waiting)}
        | ({"also_silent": suspects} if suspects else {}),
        advice=_ADVICE,
    )


def _fate(description: Description) -> str:
    own = description.whereabouts
    if description.failure:
        return f"failed with {description.failure.splitlines()[0].rstrip('.')}"
    if description.closed:
        return "ended before the others"
    return f"had not moved for {own.stalled_seconds:.0f} s" if own else "was killed, or cannot write any more"


def _mismatch(ranks: Ranks, waiting: dict[int, Whereabouts]) -> Iterator[Incident]:
    """All wait. That is nobody's fault, unless they do so for different things under one number."""
    calls = {rank: at.pending for rank, at in waiting.items() if at.pending}
    counts = Counter(map(str, calls.values()))
    if len(counts) > 1 and len({(call.group, call.number) for call in calls.values()}) == 1:
        rank, usual = min(calls, key=lambda rank: (counts[str(calls[rank])], -rank)), counts.most_common()[0][0]
        step, source = waiting[rank].step, waiting[rank].source
        yield ranks.incident(
            "stopped_rank",
            rank,
            severity="error",
            step=step,
            last_step=step,
            phase="reduce",
            name="",
            source=source,
            message=f"The job stopped: {ranks.title(rank)} called {calls[rank]} where another called {usual}.",
            evidence={"last_collective": str(calls[rank])},
            advice="Look for a branch that only some ranks take.",
        )
