import math
import random
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from records.written_runs import (
    event_values,
    histogram,
    incident,
    put,
    rank_directory,
    scalars,
    snapshot,
    table,
    write_launch,
)
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from typer.testing import CliRunner

from dumps_to_tb import csv2tensorboard_by_step, history, load_run
from dumps_to_tb.cli import csv2tb_app
from monitor.messages import InputError, TrainerMonWarning
from monitor.records import csv_text

HEADER = "vpp_stage,name,step,norm,shape,dtype\n"


def norms(steps, value):
    return [table("grad_reduced", step, ["w"], norm=value) for step in steps]


def points(output, kind="grad_reduced"):
    return scalars(output / "rank0" / kind)["vp0:w/norm"]


def test_tags_and_values_are_msprobes_less_its_placeholders(samples, tmp_path):
    csv2tensorboard_by_step(samples / "monitor-8.2.1" / "monitor_output", output_dirpath=tmp_path)
    references = sorted((samples / "csv2tb-8.2.1" / "rank0").iterdir())
    assert len(references) == 8
    for reference in references:
        theirs = scalars(reference)
        placeholders = {tag for tag, found in theirs.items() if all(math.isnan(value) for _, value in found)}
        assert all(tag.startswith("vp0:.input") or ".input" in tag for tag in placeholders)
        assert scalars(tmp_path / "rank0" / reference.name) == {
            t: v for t, v in theirs.items() if t not in placeholders
        }


def test_every_kind_and_number_of_every_rank_arrives(samples, tmp_path):
    csv2tensorboard_by_step(samples / "monitor-26.2", output_dirpath=str(tmp_path))
    run = load_run(samples / "monitor-26.2")
    for rank in run.ranks:
        assert sorted(path.name for path in (tmp_path / f"rank{rank}").iterdir()) == sorted([*run.kinds, "incidents"])
        for kind in run.kinds:
            written = [value for found in scalars(tmp_path / f"rank{rank}" / kind).values() for _, value in found]
            expected = run.stats(kind, ranks=rank).select_dtypes(float).to_numpy(np.float32)
            assert sorted(written) == sorted(expected.ravel())


def test_non_finite_values_histograms_scalars_and_incidents(tmp_path):
    tables = [row for step, value in enumerate([np.nan, np.inf, -np.inf]) for row in norms([step], value)]
    tables += [histogram("actv", 0, "a", [1, 2, np.nan]), table("scalars", 0, ["loss"], value=2)]
    write_launch(rank_directory(tmp_path), tables, incidents=[incident(1, name="<b>fc</b>")])
    output = csv2tensorboard_by_step(tmp_path)
    np.testing.assert_array_equal(points(output), [(0, np.nan), (1, np.inf), (2, -np.inf)])
    assert scalars(output / "rank0" / "scalars") == {"loss": [(0, 2)]}
    assert [v.histo.num for _, v in event_values(output / "rank0" / "histogram_actv") if v.HasField("histo")] == [2]
    ((step, text),) = event_values(output / "rank0" / "incidents")
    assert step == 1 and b"&lt;b&gt;fc" in text.tensor.string_val[0]


def test_converting_again_duplicates_nothing_and_leaves_all_else(tmp_path):
    directory = write_launch(rank_directory(tmp_path), norms(range(2), 1))
    source = snapshot(directory)
    output = csv2tensorboard_by_step(tmp_path)
    notes = put(output / "rank0" / "grad_reduced", "notes.txt", "mine")
    watching = EventAccumulator(str(notes.parent)).Reload()
    write_launch(rank_directory(tmp_path, stamp="Dec04_00-00-00"), norms([2], 1), started_at=2e9, first_step=2)
    assert csv2tensorboard_by_step(tmp_path) == output
    assert points(output) == [(0, 1), (1, 1), (2, 1)]
    assert notes.exists() and snapshot(directory) == source
    assert watching.Reload().Tensors("vp0:w/norm")[-1].step == 2
    write_launch(rank_directory(tmp_path, stamp="Dec05_00-00-00"), norms([1], 5), started_at=3e9, first_step=1)
    assert points(csv2tensorboard_by_step(tmp_path)) == [(0, 1), (1, 5), (2, 1)]
    assert len(list(notes.parent.iterdir())) == 2


def test_a_failed_conversion_keeps_the_last_good_one(tmp_path):
    directory = write_launch(rank_directory(tmp_path), norms([0], 1))
    output = csv2tensorboard_by_step(tmp_path)
    put(directory, "grad_reduced_1000-1999.csv", HEADER + "0,w,1000,oops,[],f\n")
    with pytest.raises(InputError, match="oops"):
        csv2tensorboard_by_step(tmp_path)
    assert points(output) == [(0, 1)]


