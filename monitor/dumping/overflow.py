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
        if planted := self._finder.planted:
            # Its entry cannot be had back once it does harm. An infinite constant is a mask, and all NaN a buffer.
            made_here |= 0 < planted.leaf.get("nans") < planted.leaf.size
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
