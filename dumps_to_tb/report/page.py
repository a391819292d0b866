"""A report as one HTML file that loads nothing and runs no script."""

from __future__ import annotations

import os
from collections.abc import Iterator
from html import escape
from pathlib import Path

from dumps_to_tb.file_access import Streaming
from dumps_to_tb.history import History
from dumps_to_tb.report.chart import figure
from dumps_to_tb.report.content import Findings, Report, details, title
from dumps_to_tb.report.curves import Curves
from dumps_to_tb.text import printable
from monitor.messages import InputError, warn
from monitor.records.incidents import Incident

MAX_CHARTED = 20
MAX_LISTED = 200

_STYLE = """
:root { color-scheme: light dark; --page: #f5f6f7; --card: #fff; --text: #212121; --muted: #5f6368; --grid: #e4e6e9;
  --line: #0072b2; --error: #c62828; --warning: #9a5b00; --healthy: #00805e }
@media (prefers-color-scheme: dark) { :root { --page: #18191a; --card: #242526; --text: #eee; --muted: #adb1b6;
  --grid: #3a3c3f; --line: #56b4e9; --error: #ff7b72; --warning: #f0b040; --healthy: #3cc9a0 } }
body { max-width: 1100px; margin: 0 auto; padding: 24px 16px; background: var(--page); color: var(--text);
  font: 15px/1.45 system-ui, sans-serif; overflow-wrap: anywhere }
h1, h2, p, figure, dl, dd, ul { margin: 0 }
h1 { font-size: 24px } h2 { font-size: 16px }
section { display: grid; gap: 10px; margin-top: 16px; padding: 14px 18px; border-radius: 8px; background: var(--card);
  border-left: 4px solid var(--tone, var(--grid)); break-inside: avoid }
.error { --tone: var(--error) } .warning { --tone: var(--warning) } .healthy { --tone: var(--healthy) }
h1, h2 { color: var(--tone, inherit) }
.muted, dt { color: var(--muted) }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 3px 14px; font-size: 14px }
.charts { display: flex; flex-wrap: wrap; gap: 12px; align-items: end }
figure { flex-grow: 1; min-width: 0; max-width: 540px } figcaption { font-size: 13px }
svg { display: block; width: 100%; overflow: visible }
text { fill: var(--muted); font-size: 11px } text[class] { fill: var(--tone); font-weight: 700 }
path { fill: none; stroke-linejoin: round; stroke-linecap: round }
.grid { stroke: var(--grid) } .axis { stroke: var(--muted) } .mark { stroke: var(--tone); stroke-dasharray: 3 4 }
.line { stroke: var(--line); stroke-width: 1.4 } .band { fill: var(--line); fill-opacity: .3; stroke-width: 1 }
.dots { stroke: var(--line); stroke-width: 4 } .cross { stroke: var(--text) }
"""


def write_page(report: Findings, path: Path) -> None:
    content = "\n".join(_page(report)) + "\n"
    try:
        Path(os.path.expanduser(path)).write_text(content, encoding="utf-8")
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Give --html a file in a writable directory."
        ) from None


def _page(report: Findings) -> Iterator[str]:
    incidents = report.verdict.incidents
    ranks = report.files.ranks if isinstance(report, Report) else [0]
    numbered = list(enumerate(incidents, 1))
    # Where there are too many, errors go before warnings.
    ranked = sorted(numbered, key=lambda pair: pair[1].severity != "error")
    charted = dict(pair for pair in ranked[:MAX_CHARTED] if pair[1].rank in ranks)
    main_rank = next((incident.rank for incident in charted.values()), ranks[0])
    curves = {
        rank: _curves(report, rank, [incident for incident in charted.values() if incident.rank == rank])
        for rank in {main_rank, *(incident.rank for incident in charted.values())}
    }
    caveats = report.caveats()
    tone = ranked[0][1].severity if incidents else "healthy"
    yield '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">'
    yield """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
    yield '<meta name="viewport" content="width=device-width, initial-scale=1">'
    yield f"<title>TrainerMon: {_text(report.subject)}</title>\n<style>{_STYLE}</style>"
    yield f'<h1 class="{tone}">{report.headline}</h1>'
    yield f'<p class="muted">{_text(report.subject)}: {report.extent}.</p>'
    marks = [pair for pair in sorted(ranked[:MAX_LISTED]) if pair[1].rank == main_rank]
    if (main := curves[main_rank]) and (charts := "".join(figure(curve, marks, 520) for curve in main.headlines())):
        yield f'<section><h2>Rank {main_rank}, by step</h2><div class="charts">{charts}</div></section>'
    for number, incident in sorted(ranked[:MAX_LISTED]):
        yield _incident(number, incident, curves[incident.rank] if number in charted else None)
    if len(incidents) > MAX_LISTED:
        yield f"<section>{len(incidents) - MAX_LISTED} more incidents are left out. --json gives them all.</section>"
    yield f"<section><p>{_text(report.checked)}</p>"
    for heading, lines in caveats.items():
        yield f"<h2>{heading}</h2><ul>{''.join(f'<li>{_text(line)}</li>' for line in lines[:MAX_LISTED])}</ul>"
    yield "</section>\n</html>"


def _curves(report: Findings, rank: int, incidents: list[Incident]) -> Curves | None:
    if not isinstance(report, Report):  # a dump has no course to chart
        return None
    try:
        return Curves(History(report.files, rank, Streaming()), incidents)
    except InputError as error:  # the stored verdict stands without its charts
        warn(f"The page has no charts of rank {rank}. {error}")
        return None


def _incident(number: int, incident: Incident, curves: Curves | None) -> str:
    found = curves.around(incident) if curves else []
    charts = "".join(figure(curve, [(number, incident)], 340 if len(found) > 2 else 520) for curve in found)
    facts = "".join(f"<dt>{label}</dt><dd>{_text(text)}</dd>" for label, text in details(incident))
    return (
        f'<section class="{incident.severity}" role="alert"><h2>{number}. {_text(title(incident))}</h2>'
        f"<p>{_text(incident.message)}</p><dl>{facts}</dl>"
        + (f'<div class="charts">{charts}</div>' if charts else "")
        + "</section>"
    )


def _text(text: str) -> str:
    return escape(printable(text))
