import json
import math
import re
import resource
import shutil
import subprocess
import sys

import duckdb
import numpy as np
import pandas as pd
import pyarrow.dataset
import pytest
import torch
from records.written_runs import histogram, incident, put, rank_directory, snapshot, table, write_launch
from support.loop import Loop
from support.models import Lambda, mlp, sgd, train
from torch import nn
from typer.testing import CliRunner

from dumps_to_tb import load_run
from dumps_to_tb.cli import app
from monitor import Anomaly
from monitor.records.description import Process


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def export(source, target, *options):
    result = command("export", source, "-o", target, *options)
    assert result.exit_code == 0 and not result.stdout, result.output
    return target


def refusal(*arguments):
    result = command("export", *arguments)
    assert result.exit_code == 2
    return result.stderr


def reported(path, *options):
    return json.loads(command("report", path, "--json", *options).stdout)["incidents"]


def assert_holds_the_run(exported, run):
    """As pyarrow reads it, which shares no code with the writer."""
    frame = pd.read_parquet(exported).astype({"kind": str, "rank": int})
    assert sorted(set(frame["kind"])) == sorted(run.kinds)
    for kind, rows in frame.groupby("kind"):
        rows, expected = rows.sort_values(["step", "rank"], kind="stable"), run.stats(kind)
        rows = rows.fillna({"micro_step": -1})
        for column in expected:
            np.testing.assert_array_equal(rows[column].to_numpy(), expected[column].to_numpy(), f"{kind} {column}")
        assert rows.drop(columns=[*expected, "kind", "micro_step"]).filter(regex="^(?!bin_)").isna().all(axis=None)
        if kind.startswith("histogram_"):
            for got, want in zip(rows.itertuples(), run.histograms(kind).itertuples(), strict=True):
                used = np.flatnonzero(want.counts)
                assert list(got.bin_count) == list(want.counts[used])
                assert (list(got.bin_lower), list(got.bin_upper)) == (
                    list(want.edges[used]),
                    list(want.edges[used + 1]),
                )


@pytest.mark.parametrize("file_format", ["csv", "tensorboard"])
def test_a_resumed_run_is_exported_as_it_is_loaded(recording, tmp_path, file_format):
    config = {"format": file_format, "run_id": "job", "feature_interval": 2, "step_count_per_record": 3}
    Loop(recording, config).run(5).monitor.close()
    Loop(recording, config, start_iteration=3).run(3, inputs=2.0).run(inputs=math.nan)
    run, before = recording.finish(), snapshot(recording.directory)
    assert command("export", recording.directory).exit_code == 0
    exported = tmp_path / "output-parquet"
    assert_holds_the_run(exported, run)
    assert snapshot(recording.directory) == before
    found = pd.read_json(exported / "_incidents.jsonl", lines=True)
    assert list(zip(found["rule"], found["step"], strict=True)) == [(one.rule, one.step) for one in run.incidents] != []
    assert pd.read_json(exported / "_launches.jsonl", lines=True)["first_step"].tolist() == [0, 3]
    assert json.loads((exported / "_export.json").read_text())["format_version"] == 1
    assert_holds_the_run(export(recording.directory, exported, "--launch", 0), load_run(recording.directory, launch=0))


@pytest.mark.parametrize("sample", ["monitor-8.2.1", "monitor-26.2"])
def test_msprobes_output_is_exported(samples, tmp_path, sample):
    assert_holds_the_run(export(samples / sample, tmp_path / "out"), load_run(samples / sample))


def test_nan_is_not_null_and_every_file_has_every_column(tmp_path):
    names = ["a", 'it\'s "层"', "c"]
    tables = [
        table("actv", 0, names, min=[math.nan, 0, -math.inf], missing={"min": [False, True, False]}),
        histogram("actv", 0, "a", [math.nan]),
    ]
    directory = write_launch(rank_directory(tmp_path / "run"), tables)
    put(directory, "grad_reduced_0-9.csv", "vpp_stage,name,step,norm,mine,rank\n0,w,0,1,2,3\n")
    exported = export(tmp_path / "run", tmp_path / "it's lr=0.1")
    source = f"""read_parquet('{str(exported).replace("'", "''")}/**/*.parquet', hive_partitioning = true)"""
    rows = duckdb.sql(f"SELECT name, min::TEXT FROM {source} WHERE kind = 'actv'").fetchall()
    assert rows == list(zip(names, ["nan", None, "-inf"], strict=True))
    assert duckdb.sql(f"SELECT mine, csv_rank, rank FROM {source} WHERE name = 'w'").fetchall() == [(2, 3, 0)]
    assert duckdb.sql(f"SELECT bin_count FROM {source} WHERE nans = 1").fetchall() == [([],)]
    first, *others = (part.physical_schema for part in pyarrow.dataset.dataset(exported).get_fragments())
    assert others == [first, first] and "uint" not in str(first) and "not null" not in str(first)


