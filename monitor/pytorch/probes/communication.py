"""`cc_distribution`: the inputs and outputs of collectives. We never wait for one, since a second wait can hang."""

from __future__ import annotations

import sys
import traceback
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor

from monitor.pytorch import collectives
from monitor.pytorch.backward import in_backward
from monitor.pytorch.collectives import Transfer
from monitor.pytorch.measure import readable
from monitor.pytorch.probe import Context, Probe
from monitor.pytorch.process import is_distributed
from monitor.pytorch.whereabouts import TORCH_DIRECTORY
from monitor.recording.collective_sites import CollectiveSites
from monitor.recording.identity import OWN_DIRECTORY
from monitor.recording.nested import numbered
from monitor.recording.probes import add_row
from monitor.recording.readings import Origin


@dataclass(eq=False)
class _Open:
    transfer: Transfer
    origin: Origin
    ends_with_backward: bool
    """Whether C++ issued it in a backward, as DDP does, and so will have waited by its end."""


class Communication(Probe):
    part = "communication"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._options = self.recorder.settings.cc_distribution
        self._calls: Counter[str] = Counter()
        self._starting: dict[Transfer, _Open] = {}
        self._open: list[_Open] = []
        self._sites = CollectiveSites(self._options, TORCH_DIRECTORY)
        self.before, self.issued, self.waited = map(self.hook, (self._before, self._issued, self._waited))

    def wanted(self) -> bool:
        return self._options.enable and is_distributed()

    def attach(self) -> None:
        collectives.listen(self)

    def detach(self) -> None:
        collectives.stop_listening(self)

    def end_forward(self) -> None:
        self._finish_those_of_cpp(backward_ended=False)

    def end_backward(self) -> None:
        self._finish_those_of_cpp(backward_ended=True)

    def between_steps(self) -> None:
        if self._open:
            self.recorder.notice("the output of some collectives", "Nobody was seen to wait for them in their step.")
        self._calls.clear()
        self._open.clear()
        self._starting.clear()

    def _before(self, transfer: Transfer) -> None:
        if not self.recorder.active or self.part in self.recorder.switched_off:
            return
        if not self._sites.is_chosen(transfer.function):
            return
        self._finish_those_of_cpp(backward_ended=False)
        origin = Origin(0, call=self._calls[transfer.function])
        self._calls[transfer.function] += 1
        self._starting[transfer] = _Open(transfer, origin, in_backward() and not _is_called_from_python())
        if self._options.cc_pre_hook or not transfer.outputs:
            self._read(origin, f"{transfer.function}.input", transfer.inputs)

    def _issued(self, transfer: Transfer) -> None:
        begun = self._starting.pop(transfer, None)
        if begun and transfer.outputs:
            transfer.work = None if transfer.work is None else dist.Work.unbox(transfer.work)
            self._open.append(begun)
            if transfer.work is None:
                self._finish(begun)

    def _waited(self, work: Any) -> None:
        for begun in [one for one in self._open if one.transfer.work is work]:
            self._finish(begun)

    def _finish_those_of_cpp(self, backward_ended: bool) -> None:
        for begun in list(self._open):
            # Gloo finishes the others only in `wait`.
            is_plain = begun.transfer.function in ("all_reduce", "broadcast")
            if backward_ended if begun.ends_with_backward else is_plain and begun.transfer.work.is_completed():
                self._finish(begun)

    def _finish(self, begun: _Open) -> None:
        self._open.remove(begun)
        self._read(begun.origin, f"{begun.transfer.function}.output", begun.transfer.outputs)

    def _read(self, origin: Origin, name: str, tensors: list[Tensor]) -> None:
        for own_name, tensor in zip(numbered(name, len(tensors)), tensors, strict=True):
            if readable(tensor):  # FSDP may have freed it
                add_row(self.recorder.frame, "cc", self.context.read(origin, own_name, tensor))


def _is_called_from_python() -> bool:
    frames = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((name for name in frames if not name.startswith(OWN_DIRECTORY)), "").endswith("distributed_c10d.py")
