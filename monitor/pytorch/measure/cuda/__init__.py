"""Sends CUDA tensors to the Triton kernels. Triton is loaded only when the first such tensor is seen."""

from monitor.pytorch.measure.cuda.choice import by_device, serves, takes, wanted_dtype
from monitor.pytorch.measure.cuda.streams import current_stream, is_capturing, using

__all__ = ["by_device", "current_stream", "is_capturing", "serves", "takes", "using", "wanted_dtype"]
