"""The routes of the Dumps view. They parse and respond; the work is in `dumps_to_tb.dump_index`.

`static/dump_api.js` gives the shape of each answer.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from dumps_to_tb.dump_files import DumpFiles
from dumps_to_tb.dump_index import calls, tensors
from dumps_to_tb.dump_index.checked import Checked
from dumps_to_tb.dump_index.open_dump import OpenDump
from dumps_to_tb.dump_index.tree import ROOT, CallTree
from dumps_to_tb.text import listed
from monitor.messages import InputError, did_you_mean
from monitor.records.dump_reader import tensor_path
from tb_plugin.logdir import Logdir
from tb_plugin.parameters import Parameters
from tb_plugin.respond import Json

PAGE_ROWS = 100
MAX_ROWS = 1000
MAX_NOTES = 100
_MAX_WORDS = 8
_ROWS_BEFORE = 30
"""Of a page around a call."""


def dump(logdir: Logdir, given: Parameters) -> Json:
    """The one route that looks for new calls. A step or rank that the dump lacks gives way to the nearest."""
    opened = logdir.dumps.open(given.text("dump"))
    steps = opened.finder.steps(opened.root)
    step = _nearest(list(steps), given.integer("step", 0))
    ranks = [] if step is None else list(opened.finder.ranks(steps[step]))
    rank = _nearest(ranks, given.integer("rank", 0))
    answer: Json = {"steps": list(steps), "ranks": ranks, "step": step, "rank": rank}
    if rank is None:
        return answer | {"revision": "", "error": "Nothing has been written here yet.", "caveats": []}
    tree = logdir.dumps.tree(opened, _places(opened, step, rank).places[0]).fresh(given.wait())
    summary, fields = tree.summary, ("error", "task", "level", "entries", "non_finite")
    checked = logdir.dumps.checked(opened).fresh(given.wait())
    return answer | {
        **{field: getattr(summary, field) for field in fields},
        "revision": summary.revision + checked.revision,
        "check": checked.summary(tree.place),
        "origin": summary.suspect and summary.suspect.incident.name,
        "first": next((tree.names[position] for position in tree.children(ROOT)), None),
        "caveats": summary.caveats[:MAX_NOTES],
    }


def dump_verdict(logdir: Logdir, given: Parameters) -> Json:
    opened = logdir.dumps.open(given.text("dump"))
    report, refusal, summaries = logdir.dumps.diagnosis(opened).fresh(given.wait())
    if report is None:
        return {"incidents": [], "checked": None, "refusal": refusal, "damage": [], "damage_count": 0}
    codes = {place[:2]: summary.code for place, summary in summaries.items()}
    return {
        "incidents": [one.to_dict() | {"code": codes[one.step, one.rank]} for one in report.verdict.incidents],
        "checked": report.checked,
        "refusal": None,
        "damage": report.damage[:MAX_NOTES],
        "damage_count": len(report.damage),
    }


def dump_calls(logdir: Logdir, given: Parameters) -> Json:
    """A page of the calls inside `parent`, or at the top; or with `show`, of those that a search finds."""
    tree = _tree(logdir, given)
    show = given.choice("show", ("tree", "all", "non_finite"), "tree")
    if show != "tree":
        found = tree.search(_words(given), least_grade=int(show == "non_finite"))
    else:
        found = tree.children(_position(tree, given, "parent") if given.text("parent", "") else ROOT)
    around = tree.position(given.text("around", ""))
    page = _page(given, len(found), next(iter(np.flatnonzero(found == around).tolist()), None))
    rows = calls.rows(tree, found[page])
    statuses = _checked(logdir, given).statuses(tree.place, [row["name"] for row in rows])
    rows = [row | {"check_status": status} for row, status in zip(rows, statuses, strict=True)]
    return {"total": len(found), "start": page.start, "rows": rows}


def dump_call(logdir: Logdir, given: Parameters) -> Json:
    """Null where this step and rank have no such call, since the page keeps its call from one to the next."""
    tree = _tree(logdir, given)
    position = tree.position(given.text("call"))
    if position is None:
        return {"call": None}
    check = _checked(logdir, given).details(tree.place, tree.names[position])
    try:
        return {"call": calls.details(tree, position) | {"check": check, "check_status": check and check["status"]}}
    except InputError as error:
        return {"call": None, "damage": str(error)}


def dump_tensor(logdir: Logdir, given: Parameters) -> Json:
    """The slice begins at the index `at`, by default near the first NaN or Inf. A damaged file is an answer too."""
    tree, slot, at = _tree(logdir, given), given.text("slot"), given.text("at", "")
    if not re.fullmatch(r"([0-9]{1,18}(,[0-9]{1,18})*)?", at):
        raise InputError(f"The parameter 'at' is {at!r}; it must be a whole number for each axis, such as 0,3,16.")
    entry = tree.entry(_position(tree, given, "call"))
    stored = {leaf.slot: leaf for leaf in entry.leaves() if leaf.is_tensor and leaf.is_stored}
    if slot not in stored:
        raise InputError(f"{entry.name} has no stored tensor {slot!r}.{did_you_mean(slot, stored)}")
    try:
        path = tensor_path(tree.place.path, stored[slot])
        distribution = logdir.dumps.distribution(path).result(given.wait())
    except (InputError, ChildProcessError) as error:
        return {"damage": str(error)}
    first = distribution["first_non_finite"]
    corner = list(map(int, at.split(","))) if at else first and tensors.corner_near(first)
    return {"damage": None, **distribution, **tensors.window(path, corner)}


def dump_compare(logdir: Logdir, given: Parameters) -> Json:
    """The verdict, and a page of the aligned calls. With `fresh=1`, the dumps are compared again if they changed."""
    a, b = (logdir.dumps.open(given.text(name)) for name in ("dump", "other"))
    sides = (
        _places(own, given.optional_integer(f"{prefix}step"), given.optional_integer(f"{prefix}rank"))
        for own, prefix in ((a, ""), (b, "other_"))
    )
    show, words = given.choice("show", ("all", "differing"), "all"), _words(given)
    fresh, wait, around = given.flag("fresh"), given.wait(), given.optional_integer("around")
    files = next(sides), next(sides)
    try:
        compared = logdir.dumps.comparer.compare(*files, a.cache, fresh=fresh, wait=wait)
    except InputError as error:  # about the dumps, not about the request
        return {"refusal": str(error)}
    found, first = compared.select(words, only_differing=show == "differing"), compared.first()
    around = first if around is None else around
    page = _page(given, len(found), found.index(around) if around in found else None)
    rows = {"total": len(found), "start": page.start, "rows": [compared.row(at) for at in found[page]]}
    verdict = compared.verdict | {"caveats": compared.verdict["caveats"][:MAX_NOTES]}
    return {"refusal": None, **verdict, "counts": compared.counts, "first_index": first, **rows}


def _tree(logdir: Logdir, given: Parameters) -> CallTree:
    opened = logdir.dumps.open(given.text("dump"))
    place = _places(opened, given.integer("step", 0), given.integer("rank", 0)).places[0]
    tree = logdir.dumps.tree(opened, place).latest(given.wait())
    if tree.summary.error:
        raise InputError(tree.summary.error)
    return tree


def _checked(logdir: Logdir, given: Parameters) -> Checked:
    return logdir.dumps.checked(logdir.dumps.open(given.text("dump"))).latest(given.wait())


def _places(opened: OpenDump, step: int | None, rank: int | None) -> DumpFiles:
    files = opened.files(step, rank)
    if not files.places:
        asked = " of ".join(f"{word} {n}" for word, n in (("step", step), ("rank", rank)) if n is not None)
        steps = listed(opened.finder.steps(opened.root))
        raise InputError(f"The dump {opened.root} has no {asked or 'calls'}. Its steps: {steps or 'none'}.")
    return files


def _position(tree: CallTree, given: Parameters, parameter: str) -> int:
    position = tree.position(name := given.text(parameter))
    if position is None:
        raise InputError(f"Step {tree.place.step} of rank {tree.place.rank} has no call {name!r}.")
    return position


def _page(given: Parameters, total: int, around: int | None) -> slice:
    count = given.integer("count", PAGE_ROWS)
    if count > MAX_ROWS:
        raise InputError(f"The parameter 'count' is {count}; it must be at most {MAX_ROWS}.")
    near = 0 if around is None or around < count else around - min(_ROWS_BEFORE, count // 2)
    start = min(given.integer("start", near), total)
    return slice(start, start + count)


def _words(given: Parameters) -> list[str]:
    words = given.text("search", "").split()
    if len(words) > _MAX_WORDS:
        raise InputError(f"The search has {len(words)} words; give at most {_MAX_WORDS}.")
    return words


def _nearest(numbers: Sequence[int], wanted: int) -> int | None:
    return min(numbers, key=lambda number: abs(number - wanted), default=None)
