"""Of the calls that make NaN or Inf in a step that went wrong, picks the one whose values got through."""

from __future__ import annotations

from monitor.diagnosis.origin import Origin, OriginFinder
from monitor.records.dump import Entry, EntryName


class Suspects:
    """The first one, unless its values were cleared away, as by `nan_to_num` or `where`, before another came."""

    def __init__(self) -> None:
        self.origin: Origin | None = None
        self._finder = OriginFinder()
        self._cleared = False

    @property
    def arrived_bad(self) -> bool:
        return self._finder.first is not None and self._finder.first.cause != "call"

    def observe(self, entry: Entry) -> Origin | None:
        """Returns an origin when it becomes the chosen one."""
        found = self._finder.observe(entry)
        if found and (self._cleared or not (self.origin or self._arrived_first(found))):
            self.origin, self._cleared = found, False
            return found
        if self.origin and not found and not EntryName.parse(entry.name).is_module:
            floats = [leaf for leaf in entry.leaves() if leaf.value and isinstance(leaf.value.get("Max"), float)]
            outputs = [leaf for leaf in floats if leaf.side == "output"]
            bad = [leaf for leaf in floats if leaf.value and "nans" in leaf.value]
            if outputs and bad:
                self._cleared = all(leaf.side != "output" for leaf in bad)
        return None

    def _arrived_first(self, found: Origin) -> bool:
        """Once the weights are spoilt, whatever else goes wrong follows from that."""
        return self._finder.first is not found and self.arrived_bad
