"""A dump that another tool has written again is read the same, or the reader says what was lost."""

import json

import pytest
import torch

from monitor import InputError
from monitor.records.dump_reader import read_part


@pytest.fixture
def saved_with(dumping):
    with dumping.step():
        torch.ones(2, requires_grad=True).sin().abs().sum().backward()
    path = dumping.files().directory / "dump.json"
    content = json.loads(path.read_text())

    def saved_with(order=list, **header):
        path.write_text(json.dumps(content | header | {"data": dict(order(content["data"].items()))}))
        return read_part(path)

    return saved_with


def test_an_order_that_was_lost_is_told(saved_with):
    assert saved_with().caveats == []
    for order in (sorted, reversed):
        assert "which call came first is lost" in saved_with(order).caveats[0]


def test_a_version_that_was_respelt_is_not_taken_for_a_newer_one(saved_with):
    assert len(saved_with(format_version=1.0).entries) == 7
    with pytest.raises(InputError, match="should be a number, not '1'"):
        saved_with(format_version="1")
    with pytest.raises(InputError, match="Upgrade"):
        saved_with(format_version=2)
