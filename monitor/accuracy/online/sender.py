"""Stands in for a dump's files: what the collector would write goes to the checker. It knows no framework."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

from monitor.accuracy.online.inbox import MAX_PARCEL_BYTES
from monitor.accuracy.online.link import link_of
from monitor.accuracy.online.outbox import Item, Outbox
from monitor.accuracy.online.parcel import MAX_ENTRY_BYTES, SentEntry
from monitor.accuracy.options import Options
from monitor.config.dump_settings import Calls, DumpSettings
from monitor.config.online_settings import Online
from monitor.dumping.output import Output
from monitor.dumping.values import Tensors
from monitor.messages import InputError, logger
from monitor.records.dump import EntryName
from monitor.records.tensor_file import MAX_TENSOR_BYTES, StoredTensor

_OWNER = re.compile(r"(.+?\.\d+\.(?:forward|backward))\.", re.S)
"""The entry that a tensor's stem begins with."""
_ENTRY_OVERHEAD = 1024
_TENSOR_OVERHEAD = 256


class Sender:
    """One debugger's connection. It starts with the first chosen step."""

    def __init__(self, settings: DumpSettings, online: Online) -> None:
        self.lists = Options(allow=tuple(online.white_list), deny=tuple(online.black_list))
        self._told: set[str] = set()
        self._online = online
        self._link = link_of(online, "client")
        if not (online.wants("forward") and online.wants("input") and online.wants("output")):
            raise InputError(
                'Online checking needs the inputs and outputs of the forward: data_mode "all" or "forward".'
            )
        has_backward = online.wants("backward") and not online.online_run_ut_recompute
        calls = Calls(scope=online.scope, list=online.list, data_mode=["all" if has_backward else "forward"])
        self.settings = settings.model_copy(update={"task": "tensor", "tensor": calls})
        """Of the dump that would hold what is sent."""
        self._outbox: Outbox | None = None

    def output(self, step: int, rank: int, tensors: Tensors) -> Output:
        if self._outbox is None or not self._outbox.is_open:
            try:
                self._outbox = Outbox(self._link, self._online, rank)
            except (OSError, RuntimeError) as error:
                self.warn_once("start", f"Step {step} is not sent, since the sender cannot start: {error}.")
                closed = Output()
                closed.close()
                return closed
        return _SentStep(self, self._outbox, step, rank, tensors)

    def close(self) -> None:
        if self._outbox:
            self._outbox.close()

    def warn_once(self, kind: str, sentence: str) -> None:
        if kind not in self._told:
            self._told.add(kind)
            logger.warning("Online checking: %s Training goes on.", sentence)


class _SentStep(Output):
    is_prompt = True

    def __init__(self, sender: Sender, outbox: Outbox, step: int, rank: int, tensors: Tensors) -> None:
        self._sender, self._outbox, self._tensors = sender, outbox, tensors
        self._place: dict[str, Any] = {"round": outbox.rounds_ended, "step": step, "rank": rank}
        self._keys = itertools.count()
        self._copies: dict[str, dict[str, StoredTensor] | None] = {}
        """By the name of the entry that they wait for. None where one of its tensors was left out."""
        self._left_out: set[EntryName] = set()

    def save(self, stem: str, tensor: Any) -> str | None:
        owner = _OWNER.match(stem)
        if not (owner and self._wants(name := EntryName.parse(owner[1]))):
            return None
        copies = self._copies.setdefault(owner[1], {})
        self._copies[owner[1]] = None
        size = math.prod(tensor.shape) * tensor.itemsize
        if size > MAX_TENSOR_BYTES:
            self.gap("size", f"{owner[1]} is not sent: a tensor may have {MAX_TENSOR_BYTES >> 30} GiB.")
        elif (
            copies is not None
            and name.forward_call not in self._left_out
            and self._outbox.make_room(size + _size(copies))
        ):
            key = f"{self._place['round']}.{next(self._keys)}"
            copies[key] = self._tensors.to_host(tensor)
            self._copies[owner[1]] = copies
            return key
        return None

    def add(self, name: str, text: str | None, parent: str | None, frames: Sequence[str] | None) -> None:
        copies, parsed = self._copies.pop(name, {}), EntryName.parse(name)
        if text is None or not self._wants(parsed):
            return
        if copies is not None and parsed.forward_call not in self._left_out:
            size = _size(copies) + len(text) + sum(map(len, frames or ())) + _ENTRY_OVERHEAD
            if len(text) > MAX_ENTRY_BYTES or size > MAX_PARCEL_BYTES - 2 * MAX_ENTRY_BYTES:
                self.gap("size", f"{name} is not sent: a call may have {MAX_PARCEL_BYTES >> 30} GiB.")
            elif self._outbox.make_room(size):
                entry = SentEntry(
                    **self._place,
                    framework=self._tensors.framework,
                    name=name,
                    text=text,
                    parent=parent,
                    frames=list(frames or ()),
                    awaits_backward=parsed.direction == "forward" and self._may_have_backward(text),
                )
                self._outbox.put(Item(entry, copies, size))
                return
        self._left_out.add(parsed)
        self._outbox.leave_out(name)

    def gap(self, kind: str, sentence: str) -> None:
        self._sender.warn_once(kind, sentence)

    def close(self) -> None:
        if self.is_open:
            self._copies.clear()
            self._outbox.end_round()
        super().close()

    def _wants(self, name: EntryName) -> bool:
        is_api = not name.is_module and name.direction in ("forward", "backward")
        return is_api and self._sender.lists.wants(str(name))

    def _may_have_backward(self, text: str) -> bool:
        """A framework that does not mark its tensors may have a backward for any call."""
        outputs = text.rpartition('"output": [')[2]
        is_marked = '"requires_grad": ' in outputs
        return self._sender.settings.calls.wants("backward") and (not is_marked or '"requires_grad": true' in outputs)


def _size(copies: dict[str, StoredTensor]) -> int:
    return sum(tensor.elements.nbytes + _TENSOR_OVERHEAD for tensor in copies.values())
