"""Finds the calls of a dump that make NaN or Inf, from statistics alone.

A dump does not say which tensor is which, so one that is not finite is known again by its statistics. It is either
harmless (a mask, or memory that nobody has written) or spoilt. A call is an origin if none of the inputs that it reads
is spoilt and an output is.
"""

from __future__ import annotations

import re
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from monitor.diagnosis import origin_calls as calls
from monitor.diagnosis.origin_calls import Holds, described, holds
from monitor.records.dump import Entry, EntryName, Leaf

_PASS = re.compile(", in (?:(backward|bprop)|_pynative_func_grad_forward), ")
"""The last is MindSpore's, whose forward runs inside whatever asks for gradients."""

Cause = Literal["call", "input", "weight", "rank"]


@dataclass(frozen=True)
class Origin:
    entry: Entry
    leaf: Leaf
    message: str
    cause: Cause = "call"
    """Other than `call`: the value was bad when it reached this entry, and this is how it came."""

    @property
    def slot(self) -> str:
        return self.leaf.slot

    @property
    def phase(self) -> Literal["forward", "backward"]:
        """The calls in a hook or in a `backward` written in Python are forward entries, made during a backward."""
        entry = self.entry
        innermost = next(filter(None, map(_PASS.search, entry.frames)), None)
        backward = EntryName.parse(entry.name).direction in ("backward", "parameters_grad") or (
            innermost and innermost[1] and not entry.content.get("is_recompute")
        )
        return "backward" if backward else "forward"


class _Past(NamedTuple):
    """What is known of a tensor that is not finite."""

    state: Literal["meant", "doubtful", "spoilt"]
    """Doubtful is -Inf from where the dump does not look. It passes for a mask until it does harm."""
    maker: Origin | None = None


_SPOILT = _Past("spoilt")
_KEEPS_COUNTS = calls.CASTS | {"div", "mul"}


