"""The commands `trainermon` and `csv2tb`. Exit status: 0 nothing found, 1 something found, 2 bad input."""

from __future__ import annotations

import os
import shlex
import signal
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from dumps_to_tb.anomalies import analyse
from dumps_to_tb.check.command import check
from dumps_to_tb.compare import Mapping, compare_dumps
from dumps_to_tb.console import AsJson, plain_messages, print_result, say
from dumps_to_tb.csv2tb import convert, convert_dumps, pick_run
from dumps_to_tb.diff import DEFAULT_RTOL, Comparison, Tolerance, compare_probes, compare_runs
from dumps_to_tb.discovery import RunFiles
from dumps_to_tb.dump_files import DumpFiles, dump_at, dumps_at, find_dump, find_grad_probe, holds_run
from dumps_to_tb.export import export_parquet, export_slice
from dumps_to_tb.gaps import run_gaps
from dumps_to_tb.report import Findings, diagnose, diagnose_dump, to_json, to_text, write_page
from dumps_to_tb.selection import choose, choose_two, refuse_run_options, runs_at
from dumps_to_tb.text import counted, listed, printable, strict_json
from dumps_to_tb.verdicts import Rules
from dumps_to_tb.watch import Watcher, run_command
from dumps_to_tb.workers import usable_cores
from monitor.messages import InputError, warn

_TOLD_GAPS = 10

Directory = Annotated[Path, typer.Argument(metavar="DIR", help="The monitor's output or a dump, ours or msprobe's.")]
RunId = Annotated[str | None, typer.Option(help="The run to read, instead of the newest.")]
LaunchId = Annotated[str | None, typer.Option(help="One launch only: its id, or its place in the run (0, 1, or -1).")]
Processes = Annotated[
    int | None, typer.Option("--processes", "-j", min=1, help="At most this many. By default, one for each core.")
]


def _app() -> typer.Typer:
    return typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


app, csv2tb_app = _app(), _app()


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"trainermon {metadata.version('trainermon')}")
        raise typer.Exit


