"""`torch_npu.npu_fusion_attention`, by the names of its arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monitor.pytorch.attention.operands import Unreadable, own_part, query_and_key
from monitor.pytorch.measure.scores import Scores, Sequences, batched, packed
from monitor.pytorch.measure.transfer import upload

MODULES = ("torch_npu",)
FUNCTION = "npu_fusion_attention"
OPERATOR = f"npu::{FUNCTION}"

_LAYOUTS = ("BSH", "SBH", "BSND", "BNSD", "TND")
_DEFAULT, _WHOLE, _TOP_LEFT, _BOTTOM_RIGHT, _BAND, _PREFIX, _SHORT_PREFIX, _BAND_LAST, _BAND_FIRST = range(9)
"""The values of `sparse_mode`."""
_ALIBI_ROWS = 1024
_NO_LIMIT = 2**31 - 1


def logits(given: Mapping[str, Any]) -> Tensor:
    layout, scale = given["input_layout"].upper(), given.get("scale", 1.0)
    if layout not in _LAYOUTS:
        raise Unreadable(f"The layout {layout} is unknown")
    axes = [layout.index(axis) for axis in "BN" if axis in layout]
    query, key = query_and_key(given["query"], given["key"], axes)
    if layout == "TND":
        scores = _packed(query, key, scale, given)
    else:
        if "H" in layout:
            width, layout = query.shape[-1] // given["head_num"], layout.replace("H", "ND")
            query, key = query.unflatten(-1, (-1, width)), key.unflatten(-1, (-1, width))
        order = [layout.index(axis) for axis in "BNSD"]
        query = query.permute(order)
        scores = batched(query, key.permute(order), scale)
    if given.get("pse") is not None:
        _add_positions(scores, own_part(given["pse"], (0, 1)), scale, layout == "TND" or query.shape[2] > _ALIBI_ROWS)
    if given.get("atten_mask") is not None:  # without one, the sparse mode has no effect
        _mask(scores, given)
    if given.get("sink") is not None:
        scores.add_sinks(own_part(given["sink"], (0,)))
    return scores.values


def _bounds(ends: Sequence[int]) -> Any:
    """Sequences that take no part may follow, as zeros."""
    return np.maximum.accumulate(np.array([0, *ends], np.int64))


def _packed(query: Tensor, key: Tensor, scale: float, given: Mapping[str, Any]) -> Scores:
    bounds = [_bounds(given[name]) for name in ("actual_seq_qlen", "actual_seq_kvlen")]
    queries, keys = (Sequences.between(upload(one, query.device)) for one in bounds)
    scores = packed(query, key, scale, queries, keys, np.diff(bounds[1]).max())
    scores.keep_lengths(queries.lengths, keys.lengths)
    return scores


def _add_positions(scores: Scores, pse: Tensor, scale: float, may_be_short: bool) -> None:
    """`pse` is added before the scale."""
    if pse.dim() != 4:
        raise Unreadable("Its pse does not have four axes")
    if may_be_short and pse.shape[2] == _ALIBI_ROWS:
        # The last rows of a causal ALiBi bias. It depends on the distance alone, and the very last row has them all.
        last = scores.sample.pick(pse[:, :, -1:])[:, :, :1].expand(*scores.values.shape[:3], -1)
        places = (scores.columns - scores.rows + (pse.shape[3] - 1)).clamp(0, pse.shape[3] - 1)
        scores.values.add_(last.gather(-1, places.expand(scores.values.shape)), alpha=scale)
    else:
        scores.add(pse, scale)


def _mask(scores: Scores, given: Mapping[str, Any]) -> None:
    """In most modes `atten_mask` is a fixed triangle, which says nothing of the call."""
    mode, shift = given.get("sparse_mode", _DEFAULT), scores.shift
    before, after = (min(given.get(name, _NO_LIMIT), _NO_LIMIT) for name in ("pre_tockens", "next_tockens"))
    if mode in (_DEFAULT, _WHOLE, _PREFIX):
        scores.drop(own_part(given["atten_mask"], (-4, -3)))
        if mode == _DEFAULT:
            scores.keep_band(0, before, after)
    elif mode in (_TOP_LEFT, _BOTTOM_RIGHT):
        scores.keep_band(0 if mode == _TOP_LEFT else shift)
    elif mode == _BAND:
        scores.keep_band(shift, before, after)
    elif mode == _SHORT_PREFIX:
        prefix = scores.sample.of_items(upload(np.array(given["prefix"], np.int64), scores.values.device))
        scores.hide((scores.columns > scores.rows + shift) & (scores.columns >= prefix))
    elif mode in (_BAND_LAST, _BAND_FIRST):
        # One sequence was cut between ranks and has a band; the others are causal.
        present = np.flatnonzero(np.diff(_bounds(given["actual_seq_qlen"])))
        is_cut = scores.sample.items[:, None, None, None] == int(present[-1 if mode == _BAND_LAST else 0])
        diagonal = shift if mode == _BAND_LAST else shift * is_cut
        scores.keep_band(diagonal, torch.where(is_cut, before, _NO_LIMIT), is_cut * after)
    else:
        raise Unreadable(f"The sparse mode {mode} is unknown")
