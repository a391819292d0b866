"""Keeps the rows that a thinned step read to look for NaN and Inf only where they show something."""

from __future__ import annotations

import numpy as np

from monitor.records.table import Table

_ALWAYS = ("actv", "actv_grad", "adhoc", "grad_carried", "update")
"""Of the outermost modules only, or asked for by name, or read only when something is amiss."""
_NOTABLE_RISE = 3
_MOSTLY_ZEROS = 0.8


class Sieve:
    def __init__(self) -> None:
        self._gradient_norm = np.inf
        self._fed: list[str] = []
        self._once_starved: set[str] = set()

    def apply(self, tables: dict[str, Table], is_thinned: bool) -> dict[str, Table]:
        """Takes every step. Sound rows stay beside bad ones, since they tell where a fault did not begin."""
        gradients = tables.get("grad_reduced")
        if (gradients and self._have_changed(gradients)) or not is_thinned:
            return tables
        unsound = {kind for kind, table in tables.items() if kind not in _ALWAYS and _is_unsound(table)}
        if any(kind.startswith("grad_") for kind in unsound):
            return tables
        return {kind: table for kind, table in tables.items() if kind in _ALWAYS or kind in unsound}

    def _have_changed(self, gradients: Table) -> bool:
        """Whether their norm has leapt, or a parameter has for the first time lost its gradient, or most of it."""
        before, self._gradient_norm = self._gradient_norm, float(np.linalg.norm(gradients.values["norm"]))
        fed, self._fed = self._fed, gradients.name[gradients.values["zeros"] < _MOSTLY_ZEROS].tolist()
        starved = set() if fed == self._fed else set(fed).difference(self._fed, self._once_starved)
        self._once_starved |= starved
        return bool(starved) or self._gradient_norm > _NOTABLE_RISE * before


def _is_unsound(table: Table) -> bool:
    return "nans" in table.values and bool(table.values["nans"].any() or table.values["infs"].any())
