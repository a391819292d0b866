"""Spreads a conversion over processes, with a progress bar. Each kind of each rank is one task."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress

from dumps_to_tb.history import History
from dumps_to_tb.sources import reading
from dumps_to_tb.workers import Workers

T = TypeVar("T")

INCIDENTS = "incidents"
"""Converted as one more kind."""
BYTES_PER_PROCESS = 2**22
"""Less than this is converted before a new process has started."""


def for_each_kind(
    title: str, tasks: Sequence[tuple[History, str]], work: Callable[[History, str], T], processes: int
) -> list[T]:
    """The results, in no order. `work` must pickle."""
    sized = sorted(((_bytes_to_read(*task), *task) for task in tasks), key=lambda task: -task[0])
    total, histories = sum(size for size, _, _ in sized), {history.rank: history for history, _ in tasks}
    count, results = min(processes, len(tasks), 1 + total // BYTES_PER_PROCESS), []
    with closing(Workers(count)) as workers, Progress(console=Console(stderr=True), redirect_stdout=False) as progress:
        bar = progress.add_task(title, total=total)
        ready = {one.rank: one for _, one in workers.run([partial(_with_reruns, one) for one in histories.values()])}
        for index, result in workers.run([partial(work, ready[history.rank], kind) for _, history, kind in sized]):
            results.append(result)
            progress.advance(bar, sized[index][0])
    return results


def _bytes_to_read(history: History, kind: str) -> int:
    """Roughly, and never 0."""
    kinds = [kind]
    if kind == INCIDENTS:
        kinds = list(history.kinds()) if any(launch.description is None for launch in history.launches) else []
    size = 1
    for path in {s.path for launch in history.launches for k in kinds for s in history.sources(launch, k)}:
        with reading(path):
            size += path.stat().st_size
    return size


def _with_reruns(history: History) -> History:
    """Finds once, for all of a rank's kinds, which steps were run again."""
    history.reruns()
    return history
