"""`cc_distribution`: the inputs and outputs of collectives. No hook sees them, so their operators' classes are patched.

We never wait for one: an asynchronous result is read when the user's `wait` returns.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import mindspore as ms
from mindspore import ops
from mindspore._c_expression import CommHandle

from monitor.mindspore.graphs import Runtime
from monitor.mindspore.nested import tensors_in
from monitor.mindspore.probe import Context, Probe
from monitor.mindspore.process import is_distributed
from monitor.recording.collective_sites import CollectiveSites
from monitor.recording.nested import instances_in, numbered
from monitor.recording.patches import Patch, after_wait, remove_all
from monitor.recording.probes import add_row
from monitor.recording.readings import Origin

_RESULT = -1
_OPERATORS: dict[str, tuple[str, int | None, int | None]] = {
    "AllReduce": ("all_reduce", 0, _RESULT),
    "AllGather": ("all_gather", 0, _RESULT),
    "ReduceScatter": ("reduce_scatter", 0, _RESULT),
    "Broadcast": ("broadcast", 0, _RESULT),
    "Reduce": ("reduce", 0, _RESULT),
    "AlltoAll": ("all_to_all", 0, _RESULT),
    "Send": ("send", 0, None),
    "Receive": ("recv", None, _RESULT),
    "InnerCommAllReduce": ("all_reduce", 0, _RESULT),
    "InnerCommAllGather": ("all_gather", 0, _RESULT),
    "InnerCommReduceScatter": ("reduce_scatter", 0, _RESULT),
    "InnerCommAllToAllV": ("all_to_all", 0, _RESULT),
    "DistCommAllReduce": ("all_reduce", 0, 0),
    "DistCommBroadcast": ("broadcast", 0, 0),
    "DistCommReduce": ("reduce", 0, 0),
    "DistCommAllGather": ("all_gather", 1, 0),
    "DistCommAllGatherIntoTensor": ("all_gather_into_tensor", 1, 0),
    "DistCommReduceScatter": ("reduce_scatter", 1, 0),
    "DistCommReduceScatterTensor": ("reduce_scatter_tensor", 1, 0),
    "DistCommAllToAllV": ("all_to_all", 1, 0),
    "DistCommAllToAllVSingle": ("all_to_all_single", 1, 0),
    "DistCommGather": ("gather", 0, 1),
    "DistCommScatter": ("scatter", 1, 0),
    "DistCommIsend": ("send", 0, None),
    "DistCommIrecv": ("recv", None, 0),
}
"""By class: the name of its rows, and which arguments are its input and its output."""


class Communication(Probe):
    part = "communication"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._options = self.recorder.settings.cc_distribution
        self._sites = CollectiveSites(self._options, str(Path(ms.__file__).parent))
        self._calls: Counter[str] = Counter()
        self._patches: list[Patch] = []
        self._open: list[tuple[Any, Origin, str, Any]] = []
        self._on_read, self._on_waited = self.hook(self._read), self.hook(self._waited)

    def wanted(self) -> bool:
        return self._options.enable and is_distributed()

    def attach(self) -> None:
        for name, description in _OPERATORS.items():
            if kind := getattr(ops.operations.comm_ops, name, None) or getattr(ops.auto_generate, name, None):
                self._patches.append(Patch(kind, "__call__", self._around(kind.__call__, *description)))
        for kind in CommHandle.__subclasses__():
            self._patches.append(after_wait(kind, self._on_waited))

    def detach(self) -> None:
        remove_all(self._patches)

    def between_steps(self) -> None:
        if self._open:
            self.recorder.notice("the output of some collectives", "Nobody was seen to wait for them in their step.")
        self._calls.clear()
        self._open.clear()

    def reduced(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """It is compiled even in PyNative mode, so its collectives are seen only as a whole."""
        if origin := self._begin("grad_reducer"):
            if self._options.cc_pre_hook:
                self._read(origin, "grad_reducer.input", inputs)
            self._read(origin, "grad_reducer.output", outputs)

    def _begin(self, function: str) -> Origin | None:
        is_on = self._patches and self.recorder.active and self.part not in self.recorder.switched_off
        if not (is_on and self._sites.is_chosen(function)):
            return None
        self._calls[function] += 1
        return Origin(0, call=self._calls[function] - 1)

    def _around(self, call: Callable[..., Any], function: str, source: int | None, target: int | None) -> Any:
        def around(operator: Any, *args: Any, **kwargs: Any) -> Any:
            has_arguments = len(args) > max(source or 0, target or 0) and not Runtime.thread.is_in_graph
            origin = self._begin(function) if has_arguments else None
            if origin and source is not None and (self._options.cc_pre_hook or target is None):
                self._on_read(origin, f"{function}.input", tensors_in(args[source]))
            result = call(operator, *args, **kwargs)
            if origin and target is not None:
                outputs = tensors_in(result if target == _RESULT else args[target])
                handles = [] if args[-1] is False else instances_in(CommHandle, [result])
                if handles:
                    self._open.append((handles[0], origin, f"{function}.output", outputs))
                else:
                    self._on_read(origin, f"{function}.output", outputs)
            return result

        return around

    def _waited(self, wrapper: Any) -> None:
        handle = getattr(wrapper, "handle", None)
        done = [one for one in self._open if one[0] is handle]
        self._open = [one for one in self._open if one[0] is not handle]
        for _, origin, name, outputs in done:
            self._read(origin, name, outputs)

    def _read(self, origin: Origin, name: str, values: Sequence[Any]) -> None:
        for own_name, value in zip(numbered(name, len(values)), values, strict=True):
            add_row(self.recorder.frame, "cc", self.context.read(origin, own_name, value))
