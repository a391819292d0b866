"""Numbers one step's calls, and makes entries of them.

An adapter calls `begin`, then `read` for each side, then `end`. It holds `lock` around each, but never while the
user's code runs.
"""

from __future__ import annotations

import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from monitor.config.dump_settings import DumpSettings
from monitor.dumping.filters import Filter
from monitor.dumping.output import Output
from monitor.dumping.overflow import OverflowChoice
from monitor.dumping.stacks import Stack
from monitor.dumping.values import Describer, Keys, Tensors, Value, fill_in
from monitor.recording.readings import Reading
from monitor.records.dump import Entry

REPEAT = 1_000_000
"""Added to the number for each further backward through one call, to keep names unique."""
SEND_SECONDS = 0.25

_FILE_PARTS = {"input_args": "input", "input_kwargs": "kwargs"}


@dataclass(slots=True, eq=False)
class Call:
    label: str
    """Such as `Torch.add` or `Module.fc.Linear`."""
    number: int
    direction: str
    is_module: bool
    parent: Call | None
    """The forward call of the module around it."""
    stack: Stack
    name: str = ""
    kept: bool = False
    listed: bool = False
    backward_listed: bool = False
    is_recompute: bool = False
    content: Any = None
    readings: list[tuple[Value, Reading]] = field(default_factory=list)
    held: list[tuple[Value, str, Any]] = field(default_factory=list)
    """Tensors to save, should the entry turn out to be kept."""

    def name_of(self, direction: str, number: int) -> str:
        return f"{self.label}.{direction}.{number}" if self.is_module else f"{self.label}.{number}.{direction}"


class _Thread(threading.local):
    def __init__(self) -> None:
        self.modules: list[Call] = []


