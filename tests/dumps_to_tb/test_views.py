import json
from math import inf, nan

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dumps_to_tb import views
from monitor.records.incidents import Incident
from monitor.records.table import Table, object_column

SCALES = ("relative", "log", "raw")
KEYS = ("vpp_stage", "step", "micro_step", "call", "head")


def table(names, kind="actv", missing=None, **columns):
    """Scalars are repeated for every row."""
    columns = {"vpp_stage": 0, "step": 0} | columns
    full = {key: np.broadcast_to(column, len(names)) for key, column in columns.items()}
    keys = {key: column.astype(np.int64) for key, column in full.items() if key in KEYS}
    values = {op: column.astype(float) for op, column in full.items() if op not in KEYS}
    return Table(kind, object_column(names), keys, values, {op: np.array(m) for op, m in (missing or {}).items()})


def one_layer(norm, **columns):
    return table(["fc.output"] * len(norm), **{"step": np.arange(len(norm)), "norm": norm} | columns)


def layers(heatmap):
    return [row["layer"] for row in heatmap["rows"]]


def incident(step, stage=0, **evidence):
    return Incident("non_finite", "error", step, step, 0, "forward", "fc", "", evidence, vpp_stage=stage)


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize(("odd", "shown"), [(50.0, 50.0), (0.01, 0.01), (0.0, 0.0), (nan, "NaN"), (inf, "Inf")])
def test_one_odd_micro_step_survives_downsampling(scale, odd, shown):
    norm = np.random.default_rng(0).uniform(0.9, 1.1, 40_000)
    norm[4 * 6543 + 2] = odd
    rows = one_layer(norm, step=np.arange(40_000) // 4, micro_step=np.arange(40_000) % 4)
    heatmap = views.heatmap(rows, "norm", scale)
    columns = heatmap["columns"]
    column = (6543 - columns["start"]) // columns["width"]
    assert columns["count"] <= views.MAX_COLUMNS
    assert (heatmap["value"][0][column], heatmap["step"][0][column]) == (shown, 6543)


def test_a_zero_does_not_hide_a_spike_in_its_cell():
    rows = one_layer([1, 1, 1, 0, 100], step=[0, 1, 2, 3, 3])
    assert views.heatmap(rows, "norm", "log")["value"] == [[1, 1, 1, 100]]


def test_nan_hides_inf_which_hides_a_number():
    rows = one_layer([1e30, inf, nan, 1e30, inf], step=[0, 0, 0, 1, 1])
    assert views.heatmap(rows, "norm")["value"] == [["NaN", "Inf"]]


def test_missing_is_not_nan():
    rows = one_layer([1, nan, 2], missing={"norm": [False, True, False]}, step=[0, 1, 3])
    assert views.heatmap(rows, "norm")["value"] == [[1, None, None, 2]]
    line = views.series(rows, "fc.output")["norm"]
    assert (line["step"], line["non_finite"]["NaN"]) == ([0, 3], [])


def test_a_mask_is_told_from_an_overflow():
    rows = one_layer([inf, inf], min=[-inf, 0], max=[0, inf], mean=[-inf, inf], nans=0, infs=3)
    assert views.heatmap(rows, "norm")["value"] == [["-Inf", "Inf"]]
    assert views.heatmap(rows, "max")["value"] == [[0, "Inf"]]
    assert views.heatmap(rows, "infs")["value"] == [[3, 3]]
    assert views.heatmap(one_layer([inf], nans=0), "norm")["value"] == [["Inf"]]


def test_a_tensor_with_nan_shows_as_nan_in_a_finite_statistic():
    rows = one_layer([1, nan], zeros=[0.5, 0], nans=[0, 7])
    assert views.heatmap(rows, "zeros")["value"] == [[0.5, "NaN"]]


@pytest.mark.parametrize(
    ("scale", "shades", "limits"),
    [
        ("raw", [[0, 0.009, 0.099], [0.099, 0.099, 1]], [1, 1000]),
        ("log", [[0, 0.333, 0.667], [0.667, 0.667, 1]], [1, 1000]),
        ("relative", [[0, 0.5, 1], [0.5, 0.5, 1]], [0.1, 10]),
    ],
)
def test_scales(scale, shades, limits):
    rows = table(["a", "b"] * 3, step=[0, 0, 1, 1, 2, 2], norm=[1, 100, 10, 100, 100, 1000])
    heatmap = views.heatmap(rows, "norm", scale)
    assert (heatmap["shade"], heatmap["limits"]) == (shades, limits)


def test_zooming_gives_single_steps_and_keeps_the_median_of_the_whole_run():
    rows = one_layer([1.0] * 990 + [10.0] * 10)
    heatmap = views.heatmap(rows, "norm", steps=(995, 998))
    assert heatmap["columns"] == {"start": 995, "width": 1, "count": 4}
    assert heatmap["shade"] == [[1, 1, 1, 1]]


def test_what_is_recorded_every_50_steps_has_no_holes():
    heatmap = views.heatmap(one_layer([1, 2, 3], step=[100, 150, 200]), "norm")
    assert heatmap["columns"] == {"start": 100, "width": 50, "count": 3}


def test_a_sampled_kind_holds_its_record_until_the_next():
    rows = table(["attn"] * 4, "attention_hook", step=[0, 3, 5, 6], entropy=[1, 2, 3, nan])
    heatmap = views.heatmap(rows, "entropy")
    assert (heatmap["value"], heatmap["step"]) == ([[1, 1, 1, 2, 2, 3, "NaN"]], [[0, 0, 0, 3, 3, 5, 6]])
    assert views.heatmap(views.empty_table("attention_hook"), "entropy")["value"] == []


FORWARD = [".input", "z.input_0", "z.input_1", "z.fc.input", "z.fc.output", "z.output", "a.output", ".output"]
ORDER = [(0, ""), (0, "z"), (0, "z.fc"), (0, "a")]


@pytest.mark.parametrize("kind", ["actv", "actv_grad"])
def test_activations_come_in_forward_order(kind):
    assert layers(views.heatmap(table(sorted(FORWARD), kind, norm=1), "norm", order=ORDER)) == FORWARD


def test_forward_order_without_a_description():
    as_msprobe_writes = [*FORWARD[3:5], *FORWARD[1:3], *FORWARD[5:7], ".input", ".output"]
    order = views.modules_called(table(as_msprobe_writes, norm=1))
    assert layers(views.heatmap(table(sorted(FORWARD), norm=1), "norm", order=order)) == FORWARD
    assert layers(views.heatmap(table(FORWARD[::-1], "actv_grad", norm=1), "norm")) == FORWARD


def test_a_parameter_of_a_module_that_is_never_called_stays_with_its_neighbour():
    rows = table(["a.weight", "z.fc.weight", "z.unused.weight"], "grad_reduced", norm=1)
    assert layers(views.heatmap(rows, "norm", order=ORDER)) == ["z.fc.weight", "z.unused.weight", "a.weight"]


def test_stages_and_heads_are_layers_of_their_own():
    rows = table(["attn"] * 3, "attention_head", vpp_stage=[0, 0, 1], head=[0, 1, 0], entropy=[1, 2, 3])
    assert layers(views.heatmap(rows, "entropy")) == ["attn:head0", "attn:head1", "vp1:attn:head0"]
    assert views.series(rows, "vp1:attn:head0")["entropy"]["high"] == [3]


def test_search_takes_plain_words_in_any_order():
    rows = table(["h.0.MLP.output", "h.0.mlp.input", "h.0.attn.output"], norm=1)
    assert layers(views.heatmap(rows, "norm", search="output mlp")) == ["h.0.MLP.output"]
    nothing = views.heatmap(rows, "norm", search=".*(")
    assert (nothing["rows"], nothing["matched"], nothing["total"]) == ([], 0, 3)


def test_folded_rows_are_named_after_their_oddest_layer():
    norm = np.ones(15_000)
    norm[7777] = nan
    rows = table([f"m{index}.output" for index in range(15_000)], norm=norm)
    heatmap = views.heatmap(rows, "norm", incidents=[incident(0, kind="actv", row="m7777.output")])
    row = heatmap["value"].index(["NaN"])
    assert len(heatmap["rows"]) <= views.MAX_ROWS
    assert sum(1 + each["folded"] for each in heatmap["rows"]) == 15_000
    assert heatmap["rows"][row]["layer"] == "m7777.output"
    assert heatmap["marks"] == [{"step": 0, "row": row, "layer": "m7777.output"}]


def test_an_incidents_place_comes_from_its_evidence():
    assert views.incident_place(incident(1, stage=1, kind="actv", row="fc.output")) == ("actv", "vp1:fc.output")
    assert views.incident_place(incident(1, kind="scalars")) == ("scalars", "fc")
    assert views.incident_place(incident(1)) is None
    assert views.incident_place(incident(1, kind="actv", row=[])) is None


def test_a_series_keeps_spikes_dips_and_nan():
    norm = np.ones(100_000)
    norm[[12_345, 55_555, 77_777]] = 90, 0.001, nan
    line = views.series(one_layer(norm), "fc.output")["norm"]
    assert len(line["step"]) <= views.MAX_POINTS
    assert line["high"][line["step"].index(12_345)] == 90
    assert line["low"][line["step"].index(55_555)] == 0.001
    assert line["non_finite"] == {"NaN": [77_777], "Inf": [], "-Inf": []}


def test_nothing_to_show():
    assert views.series(one_layer([1]), "other.output") == {}
    assert views.heatmap(views.empty_table("actv"), "norm")["rows"] == []
    assert views.heatmap(one_layer([1]), "norm", steps=(5, 9))["columns"]["count"] == 0
    assert views.step_span([]) is None


def test_kinds_follow_a_training_step_and_leave_histograms_out():
    kinds = ["exp_avg", "histogram_actv", "grad_reduced", "actv"]
    assert views.charted_kinds(kinds) == ["actv", "grad_reduced", "exp_avg"]


@pytest.mark.filterwarnings("error")
@settings(deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 10**18 - 1), st.floats()), min_size=1), st.sampled_from(SCALES))
def test_any_numbers_give_strict_json_of_bounded_size(points, scale):
    steps, norm = zip(*points, strict=True)
    rows = one_layer(norm, step=steps)
    heatmap = views.heatmap(rows, "norm", scale)
    json.dumps([heatmap, views.series(rows, "fc.output")], allow_nan=False)
    assert heatmap["columns"]["count"] <= views.MAX_COLUMNS
    assert all(shade is None or 0 <= shade <= 1 for shade in heatmap["shade"][0])
    assert ("NaN" in heatmap["value"][0]) == bool(np.isnan(norm).any())
