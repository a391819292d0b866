"""Reads a request's parameters. Anything unusable is an InputError that gives the reason."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TypeVar

from werkzeug.datastructures import MultiDict

from dumps_to_tb.index.snapshot import ALL, Range
from monitor.messages import InputError

MAX_LENGTH = 4096

Text = TypeVar("Text", bound=str)


class Parameters:
    def __init__(self, arguments: MultiDict[str, str]) -> None:
        self._arguments = arguments

    def __contains__(self, name: str) -> bool:
        return name in self._arguments

    def texts(self, name: str) -> frozenset[str]:
        """Of a parameter that may be given any number of times."""
        return frozenset(_bounded(name, value) for value in self._arguments.getlist(name))

    def text(self, name: str, default: str | None = None) -> str:
        value = self._arguments.get(name, default)
        if value is None:
            raise InputError(f"The parameter {name!r} is missing.")
        return _bounded(name, value)

    def choice(self, name: str, choices: Sequence[Text], default: Text | None = None) -> Text:
        value = self.text(name, default)
        for choice in choices:
            if choice == value:
                return choice
        raise InputError(f"The parameter {name!r} is {value!r}; it must be one of: {', '.join(choices)}.")

    def flag(self, name: str) -> bool:
        return self.choice(name, ("0", "1"), "0") == "1"

    def integer(self, name: str, default: int) -> int:
        if name not in self._arguments:
            return default
        value = self.text(name)
        if not re.fullmatch(r"[0-9]{1,18}", value):
            raise InputError(f"The parameter {name!r} is {value!r}; it must be a whole number from 0.")
        return int(value)

    def optional_integer(self, name: str) -> int | None:
        return self.integer(name, 0) if name in self else None

    def number(self, name: str) -> float | None:
        if name not in self:
            return None
        if not re.fullmatch(
            r"([0-9]{1,18}\.?[0-9]{0,18}|\.[0-9]{1,18})([eE][-+]?[0-9]{1,2})?", value := self.text(name)
        ):
            raise InputError(f"The parameter {name!r} is {value!r}; it must be a number from 0, such as 1e-3.")
        return float(value)

    def wait(self) -> float | None:
        """The seconds, from `wait` in milliseconds, after which the page would rather hear how far the work is."""
        return min(self.integer("wait", 0) / 1000, 3600) if "wait" in self._arguments else None

    def rank(self, ranks: Sequence[int], default: int | None = None) -> int:
        rank = self.integer("rank", ranks[0] if default is None else default)
        if rank not in ranks:
            raise InputError(f"The run has no rank {rank}; its ranks lie from {ranks[0]} to {ranks[-1]}.")
        return rank

    def steps(self) -> Range:
        return self.range("first", "last")

    def range(self, start: str, end: str) -> Range:
        first, last = self.integer(start, ALL[0]), self.integer(end, ALL[1])
        if first > last:
            raise InputError(f"The parameter {start!r} ({first}) comes after {end!r} ({last}).")
        return first, last


def _bounded(name: str, value: str) -> str:
    if len(value) > MAX_LENGTH:
        raise InputError(f"The parameter {name!r} is longer than {MAX_LENGTH} characters.")
    return value
