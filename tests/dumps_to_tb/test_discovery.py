import pytest
from records.written_runs import put, rank_directory, table, write_launch

from dumps_to_tb.discovery import find_runs
from dumps_to_tb.store import RunStore

pytestmark = pytest.mark.filterwarnings("error")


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