def test_a_long_run_is_written_in_parts_by_several_processes(tmp_path):
    names = [f"layer{index}" for index in range(900)]
    steps = (table("grad_reduced", step, names, norm=np.arange(900) + step) for step in range(200))
    write_launch(rank_directory(tmp_path / "run"), steps)
    write_launch(rank_directory(tmp_path / "run", 1), [table("scalars", 0, ["loss"], value=1)])
    exported = export(tmp_path / "run", tmp_path / "out", "-j", 2)
    assert len(list(exported.glob("kind=grad_reduced/rank=0/part-*.parquet"))) == 2
    assert_holds_the_run(exported, load_run(tmp_path / "run"))


@pytest.fixture
def small(tmp_path):
    tables = [table("grad_reduced", step, ["w"], norm=step) for step in range(3)]
    return write_launch(rank_directory(tmp_path / "run"), tables, incidents=[incident(2)]).parent


def test_only_an_earlier_export_is_replaced(small, tmp_path):
    exported = export(small, export(small, tmp_path / "out"), "--incident", 1)
    assert not list(exported.glob("kind=*"))
    for name in ("notes.txt", next(exported.glob("*/run.json"))):
        put(exported, name, "mine")
        before = snapshot(tmp_path)
        assert "would be lost" in refusal(small, "-o", exported)
        assert snapshot(tmp_path) == before
        (exported / name).unlink()
    (exported / "_export.json").unlink()
    assert "no earlier export" in refusal(small, "-o", exported)


def test_bad_input_is_named_and_leaves_nothing(small, tmp_path):
    (tmp_path / "link").symlink_to(small)
    file, before = put(tmp_path, "file", "text"), sorted(tmp_path.rglob("*"))
    assert "holds a run" in refusal(small, "-o", tmp_path / "link" / "out")
    assert "holds the run" in refusal(small, "-o", tmp_path)
    assert "is a file" in refusal(small, "-o", file)
    assert "Cannot write" in refusal(small, "-o", file / "out")
    assert "does not exist" in refusal(tmp_path / "none")
    assert "has 1 incident, so no number 0" in refusal(small, "--incident", 0)
    assert "--incident" in refusal(small, "--steps", 5)
    write_launch(rank_directory(small), [], incidents=[incident(2, rank=5)])
    assert "rank 5, which has no directory" in refusal(small, "--incident", 1)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_failed_export_leaves_the_earlier_one(small, tmp_path):
    before = snapshot(export(small, tmp_path / "exports" / "out").parent)
    arguments = [small, "-o", tmp_path / "exports" / "out"]
    full_disk = subprocess.run(
        [sys.executable, "-B", "-m", "dumps_to_tb", "export", *arguments],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500)),
        capture_output=True,
        text=True,
    )
    assert full_disk.returncode == 2 and "Cannot write" in full_disk.stderr
    put(next(small.iterdir()), "update_0-9.csv", "vpp_stage,name,step,norm\n0,w,0,many\n")
    assert "update_0-9.csv" in refusal(*arguments)
    assert snapshot(tmp_path / "exports") == before


def text_of(directory):
    return "\n".join(f"{path.relative_to(directory)}\n{data.decode()}" for path, data in snapshot(directory).items())


def assert_lacks(directory, source, words=(), numbers=()):
    """A number counts in any spelling with four digits or more. Each must be in the source, or this proves nothing."""
    text, original = text_of(directory), b"".join(snapshot(source).values()).decode(errors="replace")
    for word in words:
        assert word in original and word not in text, word
    text = re.sub(r'(csv|json)": \d+', "", text)  # the size of a file could be any number
    ours, theirs = (np.array(re.findall(r"\d+\.?\d*(?:e[+-]\d\d\b)?", one), float) for one in (text, original))
    for number in numbers:
        assert np.isclose(theirs, number, rtol=2e-4).any() and not np.isclose(ours, number, rtol=2e-4).any(), number


