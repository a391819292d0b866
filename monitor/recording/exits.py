"""Closes monitors when the process ends or their model is dropped, and silences them in a forked child."""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
import sys
import weakref
from typing import Protocol

from monitor.messages import logger


class Closable(Protocol):
    def close(self, failure: BaseException | None = None) -> None: ...

    def abandon(self) -> None:
        """Stops without touching a file, a lock or a thread: they are the parent's."""


_open: weakref.WeakKeyDictionary[Closable, None] = weakref.WeakKeyDictionary()
_registered_in: set[int] = set()


def close_at_exit(session: Closable) -> None:
    """The last to be registered is closed first."""
    _open[session] = None
    if os.getpid() not in _registered_in:
        _registered_in.add(os.getpid())
        atexit.register(_close_all)
        # A forked multiprocessing worker runs these finalizers, and no atexit handler.
        multiprocessing.util.Finalize(None, _close_all, exitpriority=0)


def _failure() -> BaseException | None:
    """The exception that is ending the process."""
    if error := sys.exc_info()[1]:  # in a multiprocessing worker; torch's turn it into sys.exit(1)
        return (error.__context__ if error.code else None) if isinstance(error, SystemExit) else error
    # The interpreter leaves an exception that nothing caught here; so does a prompt, which goes on after it.
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def _close_all() -> None:
    failure = _failure()
    for session in reversed(list(_open)):
        try:
            session.close(failure)
        except Exception:  # the others still have rows to write
            logger.exception("Closing at exit failed.")


def _abandon_all() -> None:
    for session in list(_open):
        session.abandon()
    _open.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_all)
