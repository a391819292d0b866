"""What a run lacks: the gaps that its launches noted, and the steps between two launches that neither has."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from dumps_to_tb.history import History
from monitor.records.description import Description, Gap


def gaps_of(history: History) -> Iterator[Gap]:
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
            elif gap.first_step > history.tolerant().last_step(following) or gap.last_step is not None:
                yield replace(gap, reason=f"{gap.reason} (in the launch {launch.launch_id})")
        if following and not launch.description.closed:
            first = _first_lost(launch.description, history.tolerant().last_step(launch))
            if first < following.first_step:
                reason = "a launch was killed before it wrote them, and the next one began later"
                yield Gap("all rows", reason, first, following.first_step - 1)


def _first_lost(description: Description, last_written: int) -> int:
    return description.first_step if last_written < 0 else last_written + description.step_interval
