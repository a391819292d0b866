"""A few scalars of each rank, from which a reader can compare the ranks without reading all their rows."""

from __future__ import annotations

import zlib
from collections.abc import Mapping

import numpy as np

from monitor.records.kinds import OWN_GRAD_NORM, WEIGHTS_DIGEST
from monitor.records.table import Table

_DIGESTS = 99_991
"""Few enough digits to be written exactly."""


def vitals(tables: Mapping[str, Table]) -> dict[str, float]:
    found = {}
    if own := tables.get("grad_unreduced"):
        known = ~own.missing.get("norm", np.zeros(len(own), bool))
        found[OWN_GRAD_NORM] = float(np.linalg.norm(own.values["norm"][known]))
    if weights := tables.get("param_updated"):
        # As float32, so that the order in which a kernel's threads add does not show.
        numbers = np.array([weights.values[op] for op in ("norm", "min", "max")], np.float32)
        found[WEIGHTS_DIGEST] = float(zlib.crc32(numbers.tobytes()) % _DIGESTS)
    return found