def test_a_slice_holds_the_incident_and_its_call_but_no_data(recording, tmp_path):
    def forward(self, pixels, ids, age, caption, dose):
        hidden = self.fc(self.flatten(pixels)) + self.second(pixels.flatten(1) / 4) + self.embed(ids)
        return self.out(torch.sqrt(hidden.abs() + 1 - self.shift * dose)).mean() + 0 * self.norm(age)

    def own_rule(step):
        return Anomaly("fc", "Saw Mr Quoted.", evidence={"who": "Ms Evident"}) if step.step == 65 else None

    layers = {"fc": nn.Linear(32, 8), "second": nn.Linear(32, 8), "out": nn.Linear(8, 4)}
    model = Lambda(forward, flatten=nn.Flatten(), embed=nn.Embedding(9000, 8), norm=nn.Identity(), shift=0, **layers)
    optimizer = sgd(model, lr=1e-4)
    config = {"ops": ["norm", "min", "max", "mean", "nans", "id"], "feature_interval": 10}
    monitor = recording.start(model, optimizer, config, rules=[own_rule])
    monitor.mark_checkpoint("/home/someone/saved.pt")
    age, caption, dose = torch.tensor(3141.5), "Joe Caption", 4242.5  # a stack shows the line of the call
    with pytest.raises(KeyError), monitor:
        for step in range(90):
            pixels, ids = torch.randn(16, 4, 8), torch.randint(8000, 8700, (16,))
            pixels[0, 0, :2], ids[:2] = torch.tensor([777.25, -613.75]), torch.tensor([8761, 7919])
            model.shift = step == 70
            monitor.note(patient="Jane Noted")
            optimizer.zero_grad()
            loss = model(pixels, ids, age, caption, dose)
            monitor.adhoc_check(torch.full((64,), 5150.5), "batch", "labels")
            loss.backward()
            optimizer.step()
            monitor.log(loss=loss, sample=606061)
        raise KeyError("Jim Raised")
    moved = shutil.move(recording.directory, tmp_path / "moved")
    number, original = next(pair for pair in enumerate(reported(moved), 1) if pair[1]["rule"] == "non_finite")
    assert f"{number}. Error at step 70" in command("report", moved).stdout
    sliced = export(moved, tmp_path / "slice", "--incident", number)

    words = ["Jane Noted", "Joe Caption", "Jim Raised", "Mr Quoted", "Ms Evident", "/home/someone", str(tmp_path)]
    assert_lacks(sliced, moved, words, [777.25, 613.75, 777.25 / 4, 8761, 7919, 3141.5, 4242.5, 5150.5, 606061])
    assert {path.suffix for path in snapshot(sliced)} == {".csv", ".json"}
    run, whole = load_run(sliced), load_run(moved)
    assert set(run.histograms("actv")["name"]) >= {"fc.output", "embed.output"}
    assert not {".input_0", "flatten.output", "fc.input", "second.input"} & set(run.histograms("actv")["name"])

    steps = [0, 10, *range(20, 81)]
    pd.testing.assert_frame_equal(run.stats("update"), whole.stats("update", steps=steps).drop(columns="id"))
    outputs = {"names": ["fc.output", "out.output"], "steps": steps}
    pd.testing.assert_frame_equal(run.stats("actv", **outputs), whole.stats("actv", **outputs).drop(columns="id"))
    pd.testing.assert_frame_equal(run.stats("scalars", names="loss"), whole.stats("scalars", names="loss"))

    found = reported(sliced)[number - 1]
    same = ("rule", "step", "phase", "name", "message", "op", "source", "advice")
    assert [found[key] for key in same] == [original[key] for key in same] and found["op"] == "Torch.sqrt"
    dump = found["evidence"]["replay"]["dump"]
    assert original["evidence"]["replay"]["dump"] == str(recording.directory / dump)
    (call,) = reported(sliced / dump)
    assert (call["name"], call["source"]) == (found["evidence"]["replay"]["entry"], found["source"])
    assert "This is a slice of the run" in command("report", sliced).stdout
    assert reported(sliced, "--replay") == []


