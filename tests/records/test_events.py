import warnings

import numpy as np
import pandas as pd
import pytest
from records.written_runs import event_values, histogram, put, rank_directory, scalars, table, write_launch
from tensorboard import data_compat
from tensorboard.plugins.distribution.compressor import compress_histogram
from tensorboard.util import tensor_util

from dumps_to_tb import load_run
from monitor.messages import InputError

RNG = np.random.default_rng(0)
TENSORS = {
    "normal": RNG.normal(size=999),
    "zeros": np.zeros(7),
    "ones": np.ones(7),
    "negative constant": np.full(7, -0.3),
    "relu": np.maximum(RNG.normal(size=99), 0),
    "zero on top": np.minimum(RNG.normal(size=99), 0),
    "signs": [-1, -1, 0, 0, 0, 1],
    "max on an edge": [0.99, 0.995, 1.0, 1.0],
    "every scale": [0, *(10.0 ** np.arange(-35, 38)), -3e38, np.nan, np.inf],
}


def drawn_total(buckets, low, high, count=30):
    """What the Histograms tab draws: it shares each bucket among 30 equal bins, by overlap."""
    width, total, index = (high - low) / count, 0.0, 0
    for left in (low + step * width for step in range(count)):
        right = left + width
        while index < len(buckets):
            start, end, number = buckets[index]
            if end > start:
                total += max(min(end, right) - max(start, left), 0) / (end - start) * number
            elif left <= start and (end <= right if right >= high else end < right):
                total += number
            if end > right:
                break
            index += 1
    return total


@pytest.mark.parametrize("name", TENSORS)
def test_tensorboard_keeps_every_count_of_a_histogram(tmp_path, name):
    data = np.float32(TENSORS[name])
    finite = data[np.isfinite(data)]
    directory = write_launch(rank_directory(tmp_path), [histogram("actv", 0, "a", data)], events=True)
    (value,) = (value for _, value in event_values(directory) if value.HasField("histo"))
    buckets = tensor_util.make_ndarray(data_compat.migrate_value(value).tensor).astype(np.float64)
    assert buckets[:, 2].sum() == len(finite)
    assert (buckets[:, 1] > buckets[:, 0]).all()
    assert drawn_total(buckets, buckets.min(0)[0], buckets.max(0)[1]) == pytest.approx(len(finite), rel=1e-6)
    quantiles = [value for _, value in compress_histogram(buckets)]
    assert [quantiles[0], quantiles[-1]] == pytest.approx([finite.min(), finite.max()], rel=1e-6, abs=1e-8)


def test_scalars_keep_their_tags_and_only_missing_ones_are_left_out(tmp_path):
    rows = table(
        "attention_head",
        3,
        ["a", "a", "b"],
        keys={"micro_step": 1, "call": [0, 1, 0], "head": 2, "vpp_stage": 1},
        entropy=[1e300, -np.inf, 0.0],
        missing={"entropy": [0, 0, 1]},
    )
    directory = write_launch(rank_directory(tmp_path), [rows], events=True)
    assert scalars(directory / "attention_head") == {
        "vp1:a.attention:micro1:head2/entropy": [(3, np.finfo(np.float32).max)],
        "vp1:a.attention:micro1:call1:head2/entropy": [(3, -np.inf)],
    }


def test_a_run_of_event_files_reads_like_one_of_csv(tmp_path):
    names = ["a/b.output", "é:1.input", "a/b.output"]
    tables = [histogram("actv", 0, name, data) for name, data in {**TENSORS, "no finite value": [np.nan]}.items()]
    for step in range(3):
        keys = {"call": [0, 0, 1], "micro_step": 1}
        tables += [
            table("actv", step, names, keys=keys, norm=[step, np.nan, np.inf], min=0.5, missing={"min": [1, 0, 0]}),
            table("linear_hook", step, ["fc"], sr=1.5, kernel_norm=2),
            table("scalars", step, ["loss", "lr/1", "loss"], value=[9, 0.25, step]),
        ]
    write_launch(rank_directory(tmp_path / "csv"), tables)
    write_launch(rank_directory(tmp_path / "events"), tables, events=True)
    ours, theirs = load_run(tmp_path / "events"), load_run(tmp_path / "csv")
    assert ours.kinds == theirs.kinds
    for kind in ("actv", "linear_hook", "scalars"):
        frames = [run.stats(kind).drop(columns=["shape", "dtype"], errors="ignore") for run in (ours, theirs)]
        pd.testing.assert_frame_equal(*(f.sort_values(["step", "name"], ignore_index=True) for f in frames))
    pd.testing.assert_frame_equal(ours.histograms("actv"), theirs.histograms("actv"))


def test_an_event_file_cut_at_any_byte_gives_whole_steps(tmp_path):
    tables = [table("scalars", step, ["loss"], value=step) for step in range(2)]
    (path,) = write_launch(rank_directory(tmp_path), tables, events=True).glob("events.*")
    content, counts = path.read_bytes(), []
    for size in range(len(content) + 1):
        put(path.parent, path.name, content[:size] + b"\0" * (size % 2 * 50))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            run = load_run(tmp_path)
            values = run.stats("scalars")["value"].tolist() if run.kinds else []
        assert values == [0, 1][: len(values)]
        counts.append(len(values))
    assert counts == sorted(counts) and counts[-1] == 2
    put(path.parent, path.name, content[:60] + bytes([content[60] ^ 1]) + content[61:])
    with pytest.raises(InputError, match="checksum"):
        load_run(tmp_path).stats("scalars")
