import os
import subprocess
import sys
from datetime import datetime

import numpy as np
import pytest
from records.written_runs import histogram, incident, put, rank_directory, snapshot, table, write_launch

from dumps_to_tb import load_run
from monitor.messages import InputError, TrainerMonWarning
from monitor.records.description import Process

pytestmark = pytest.mark.filterwarnings("error")

MSPROBE = "vpp_stage,name,step,norm,shape,dtype\n"


def norms(steps, value, kind="grad_reduced"):
    return [table(kind, step, ["w"], norm=value) for step in steps]


def msprobe_rank(root, stamp, rank=0, value=1, steps=(0,), tag="0a1b2c3d"):
    directory = rank_directory(root, rank, stamp, tag)
    put(directory, "grad_reduced_0-9.csv", MSPROBE + "".join(f"0,w,{s},{value},[2],torch.float32\n" for s in steps))
    return directory


def column(run, name="norm", kind="grad_reduced", **selection):
    return run.stats(kind, **selection)[name].tolist()


def test_columns_order_and_filters(samples):
    run = load_run(samples / "monitor-26.2")
    frame = run.stats("actv")
    assert " ".join(frame) == "rank vpp_stage name step micro_step call norm min max mean zeros nans shape dtype"
    assert frame["step"].is_monotonic_increasing and not frame["call"].any()
    assert frame["name"][:2].tolist() == ["embed.input", "embed.output"]
    chosen = run.stats("actv", names="embed.output", steps=range(4, 10**15), ranks=[1])
    assert chosen[["rank", "step"]].to_numpy().tolist() == [[1, 4], [1, 5]]
    assert list(run.stats("actv", steps=99, merge_ranks=True)) == list(frame)[1:]
    assert run.stats("mg_direction").equals(run.stats("other"))
    with pytest.warns(TrainerMonWarning, match="Did you mean 'embed.output'"):
        assert run.stats("actv", names=["embed.outptu"]).empty


def test_a_frame_is_the_callers_to_change(samples):
    run = load_run(samples / "monitor-8.2.1")
    frame = run.stats("grad_reduced")
    frame.loc[0, "norm"] = -1
    assert column(run)[0] > 0


def test_the_three_kinds_of_path(samples, monkeypatch):
    output = samples / "monitor-26.2" / "monitor_output"
    assert load_run(str(output)).ranks == load_run(output.parent).ranks == [0, 1]
    monkeypatch.chdir(next(output.glob("*rank1*")))
    assert load_run(".").ranks == [1]


