"""Keeps heavy work from holding the viewer's interpreter and memory."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from typing import TypeVar

from dumps_to_tb.workers import Worker

T = TypeVar("T")


def apart_if(is_heavy: bool, call: Callable[[], T]) -> T:
    """Another process costs a second, so light work stays here. The call must pickle."""
    if not is_heavy:
        return call()
    with closing(Worker(background=True)) as worker:
        return worker.call(call)[0]
