"""A report for a terminal, and for scripts."""

from __future__ import annotations

from dumps_to_tb.report.content import Findings, details, title
from dumps_to_tb.text import printable, strict_json, wrapped

_INDENT = "   "


def to_json(report: Findings) -> str:
    verdict = report.verdict
    incidents = [one.to_dict() for one in verdict.incidents]
    return strict_json({"incidents": incidents, "unchecked": verdict.unchecked} | report.further_fields())


def to_text(report: Findings) -> str:
    lines = [printable(f"{report.subject}: {report.extent}."), "", report.headline]
    for number, incident in enumerate(report.verdict.incidents, 1):
        lines += ["", printable(f"{number}. {title(incident)}"), *wrapped(incident.message, _INDENT)]
        for label, text in details(incident):
            lines += wrapped(f"{label}: {text}", _INDENT, "  ")
    lines += ["", *wrapped(report.checked)]
    for heading, items in report.caveats().items():
        lines += ["", f"{heading}:", *(line for item in items for line in wrapped(item, _INDENT, "  "))]
    return "\n".join(lines)