@app.callback()
def _commands(
    _version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Reads what TrainerMon or msprobe recorded."""


@app.command()
def report(
    directory: Directory,
    as_json: AsJson = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write one page with charts.")] = None,
    replay: Annotated[
        bool, typer.Option("--replay", help="Run the rules over the stored rows, though the job stored its incidents.")
    ] = False,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="Replay with this config's rules.")] = None,
    run_id: RunId = None,
    launch: LaunchId = None,
) -> None:
    """Say what went wrong in a run or a dump, and where. Exits with 0 for no incident, 1 for any, 2 for bad input."""
    with plain_messages():
        found: Findings
        if dump := None if holds_run(directory) else find_dump(directory):
            refuse_run_options(replay=replay, config=config, run_id=run_id, launch=launch)
            found = diagnose_dump(dump)
            for caveat in found.damage if as_json else ():
                warn(caveat)
        else:
            _refuse_grad_probe(directory)
            rules = Rules.of(config) if replay or config else None
            found = diagnose(_chosen_run(directory, run_id, launch), rules)
        if html:
            write_page(found, html)
            say(f"Wrote {html}.")
    print_result(to_json(found) if as_json else to_text(found))
    raise typer.Exit(1 if found.verdict.incidents else 0)


def _chosen_run(directory: Path, run_id: str | None, launch: str | None) -> RunFiles:
    runs = runs_at(directory)
    files = choose(runs, run_id, launch)
    if len(runs) > 1 and run_id is None and launch is None:
        warn(f"This is the newest run. --run-id picks another: {listed(run.run_id for run in runs[1:])}.")
    return files


def _tell_gaps(files: RunFiles) -> None:
    lines = run_gaps(files).lines()
    for line in lines[:_TOLD_GAPS]:
        say(f"Not recorded: {line}")
    if len(lines) > _TOLD_GAPS:
        say(f"`trainermon report` lists {counted(len(lines) - _TOLD_GAPS, 'more gap')}.")


def _refuse_grad_probe(directory: Path) -> None:
    if not holds_run(directory) and find_grad_probe(directory):
        raise InputError(f"{directory} holds grad_probe's output, which `trainermon diff` and `csv2tb` read.")


@app.command()
def diff(
    a: Annotated[Path, typer.Argument(metavar="A", help="The monitor's or grad_probe's output, or one rank's.")],
    b: Annotated[
        Path | None, typer.Argument(metavar="[B]", help="Another. Without it, the two newest runs in A are compared.")
    ] = None,
    as_json: AsJson = False,
    rtol: Annotated[float, typer.Option(help="The relative difference that is allowed.")] = DEFAULT_RTOL,
    atol: Annotated[float, typer.Option(help="An absolute difference that is allowed on top of that.")] = 0.0,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Leave out matching kinds and names; may be repeated.")
    ] = None,
    mapping: Annotated[
        Path | None, typer.Option(metavar="FILE", help="YAML that gives B's names for A's modules and parameters.")
    ] = None,
    run_id_a: RunId = None,
    run_id_b: RunId = None,
    launch_a: LaunchId = None,
    launch_b: LaunchId = None,
) -> None:
    """Say where two runs part. Exits with 0 if they agree, 1 if they do not, 2 for bad input."""
    with plain_messages():
        tolerance = Tolerance(rtol, atol)
        comparison: Comparison
        if probes := _probes(a, b):
            refuse_run_options(
                run_id_a=run_id_a, run_id_b=run_id_b, launch_a=launch_a, launch_b=launch_b, mapping=mapping
            )
            comparison = compare_probes(*probes, tolerance, ignore or ())
        else:
            runs = choose_two(a, b, (run_id_a, run_id_b), (launch_a, launch_b))
            comparison = compare_runs(*runs, tolerance, ignore or (), Mapping.read(mapping) if mapping else None)
    print_result(comparison.to_json() if as_json else comparison.to_text())
    raise typer.Exit(1 if comparison.first else 0)


def _probes(a: Path, b: Path | None) -> tuple[DumpFiles, DumpFiles] | None:
    """None where neither is grad_probe's output."""
    found = {path: find_grad_probe(path) for path in (a, b) if path and not holds_run(path)}
    for path, probe in found.items():
        if not probe and find_dump(path):
            raise InputError(f"{path} holds a dump of calls. `trainermon compare` says where two of those part.")
    first, second = found.get(a), found.get(b) if b else None
    if first and second:
        return first, second
    if one := first or second:
        raise InputError(f"{one.root} holds grad_probe's output. Name a second directory with grad_summary files.")
    return None


@app.command()
def compare(
    a: Annotated[Path, typer.Argument(metavar="A", help="A dump, one of its directories, or a dump.json.")],
    b: Annotated[Path, typer.Argument(metavar="B", help="Another: the reference.")],
    as_json: AsJson = False,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the measures of every tensor.")] = None,
    mapping: Annotated[
        Path | None, typer.Option(metavar="FILE", help="YAML that gives B's names for A's modules and calls.")
    ] = None,
    rtol: Annotated[float, typer.Option(help="A relative difference that is allowed whatever the dtype.")] = 0.0,
) -> None:
    """Say where two dumps part. Exits with 0 if they agree, 1 if they do not, 2 for bad input."""
    with plain_messages():
        names = Mapping.read(mapping) if mapping else Mapping()
        comparison = compare_dumps(dump_at(a), dump_at(b), names, Tolerance(rtol).rtol, csv)
        if csv:
            say(f"Wrote {csv}.")
        for caveat in comparison.caveats if as_json else ():
            warn(caveat)
    print_result(comparison.to_json() if as_json else comparison.to_text())
    raise typer.Exit(1 if comparison.first else 0)


app.command()(check)


def _seconds(value: float | None) -> float | None:
    if value is not None and not 0 < value < 1e9:
        raise typer.BadParameter("expected a positive number of seconds.")
    return value


@app.command()
def watch(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="The output directory. It need not exist yet.")],
    command: Annotated[
        str | None,
        typer.Option("--exec", metavar="CMD", help="A shell command that reads one incident, as JSON, on stdin."),
    ] = None,
    stall_timeout: Annotated[
        float | None,
        typer.Option(callback=_seconds, help="Seconds with no step that make a stall. By default, from the pace."),
    ] = None,
    exec_timeout: Annotated[float, typer.Option(callback=_seconds, help="Seconds until CMD is killed.")] = 60,
    interval: Annotated[float, typer.Option(callback=_seconds, help="Seconds between looks.")] = 2,
    new_only: Annotated[bool, typer.Option("--new-only", help="Skip what has happened before the start.")] = False,
    once: Annotated[bool, typer.Option("--once", help="Look once, and exit.")] = False,
) -> None:
    """Run a command for each new incident, and when steps stop arriving. Without --exec, print the JSON."""
    directory, found = Path(os.path.expanduser(directory)).absolute(), False
    # So that a command which is still running ends with us.
    earlier_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with plain_messages(), suppress(KeyboardInterrupt):
            if not os.path.isdir(directory) and (once or os.path.exists(directory)):
                raise InputError(f"{directory} is not a directory. Name the monitor's output directory.")
            watcher = Watcher(directory, stall_timeout, new_only=new_only)
            events = watcher.look()
            say(f"Watching {directory}{'' if os.path.isdir(directory) else ', which does not exist yet'}.")
            while True:
                for event in events:
                    found = True
                    say("Run {}, step {step}, rank {rank}, {rule}: {message}".format(event.run_id, **event.incident))
                    if command is None:
                        print(strict_json(event.incident, indent=None), flush=True)
                    elif problem := run_command(command, event, exec_timeout):
                        say(f"Warning: The command {problem}.")
                if once:
                    break
                time.sleep(interval)
                events = watcher.look()
    finally:
        signal.signal(signal.SIGTERM, earlier_handler)
    raise typer.Exit(1 if found else 0)