@pytest.mark.parametrize("seed", range(3))
def test_steps_rise_and_the_last_row_wins_whatever_the_order_in_the_files(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(csv_text, "BLOCK_BYTES", 64)
    rng, directory, expected = random.Random(seed), rank_directory(tmp_path), {}
    for first, last in [(0, 19), (10, 29), (30, 39)]:
        rows = [(rng.randint(first, last), rng.randint(0, 999)) for _ in range(30)]
        put(directory, f"grad_reduced_{first}-{last}.csv", HEADER + "".join(f"0,w,{s},{v},[],f\n" for s, v in rows))
        expected |= rows
    write_launch(directory, norms([14, 16], -1), launch=1, first_step=14)
    expected = {step: value for step, value in expected.items() if step != 15} | {14: -1, 16: -1}
    assert points(csv2tensorboard_by_step(tmp_path)) == sorted(expected.items())


def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_text, "BLOCK_BYTES", 2**15)
    monkeypatch.setattr(history, "_SPOOL_BYTES", 2**15)
    names, peaks = [f"layer{index}" for index in range(200)], []
    for steps in (20, 20, 200):
        root = tmp_path / str(len(peaks))
        write_launch(rank_directory(root), [table("exp_avg", step, names, norm=0.1) for step in range(steps)])
        tracemalloc.start()
        csv2tensorboard_by_step(root)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


def test_picking_a_run_and_kinds(tmp_path):
    write_launch(rank_directory(tmp_path, stamp="Dec30_00-00-00"), norms([0], 1), run_id="old")
    write_launch(rank_directory(tmp_path, stamp="Jan02_00-00-00"), norms([0], 2), run_id="new", started_at=2e9)
    output = tmp_path / "out"
    with pytest.warns(TrainerMonWarning, match="newest run, new, and leaving out old"):
        assert points(csv2tensorboard_by_step(tmp_path, output_dirpath=output)) == [(0, 2)]
    with pytest.warns(TrainerMonWarning, match="has no actv"):
        csv2tensorboard_by_step(tmp_path, "Dec29_00-00-00", "Jan01_00-00-00", 1, ["actv", "grad_reduced"], output)
    assert points(output) == [(0, 1)]
    result = CliRunner().invoke(csv2tb_app, [str(tmp_path), "-o", str(output), "--run-id", "new"])
    assert (result.exit_code, result.stdout, points(output)) == (0, "", [(0, 2)])


def test_bad_arguments(tmp_path):
    directory = write_launch(rank_directory(tmp_path), norms([0], 1))
    for arguments, message in [
        ({"time_start": "yesterday"}, "not a time stamp"),
        ({"time_start": "Dec04_00-00-00"}, "Its runs began at Dec03_21-34-40"),
        ({"process_num": 0}, "whole number from 1"),
        ({"data_type_list": ["grad_reduce"]}, "Did you mean 'grad_reduced'"),
        ({"output_dirpath": directory}, "part of a run"),
        ({"output_dirpath": put(tmp_path, "file", "")}, "Cannot write to"),
    ]:
        with pytest.raises(InputError, match=message):
            csv2tensorboard_by_step(tmp_path, **arguments)


@pytest.mark.slow
def test_processes_work_from_a_script_with_no_main_guard(tmp_path):
    for rank in range(2):
        write_launch(rank_directory(tmp_path, rank), norms(range(3), rank))
    cut = put(rank_directory(tmp_path, 1), "exp_avg_0-9.csv", HEADER + "0,w,0,1.")
    script = f"""
import pathlib, dumps_to_tb
print("started")
dumps_to_tb.converting.BYTES_PER_PROCESS = 1
dumps_to_tb.csv2tensorboard_by_step(".", process_num=2, output_dirpath="out")
pathlib.Path({str(cut)!r}).write_text("nonsense")
try:
    dumps_to_tb.csv2tensorboard_by_step(".", process_num=2, output_dirpath="other")
except ValueError as error:
    print(error)
"""
    result = subprocess.run(
        [sys.executable, put(tmp_path, "job.py", script)], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("started") == 1 and "expected a header" in result.stdout
    assert "half-written" in result.stderr and "100%" in result.stderr
    assert scalars(tmp_path / "out" / "rank1" / "grad_reduced") == {"vp0:w/norm": [(0, 1), (1, 1), (2, 1)]}