class Collector:
    def __init__(
        self,
        settings: DumpSettings,
        tensors: Tensors,
        output: Output,
        overflow: OverflowChoice | None = None,
        listener: Callable[[Entry], object] | None = None,
    ) -> None:
        self.settings = settings
        self.output = output
        self.lock = threading.RLock()
        self.filter = Filter(settings.calls, modules_bring_contents=settings.has_apis)
        self.reads = settings.task != "structure"
        self.thread = _Thread()
        self._tensors = tensors
        self._overflow = overflow
        self._listener = listener
        self._saves_all = settings.task == "tensor"
        self._counts: Counter[str] = Counter()
        self._waiting: deque[Call] = deque()
        self._send_at = 0.0

    @property
    def is_open(self) -> bool:
        return self.output.is_open and not (self._overflow and self._overflow.left <= 0)

    def next_number(self, label: str) -> int:
        number = self._counts[label]
        self._counts[label] = number + 1
        return number

    def begin(self, label: str, stack: Stack, *, is_module: bool = False, is_recompute: bool = False) -> Call:
        """A module stays open in this thread until its `end`."""
        modules, chosen = self.thread.modules, self.filter
        parent = modules[-1] if modules else None
        call = Call(label, self.next_number(label), "forward", is_module, parent, stack)
        call.name = call.name_of("forward", call.number)
        call.listed = chosen.lists(call.name, parent is not None and parent.listed)
        call.backward_listed = chosen.backward and chosen.lists(
            call.name_of("backward", call.number), parent is not None and parent.backward_listed
        )
        call.is_recompute = is_recompute or (parent is not None and parent.is_recompute)
        self._open(call, call.listed and chosen.forward)
        if is_module:
            modules.append(call)
        return call

    def begin_backward(self, forward: Call, repeat: int) -> Call:
        call = Call(
            forward.label,
            forward.number + repeat * REPEAT,
            "backward",
            forward.is_module,
            forward.parent,
            forward.stack,
        )
        call.name = call.name_of("backward", call.number)
        self._open(call, True)
        return call

    def begin_parameter_gradients(self, forward: Call) -> Call:
        number = self.next_number(f"{forward.label}.parameters_grad")
        call = Call(forward.label, number, "parameters_grad", True, forward, forward.stack)
        call.name = call.name_of("parameters_grad", number)
        self._open(call, forward.backward_listed or self.filter.lists(call.name, False))
        return call

    def begin_saved(self, name: str, number: int, stack: Stack) -> Call:
        return Call(name, number, "debug", False, None, stack, f"{name}.{number}.debug", kept=True)

    def read(self, call: Call, key: str, value: Any, *, may_change: bool = False) -> None:
        """Sets one key of the entry. `may_change`: the call may write to these tensors."""
        if call.kept and self.reads:
            call.content[key] = self.describe(call, value, (_FILE_PARTS.get(key, key),), may_change=may_change)

    def describe(self, call: Call, value: Any, path: Keys, *, may_change: bool = False) -> Any:
        """`path` goes into the names of tensor files."""
        return Describer(self._tensors, partial(self._describe_tensor, call, may_change)).describe(value, path)

    def end(self, call: Call) -> None:
        modules = self.thread.modules
        if modules and modules[-1] is call:
            modules.pop()
        if self.filter.in_scope_at_end(call.name) and call.kept:
            if call.direction == "forward" and self.reads:
                call.content["is_recompute"] = call.is_recompute
            self._waiting.append(call)
            self.flush(wait=self._overflow is not None)
        else:
            call.content, call.readings, call.held = None, [], []

    def flush(self, *, wait: bool) -> None:
        """Without `wait`, entries whose numbers are still on a device stay for a later call."""
        waiting = self._waiting
        if wait:
            self._tensors.send()
        while waiting:
            if not (wait or all(reading.source.ready() for _, reading in waiting[0].readings)):
                if time.monotonic() > self._send_at:
                    self._tensors.send()
                    self._send_at = time.monotonic() + SEND_SECONDS
                return
            self._write(waiting.popleft())

    def close(self) -> None:
        if self.settings.real_level != "debug" and (reason := self.filter.unmatched()):
            self.output.gap("filter", reason)
        self.output.close()

    def _open(self, call: Call, wanted: bool) -> None:
        call.kept = self.filter.in_scope_at_start(call.name) and wanted
        call.content = {} if call.kept and self.reads else None

    def _describe_tensor(self, call: Call, may_change: bool, tensor: Any, path: Keys) -> Value:
        value, reading = self._tensors.describe(tensor)
        if reading is not None:
            call.readings.append((value, reading))
        if self._overflow or self._saves_all or self.filter.saves_tensors(call.name):
            held = self._tensors.hold(tensor, copy=may_change and self._overflow is not None)
            if held is not None:
                call.held.append((value, ".".join(map(str, (call.name, *path))), held))
            if not self._overflow:
                self._save_held(call)
        return value

    def _save_held(self, call: Call) -> None:
        held, call.held = call.held, []
        for value, stem, tensor in held:
            if name := self.output.save(stem, tensor):
                value["data_name"] = name

    def _write(self, call: Call) -> None:
        # A call outlives its entry, in the hooks of its backward, so it lets go of what it read.
        readings, content, call.readings, call.content = call.readings, call.content, [], None
        non_finite = False
        for value, reading in readings:
            fill_in(value, reading)
            non_finite = non_finite or "nans" in value
        entry = Entry(call.name, content, _parent_name(call), call.stack.frames)
        if self._overflow and not self._overflow.keeps(entry, non_finite):
            call.held = []
            return
        self._save_held(call)
        # A backward entry goes by its forward's stack, unless that is not in the file under the same number.
        has_own_stack = call.direction == "forward" or call.number >= REPEAT or self._overflow is not None
        self.output.add(entry, with_stack=has_own_stack or not self.filter.forward, non_finite=non_finite)
        if self._listener:
            self._listener(entry)


def _parent_name(call: Call) -> str | None:
    if call.parent is None:
        return call.stack.pseudo_parent
    return call.parent.name if call.direction == "forward" else call.parent.name_of("backward", call.parent.number)
