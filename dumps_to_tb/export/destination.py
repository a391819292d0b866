"""An export's directory. It appears whole or not at all, and replaces nothing but an earlier export."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dumps_to_tb.discovery import RunFiles
from monitor.messages import InputError
from monitor.records.json_file import read_versioned, write_json
from monitor.records.layout import RankDirectory

FORMAT_VERSION = 1
MANIFEST = "_export.json"
"""Readers of Parquet pass over a name that starts with `_`."""

_FIX = "Choose another directory with -o."


@dataclass(frozen=True)
class _Manifest:
    files: dict[str, int]
    """The size of each, by its path in the export."""


def choose_target(files: RunFiles, output: Path | None, suffix: str) -> Path:
    """By default beside the output directory."""
    root = Path(os.path.realpath(files.root))
    target = Path(os.path.realpath(os.path.expanduser(output or f"{root}-{suffix}")))
    # A rank's directory may be a link to somewhere else.
    own = {root, *(Path(os.path.realpath(launch.directory.path)) for launch in files.launches)}
    if inside := next((path for path in (target, *target.parents) if path in own or RankDirectory.at(path)), None):
        raise InputError(f"The export would go into {inside}, which holds a run. {_FIX}")
    if any(path.is_relative_to(target) for path in own):
        raise InputError(f"{target} holds the run itself. {_FIX}")
    if os.path.ismount(target) or Path.cwd().is_relative_to(target):
        raise InputError(f"An export replaces its directory, and {target} is in use. Name a new one inside it with -o.")
    return target


@contextmanager
def drafted(target: Path, summary: dict[str, Any]) -> Iterator[Path]:
    """A hidden directory to write in, which then becomes `target`. `summary`, as it is by then, is the manifest."""
    draft = target.with_name(f".{target.name[:50]}.unfinished-{uuid.uuid4().hex[:8]}")
    try:
        _check_replaceable(target)
        draft.mkdir(parents=True)
        yield draft
        write_json(draft / MANIFEST, {"format_version": FORMAT_VERSION, **summary, "files": file_sizes(draft)})
        _check_replaceable(target)  # a long export gives others time to put something there
        _replace(target, draft)
    except ChildProcessError:
        raise
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror or error}. {_FIX}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def file_sizes(directory: Path) -> dict[str, int]:
    """A link counts as a file, and is not followed."""
    paths = (path for path in sorted(directory.rglob("*")) if path.is_symlink() or not path.is_dir())
    return {path.relative_to(directory).as_posix(): path.lstat().st_size for path in paths}


def _check_replaceable(target: Path) -> None:
    if not target.exists():
        return
    if not target.is_dir():
        raise InputError(f"{target} is a file. {_FIX}")
    if not os.listdir(target):
        return
    if not (target / MANIFEST).is_file():
        raise InputError(f"{target} is not empty, and is no earlier export. {_FIX}")
    written = read_versioned(target / MANIFEST, _Manifest, FORMAT_VERSION).files
    for name, size in file_sizes(target).items():
        if name != MANIFEST and written.get(name) != size:
            raise InputError(f"{target / name} was added or changed after the last export, and would be lost. {_FIX}")


def _replace(target: Path, draft: Path) -> None:
    earlier = draft.with_name(f"{draft.name}-replaced")
    if target.exists():
        target.rename(earlier)
    try:
        draft.rename(target)
    except BaseException:
        if earlier.exists():
            earlier.rename(target)
        raise
    shutil.rmtree(earlier, ignore_errors=True)
