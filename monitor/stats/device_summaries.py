"""How a summary that plain operators made travels from a device, in float32."""

from __future__ import annotations

from typing import Any

import numpy as np

HUGE = 2.0**106
FOLD = -(2.0**-64)
"""The norm of elements above `HUGE`, such as a mask's, may not fit a float32. It travels multiplied by this."""


def finish(summaries: Any) -> Any:
    """On the host, makes a table of summaries ready to be read."""
    table = summaries.astype(np.float64)
    table[table[:, 0] < 0, 0] /= FOLD
    return table
