"""Keeps the rows that a thinned step read to look for NaN and Inf only where they show something."""

from __future__ import annotations

import numpy as np

from monitor.records.table import Table

_ALWAYS = ("actv", "actv_grad", "grad_carried", "adhoc")
"""Of the outermost modules only, or asked for by name, or a finding in themselves."""
_NOTABLE_RISE = 3


class Sieve:
    def __init__(self) -> None:
        self._gradient_norm = np.inf

    def apply(self, tables: dict[str, Table], is_thinned: bool) -> dict[str, Table]:
        """Takes every step. Sound rows stay beside bad ones, since they tell where a fault did not begin."""
        gradients, before = tables.get("grad_reduced"), self._gradient_norm
        if gradients:
            self._gradient_norm = float(np.linalg.norm(gradients.values["norm"]))
        if not is_thinned or self._gradient_norm > _NOTABLE_RISE * before:
            return tables
        unsound = {kind for kind, table in tables.items() if kind not in _ALWAYS and _is_unsound(table)}
        if any(kind.startswith("grad_") for kind in unsound):
            return tables
        return {kind: table for kind, table in tables.items() if kind in _ALWAYS or kind in unsound}


def _is_unsound(table: Table) -> bool:
    return "nans" in table.values and bool(table.values["nans"].any() or table.values["infs"].any())
