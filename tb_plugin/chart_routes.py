"""The routes of a run's charts. They parse and respond; the analysis is in `dumps_to_tb.views`."""

from __future__ import annotations

from typing import get_args

from dumps_to_tb.index.followed import RunState
from dumps_to_tb.layers import charted_kinds
from dumps_to_tb.views import attention as attention_view
from dumps_to_tb.views import heatmap as heatmap_view
from dumps_to_tb.views import lines
from dumps_to_tb.views import module as module_view
from dumps_to_tb.views.cells import Measure, Scale
from dumps_to_tb.views.folding import Folds
from dumps_to_tb.views.histograms import histograms
from tb_plugin.logdir import Logdir
from tb_plugin.parameters import Parameters
from tb_plugin.respond import Json
from tb_plugin.routes import listed_incidents


def timeline(logdir: Logdir, given: Parameters) -> Json:
    run, rank = _rank_of_run(logdir, given)
    norm_from = lines.norm_holders(run.files, rank) if given.flag("derived") else None
    return lines.headlines(run.rows, rank, given.steps(), norm_from=norm_from)


def heatmap(logdir: Logdir, given: Parameters) -> Json:
    run, rank = _rank_of_run(logdir, given)
    kind = _kind(run, given)
    ops = lines.charted_ops(run.rows.ops(kind))
    op = given.choice("op", ops, next(iter(ops), None))
    axes: heatmap_view.Axes = given.choice("axes", get_args(heatmap_view.Axes), "layer-step")
    ranks = (rank, rank) if axes == "layer-step" else given.range("first_rank", "last_rank")
    asked = heatmap_view.Question(
        Measure(kind, op, given.choice("scale", get_args(Scale), "relative"), ranks),
        axes,
        given.steps(),
        given.text("search", ""),
        Folds(given.optional_integer("depth"), given.texts("opened"), given.texts("closed")),
        given.text("layer") if "layer" in given else None,
        given.optional_integer("step"),
    )
    verdict = run.judge.verdict(None if given.wait() is None else 0)[0]
    incidents = [one for one in verdict.incidents if ranks[0] <= one.rank <= ranks[1]]
    return {"ops": ops, "op": op, **heatmap_view.heatmap(run, asked, listed_incidents(incidents))}


def layer(logdir: Logdir, given: Parameters) -> Json:
    """No panels where the rank has no such layer, as under pipeline parallelism."""
    run, rank = _rank_of_run(logdir, given)
    kind, name, steps = _kind(run, given), given.text("layer"), given.steps()
    kinds = [each for each in (kind, module_view.companion_kind(kind)) if name in run.rows.layers.get(each, ())]
    panels = [{"kind": each, "lines": lines.series(run.rows.table(each, name, rank), steps)} for each in kinds]
    return {"panels": [panel for panel in panels if panel["lines"]]}


def module(logdir: Logdir, given: Parameters) -> Json:
    run = logdir.run(given.text("run"), given.wait())
    place = (_kind(run, given), given.text("layer")) if "layer" in given else None
    found = module_view.module(run, place, given.text("search", ""))
    ops = {one["kind"]: lines.charted_ops(run.rows.ops(one["kind"])) for one in found["tensors"]}
    return found | {"ops": ops}


def tensor(logdir: Logdir, given: Parameters) -> Json:
    """One statistic of one layer on a rank, its spread across the ranks, and its histograms."""
    run, rank = _rank_of_run(logdir, given)
    kind, name, steps = _kind(run, given), given.text("layer"), given.steps()
    op = given.choice("op", lines.charted_ops(run.rows.ops(kind)))
    table = run.rows.table(kind, name, rank, steps)
    return {
        "line": lines.line(table, op, steps) if op in table.values else None,
        "spread": lines.spread(run.rows, kind, name, op, steps) if len(run.rows.steps) > 1 else None,
        "histograms": histograms(run.rows, kind, name, rank, steps),
    }


def attention(logdir: Logdir, given: Parameters) -> Json:
    run, rank = _rank_of_run(logdir, given)
    return attention_view.attention(run, rank, given.optional_integer("step"), given.text("search", ""))


def _rank_of_run(logdir: Logdir, given: Parameters) -> tuple[RunState, int]:
    run = logdir.run(given.text("run"), given.wait())
    return run, given.rank(run.files.ranks)


def _kind(run: RunState, given: Parameters) -> str:
    return given.choice("kind", charted_kinds(run.rows.kinds))
