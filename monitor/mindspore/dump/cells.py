"""The cells and parameters of a model, by name. MindTorch's modules count as cells."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from mindspore import nn
from mindspore.experimental import optim

from monitor.messages import InputError
from monitor.mindspore.dump.mindtorch import module_types

OPTIMIZERS = (nn.Optimizer, optim.Optimizer)


def check_models(models: Sequence[Any]) -> None:
    for model in models or [None]:
        if not isinstance(model, (nn.Cell, *module_types())):
            raise InputError(f"The model must be a mindspore.nn.Cell or a list of them, not a {type(model).__name__}.")


def label_of(path: str, cell: Any) -> str:
    name, base = (kind.__name__ for kind in type(cell).__mro__[:2])
    is_rewritten = re.fullmatch(rf"{re.escape(base)}Opt(_\d+)?", name)  # by amp's level O1
    return f"{'Module' if isinstance(cell, module_types()) else 'Cell'}.{path}.{base if is_rewritten else name}"


def named_cells(models: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Each once, the models too. An optimizer is no part of the model that holds it."""
    seen: set[int] = set()

    def walk(path: str, cell: Any) -> Iterator[tuple[str, Any]]:
        if cell is not None and id(cell) not in seen and not isinstance(cell, OPTIMIZERS):
            seen.add(id(cell))
            yield path, cell
            for name, child in children(cell).items():
                yield from walk(f"{path}.{name}" if path else name, child)

    for index, model in enumerate(models):
        yield from walk(str(index) if len(models) > 1 else "", model)


def parameter_names(models: Sequence[Any]) -> dict[int, str]:
    """By id."""
    names: dict[int, str] = {}
    for path, cell in named_cells(models):
        for name, parameter in own_parameters(cell).items():
            names.setdefault(id(parameter), f"{path}.{name}" if path else name)
    return names


def children(cell: Any) -> dict[str, Any]:
    held = vars(cell).get("_modules") or vars(cell).get("_cells") or {}
    called = vars(cell).get("cell_list")  # what a SequentialCell runs, which amp's level O1 replaces
    is_sequence = isinstance(called, list) and len(called) == len(held) and "Sequential" in type(cell).__name__
    return dict(zip(held, called, strict=True)) if is_sequence else held


def own_parameters(cell: Any) -> dict[str, Any]:
    held = vars(cell).get("_parameters") or vars(cell).get("_params") or {}
    return {name: parameter for name, parameter in held.items() if parameter is not None}
