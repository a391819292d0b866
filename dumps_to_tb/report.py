"""The verdict on a run, as text and as JSON."""

from __future__ import annotations

import json
import math
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dumps_to_tb.discovery import RunFiles
from dumps_to_tb.file_access import Streaming
from dumps_to_tb.history import History
from dumps_to_tb.selection import listed
from monitor.messages import InputError
from monitor.records.description import Gap
from monitor.records.incidents import Incident
from monitor.records.kinds import is_optimizer_state
from monitor.records.msprobe_rows import COMMUNICATION

_WIDTH = 100
_CHECKED = {"actv", "actv_grad", "grad_unreduced", "grad_reduced", "param_origin", "param_updated", "buffer", "scalars"}


@dataclass(frozen=True)
class Report:
    files: RunFiles
    incidents: list[Incident]
    kinds: list[str]
    """Those that the rules look at."""

    def to_json(self) -> str:
        return json.dumps({"incidents": [_strict(incident.to_dict()) for incident in self.incidents]}, indent=1)

    def to_text(self) -> str:
        files, count = self.files, len(self.incidents)
        ranks = _counted(len(files.ranks), "rank", "ranks")
        launches = _counted(len(files.launch_ids), "launch", "launches")
        lines = [printable(f"Run {files.run_id} in {files.root}: {ranks}, {launches}."), ""]
        lines.append(f"{_counted(count, 'incident', 'incidents')}, earliest first." if count else "No incidents.")
        for number, incident in enumerate(self.incidents, 1):
            lines += ["", *_incident_lines(number, incident)]
        checked = f"Checked for NaN and Inf in: {', '.join(self.kinds)}." if self.kinds else "No statistics are stored."
        lines += ["", *_wrapped(checked, "")]
        if gaps := list(_gap_lines(files)):
            lines += ["", "Not recorded, and so not checked:", *gaps]
        latest = {launch.directory.rank: launch.description for launch in files.launches}
        if unclosed := [str(rank) for rank, last in sorted(latest.items()) if last and not last.closed]:
            lines += ["", f"The job is still running, or was killed (rank {listed(unclosed)})."]
        return "\n".join(lines)


def diagnose(files: RunFiles) -> Report:
    """Reads one step at a time, and only the launches that stored no incidents of their own."""
    histories = [History(files, rank, Streaming()) for rank in files.ranks]
    kinds = set().union(*(history.kinds() for history in histories))
    if not kinds and not files.descriptions:
        raise InputError(f"Run {files.run_id} in {files.root} has no CSV or event files, so nothing can be checked.")
    incidents = sorted((incident for history in histories for incident in history.incidents()), key=lambda i: i.order)
    return Report(files, incidents, sorted(filter(_is_checked, kinds)))


def printable(text: str) -> str:
    """Text from a file can neither steer the terminal nor start a line of its own."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def _is_checked(kind: str) -> bool:
    return kind in _CHECKED or (is_optimizer_state(kind) and kind != COMMUNICATION)


def _incident_lines(number: int, incident: Incident) -> Iterator[str]:
    micro_step = f" (micro-step {incident.micro_step})" if incident.micro_step else ""
    host = f" on {incident.host}" if incident.host else ""
    stage = f" (stage {incident.vpp_stage})" if incident.vpp_stage else ""
    yield printable(
        f"{number}. {incident.severity.capitalize()} at step {incident.step}{micro_step}, rank {incident.rank}{host}, "
        f"phase {incident.phase}, in {incident.place}{stage}"
    )
    evidence = ", ".join(f"{key} {_value(value)}" for key, value in incident.evidence.items())
    for label, text in (
        ("", incident.message),
        ("", f"It lasted until step {incident.last_step}." if incident.last_step > incident.step else ""),
        ("Source: ", incident.source),
        ("Evidence: ", evidence),
        ("Advice: ", incident.advice),
    ):
        yield from _wrapped(label + text, "   ") if text else ()


def _gap_lines(files: RunFiles) -> Iterator[str]:
    ranks: dict[Gap, list[str]] = {}
    for description in files.descriptions:
        for gap in description.gaps:
            ranks.setdefault(gap, []).append(str(description.process.rank))
    for gap, affected in ranks.items():
        end = "on" if gap.last_step is None else f"to {gap.last_step}"
        yield from _wrapped(
            f"{gap.part}, from step {gap.first_step} {end}, rank {listed(affected)}: {gap.reason}", "   "
        )
    world_size = max((description.process.world_size for description in files.descriptions), default=0)
    if world_size > len(files.ranks):
        yield f"   {world_size - len(files.ranks)} of the job's {world_size} ranks: no files of theirs were read."


def _wrapped(text: str, indent: str) -> list[str]:
    wrapper = textwrap.TextWrapper(_WIDTH, indent, indent, break_long_words=False, break_on_hyphens=False)
    return wrapper.wrap(printable(text))


def _value(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _counted(count: int, one: str, many: str) -> str:
    return f"{count} {one if count == 1 else many}"


def _strict(value: Any) -> Any:
    """JSON has no NaN, though Python reads one from a file that has it."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_strict, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
