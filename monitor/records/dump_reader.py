"""Reads one step of one rank of a dump, ours or msprobe's. What is damaged is named, and the rest is kept."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from monitor.messages import InputError
from monitor.records.dump import ERROR_LOG, FORMAT_VERSION, MODULE_PREFIXES, TENSOR_DIRECTORY, Entry, EntryName, Leaf
from monitor.records.tensor_file import read_tensor

MAX_JSON_BYTES = 2 * 2**30
"""100,000 calls take about 100 MiB."""

_MEMBER = re.compile(r'\s*[{,]\s*("(?:[^"\\]|\\.)*")\s*:\s*')
_decode = json.JSONDecoder().raw_decode


class NewerFormatError(InputError):
    """Unlike damage, this holds for the whole dump."""


@dataclass(frozen=True)
class DumpPart:
    path: Path
    """Its `dump.json` or `debug.json`."""
    task: str
    is_ours: bool
    entries: list[Entry]
    modules: list[str]
    """Names of the module entries that the tree knows, of which a filter may have dropped some."""
    caveats: list[str]
    """A sentence for each thing that is missing or damaged."""

    def tensor(self, leaf: Leaf) -> np.ndarray | None:
        """None where the dump holds its statistics only."""
        return read_tensor(tensor_path(self.path, leaf)) if leaf.is_stored else None


def tensor_path(entry_file: Path, leaf: Leaf) -> Path:
    """Of a leaf that is stored."""
    name = leaf.get("data_name")
    path = entry_file.parent / TENSOR_DIRECTORY / name
    if "\0" in name or not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(entry_file.parent)):
        raise InputError(f"{entry_file}: the tensor file {name!r} lies outside the dump. Copy it into {path.parent}.")
    return path


def read_part(path: Path, boundary: Path | None = None) -> DumpPart:
    """Raises where not one entry can be read. Links that lead out of `boundary` are not followed."""
    content, damage = _read_object(path, boundary, nested="data")
    check_version(path, content)
    data = content.get("data")
    if not isinstance(data, dict) or (damage and not data):
        raise InputError(f"{path} {damage or 'is no dump: it has no object `data`'}. Restore it, or dump again.")
    caveats = [f"{path} {damage}. The {len(data)} entries before that were read."] if damage else []
    caveats += own_caveats(path, content)
    if foreign := [name for name, value in data.items() if not _is_entry(name, value)]:
        caveats.append(f"{path}: left out what is no entry of a dump ({len(foreign)}), first {foreign[0][:100]!r}.")
        data = {name: value for name, value in data.items() if _is_entry(name, value)}
        if not data:
            raise InputError(f"{path} is no dump: its `data` holds no entry, but {foreign[0][:100]!r}.")
    if was_reordered(list(data)):
        fix = "Use the original file."
        caveats.append(f"{path} lists its entries by name, or reversed, so which call came first is lost. {fix}")
    parents, stacks = read_side_files(path, boundary, caveats)
    entries = [
        Entry(name, value, parents.get(name), stacks.get(name) or stacks.get(forward_of(name), ()))
        for name, value in data.items()
    ]
    modules = [name for name in {*data, *parents, *parents.values()} if EntryName.parse(name).is_module]
    return DumpPart(
        path, str(content.get("task", "")), content.get("format_version") is not None, entries, modules, caveats
    )


def check_version(path: Path, content: dict[str, Any]) -> None:
    version = content.get("format_version")
    if version is not None and type(version) not in (int, float):
        raise InputError(f"{path}: format_version should be a number, not {version!r:.60}. Use the original file.")
    if version is not None and not version <= FORMAT_VERSION:
        raise NewerFormatError(
            f"{path} has format version {version!r}, and this release reads up to {FORMAT_VERSION}. Upgrade trainermon."
        )


def read_side_files(
    path: Path, boundary: Path | None, caveats: list[str]
) -> tuple[dict[str, str], dict[str, tuple[str, ...]]]:
    """The parent and the stack of each entry that has one. Entries with the same stack share one tuple."""
    parents = dict(_parents(_read_side_file(path.with_name("construct.json"), boundary, caveats)))
    return parents, dict(_stacks(_read_side_file(path.with_name("stack.json"), boundary, caveats)))


def check_inside(path: Path, boundary: Path | None) -> None:
    if boundary and not Path(os.path.realpath(path)).is_relative_to(boundary):
        raise InputError(f"{path} is a link that leads out of {boundary}, so it was not read. Copy the file there.")


def read_json_bytes(path: Path, boundary: Path | None) -> bytes:
    check_inside(path, boundary)
    try:
        if not path.is_file():
            raise InputError(f"{path} is missing, or is no file.")
        if path.stat().st_size > MAX_JSON_BYTES:
            fix = "Dump fewer calls, with `list` or `scope`."
            raise InputError(f"{path} is larger than the limit of {MAX_JSON_BYTES >> 30} GiB. {fix}")
        with path.open("rb") as file:
            # What a job appends meanwhile would follow the closing text that it overwrites.
            return file.read(os.fstat(file.fileno()).st_size)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _read_object(path: Path, boundary: Path | None, nested: str | None = None) -> tuple[dict[str, Any], str]:
    """A JSON object, and what is wrong with it. Of a damaged one, and of its member `nested`, the whole members."""
    raw = read_json_bytes(path, boundary)
    text = raw.decode(json.detect_encoding(raw), "replace")
    del raw
    try:
        content = json.loads(text)
        return (content, "") if isinstance(content, dict) else ({}, "holds no JSON object")
    except json.JSONDecodeError as error:
        damage = f"is cut short, or is not valid JSON, at line {error.lineno}, column {error.colno} ({error.msg})"
    except (ValueError, RecursionError):
        damage = "holds a number that is too long, or is nested too deep"
    return _whole_members(text, 0, nested), damage


def _whole_members(text: str, position: int, nested: str | None) -> dict[str, Any]:
    members: dict[str, Any] = {}
    with suppress(ValueError, RecursionError):
        while found := _MEMBER.match(text, position):
            key = json.loads(found[1])
            if key == nested:
                members[key] = _whole_members(text, found.end(), None)
                break
            members[key], position = _decode(text, found.end())
    return members


def _read_side_file(path: Path, boundary: Path | None, caveats: list[str]) -> dict[str, Any]:
    """A dump may have none."""
    try:
        content, damage = _read_object(path, boundary) if os.path.lexists(path) else ({}, "")
    except InputError as error:
        caveats.append(str(error))
        return {}
    if damage:
        caveats.append(f"{path} {damage}, so some calls may lack their source line or module.")
    return content


def own_caveats(path: Path, content: dict[str, Any]) -> Iterator[str]:
    if content.get("complete") is False:
        yield f"{path} is not complete: the process is still in this step, or died in it."
    if isinstance(gaps := content.get("gaps"), list):
        yield from (f"{path}: {gap}" for gap in gaps)
    if os.path.exists(log := path.with_name(ERROR_LOG)):
        yield f"The debugger met an error in this step, so calls may be missing. See {log}."


def _is_entry(name: str, content: Any) -> bool:
    direction = EntryName.parse(name).direction
    return direction == "debug" or (isinstance(content, dict) and bool(direction))


def was_reordered(names: list[str]) -> bool:
    """As by a JSON tool that sorts keys. Calls may be in any order, but no backward comes before its forward."""
    places = {name: at for at, name in enumerate(names)}
    pairs = ((name, forward_of(name)) for name in names if "backward" in name)
    are_early = (places[name] < places[forward] for name, forward in pairs if forward != name and forward in places)
    return next(are_early, False) and all(are_early)


def forward_of(name: str) -> str:
    if name.endswith(".backward") and not name.startswith(MODULE_PREFIXES):  # the most common, without parsing
        return name.removesuffix("backward") + "forward"
    return str(EntryName.parse(name).forward)


def _parents(content: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for name, value in content.items():
        parent = value[0] if isinstance(value, list) and value else value  # Megatron adds the micro-step
        if parent and isinstance(parent, str):
            yield name, parent


def _stacks(content: dict[str, Any]) -> Iterator[tuple[str, tuple[str, ...]]]:
    for key, value in content.items():
        if not isinstance(value, list):
            continue
        is_grouped = len(value) == 2 and all(isinstance(half, list) for half in value)
        names, frames = value if is_grouped else ([key], value)
        stack = tuple(frame for frame in frames if isinstance(frame, str))
        yield from ((name, stack) for name in names if isinstance(name, str))
