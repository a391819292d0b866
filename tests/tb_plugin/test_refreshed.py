"""A value that is slow to get. Each look lasts until the test gives it its outcome."""

import queue
import threading

import pytest

from dumps_to_tb.progress import report_progress
from dumps_to_tb.task import Pending
from monitor.messages import InputError
from tb_plugin import refreshed
from tb_plugin.refreshed import Refreshed

LONG = 60


class Source:
    def __init__(self, *outcomes, holds=lambda _: True):
        self.outcomes, self.began = queue.SimpleQueue(), threading.Event()
        self.value = Refreshed("Looking", self.look, holds)
        for outcome in outcomes:
            self.outcomes.put(outcome)

    def look(self):
        report_progress("Halfway", 1, 2)
        self.began.set()
        if isinstance(outcome := self.outcomes.get(timeout=LONG), Exception):
            raise outcome
        return outcome


@pytest.fixture(autouse=True)
def no_rest(monkeypatch):
    monkeypatch.setattr(refreshed, "_REST_FACTOR", 0)


def test_the_first_look_gives_its_progress_and_later_ones_the_last_value():
    source = Source()
    with pytest.raises(Pending):
        source.value.fresh(0)
    assert source.began.wait(LONG)
    with pytest.raises(Pending) as pending:
        source.value.latest(0)
    assert pending.value.progress == ("Halfway", 1, 2)
    source.outcomes.put("first")
    assert source.value.latest(LONG) == source.value.latest(0) == "first"
    assert source.value.fresh(0) == "first"
    for outcome in ("second", "third"):
        source.outcomes.put(outcome)
    assert source.value.fresh(None) in ("second", "third") and source.value.latest(0) != "first"


@pytest.mark.parametrize("wait", [None, LONG])
@pytest.mark.parametrize("before", [[], ["old"]])
def test_a_failure_is_reported_once_and_the_next_call_recovers(wait, before):
    source = Source(*before, InputError("The disk is full."), "new")
    assert [source.value.fresh(wait) for _ in before] == before
    with pytest.raises(InputError, match="disk is full"):
        source.value.fresh(wait)
    assert source.value.fresh(wait) == "new"


def test_the_last_value_does_not_hide_a_lasting_failure():
    source = Source("old", InputError("The disk is full."))
    source.value.fresh(None)
    with pytest.raises(InputError):
        source.value.fresh(LONG)
    with pytest.raises(Pending):
        source.value.fresh(0)
    source.outcomes.put(InputError("It is still full."))
    with pytest.raises(InputError, match="still full"):
        source.value.fresh(LONG)


def test_a_value_that_no_longer_holds_is_never_given():
    gone = set()
    source = Source("old", holds=lambda value: value not in gone)
    gone.add(source.value.latest(None))
    with pytest.raises(Pending):
        source.value.latest(0)
    source.outcomes.put("new")
    assert source.value.latest(LONG) == "new"
