"""A stand-in for torch_npu on the simulated device: the parts that TrainerMon meets, with their real names."""

from torch_npu import grad_scaler, operators, optim
from torch_npu.simulator import chip, npu

__all__ = ["chip", "npu", "optim"]

npu.amp = grad_scaler
globals().update(operators.EXPORTED)
