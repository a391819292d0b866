"""A whole run as Hive-partitioned Parquet: `kind=<kind>/rank=<r>/part-<n>.parquet`. Memory holds one part."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from dumps_to_tb.converting import for_each_kind
from dumps_to_tb.discovery import RunFiles
from dumps_to_tb.export.destination import choose_target, drafted
from dumps_to_tb.export.parquet_file import weight, write_rows
from dumps_to_tb.file_access import Streaming
from dumps_to_tb.gaps import run_gaps
from dumps_to_tb.history import History
from dumps_to_tb.tables import concatenate
from dumps_to_tb.text import counted, strict_json
from dumps_to_tb.verdicts import run_verdict
from monitor.messages import InputError
from monitor.records.table import Table

ROWS_PER_PART = 2**17
_STEPS_PER_JOIN = 256
"""A step of a few rows takes far more memory as a table of its own."""


class _Part(NamedTuple):
    kind: str
    rows: int
    further_columns: list[str]


def export_parquet(files: RunFiles, output: Path | None, processes: int) -> str:
    """Returns a sentence that says what was written."""
    target = choose_target(files, output, "parquet")
    summary: dict[str, Any] = {"content": "parquet", "run_id": files.run_id, "launches": files.launch_ids}
    with drafted(target, summary) as draft:
        histories = [History(files, rank, Streaming()) for rank in files.ranks]
        further: list[str] = []
        parts = _write_all(histories, draft, processes, further)
        # A column that we do not know shows only as it is read, and then every file needs it.
        while (found := sorted({column for part in parts for column in part.further_columns})) != further:
            parts = _write_all(histories, draft, processes, further := found)
        if not parts:
            raise InputError(f"Run {files.run_id} in {files.root} has no rows yet, so there is nothing to export.")
        rows = Counter[str]()
        for part in parts:
            rows[part.kind] += part.rows
        verdict = run_verdict(histories)
        _write_lines(draft / "_incidents.jsonl", (incident.to_dict() for incident in verdict.incidents))
        _write_lines(draft / "_launches.jsonl", map(asdict, files.descriptions))
        summary |= {"ranks": files.ranks, "rows": dict(sorted(rows.items())), "unchecked": verdict.unchecked}
        summary["gaps"] = run_gaps(files).to_dicts()
    return f"Wrote {rows.total():,} rows of run {files.run_id} to {target}, in {counted(len(parts), 'Parquet file')}."


def _write_all(histories: list[History], draft: Path, processes: int, further: list[str]) -> list[_Part]:
    tasks = [(history, kind) for history in histories for kind in history.kinds()]
    return list(chain.from_iterable(for_each_kind("Exporting", tasks, partial(_write_kind, draft, further), processes)))


def _write_kind(draft: Path, further: list[str], history: History, kind: str) -> list[_Part]:
    directory = draft / f"kind={quote(kind)}" / f"rank={history.rank}"
    parts: list[_Part] = []
    for table in _batches(table for _, table in history.steps(kind)):
        directory.mkdir(parents=True, exist_ok=True)
        path = directory / f"part-{len(parts):05d}.parquet"
        parts.append(_Part(kind, len(table), write_rows(table, path, further)))
        del table  # or it would stay while the next is gathered
    return parts


def _batches(steps: Iterable[Table]) -> Iterator[Table]:
    """Of whole steps."""
    joined: list[Table] = []
    single: list[Table] = []
    rows = 0
    for table in chain(steps, [None]):
        if table is not None:
            single.append(table)
            rows += weight(table)
        if rows and (table is None or rows >= ROWS_PER_PART):
            joined, single, rows = [concatenate(joined + single)], [], 0
            yield joined.pop()
        elif len(single) == _STEPS_PER_JOIN:
            joined, single = [*joined, concatenate(single)], []


def _write_lines(path: Path, objects: Iterable[dict[str, Any]]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(strict_json(content, indent=None) + "\n" for content in objects)
