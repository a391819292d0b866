"""The overflow register of an NPU. In saturation mode it is the only sign of an overflow."""

from __future__ import annotations

from monitor.pytorch import npu
from monitor.pytorch.measure import fetch
from monitor.pytorch.npu import register
from monitor.pytorch.probe import Probe


class OverflowStatus(Probe):
    part = "the NPU's overflow status"

    def wanted(self) -> bool:
        return npu.backend() is not None

    def end_backward(self) -> None:
        device = self.context.inventory.device
        if device.type != "npu" or not register.is_in_use():
            return
        self.recorder.frame.noticed_scalars["overflow"] = [fetch(register.read(device))]
        if register.saturates():
            self.recorder.notice(
                "NaN and Inf",
                "The NPU is in saturation mode, and turns them into 0 and the largest finite number. "
                "The scalar `overflow` shows when it did.",
            )
