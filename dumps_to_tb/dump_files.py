"""Finds the dump, or the grad_probe output, that a path is, holds or lies in."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dumps_to_tb.discovery import MAX_DEPTH, output_directories, written_at
from dumps_to_tb.kernel_dumps import converted_kernels
from dumps_to_tb.text import listed
from monitor.messages import InputError, warn
from monitor.records.dump import TENSOR_DIRECTORY
from monitor.records.dump_reader import DumpPart, NewerFormatError, read_part
from monitor.records.grad_probe_reader import SUMMARY_FILE, check_version

STEP_DIRECTORY = re.compile(r"step(\d{1,18})")
RANK_DIRECTORY = re.compile(r"rank(\d{1,9})?|proc\d+")
ENTRY_FILES = ("dump.json", "debug.json")


class Place(NamedTuple):
    """One step of one rank. Both are 0 where no directory's name says otherwise."""

    step: int
    rank: int
    path: Path
    boundary: Path | None = None
    """Links that lead out of this directory are not followed."""


@dataclass(frozen=True)
class DumpFiles:
    root: Path
    places: list[Place]
    """In order of step and rank."""

    @property
    def steps(self) -> list[int]:
        return sorted({place.step for place in self.places})

    @property
    def ranks(self) -> list[int]:
        return sorted({place.rank for place in self.places})

    @property
    def extent(self) -> str:
        return f"steps {listed(self.steps)} of ranks {listed(self.ranks)}"


def dump_at(path: str | os.PathLike[str]) -> DumpFiles:
    if found := find_dump(Path(path)):
        return found
    if not os.path.exists(os.path.expanduser(path)):
        problem = f"{path} does not exist."
    elif holds_run(Path(path)) or find_grad_probe(Path(path)):
        problem = f"{path} holds the monitor's or grad_probe's output, which `trainermon diff` compares."
    else:
        problem = f"Found no dump in {path}."
    raise InputError(f"{problem} Expected a dump_path, which holds step<n>/rank<r>/dump.json, or a part of one.")


def dumps_at(path: str | os.PathLike[str]) -> list[DumpFiles]:
    """A dump and grad_probe's output may share a `dump_path`. Empty for a run."""
    return [] if holds_run(Path(path)) else [*filter(None, (find_dump(Path(path)), find_grad_probe(Path(path))))]


def holds_run(path: Path) -> bool:
    """A run stays a run, whatever dumps the monitor has left in it."""
    return bool(output_directories(Path(os.path.expanduser(path))))


def find_dump(path: Path) -> DumpFiles | None:
    path = Path(os.path.expanduser(path))
    if os.path.isfile(path):
        return _one_of(path, [_dump_place(path)]) if path.suffix.lower() == ".json" else None
    files = list(_walk(path, _entry_file, MAX_DEPTH))
    if not files and not holds_run(path) and (converted := converted_kernels(path)):
        return find_dump(converted)
    return _one_of(path, [_dump_place(file) for file in files])


def find_grad_probe(path: Path) -> DumpFiles | None:
    path = Path(os.path.expanduser(path))
    files = [path] if SUMMARY_FILE.fullmatch(path.name) and path.is_file() else list(_walk(path, _summaries, MAX_DEPTH))
    for directory in {file.parent for file in files}:
        check_version(directory)
    return _one_of(path, [_summary_place(file) for file in files])


def pair_places(a: DumpFiles, b: DumpFiles) -> list[tuple[Place, Place]]:
    """By step and rank. Where each has only one step, or one rank, those are paired whatever their numbers."""
    one_step, one_rank = len(a.steps) == len(b.steps) == 1, len(a.ranks) == len(b.ranks) == 1

    def key(place: Place) -> tuple[int, int]:
        return 0 if one_step else place.step, 0 if one_rank else place.rank

    in_b = {key(place): place for place in b.places}
    if pairs := [(place, in_b[key(place)]) for place in a.places if key(place) in in_b]:
        return pairs
    raise InputError(
        f"They share no step and rank: A has {a.extent}, and B has {b.extent}. Name a directory of each to pair those."
    )


def read_or_note(place: Place, caveats: list[str]) -> DumpPart | None:
    """One damaged file hides no other."""
    try:
        part = read_part(place.path, place.boundary)
    except NewerFormatError:
        raise
    except InputError as error:
        caveats.append(str(error))
        return None
    caveats += part.caveats
    return part


def _walk(directory: Path, pick: Callable[[Path, list[str]], list[str]], depth: int) -> Iterator[Path]:
    try:
        with os.scandir(directory) as entries:
            children = {entry.name: entry.is_dir() for entry in entries if not entry.name.startswith(".")}
    except OSError:
        children = {}
    found = pick(directory, sorted(children))
    yield from (directory / name for name in found)
    for name in sorted(children) if depth and not found else ():
        child = directory / name
        # Ranks of several hosts are often gathered by links.
        may_be_link = RANK_DIRECTORY.fullmatch(name) or STEP_DIRECTORY.fullmatch(name)
        if children[name] and name != TENSOR_DIRECTORY and (may_be_link or not child.is_symlink()):
            yield from _walk(child, pick, depth - 1)


def _entry_file(directory: Path, names: list[str]) -> list[str]:
    """A rank's directory counts without its file too, so that the loss is told."""
    expected = RANK_DIRECTORY.fullmatch(directory.name) and STEP_DIRECTORY.fullmatch(directory.parent.name)
    return [name for name in ENTRY_FILES if name in names][:1] or (["dump.json"] if expected else [])


def _summaries(directory: Path, names: list[str]) -> list[str]:
    return [name for name in names if SUMMARY_FILE.fullmatch(name) and (directory / name).is_file()]


def _dump_place(file: Path) -> tuple[Path, Place]:
    directory, rank = _number(Path(os.path.abspath(file)).parent, RANK_DIRECTORY)
    root, step = _number(directory, STEP_DIRECTORY)
    return root, Place(step, rank, file)


def _summary_place(file: Path) -> tuple[Path, Place]:
    root, rank = _number(Path(os.path.abspath(file)).parent, RANK_DIRECTORY)
    return root, Place(int(file.stem.rpartition("_")[2]), rank, file)


def _number(directory: Path, pattern: re.Pattern[str]) -> tuple[Path, int]:
    """The directory above and the number in the name, or itself and 0 where the name is another."""
    found = pattern.fullmatch(directory.name)
    return (directory.parent, int(found[1] or 0)) if found else (directory, 0)


def _one_of(path: Path, found: list[tuple[Path, Place]]) -> DumpFiles | None:
    roots = sorted({root for root, _ in found})
    if not roots:
        return None
    root = Path(os.path.abspath(path))
    if root not in roots and len(roots) > 1:
        names = listed([os.path.relpath(one, root) for one in roots])
        raise InputError(f"{path} holds {len(roots)} dumps. Name one of them: {names}.")
    root = root if root in roots else roots[0]
    by_number: dict[tuple[int, int], list[Place]] = {}
    for place in sorted(place for own, place in found if own == root):
        by_number.setdefault(place[:2], []).append(place)
    places = [max(rivals, key=lambda place: written_at(place.path)) for rivals in by_number.values()]
    # A job with no process group leaves another proc<pid> each time that it is run.
    if older := sorted({p.path.parent.name for kept in places for p in by_number[kept[:2]] if p != kept}):
        warn(f"{root} holds several processes for one step and rank. Read the newest, and left out {listed(older)}.")
    return DumpFiles(root, places)
