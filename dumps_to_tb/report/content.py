"""What a report says, in the words that its text and its page share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dumps_to_tb.discovery import RunFiles
from dumps_to_tb.file_access import Streaming
from dumps_to_tb.gaps import RunGaps, run_gaps
from dumps_to_tb.history import History
from dumps_to_tb.text import counted, listed, shown
from dumps_to_tb.verdicts import Rules, checked_rules, run_verdict
from monitor.messages import InputError
from monitor.records.incidents import Incident, Verdict

_MAX_VALUE_LENGTH = 300
_ACTIONS = {"skip": "The update was skipped.", "stop": "Training was stopped before the update."}


@dataclass(frozen=True)
class Findings(ABC):
    """What the reports on a run and on a dump share."""

    verdict: Verdict

    @property
    def headline(self) -> str:
        counts = Counter(incident.severity for incident in self.verdict.incidents)
        parts = [counted(counts[severity], severity) for severity in ("error", "warning") if counts[severity]]
        return f"{' and '.join(parts)}{', earliest first' if counts.total() > 1 else ''}." if parts else "No incidents."

    @property
    @abstractmethod
    def subject(self) -> str: ...

    @property
    @abstractmethod
    def extent(self) -> str: ...

    @property
    @abstractmethod
    def checked(self) -> str: ...

    @abstractmethod
    def caveats(self) -> dict[str, list[str]]:
        """Lines under their headings."""

    def further_fields(self) -> dict[str, Any]:
        """For scripts, beside the verdict."""
        return {}


@dataclass(frozen=True)
class Report(Findings):
    files: RunFiles
    replayed: bool

    @property
    def subject(self) -> str:
        return f"Run {self.files.run_id} in {self.files.root}"

    @property
    def extent(self) -> str:
        ranks, launches = len(self.files.ranks), len(self.files.launch_ids)
        return f"{counted(ranks, 'rank')}, {counted(launches, 'launch', 'launches')}"

    @property
    def checked(self) -> str:
        if self.verdict.unchecked is None:
            return "The run does not say which rules ran: it may have no step yet. --replay runs them now."
        rules = ", ".join(checked_rules(self.verdict)) or "nothing"
        return f"Checked{', from the stored rows' if self.replayed else ''}: {rules}."

    def caveats(self) -> dict[str, list[str]]:
        rules_by_reason: dict[str, list[str]] = {}
        for rule, reason in (self.verdict.unchecked or {}).items():
            rules_by_reason.setdefault(reason, []).append(rule)
        sections = {
            "Not checked": [f"{', '.join(rules)}: {reason}" for reason, rules in rules_by_reason.items()],
            "Not recorded": self._gaps.lines(),
            "How it ended": list(endings(self.files)),
        }
        return {heading: lines for heading, lines in sections.items() if lines}

    def further_fields(self) -> dict[str, Any]:
        return {"gaps": self._gaps.to_dicts(), "endings": list(endings(self.files))}

    @cached_property
    def _gaps(self) -> RunGaps:
        return run_gaps(self.files)


def diagnose(files: RunFiles, rules: Rules | None = None) -> Report:
    """Reads one step at a time. With no `rules`, only the launches that stored no incidents of their own."""
    histories = [History(files, rank, Streaming()) for rank in files.ranks]
    if (rules or not files.descriptions) and not any(history.kinds() for history in histories):
        raise InputError(f"Run {files.run_id} in {files.root} has no CSV or event files, so nothing can be checked.")
    return Report(run_verdict(histories, rules), files, replayed=bool(rules) or not files.descriptions)


def title(incident: Incident) -> str:
    micro_step = f" (micro-step {incident.micro_step})" if incident.micro_step else ""
    host = f" on {incident.host}" if incident.host else ""
    stage = f" (stage {incident.vpp_stage})" if incident.vpp_stage else ""
    return (
        f"{incident.severity.capitalize()} at step {incident.step}{micro_step}, rank {incident.rank}{host}, "
        f"phase {incident.phase}, in {incident.place}{stage}"
    )


def details(incident: Incident) -> list[tuple[str, str]]:
    """Labels with their text."""
    course = [incident.rule]
    if incident.found_step is not None and incident.found_step > incident.step:
        course.append(f"found at step {incident.found_step}")
    if incident.last_step > incident.step:
        course.append(f"seen until step {incident.last_step}")
    effects = (f"step {e.step}, {e.rule} in {e.name or 'the model'}: {e.message}" for e in incident.effects)
    lines = [
        ("Rule", ", ".join(course)),
        *call_facts(incident),
        ("Evidence", ", ".join(map(" ".join, evidence_facts(incident)))),
        *(("Effect", effect) for effect in effects),
        *notes(incident),
        ("Advice", incident.advice),
    ]
    return [(label, text) for label, text in lines if text]


def evidence_facts(incident: Incident) -> list[tuple[str, str]]:
    return _texts({key: value for key, value in incident.evidence.items() if key != "replay"})


def call_facts(incident: Incident) -> list[tuple[str, str]]:
    """The call that made a NaN, or why it is not known."""
    replay = incident.evidence.get("replay")
    replay = replay if isinstance(replay, dict) else {}
    is_call = "." in (incident.op or "")  # and not a row's column
    lines = [
        ("Call", incident.op if is_call else replay.get("op")),
        ("Source", incident.source or replay.get("source")),
        ("In that call", replay.get("message")),
        ("Saved in", replay.get("dump")),
        ("Call unknown", None if "op" in replay else replay.get("failed")),
    ]
    return [(label, str(text)) for label, text in lines if text]


def notes(incident: Incident) -> list[tuple[str, str]]:
    """What the job itself knew or did."""
    checkpoint = incident.checkpoint
    lines = [
        ("Batch", _pairs(incident.batch or {})),
        ("Last checkpoint", f"{checkpoint.get('name')} (step {checkpoint.get('step')})" if checkpoint else ""),
        ("Action", _ACTIONS.get(incident.action or "", "")),
    ]
    return [(label, text) for label, text in lines if text]


def _pairs(content: Mapping[str, Any]) -> str:
    return ", ".join(map(" ".join, _texts(content)))


def _texts(content: Mapping[str, Any]) -> list[tuple[str, str]]:
    texts = ((str(key), shown(value)) for key, value in content.items())
    return [(key, text[:_MAX_VALUE_LENGTH] + "..." * (len(text) > _MAX_VALUE_LENGTH)) for key, text in texts]


def endings(files: RunFiles) -> Iterator[str]:
    ranks: dict[str, list[int]] = {}
    for rank, launches in files.by_rank.items():
        if (last := launches[-1].description) and (last.failure or not last.closed):
            ending = f"failed with {last.failure}" if last.failure else "is still running, or was killed"
            ranks.setdefault(ending, []).append(rank)
    yield from (f"The job {ending} (rank {listed(affected)})." for ending, affected in ranks.items())
