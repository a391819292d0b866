"""Runs one module call again, in a sandbox and under the dump."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from monitor.config.dump_settings import load_dump_settings
from monitor.diagnosis.origin import Origin
from monitor.dumping.collector import Call, Collector
from monitor.dumping.output import Output
from monitor.dumping.stacks import Stacks
from monitor.dumping.suspects import Suspects
from monitor.messages import logger
from monitor.pytorch.dump.context import Context
from monitor.pytorch.dump.tensors import TorchTensors
from monitor.pytorch.dump.tracer import Tracer
from monitor.pytorch.nested import tensors_in
from monitor.pytorch.replay.evidence import CallArguments, pack_module
from monitor.pytorch.replay.guard import COLLECTIVE, Abort, Guard
from monitor.pytorch.replay.moment import Moment
from monitor.pytorch.replay.sandbox import sandbox
from monitor.records.dump import Entry, EntryName
from monitor.records.dump_writer import DumpWriter

MAX_ENTRIES = 50_000


@dataclass
class Outcome:
    origin: Origin | None = None
    excuse: str | None = None
    """Why there is no origin. None too where the bad value was in a weight or an input already."""
    entries: list[Entry] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)

    def write(self, directory: Path) -> None:
        header = {"task": "statistics", "level": "mix", "framework": "pytorch", "dump_data_dir": None}
        writer = DumpWriter(directory, header)
        try:
            for entry in self.entries:
                frames = entry.frames if EntryName.parse(entry.name).direction == "forward" else None
                writer.add(entry.name, json.dumps(entry.content), entry.parent, frames)
            writer.mark(complete=True)
        finally:
            writer.close()
        for name, content in self.files.items():
            (directory / name).write_bytes(content)


class Rerun:
    def __init__(self, moment: Moment) -> None:
        """With gradients in the moment, the backward runs too."""
        self._moment = moment
        self._outcome = Outcome()
        self._suspects = Suspects()
        self._arguments = CallArguments()
        self._guard = Guard()

    def run(self) -> Outcome:
        outcome, suspects = self._outcome, self._suspects
        try:
            with sandbox(self._moment, self._guard) as (args, kwargs):
                self._trace(args, kwargs)
            outcome.excuse = "the fault did not come again"
        except Abort as abort:
            outcome.excuse = str(abort)
        except Exception as error:
            outcome.excuse = f"it raised {type(error).__name__}: {str(error)[:200]}"
            logger.debug("The replay's fault:", exc_info=error)
        # The tracer's hooks refer to each other, so these would wait for the garbage collector.
        self._guard.release()
        self._arguments.release()
        outcome.origin = suspects.origin
        if outcome.origin or suspects.arrived_bad:
            outcome.excuse = None
        if outcome.origin and (packed := pack_module(self._moment)):
            outcome.files["module.pt"] = packed
        return outcome

    def _trace(self, args: Any, kwargs: dict[str, Any]) -> None:
        moment, tensors = self._moment, TorchTensors("statistics")
        options = {"data_mode": "all" if moment.gradients else "forward"}
        settings = load_dump_settings({"level": "mix", "statistics": options})
        # Above a replay of a backward are the frames of that backward, which made no call.
        stacks = Stacks(outermost=Rerun._trace.__code__ if moment.gradients else None)
        tracer = Tracer(Collector(settings, tensors, Output(), listener=self._observe), tensors, stacks)
        assert tracer.interception is not None
        tracer.context.on_call = self._before_call
        tracer.context.backward.on_gradients = self._arguments.keep_gradient
        tracer.interception.before_backward = self._guard.check_graph
        # Also hides the replay's tensors from a checkpoint around it.
        keep = Tensor.detach if moment.gradients else _nothing
        Context.alone = tracer.context
        try:
            tracer.attach([moment.site.module], root=moment.site.name)
            with self._guard:
                with moment.again(), torch.autograd.graph.saved_tensors_hooks(_unseen(keep), _kept):
                    result = moment.site.module.forward(*args, **kwargs)
                if moment.gradients:
                    self._backward(tensors_in(result))
        finally:
            try:
                tracer.close()
            finally:
                Context.alone = None

    def _backward(self, outputs: list[Tensor]) -> None:
        roots, gradients = [], []
        with torch._C.DisableTorchFunction():
            for slot, gradient in self._moment.gradients.items():
                roots.append(outputs[slot])
                gradients.append(gradient if isinstance(gradient, Tensor) else _made_up(outputs[slot], gradient))
                if isinstance(gradient, Tensor):
                    # It is the whole gradient already, with what came from another output, such as a loss.
                    outputs[slot].register_hook(lambda _, whole=gradient: whole)
        torch.autograd.backward(roots, gradients)

    def _before_call(self, call: Call, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> None:
        if call.label.startswith("Distributed."):
            raise Abort(COLLECTIVE)
        if len(self._outcome.entries) > MAX_ENTRIES:
            raise Abort(f"it made more than {MAX_ENTRIES:,} calls")
        self._arguments.keep(call, args, kwargs, written)

    def _observe(self, entry: Entry) -> None:
        self._outcome.entries.append(entry)
        if origin := self._suspects.observe(entry):
            name = EntryName.parse(origin.entry.name)
            packed = self._arguments.pack(str(name.forward), name.label)
            self._outcome.files = {"call.pt": packed} if packed else {}
        if (name := EntryName.parse(entry.name)).direction == "backward":
            self._arguments.release_gradients(str(name.forward))


def _nothing(_tensor: Tensor) -> None:
    """A replay of a forward keeps no activations."""


def _unseen(keep: Any) -> Any:
    def pack(tensor: Tensor) -> Any:
        with torch._C.DisableTorchFunction():
            return keep(tensor)

    return pack


def _kept(tensor: Tensor | None) -> Tensor:
    if tensor is None:
        raise Abort("its forward runs a backward")
    return tensor


def _made_up(output: Tensor, scale: float) -> Tensor:
    """For a gradient that was too large to keep. A singular derivative gives NaN or Inf for any."""
    return torch.randn_like(output) * (scale / output.numel() ** 0.5)
