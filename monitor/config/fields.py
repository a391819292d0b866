"""The types that config keys are declared with."""

from __future__ import annotations

import os
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints

from monitor.messages import InputError


def whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def whole_number(name: str, value: Any, least: int = 0) -> int:
    """For an argument."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise InputError(f"{name} must be a whole number from {least}, not {value!r:.60}.")
    return int(value)


def as_list(value: Any) -> list[Any]:
    """For an argument that takes none, one or several."""
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Count = Annotated[int, BeforeValidator(whole), Field(ge=0)]
Positive = Annotated[int, BeforeValidator(whole), Field(ge=1)]
Text = Annotated[str, StringConstraints(min_length=1, pattern=r"^[^\x00]*$")]
PathText = Annotated[Text, BeforeValidator(_as_text)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, use_attribute_docstrings=True)