def test_wrong_input_says_what_was_expected(samples, tmp_path):
    for path, message in [
        (tmp_path / "nowhere", "does not exist. Expected"),
        (tmp_path, "it is empty. Expected"),
        (samples / "README.md", "is a file. Expected"),
        (samples / "dump-md5", "Found no run"),
        (samples, "holds 2 output directories"),
    ]:
        with pytest.raises(InputError, match=message):
            load_run(path)
    write_launch(rank_directory(tmp_path), norms([0], 1), run_id="baseline", launch_id="monday")
    for call, message in [
        (lambda: load_run(tmp_path, run_id="basline"), "Did you mean 'baseline'"),
        (lambda: load_run(tmp_path, launch="mondy"), "Did you mean 'monday'"),
        (lambda: load_run(tmp_path, launch=1), r"Its launches: 0 \(monday\)"),
        (lambda: load_run(tmp_path).stats("grad_reduce"), "Did you mean 'grad_reduced'"),
        (lambda: load_run(tmp_path).stats("grad_reduced", steps="3"), "steps must be a whole number"),
        (lambda: load_run(tmp_path).histograms("actv"), "none at all"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


@pytest.mark.parametrize("appended", [False, True])
@pytest.mark.parametrize("events", [False, True])
def test_a_later_launch_supersedes_the_steps_that_it_ran_again(tmp_path, appended, events):
    found = [incident(1, last_step=3), incident(4), incident(6)]
    first = write_launch(rank_directory(tmp_path), norms(range(7), 1), incidents=found, events=events)
    write_launch(
        first if appended else rank_directory(tmp_path, stamp="Jan01_00-00-00"),
        norms([3], 2) + norms([4], 2, "exp_avg"),
        events=events,
        launch_id="second",
        started_at=datetime.now().timestamp(),
        first_step=2,
        launch=int(appended),
    )
    run = load_run(tmp_path)
    assert list(zip(column(run, "step"), column(run), strict=True)) == [(0, 1), (1, 1), (3, 2), (5, 1), (6, 1)]
    assert [(found.step, found.last_step) for found in run.incidents] == [(1, 1), (6, 6)]
    assert run.launches == ["first", "second"]
    for launch in (0, -2, "first"):
        assert column(load_run(tmp_path, launch=launch)) == [1] * 7
        assert load_run(tmp_path, launch=launch).incidents == found
    assert column(load_run(tmp_path, launch=-1)) == [2]


def test_the_newest_run_is_the_default(tmp_path):
    write_launch(rank_directory(tmp_path, tag="ffffffff"), norms([0], 1), run_id="old", launch_id="x")
    write_launch(rank_directory(tmp_path), norms([0], 2), run_id="new", started_at=2e9)
    assert column(load_run(tmp_path)) == [2]
    assert column(load_run(tmp_path, run_id="old")) == column(load_run(tmp_path, launch="x")) == [1]


def test_we_continue_a_run_of_msprobes(tmp_path):
    directories = [msprobe_rank(tmp_path, "Dec03_21-34-40", rank, steps=range(3)) for rank in range(2)]
    write_launch(directories[0], norms([2, 3], 2), launch=1, first_step=2, started_at=datetime.now().timestamp())
    run = load_run(tmp_path)
    assert (run.run_id, run.ranks, run.launches) == ("run", [0, 1], ["Dec03_21-34-40", "first"])
    assert column(run, ranks=0) == [1, 1, 2, 2]


def test_msprobes_repeated_steps_and_a_late_log_keep_the_last(tmp_path):
    rows = [f"0,w,{step},{value},[2],torch.float32\n" for step, value in [(0, 1), (1, 1), (2, 1), (1, 2)]]
    put(rank_directory(tmp_path), "grad_reduced_0-9.csv", MSPROBE + "".join(rows))
    write_launch(rank_directory(tmp_path / "ours"), [table("scalars", 0, ["loss"], value=v) for v in (1, 2)])
    assert column(load_run(tmp_path)) == [1, 2, 1]
    assert column(load_run(tmp_path / "ours"), "value", "scalars") == [2]


@pytest.mark.parametrize("today", ["2027-01-05", "2026-12-25", "2027-06-30"])
def test_msprobes_directories_are_grouped_into_jobs_over_new_year(tmp_path, today):
    jobs = {
        1: [("Dec31_23-58-50", 0)],
        2: [("Dec31_23-59-58", 1), ("Jan01_00-00-02", 0)],
        3: [("Jan02_08-00-00", 0), ("Jan02_08-00-20", 1), ("Jan02_08-00-21", 2)],
    }
    copied = datetime.fromisoformat(today).timestamp()
    for value, ranks in jobs.items():
        for stamp, rank in ranks:
            os.utime(msprobe_rank(tmp_path, stamp, rank, value), (copied, copied))
    assert column(load_run(tmp_path)) == [3, 3, 3]
    assert column(load_run(tmp_path, run_id="Dec31_23-59-58")) == [2, 2]
    assert column(load_run(tmp_path, run_id="Dec31_23-58-50")) == [1]


def test_two_of_msprobes_jobs_from_one_second_stay_apart(tmp_path):
    msprobe_rank(tmp_path, "Dec03_21-34-40", value=1)
    other = msprobe_rank(tmp_path, "Dec03_21-34-40", value=2, tag="ffffffff")
    assert column(load_run(tmp_path, run_id="Dec03_21-34-40")) == [1]
    assert column(load_run(tmp_path, run_id=other.name)) == [2]


def test_msprobes_nan_is_an_incident_and_its_placeholder_is_not(tmp_path):
    rows = ["fc.input,0,0,nan,nan,nan", "fc.output,0,0,1,[2],f", "fc.input,1,0,1,[2],f", "fc.output,1,0,nan,[2],f"]
    header = "vpp_stage,name,step,micro_step,norm,shape,dtype\n"
    put(rank_directory(tmp_path, 3), "actv_0-9.csv", header + "".join(f"0,{row}\n" for row in rows))
    (found,) = load_run(tmp_path).incidents
    assert (found.step, found.rank, found.phase, found.name) == (1, 3, "forward", "fc")


def test_files_of_one_kind_may_differ_in_columns(tmp_path):
    tables = [
        table("grad_unreduced", 0, ["w"], norm=1),
        table("grad_unreduced", 1, ["w"], keys={"micro_step": 0}, id=2),
    ]
    write_launch(rank_directory(tmp_path), tables)
    frame = load_run(tmp_path).stats("grad_unreduced")
    np.testing.assert_array_equal(frame[["micro_step", "norm", "id"]], [[-1, 1, np.nan], [0, np.nan, 2]])


def test_merging_ranks(tmp_path):
    parts = [np.array([0, 1e200, -2.0]), np.array([3e200, 4.0, 0, 0, 5])]
    for rank, part in enumerate(parts):
        ops = {"norm": np.hypot.reduce(part), "min": part.min(), "mean": part.mean(), "zeros": (part == 0).mean()}
        tables = [
            table("actv", 0, ["a"], shape=f"[{len(part)}]", **ops),
            table("actv", 1, ["a"], norm=(np.inf, np.nan)[rank], min=7, missing={"min": rank}),
            table("param_updated", 0, ["same", "spoilt"], norm=[3, (3, np.nan)[rank]]),
            table("scalars", 0, ["loss", "lr"], value=[rank, 0.1]),
            histogram("actv", 0, "a", [rank, 1, np.nan]),
        ]
        write_launch(rank_directory(tmp_path, rank), tables)
    run, whole = load_run(tmp_path), np.concatenate(parts)
    first, second = run.stats("actv", merge_ranks=True)[["norm", "min", "mean", "zeros"]].to_numpy()
    assert first == pytest.approx([10**0.5 * 1e200, -2, whole.mean(), 3 / 8])
    np.testing.assert_array_equal(second, [np.nan, 7, np.nan, np.nan])
    np.testing.assert_array_equal(column(run, kind="param_updated", merge_ranks=True), [3, np.nan])
    assert column(run, "value", "scalars", merge_ranks=True) == [0.5, 0.1]
    row = run.histograms("actv", merge_ranks=True).iloc[0]
    assert (row["edges"].tolist(), row["counts"].tolist(), row["nans"]) == ([0, 0, 1, 1.25], [1, 0, 3], 2)


def test_histograms_agree_with_numpy(tmp_path):
    data = np.random.default_rng(0).normal(size=500).astype(np.float32)
    write_launch(rank_directory(tmp_path), [histogram("actv", 0, "a", [*data, np.nan, np.inf, -np.inf])])
    row = load_run(tmp_path).histograms("actv").iloc[0]
    np.testing.assert_array_equal(row["counts"], np.histogram(data, row["edges"])[0])
    assert (row["counts"].sum(), row["nans"], row["infs"]) == (500, 1, 2)


def test_a_damaged_description_is_an_error_and_a_lost_one_is_not(tmp_path):
    now = datetime.now().timestamp()
    for rank in range(2):
        directory = rank_directory(tmp_path, rank, stamp="Xyz")
        write_launch(directory, norms([0], rank), process=Process(rank, 2), started_at=now)
        directory = directory.rename(tmp_path / f"{_stamp(now)}-rank{rank}-0a1b2c3d")
    put(directory, "run.json", "{")
    with pytest.raises(InputError, match=r"run\.json is not valid JSON"):
        load_run(tmp_path)
    (directory / "run.json").unlink()
    assert column(load_run(tmp_path)) == [0, 1]


def _stamp(time):
    return np.datetime64(int(time) + 8 * 3600, "s").item().strftime("%b%d_%H-%M-%S")


def test_reading_writes_nothing(tmp_path):
    directory = write_launch(rank_directory(tmp_path), norms([0], 1), incidents=[incident(0)])
    before = snapshot(tmp_path)
    directory.chmod(0o555)
    try:
        run = load_run(tmp_path)
        assert column(run) == [1] and run.incidents
    finally:
        directory.chmod(0o755)
    assert snapshot(tmp_path) == before


@pytest.mark.slow
def test_importing_loads_no_framework():
    code = "import sys, dumps_to_tb.cli; assert not {'torch', 'numba'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
