"""The page's JSON routes. They parse and respond; the analysis is in `dumps_to_tb.views`.

`static/api.js` gives the shape of each answer.
"""

from __future__ import annotations

from dataclasses import asdict
from typing import Any, get_args

from dumps_to_tb import views
from dumps_to_tb.report.content import call_facts, notes
from dumps_to_tb.verdicts import checked_rules
from monitor.records.incidents import Incident
from monitor.records.table import Table
from tb_plugin.logdir import Logdir, OpenRun
from tb_plugin.parameters import Parameters
from tb_plugin.respond import Json

MAX_LISTED = 100
"""Of incidents, of gaps, and of damaged files."""


def runs(logdir: Logdir, _: Parameters) -> Json:
    entries = [
        {"id": run_id, "ranks": files.ranks, "started_at": files.launches[0].started_at}
        for run_id, files in logdir.runs().items()
    ]
    return {"logdir": logdir.root and str(logdir.root), "runs": entries}


def run(logdir: Logdir, given: Parameters) -> Json:
    """The verdict. It is the one route that looks for new rows, so that the charts which follow it agree."""
    opened = logdir.open(given.text("run"), rescan=True)
    files, store = opened.files, opened.store
    store.refresh(files)
    verdict = store.verdict()
    incidents = sorted(verdict.incidents, key=lambda incident: incident.severity != "error")
    rank = given.rank(files.ranks, next((one.rank for one in incidents if one.rank in files.ranks), None))
    # Taken before the rows are read: what is written in between then changes the next revision.
    revision = opened.revision(rank)
    store.refresh(files)
    # Every kind is read, since a file is found to be damaged only then.
    tables = [table for kind in store.kinds() if (table := store.table(kind, rank))]
    kinds = views.charted_kinds(store.kinds())
    latest = {description.process.rank: description for description in files.descriptions}
    return {
        "revision": revision,
        "rank": rank,
        "steps": views.step_span(tables),
        "closed": latest[rank].closed if rank in latest else None,
        "kinds": kinds,
        "incidents": _listed([_incident(incident, kinds) for incident in incidents]),
        "checked": checked_rules(verdict),
        "unchecked": verdict.unchecked,
        "gaps": _listed([{"rank": d.process.rank, **asdict(gap)} for d in files.descriptions for gap in d.gaps]),
        "problems": _listed(store.problems),
    }


def timeline(logdir: Logdir, given: Parameters) -> Json:
    opened, rank = _rank_of_run(logdir, given)
    scalars, steps = opened.store.table("scalars", rank), given.steps()
    lines = {name: views.series(scalars, name, steps) for name in ("loss", "grad_norm")} if scalars else {}
    return {name: ops["value"] for name, ops in lines.items() if "value" in ops}


def heatmap(logdir: Logdir, given: Parameters) -> Json:
    opened, rank = _rank_of_run(logdir, given)
    kind = given.choice("kind", views.charted_kinds(opened.store.kinds()))
    table = opened.store.table(kind, rank) or views.empty_table(kind)
    ops = views.charted_ops(table)
    op = given.choice("op", ops, next(iter(ops), None))
    cells = views.heatmap(
        table,
        op,
        given.choice("scale", get_args(views.Scale), "relative"),
        order=_execution_order(opened, rank),
        search=given.text("search", ""),
        steps=given.steps(),
        incidents=[incident for incident in opened.store.verdict().incidents if incident.rank == rank][:MAX_LISTED],
    )
    return {"ops": ops, "op": op, **cells}


def layer(logdir: Logdir, given: Parameters) -> Json:
    """No panels where the rank has no such layer, as under pipeline parallelism."""
    opened, rank = _rank_of_run(logdir, given)
    kind = given.choice("kind", views.charted_kinds(opened.store.kinds()))
    name, steps = given.text("layer"), given.steps()
    tables: list[Table | None] = [opened.store.table(each, rank) for each in (kind, views.companion_kind(kind))]
    panels = [{"kind": table.kind, "lines": views.series(table, name, steps)} for table in tables if table]
    return {"panels": [panel for panel in panels if panel["lines"]]}


def _rank_of_run(logdir: Logdir, given: Parameters) -> tuple[OpenRun, int]:
    opened = logdir.open(given.text("run"))
    return opened, given.rank(opened.files.ranks)


def _execution_order(opened: OpenRun, rank: int) -> list[views.Module]:
    for description in reversed(opened.files.descriptions):
        if description.process.rank == rank and description.execution_order:
            return description.execution_order
    activations = opened.store.table("actv", rank)
    return views.modules_called(activations) if activations else []


def _incident(incident: Incident, kinds: list[str]) -> Json:
    fields = ("rule", "severity", "step", "last_step", "rank", "phase", "name", "message", "advice")
    place = views.incident_place(incident)
    shown_at = {"kind": place[0], "layer": place[1]} if place and place[0] in kinds else None
    facts = [*call_facts(incident), *notes(incident)]
    more = {"place": shown_at, "effects": list(map(asdict, incident.effects)), "notes": facts}
    return {field: getattr(incident, field) for field in fields} | more


def _listed(items: list[Any]) -> Json:
    return {"first": items[:MAX_LISTED], "count": len(items)}
