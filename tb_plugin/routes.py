"""The routes that say what there is, and what became of a run. `static/api.js` has the shapes of the answers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict

from dumps_to_tb.index.followed import RunState
from dumps_to_tb.layers import charted_kinds, incident_place, label
from dumps_to_tb.report.content import call_facts, endings, evidence_facts, notes
from dumps_to_tb.text import strict
from dumps_to_tb.verdicts import checked_rules
from monitor.records.incidents import Incident
from tb_plugin.logdir import Logdir
from tb_plugin.parameters import Parameters
from tb_plugin.respond import Json

MAX_LISTED = 100
"""Of incidents, of gaps, and of damaged files."""


def runs(logdir: Logdir, given: Parameters) -> Json:
    listing = logdir.listing.fresh(given.wait())
    entries = [
        {"id": run_id, "ranks": files.ranks, "started_at": files.launches[0].started_at}
        for run_id, files in listing.runs.items()
    ]
    return {"logdir": logdir.root and str(logdir.root), "runs": entries, "dumps": listing.dumps}


def run(logdir: Logdir, given: Parameters) -> Json:
    """The verdict. It is the one route that looks for new rows, so that the charts which follow it agree."""
    wait = given.wait()
    state = logdir.run(given.text("run"), wait, fresh=True)
    files, rows = state.files, state.rows
    verdict, unjudged, checking = state.judge.verdict(wait and wait / 2)
    incidents = listed_incidents(verdict.incidents)
    ranks = files.ranks
    rank = given.rank(ranks, next((one.rank for one in incidents if one.rank in files.by_rank), None))
    kinds = charted_kinds(rows.kinds)
    latest = {description.process.rank: description for description in files.descriptions}
    gaps = [(own, gap) for gap, affected in state.gaps.ranks.items() for own in affected]
    not_recorded = state.gaps.lines()
    problems = list(dict.fromkeys([*files.problems, *rows.problems, *unjudged]))
    firsts, lasts = zip(*rows.steps.values(), strict=True) if rows.steps else ((), ())
    return {
        "revision": state.revision,
        "rank": rank,
        "steps": rows.steps.get(rank),
        "all_steps": (min(firsts), max(lasts)) if firsts else None,
        "closed": latest[rank].closed if rank in latest else None,
        "host": latest[rank].process.host if rank in latest else None,
        "endings": list(endings(files))[:MAX_LISTED],
        "restarts": [launch.first_step for launch in files.by_rank[rank][1:]],
        "kinds": kinds,
        "checking": checking and checking._asdict(),
        "incidents": _listed([_incident(logdir, state, one, kinds) for one in incidents], len(verdict.incidents)),
        "checked": checked_rules(verdict),
        "unchecked": verdict.unchecked,
        "gaps": _listed([{"rank": own, **asdict(gap)} for own, gap in gaps[:MAX_LISTED]], len(gaps)),
        "not_recorded": _listed(not_recorded[:MAX_LISTED], len(not_recorded)),
        "problems": _listed(problems[:MAX_LISTED], len(problems)),
    }


def diff(logdir: Logdir, given: Parameters) -> Json:
    wait = given.wait()
    a, b = (logdir.run(given.text(name), wait and wait / 3) for name in ("run", "other"))
    comparison = logdir.pairs.compare(a, b, given.number("rtol"), wait and wait / 3)
    first = comparison.first or comparison.first_within_tolerance
    places = None
    if first:
        names = (first.name_a or first.name, first.name_b or first.name)
        head = -1 if first.head is None else first.head
        places = [{"kind": first.kind, "layer": label(first.vpp_stage, name, head)} for name in names]
    return {
        "parted": comparison.first is not None,
        "first": first and strict(asdict(first)),
        "places": places,
        "verdict": comparison.verdict(),
        "growth": strict(list(map(asdict, comparison.growth))),
        "extent": comparison.extent(),
        "caveats": comparison.caveats(),
    }


def listed_incidents(incidents: list[Incident]) -> list[Incident]:
    return sorted(incidents, key=lambda incident: incident.severity != "error")[:MAX_LISTED]


def _incident(logdir: Logdir, state: RunState, incident: Incident, kinds: list[str]) -> Json:
    fields = ["rule", "severity", "step", "last_step", "found_step", "rank", "host", "phase", "name"]
    fields += ["message", "advice", "source"]
    place = incident_place(incident)
    return {field: getattr(incident, field) for field in fields} | {
        "place": {"kind": place[0], "layer": place[1]} if place and place[0] in kinds else None,
        "call": logdir.dumps.place_of(incident, state.files),
        "effects": list(map(asdict, incident.effects)),
        "evidence": evidence_facts(incident),
        "notes": [*call_facts(incident), *notes(incident)],
    }


def _listed(first: Sequence[object], count: int) -> Json:
    return {"first": first, "count": count}
