"""Dumps MindSpore's calls: cells and APIs through wrappers, gradients through autograd's nodes."""

from pathlib import Path

from monitor.config.dump_settings import DumpSettings
from monitor.dumping.collector import Collector
from monitor.dumping.stacks import Stacks
from monitor.messages import InputError
from monitor.mindspore.dump.cells import check_models
from monitor.mindspore.dump.grad_probe import GradProbe
from monitor.mindspore.dump.seeding import seed_all
from monitor.mindspore.dump.tensors import MindSporeTensors as Tensors
from monitor.mindspore.dump.tracer import Tracer
from monitor.mindspore.process import group_rank, own_rank

__all__ = [
    "GradProbe",
    "Tensors",
    "check_models",
    "check_settings",
    "group_rank",
    "open_tracer",
    "own_rank",
    "seed_all",
]


def check_settings(settings: DumpSettings) -> None:
    if settings.task == "nan_check":
        raise InputError("The task nan_check is for PyTorch on an Ascend NPU. On MindSpore, use overflow_check.")


def open_tracer(collector: Collector, tensors: Tensors, stacks: Stacks, _step_directory: Path) -> Tracer:
    return Tracer(collector, tensors, stacks)
