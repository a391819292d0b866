"""Plain text for a terminal."""

from __future__ import annotations

import json
import math
import textwrap
from collections.abc import Iterable
from typing import Any

_WIDTH = 100


def printable(text: str) -> str:
    """Text from a file can neither steer the terminal nor start a line of its own."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def wrapped(text: str, indent: str = "", hang: str = "") -> list[str]:
    wrapper = textwrap.TextWrapper(_WIDTH, indent, indent + hang, break_long_words=False, break_on_hyphens=False)
    return wrapper.wrap(printable(text))


def shown(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def counted(count: int, one: str, many: str = "") -> str:
    return f"{count} {one if count == 1 else many or one + 's'}"


def listed(items: Iterable[object], limit: int = 8) -> str:
    texts = list(map(str, items))
    return ", ".join(texts[:limit]) + (f" and {len(texts) - limit} more" if len(texts) > limit else "")


def strict_json(content: Any, indent: int | None = 1) -> str:
    """JSON has no NaN or Inf, so they become text."""
    return json.dumps(strict(content), indent=indent)


def strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(strict, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
