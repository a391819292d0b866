"""A check's findings as text and as JSON."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict

from dumps_to_tb.check.walk import Findings
from dumps_to_tb.text import counted, listed, strict_json, wrapped
from monitor.accuracy.verdicts import STATUSES, Verdict
from monitor.records.dump import EntryName

_SHOWN = 20


def to_json(found: Findings) -> str:
    counts = Counter(verdict.status for verdict in found.verdicts)
    calls = [asdict(verdict) | {"source": found.sources.get(verdict.key)} for verdict in found.verdicts]
    totals = {status: counts[status] for status in STATUSES}
    return strict_json({"calls": calls, "counts": totals, "caveats": found.caveats})


def to_text(found: Findings) -> str:
    counts = Counter(verdict.status for verdict in found.verdicts)
    total, checked = len(found.verdicts), len(found.verdicts) - counts["skipped"]
    lines = [
        f"Checked {checked} of {counted(total, 'call')}, forward and backward: {counted(counts['error'], 'error')}, "
        f"{counted(counts['warning'], 'warning')}, {counts['pass']} passed."
    ]
    if generated := sum(verdict.generated for verdict in found.verdicts):
        lines += wrapped(
            f"For {generated} the dump holds only statistics, so they ran again on --device with generated inputs. "
            "Their verdicts are about that device, not about the recorded run."
        )
    for status in ("error", "warning"):
        failing = [verdict for verdict in found.verdicts if verdict.status == status]
        for verdict in failing[:_SHOWN]:
            lines += ["", *_told(verdict, found.sources.get(verdict.key))]
        if rest := failing[_SHOWN:]:
            lines += ["", *wrapped(f"And {counted(len(rest), f'more {status}')}, in {_apis(rest)}.")]
    reasons: dict[str, list[Verdict]] = {}
    for verdict in found.verdicts:
        if verdict.status == "skipped":
            reasons.setdefault(verdict.message, []).append(verdict)
    lines += ["", "Skipped:"] * bool(reasons)
    for reason, skipped in sorted(reasons.items(), key=lambda pair: -len(pair[1]))[:_SHOWN]:
        lines += wrapped(f"{len(skipped)} of {_apis(skipped)}: {reason}", "  ", "  ")
    return "\n".join(lines)


def _told(verdict: Verdict, source: str | None) -> list[str]:
    heading = f"{verdict.status.capitalize()}: {verdict.name}, step {verdict.step}, rank {verdict.rank}"
    return [*wrapped(heading), *wrapped(verdict.message, "  "), *wrapped(source or "", "  ")]


def _apis(verdicts: list[Verdict]) -> str:
    return listed(list(dict.fromkeys(EntryName.parse(verdict.name).label for verdict in verdicts)))
