"""The command `trainermon check`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from dumps_to_tb import progress
from dumps_to_tb.check.listening import Insecure, Listen, Senders, Silence, TlsPath, listening_from
from dumps_to_tb.check.summary import to_json, to_text
from dumps_to_tb.check.walk import Findings, check_dump
from dumps_to_tb.console import AsJson, plain_messages, print_result, say
from dumps_to_tb.discovery import written_at
from dumps_to_tb.dump_files import DumpFiles, dump_at, find_dump
from monitor.accuracy.baseline import Baseline
from monitor.accuracy.checker import Checker
from monitor.accuracy.online import listener
from monitor.accuracy.options import MAX_ELEMENTS, Options
from monitor.accuracy.results import JOURNAL, ResultFiles, default_directory, read_verdicts
from monitor.config.online_settings import online_section
from monitor.config.parsing import parse_file
from monitor.messages import InputError, warn

_INTERRUPTED = 130


def check(
    dump: Annotated[
        Path | None, typer.Argument(metavar="DUMP", help="A dump, one of its directories, or a dump.json.")
    ] = None,
    as_json: AsJson = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="OUT", help="For the results. By default, DUMP-check.")
    ] = None,
    device: Annotated[str, typer.Option(help="Where the calls of a statistics dump run, such as npu:0.")] = "cpu",
    seed: Annotated[int, typer.Option(min=0, help="Of the inputs that are generated from statistics.")] = 0,
    tf32: Annotated[bool, typer.Option("--tf32", "--hf32", help="float32 products may use TF32 or HF32.")] = False,
    baseline: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Another device's results, details CSV or tensor dump.")
    ] = None,
    allow: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Only these APIs or calls; may be repeated.")
    ] = None,
    deny: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Not these; may be repeated.")] = None,
    unique: Annotated[bool, typer.Option("--unique", help="Only the first of the calls that look alike.")] = False,
    references: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Run this Python file, which registers references.")
    ] = None,
    scripts: Annotated[bool, typer.Option("--scripts", help="Write a script that reproduces each error.")] = False,
    resume: Annotated[bool, typer.Option("--resume", help="Keep the verdicts that OUT holds.")] = False,
    processes: Annotated[int, typer.Option("--processes", "-j", min=1, max=256, help="How many workers.")] = 1,
    max_elements: Annotated[int, typer.Option(min=1, help="Skip a call with more elements.")] = MAX_ELEMENTS,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Take the lists, and where to listen, from its `run_ut`.")
    ] = None,
    listen: Listen = False,
    tls_path: TlsPath = None,
    insecure: Insecure = False,
    senders: Senders = None,
    silence: Silence = None,
) -> None:
    """Judge each call against a CPU reference. Exits with 0 for no error, 1 for any, 2 for bad input."""
    with plain_messages():
        online = listening_from(listen, dump, config, tls_path, insecure, senders, silence)
        if online and (baseline or unique or processes > 1):
            raise InputError("--baseline, --unique and --processes are for a dump. Leave them out with --listen.")
        if not online and dump is None:
            raise InputError("Name a dump, or give --listen to judge the calls that training sends.")
        files = dump_at(dump) if dump and not online else None
        directory = _absolute(output or (default_directory(files.root) if files else Path("online-check")))
        white_list, black_list = _lists_in(config)
        options = Options(
            device=device,
            seed=seed,
            tf32=tf32,
            allow=_patterns(allow) or white_list,
            deny=_patterns(deny) or black_list,
            references=tuple(map(_absolute, references or ())),
            max_elements=max_elements,
            scripts=directory / "scripts" if scripts else None,
        )
        Checker(options)  # so that what it lacks is told before anything is replaced
        if online:
            heard = listener.listen(online, options, directory, say, resume=resume)
            found = Findings(
                [one for part in heard.directories for one in read_verdicts(part)], heard.sources, heard.caveats
            )
        elif files:
            with _progress_bar():
                other = _baseline(_absolute(baseline), options) if baseline else None
                results = _open_results(files, directory, options, resume, is_needed=bool(output or resume or scripts))
                earlier = {one.key: one for one in read_verdicts(directory)} if resume else {}
                with _resumable(), results or nullcontext():
                    found = check_dump(files, options, results, earlier, processes=processes, unique=unique)
            found.verdicts = other.judge(found.verdicts, results) if other else found.verdicts
        for caveat in found.caveats:
            warn(caveat)
        if online or results:
            say(f"Wrote {directory}.")
    print_result(to_json(found) if as_json else to_text(found))
    raise typer.Exit(1 if any(verdict.status == "error" for verdict in found.verdicts) else 0)


@contextmanager
def _resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        say("Interrupted. The same command with --resume goes on from here.")
        raise typer.Exit(_INTERRUPTED) from None


def _lists_in(config: Path | None) -> tuple[tuple[str, ...], tuple[str, ...]]:
    content = parse_file(config) if config else {}
    section = online_section(content.get("run_ut") if isinstance(content, dict) else content)
    return tuple(section.white_list), tuple(section.black_list)


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def _patterns(given: list[str] | None) -> tuple[str, ...]:
    return tuple(pattern.strip() for text in given or () for pattern in text.split(","))


def _open_results(
    files: DumpFiles, directory: Path, options: Options, resume: bool, *, is_needed: bool
) -> ResultFiles | None:
    if resume and 0 < written_at(directory / JOURNAL) < max(written_at(place.path) for place in files.places):
        raise InputError(f"{files.root} has changed since {directory} was written. Check again without --resume.")
    settings: dict[str, Any] = {"dump": files.root.name, "device": options.device, "seed": options.seed}
    try:
        return ResultFiles(directory, resume=resume, settings=settings | {"tf32": options.tf32})
    except InputError as error:
        if is_needed:
            raise
        warn(f"The results are not kept. {error}")
        return None


def _baseline(path: Path, options: Options) -> Baseline:
    if path.suffix.lower() == ".csv" or (path / JOURNAL).exists() or not (files := find_dump(path)):
        return Baseline.read(path)
    verdicts = check_dump(files, replace(options, scripts=None)).verdicts
    if all(verdict.generated for verdict in verdicts if any(one.standard == "bound" for one in verdict.outputs)):
        raise InputError(f"{path} holds only statistics. Check it on the other device, and name those results.")
    return Baseline.of(verdicts)


@contextmanager
def _progress_bar() -> Iterator[None]:
    """On a terminal only."""
    console = Console(stderr=True)
    columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Reading the dump", total=None)
        token = progress.listener.set(
            lambda now: bar.update(task, description=now.what, completed=now.done, total=now.total)
        )
        try:
            yield
        finally:
            progress.listener.reset(token)
