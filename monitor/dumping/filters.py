"""Which entries of a step are kept, and which of their sides."""

from __future__ import annotations

from monitor.config.dump_settings import Calls
from monitor.records.dump import EntryName


class Filter:
    def __init__(self, calls: Calls, *, modules_bring_contents: bool, has_values: bool = True) -> None:
        self.forward, self.backward = calls.wants("forward"), calls.wants("backward")
        self.input, self.output = has_values and calls.wants("input"), has_values and calls.wants("output")
        self._parts, self._saved_parts = calls.list, calls.tensor_list
        self._modules_bring_contents = modules_bring_contents
        self._first = calls.scope[0] if calls.scope else None
        self._last = calls.scope[-1] if calls.scope else None
        self._in_scope = self._scope_began = not calls.scope
        self._matched = not calls.list
        if self._last and EntryName.parse(self._last).direction == "forward":
            self.backward = False

    def lists(self, name: str, parent_is_listed: bool) -> bool:
        if not self._parts or (parent_is_listed and self._modules_bring_contents):
            return True
        listed = any(part in name for part in self._parts)
        self._matched |= listed
        return listed

    def saves_tensors(self, name: str) -> bool:
        return bool(self._saved_parts) and any(part in name for part in self._saved_parts)

    def in_scope_at_start(self, name: str) -> bool:
        if name == self._first:
            self._in_scope = self._scope_began = True
        return self._in_scope

    def in_scope_at_end(self, name: str) -> bool:
        inside = self._in_scope
        if name == self._last:
            self._in_scope = False
        return inside

    def unmatched(self) -> str | None:
        """Why a whole step gave no entry, if a filter is the reason."""
        if not self._scope_began:
            return f"No call was named {self._first}, where the scope begins."
        return None if self._matched else f"No call's name held any of {self._parts}, which the list asks for."
