"""Turns a JSON or YAML file into plain data, refusing what would be misread in silence."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import yaml

from monitor.messages import InputError

MAX_BYTES = 4 * 2**20
MAX_DEPTH = 16
_INT, _FLOAT = "tag:yaml.org,2002:int", "tag:yaml.org,2002:float"


class _RepeatedKeyError(ValueError):
    def __init__(self, key: str, where: str = "") -> None:
        super().__init__(f"{where}the key {key!r} is given twice. Remove one.")


class _Loader(yaml.SafeLoader):
    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH + 1:
            raise RecursionError
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        """Keys stay text, since `0.10` is a module's name. Merge keys are left for the unknown-key error."""
        mapping: dict[str, Any] = {}
        for key, value in node.value:
            where = f"line {key.start_mark.line + 1}: "
            if not isinstance(key, yaml.ScalarNode):
                raise ValueError(f"{where}a key must be plain text.")
            if key.value in mapping:
                raise _RepeatedKeyError(key.value, where)
            mapping[key.value] = self.construct_object(value, deep=True)
        return mapping

    def construct_number(self, node: Any) -> Any:
        if ":" in node.value:
            return node.value
        if re.fullmatch(r"[-+]?[0-9]+", node.value):
            return int(node.value)
        return self.construct_yaml_int(node) if node.tag == _INT else self.construct_yaml_float(node)


# PyYAML follows YAML 1.1, where 1e-8 is text, 010 is 8, and the target 1:2 is 62.
_Loader.add_implicit_resolver(_FLOAT, re.compile(r"^[-+]?[0-9]+\.?[0-9]*[eE][-+]?[0-9]+$"), "-+0123456789")
_Loader.add_constructor(_INT, _Loader.construct_number)
_Loader.add_constructor(_FLOAT, _Loader.construct_number)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise _RepeatedKeyError(key)
        mapping[key] = value
    return mapping


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the config {path}: {error.strerror}. Give a JSON or YAML file.") from None
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path}: a config may be at most {MAX_BYTES >> 20} MiB. Is this the right file?")
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}: line {line} is not valid UTF-8. Save the file as UTF-8.") from None


def _odd_space(text: str) -> str:
    """As pasted from a web page. The parser trips over it only later, and no editor shows it."""
    found = re.search("[\N{NO-BREAK SPACE}\N{IDEOGRAPHIC SPACE}]", text)
    if found is None:
        return ""
    line = text.count("\n", 0, found.start()) + 1
    return f"Line {line} has the character U+{ord(found[0]):04X}, which looks like a space. Type a plain one there."


def parse_file(path: Path) -> Any:
    text = _read_text(path)
    suffix = path.suffix.lower()
    try:
        if suffix == ".json" or (suffix not in (".yaml", ".yml") and text.lstrip().startswith("{")):
            return json.loads(text, object_pairs_hook=_unique)
        content = yaml.load(text, _Loader)
        return {} if content is None else content
    except json.JSONDecodeError as error:
        if not text.strip():
            raise InputError(f"{path}: line 1: the file is empty. For the defaults, write {{}} in it.") from None
        fix = _odd_space(text) or "JSON takes double quotes, and no comments or trailing commas."
        raise InputError(f"{path}: line {error.lineno}, column {error.colno}: {error.msg}. {fix}") from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        where = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        fix = _odd_space(text) or "Check the YAML's indentation and quotes."
        raise InputError(f"{path}: {where}{error.problem}. {fix}") from None
    except RecursionError:
        raise InputError(f"{path}: a config may be nested at most {MAX_DEPTH} deep.") from None
    except (ValueError, TypeError, yaml.YAMLError) as error:
        raise InputError(f"{path}: {error}") from None
