"""The commands `trainermon` and `csv2tb`. Exit status: 0 nothing found, 1 something found, 2 bad input."""

from __future__ import annotations

import io
import shlex
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from dumps_to_tb.csv2tb import convert, pick_run
from dumps_to_tb.report import diagnose, printable
from dumps_to_tb.selection import choose, listed, runs_at
from dumps_to_tb.workers import usable_cores
from monitor.messages import InputError, TrainerMonWarning, warn

Directory = Annotated[Path, typer.Argument(metavar="DIR", help="The monitor's output directory, ours or msprobe's.")]
RunId = Annotated[str | None, typer.Option(help="The run to read, instead of the newest.")]
LaunchId = Annotated[str | None, typer.Option(help="One launch only: its id, or its place in the run (0, 1, or -1).")]


def _app() -> typer.Typer:
    return typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


app, csv2tb_app = _app(), _app()


@app.callback()
def _commands() -> None:
    """Reads what TrainerMon or msprobe recorded."""


@app.command()
def report(
    directory: Directory,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on stdout.")] = False,
    run_id: RunId = None,
    launch: LaunchId = None,
) -> None:
    """Say what went wrong in a run, and where. Exits with 0 for no incident, 1 for any, 2 for bad input."""
    with _plain_messages():
        runs = runs_at(directory)
        verdict = diagnose(choose(runs, run_id, launch))
        if len(runs) > 1 and run_id is None and launch is None:
            warn(f"This is the newest run. --run-id picks another: {listed([run.run_id for run in runs[1:]])}.")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    print(verdict.to_json() if as_json else verdict.to_text())
    raise typer.Exit(1 if verdict.incidents else 0)


@app.command()
@csv2tb_app.command(no_args_is_help=True)
def csv2tb(
    directory: Directory,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="OUT", help="Where to write. By default, under DIR.")
    ] = None,
    kind: Annotated[
        list[str] | None, typer.Option("--kind", "-k", metavar="KIND", help="Only this kind; may be repeated.")
    ] = None,
    run_id: RunId = None,
    launch: LaunchId = None,
    time_start: Annotated[str | None, typer.Option(help="The earliest stamp to read, as Dec03_21-34-40.")] = None,
    time_end: Annotated[str | None, typer.Option(help="The latest stamp to read.")] = None,
    processes: Annotated[
        int | None, typer.Option("--processes", "-j", min=1, help="At most this many. By default, one for each core.")
    ] = None,
) -> None:
    """Convert a run to TensorBoard event files. Converting again replaces them."""
    with _plain_messages():
        files = pick_run(directory, time_start, time_end, run_id, launch)
        target = convert(files, output, kind, processes or usable_cores())
    _say(f"Converted run {files.run_id}. To see it: tensorboard --logdir {shlex.quote(str(target))}")


def main() -> None:
    app(prog_name="trainermon")


def csv2tb_main() -> None:
    csv2tb_app(prog_name="csv2tb")


@contextmanager
def _plain_messages() -> Iterator[None]:
    """Each warning once, and bad input as one line with exit status 2."""
    said: set[str] = set()

    def show(message: Warning | str, *_: object, **__: object) -> None:
        if str(message) not in said:
            said.add(str(message))
            _say(f"Warning: {message}")

    with warnings.catch_warnings():
        warnings.simplefilter("always", TrainerMonWarning)
        warnings.showwarning = show
        try:
            yield
        except (InputError, ChildProcessError) as error:
            _say(f"Error: {error}")
            raise typer.Exit(2) from None


def _say(message: str) -> None:
    print(printable(message), file=sys.stderr)
