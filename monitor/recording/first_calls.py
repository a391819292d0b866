"""What is noted about modules once: their order, their arguments, and where they are called from."""

from __future__ import annotations

import traceback
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from monitor.messages import logger
from monitor.recording.calls import Site, Visit
from monitor.recording.identity import OWN_DIRECTORY
from monitor.recording.nested import instances_in
from monitor.recording.probes import BaseContext, BaseProbe
from monitor.records.structure import write_module_struct, write_stack_info


class _FirstCalls(BaseProbe[BaseContext, Any]):
    """Collects something for each module's first call, and hands it over whenever there is more."""

    watches_every_step = False

    def __init__(self, context: BaseContext) -> None:
        super().__init__(context)
        self.found: dict[Site, Any] = {}
        self._handed_over = 0

    def watches(self, site: Site) -> bool:
        return site.key in self.context.selection.activations

    def after_update(self, update: Any) -> None:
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
    plumbing: ClassVar[tuple[str, ...]] = (OWN_DIRECTORY,)
    """Files whose frames are left out. An adapter adds its framework's."""

    def wanted(self) -> bool:
        return self.recorder.settings.stack_info

    def enter(self, visit: Visit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if visit.site not in self.found:
            frames = [
                frame for frame in reversed(traceback.extract_stack()) if not frame.filename.startswith(self.plumbing)
            ]
            self.found[visit.site] = "\n".join(
                f"File {frame.filename}, line {frame.lineno}, in {frame.name}, \n {frame.line} " for frame in frames
            )

    def hand_over(self, by_name: dict[str, Any]) -> None:
        self.recorder.write_once("stack_info.csv", partial(write_stack_info, stacks=by_name))


class ModuleStructure(_FirstCalls):
    part = "print_struct"
    tensor_types: ClassVar[Any]

    def wanted(self) -> bool:
        return self.recorder.settings.print_struct

    def watches(self, site: Site) -> bool:
        return True

    def enter(self, visit: Visit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if visit.site not in self.found:
            inputs = instances_in(self.tensor_types, (args, kwargs))
            self.found[visit.site] = {"input": self._listing("list", inputs), "input_grad": self._gradients(inputs)}

    def leave(self, visit: Visit, output: Any) -> None:
        entry = self.found[visit.site]
        if "output" not in entry:
            outputs = instances_in(self.tensor_types, output)
            single = isinstance(output, self.tensor_types)
            entry["output"] = (
                {"config": "tensor", "tensor": self._text(output)} if single else self._listing("tuple", outputs)
            )
            entry["output_grad"] = self._gradients(outputs)

    def hand_over(self, by_name: dict[str, Any]) -> None:
        self.recorder.write_once("module_struct.json", partial(_write_structure, self.recorder.rank, by_name))

    def shape_of(self, tensor: Any) -> object:
        return tuple(tensor.shape)

    def has_gradient(self, tensor: Any) -> bool:
        return tensor.requires_grad

    def _text(self, tensor: Any) -> str:
        return str(type(None)) if tensor is None else f"size={self.shape_of(tensor)}, dtype={tensor.dtype}"

    def _listing(self, container: str, tensors: list[Any]) -> dict[str, str]:
        return {"config": f"{container}[{len(tensors)}]", **{str(i): self._text(one) for i, one in enumerate(tensors)}}

    def _gradients(self, tensors: list[Any]) -> dict[str, str]:
        return self._listing("tuple", [tensor if self.has_gradient(tensor) else None for tensor in tensors])


def _write_structure(rank: int, modules: dict[str, Any], directory: Path) -> None:
    logger.info("The model's structure is in %s.", write_module_struct(directory.parent, rank, modules))
