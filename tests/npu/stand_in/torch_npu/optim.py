"""A fused optimizer: parameters, gradients and state move into combined buffers, and a step sees only those."""

import torch

from torch_npu.operators import npu_change_data_ptr


def _combine(tensors):
    combined, start = torch.cat([tensor.detach().flatten() for tensor in tensors]), 0
    for tensor in tensors:
        npu_change_data_ptr(tensor, combined, start)
        start += tensor.numel()
    return combined


class NpuFusedOptimizerBase(torch.optim.Optimizer):
    """For one group."""

    weights = gradients = moments = None

    def with_gradients(self):
        return [p for p in self.param_groups[0]["params"] if p.grad is not None]

    def _maybe_init_combined_params_and_grads(self):
        if self.weights is None and (held := self.with_gradients()):
            self.weights, self.gradients = _combine(held), _combine([p.grad for p in held])

    @torch.no_grad()
    def step(self):
        self._maybe_init_combined_params_and_grads()
        self._maybe_init_combined_states()
        self._group_step(0)

    def zero_grad(self):
        if self.gradients is not None:
            self.gradients.zero_()


class NpuFusedAdam(NpuFusedOptimizerBase):
    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps})

    def _maybe_init_combined_states(self):
        if self.moments is None:
            held, keys = self.with_gradients(), ("exp_avg", "exp_avg_sq")
            for p in held:
                self.state[p] = {"step": 0} | {key: torch.zeros_like(p) for key in keys}
            self.moments = [_combine([self.state[p][key] for p in held]) for key in keys] if held else []
            self.count = 0

    def _group_step(self, index):
        if not self.moments:
            return
        for p in self.with_gradients():
            self.state[p]["step"] += 1
        self.count += 1
        group, (first, second) = self.param_groups[index], self.moments
        first.lerp_(self.gradients, 1 - group["betas"][0])
        second.lerp_(self.gradients.square(), 1 - group["betas"][1])
        root = (second / (1 - group["betas"][1] ** self.count)).sqrt() + group["eps"]
        self.weights.sub_(first / root * (group["lr"] / (1 - group["betas"][0] ** self.count)))