@pytest.mark.parametrize("config", [{}, {"format": "tensorboard"}, {"targets": ["0", "2"]}], ids=str)
def test_a_bad_batch_is_not_quoted(recording, tmp_path, config):
    model = mlp()
    optimizer = sgd(model, lr=1e-9)
    recording.start(model, optimizer, config | {"feature_interval": 5})
    train(model, optimizer, 20)
    batch = torch.randn(5, 8)
    batch[0, 0] = 7.65e7
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
    (original,) = recording.finish().incidents
    run = load_run(sliced := export(recording.directory, tmp_path / "slice", "--incident", 1, "--steps", 4))
    assert_lacks(sliced, recording.directory, numbers=[] if "format" in config else [7.65e7])
    assert "7.65e+07" not in text_of(sliced) and "76500000" not in text_of(sliced)
    assert [(one.rule, one.step, one.name) for one in run.incidents] == [(original.rule, 20, original.name)]
    assert sorted(set(run.stats("actv")["step"])) == [16, 17, 18, 19, 20]


def test_a_slice_of_many_ranks_has_the_cause_and_the_neighbours(tmp_path):
    found = {1: [incident(3, 1)], 6: [incident(40, 6, phase="reduce")], 11: [incident(40, 11)]}
    for rank in range(12):
        tables = [table("grad_reduced", step, ["w"], norm=rank) for step in range(60)]
        described = {"process": Process(rank, 12), "config": {"alert": {"hook": "https://secret"}, "token": "secret"}}
        write_launch(rank_directory(tmp_path / "run", rank), tables, incidents=found.get(rank, ()), **described)
    result = command("export", tmp_path / "run", "--incident", 2, "--steps", 10)
    assert result.exit_code == 0
    run = load_run(tmp_path / "run-incident2")
    assert run.ranks == [6, 9, 10, 11]
    assert [(one.rank, one.evidence["other_ranks"]) for one in run.incidents] == [(11, [6])]
    assert run.stats("grad_reduced", ranks=11)["step"].tolist() == [0, *range(30, 43)]
    assert "secret" not in text_of(run.path)


def test_a_large_model_gets_fewer_steps_and_no_peers(tmp_path):
    names = [f"layer{index}" for index in range(15_000)]
    for rank, steps in enumerate([range(80, 104), [100]]):
        tables = (table("grad_reduced", step, names, norm=1) for step in steps)
        write_launch(rank_directory(tmp_path / "run", rank), tables, incidents=[incident(100)][rank:])
    rows = load_run(export(tmp_path / "run", tmp_path / "slice", "--incident", 1)).stats("grad_reduced")
    assert set(rows["rank"]) == {0} and set(rows["step"]) == set(range(90, 103))


def test_a_slice_has_the_rows_that_stand_after_a_resume(recording, tmp_path):
    model = mlp().append(Lambda(lambda self, x: torch.sqrt(x.abs() + self.offset), offset=1))
    optimizer = sgd(model, lr=1e-3)
    with recording.start(model, optimizer, {"run_id": "job"}):
        train(model, optimizer, 9)
    recording.start(model, optimizer, {"run_id": "job"}, start_iteration=5)
    train(model, optimizer, 2)
    model[-1].offset = -9
    train(model, optimizer)
    whole = recording.finish()
    run = load_run(export(recording.directory, tmp_path / "slice", "--incident", len(whole.incidents)))
    pd.testing.assert_frame_equal(run.stats("grad_reduced"), whole.stats("grad_reduced"))
    assert (run.path / run.incidents[-1].evidence["replay"]["dump"] / "stack.json").is_file()


def test_msprobes_output_is_sliced(samples, tmp_path):
    source = shutil.copytree(samples / "monitor-8.2.1", tmp_path / "run", copy_function=shutil.copyfile)
    path = sorted(source.rglob("grad_reduced_*.csv"))[-1]
    rows = pd.read_csv(path, dtype=str)
    rows.loc[len(rows) - 1, ["norm", "min", "max", "nans"]] = ["nan", "nan", "nan", "1"]
    rows.to_csv(path, index=False, na_rep="nan")
    whole, run = load_run(source), load_run(export(source, tmp_path / "slice", "--incident", 1))
    assert [str(one) for one in run.incidents] == [str(one) for one in whole.incidents] != []
    expected = whole.stats("grad_reduced").drop(columns="id", errors="ignore")
    pd.testing.assert_frame_equal(run.stats("grad_reduced"), expected)
