"""Rows of the heatmap that stand for a module."""

from math import nan

import numpy as np
import pytest
from support.indexed import heatmap_of, rows_of

from dumps_to_tb.views.folding import MAX_ROWS, Folds

NORMS = {
    "embed.output": [1, 1, 1],
    "h.0.attn.output": [1, 9, 1],
    "h.0.mlp.fc1.output": [2, 2, 2.2],
    "h.0.mlp.fc2.output": [1.1, 1, 1],
    "h.1.attn.output": [1, 1, nan],
    "h.1.mlp.output": [1, 0.5, 70],
    "h.10.attn.output": [1, 1, 1],
}


@pytest.fixture(scope="module")
def run(indexed):
    return indexed(rows_of(list(NORMS) * 3, step=np.arange(3).repeat(7), norm=np.array([*NORMS.values()]).T.ravel()))


def titles(heatmap):
    return [row["module"] or row["layer"] for row in heatmap["rows"]]


@pytest.mark.parametrize(
    ("folds", "expected"),
    [
        (Folds(), list(NORMS)),
        (Folds(0), list(NORMS)),
        (Folds(1), ["embed.output", "h"]),
        (Folds(2), ["embed.output", "h.0", "h.1", "h.10.attn.output"]),
        (Folds(1, frozenset({"h", "h.0"})), ["embed.output", "h.0.attn.output", "h.0.mlp", "h.1", "h.10.attn.output"]),
        (Folds(closed=frozenset({"h.1", "unknown"})), [*list(NORMS)[:4], "h.1", "h.10.attn.output"]),
        (Folds(99), list(NORMS)),
    ],
)
def test_modules_fold_by_depth_and_by_hand(run, folds, expected):
    heatmap = heatmap_of(run, folds=folds)
    assert titles(heatmap) == expected and heatmap["deepest"] == 3
    assert sum(1 + row["folded"] for row in heatmap["rows"]) == len(NORMS)


def test_a_folded_cell_shows_the_layer_that_is_farthest_from_its_own_history(run):
    heatmap = heatmap_of(run, folds=Folds(2))
    assert heatmap["value"][1] == [1.1, 9, 2.2] and heatmap["value"][2][1:] == [0.5, "NaN"]
    behind = [heatmap["layers"][index] for index in heatmap["layer"][1]]
    assert behind == ["h.0.mlp.fc2.output", "h.0.attn.output", "h.0.mlp.fc1.output"]
    assert heatmap["rows"][2] == {"layer": "h.1.attn.output", "folded": 1, "module": "h.1", "parent": "h"}


def test_a_search_folds_only_what_it_finds(run):
    heatmap = heatmap_of(run, folds=Folds(2), search="mlp")
    assert titles(heatmap) == ["h.0", "h.1.mlp.output"] and heatmap["value"][0][::2] == [1.1, 2.2]


def test_a_large_model_opens_at_the_depth_that_fits(indexed):
    names = [f"h.{block}.{part}.fc{n}.output" for block in range(96) for part in ("attn", "mlp") for n in range(3)]
    heatmap = heatmap_of(indexed(rows_of(names, norm=1)), folds=Folds(0))
    assert len(names) > MAX_ROWS and heatmap["depth"] == 3
    assert titles(heatmap) == [f"h.{block}.{part}" for block in range(96) for part in ("attn", "mlp")]


def test_stages_fold_apart_and_scalars_never(indexed):
    staged = indexed(rows_of(["h.a.output", "h.b.output"] * 2, vpp_stage=[0, 0, 1, 1], norm=1))
    assert titles(heatmap_of(staged, folds=Folds(1))) == ["h", "vp1:h"]
    scalars = indexed(rows_of(["loss.a", "loss.b"], "scalars", value=1))
    assert titles(heatmap_of(scalars, "value", folds=Folds(1))) == ["loss.a", "loss.b"]
