"""Histograms over the steps. NumPy counts the values that were recorded."""

import numpy as np
import pytest
from records.written_runs import histogram, rank_directory, write_launch

from dumps_to_tb.index.snapshot import ALL
from dumps_to_tb.views.histograms import MAX_COLUMNS, histograms

SAMPLES = {
    "signed": lambda rng, step: rng.normal(0, 1 + step, 500),
    "positive": lambda rng, step: rng.lognormal(step, 1, 500),
    "negative": lambda rng, step: -rng.lognormal(0, 1, 500),
    "wide": lambda rng, step: rng.normal(size=500) * 10.0 ** rng.integers(-30, 30, 500),
    "half zeros": lambda rng, step: rng.normal(size=500).clip(0),
    "with NaN": lambda rng, step: np.r_[rng.normal(size=50), np.nan, np.inf],
}


def of(run, steps=ALL, layer="fc.output"):
    return histograms(run.rows, "actv", layer, 0, steps)


@pytest.mark.parametrize("name", SAMPLES)
def test_counts_equal_numpys_between_the_edges(indexed, name):
    rng = np.random.default_rng(0)
    data = [SAMPLES[name](rng, step).astype(np.float32) for step in range(4)]
    found = of(indexed(*(histogram("actv", 50 * n, "fc.output", values) for n, values in enumerate(data))))
    assert found["step"] == [0, 50, 100, 150] and found["damaged"] == [] and len(found["counts"]) <= 50
    assert np.array(found["counts"]).T.tolist() == [
        np.histogram(values[np.isfinite(values)], found["edges"])[0].tolist() for values in data
    ]
    assert np.sum(found["counts"]) == np.isfinite(data).sum()


def test_one_outlier_survives_when_steps_share_a_column(indexed):
    run = indexed(*(histogram("actv", step, "fc.output", [1, 1, 1e6 if step == 123 else 1]) for step in range(250)))
    found = of(run)
    columns = found["columns"]
    assert columns["count"] <= MAX_COLUMNS and np.sum(found["counts"]) == 750
    assert np.flatnonzero(found["counts"][-1]).tolist() == [123 // columns["width"]]
    assert found["edges"][-2] <= 1e6 < found["edges"][-1] and of(run, (120, 124))["step"] == list(range(120, 125))


@pytest.mark.parametrize(("values", "count"), [([0, 0], 2), ([np.nan], 0), ([3.4e38, -3.4e38, 1e-45], 3)])
def test_degenerate_tensors_have_rising_edges(indexed, values, count):
    found = of(indexed(histogram("actv", 0, "fc.output", values)))
    assert np.sum(found["counts"]) == count and len(found["edges"]) == len(found["counts"]) + 1
    assert (np.diff(found["edges"]) > 0).all() and not any(value > found["edges"][-1] for value in values)


def test_a_damaged_histogram_is_named_and_hides_no_other(indexed_at, tmp_path):
    tables = [histogram("actv", step, "fc.output", [1] * (step + 1)) for step in range(3)]
    path = write_launch(rank_directory(tmp_path), tables) / "histogram_actv_0-999.csv"
    path.write_text(path.read_text().replace(":2]", ":]"))
    run = indexed_at(tmp_path)
    assert (of(run)["damaged"], of(run)["step"], np.sum(of(run)["counts"])) == ([1], [0, 2], 4)
    assert of(run, (1, 1))["counts"] == [[]] and of(run, layer="other") is None
    assert of(run, (7, 9))["step"] == [2]  # the last sample still holds
