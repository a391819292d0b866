"""The logits of an attention call, and their sums by head. A device only picks the sample; NumPy does the rest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from mindspore import Tensor, ops
from mindspore._c_expression import op_enum

from monitor.mindspore.meter import Meter
from monitor.recording.attention import DROPPED, MASKED_BELOW, OLD_STYLE_MASK
from monitor.recording.readings import Derived, Pending, Ready
from monitor.stats.sampling import ATTENTION_EXACT_UP_TO, attention_sample, spread

Sums = tuple[Pending, int]
"""As `add_attention_rows` takes them, and the number of heads."""
_Band = tuple[int, int | None, int | None]
"""Query i sees the keys from i + shift - before to i + shift + after."""

_LAYOUTS = ("BSH", "SBH", "BSND", "BNSD", "TND")
_DEFAULT, _WHOLE, _TOP_LEFT, _BOTTOM_RIGHT, _BAND = range(5)
"""The values of `sparse_mode` that MindSpore implements."""
_SEQUENCES = 16
"""Of a packed batch that is too large to read whole."""


class Unreadable(Exception):
    """The call is attention, but we cannot give true numbers for it. The message is for the user."""


def written_out(meter: Meter, scores: Tensor, heads: int | None) -> Sums | None:
    """From the input of a softmax. Three axes are batch times heads where `heads` is known, else one head."""
    if 0 in scores.shape:
        return None
    heads = scores.shape[-3] if scores.ndim >= 4 else heads if heads and scores.shape[0] % heads == 0 else 1
    values = _floats(meter, scores).reshape((-1, heads, *scores.shape[-2:]))
    return _soon(_head_sums, meter.fetch(_pick(values, attention_sample(*values.shape)))), heads


def cell_inputs(meter: Meter, query: Tensor, key: Tensor, order: str) -> Sums:
    """msprobe's way: q and k as a cell was given them, under a causal mask."""
    axes = (1, 2, 0, 3) if order == "s,b,h,d" else (0, 2, 1, 3)
    query, key = (_floats(meter, one).transpose(axes) for one in (query, key))
    band = (key.shape[2] - query.shape[2], None, 0)
    return _from_product(meter, query, key, query.shape[3] ** -0.5, None, None, band), query.shape[1]


def flash(meter: Meter, *arguments: Any) -> Sums | None:
    """`FlashAttentionScore`, by the places of its operator's arguments."""
    query, key, _, bias, _, _, mask, _, query_ends, key_ends, heads, _, scale, before, after, _, code, mode = arguments
    layout = next((name for name in _LAYOUTS if code in (name, op_enum.str_to_enum("", "", name))), None)
    if layout is None or mode > _BAND:
        raise Unreadable("Its input_layout or sparse_mode is unknown.")
    if 0 in query.shape or 0 in key.shape:
        return None
    query, key = _floats(meter, query), _floats(meter, key)
    is_given = mask is not None and mode in (_DEFAULT, _WHOLE)  # else it is a fixed triangle

    def read(query: Any, key: Any, share: int = 1) -> Pending:
        if bias is not None and (layout == "TND" or bias.shape[-2] not in (1, query.shape[2])):
            raise Unreadable("Its real_shift is compressed.")
        shift = key.shape[2] - query.shape[2]
        bands = {_DEFAULT: (0, before, after), _TOP_LEFT: (0, None, 0), _BOTTOM_RIGHT: (shift, None, 0)}
        band = None if mask is None else (shift, before, after) if mode == _BAND else bands.get(mode)
        return _from_product(meter, query, key, scale, bias, mask if is_given else None, band, share)

    if layout == "TND":
        if is_given:
            raise Unreadable("Packed sequences are read only under sparse_mode 2, 3 or 4.")
        return _packed(read, query, key, query_ends, key_ends), heads
    if "H" in layout:
        width, layout = query.shape[-1] // heads, layout.replace("H", "ND")
        query, key = (one.reshape((*one.shape[:2], -1, width)) for one in (query, key))
    order = tuple(layout.index(axis) for axis in "BNSD")
    return read(query.transpose(order), key.transpose(order)), heads


