import json
from math import inf, nan

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.indexed import heatmap_of, rows_of

from dumps_to_tb.index.snapshot import ALL
from dumps_to_tb.layers import charted_kinds, incident_place
from dumps_to_tb.views import lines
from dumps_to_tb.views.folding import MAX_ROWS
from dumps_to_tb.views.heatmap import MAX_COLUMNS
from monitor.records.incidents import Incident

SCALES = ("relative", "log", "raw")


def one_layer(norm, **columns):
    return rows_of(["fc.output"] * len(norm), **{"step": np.arange(len(norm)), "norm": norm} | columns)


def series(run, layer, kind="actv"):
    return lines.series(run.rows.table(kind, layer, 0), ALL)


def layers(heatmap):
    return [row["layer"] for row in heatmap["rows"]]


def incident(step, stage=0, **evidence):
    return Incident("non_finite", "error", step, step, 0, "forward", "fc", "", evidence, vpp_stage=stage)


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize(("odd", "shown"), [(50.0, 50.0), (0.01, 0.01), (0.0, 0.0), (nan, "NaN"), (inf, "Inf")])
def test_one_odd_micro_step_survives_downsampling(indexed, scale, odd, shown):
    norm = np.random.default_rng(0).uniform(0.9, 1.1, 40_000)
    norm[4 * 6543 + 2] = odd
    run = indexed(one_layer(norm, step=np.arange(40_000) // 4, micro_step=np.arange(40_000) % 4))
    heatmap = heatmap_of(run, "norm", scale)
    columns = heatmap["columns"]
    column = (6543 - columns["start"]) // columns["width"]
    assert columns["count"] <= MAX_COLUMNS
    assert (heatmap["value"][0][column], heatmap["step"][0][column]) == (shown, 6543)


def test_a_zero_does_not_hide_a_spike_in_its_cell(indexed):
    run = indexed(one_layer([1, 1, 1, 0, 100], step=[0, 1, 2, 3, 3], call=[0, 0, 0, 0, 1]))
    assert heatmap_of(run, "norm", "log")["value"] == [[1, 1, 1, 100]]


def test_nan_hides_inf_which_hides_a_number(indexed):
    run = indexed(one_layer([1e30, inf, nan, 1e30, inf], step=[0, 0, 0, 1, 1], call=[0, 1, 2, 0, 1]))
    assert heatmap_of(run, "norm")["value"] == [["NaN", "Inf"]]


def test_missing_is_not_nan(indexed):
    run = indexed(one_layer([1, nan, 2], missing={"norm": [False, True, False]}, step=[0, 1, 3]))
    assert heatmap_of(run, "norm")["value"] == [[1, None, None, 2]]
    line = series(run, "fc.output")["norm"]
    assert (line["step"], line["non_finite"]["NaN"]) == ([0, 3], [])


def test_a_mask_is_told_from_an_overflow(indexed):
    run = indexed(one_layer([inf, inf], min=[-inf, 0], max=[0, inf], mean=[-inf, inf], nans=0, infs=3))
    assert heatmap_of(run, "norm")["value"] == [["-Inf", "Inf"]]
    assert heatmap_of(run, "max")["value"] == [[0, "Inf"]]
    assert heatmap_of(run, "infs")["value"] == [[3, 3]]
    assert heatmap_of(indexed(one_layer([inf], nans=0)), "norm")["value"] == [["Inf"]]


def test_a_tensor_with_nan_shows_as_nan_in_a_finite_statistic(indexed):
    run = indexed(one_layer([1, nan], zeros=[0.5, 0], nans=[0, 7]))
    assert heatmap_of(run, "zeros")["value"] == [[0.5, "NaN"]]


@pytest.mark.parametrize(
    ("scale", "shades", "limits"),
    [
        ("raw", [[0, 0.009, 0.099], [0.099, 0.099, 1]], [1, 1000]),
        ("log", [[0, 0.333, 0.667], [0.667, 0.667, 1]], [1, 1000]),
        ("relative", [[0, 0.5, 1], [0.5, 0.5, 1]], [0.1, 10]),
    ],
)
def test_scales(indexed, scale, shades, limits):
    run = indexed(rows_of(["a", "b"] * 3, step=[0, 0, 1, 1, 2, 2], norm=[1, 100, 10, 100, 100, 1000]))
    heatmap = heatmap_of(run, "norm", scale)
    assert (heatmap["shade"], heatmap["limits"]) == (shades, limits)


def test_zooming_gives_single_steps_and_keeps_the_median_of_the_whole_run(indexed):
    run = indexed(one_layer([1.0] * 990 + [10.0] * 10))
    heatmap = heatmap_of(run, "norm", steps=(995, 998))
    assert heatmap["columns"] == {"start": 995, "width": 1, "count": 4}
    assert heatmap["shade"] == [[1, 1, 1, 1]]


def test_a_long_fault_is_measured_against_the_steps_before_its_incident(indexed):
    run = indexed(one_layer([1.0] * 10 + [10.0] * 30))
    assert heatmap_of(run, incidents=[incident(10)])["shade"] == [[0.5] * 10 + [1] * 30]
    assert heatmap_of(run, incidents=[incident(2)])["shade"] == [[0] * 10 + [0.5] * 30]


def test_a_zoom_between_two_samples_shows_the_earlier(indexed):
    run = indexed(rows_of(["fc"] * 3, "linear_hook", step=[0, 50, 100], sr=[1, 2, 3]))
    heatmap = heatmap_of(run, "sr", steps=(60, 85))
    assert (heatmap["value"], heatmap["step"], heatmap["is_sampled"]) == ([[2]], [[50]], True)


def test_the_root_is_found_by_the_name_that_the_page_gives_it(indexed):
    run = indexed(rows_of([".input", "fc.input"] * 2, vpp_stage=[0, 0, 1, 1], norm=1))
    assert layers(heatmap_of(run, search="(model) input")) == [".input", "vp1:.input"]
    assert layers(heatmap_of(run, search="vp1:(model).input")) == ["vp1:.input"]


def test_what_is_recorded_every_50_steps_has_no_holes(indexed):
    heatmap = heatmap_of(indexed(one_layer([1, 2, 3], step=[100, 150, 200])), "norm")
    assert heatmap["columns"] == {"start": 100, "width": 50, "count": 3}


def test_a_sampled_kind_holds_its_record_until_the_next(indexed):
    run = indexed(rows_of(["attn"] * 4, "attention_hook", step=[0, 3, 5, 6], entropy=[1, 2, 3, nan]))
    heatmap = heatmap_of(run, "entropy")
    assert (heatmap["value"], heatmap["step"]) == ([[1, 1, 1, 2, 2, 3, "NaN"]], [[0, 0, 0, 3, 3, 5, 6]])
    assert heatmap_of(indexed(one_layer([1])), "entropy", kind="attention_hook")["value"] == []


FORWARD = [".input", "z.input_0", "z.input_1", "z.fc.input", "z.fc.output", "z.output", "a.output", ".output"]
ORDER = [(0, ""), (0, "z"), (0, "z.fc"), (0, "a")]


@pytest.mark.parametrize("kind", ["actv", "actv_grad"])
def test_activations_come_in_forward_order(indexed, kind):
    assert layers(heatmap_of(indexed(rows_of(sorted(FORWARD), kind, norm=1), execution_order=ORDER))) == FORWARD


def test_forward_order_without_a_description(indexed):
    as_msprobe_writes = [*FORWARD[3:5], *FORWARD[1:3], *FORWARD[5:7], ".input", ".output"]
    run = indexed(rows_of(as_msprobe_writes, norm=1), rows_of(sorted(FORWARD), "actv_grad", norm=1))
    assert layers(heatmap_of(run, kind="actv")) == layers(heatmap_of(run, kind="actv_grad")) == FORWARD
    assert layers(heatmap_of(indexed(rows_of(FORWARD[::-1], "actv_grad", norm=1)), "norm")) == FORWARD


@pytest.mark.parametrize("keys", [{}, {"micro_step": 0}])
def test_gradients_of_micro_steps_were_recorded_backwards(indexed, keys):
    names = ["z.weight", "z.bias", "a.weight"]
    assert layers(heatmap_of(indexed(rows_of(names[:: -1 if keys else 1], "grad_unreduced", norm=1, **keys)))) == names


def test_a_parameter_of_a_module_that_is_never_called_stays_with_its_neighbour(indexed):
    rows = rows_of(["a.weight", "z.fc.weight", "z.unused.weight"], "grad_reduced", norm=1)
    assert layers(heatmap_of(indexed(rows, execution_order=ORDER))) == ["z.fc.weight", "z.unused.weight", "a.weight"]


def test_stages_and_heads_are_layers_of_their_own(indexed):
    run = indexed(rows_of(["attn"] * 3, "attention_head", vpp_stage=[0, 0, 1], head=[0, 1, 0], entropy=[1, 2, 3]))
    assert layers(heatmap_of(run, "entropy")) == ["attn:head0", "attn:head1", "vp1:attn:head0"]
    assert series(run, "vp1:attn:head0", "attention_head")["entropy"]["high"] == [3]


def test_search_takes_plain_words_in_any_order(indexed):
    run = indexed(rows_of(["h.0.MLP.output", "h.0.mlp.input", "h.0.attn.output"], norm=1))
    assert layers(heatmap_of(run, "norm", search="output mlp")) == ["h.0.MLP.output"]
    nothing = heatmap_of(run, "norm", search=".*(")
    assert (nothing["rows"], nothing["matched"], nothing["total"]) == ([], 0, 3)


def test_folded_rows_are_named_after_their_oddest_layer(indexed):
    norm = np.ones(15_000)
    norm[7777] = nan
    run = indexed(rows_of([f"m{index}.output" for index in range(15_000)], norm=norm))
    heatmap = heatmap_of(run, "norm", incidents=[incident(0, kind="actv", row="m7777.output")])
    row = heatmap["value"].index(["NaN"])
    assert len(heatmap["rows"]) <= MAX_ROWS
    assert sum(1 + each["folded"] for each in heatmap["rows"]) == 15_000
    assert heatmap["rows"][row]["layer"] == "m7777.output"
    assert heatmap["marks"] == [{"step": 0, "row": row, "layer": "m7777.output"}]


def test_an_incidents_place_comes_from_its_evidence():
    assert incident_place(incident(1, stage=1, kind="actv", row="fc.output")) == ("actv", "vp1:fc.output")
    assert incident_place(incident(1, kind="scalars")) == ("scalars", "fc")
    assert incident_place(incident(1)) is None
    assert incident_place(incident(1, kind="actv", row=[])) is None


def test_a_series_keeps_spikes_dips_and_nan(indexed):
    norm = np.ones(100_000)
    norm[[12_345, 55_555, 77_777]] = 90, 0.001, nan
    line = series(indexed(one_layer(norm)), "fc.output")["norm"]
    assert len(line["step"]) <= lines.MAX_POINTS
    assert line["high"][line["step"].index(12_345)] == 90
    assert line["low"][line["step"].index(55_555)] == 0.001
    assert line["non_finite"] == {"NaN": [77_777], "Inf": [], "-Inf": []}


def test_nothing_to_show(indexed):
    assert series(indexed(one_layer([1])), "other.output") == {}
    assert heatmap_of(indexed(), kind="actv")["rows"] == []
    assert heatmap_of(indexed(one_layer([1])), "norm", steps=(5, 9))["columns"]["count"] == 0
    assert indexed().rows.steps == {}


def test_kinds_follow_a_training_step_and_leave_histograms_out():
    kinds = ["exp_avg", "histogram_actv", "grad_reduced", "actv"]
    assert charted_kinds(kinds) == ["actv", "grad_reduced", "exp_avg"]


@pytest.mark.filterwarnings("error")
@settings(deadline=None, max_examples=40, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 2**53 - 1), st.floats()), min_size=1), st.sampled_from(SCALES))
def test_any_numbers_give_strict_json_of_bounded_size(indexed, points, scale):
    steps, norm = zip(*points, strict=True)
    run = indexed(one_layer(norm, step=steps, call=np.arange(len(steps))))
    heatmap = heatmap_of(run, "norm", scale)
    json.dumps([heatmap, series(run, "fc.output")], allow_nan=False)
    assert heatmap["columns"]["count"] <= MAX_COLUMNS
    assert all(shade is None or 0 <= shade <= 1 for shade in heatmap["shade"][0])
    assert ("NaN" in heatmap["value"][0]) == bool(np.isnan(norm).any())