@app.command()
def anomalies(
    directory: Annotated[
        Path, typer.Option("--data_path", "-d", metavar="DIR", help="anomaly_detected, or the output directory.")
    ],
    output: Annotated[
        Path | None, typer.Option("--out_path", "-o", metavar="OUT", help="By default, anomaly_detected.")
    ] = None,
    count: Annotated[int, typer.Option("--topk", "-k", min=1, help="How many to keep.")] = 8,
    steps: Annotated[str, typer.Option("--step_list", "-s", help="Only these steps, as '3,4' or '10-20'.")] = "",
) -> None:
    """Write the earliest alerts of all ranks to anomaly_analyse.json. Exits with 0 for none, 1 for any."""
    with plain_messages():
        earliest, path = analyse(directory, output, count, steps)
    for anomaly in earliest:
        print_result(printable(anomaly.message or anomaly.key))
    say(f"Wrote {counted(len(earliest), 'alert')} to {path}.")
    raise typer.Exit(1 if earliest else 0)


@app.command()
def export(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="The monitor's output, ours or msprobe's.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="OUT", help="Where to write. By default, beside DIR.")
    ] = None,
    incident: Annotated[
        int | None,
        typer.Option(metavar="N", help="Write a slice around the report's incident N, with no training data."),
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=0, help="The slice's steps before the incident. By default 50, or as many as fit.")
    ] = None,
    run_id: RunId = None,
    launch: LaunchId = None,
    processes: Processes = None,
) -> None:
    """Write a run as partitioned Parquet, or a small slice of it for a colleague. Exporting again replaces it."""
    with plain_messages():
        if steps is not None and incident is None:
            raise InputError("--steps is for a slice. Name its incident with --incident, or leave --steps out.")
        if dumps_at(directory):
            raise InputError(f"{directory} holds a dump. `trainermon export` takes the monitor's output directory.")
        files = _chosen_run(directory, run_id, launch)
        if incident is None:
            _tell_gaps(files)
            say(export_parquet(files, output, processes or usable_cores()))
        else:
            say(export_slice(files, incident, output, steps))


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
    processes: Processes = None,
) -> None:
    """Convert a run, a dump or grad_probe's output to TensorBoard event files. Converting again replaces them."""
    with plain_messages():
        if dumps := dumps_at(directory):
            refuse_run_options(run_id=run_id, launch=launch, time_start=time_start, time_end=time_end)
            subject, target = str(dumps[0].root), convert_dumps(dumps, output, kind)
        else:
            files = pick_run(directory, time_start, time_end, run_id, launch)
            _tell_gaps(files)
            subject, target = f"run {files.run_id}", convert(files, output, kind, processes or usable_cores())
    say(f"Converted {subject}. To see it: tensorboard --logdir {shlex.quote(str(target))}")


def main() -> None:
    app(prog_name="trainermon")


def csv2tb_main() -> None:
    csv2tb_app(prog_name="csv2tb")
