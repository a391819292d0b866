"""What a run lacks: the gaps that its launches noted, the steps that a killed launch lost, and absent ranks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from dumps_to_tb.discovery import Launch, RunFiles
from dumps_to_tb.file_access import Tolerant
from dumps_to_tb.history import History
from dumps_to_tb.text import listed
from monitor.records.description import Description, Gap

_LOST = "a launch was killed before it wrote them, and the next one began later"


@dataclass(frozen=True)
class RunGaps:
    ranks: dict[Gap, list[int]]
    """Those that have each gap."""
    absent_ranks: str | None
    """A sentence, where the job had more ranks than were read."""

    def reasons(self) -> Iterator[tuple[str, str]]:
        """What is lacking, and why."""
        for gap, ranks in self.ranks.items():
            end = "on" if gap.last_step is None else f"to {gap.last_step}"
            yield f"{gap.part}, from step {gap.first_step} {end}, rank {listed(ranks)}", gap.reason

    def lines(self) -> list[str]:
        return [*map(": ".join, self.reasons()), *filter(None, [self.absent_ranks])]

    def to_dicts(self) -> list[dict[str, Any]]:
        return [asdict(gap) | {"ranks": ranks} for gap, ranks in self.ranks.items()]


def run_gaps(files: RunFiles, last_steps: Mapping[tuple[Path, int], int] | None = None) -> RunGaps:
    """`last_steps` is as for a `History`."""
    ranks: dict[Gap, list[int]] = {}
    for rank in files.ranks:
        for gap in _joined(_gaps_of(History(files, rank, Tolerant(), last_steps))):
            ranks.setdefault(gap, []).append(rank)
    world_size = max((description.process.world_size for description in files.descriptions), default=0)
    absent = world_size - len(files.ranks)
    sentence = f"{absent} of the job's {world_size} ranks: no files of theirs were read."
    return RunGaps(ranks, sentence if absent > 0 else None)


def is_silent_by_config(description: Description, last_step: int | None) -> bool:
    """Whether the launch was not meant to record the step after `last_step`: it has not begun to, or is done."""
    config = description.config
    ranks, start, times = (config.get(key) for key in ("module_ranks", "start_step", "collect_times"))
    start = max(start if isinstance(start, int) else 0, description.first_step)
    if last_step is None:
        is_left_out = isinstance(ranks, list) and ranks and description.process.rank not in ranks
        return bool(is_left_out) or start > description.first_step
    return isinstance(times, int) and (last_step - start) // max(description.step_interval, 1) + 1 >= times


def _joined(gaps: Iterable[Gap]) -> list[Gap]:
    """A launch that thins the files of an earlier one tells of the same steps again."""
    longest: dict[Gap, Gap] = {}
    for gap in gaps:
        start = replace(gap, last_step=None)
        end = longest.setdefault(start, gap).last_step
        if end is not None and (gap.last_step is None or gap.last_step > end):
            longest[start] = gap
    return list(longest.values())


def _gaps_of(history: History) -> Iterator[Gap]:
    """A gap that lasted to the end of its launch ends where the next one took over."""
    launches = history.launches
    for launch, following in zip(launches, [*launches[1:], None], strict=False):
        if launch.description is None:
            continue
        for gap in launch.description.gaps:
            if following is None or (gap.last_step is not None and gap.last_step < following.first_step):
                yield gap
            elif gap.first_step < following.first_step:
                yield replace(gap, last_step=following.first_step - 1)
            elif gap.first_step > history.last_step(following) or gap.last_step is not None:
                yield replace(gap, reason=f"{gap.reason} (in the launch {launch.launch_id})")
        if following and not launch.description.closed:
            yield from _lost(history, launch, launch.description, following.first_step)


def _lost(history: History, killed: Launch, description: Description, until: int) -> Iterator[Gap]:
    """The steps from the end of a killed launch that no other launch has either."""
    last = history.last_step(killed)
    first = description.first_step if last < 0 else last + description.step_interval
    if first >= until or is_silent_by_config(description, None if last < 0 else last):
        return
    others = (launch for launch in history.launches if launch is not killed and launch.first_step < until)
    for start, end in sorted((launch.first_step, history.last_step(launch)) for launch in others):
        if end >= max(start, first):
            if first < start:
                yield Gap("all rows", _LOST, first, start - 1)
            first = end + description.step_interval
    if first < until:
        yield Gap("all rows", _LOST, first, until - 1)
