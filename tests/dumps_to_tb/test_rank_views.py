"""Charts of a run with many ranks. It is written from an array by rank, step and layer, which says what to expect."""

from dataclasses import replace
from math import inf, nan

import numpy as np
import pytest
from records.written_runs import incident, rank_directory, write_launch
from support.indexed import ONE_FILE, heatmap_of, rows_of

from dumps_to_tb.index.snapshot import ALL
from dumps_to_tb.views import cells, lines
from dumps_to_tb.views import heatmap as heatmap_view
from dumps_to_tb.views.folding import Folds
from monitor.records.incidents import Effect

AXES = ("layer-step", "rank-step", "layer-rank")
LAYERS = [f"h.{block}.{part}.output" for block in range(2) for part in ("attn", "mlp")]


@pytest.fixture(scope="module")
def written(indexed_at, tmp_path_factory):
    def write(norms, ranks=None, stride=1):
        root, steps = tmp_path_factory.mktemp("run"), np.arange(norms.shape[1]) * stride
        for rank, own in zip(ranks or range(len(norms)), norms, strict=True):
            rows = rows_of(LAYERS * len(steps), step=steps.repeat(len(LAYERS)), norm=own.ravel())
            write_launch(rank_directory(root, rank), [rows], steps_per_file=ONE_FILE)
        return indexed_at(root)

    return write


def noise(rng, ranks, steps):
    """The layers differ far more than any spike in them."""
    return rng.uniform(0.9, 1.1, (ranks, steps, len(LAYERS))) * 100.0 ** np.arange(len(LAYERS))


@pytest.fixture(scope="module", params=[(0, 1, 2, 3, 4), (2, 3, 4, 5, 6), (0, 3, 8, 9, 700)], ids=str)
def known(request, written):
    norms = noise(np.random.default_rng(0), 5, 21)
    return written(norms, request.param), list(request.param), norms


def oddest(norms, axis, over=(0, 1), among=np.s_[:]):
    """Along an axis, the index and the value that is farthest from the median `over` the others."""
    oddness = np.abs(np.log(norms) - np.median(np.log(norms), axis=over, keepdims=True))
    index = oddness[among].argmax(axis, keepdims=True)
    return index.squeeze(axis), np.take_along_axis(norms[among], index, axis).squeeze(axis)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_by_rank_and_step_a_cell_is_the_oddest_layer(known):
    run, ranks, norms = known
    heatmap, (layer, value) = heatmap_of(run, axes="rank-step"), oddest(norms, 2)
    assert [row["rank"] for row in heatmap["rows"]] == ranks and heatmap["layers"] == LAYERS
    assert heatmap["layer"] == layer.tolist() and heatmap["rank"] == [[rank] * 21 for rank in ranks]
    assert_close(heatmap["value"], value)


def test_one_layer_by_rank_is_shaded_by_each_ranks_own_history(known):
    run, ranks, norms = known
    heatmap = heatmap_of(run, axes="rank-step", layer=LAYERS[2], ranks=(ranks[1], ranks[3]), steps=(4, 9))
    shown = norms[1:4, 4:10, 2]
    assert_close(heatmap["value"], shown)
    ratios = shown / np.median(norms[1:4, :, 2], axis=1, keepdims=True)
    np.testing.assert_allclose(heatmap["shade"], 0.5 + np.log(ratios) / np.log(3) / 2, atol=1e-3)
    assert heatmap["layers"] == [LAYERS[2]] and heatmap["ranks"] == ranks[1:4]


def test_by_layer_and_rank_a_cell_is_the_oddest_step_or_the_one_asked_for(known):
    run, ranks, norms = known
    heatmap, (step, value) = heatmap_of(run, axes="layer-rank", steps=(5, 15)), oddest(norms, 1, among=np.s_[:, 5:16])
    assert heatmap["ranks"] == ranks and heatmap["step"] == (step.T + 5).tolist() and heatmap["at_step"] is None
    assert_close(heatmap["value"], value.T)
    for asked, shown in ((7, 7), (10**6, 20)):
        heatmap = heatmap_of(run, axes="layer-rank", step=asked)
        assert heatmap["at_step"] == shown
        assert_close(heatmap["value"], norms[:, shown].T)


@pytest.mark.parametrize("axes", AXES)
@pytest.mark.parametrize("asked", [{"ranks": (900, 999)}, {"steps": (50, 60)}, {"search": "nothing"}], ids=str)
def test_what_lies_outside_the_run_is_empty(known, axes, asked):
    heatmap = heatmap_of(known[0], axes=axes, **asked)
    assert heatmap["columns"]["count"] == 0 and not any(heatmap["value"]) and heatmap["limits"] is None


