"""Numbers one step's calls, and makes entries of them.

An adapter calls `begin`, then `read` for each side, then `end`. It holds `lock` around each, but never while the
user's code runs.
"""

from __future__ import annotations

import json
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from monitor.config.dump_settings import DumpSettings
from monitor.dumping.filters import Filter
from monitor.dumping.output import Output
from monitor.dumping.overflow import OverflowChoice
from monitor.dumping.stacks import Stack
from monitor.dumping.values import Deferred, Describer, Keys, Late, Tensors, object_text, with_member
from monitor.records.dump import REPEAT, Entry

SEND_SECONDS = 0.25

_FILE_PARTS = {"input_args": ("input",), "input_kwargs": ("kwargs",)}
_MARK = "\0"  # JSON text never holds one


@dataclass(slots=True)
class _LateValue:
    """Stands in the content as its index between two `_MARK`s, until the entry is written."""

    described: str | Late | Deferred
    held: Any = None
    """The tensor, where it is saved only if the entry turns out to be kept."""
    stem: str = ""
    data_name: str | None = None

    def text(self) -> str:
        text = self.described if isinstance(self.described, str) else self.described.text()
        return with_member(text, "data_name", self.data_name) if self.data_name else text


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
    """JSON text, or a dict of it. None where nothing is read."""
    late: list[_LateValue] | None = None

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
        self.filter = Filter(
            settings.calls, modules_bring_contents=settings.has_apis, has_values=settings.level != "L2"
        )
        self.reads = settings.task != "structure"
        self.thread = _Thread()
        self._tensors = tensors
        self._overflow = overflow
        self._listener = listener
        self._may_save = bool(settings.task == "tensor" or overflow or settings.calls.tensor_list)
        self._describe = Describer(tensors, self._describe_tensor).describe
        self._reading: tuple[Call, bool]
        self._counts: Counter[str] = Counter()
        self._waiting: deque[Call] = deque()
        self._send_at = 0.0

    @property
    def is_open(self) -> bool:
        is_heard = self.output.is_open or self._listener is not None
        return is_heard and not (self._overflow and self._overflow.left <= 0)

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

    def read(self, call: Call, key: str, value: Any, may_change: bool = False) -> None:
        """Sets one key of the entry. `may_change`: the call may write to these tensors."""
        if call.content is not None:
            self._reading = (call, may_change)
            call.content[key] = self._describe(value, _FILE_PARTS.get(key) or (key,))

    def describe(self, call: Call, value: Any, path: Keys, may_change: bool = False) -> str:
        """`path` goes into the names of tensor files."""
        self._reading = (call, may_change)
        return self._describe(value, path)

    def defer(self, call: Call, key: str, value: Deferred) -> None:
        call.content[key] = _mark(call, _LateValue(value))

    def end(self, call: Call) -> None:
        if call.is_module and (modules := self.thread.modules) and modules[-1] is call:
            modules.pop()
        if not (self.filter.in_scope_at_end(call.name) and call.kept):
            call.content = call.late = None
            return
        if call.direction == "forward" and call.content is not None:
            call.content["is_recompute"] = "true" if call.is_recompute else "false"
        if call.late or self._waiting:
            self._waiting.append(call)
            self.flush(wait=self._overflow is not None or self.output.is_prompt)
        else:
            self._write(call)

    def end_returned(self, call: Call, outputs: list[Any]) -> None:
        try:
            if self.filter.output:
                self.read(call, "output", outputs)
        finally:
            self.end(call)

    def end_raised(self, call: Call, error: type[BaseException]) -> None:
        if call.content is not None:
            call.content.update(output="[]", raised=json.dumps(error.__name__))
        self.end(call)

    def end_unawaited(self, call: Call) -> None:
        self.read(call, "output", [])
        self.end(call)
        if call.kept:
            self.output.gap("wait", f"{call.name} has no output: stop() came before wait().")

    def flush(self, *, wait: bool) -> None:
        """Without `wait`, entries whose numbers are still on a device stay for a later call."""
        waiting = self._waiting
        if wait:
            self._tensors.send()
        while waiting:
            late = (value.described for value in waiting[0].late or ())
            if not (wait or all(isinstance(value, str) or value.source.ready() for value in late)):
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

    def _describe_tensor(self, tensor: Any, path: Keys) -> str:
        described = self._tensors.describe(tensor)
        if type(described) is str and not self._may_save:
            return described
        (call, may_change), value = self._reading, _LateValue(described)
        if self._overflow or self.settings.task == "tensor" or self.filter.saves_tensors(call.name):
            value.held = self._tensors.hold(tensor, copy=may_change and self._overflow is not None)
            value.stem = ".".join(map(str, (call.name, *path)))
            if not self._overflow:
                self._save(value)
        return _mark(call, value)

    def _save(self, value: _LateValue) -> None:
        if value.held is not None:
            value.data_name, value.held = self.output.save(value.stem, value.held), None

    def _write(self, call: Call) -> None:
        # A call outlives its entry, in the hooks of its backward, so it lets go of what it read.
        content, late, call.content, call.late = call.content, call.late, None, None
        marked = object_text(content) if type(content) is dict else content
        text, parent = _filled_in(marked, late) if late else marked, _parent_name(call)
        if self._overflow or self._listener:
            entry = Entry(call.name, json.loads(text), parent, call.stack.frames)
            if self._listener:
                self._listener(entry)
            if self._overflow:
                if not (self._overflow.keeps(entry) and late):
                    return
                for value in late:
                    self._save(value)
                text = _filled_in(marked, late)
        # A backward entry goes by its forward's stack, unless that is not in the file under the same number.
        has_own_stack = (
            call.direction == "forward" or call.number >= REPEAT or self._overflow or not self.filter.forward
        )
        self.output.add(call.name, text, parent, call.stack.frames if has_own_stack else None)


def _mark(call: Call, value: _LateValue) -> str:
    call.late = call.late or []
    call.late.append(value)
    return f"{_MARK}{len(call.late) - 1}{_MARK}"


def _filled_in(marked: str, late: list[_LateValue]) -> str:
    return "".join(late[int(part)].text() if at % 2 else part for at, part in enumerate(marked.split(_MARK)))


def _parent_name(call: Call) -> str | None:
    if call.parent is None:
        return call.stack.pseudo_parent
    return call.parent.name if call.direction == "forward" else call.parent.name_of("backward", call.parent.number)
