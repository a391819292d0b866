import pytest
from records.written_runs import rank_directory, write_launch
from support.indexed import ONE_FILE

from dumps_to_tb.discovery import find_runs
from dumps_to_tb.index.followed import FollowedRun


@pytest.fixture(scope="module")
def indexed_at():
    """Indexes the one run under a directory."""
    opened = []

    def look(root):
        (files,) = find_runs(root)
        opened.append(FollowedRun(files))
        return opened[-1].look(files)

    yield look
    for followed in opened:
        followed.close()


@pytest.fixture(scope="module")
def indexed(indexed_at, tmp_path_factory):
    """Writes tables as a run of one rank, and indexes it."""

    def write(*tables, **described):
        root = tmp_path_factory.mktemp("run")
        write_launch(rank_directory(root), tables, steps_per_file=ONE_FILE, **described)
        return indexed_at(root)

    return write
