"""Which steps keep their detail when a budget cannot afford all, and how the others are marked."""

from __future__ import annotations

THINNED = "thinned"
"""The scalar that marks a step without its detail. Its value says why."""
FOR_TIME, FOR_SPACE = 1, 2
"""The detail was never measured; or it was, was found healthy, and was later removed from the files."""

_GOLDEN = 0x9E3779B97F4A7C15


def is_sampled(number: int, share: float) -> bool:
    """Picks a share of all numbers, 0 among them, about evenly spaced.

    Every n-th would only ever meet one phase of a job that alternates. A smaller share picks from what a larger one
    does, so ranks with different shares have steps in common, and thinning again needs no step that is gone.
    """
    return number * _GOLDEN % 2**64 < share * 2**64
