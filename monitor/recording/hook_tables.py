"""Our entries in a module's tables of hooks. A pickle or deep copy of the module holds no trace of them."""

from __future__ import annotations

from collections import OrderedDict
from contextlib import suppress
from functools import partial
from typing import Any

OUR_IDS = range(-1000, -2000, -1)
"""Dynamo guards on a hook's id, so with torch's running numbers no two blocks would share a graph."""


def users_hooks(table: OrderedDict[int, Any]) -> list[tuple[int, Any]]:
    return [item for item in table.items() if item[0] not in OUR_IDS]


def _reduced(table: OrderedDict[int, Any], _protocol: int) -> tuple[Any, ...]:
    return OrderedDict, (), None, None, iter(users_hooks(table))


def hide_from_copies(table: Any) -> None:
    table.__reduce_ex__ = partial(_reduced, table)  # pickle and copy both look this up on the instance


def remove_hook(table: Any, key: int | None) -> None:
    table.pop(key, None)
    if not any(other in OUR_IDS for other in table):
        with suppress(AttributeError):
            del table.__reduce_ex__
