"""How the commands speak: results on stdout, and everything else on stderr."""

from __future__ import annotations

import io
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated

import typer

from dumps_to_tb.text import printable
from monitor.messages import InputError, TrainerMonWarning

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on stdout.")]


@contextmanager
def plain_messages() -> Iterator[None]:
    """Each warning once, and bad input as one line with exit status 2."""
    said: set[str] = set()

    def show(message: Warning | str, *_: object, **__: object) -> None:
        if str(message) not in said:
            said.add(str(message))
            say(f"Warning: {message}")

    with warnings.catch_warnings():
        warnings.simplefilter("always", TrainerMonWarning)
        warnings.showwarning = show
        try:
            yield
        except (InputError, ChildProcessError) as error:
            say(f"Error: {error}")
            raise typer.Exit(2) from None


def say(message: str) -> None:
    with suppress(OSError):  # `watch` outlives its terminal
        print(printable(message), file=sys.stderr)


def print_result(text: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    print(text)
