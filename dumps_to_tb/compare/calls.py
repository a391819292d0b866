"""A dump's entries in the form in which they are aligned and measured."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from dumps_to_tb.naming.mapping import Mapping, Renamer
from dumps_to_tb.naming.matching import Naming
from dumps_to_tb.naming.ports import common_path, port_names
from monitor.diagnosis.origin_calls import read_inputs
from monitor.records.dump import Entry, EntryName, Leaf
from monitor.records.dump_reader import DumpPart


@lru_cache(maxsize=4096)
def _shared(value: Hashable) -> Any:
    """One object for equal values, of which a large dump has millions."""
    return value


class Tensor:
    """A leaf's numbers, parsed once."""

    __slots__ = ("dtype", "high", "leaf", "low", "mean", "norm", "shape", "size")

    def __init__(self, leaf: Leaf) -> None:
        self.leaf = leaf
        self.dtype, self.shape, self.size = _shared((leaf.dtype, leaf.shape, leaf.size))
        self.high, self.low, self.mean, self.norm = map(leaf.number, ("Max", "Min", "Mean", "Norm"))

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype or "complex" in self.dtype

    @property
    def likeness(self) -> tuple[object, ...]:
        """What stays when it is reshaped or transposed, and so finds it again in a later call."""
        return self.size, self.high, self.low

    @property
    def rms(self) -> float:
        """0 where it is not known."""
        return self.norm / math.sqrt(self.size) if self.norm and self.size and math.isfinite(self.norm) else 0.0


@dataclass(slots=True, eq=False)
class Call:
    entry: Entry
    name: EntryName
    operation: str
    """After the mapping, as is `scope`."""
    scope: str | None
    """The path of the module that it is, or is in."""
    tensors: list[Tensor]
    arguments: list[Leaf]
    """Its inputs that are no tensors."""
    unread: frozenset[str]
    """Slots that it only overwrites."""

    def side(self, side: str) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor.leaf.side == side]


def is_port(parts: tuple[DumpPart, DumpPart]) -> bool:
    """Whether one is MindSpore's and the other not. Old files do not name their framework, but their tensors do."""

    def is_mindspore(part: DumpPart) -> bool:
        kinds = (str(leaf.get("type")) for entry in part.entries for leaf in entry.leaves() if leaf.is_tensor)
        return next((kind for kind in kinds if not kind.startswith("numpy")), "").startswith("mind")

    return is_mindspore(parts[0]) != is_mindspore(parts[1])


def calls_of(parts: tuple[DumpPart, DumpPart], mapping: Mapping, ported: bool) -> tuple[list[Call], list[Call]]:
    """The mapping goes to whichever dump has its names, so that the two can be given in either order."""
    plain = [_names(part, Mapping(), ported) for part in parts]
    choices = [(plain[0], plain[1])]
    if mapping:
        choices = [(_names(parts[0], mapping, ported), plain[1]), (plain[0], _names(parts[1], mapping, ported))]
    names = max(choices, key=lambda pair: len({*pair[0]} & {*pair[1]}))
    a, b = (
        [_call(e, *name) for e, name in zip(p.entries, own, strict=True)] for p, own in zip(parts, names, strict=True)
    )
    return _in_order(a), _in_order(b)


def _names(part: DumpPart, mapping: Mapping, ported: bool) -> list[tuple[str, str | None]]:
    renamer, names = Renamer(mapping, part.modules), []
    for entry in part.entries:
        parent = EntryName.parse(entry.parent or "")
        name, scope = renamer.rename(EntryName.parse(entry.name), parent if parent.is_module else None)
        operation = name.subject if not name.prefix else port_names().operation(name) if ported else name.operation
        names.append((operation, scope and _unwrapped(common_path(_unwrapped(scope)) if ported else scope)))
    return names


@lru_cache(maxsize=2**16)
def _unwrapped(path: str) -> str:
    return Naming(wrappers=True).common("", path)


def _call(entry: Entry, operation: str, scope: str | None) -> Call:
    name, leaves = EntryName.parse(entry.name), list(entry.leaves())
    tensors = [Tensor(leaf) for leaf in leaves if leaf.is_tensor]
    inputs = [leaf for leaf in leaves if leaf.side == "input"]
    read = read_inputs(name, inputs)
    unread = {leaf.slot for leaf in inputs} - {leaf.slot for leaf in read} if len(read) < len(inputs) else ()
    arguments = [leaf for leaf in inputs if leaf.value and not leaf.is_tensor]
    return Call(entry, name, operation, scope, tensors, arguments, _shared(frozenset(unread)))


def _in_order(calls: list[Call]) -> list[Call]:
    """Parameter gradients come after the backward that made them. msprobe 8 lists them among the forward calls."""
    backward = [(position, call.name) for position, call in enumerate(calls) if call.name.direction == "backward"]
    ends = {(name.subject, name.number): position for position, name in backward if name.is_module}
    last_ends = {name.subject: position for position, name in backward if name.is_module}

    def place(position: int) -> float:
        name = calls[position].name
        if name.direction != "parameters_grad" or not backward:
            return position
        if calls[position].entry.name.endswith("parameters_grad"):
            return last_ends.get(name.subject, backward[-1][0]) + 0.5
        return max(position, ends.get((name.subject, name.number), 0) + 0.5)

    return [calls[position] for position in sorted(range(len(calls)), key=place)]
