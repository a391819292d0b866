"""The Parquet cache of a run. `load_run`, which shares only the slow readers with it, says what it must hold."""

import os
import shutil
import sys
import threading
import time
from contextlib import closing
from contextvars import Context
from math import inf, nan

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from records.written_runs import histogram, incident, put, rank_directory, snapshot, table, write_launch
from support.indexed import rows_of

from dumps_to_tb import load_run
from dumps_to_tb.cache import VARIABLE
from dumps_to_tb.database import columns
from dumps_to_tb.discovery import find_runs
from dumps_to_tb.index import bulk, ingest, judge, writer
from dumps_to_tb.index.followed import FollowedRun
from dumps_to_tb.index.segments import STATES
from dumps_to_tb.layers import charted_kinds, label
from dumps_to_tb.progress import listener
from monitor.diagnosis.tensor_rows import TensorRows
from monitor.messages import InputError
from monitor.records.kinds import TENSOR_OPS

pytestmark = pytest.mark.filterwarnings("error")

HEADER = "vpp_stage,name,step,norm,launch\n"
MSPROBE = "vpp_stage,name,step,norm,shape,dtype\n"
KEYS = ["rank", "layer", "step", "micro_step", "call"]


class Viewer:
    """Follows the run under `root`, as one TensorBoard process does."""

    def __init__(self, root):
        self.root, self.followed = root, None

    def look(self):
        (files,) = find_runs(self.root)
        self.followed = self.followed or FollowedRun(files)
        return self.followed.look(files)

    def norms(self, kind="grad_reduced"):
        return self.look().rows.table(kind, "w", 0).values.get("norm", np.empty(0)).tolist()

    def restart(self):
        if self.followed:
            self.followed.close()
        self.followed = None


@pytest.fixture
def root(tmp_path):
    return tmp_path / "lr=0.1 [it's*]"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv(VARIABLE, str(path := tmp_path / "rank=7 [it's a cache?]"))
    return path


@pytest.fixture
def viewer(root, cache):
    yield (viewer := Viewer(root))
    viewer.restart()


@pytest.fixture
def read_bytes(monkeypatch):
    """Of each piece of a file that is given to a reader."""
    sizes, read = [], ingest._read_batch
    monkeypatch.setattr(ingest, "_read_batch", lambda at, tails: sizes.extend(t.size for t in tails) or read(at, tails))
    return sizes


def norms(steps, value, kind="grad_reduced"):
    return [table(kind, step, ["w"], norm=value) for step in steps]


def append(path, text):
    with path.open("a") as file:
        file.write(text)


def assert_as_loaded(state, root):
    run, rows = load_run(root), state.rows
    assert sorted(rows.kinds) == run.kinds and rows.problems == []
    for kind in charted_kinds(rows.kinds):
        expected, ops = run.stats(kind), rows.ops(kind)
        assert set(ops) == set(expected) - {*KEYS, "name", "vpp_stage", "head", "shape", "dtype"}
        heads = expected.get("head", [-1] * len(expected))
        expected["layer"] = list(map(label, expected["vpp_stage"], expected["name"], heads))
        expected = expected.assign(**{key: expected.get(key, pd.Series(0, expected.index)).clip(0) for key in KEYS[3:]})
        found = columns(f"SELECT * FROM {rows.rows(kind, ops)}")
        values = {op: np.ma.filled(found[f"value{number}"], nan) for number, op in enumerate(ops)}
        found = pd.DataFrame({key: found[key] for key in KEYS} | values)
        found, expected = (one[KEYS + ops].sort_values(KEYS, ignore_index=True) for one in (found, expected))
        pd.testing.assert_frame_equal(found, expected, check_dtype=False, check_exact=True, obj=kind)
    assert state.judge.verdict(None)[0].incidents == run.incidents


@pytest.mark.parametrize("folder", ["monitor-8.2.1", "monitor-26.2"])
def test_msprobes_samples_are_as_loaded(samples, cache, indexed_at, folder):
    assert_as_loaded(indexed_at(samples / folder), samples / folder)