class OriginFinder:
    """Give it the entries of one step of one rank, in order."""

    def __init__(self) -> None:
        self.first: Origin | None = None
        """The earliest cause so far: an origin, or else the place where a bad value arrived."""
        self.planted: Origin | None = None
        """Set if the last entry put a NaN or +Inf constant into a tensor, which is no fault until it is used."""
        self._pasts: dict[Hashable, _Past] = {}
        self._unwritten: set[Hashable] = set()
        self._counts: set[Hashable] = set()
        """Integers, and the floats that are made from them alone, such as positions."""
        self._bad_forwards: dict[EntryName, Origin | None] = {}
        self._causes_within: set[str | None] = set()
        """Paths of the open modules that hold a cause; None where the dump does not say which module."""
        self._cause_in_script = False

    def observe(self, entry: Entry) -> Origin | None:
        """The origin that this entry shows: itself, or the earlier module whose -Inf now proves to be no mask."""
        name, leaves = EntryName.parse(entry.name), list(entry.leaves())
        explained, self.planted = self._close(entry, name), None
        if isinstance(entry.content, dict) and entry.content.get("is_nan") is True and leaves:
            self._note(Origin(entry, leaves[-1], "It set the NPU's overflow register."))
        inputs = calls.read_inputs(name, [leaf for leaf in leaves if leaf.side != "output"])
        self._follow_counts(name, leaves, inputs)
        if self._follow_unwritten(name, leaves, inputs) or not any(map(holds, leaves)):
            return None
        outputs = [leaf for leaf in leaves if leaf.side == "output" and holds(leaf)]
        if explained:
            self._bad_forwards[name] = self.first
            return None
        if name.direction == "forward":
            found = self._forward(entry, name, leaves, inputs, outputs)
        elif name.direction == "backward":
            found = self._backward(entry, name, inputs, outputs)
        else:
            found = _stored(entry, name, outputs)
        if found is None:
            return None
        self._note(found)
        return found if found.cause == "call" else None

    def _forward(
        self, entry: Entry, name: EntryName, leaves: list[Leaf], inputs: list[Leaf], outputs: list[Leaf]
    ) -> Origin | None:
        pasts = [(leaf, self._past(entry, leaf)) for leaf in inputs if holds(leaf)]
        moves = name.operation in calls.MOVES and not name.is_module and not calls.is_collective(name)
        if spoilt := [leaf for leaf, past in pasts if past.state == "spoilt"]:
            self._remember(outputs, _SPOILT)
            arrivals = [_arrival(entry, leaf) for leaf in spoilt]
            arrival = self._bad_forwards[name] = min(arrivals, key=lambda found: found.cause == "weight")
            harms = not moves and (outputs or not entry.content.get("output"))
            return arrival if harms or arrival.cause == "weight" else None
        if calls.is_collective(name):
            return self._received(entry, leaves, outputs)
        found = None
        for output in outputs:
            past = self._harmless(entry, name, inputs, pasts, output, moves)
            if past is None:
                found = found or _blame(entry, name, pasts, output)
            self._remember([output], past or _SPOILT)
        if found:
            self._bad_forwards[name] = found
            self._remember([found.leaf], _SPOILT)
        return found

    def _harmless(
        self,
        entry: Entry,
        name: EntryName,
        inputs: list[Leaf],
        pasts: list[tuple[Leaf, _Past]],
        output: Leaf,
        moves: bool,
    ) -> _Past | None:
        made, operation, learns = holds(output), name.operation, output.get("requires_grad")
        carried = min((past for _, past in pasts), key=lambda past: past.state == "meant", default=None)
        own = Origin(entry, output, _made(name, output))
        if moves and (carried or not _overflows(operation, inputs)):
            if carried:
                return carried
            own = Origin(entry, output, f"It put {described(output)} into {output.slot}, as a constant.")
            self.planted = None if made == Holds.MINUS else own
            return _Past("meant", own)
        if learns and not output.shape:
            return None  # a loss
        given = [holds(leaf) for leaf, _ in pasts]
        if made == Holds.MINUS and made in given:
            return carried
        if name.is_module or name.prefix == "Jit" or "input_args" not in entry.content:
            inner = self._pasts.get(_keys(output)[0])
            if inner and inner.state != "spoilt":
                return inner
            return _Past("doubtful", own) if made == Holds.MINUS else None
        if carried and operation in calls.ELEMENTWISE:
            one_sign = made in (Holds.PLUS, Holds.MINUS) and (operation != "mul" or made in given or not learns)
            return carried if one_sign or (made in given and not learns) else None
        if calls.makes_mask(operation, inputs, output):
            return _Past("meant", own)
        # Buckets of distances, as in T5, take the logarithm of 0 and then discard it.
        return (
            _Past("doubtful", own)
            if operation in calls.LOGARITHMS and made == Holds.MINUS and self._are_counts(inputs)
            else None
        )

    def _received(self, entry: Entry, leaves: list[Leaf], outputs: list[Leaf]) -> Origin | None:
        before = {_keys(leaf)[0] for leaf in leaves if leaf.side == "input" and holds(leaf)}
        new = [leaf for leaf in outputs if _keys(leaf)[0] not in before and self._past(entry, leaf).state == "spoilt"]
        self._remember(new, _SPOILT)
        if not new:
            return None
        message = f"It received {described(new[0])} in {new[0].slot}: another rank sent it, or the sum overflowed."
        return Origin(entry, new[0], message, "rank")

    def _backward(self, entry: Entry, name: EntryName, inputs: list[Leaf], outputs: list[Leaf]) -> Origin | None:
        if spoilt := [leaf for leaf in inputs if holds(leaf)]:
            return _arrival(entry, spoilt[0])
        if (forward := name.forward) in self._bad_forwards:
            self.first = self.first or self._bad_forwards[forward]
            self._causes_within.add(_around(entry, name))
            return None
        return Origin(entry, outputs[0], _made(name, outputs[0])) if outputs else None

    def _past(self, entry: Entry, leaf: Leaf) -> _Past:
        only_minus = holds(leaf) == Holds.MINUS
        if entry.weight_name(leaf) is not None and not (only_minus and calls.looks_like_mask(leaf)):
            return _SPOILT
        for key in _keys(leaf):
            if key in self._pasts:
                return self._pasts[key]
        return _Past("meant" if calls.looks_like_mask(leaf) else "doubtful") if only_minus else _SPOILT

    def _remember(self, leaves: list[Leaf], past: _Past) -> None:
        self._pasts.update({key: past for leaf in leaves for key in _keys(leaf)})

    def _are_counts(self, inputs: list[Leaf]) -> bool:
        tensors = [leaf for leaf in inputs if leaf.is_tensor]
        known = ("int" in leaf.dtype or _extent(leaf) in self._counts for leaf in tensors)
        return bool(tensors) and all(known) and not any(leaf.get("requires_grad") for leaf in tensors)

    def _follow_counts(self, name: EntryName, leaves: list[Leaf], inputs: list[Leaf]) -> None:
        scales_counts = name.operation in _KEEPS_COUNTS and self._are_counts(inputs)
        outputs = (leaf for leaf in leaves if leaf.side == "output" and leaf.is_tensor)
        self._counts.update(_extent(leaf) for leaf in outputs if scales_counts or "int" in leaf.dtype)

    def _follow_unwritten(self, name: EntryName, leaves: list[Leaf], inputs: list[Leaf]) -> bool:
        """Whether the call only makes or moves memory that nobody has written. Cast, even finite garbage overflows."""
        if name.is_module or name.direction != "forward":
            return False
        unwritten = bool(calls.ALLOCATES.fullmatch(name.operation))
        if not unwritten and self._unwritten and name.operation in calls.MOVES and not calls.is_collective(name):
            marks = [_exactly(leaf) in self._unwritten for leaf in inputs if leaf.is_tensor]
            unwritten = bool(marks) and marks[0]
        if unwritten:
            self._unwritten.update(_exactly(leaf) for leaf in leaves if leaf.side == "output" and leaf.is_tensor)
        return unwritten

    def _close(self, entry: Entry, name: EntryName) -> bool:
        """Whether this entry is a module or a script around a cause that is already known."""
        in_script, self._cause_in_script = self._cause_in_script, self._cause_in_script and name.prefix == "Aten"
        if not name.is_module or name.direction == "parameters_grad":
            return in_script and name.prefix == "Jit"
        inner = {path for path in self._causes_within if _is_within(path, name.module_path)}
        if inner:
            self._causes_within -= inner
            self._causes_within.add(_around(entry, name))
        return bool(inner)

    def _note(self, found: Origin) -> None:
        name = EntryName.parse(found.entry.name)
        if found.cause != "input":
            self._causes_within.add(_around(found.entry, name))
            self._cause_in_script = name.prefix == "Aten"
        if self.first is None or _supersedes(found, self.first):
            self.first = found


