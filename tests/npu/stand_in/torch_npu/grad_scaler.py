"""Like the real one, it has a `step` of its own, asks the register, and skips all optimizers once one overflowed."""

import torch
from torch.amp.grad_scaler import OptState

from torch_npu.operators import npu_clear_float_status, npu_get_float_status
from torch_npu.simulator import chip


class GradScaler(torch.amp.GradScaler):
    def __init__(self, init_scale=2.0**16):
        super().__init__("npu", init_scale)
        self._has_overflow = self._has_cleared = False

    def scale(self, outputs):
        if chip.saturates and not self._has_cleared:
            npu_clear_float_status(torch.zeros(8, device="npu"))
            self._has_cleared = True
        return super().scale(outputs)

    @torch.no_grad()
    def unscale_(self, optimizer):
        gradients = [p.grad for group in optimizer.param_groups for p in group["params"]]
        if chip.saturates:
            self._has_overflow |= bool(npu_get_float_status(torch.zeros(8, device="npu"))[0])
            npu_clear_float_status(torch.zeros(8, device="npu"))
        else:
            self._has_overflow |= not all(gradient.isfinite().all() for gradient in gradients)
        for gradient in gradients:
            gradient.div_(self._scale)
        found = torch.full((), float(self._has_overflow), device="npu")
        self._per_optimizer_states[id(optimizer)].update(
            found_inf_per_device={found.device: found}, stage=OptState.UNSCALED
        )

    def step(self, optimizer):
        state = self._per_optimizer_states[id(optimizer)]
        if state["stage"] is OptState.READY:
            self.unscale_(optimizer)
        if not self._has_overflow:
            optimizer.step()
        state["stage"] = OptState.STEPPED

    def update(self):
        if self._has_overflow:
            self._scale.mul_(self._backoff_factor)
        self._per_optimizer_states.clear()
        self._has_overflow = self._has_cleared = False
