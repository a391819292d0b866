"""Runs the user's command for one event. Nothing from a run's files becomes part of the command line."""

from __future__ import annotations

import os
import signal
import subprocess
import tempfile
from contextlib import suppress

from dumps_to_tb.text import printable, strict_json
from dumps_to_tb.watch.watcher import Event


def run_command(command: str, event: Event, timeout: float) -> str | None:
    """Returns what went wrong, if anything did."""
    context = {"TRAINERMON_RUN_ID": printable(event.run_id)[:1000], "TRAINERMON_DIR": str(event.directory)}
    try:
        # A file and not a pipe, so that a command which never reads cannot block us.
        with tempfile.TemporaryFile() as stdin:
            stdin.write(strict_json(event.incident, indent=None).encode() + b"\n")
            stdin.seek(0)
            process = subprocess.Popen(
                command, shell=True, stdin=stdin, env=os.environ | context, start_new_session=True
            )
    except OSError as error:
        return f"could not be started: {error.strerror}"
    try:
        status = process.wait(timeout)
    except subprocess.TimeoutExpired:
        return f"was killed after {timeout:g} s; --exec-timeout allows more"
    finally:
        if process.returncode is None:
            _kill(process)
    return f"exited with status {status}" if status else None


def _kill(process: subprocess.Popen[bytes]) -> None:
    """The shell, with whatever it started."""
    with suppress(OSError, subprocess.TimeoutExpired):
        if hasattr(os, "killpg"):
            os.killpg(process.pid, signal.SIGKILL)
        else:
            process.kill()
        process.wait(5)