@pytest.mark.parametrize("events", [False, True])
def test_every_sort_of_row_is_as_loaded(viewer, root, events):
    rng = np.random.default_rng(0)
    names = ["fc.output", "a,b", 'say "x"', "=1+1", "'quoted", "层.weight", "nan", "NULL", " spaced ", "back\\slash"]
    for rank in range(3):
        tables = []
        for step in range(5):
            values = {op: rng.choice([0.1, -3e30, 0, inf, -inf, nan], len(names)) for op in TENSOR_OPS[:4]}
            gone = {"min": rng.random(len(names)) < 0.3}
            tables += [
                table("actv", step, names, keys={"vpp_stage": rank, "micro_step": micro}, missing=gone, **values)
                for micro in range(2)
            ]
            tables += [
                table("attention_head", step, ["attn"] * 2, keys={"head": [0, 1]}, entropy=rng.random(2)),
                table("exp_avg", step, ["two\nlines", "w"][rank % 2 :], norm=1, **({"max": 2} if step > 2 else {})),
                table("scalars", step, ["loss"], value=rng.random()),
                histogram("actv", step, "fc.output", rng.normal(size=50)),
            ]
        write_launch(rank_directory(root, rank), tables, events=events, steps_per_file=2)
    assert_as_loaded(viewer.look(), root)


@pytest.mark.parametrize("appended", [False, True])
@pytest.mark.parametrize("events", [False, True])
def test_a_later_launch_supersedes_the_steps_that_it_ran_again(viewer, root, appended, events):
    found = [incident(1, last_step=3), incident(4), incident(6)]
    first = write_launch(rank_directory(root), norms(range(7), 1), incidents=found, events=events)
    write_launch(rank_directory(root, 1), norms(range(7), 5), events=events)
    assert viewer.norms() == [1] * 7
    second = first if appended else rank_directory(root, stamp="Jan01_00-00-00")
    later = {"launch_id": "second", "started_at": time.time(), "first_step": 2, "launch": int(appended)}
    write_launch(second, norms([3], 2) + norms([4], 2, "exp_avg"), events=events, **later)
    assert viewer.norms() == [1, 1, 2, 1, 1]
    assert_as_loaded(viewer.look(), root)


@pytest.mark.parametrize("events", [False, True])
def test_two_runs_that_share_a_directory_keep_their_own_rows(root, cache, events):
    directory = write_launch(rank_directory(root), norms(range(5), 1) + norms([0], 1, "exp_avg"), events=events)
    write_launch(directory, norms(range(2), 2), events=events, run_id="other", launch=1, started_at=time.time())
    for files in find_runs(root):
        with closing(FollowedRun(files)) as followed:
            rows, run = followed.look(files).rows, load_run(root, run_id=files.run_id)
            expected = run.stats("grad_reduced")
            assert rows.table("grad_reduced", "w", 0).values["norm"].tolist() == expected["norm"].tolist()
            assert rows.steps == {0: (0, len(expected) - 1)}
            assert set(rows.kinds) == {"grad_reduced", *["exp_avg"] * (files.run_id == "run")}


@pytest.mark.parametrize("chunk", [60, 150, 2**24])
@pytest.mark.parametrize(
    "odd",
    [
        "",
        "\n",
        "0,x,3.0,1,0\n",
        '0,"x\ny",3,1,0\n',
        "0,x,3,,0\r\n",
        "0,'w,99,9,0\n0,'=x,3,1e-320,0\n",
        "0,x,3,1,0\r0,y,3,2,0\n\n",
        "0,x,3,\N{MINUS SIGN}1,0\n",
        HEADER,
    ],
)
def test_an_unusual_line_in_any_chunk_keeps_every_row_with_its_rank(viewer, root, monkeypatch, chunk, odd):
    monkeypatch.setattr(bulk, "_CHUNK_BYTES", chunk)
    for rank in range(4):
        lines = [f"0,w,{step},{rank}.{step},0\n" for step in range(9)]
        lines.insert(6, odd if rank == 1 else "")
        put(write_launch(rank_directory(root, rank), []), "grad_reduced_0-99.csv", HEADER + "".join(lines))
    assert_as_loaded(viewer.look(), root)


@pytest.mark.parametrize("bad", ["0,w,-1,1,0", "0,w,1.5,1,0", "0,w,,1,0", f"0,w,{2**53},1,0", "0,w,1,1", "0,w,1,1,0,7"])
def test_damage_is_reported_as_load_run_reports_it(viewer, root, monkeypatch, bad):
    monkeypatch.setattr(bulk, "_CHUNK_BYTES", 50)
    good = "".join(f"0,w,{step},1,0\n" for step in range(20))
    put(write_launch(rank_directory(root), []), "grad_reduced_0-99.csv", f"{HEADER}{good}{bad}\n")
    with pytest.raises(InputError, match="line 22") as raised:
        load_run(root).stats("grad_reduced")
    assert viewer.look().rows.problems == [str(raised.value)] and len(viewer.norms()) >= 15


