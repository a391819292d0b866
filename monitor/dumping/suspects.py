"""Of the calls that make NaN or Inf in a step that went wrong, picks the one whose values got through."""

from __future__ import annotations

from monitor.diagnosis.origin import Origin, OriginFinder
from monitor.records.dump import Entry, EntryName


class Suspects:
    """The first one, unless its values were cleared away, as by `nan_to_num` or `where`."""

    def __init__(self) -> None:
        self._finder = OriginFinder()
        self._chosen: Origin | None = None
        self._is_constant = False
        """Whether the chosen one only put a constant there, so that any other takes its place."""
        self._cleared = False
        self._gradients_spoilt = False

    @property
    def origin(self) -> Origin | None:
        """A NaN that `where` drops still comes back in the gradients."""
        return None if self._cleared and not self._gradients_spoilt else self._chosen

    @property
    def arrived_bad(self) -> bool:
        return self._finder.first is not None and self._finder.first.cause != "call"

    def observe(self, entry: Entry) -> Origin | None:
        """Returns an origin when it becomes the chosen one."""
        found = self._finder.observe(entry)
        floats = [leaf for leaf in entry.leaves() if isinstance(leaf.get("Max"), float)]
        bad_sides = {leaf.side for leaf in floats if leaf.get("nans") is not None}
        name, new = EntryName.parse(entry.name), found or self._finder.planted
        is_open = self.origin is None or (self._is_constant and found is not None)
        self._gradients_spoilt |= name.direction == "backward" and "output" in bad_sides
        if new and is_open and not self._arrived_first(new):
            self._chosen, self._is_constant, self._cleared = new, found is None, False
            return new
        if bad_sides and not (new or name.is_module) and any(leaf.side == "output" for leaf in floats):
            self._cleared = "output" not in bad_sides
        return None

    def _arrived_first(self, found: Origin) -> bool:
        """Once the weights are spoilt, whatever else goes wrong follows from that."""
        return self._finder.first is not found and self.arrived_bad