def test_an_incident_and_its_effects_are_marked_on_every_axis(known):
    run, ranks, _ = known
    effects = [Effect("spike", 6, "forward", "h.1.mlp", "It jumped."), Effect("spike", 7, "update", "h.0.mlp", "")]
    found = replace(incident(5, ranks[3], effects=effects), evidence={"kind": "actv", "row": LAYERS[1]})

    def marked(axes, **asked):
        heatmap = heatmap_of(run, axes=axes, incidents=[found], **asked)
        assert [one["step"] for one in heatmap["marks"]] == [o["step"] for o in heatmap["anomalies"] if o["began"]]
        return [(one["step"], one["row"], one.get("rank")) for one in heatmap["anomalies"]]

    assert marked("layer-step", ranks=(ranks[3], ranks[3])) == [(5, 1, None), (6, 3, None)]
    assert marked("layer-step", ranks=(ranks[0], ranks[0])) == []
    assert marked("rank-step") == [(5, 3, ranks[3]), (6, 3, ranks[3])]
    assert marked("layer-rank", step=6, folds=Folds(2)) == [(6, 1, ranks[3])]


def test_the_spread_is_that_of_the_finite_values(written):
    norms = noise(np.random.default_rng(1), 5, 6)
    norms[[3, 1], 2, 1], norms[:, 4, 1] = (inf, nan), nan
    spread = lines.spread(written(norms).rows, "actv", LAYERS[1], "norm", (1, 9))
    finite = np.where(np.isfinite(norms), norms, nan)[:, [1, 2, 3, 5], 1]
    assert spread["step"] == [1, 2, 3, 5]
    assert spread["non_finite"] == [{"step": 2, "rank": 1}, {"step": 4, "rank": 0}]
    assert spread["low_rank"] == np.nanargmin(finite, 0).tolist()
    assert spread["high_rank"] == np.nanargmax(finite, 0).tolist()
    for name, statistic in (("low", np.nanmin), ("median", np.nanmedian), ("high", np.nanmax)):
        assert_close(spread[name], statistic(finite, axis=0))


@pytest.mark.parametrize("seed", range(12))
def test_one_spike_or_nan_shows_at_every_zoom_on_every_axis(written, monkeypatch, seed):
    """With the limits lowered, so that ranks share a line and the medians come from a sample."""
    monkeypatch.setattr(heatmap_view, "MAX_ROWS", 3)
    monkeypatch.setattr(heatmap_view, "MAX_COLUMNS", [4, 200][seed % 2])
    monkeypatch.setattr(cells, "_MEDIAN_ROWS", 1000)
    rng = np.random.default_rng(seed)
    norms, stride = noise(rng, 7, int(rng.integers(300, 1500))), int(rng.choice([1, 1, 50]))
    rank, index, layer = place = tuple(map(int, rng.integers(norms.shape)))
    norms[place] *= [3, 1 / 3, nan, inf][seed // 3]
    odd, step, run = float(f"{norms[place]:.6g}"), index * stride, written(norms, stride=stride)
    state = "NaN" if np.isnan(odd) else "Inf" if np.isinf(odd) else None
    for reach in (0, 3, 40, 500, ALL[1] // stride):
        steps = (max(step - int(rng.integers(reach * stride + 1)), 0), step + int(rng.integers(reach * stride + 1)))
        for axes in AXES:
            asked = {"axes": axes, "steps": steps, "folds": Folds(int(rng.integers(3)))}
            ranks = (rank, rank) if axes == "layer-step" else ALL
            heatmap = heatmap_of(run, "norm", rng.choice(["relative", "log"]), ranks=ranks, **asked)
            at = np.argwhere(np.array(heatmap["value"], object) == (state or odd))
            assert step in [heatmap["step"][row][column] for row, column in at], asked
        line = lines.line(run.rows.table("actv", LAYERS[layer], rank, steps), "norm", steps)
        spread = lines.spread(run.rows, "actv", LAYERS[layer], "norm", steps)
        if state:
            assert line["non_finite"][state] == [step] and spread["non_finite"] == [{"step": step, "rank": rank}]
        else:
            side = "high" if seed < 3 else "low"
            assert line[side][line["step"].index(step)] == odd
            assert spread[f"{side}_rank"][spread[side].index(odd)] == rank