def test_a_cut_last_line_is_reported_once_no_job_can_be_writing_it(viewer, root, monkeypatch):
    path = rank_directory(root) / "grad_reduced_0-9.csv"
    append(path, HEADER + "0,w,0,1,0\n0,w,1,2.")
    assert viewer.look().rows.problems == []
    monkeypatch.setattr(ingest, "_RETRY_SECONDS", 0)
    (problem,) = viewer.look().rows.problems
    assert "line 3: left out the last line" in problem and viewer.norms() == [1]
    append(path, "5,0\n")
    assert viewer.norms() == [1, 2.5] and viewer.look().rows.problems == []


def test_progress_is_told_in_bytes_read(viewer, root, monkeypatch):
    paths = [put(rank_directory(root), f"{kind}_0-9.csv", HEADER + "0,w,0,1,0\n") for kind in ("update", "exp_avg")]
    size = paths[0].stat().st_size
    told, turns, read = [], threading.Semaphore(0), ingest._read_batch
    monkeypatch.setattr(ingest, "usable_cores", lambda: 1)
    monkeypatch.setattr(ingest, "_read_batch", lambda *given: turns.acquire() and read(*given))

    def hear(progress):
        """Each file is read only after the progress before it was told."""
        if progress not in told:
            told.append(progress)
            turns.release()

    context = Context()
    context.run(listener.set, hear)
    context.run(viewer.look)
    assert told[:2] == [("Reading the run", 0, 2 * size), ("Reading the run", size, 2 * size)]


def test_of_a_row_that_msprobe_wrote_twice_the_last_counts(viewer, root):
    def lines(*points):
        return "".join(f"0,w,{step},{value},[2],torch.float32\n" for step, value in points)

    path = put(rank_directory(root), "grad_reduced_0-9.csv", MSPROBE + lines((0, 1), (1, 1), (2, 1), (1, 2)))
    assert viewer.norms() == [1, 2, 1]
    append(path, lines((2, 3), (3, 3)))
    assert viewer.norms() == [1, 2, 3, 3]
    assert_as_loaded(viewer.look(), root)


def test_of_a_scalar_that_was_logged_twice_the_last_counts(viewer, root):
    directory = write_launch(rank_directory(root), [table("scalars", 0, ["loss"], value=v) for v in (1, 2)])
    assert_as_loaded(viewer.look(), root)
    append(directory / "scalars_0-999.csv", "0,loss,0,3,0\n0,loss,1,4,0\n")
    assert_as_loaded(viewer.look(), root)


def test_a_file_that_a_spreadsheet_saved_is_as_loaded(viewer, root):
    directory = rank_directory(root)
    put(directory, "grad_reduced_0-9.csv", "\ufeffStep;Name;Norm\r\n0;w;1,5\r\n1;w;\r\n2;w;inf")
    put(directory, "exp_avg_0-9.csv", (HEADER + "0,w,0,2.5,0\n").encode("utf-16"))
    put(directory, "update_0-9.csv", (HEADER + "0,w,0,2.5,0\n\n0,w,1,3,0\n" + HEADER).replace("\n", "\r\n"))
    for _ in range(2):
        assert_as_loaded(viewer.look(), root)
        viewer.restart()


def test_a_growing_file_never_shows_a_cut_number_and_no_row_twice(viewer, root):
    path = rank_directory(root) / "grad_reduced_0-99.csv"
    for char in HEADER + "".join(f"0,w,{step},{step}.25,0\n" for step in range(12)):
        append(path, char)
        found = viewer.norms()
        assert found == [step + 0.25 for step in range(len(found))]
    assert len(found) == 12 and viewer.look().rows.problems == []


def test_new_steps_cost_only_their_own_reading(viewer, root, read_bytes):
    directory = write_launch(rank_directory(root), norms(range(3), 1, "exp_avg"))
    path = put(directory, "grad_reduced_0-99.csv", HEADER + "0,w,0,0,0\n")
    before = viewer.look()
    read_bytes.clear()
    assert viewer.look().rows is before.rows and viewer.look().revision == before.revision
    lines = [f"0,w,{step},{step},0\n" for step in range(1, 30)]
    for line in lines:
        append(path, line)
        assert viewer.look().revision != before.revision
    assert read_bytes == list(map(len, lines)) and viewer.norms() == list(range(30))
    assert before.rows.table("grad_reduced", "w", 0).values["norm"].tolist() == [0]


