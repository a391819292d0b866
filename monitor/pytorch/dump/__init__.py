"""Dumps PyTorch's calls: APIs through a function mode, modules through hooks, gradients through autograd's nodes."""

from monitor.pytorch.dump.grad_probe import GradProbe
from monitor.pytorch.dump.npu import check_npu, watch_for
from monitor.pytorch.dump.registered import RegisteredFunctions
from monitor.pytorch.dump.seeding import seed_all
from monitor.pytorch.dump.tensors import TorchTensors
from monitor.pytorch.dump.tracer import Tracer
from monitor.pytorch.parts import check_models
from monitor.pytorch.process import group_rank, own_rank

__all__ = [
    "GradProbe",
    "RegisteredFunctions",
    "TorchTensors",
    "Tracer",
    "check_models",
    "check_npu",
    "group_rank",
    "own_rank",
    "seed_all",
    "watch_for",
]
