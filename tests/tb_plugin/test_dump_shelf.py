"""Finding dumps, and the call of a run's incident; and the cache."""

import os
import shutil
from dataclasses import replace

import pytest
import torch
from records.written_dumps import Net, dump, trained
from support.models import Lambda
from torch import nn

from dumps_to_tb import load_run
from dumps_to_tb.discovery import find_runs
from dumps_to_tb.dump_files import dump_at
from dumps_to_tb.dump_index import index_file
from dumps_to_tb.dump_index.index_file import IndexFile
from dumps_to_tb.dump_index.tree import CallTree
from monitor import TrainerMon
from tb_plugin.dump_shelf import DumpShelf


def failing_run(output, *, loss_outside=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), Lambda(lambda _, x: x.tanh() if loss_outside else x.sqrt()))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with TrainerMon({"output_dir": output, "skip_on": ["non_finite"]}).monitor(model, optimizer):
        for _ in range(3):
            hidden = model(torch.randn(16, 4))
            (hidden.sqrt() if loss_outside else hidden).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    return load_run(output).incidents[0]


@pytest.mark.parametrize(("loss_outside", "name"), [(False, "replay1"), (True, "following")])
def test_an_incident_leads_to_the_monitors_dump_after_the_run_was_moved(tmp_path, loss_outside, name):
    incident = failing_run(tmp_path / "before", loss_outside=loss_outside)
    logs = shutil.move(tmp_path / "before", tmp_path / "logs")
    (files,) = find_runs(logs)
    for root in (tmp_path, logs, files.launches[0].directory.path):
        shelf = DumpShelf(root)
        place = shelf.place_of(incident, files)
        assert place["dump"].endswith(f"dumps/{name}") and place["dump"] in [one["id"] for one in shelf.entries()]
        (where,) = shelf.open(place["dump"]).files(place["step"], place["rank"]).places
        assert "sqrt" in place["call"] and f'"{place["call"]}"' in where.path.read_text()


def test_an_incident_leads_to_the_users_dump_of_its_own_job(tmp_path):
    incident = replace(failing_run(tmp_path / "one/output"), evidence={}, step=1, name="fc2.weight", phase="backward")
    failing_run(tmp_path / "two/output")
    trained(tmp_path / "two/dump", Net(), level="mix", steps=2)
    (files,) = find_runs(tmp_path / "one")
    assert DumpShelf(tmp_path).place_of(incident, files) is None

    trained(tmp_path / "one/dump", Net(), level="L0", steps=2)
    shelf = DumpShelf(tmp_path)
    expected = {"dump": "one/dump", "step": 1, "rank": 0, "call": "Module.fc2.*.backward"}
    assert shelf.place_of(incident, files) == expected
    for other in ({"step": 2}, {"rank": 1}, {"name": "c2.weight"}):
        assert shelf.place_of(replace(incident, **other), files) is None


def test_a_poll_lists_only_what_has_changed(tmp_path, monkeypatch):
    failing_run(tmp_path / "output")
    dump(tmp_path / "dump", lambda _: torch.ones(1))
    for directory, _, _ in os.walk(tmp_path):
        os.utime(directory, (1e9, 1e9))
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path.name) or scandir(path))
    shelf = DumpShelf(tmp_path)
    first = shelf.entries()
    assert len(first) == 2 and not any("-rank" in name for name in listed)
    listed.clear()
    assert shelf.entries() == first and listed == []
    monkeypatch.undo()
    dump(tmp_path / "output/later", lambda _: torch.ones(1))
    assert len(shelf.entries()) == 3


def test_the_cache_is_reused_until_it_is_damaged(tmp_path, monkeypatch):
    (place,) = dump_at(trained(tmp_path / "dump", Net(torch.log), level="mix")).places
    first = CallTree(IndexFile(place, tmp_path / "cache"))
    with monkeypatch.context() as patch:
        patch.setattr(index_file, "find_spans", None)
        again = CallTree(IndexFile(place, tmp_path / "cache"))
    assert (again.summary, again.names) == (first.summary, first.names) and first.summary.suspect
    (cached,) = (tmp_path / "cache").iterdir()
    cached.write_bytes(cached.read_bytes()[:-20])
    assert CallTree(IndexFile(place, tmp_path / "cache")).names == first.names
