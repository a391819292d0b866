"""Small versioned JSON documents, replaced whole so that no reader ever meets half of one."""

from __future__ import annotations

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter, ValidationError

from monitor.messages import InputError

MAX_BYTES = 256 * 2**20

T = TypeVar("T")


def json_text(content: Any) -> str:
    return json.dumps(content, indent=1, allow_nan=False) + "\n"


def write_json(path: Path, content: Any) -> None:
    replace_text(path, json_text(content))


def replace_text(path: Path, text: str) -> None:
    with drafted(path) as draft:
        draft.write_text(text, encoding="utf-8")


@contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """A file to write, which then takes the path. Not named by the process id, which jobs in containers share."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield draft
        draft.replace(path)
    except BaseException:
        with suppress(OSError):
            draft.unlink()
        raise


def read_versioned(path: Path, schema: type[T], newest_version: int) -> T:
    restore = "Restore the file from a copy, or move it away to read the run without it."
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB. {restore}")
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    try:
        content = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. {restore}") from error
    version = content.get("format_version") if isinstance(content, dict) else None
    if version is not None and not isinstance(version, int | float):
        raise InputError(f"{path}: format_version should be a number, not {version!r:.60}. {restore}")
    if version is None:
        raise InputError(f"{path} has no format_version, so TrainerMon did not write it. {restore}")
    if version > newest_version:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {newest_version}. Upgrade trainermon."
        )
    try:
        return _adapter(cast(type, schema)).validate_python(content)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}. {restore}") from error


@cache
def _adapter(schema: type) -> TypeAdapter[Any]:
    """Making one takes far longer than using it, and a run has such files for each rank."""
    return TypeAdapter(schema)
