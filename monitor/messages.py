"""How TrainerMon speaks: one logger for a running job, one warning class for calls, one error for bad input."""

from __future__ import annotations

import difflib
import logging
import os
import sys
import warnings
from collections.abc import Iterable


class InputError(ValueError):
    """A config, file or directory cannot be used. The message names the place and the fix."""


class TrainerMonWarning(UserWarning):
    """Part of an input was left out or has no effect."""


class _Console(logging.Handler):
    """Prints to stderr until the application sets up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if logging.getLogger().handlers:
            return
        try:
            sys.stderr.write(f"[TrainerMon] {record.getMessage()}\n")
        except Exception:
            self.handleError(record)


_MSPROBE_LEVELS = {"0": logging.DEBUG, "2": logging.WARNING, "3": logging.ERROR, "4": logging.CRITICAL}

logger = logging.getLogger("trainermon")
logger.setLevel(_MSPROBE_LEVELS.get(os.environ.get("MSPROBE_LOG_LEVEL", ""), logging.INFO))
logger.addHandler(_Console())


def warn(message: str) -> None:
    """Never call this from a hook: a warnings filter can turn it into an exception."""
    warnings.warn(message, TrainerMonWarning, stacklevel=3)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence, with its leading space, that suggests the nearest choice; empty when none is near."""
    by_folded = {choice.casefold(): choice for choice in choices}
    near = difflib.get_close_matches(word.casefold(), by_folded, n=1, cutoff=0.5)
    return f" Did you mean {by_folded[near[0]]!r}?" if near else ""
