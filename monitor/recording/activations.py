"""Which modules' inputs and outputs are recorded, and under which names."""

from __future__ import annotations

from typing import Any

from monitor.recording.calls import Site
from monitor.recording.nested import numbered
from monitor.recording.probes import BaseProbe


class ActivationRows(BaseProbe[Any, Any]):
    """Comes after an adapter's own `Probe` among the bases."""

    part = "activations"

    def __init__(self, context: Any) -> None:
        super().__init__(context)
        self._names: dict[tuple[Site, str, int], list[str]] = {}

    def wanted(self) -> bool:
        return self.features.activations or self.features.activation_gradients

    def watches(self, site: Site) -> bool:
        return site.key in self.context.selection.activations

    def _row_names(self, site: Site, side: str, count: int) -> list[str]:
        names = self._names.get((site, side, count))
        if names is None:
            names = self._names[site, side, count] = numbered(f"{site.name}.{side}", count)
        return names
