"""Checks a config, and explains each mistake with its place and a suggestion."""

from __future__ import annotations

import math
import os
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from monitor.config.parsing import MAX_DEPTH, parse_file
from monitor.config.settings import Settings
from monitor.messages import InputError, did_you_mean

MAX_VALUES = 200_000
_MAX_REPORTED = 10

ConfigSource = Mapping[str, Any] | str | os.PathLike[str] | None
Schema = TypeVar("Schema", bound=BaseModel)


def config_path(source: ConfigSource) -> Path | None:
    return Path(source).expanduser() if isinstance(source, str | os.PathLike) else None


def load_settings(source: ConfigSource) -> Settings:
    settings = load(Settings, source, '{"output_dir": "runs"}')
    for place in _infinite(settings.model_dump(exclude_unset=True), ""):  # run.json could not hold it
        raise InputError(f"{config_path(source) or 'config'}: {place.lstrip('.')}: should be a finite number.")
    return settings


def _infinite(value: Any, place: str) -> Iterator[str]:
    if isinstance(value, float) and not math.isfinite(value):
        yield place
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield from _infinite(item, f"{place}[{key}]" if isinstance(key, int) else f"{place}.{key}")


def load(schema: type[Schema], source: ConfigSource, example: str, **overrides: Any) -> Schema:
    path = config_path(source)
    origin = str(path or "config")
    content = parse_file(path) if path else {} if source is None else source
    if not isinstance(content, Mapping):
        found = type(content).__name__
        raise InputError(f"{origin}: expected keys with values, such as {example}, but found a {found}.")
    content = _plain({**content, **overrides}, origin)
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        problems: dict[object, str] = {}
        for details in error.errors()[:_MAX_REPORTED]:
            location = details["loc"] = _within(content, details["loc"])
            overridden = location and location[0] in overrides
            problems.setdefault(location, f"{'argument' if overridden else origin}: {_explain(schema, details)}")
        raise InputError("\n".join(problems.values())) from None


def _within(content: Any, location: tuple[int | str, ...]) -> tuple[int | str, ...]:
    """Where a value may have several types, pydantic reports each, as if it were a key inside the value."""
    for depth, part in enumerate(location):
        if isinstance(content, list) and isinstance(part, int):
            content = content[part]
        elif isinstance(content, dict) and isinstance(part, str):
            content = content.get(part)
        else:
            return location if isinstance(content, dict | list) else location[:depth]
    return location


def _plain(content: Mapping[str, Any], origin: str) -> Any:
    """Dicts and lists only. Values are counted as they unfold, since YAML aliases multiply them."""
    count = 0

    def copy(value: Any, depth: int) -> Any:
        nonlocal count
        count += 1
        if depth > MAX_DEPTH or count > MAX_VALUES:
            raise InputError(f"{origin}: a config may hold {MAX_VALUES} values, nested at most {MAX_DEPTH} deep.")
        if isinstance(value, Mapping):
            return {key: copy(item, depth + 1) for key, item in value.items()}
        if isinstance(value, Sequence) and not isinstance(value, str | bytes):
            return [copy(item, depth + 1) for item in value]
        return value

    return copy(content, 0)


def _explain(schema: type[BaseModel], details: ErrorDetails) -> str:
    location, given = details["loc"], details["input"]
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
    if details["type"] == "extra_forbidden":
        known = _section_at(schema, location[:-1]).model_fields
        hint = did_you_mean(str(location[-1])[:100], known) or f" The keys here are: {', '.join(known)}."
        return f"unknown key {place!r}.{hint}"
    if details["type"] == "missing":
        return f"{place} is missing."
    if details["type"] == "value_error":
        return f"{place and place + ': '}{details['ctx']['error']}."
    expected = "should be a mapping" if details["type"] == "model_type" else details["msg"].removeprefix("Input ")
    return f"{place}: {expected}, not {reprlib.repr(given)}.{_suggestion(details)}"


def _suggestion(details: ErrorDetails) -> str:
    given = details["input"]
    if given is None:
        return " Give it a value, or leave it out."
    if details["type"] == "literal_error":
        return did_you_mean(str(given)[:100], re.findall(r"'([^']*)'", details["ctx"]["expected"]))
    if details["type"] == "bool_type":
        return " Write true or false, without quotes."
    if details["type"] in ("int_type", "float_type") and isinstance(given, str):
        return " Write a number, without quotes."
    if details["type"] == "string_type":
        return " Put it in quotes."
    if details["type"] == "list_type":
        return " Put it in square brackets."
    return ""


def _section_at(section: type[BaseModel], location: Sequence[int | str]) -> type[BaseModel]:
    for key in location:
        if isinstance(key, str):
            annotation = section.model_fields[key].annotation
            options = (*get_args(annotation), annotation)
            section = next(option for option in options if isinstance(option, type) and issubclass(option, BaseModel))
    return section
