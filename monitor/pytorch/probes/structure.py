"""What is noted about modules once: their order, their arguments, and where they are called from."""

from __future__ import annotations

import traceback
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from monitor.messages import logger
from monitor.pytorch.events import Update, Visit
from monitor.pytorch.inventory import Site
from monitor.pytorch.nested import tensors_in
from monitor.pytorch.probe import Context, Probe
from monitor.records.structure import write_module_struct, write_stack_info

_PLUMBING = (str(Path(__file__).parents[2]), torch.nn.modules.module.__file__)


class _FirstCalls(Probe):
    """Collects something for each module's first call, and hands it over whenever there is more."""

    watches_every_step = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.found: dict[Site, Any] = {}
        self._handed_over = 0

    def watches(self, site: Site) -> bool:
        return site.key in self.context.selection.activations

    def after_update(self, update: Update) -> None:
        if len(self.found) != self._handed_over:
            self._handed_over = len(self.found)
            self.hand_over({f"{site.vpp_stage}:{site.name}": value for site, value in self.found.items()})

    def hand_over(self, by_name: dict[str, Any]) -> None:
        raise NotImplementedError


class ExecutionOrder(_FirstCalls):
    part = "the execution order"

    def enter(self, visit: Visit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.found[visit.site] = None

    def hand_over(self, by_name: dict[str, Any]) -> None:
        self.recorder.describe(execution_order=[site.key for site in self.found])


class CallStacks(_FirstCalls):
    part = "stack_info"

    def wanted(self) -> bool:
        return self.recorder.settings.stack_info

    def enter(self, visit: Visit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if visit.site not in self.found:
            frames = [
                frame for frame in reversed(traceback.extract_stack()) if not frame.filename.startswith(_PLUMBING)
            ]
            self.found[visit.site] = "\n".join(
                f"File {frame.filename}, line {frame.lineno}, in {frame.name}, \n {frame.line} " for frame in frames
            )

    def hand_over(self, by_name: dict[str, Any]) -> None:
        self.recorder.write_once("stack_info.csv", partial(write_stack_info, stacks=by_name))


class ModuleStructure(_FirstCalls):
    part = "print_struct"

    def wanted(self) -> bool:
        return self.recorder.settings.print_struct

    def watches(self, site: Site) -> bool:
        return True

    def enter(self, visit: Visit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if visit.site not in self.found:
            inputs = tensors_in((args, kwargs))
            self.found[visit.site] = {"input": _listing("list", inputs), "input_grad": _gradients(inputs)}

    def leave(self, visit: Visit, output: Any) -> None:
        entry = self.found[visit.site]
        if "output" not in entry:
            outputs = tensors_in(output)
            single = isinstance(output, Tensor)
            entry["output"] = {"config": "tensor", "tensor": _text(output)} if single else _listing("tuple", outputs)
            entry["output_grad"] = _gradients(outputs)

    def hand_over(self, by_name: dict[str, Any]) -> None:
        self.recorder.write_once("module_struct.json", partial(_write_structure, self.recorder.rank, by_name))


def _write_structure(rank: int, modules: dict[str, Any], directory: Path) -> None:
    logger.info("The model's structure is in %s.", write_module_struct(directory.parent, rank, modules))


def _text(tensor: Tensor | None) -> str:
    if tensor is None:
        return str(type(None))
    return f"size={'nested' if tensor.is_nested else tuple(tensor.shape)}, dtype={tensor.dtype}"


def _listing(container: str, tensors: list[Any]) -> dict[str, str]:
    return {"config": f"{container}[{len(tensors)}]", **{str(i): _text(tensor) for i, tensor in enumerate(tensors)}}


def _gradients(tensors: list[Tensor]) -> dict[str, str]:
    return _listing("tuple", [tensor if tensor.requires_grad else None for tensor in tensors])
