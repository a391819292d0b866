"""The verdict on a dump: the earliest cause of NaN or Inf among its steps and ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

from dumps_to_tb.dump_files import DumpFiles, Place, read_or_note
from dumps_to_tb.report.content import Findings
from dumps_to_tb.text import counted, shown
from monitor.diagnosis.origin import Origin, OriginFinder
from monitor.messages import InputError
from monitor.records.dump import UPDATING, Entry, EntryName, Leaf
from monitor.records.dump_reader import DumpPart
from monitor.records.incidents import Incident, Phase, Verdict

_MAX_INPUTS = 8
_ADVICE = {
    "forward": "Look at the range of its inputs. Keep them inside what the call allows, or use a wider dtype there.",
    "backward": (
        "Look for a point where its derivative is infinite, such as a root or a norm at 0, and add an epsilon there. "
        "Under a loss scaler, an occasional overflow of float16 is expected."
    ),
    "weight": "Check the checkpoint that was loaded, or dump the step before: its update may have spoilt the weight.",
    "input": (
        "Check the batch, buffers, memory that was never written, and whatever the dump leaves out: code before "
        "start(), calls that a filter dropped, and custom kernels."
    ),
    "rank": "Dump the other ranks too. If they are sound, reduce in a wider dtype, and check the network.",
}


@dataclass(frozen=True)
class DumpReport(Findings):
    files: DumpFiles
    entries: int
    damage: list[str]

    @property
    def subject(self) -> str:
        return f"Dump {self.files.root}"

    @property
    def extent(self) -> str:
        return f"{counted(len(self.files.steps), 'step')}, {counted(len(self.files.ranks), 'rank')}"

    @property
    def checked(self) -> str:
        until = f", up to step {self.verdict.incidents[0].step}" if self.verdict.incidents else ""
        return f"Checked: non_finite, in {counted(self.entries, 'entry', 'entries')}{until}."

    def caveats(self) -> dict[str, list[str]]:
        return {"Not recorded or not readable, and so not checked": self.damage} if self.damage else {}


class Suspect(NamedTuple):
    """The first cause in one step of one rank."""

    incident: Incident
    position: int
    """Of its entry."""

    @property
    def order(self) -> tuple[Any, ...]:
        """What reaches a rank by a collective, seen or not, is a consequence of what some other rank did."""
        cause, phase = self.incident.evidence["cause"], self.incident.phase
        is_second_hand = cause == "rank" or (cause == "input" and phase != "data")
        return is_second_hand, cause == "input", phase in ("backward", "update"), self.position, self.incident.rank


class Reading(NamedTuple):
    """What the verdict needs of one step of one rank."""

    entries: int
    has_statistics: bool
    suspect: Suspect | None


def _read(place: Place, damage: list[str]) -> Reading | None:
    part = read_or_note(place, damage)
    return Reading(len(part.entries), _has_statistics(part), _suspect_in(place, part)) if part else None


def diagnose_dump(files: DumpFiles, read: Callable[[Place, list[str]], Reading | None] = _read) -> DumpReport:
    """`read` adds to the list what is damaged."""
    damage: list[str] = []
    found: list[Suspect] = []
    entries, checkable = 0, []
    for _, places in groupby(files.places, key=lambda place: place.step):
        for place in places:
            if reading := read(place, damage):
                entries += reading.entries
                checkable.append(reading.has_statistics)
                found += filter(None, [reading.suspect])
        if found:  # later steps only inherit it
            break
    if not checkable:
        raise InputError(damage[0])
    if not any(checkable):
        raise InputError(f"{files.root} holds no statistics, so nothing can be checked. Use the task `statistics`.")
    return DumpReport(Verdict([_earliest(found)] if found else [], {}), files, entries, damage)


def incidents_in(place: Place, part: DumpPart) -> list[Incident]:
    """Of one step of one rank, taken alone."""
    return [suspect.incident] if (suspect := _suspect_in(place, part)) else []


def first_suspect(
    place: Place, task: str, finder: OriginFinder, entries: Iterable[tuple[int, Entry]]
) -> Suspect | None:
    """`entries` come with their positions. They are taken only until the cause is certain."""
    positions, planted = {}, None
    for position, entry in entries:
        positions[entry.name] = position
        finder.observe(entry)
        planted = planted or finder.planted
        if finder.first and finder.first.cause != "input":  # nothing supersedes it
            break
    # An overflow check may have ended before the call that the constant harms.
    first = finder.first or (planted if task == "overflow_check" else None)
    return Suspect(_incident(place, first), positions[first.entry.name]) if first else None


def _suspect_in(place: Place, part: DumpPart) -> Suspect | None:
    return first_suspect(place, part.task, OriginFinder(), enumerate(part.entries))


def _earliest(suspects: list[Suspect]) -> Incident:
    first, *others = (suspect.incident for suspect in sorted(suspects, key=lambda suspect: suspect.order))
    other_ranks = {str(incident.rank): incident.name for incident in others}
    return replace(first, evidence=first.evidence | {"other_ranks": other_ranks}) if others else first


def _has_statistics(part: DumpPart) -> bool:
    """An overflow check that met nothing leaves no entry."""
    leaves = (leaf for entry in part.entries for leaf in entry.leaves())
    return any(leaf.get("Max") is not None for leaf in leaves) if part.entries else part.task != "structure"


def _phase(origin: Origin) -> Phase:
    if origin.cause == "rank":
        return "reduce"
    if origin.entry.parent in UPDATING:
        return "update"
    is_saved = EntryName.parse(origin.entry.name).direction == "debug"
    return "data" if origin.cause == "input" and origin.phase == "forward" and not is_saved else origin.phase


def _incident(place: Place, origin: Origin) -> Incident:
    entry = origin.entry
    name, module = EntryName.parse(entry.name), entry.module_path
    inputs = [leaf for leaf in entry.leaves() if leaf.side != "output" and leaf.is_tensor][:_MAX_INPUTS]
    evidence: dict[str, Any] = {"cause": origin.cause, "slot": origin.slot, "module": module}
    evidence |= {leaf.slot: _summary(leaf) for leaf in (*inputs, origin.leaf)}
    inside = f" The call is in the module {module}." if module and not name.is_module else ""
    return Incident(
        "non_finite",
        "error",
        place.step,
        place.step,
        place.rank,
        _phase(origin),
        entry.name,
        origin.message + inside,
        {key: value for key, value in evidence.items() if value is not None},
        _ADVICE[origin.phase if origin.cause == "call" else origin.cause],
        op=name.label if name.prefix and not name.is_module else None,
        source=entry.source,
    )


def _summary(leaf: Leaf) -> str:
    low, high = leaf.number("Min"), leaf.number("Max")
    return f"{leaf.dtype}{list(leaf.shape)}" + ("" if high is None else f" from {shown(low)} to {shown(high)}")
