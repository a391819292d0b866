"""Chooses the entries that the task overflow_check keeps."""

from __future__ import annotations

import math

from monitor.diagnosis.origin import OriginFinder
from monitor.records.dump import Entry


class OverflowChoice:
    """Masks and uninitialised buffers, which a healthy step has too, must not use up the count."""

    def __init__(self, limit: int) -> None:
        self.left = math.inf if limit < 0 else limit
        self.start_step()

    def start_step(self) -> None:
        self._finder = OriginFinder()
        self._began = False

    def keeps(self, entry: Entry) -> bool:
        non_finite = any(leaf.is_tensor and leaf.get("nans") is not None for leaf in entry.leaves())
        made_here = self._finder.observe(entry) is not None
        # Unlike an infinite one, a NaN constant is no mask, and its entry cannot be had back once it does harm.
        made_here |= self._finder.planted is not None and bool(self._finder.planted.leaf.get("nans"))
        self._began = self._began or made_here or (non_finite and _passes_on_overflow(entry))
        keeps = self._began and non_finite and self.left > 0
        self.left -= keeps
        return keeps


def _passes_on_overflow(entry: Entry) -> bool:
    """Whether NaN or +inf goes both in and out. A mask is -inf, and a buffer's old contents do not come out."""
    sides = {
        leaf.side == "output"
        for leaf in entry.leaves()
        if leaf.value and isinstance(high := leaf.value.get("Max"), float) and not high < math.inf
    }
    return sides == {True, False}
