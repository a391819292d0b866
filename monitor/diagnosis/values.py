"""Makes any value fit for JSON, and small."""

from __future__ import annotations

import math
import os
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

MAX_ITEMS = 4096
MAX_TEXT = 4096
_MAX_DEPTH = 6


def plain(value: Any) -> Any:
    """NaN and Inf become text. What goes past `MAX_ITEMS` values in all is left out, and `...` stands for it."""
    room = MAX_ITEMS

    def convert(value: Any, depth: int) -> Any:
        nonlocal room
        room -= 1
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if hasattr(value, "tolist") and not isinstance(value, type):  # arrays and tensors
            with suppress(Exception):  # one that has no list, such as a sparse tensor, is given as text
                large = math.prod(getattr(value, "shape", ())) > MAX_ITEMS
                value = (value.flatten()[: MAX_ITEMS + 1] if large else value).tolist()
        if value is None or isinstance(value, bool | int):
            return value
        if isinstance(value, float):
            return value if math.isfinite(value) else str(value)
        if isinstance(value, str):
            return value[:MAX_TEXT]
        if depth < _MAX_DEPTH and isinstance(value, Mapping):
            items = islice(value.items(), max(room, 0))
            return {str(key)[:MAX_TEXT]: convert(item, depth + 1) for key, item in items}
        if depth < _MAX_DEPTH and isinstance(value, list | tuple | set | frozenset | range):
            kept = [convert(item, depth + 1) for item in islice(value, MAX_ITEMS) if room > 0]
            return kept + ["..."] * (len(kept) < len(value))
        return reprlib.repr(value)

    return convert(value, 0)
