"""A user's file that says what one dump's modules and calls are named in the other."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from monitor.config.parsing import parse_file
from monitor.messages import InputError
from monitor.records.dump import EntryName

_TOP = "TopLayer"
_TENSOR = re.compile(r"(.+\.(?:forward|backward)(?:\.\d+)?)\.((?:input|output|parameters)\..+)")
_FORM = "Write a line `name in A: name in B` for each, such as `encoder.blocks: decoder.layers`."


@dataclass(eq=False)
class Mapping:
    anywhere: dict[str, str] = field(default_factory=dict)
    """Runs of dotted words, wherever they stand in an entry's name."""
    by_class: dict[str, dict[str, str]] = field(default_factory=dict)
    """msprobe's layer mapping: paths below a module of some class, which may end in an API."""
    tensors: dict[str, dict[str, tuple[str, str]]] = field(default_factory=dict)
    """msprobe's data mapping: for an entry and a slot, the other dump's."""

    @classmethod
    def read(cls, path: Path) -> Mapping:
        content = parse_file(Path(os.path.expanduser(path)))
        if isinstance(content, list) and all(isinstance(item, dict) and "ms_api" in item for item in content):
            content = {_name(path, "ms_api", item["ms_api"]): item.get("pt_api") for item in content}
        if not isinstance(content, dict) or not content:
            raise InputError(f"{path} maps no names. {_FORM}")
        mapping = cls()
        for key, value in content.items():
            if isinstance(value, dict):
                mapping.by_class[key] = {old: _name(path, f"{key}: {old}", new) for old, new in value.items()}
            elif (ours := _TENSOR.fullmatch(key)) and (theirs := _TENSOR.fullmatch(_name(path, key, value))):
                mapping.tensors.setdefault(ours[1], {})[ours[2]] = theirs[1], theirs[2]
            else:
                mapping.anywhere[_name(path, "a key", key)] = _name(path, key, value)
        return mapping

    def __bool__(self) -> bool:
        return bool(self.anywhere or self.by_class or self.tensors)

    def without_classes(self) -> Mapping:
        """For a monitored run, whose names do not say what class a module has."""
        flat = {old: new for rules in self.by_class.values() for old, new in rules.items()}
        return Mapping(flat | self.anywhere)

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self.anywhere, key=len, reverse=True)
        return re.compile(rf"(?<![^.])(?:{'|'.join(map(re.escape, longest_first))})(?![^.])")

    def replaced(self, name: str) -> str:
        return self._pattern.sub(lambda found: self.anywhere[found[0]], name) if self.anywhere else name


def _name(path: Path, where: str, value: Any) -> str:
    if isinstance(value, float | bool):
        raise InputError(f"{path}: the value of {where!r} reads as {value}, not as a name. Put it in quotes.")
    if not isinstance(value, str | int) or not str(value).strip(". "):
        raise InputError(f"{path}: {where!r} needs one name. {_FORM}")
    if ":" in (name := str(value).strip(". ")) and re.search(r"\s", name):
        raise InputError(f"{path}: {where!r} has {name[:60]!r}, which is no name. Put a plain space after each colon.")
    return name


class Renamer:
    """Applies a mapping to one step of one rank."""

    def __init__(self, mapping: Mapping, modules: Iterable[str]) -> None:
        self._by_class = mapping.by_class
        self._mapping = mapping
        names = map(EntryName.parse, modules)
        self._classes = {name.module_path: name.subject.rpartition(".")[2] for name in names} | {"": _TOP}

    def rename(self, name: EntryName, parent: EntryName | None) -> tuple[EntryName, str | None]:
        """The entry's name in the other dump, and the path of its module there."""
        if name.is_module:
            path = self._below_classes(name.module_path)
            name = self._replaced(name._replace(subject=f"{path}.{name.subject.rpartition('.')[2]}"))
            return name, name.module_path
        if parent is None:
            return self._replaced(name), None
        api = name.subject.rpartition(".")[2]
        path, _, new = self._below_classes(f"{parent.module_path}.{api}").rpartition(".")
        around = self._replaced(parent._replace(subject=f"{path}.{parent.subject.rpartition('.')[2]}"))
        return self._replaced(name if new == api else name._replace(subject=new)), around.module_path

    def _replaced(self, name: EntryName) -> EntryName:
        return EntryName.parse(self._mapping.replaced(str(name))) if self._mapping.anywhere else name

    def _below_classes(self, path: str) -> str:
        if not self._by_class:
            return path
        words, renamed, start = path.split("."), [], 0
        while start < len(words):
            rules = self._by_class.get(self._classes.get(".".join(words[:start]), ""), {})
            end = next((end for end in range(len(words), start, -1) if ".".join(words[start:end]) in rules), 0)
            renamed.append(rules[".".join(words[start:end])] if end else words[start])
            start = end or start + 1
        return ".".join(renamed)
