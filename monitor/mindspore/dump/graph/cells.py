"""The cells of a model as a graph reports them, and what is put on them while the compiler runs."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, lru_cache
from types import MethodType
from typing import Any

from mindspore import Tensor, nn

from monitor.dumping.stacks import Stack
from monitor.mindspore.dump.cells import label_of, named_cells, own_parameters
from monitor.mindspore.dump.graph import taps
from monitor.mindspore.dump.graph.events import subject_number
from monitor.recording.patches import Patch


class GraphCell:
    def __init__(self, path: str, tree: Mapping[str, Any]) -> None:
        self.path, self.cell, self._tree = path, tree[path], tree
        self.label = label_of(path, self.cell)
        self.parameters = own_parameters(self.cell)

    @cached_property
    def stack(self) -> Stack:
        """A graph has no Python stack. These are the lines that name the cell, and each cell around it."""
        frames, path = [], self.path
        while path:
            path, _, attribute = path.rpartition(".")
            if path in self._tree and (frame := _line_that_names(self._tree[path].__class__, attribute)):
                frames.append(frame)
        return Stack(tuple(frames), None)


def graph_cells(models: Sequence[Any]) -> dict[int, GraphCell]:
    """By subject number. The models themselves have no entries."""
    tree = dict(named_cells(models))
    inner = (path for path, cell in tree.items() if isinstance(cell, nn.Cell) and all(cell is not m for m in models))
    return {subject_number(tree[path]): GraphCell(path, tree) for path in inner}


@contextmanager
def reporting(cells: Mapping[int, GraphCell], with_gradients: bool) -> Iterator[None]:
    """What is compiled meanwhile reports these cells for good."""
    with ExitStack() as stack:
        for subject, one in cells.items():
            cell = one.cell
            # Another debugger may have been here first.
            if getattr(cell.construct, "__module__", None) == taps.__name__:
                continue
            construct = taps.reporting_construct(
                cell.construct, subject, tuple(one.parameters.values()), with_gradients
            )
            stack.callback(Patch(cell, "construct", MethodType(construct, cell)).remove)
            for name, parameter in one.parameters.items():
                if with_gradients and parameter.requires_grad:  # Parameter's own method would have all compiled anew
                    stack.callback(Tensor.register_hook(parameter, taps.parameter_hook(subject, name)).remove)
        yield


@lru_cache(maxsize=4096)
def _line_that_names(kind: type, attribute: str) -> str | None:
    """In `construct`, or else in another method."""
    uses = re.compile(rf"\bself\.{re.escape(attribute)}\b(?!\s*=[^=])")
    methods = [(name, value) for base in kind.__mro__[: -len(nn.Cell.__mro__)] for name, value in vars(base).items()]
    for name, method in sorted(methods, key=lambda item: item[0] != "construct"):
        if name == "__init__" or not inspect.isfunction(method):
            continue
        try:
            lines, first = inspect.getsourcelines(method := inspect.unwrap(method))
        except OSError:
            continue
        for number, line in enumerate(lines, first):
            if uses.search(line):
                return f"File {method.__code__.co_filename}, line {number}, in {name}, \n {line.strip()}"
    return None
