"""One run's tables and incidents, read when first asked for and kept in memory."""

from __future__ import annotations

from functools import cached_property

from dumps_to_tb.discovery import RunFiles
from dumps_to_tb.file_access import Keeping
from dumps_to_tb.history import History
from dumps_to_tb.verdicts import run_verdict
from monitor.records.incidents import Verdict
from monitor.records.msprobe_rows import COMMUNICATION
from monitor.records.table import Table


class RunStore:
    def __init__(self, files: RunFiles) -> None:
        access = Keeping()
        self._histories = {rank: History(files, rank, access) for rank in files.ranks}
        self._tables: dict[tuple[str, int], Table | None] = {}

    def named_kinds(self) -> set[str]:
        """The kinds that the names of the files allow."""
        return set().union(*(history.kinds() for history in self._histories.values()))

    def kinds(self) -> list[str]:
        kinds = self.named_kinds()
        if COMMUNICATION in kinds:
            # The name of an `other` file does not tell which of its two kinds it holds.
            kinds -= {k for k in ("other", COMMUNICATION) if not any(self.table(k, r) for r in self._histories)}
        return sorted(kinds)

    def table(self, kind: str, rank: int) -> Table | None:
        """All steps in order."""
        if rank in self._histories and (kind, rank) not in self._tables:
            self._tables[kind, rank] = self._histories[rank].table(kind)
        return self._tables.get((kind, rank))

    @cached_property
    def verdict(self) -> Verdict:
        return run_verdict(self._histories.values())
