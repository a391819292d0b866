"""Which layers share a row of the heatmap: those of a folded module, and neighbours where there are still too many."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache

from dumps_to_tb.layers import has_modules, label, parse

MAX_ROWS = 400
_FITTING_ROWS = 250
"""An automatic depth leaves room for some modules to be opened."""
_TOO_FEW_ROWS = 8


@dataclass(frozen=True)
class Folds:
    depth: int | None = None
    """Modules with this many parts in their path are folded. 0: as deep as fits. None: none is."""
    opened: frozenset[str] = frozenset()
    closed: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Row:
    layers: list[str]
    module: str | None = None
    """The folded module that it stands for."""
    parent: str | None = None
    """The nearest module around it that folding would merge it into."""


@dataclass(frozen=True)
class Folded:
    rows: list[Row]
    depth: int | None
    deepest: int


@lru_cache(maxsize=16)
def fold(kind: str, layers: tuple[str, ...], folds: Folds) -> Folded:
    """Remembered, since a zoom or a new step asks for the same again."""
    paths = {text: _path(*parse(kind, text)[:2]) if has_modules(kind) else () for text in layers}
    sizes = Counter(module for path in paths.values() for module in path)
    deepest = max((depth for path in set(paths.values()) for depth, m in enumerate(path, 1) if sizes[m] > 1), default=0)
    depth = _fitting_depth(paths, deepest) if folds.depth == 0 else folds.depth

    def folded_at(path: tuple[str, ...]) -> int:
        for index, module in enumerate(path):
            is_deep = depth is not None and index + 1 >= depth and module not in folds.opened
            if sizes[module] > 1 and (is_deep or module in folds.closed):
                return index
        return len(path)

    rows: dict[tuple[bool, str], Row] = {}
    for text, path in paths.items():
        index = folded_at(path)
        module = path[index] if index < len(path) else None
        key = (module is None, text if module is None else module)
        if key not in rows:
            own = 1 if module is None else sizes[module]
            rows[key] = Row([], module, next((m for m in reversed(path[:index]) if sizes[m] > own), None))
        rows[key].layers.append(text)
    return Folded(_with_neighbours(list(rows.values())), depth, deepest)


@lru_cache(maxsize=2**16)
def _path(stage: int, module: str) -> tuple[str, ...]:
    """The labels of the modules around it, outermost first, and its own. The root is left out."""
    return (*_path(stage, module.rpartition(".")[0]), label(stage, module)) if module else ()


def _fitting_depth(paths: dict[str, tuple[str, ...]], deepest: int) -> int | None:
    fitting, count = None, 0
    for depth in range(1, deepest + 1) if len(paths) > MAX_ROWS else ():
        deeper = len({path[depth - 1] if len(path) >= depth else text for text, path in paths.items()})
        if deeper > _FITTING_ROWS and count >= _TOO_FEW_ROWS:
            break
        fitting, count = depth, deeper
    return fitting


def _with_neighbours(rows: list[Row]) -> list[Row]:
    size = math.ceil(len(rows) / MAX_ROWS)
    groups = [rows[start : start + size] for start in range(0, len(rows), size)] if size > 1 else []
    return [Row([text for row in group for text in row.layers], None, group[0].parent) for group in groups] or rows
