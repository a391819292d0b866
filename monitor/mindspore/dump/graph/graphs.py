"""One debugger's part in compiled graphs. It outlives a step, since a graph does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from mindspore import nn
from mindspore._c_expression import GraphExecutor_, JitExecutor_
from mindspore.graph.api import _CellGraphExecutor, _JitExecutor

from monitor.config.dump_settings import DumpSettings
from monitor.dumping.collector import Collector
from monitor.messages import logger
from monitor.mindspore import arrays
from monitor.mindspore.dump.cells import OPTIMIZERS
from monitor.mindspore.dump.compiled import TensorHook
from monitor.mindspore.dump.graph import events, taps
from monitor.mindspore.dump.graph.cells import GraphCell, graph_cells, reporting
from monitor.mindspore.dump.graph.entries import GraphEntries
from monitor.mindspore.dump.graph.kernels import KernelDump
from monitor.mindspore.dump.tensors import elements
from monitor.mindspore.process import in_graph_mode
from monitor.recording.exits import close_at_exit
from monitor.recording.patches import Patch, remove_all

_SAVING = ("save", "save_grad", "saved")
_TOO_LATE = "was compiled before start(model), so the cells in it are left out. Call start(model) before its first run."

_compiled: dict[str, str | None] = {}
"""MindSpore's keys of the graphs that were compiled during a dump, and why one reports nothing, if so."""


class Graphs:
    def __init__(self, settings: DumpSettings, root: Path, debug_collector: Callable[[], Collector | None]) -> None:
        """`debug_collector` gives the step's collector at the level debug, where saving needs no `start`."""
        self._settings = settings
        self._debug_collector = debug_collector
        self._subject = events.subject_number(self)
        self._kernels = KernelDump(settings, root) if settings.level == "L2" else None
        self._cells: dict[int, GraphCell] = {}
        self._patches: list[Patch] = []
        self._hooks: list[TensorHook] = []
        self._entries: GraphEntries | None = None
        self.savers = taps.savers(self._subject, settings.real_level == "debug")
        """`save` and `save_grad`, for the compiler."""
        events.listeners.add(self)

    def start(self, models: Sequence[Any], step: int, collector: Collector | None) -> None:
        """In a step that is not dumped there is no collector, but what is compiled must serve the later ones."""
        self.stop()
        settings = collector.settings if collector else self._settings
        if self._kernels and collector:
            self._kernels.start(step, collector)
        elif collector and settings.has_apis and in_graph_mode():
            instead = "The level L0 has its cells, and L2 its kernels."
            collector.output.gap("graph APIs", f"In GRAPH_MODE there are no API calls to dump. {instead}")
        if settings.has_modules:
            self._cells = graph_cells(models)
            self._patches = [
                *(Patch(one, "compile", self._instrumenting(one.compile)) for one in (GraphExecutor_, JitExecutor_)),
                *(Patch(one, "compile", self._before_run(one.compile)) for one in (_CellGraphExecutor, _JitExecutor)),
            ]
            if collector:
                self._entries = GraphEntries(collector, self._cells)
        if collector:
            close_at_exit(self)

    def stop(self) -> None:
        remove_all(self._patches)
        remove_all(self._hooks)
        entries, self._entries, self._cells = self._entries, None, {}
        if entries:
            entries.close()
        if self._kernels:
            self._kernels.stop()

    def close(self, failure: BaseException | None = None) -> None:
        self.stop()

    def abandon(self) -> None:
        self._entries = self._kernels = None
        self.stop()

    def hear(self, event: events.Event) -> None:
        kind, subject = event.site[:2]
        if kind in _SAVING and subject == self._subject and not self._entries:
            collector = self._debug_collector()
            self._entries = GraphEntries(collector, {}) if collector else None
        if (entries := self._entries) and (subject == self._subject or subject in entries.cells):
            entries.hear(event)

    def _instrumenting(self, compile_graph: Callable[..., Any]) -> Callable[..., Any]:
        def compile_reporting(executor: Any, top: Any, args: Any, kwargs: Any, phase: str, *rest: Any) -> Any:
            # In PyNative mode, the tracer sees the call of the cell that is compiled.
            inside = {number: one for number, one in self._cells.items() if one.cell is not top or in_graph_mode()}
            try:
                with reporting(inside, self._settings.calls.wants("backward")):
                    result = compile_graph(executor, top, args, kwargs, phase, *rest)
                _compiled[phase] = None
                return result
            except Exception as error:
                reason = f"{type(error).__name__}: " + str(error).strip().partition("\n")[0][:200]
            result = compile_graph(executor, top, args, kwargs, phase, *rest)
            logger.warning("MindSpore's error above came from the dump. The graph was compiled again without it.")
            _compiled[phase] = f"could not be compiled with the dump, so the cells in it are left out ({reason})."
            return result

        return compile_reporting

    def _before_run(self, find_graph: Callable[..., Any]) -> Callable[..., Any]:
        """MindSpore looks a graph up each time that it runs one."""

        def find(executor: Any, top: Any, /, *args: Any, **kwargs: Any) -> Any:
            found = find_graph(executor, top, *args, **kwargs)
            if entries := self._entries:
                entries.settle()
                if arrays.executor.requires_grad() and not self._hooks:
                    self._hook_parameters()
                if isinstance(executor, _JitExecutor):
                    top = executor.fn if executor.obj is None else executor.obj
                why = _compiled.get(found if isinstance(found, str) else found[0], _TOO_LATE)
                if why and _may_hold_cells(top):
                    name = getattr(top, "__name__", type(top).__name__)
                    with entries.collector.lock:
                        entries.collector.output.gap(f"graph {name}", f"The graph of {name} {why}")
            return found

        return find

    def _hook_parameters(self) -> None:
        """Where PyNative differentiates a graph, the gradients of its parameters are put together outside it."""
        for subject, cell in self._cells.items():
            trained = ((name, parameter) for name, parameter in cell.parameters.items() if parameter.requires_grad)
            self._hooks += [TensorHook(one, partial(self._on_gradient, subject, name)) for name, one in trained]

    def _on_gradient(self, subject: int, name: str, gradient: Any) -> None:
        if entries := self._entries:
            arrays.wait()
            try:
                outline = ("tensor", arrays.dtype_name(gradient), gradient.shape)
                entries.hear(events.Event(events.Site("parameter", subject, outline, (name,)), 0, [elements(gradient)]))
            except Exception as error:
                entries.collector.output.fail(error)


def _may_hold_cells(top: Any) -> bool:
    if isinstance(top, nn.Cell):
        return bool(top.cells()) and not isinstance(top, OPTIMIZERS)
    return in_graph_mode() or not top.__module__.startswith("mindspore.")
