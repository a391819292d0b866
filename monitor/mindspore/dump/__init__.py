"""Dumps MindSpore's calls: cells and APIs through wrappers, gradients through autograd's nodes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import mindspore as ms
from mindspore import Tensor, _c_expression

from monitor.config.dump_settings import DumpSettings
from monitor.dumping.collector import Collector
from monitor.dumping.stacks import Stacks
from monitor.messages import InputError
from monitor.mindspore.arrays import executor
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
    "open_graphs",
    "open_tracer",
    "own_rank",
    "seed_all",
    "why_no_dumps",
]


def check_settings(settings: DumpSettings) -> None:
    if settings.task == "nan_check":
        raise InputError("The task nan_check is for PyTorch on an Ascend NPU. On MindSpore, use overflow_check.")


def why_no_dumps() -> str | None:
    """Its wrappers and hooks use names that are private to MindSpore."""
    needed = {
        Tensor: ("_grad_node", "_output_index", "_requires_grad"),
        getattr(_c_expression, "BackwardNodePy", None): ("register_hook", "register_prehook", "_unique_id"),
        type(executor): ("get_current_autodiff_engine_id", "queue_backward_final_callback"),
    }
    missing = [name for owner, names in needed.items() for name in names if not hasattr(owner, name)]
    return f"MindSpore {ms.__version__} lacks {', '.join(missing)}. Dumps are tested on 2.10." if missing else None


def open_tracer(collector: Collector, tensors: Tensors, stacks: Stacks, _step_directory: Path) -> Tracer:
    return Tracer(collector, tensors, stacks)


def open_graphs(settings: DumpSettings, root: Path, debug_collector: Callable[[], Collector | None]) -> Any:
    if why_no_dumps():
        return None
    from monitor.mindspore.dump.graph import Graphs  # it needs a MindSpore that can be dumped

    return Graphs(settings, root, debug_collector)
