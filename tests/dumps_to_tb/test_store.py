import pytest
from records.written_runs import put, rank_directory, table, write_launch

from dumps_to_tb.discovery import find_runs
from dumps_to_tb.store import RunStore
from monitor.records import csv_reader

pytestmark = pytest.mark.filterwarnings("error")

HEADER = "vpp_stage,name,step,norm,launch\n"


def norms(store, root, kind="grad_reduced"):
    store.refresh(find_runs(root)[0])
    found = store.table(kind, 0)
    return found.values["norm"].tolist() if found else []


def test_a_growing_file_is_parsed_once(tmp_path, monkeypatch):
    parsed, parse = [], csv_reader.clean_columns
    monkeypatch.setattr(csv_reader, "clean_columns", lambda block, header: parsed.append(block) or parse(block, header))
    path = rank_directory(tmp_path) / "grad_reduced_0-99.csv"
    store = RunStore(find_runs(tmp_path)[0], strict=False)
    lines = [f"0,w,{step},{step}.25,0\n" for step in range(12)]
    with path.open("w") as file:
        for char in HEADER + "".join(lines):
            file.write(char)
            file.flush()
            found = norms(store, tmp_path)
            assert found == [step + 0.25 for step in range(len(found))]
    assert len(found) == 12 and store.problems == []
    assert [block.text for block in parsed if block.size] == lines
    before = store.table("grad_reduced", 0)
    norms(store, tmp_path)
    assert store.table("grad_reduced", 0) is before


def test_a_file_that_is_damaged_repaired_rewritten_or_deleted(tmp_path):
    directory = write_launch(rank_directory(tmp_path), [table("exp_avg", 0, ["w"], norm=5)])
    path = put(directory, "grad_reduced_0-9.csv", HEADER + "0,w,0,oops,0\n")
    put(directory, "incidents.json", "[")
    store = RunStore(find_runs(tmp_path)[0], strict=False)
    assert norms(store, tmp_path) == [] and norms(store, tmp_path, "exp_avg") == [5] and store.verdict().incidents == []
    assert "'oops'" in store.problems[0] and "incidents.json" in store.problems[1]
    (directory / "incidents.json").unlink()
    path.write_text(HEADER + "0,w,0,1,0\n")
    assert norms(store, tmp_path) == [1] and store.problems == []
    path.write_text(HEADER + "0,w,0,2,0\n0,w,1,3,0\n")
    assert norms(store, tmp_path) == [2, 3]
    path.unlink()
    assert norms(store, tmp_path) == [] and store.kinds() == ["exp_avg"]


def test_runs_are_found_at_depth_newest_first_despite_damage(tmp_path):
    write_launch(rank_directory(tmp_path / "a" / "b"), [], run_id="old")
    write_launch(rank_directory(tmp_path), [], run_id="new", started_at=4e9)
    put(rank_directory(tmp_path / "c"), "run.json", "null")
    new, damaged, old = find_runs(tmp_path)
    assert (new.run_id, old.run_id, old.root) == ("new", "old", tmp_path / "a" / "b")
    assert len(damaged.problems) == 1 and damaged.descriptions == []
    assert find_runs(tmp_path / "nowhere") == []


def test_links_out_of_the_root_are_not_followed(tmp_path):
    outside = write_launch(rank_directory(tmp_path / "outside"), [table("exp_avg", 0, ["w"], norm=5)])
    root = tmp_path / "root"
    inside = rank_directory(root, stamp="Jan01_00-00-00")
    (root / "linked").symlink_to(outside.parent)
    (root / "loop").symlink_to(root)
    (root / outside.name).symlink_to(outside)
    for path in outside.iterdir():
        (inside / path.name).symlink_to(path)
    (files,) = find_runs(root)
    assert files.descriptions == [] and RunStore(files).kinds() == []