def _packed(read: Callable[..., Pending], query: Any, key: Any, query_ends: Any, key_ends: Any) -> Pending:
    bounds = (pairwise([0, *map(int, ends)]) for ends in (query_ends, key_ends))
    pairs = [(rows, keys) for rows, keys in zip(*bounds, strict=True) if rows[1] > rows[0] and keys[1] > keys[0]]
    is_small = query.shape[1] * sum((b - a) * (d - c) for (a, b), (c, d) in pairs) <= ATTENTION_EXACT_UP_TO
    if not is_small:
        pairs = [pairs[place] for place in spread(len(pairs), min(len(pairs), _SEQUENCES))]
    parts = [
        read(query[a:b].transpose((1, 0, 2))[None], key[c:d].transpose((1, 0, 2))[None], 1 if is_small else len(pairs))
        for (a, b), (c, d) in pairs
    ]
    return _soon(_merged, *parts)


def _floats(meter: Meter, tensor: Tensor) -> Any:
    if (floats := meter.floats(tensor)) is None:
        raise Unreadable("Its tensors hold no data.")
    return floats


def _soon(compute: Callable[..., Any], *sources: Pending) -> Pending:
    """At once on the CPU, where the sources share the memory of the user's tensors."""
    derived = Derived(compute, *sources)
    return Ready(derived.result()) if derived.ready() else derived


def _take(values: Any, axis: int, indices: Any) -> Any:
    if values.shape[axis] == 1:
        return values
    return ops.gather(values, Tensor(indices), axis) if isinstance(values, Tensor) else values.take(indices, axis)


def _pick(values: Any, sample: tuple[Any, Any] | None) -> Any:
    """From values that broadcast to (batch, heads, rows, any)."""
    values = values.reshape((1,) * (4 - values.ndim) + tuple(values.shape))
    return values if sample is None else _take(_take(values, 2, sample[1]), 0, sample[0])


def _from_product(
    meter: Meter, query: Any, key: Any, scale: float, bias: Any, mask: Any, band: _Band | None, share: int = 1
) -> Pending:
    """Of (batch, heads, positions, width). It may read one `share`-th of the scores that a call is allowed."""
    batch, heads, queries, _ = query.shape
    sample = attention_sample(batch, heads * share, queries, key.shape[2])
    rows = np.arange(queries) if sample is None else sample[1]
    parts = [_pick(query, sample), key if sample is None else _take(key, 0, sample[0])]
    parts += [None if one is None else _pick(_floats(meter, one), sample) for one in (bias, mask)]
    return _soon(partial(_sums_of_product, scale, rows, band), *map(meter.fetch, parts))


def _sums_of_product(scale: float, rows: Any, band: _Band | None, query: Any, key: Any, bias: Any, mask: Any) -> Any:
    items, heads, count, width = query.shape
    with np.errstate(all="ignore"):
        # Heads that share their keys are stacked as rows, so that the keys are not repeated.
        scores = (query.reshape(items, key.shape[1], -1, width) @ key.swapaxes(2, 3)).reshape(items, heads, count, -1)
        scores = (scores if bias is None else scores + bias) * np.float32(scale)
    hidden = np.zeros((), bool) if mask is None else mask != 0
    if band:
        distance = np.arange(scores.shape[3]) - rows[:, None] - band[0]
        hidden = hidden | (False if band[1] is None else distance < -band[1]) | (distance > band[2])
    return _head_sums(np.where(hidden, np.float32(DROPPED), scores))


def _head_sums(scores: Any) -> Any:
    with np.errstate(all="ignore"):
        best = scores.max(-1)
        is_open = ~((best < MASKED_BELOW) | (np.abs(best - OLD_STYLE_MASK) < 200))
        shifted = np.maximum(scores - best[..., None], np.float32(-80))  # keeps 0 * -inf out of the sum
        weights = np.exp(shifted)
        total = weights.sum(-1)
        entropy = np.log(total) - np.einsum("...k,...k", shifted, weights) / total
        sums = [np.where(is_open, values, 0).sum((0, 2), dtype=np.float64) for values in (entropy, 1 / total, 1)]
    return np.column_stack([*sums, np.where(is_open, best, DROPPED).max((0, 2))])


def _merged(*parts: Sequence[Any]) -> Any:
    stacked = np.array(parts)
    return np.column_stack([stacked[:, :, :3].sum(0), stacked[:, :, 3].max(0)])