def test_a_file_that_is_damaged_repaired_rewritten_or_deleted(viewer, root):
    directory = write_launch(rank_directory(root), norms([0], 5, "exp_avg"))
    path = put(directory, "grad_reduced_0-9.csv", HEADER + "0,w,0,oops,0\n")
    put(directory, "incidents.json", "[")
    assert viewer.norms() == [] and viewer.norms("exp_avg") == [5]
    state = viewer.look()
    verdict, unjudged, _ = state.judge.verdict(None)
    assert verdict.incidents == [] and "'oops'" in state.rows.problems[0] and "incidents.json" in unjudged[0]
    (directory / "incidents.json").unlink()
    path.write_text(HEADER + "0,w,0,1,0\n")
    assert viewer.norms() == [1] and viewer.look().rows.problems == viewer.look().judge.verdict(None)[1] == []
    path.write_text(HEADER + "0,w,0,2,0\n0,w,1,3,0\n")
    assert viewer.norms() == [2, 3]
    path.unlink()
    assert viewer.norms() == [] and viewer.look().rows.kinds == ["exp_avg"]


def test_a_file_that_is_replaced_between_the_look_and_the_reading(viewer, root, monkeypatch):
    path = put(write_launch(rank_directory(root), []), "grad_reduced_0-9.csv", HEADER + "0,w,1,1,0\n")
    assert viewer.norms() == [1]
    put(path.parent, path.name, HEADER + "0,w,1,1,0\n0,w,2,2,0\n")

    def replace_and_read(*arguments):
        put(path.parent, path.name, HEADER + "0,w,0,0.25,0\n0,w,1,1,0\n0,w,2,2,0\n")
        bulk.read_in_bulk(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(ingest, "read_in_bulk", replace_and_read)
        assert viewer.look().rows.problems == []
    assert viewer.norms() == [0.25, 1, 2]


def test_one_ranks_damaged_file_hides_no_other(viewer, root):
    for rank in range(5):
        directory = write_launch(rank_directory(root, rank), [])
        put(directory, "grad_reduced_0-9.csv", HEADER + f"0,w,0,{'oops' if rank == 3 else rank},0\n")
    rows = viewer.look().rows
    (problem,) = rows.problems
    assert sorted(rows.steps) == [0, 1, 2, 4] and "rank3" in problem and "line 2" in problem
    shutil.rmtree(rank_directory(root, 3))
    shutil.rmtree(rank_directory(root, 1))
    assert_as_loaded(viewer.look(), root)


def test_the_cache_is_reused_after_a_restart_and_the_run_is_left_alone(viewer, root, cache, read_bytes):
    directory = write_launch(rank_directory(root), norms(range(3), 1))
    before = snapshot(root)
    revision = viewer.look().revision
    viewer.restart()
    read_bytes.clear()
    assert viewer.norms() == [1] * 3 and read_bytes == [] and viewer.look().revision == revision
    assert snapshot(root) == before and list(cache.glob("*/*.parquet"))
    viewer.restart()
    append(directory / "grad_reduced_0-999.csv", line := "0,w,3,2,[2],torch.float32,0\n")
    assert viewer.norms() == [1, 1, 1, 2] and read_bytes == [len(line)]


def scribbled(path):
    put(path.parent, path.name, b"?" * path.stat().st_size)


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(
    ("pattern", "harm"),
    [
        ("*", shutil.rmtree),
        ("*/*.parquet", os.unlink),
        ("*/*.parquet", lambda path: os.truncate(path, 10)),
        ("*/*.parquet", scribbled),
        ("*/*.json", scribbled),
    ],
)
def test_a_cleared_or_damaged_cache_is_made_again(viewer, root, cache, restart, pattern, harm):
    write_launch(rank_directory(root), norms(range(3), 1))
    viewer.look()
    if restart:
        viewer.restart()
    for path in list(cache.glob(pattern)):
        harm(path)
    assert_as_loaded(viewer.look(), root)


def test_a_cache_that_is_unwritable_or_in_use_gives_way_to_a_temporary_one(viewer, root, cache):
    write_launch(rank_directory(root), norms(range(3), 1))
    cache.write_text("Not a directory, which stops root too.")
    assert viewer.norms() == [1] * 3
    viewer.restart()
    cache.unlink()
    viewer.look()
    before, second = snapshot(cache), Viewer(root)
    assert second.norms() == [1] * 3
    second.restart()
    assert snapshot(cache) == before


def test_a_full_disk_is_reported_and_loses_nothing(viewer, root, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    path = put(rank_directory(root), "grad_reduced_0-9.csv", HEADER + "0,w,0,1,0\n")
    viewer.look()
    append(path, "0,w,1,2,0\n")
    with monkeypatch.context() as patch, pytest.raises(InputError, match=f"No space left.*{VARIABLE}"):
        patch.setattr(writer.ParquetWriter, "write_table", full)
        viewer.look()
    assert viewer.norms() == [1, 2]


def test_small_segments_are_merged_and_then_deleted(viewer, root, cache, monkeypatch):
    monkeypatch.setattr(ingest, "_GRACE_SECONDS", 0)
    monkeypatch.setattr(ingest, "_SAVE_SECONDS", 0)
    path = put(rank_directory(root), "grad_reduced_0-99.csv", HEADER)
    for step in range(40):
        append(path, f"0,w,{step},{step},0\n")
        viewer.look()
    assert viewer.norms() == list(range(40)) and len(list(cache.glob("*/*.parquet"))) < 16


def test_what_was_replaced_does_not_outlive_a_restart(viewer, root, cache):
    for value in range(1, 4):
        put(rank_directory(root), "grad_reduced_0-9.csv", HEADER + f"0,w,0,{10**value},0\n")
        assert viewer.norms() == [10**value]
    viewer.restart()
    viewer.look()
    assert len(list(cache.glob("*/*.parquet"))) == 1


def test_a_cache_that_nobody_opened_for_weeks_is_deleted(viewer, root, cache):
    write_launch(rank_directory(root), [])
    old, recent, foreign = cache / f"{'0' * 24}.index", cache / f"{'1' * 24}.index", cache / "notes.index"
    for directory in (old, recent, foreign):
        directory.mkdir(parents=True)
    for directory in (old, foreign):
        os.utime(directory, (1e9, 1e9))
    viewer.look()
    assert (old.exists(), recent.exists(), foreign.exists()) == (False, True, True)


@pytest.mark.parametrize("apart", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_rules_go_on_where_they_stopped_and_are_not_run_again(viewer, root, monkeypatch, apart):
    def lines(steps, odd):
        return "".join(f"0,w,{s},{odd.get(s, 1 + s % 3 / 100)},[2],torch.float32\n" for s in steps)

    if apart:
        monkeypatch.setattr(judge, "FEW_ROWS", 0)
    path = rank_directory(root) / "grad_reduced_0-999.csv"
    append(path, MSPROBE + lines(range(100), {}))
    assert viewer.look().judge.verdict(None)[0].incidents == []
    append(path, lines(range(100, 200), {100: 500, 180: nan}))
    found = viewer.look().judge.verdict(None)[0].incidents
    assert [one.step for one in found] == [100, 180] and repr(found) == repr(load_run(root).incidents)
    viewer.restart()
    monkeypatch.setattr(judge, "Task", None)
    kept = viewer.look().judge.verdict(None)[0].incidents
    assert [(one.step, one.message) for one in kept] == [(one.step, one.message) for one in found]
    assert str(kept[1].evidence) == str(found[1].evidence)


def test_a_check_whose_process_dies_is_reported_and_tried_again_after_a_restart(viewer, root, monkeypatch):
    put(rank_directory(root), "grad_reduced_0-9.csv", MSPROBE + "0,w,0,nan,[2],torch.float32\n")
    with monkeypatch.context() as patch:
        patch.setattr(judge, "FEW_ROWS", 0)
        patch.setattr(sys, "executable", shutil.which("false"))
        verdict, (problem,), _ = viewer.look().judge.verdict(None)
    assert verdict.incidents == [] and "could not be checked" in problem
    viewer.restart()
    verdict, problems, _ = viewer.look().judge.verdict(None)
    assert [one.step for one in verdict.incidents] == [0] and problems == []


@settings(deadline=None, max_examples=40, derandomize=True)
@given(st.sets(st.sampled_from(TENSOR_OPS), min_size=1), st.integers(0, 2**32), st.booleans())
def test_a_rows_state_is_what_the_rules_take_it_for(indexed, ops, seed, careful):
    rng, size = np.random.default_rng(seed), 200
    choices = dict.fromkeys(ops, (0, -2, 3, inf, -inf, nan)) | dict.fromkeys(ops & {"nans", "infs"}, (0, 0, 0, 2))
    values = {op: rng.choice(choices[op], size) for op in sorted(ops)}
    missing = {op: rng.random(size) < 0.1 for op in sorted(ops)}
    name = "two\nlines" if careful else "w"  # which Arrow's parser leaves to ours
    written = rows_of([name] * size, missing=missing, step=np.arange(size), **values)
    found = columns(f"SELECT state FROM {indexed(written).rows.rows('actv', [])} ORDER BY step")["state"]
    tensors = TensorRows(written)
    masks = tensors.minus_inf & bool(ops & {"max", "mean"})
    expected = np.select([tensors.nan, masks, tensors.bad], ["NaN", "-Inf", "Inf"], "")
    # With only a norm or a minimum, each value speaks for itself.
    assert [STATES[one] or "" for one in found] == (list(expected) if ops & {"nans", "max", "mean"} else [""] * size)
