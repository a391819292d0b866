"""Cutting into our own code where a function starts, as Ctrl-C and signal handlers do."""

import contextlib
import sys
from pathlib import Path

import monitor


def interrupt():
    raise KeyboardInterrupt


@contextlib.contextmanager
def cutting_in(place=None, action=interrupt, package=""):
    """Yields the names of our functions as they start. `action` runs at the start of the one numbered `place`."""
    calls, ours, before = [], str(Path(monitor.__file__).parent / package), sys.gettrace()

    def trace(frame, *_):
        if frame.f_code.co_filename.startswith(ours):
            calls.append(f"{Path(frame.f_code.co_filename).stem}.{frame.f_code.co_name}")
            if len(calls) - 1 == place:
                action()

    sys.settrace(trace)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield calls
    finally:
        sys.settrace(before)
