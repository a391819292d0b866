"""Files that earlier releases wrote open whole, with the values that their jobs saw."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from records.written_dumps import answer, trainermon
from records.written_runs import scalars
from stored import add, job

from dumps_to_tb import load_dump, load_run
from monitor.records.grad_probe_reader import read_summary

pytestmark = pytest.mark.filterwarnings("error::monitor.TrainerMonWarning")


def stored(*jobs):
    paths = [path for name in jobs for path in sorted(add.HERE.glob(f"{name}-*"))]
    return pytest.mark.parametrize("sample", paths, ids=lambda path: path.name)


def expected(sample: Path, key):
    return json.loads((sample / "expected.json").read_text())[key]


def test_each_version_that_this_release_writes_is_stored():
    assert not add.missing(), "Run python tests/stored/add.py"


@stored("run", "dump", "debug")
def test_the_report_and_the_converter(sample, tmp_path):
    found, wanted = answer("report", sample / "output"), expected(sample, "incidents")
    assert [{key: one[key] for key in keys} for one, keys in zip(found["incidents"], wanted, strict=True)] == wanted
    assert not found.get("gaps")
    assert trainermon("csv2tb", sample / "output", "-o", tmp_path).exit_code == 0
    assert any(scalars(path.parent) for path in tmp_path.rglob("*tfevents*"))


@stored("run")
def test_a_run(sample):
    run = load_run(sample / "output")
    for kind, name, step, values in expected(sample, "rows"):
        (row,) = run.stats(kind, names=name, steps=step).to_dict("records")
        assert {op: row[op] for op in values} == pytest.approx(values, rel=1e-5, nan_ok=True)
    for kind in run.kinds:
        assert len(run.histograms(kind) if kind.startswith("histogram") else run.stats(kind))
    assert [counts.sum() for counts in run.histograms("param_origin", names="fc.weight").counts][:1] == [12]
    assert [(one.rule, one.step) for one in run.diagnose()] == [(one.rule, one.step) for one in run.incidents]
    assert sorted(set(load_run(sample / "output", launch=0).stats("actv").step)) == [0, 1, 2]


@stored("run")
def test_a_checkpoint_and_a_replayed_call(sample, recording):
    model = job.Net()
    monitor = recording.start(model, optimizer := torch.optim.SGD(model.parameters(), 0.1))
    monitor.load_state_dict(torch.load(sample / "state.pt", weights_only=True))
    model(job.batch(2)).sum().backward(), optimizer.step()
    run = recording.finish()
    assert (run.run_id, set(run.stats("actv").step)) == (load_run(sample / "output").run_id, {2})
    call = torch.load(*sample.rglob("call.pt"), weights_only=True)
    assert torch.sqrt(*call["args"]).isnan().all()


@stored("dump", "debug")
def test_a_dump(sample):
    dump = load_dump(sample / "output")
    for name, slot, values in expected(sample, "tensors"):
        np.testing.assert_array_equal(dump.tensor(name, slot), np.float32(values))
    for row in dump.stats().itertuples():
        values = dump.tensor(row.name, row.slot).astype(float)
        norm = np.linalg.norm(values) if values.ndim else values
        np.testing.assert_allclose([row.max, row.min, row.norm], [values.max(), values.min(), norm], rtol=1e-5)


@stored("grad_probe")
def test_the_output_of_grad_probe(sample):
    rows = read_summary(sample / "output/rank0/grad_summary_0.csv", 0).to_dicts()
    for row, (name, values) in zip(rows, expected(sample, "rows").items(), strict=True):
        assert (row["name"], {op: row[op] for op in values}) == (name, pytest.approx(values, rel=1e-5))
    assert answer("diff", sample / "output", sample / "output")["first"] is None
