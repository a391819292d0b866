"""What finding and recording attention needs of no framework."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from monitor.recording.calls import Site, Visit
from monitor.recording.readings import Derived, Pending, Reading, Row

# A row is fully masked when its best logit is one of the values that stand in for -inf.
MASKED_BELOW = -6e4
OLD_STYLE_MASK = -1e4
DROPPED = -1e30
"""A masked logit. Finite, since arithmetic on -inf would set an NPU's overflow register."""

ATTENTION_CLASS = re.compile(
    r"((?<!Channel)(?<!Spatial)Attention|Attn|MHA|MLA)(Block|Layer|Module|Op|Wrapper)?([Vv]?\d+[Dd]?)?$"
)
ATTENTION_ATTRIBUTE = re.compile(r"((self|cross|core|inner)_)?(attn|attention)\d*")
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "nhead", "heads")


def head_count(site: Site) -> int | None:
    """Needed only where batch and heads share one axis."""
    own = vars(site.module)
    return next((own[name] for name in _HEAD_COUNTS if type(own.get(name)) is int), None)


def has_shape_of(scores: Sequence[int], product: Sequence[int]) -> bool:
    """Batch and heads may have been regrouped, and a column for an attention sink added."""
    return len(scores) >= 3 and math.prod(scores[:-1]) == math.prod(product[:-1]) and scores[-1] - product[-1] in (0, 1)


def fit(query: Sequence[int], key: Sequence[int], order: str) -> bool:
    """Whether these can be the shapes of q and k under `sa_order`."""
    batch = order.split(",").index("b")
    if not len(query) == len(key) == 4 or 0 in key:
        return False
    return query[batch] == key[batch] and query[3] == key[3] and query[2] % key[2] == 0


def add_attention_rows(visit: Visit, sums: Pending, heads: int) -> None:
    """For each head, `sums` has the summed entropy and softmax maximum, the number of rows, and the largest logit."""
    site, forward, source = visit.site, visit.forward, Derived(_finish, sums)
    origin = forward.new_origin((site, "attention"), site.vpp_stage)
    forward.frame.rows["attention_hook"].append(Row(origin, site.name, Reading(source, heads)))
    forward.frame.rows["attention_head"] += (Row(origin, site.name, Reading(source, h)) for h in range(heads))


def _finish(by_head: Any) -> Any:
    """Entropy, softmax maximum and largest logit: a row for each head, then one for them all."""
    sums = by_head.astype(np.float64)
    entropy, peak, rows, logit = np.vstack([sums, [*sums[:, :3].sum(0), sums[:, 3].max()]]).T
    values = np.column_stack([entropy / rows, peak / rows, logit])
    return values if rows.all() else np.ma.array(values, mask=np.repeat(rows[:, None] == 0, 3, 1))
