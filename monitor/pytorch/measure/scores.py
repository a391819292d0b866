"""The logits of an attention call, computed again from q and k: all of them, or a sample of the query rows.

Lengths may live on the device, so shapes depend only on what the host knows. No index is left out of bounds, since
on a device that would end the process.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from monitor.pytorch.measure.layouts import widened
from monitor.pytorch.measure.transfer import upload
from monitor.recording.attention import DROPPED
from monitor.stats.sampling import ATTENTION_EXACT_UP_TO, attention_sample, spread

_KEY_ELEMENTS_AT_ONCE = 2**22
_ROWS_OF_A_SEQUENCE = 16
"""Packed sequences differ in length, so a sample takes many of them and few rows of each."""
_FRACTIONS = 2**22


class Sample:
    """Which query rows of which batch items or sequences are read."""

    def __init__(self, items: Tensor, rows: Tensor, is_whole: bool = False) -> None:
        self.items = items
        self.rows = rows
        """Positions in their sequence: a row of them for each item, or one for all."""
        self.is_whole = is_whole

    @classmethod
    def of_batch(cls, shape: tuple[int, ...], device: torch.device) -> Sample:
        chosen = attention_sample(*shape)
        if chosen is None:
            return cls(torch.arange(shape[0], device=device), torch.arange(shape[2], device=device)[None], True)
        return cls(upload(chosen[0], device), upload(chosen[1], device)[None])

    def pick(self, tensor: Tensor) -> Tensor:
        """From a tensor that broadcasts to (batch, heads, rows, any)."""
        tensor = tensor[(None,) * (4 - tensor.dim())]
        if self.is_whole:
            return tensor
        items, rows = self.items.clamp_max(len(tensor) - 1), self.rows.clamp_max(tensor.shape[2] - 1)
        return tensor[items[:, None], :, rows].transpose(1, 2)

    def of_items(self, values: Tensor) -> Tensor:
        """From a value for each item, or for each item and head."""
        return values[self.items.clamp_max(len(values) - 1)].reshape(len(self.items), -1, 1, 1)


class Scores:
    """`values` is (items, heads, rows, keys). The methods change it in place, as the kernel would."""

    def __init__(self, values: Tensor, sample: Sample, shift: Tensor | int) -> None:
        self.values = values
        self.sample = sample
        self.rows = sample.rows[:, None, :, None]
        self.columns = torch.arange(values.shape[-1], device=values.device)
        self.shift = shift
        """Keys less queries: what moves the diagonal to the bottom right corner."""

    def cap(self, limit: float) -> None:
        """Comes before any mask, which it would undo."""
        self.values.div_(limit).tanh_().mul_(limit)

    def add(self, bias: Tensor, factor: float = 1.0) -> None:
        self.values.add_(self._pick(bias), alpha=factor)

    def add_alibi(self, slopes: Tensor, shift: Tensor | int) -> None:
        """`slopes` has one for each head, or for each item and head."""
        distances = (self.rows + shift - self.columns).abs().to(self.values.dtype)
        self.values.sub_(self.sample.of_items(widened(slopes).reshape(-1, slopes.shape[-1])) * distances)

    def hide(self, where: Tensor) -> None:
        """`where` is in terms of `rows` and `columns`."""
        self.values.masked_fill_(where, DROPPED)

    def drop(self, mask: Tensor) -> None:
        self.hide(self._pick(mask).bool())

    def keep(self, mask: Tensor) -> None:
        self.hide(~self._pick(mask))

    def keep_band(
        self, shift: Tensor | int, before: Tensor | int | None = None, after: Tensor | int | None = 0
    ) -> None:
        """Query i sees the keys from i + `shift` - `before` to i + `shift` + `after`. None is no limit."""
        if before is not None:
            self.hide(self.columns < self.rows + shift - before)
        if after is not None:
            self.hide(self.columns > self.rows + shift + after)

    def keep_lengths(self, queries: Tensor, keys: Tensor) -> None:
        """What follows in each item is padding."""
        queries, keys = self.sample.of_items(queries), self.sample.of_items(keys)
        self.shift = keys - queries
        self.hide((self.rows >= queries) | (self.columns >= keys))

    def add_sinks(self, logits: Tensor) -> None:
        """One more key for each head, in the rows that see any. Comes last."""
        is_empty = self.values.amax(-1, keepdim=True) <= DROPPED
        sinks = logits.to(self.values.dtype).reshape(1, -1, 1, 1).expand(is_empty.shape)
        self.values = torch.cat([self.values, sinks.masked_fill(is_empty, DROPPED)], -1)

    def _pick(self, tensor: Tensor) -> Tensor:
        return self.sample.pick(tensor[..., : len(self.columns)])


class Sequences(NamedTuple):
    """Where packed sequences lie on the axis of tokens."""

    starts: Tensor
    lengths: Tensor

    @classmethod
    def between(cls, bounds: Tensor, lengths: Tensor | None = None) -> Sequences:
        """`lengths` is for sequences that end before the next begins."""
        bounds = bounds.long()
        return cls(bounds[:-1], (bounds[1:] - bounds[:-1] if lengths is None else lengths.long()).clamp_min(0))


def batched(query: Tensor, key: Tensor, scale: float | None) -> Scores:
    """Of (batch, heads, positions, width)."""
    batch, heads = max(len(query), len(key)), max(query.shape[1], key.shape[1])
    sample = Sample.of_batch((batch, heads, query.shape[2], key.shape[2]), query.device)
    items = slice(None) if sample.is_whole or len(key) == 1 else sample.items
    rows = sample.pick(query.expand(batch, heads, -1, -1))
    values = _product(rows, lambda columns: key[:, :, columns][items], key.shape[1], key.shape[2], scale)
    return Scores(values, sample, key.shape[2] - query.shape[2])


def packed(
    query: Tensor, key: Tensor, scale: float | None, queries: Sequences, keys: Sequences, longest: Any
) -> Scores:
    """Of (tokens, heads, width). `longest` is the call's bound on a sequence's keys. `keep_lengths` must follow."""
    is_known = isinstance(longest, int | np.integer) or (isinstance(longest, Tensor) and longest.is_cpu)
    width = max(1, min(int(longest), len(key))) if is_known else len(key)
    budget = ATTENTION_EXACT_UP_TO // (query.shape[1] * width)
    sample = _all_rows(queries.lengths, len(query)) if len(query) <= budget else _some_rows(queries.lengths, budget)
    first_keys, positions = keys.starts[sample.items, None], torch.arange(width, device=key.device)

    def keys_at(columns: slice) -> Tensor:
        return key[(first_keys + positions[columns]).clamp(0, len(key) - 1)].transpose(1, 2)

    rows = query[(queries.starts[sample.items, None] + sample.rows).clamp(0, len(query) - 1)].transpose(1, 2)
    return Scores(_product(rows, keys_at, key.shape[1], width, scale), sample, 0)


def _all_rows(lengths: Tensor, tokens: int) -> Sample:
    """Cuts the sequences into tiles of the mean length. Whatever the lengths, two for each sequence are enough."""
    height = -(-tokens // len(lengths))
    counts = (lengths + (height - 1)) // height
    ends, tiles = counts.cumsum(0), torch.arange(min(2 * len(lengths) - 1, tokens), device=lengths.device)
    items = torch.searchsorted(ends, tiles, right=True).clamp_max(len(lengths) - 1)
    first_rows = (tiles - (ends - counts)[items]) * height
    return Sample(items, first_rows[:, None] + torch.arange(height, device=lengths.device))


def _some_rows(lengths: Tensor, budget: int) -> Sample:
    """A sequence is drawn in proportion to its length, so that every token has the same chance."""
    height = max(1, min(budget, _ROWS_OF_A_SEQUENCE))
    count, ends = max(1, budget // height), lengths.cumsum(0)
    places = upload(spread(_FRACTIONS, count), lengths.device)
    items = torch.searchsorted(ends, places * ends[-1:] // _FRACTIONS, right=True).clamp_max(len(lengths) - 1)
    places = upload(spread(_FRACTIONS, count * height).reshape(height, count).T.copy(), lengths.device)
    return Sample(items, places * lengths[items, None] // _FRACTIONS)


def _product(query: Tensor, keys_at: Callable[[slice], Tensor], groups: int, keys: int, scale: float | None) -> Tensor:
    """A stretch of the keys at a time, since a float32 copy of them all may be far larger than the scores."""
    items, heads, rows, width = query.shape
    # Heads that share their keys are stacked as rows, so that the keys are not repeated.
    query = (widened(query) * (width**-0.5 if scale is None else scale)).reshape(items, groups, -1, width)
    stretch = max(1, _KEY_ELEMENTS_AT_ONCE // (items * groups * width))
    with torch.autocast(query.device.type, enabled=False):
        parts = [query @ keys_at(slice(at, at + stretch)).to(query.dtype).mT for at in range(0, keys, stretch)]
    return (parts[0] if len(parts) == 1 else torch.cat(parts, -1)).view(items, heads, rows, keys)
