"""What shows only when the ranks are compared. Each rank's own rules know nothing of the others."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from dumps_to_tb.ranks.drift import replica_drift
from dumps_to_tb.ranks.odd_ones import outlier_rank, straggler
from dumps_to_tb.ranks.spread import folded
from dumps_to_tb.ranks.stopped import stopped_rank
from dumps_to_tb.ranks.vitals import FileRows, RankRows, Ranks
from monitor.records.description import Description
from monitor.records.incidents import Verdict
from monitor.records.kinds import OWN_GRAD_NORM, OWN_TIME, WEIGHTS_DIGEST

__all__ = ["RANK_RULES", "FileRows", "across_ranks"]

_RULES = ((outlier_rank, OWN_GRAD_NORM), (replica_drift, WEIGHTS_DIGEST), (straggler, OWN_TIME), (stopped_rank, None))
RANK_RULES = tuple(rule.__name__ for rule, _ in _RULES)


def across_ranks(verdict: Verdict, descriptions: Sequence[Description], rows: RankRows) -> Verdict:
    """`verdict` holds the incidents of every rank. The descriptions are oldest first."""
    ranks = Ranks(descriptions, rows)
    is_compared = any(description.process.world_size > 1 for description in descriptions)
    rules = [rule for rule, vital in _RULES if is_compared and (vital is None or ranks.has(vital))]
    found = [incident for rule in rules for incident in rule(ranks)]
    incidents = folded([*verdict.incidents, *found], ranks.latest)
    return replace(verdict, incidents=incidents, across_ranks=[rule.__name__ for rule in rules])