def _supersedes(later: Origin, first: Origin) -> bool:
    name, seen_in = EntryName.parse(later.entry.name), EntryName.parse(first.entry.name)
    if seen_in.direction == "parameters_grad":
        # They are listed before their module's backward, and by msprobe 8 even among the forward calls.
        uncounted = first.entry.name.endswith("parameters_grad")
        return name.direction == "backward" or (uncounted and name.direction == "forward")
    # What seemed to arrive from outside was made by something unrecorded in the module around it.
    around = _around(first.entry, seen_in)
    encloses = name.is_module and around is not None and _is_within(around, name.module_path)
    return first.cause == "input" and later.cause == "call" and encloses and later.phase == first.phase


def _around(entry: Entry, name: EntryName) -> str | None:
    """The path of the module around an entry."""
    if entry.parent and (parent := EntryName.parse(entry.parent)).is_module:
        return parent.module_path
    return name.module_path.rpartition(".")[0] if name.is_module else None


def _is_within(path: str | None, outer: str) -> bool:
    return path is None or not outer or f"{path}.".startswith(f"{outer}.")


def _keys(leaf: Leaf) -> tuple[Hashable, Hashable]:
    """A close likeness, then one that outlasts the slices and casts that a dump may leave out."""
    high, low = leaf.number("Max") or 0.0, leaf.number("Min") or 0.0
    return (leaf.size, str(high), str(low), leaf.number("nans"), leaf.number("infs")), f"{high:.2g} {low:.2g}"


def _extent(leaf: Leaf) -> Hashable:
    return leaf.size, leaf.number("Max"), leaf.number("Min")


def _exactly(leaf: Leaf) -> Hashable:
    return leaf.dtype, leaf.size, *(str(leaf.number(key)) for key in ("Max", "Min", "Mean", "Norm"))


def _overflows(operation: str, inputs: list[Leaf]) -> bool:
    """For a call that only moves values: whether it was a cast that made them infinite, not a constant."""
    constants = (str(leaf.number("value")) for leaf in inputs)
    return operation in calls.CASTS and bool(inputs) and {"nan", "inf", "-inf"}.isdisjoint(constants)


def _made(name: EntryName, output: Leaf) -> str:
    if name.direction == "backward":
        return f"Its backward made {described(output)} in {output.slot} ({output.dtype}) from finite gradients."
    return f"It made {described(output)} in {output.slot} ({output.dtype}) from finite inputs."


def _blame(entry: Entry, name: EntryName, pasts: list[tuple[Leaf, _Past]], output: Leaf) -> Origin:
    if not pasts:
        return Origin(entry, output, _made(name, output))
    leaf, past = min(pasts, key=lambda pair: pair[1].state == "meant")
    attends = calls.ATTENDS.fullmatch(name.operation) and holds(leaf) == Holds.MINUS
    if past.state == "doubtful" and not attends and not calls.looks_like_mask(leaf):
        return past.maker or _arrival(entry, leaf)
    is_masking = holds(leaf) == Holds.MINUS and (attends or name.operation in calls.ELEMENTWISE or not output.shape)
    if past.maker and past.state == "meant" and not (is_masking or name.is_module):
        return replace(past.maker, message=f"{past.maker.message} {entry.name} then computed with it.")
    maker = f" that {past.maker.entry.name} put there" if past.maker else ""
    hint = " A row may be masked whole." if attends else ""
    message = f"It made {described(output)} in {output.slot} from {leaf.slot}, which holds {described(leaf)}{maker}."
    return Origin(entry, output, message + hint)


def _arrival(entry: Entry, leaf: Leaf) -> Origin:
    weight = entry.weight_name(leaf)
    what = (
        leaf.slot if weight is None else f"the weight {weight} ({leaf.slot})" if weight else f"a weight ({leaf.slot})"
    )
    message = f"No recorded call made it: {what} already held {described(leaf)} when it arrived here."
    return Origin(entry, leaf, message, "input" if weight is None else "weight")


def _stored(entry: Entry, name: EntryName, outputs: list[Leaf]) -> Origin | None:
    """Parameter gradients and saved values have no inputs to clear or blame."""
    bad = [leaf for leaf in outputs if name.direction == "parameters_grad" or holds(leaf) != Holds.MINUS]
    if not bad:
        return None
    what = f"the gradient of {bad[0].path[0]}" if name.direction == "parameters_grad" and bad[0].path else "the value"
    return Origin(entry, bad[0], f"No recorded call made it: {what} holds {described(bad[0])}.", "input")
