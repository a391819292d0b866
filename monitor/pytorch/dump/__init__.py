"""Dumps PyTorch's calls: APIs through a function mode, modules through hooks, gradients through autograd's nodes."""

from pathlib import Path

from monitor.dumping.collector import Collector
from monitor.dumping.stacks import Stacks
from monitor.pytorch.dump.grad_probe import GradProbe
from monitor.pytorch.dump.npu import check_settings, watch_for
from monitor.pytorch.dump.seeding import seed_all
from monitor.pytorch.dump.tensors import TorchTensors as Tensors
from monitor.pytorch.dump.tracer import Tracer
from monitor.pytorch.parts import check_models
from monitor.pytorch.private import DUMPS, why_off
from monitor.pytorch.process import group_rank, own_rank

__all__ = [
    "GradProbe",
    "Tensors",
    "check_models",
    "check_settings",
    "group_rank",
    "open_tracer",
    "own_rank",
    "seed_all",
    "why_no_dumps",
]


def why_no_dumps() -> str | None:
    return why_off(DUMPS)


def open_tracer(collector: Collector, tensors: Tensors, stacks: Stacks, step_directory: Path) -> Tracer:
    return Tracer(collector, tensors, stacks, watch_for(collector, step_directory))
