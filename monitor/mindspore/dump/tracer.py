"""All that a dump puts on MindSpore for one step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from monitor.dumping import tracer
from monitor.dumping.collector import Collector
from monitor.dumping.stacks import Stacks
from monitor.mindspore.dump import interception, jit_calls
from monitor.mindspore.dump.apis import Api, sites_of
from monitor.mindspore.dump.calls import Calls
from monitor.mindspore.dump.cells import label_of, parameter_names
from monitor.mindspore.dump.context import Context
from monitor.mindspore.dump.tensors import MindSporeTensors
from monitor.mindspore.process import in_graph_mode


class Tracer(tracer.Tracer):
    context: Context

    def __init__(self, collector: Collector, tensors: MindSporeTensors, stacks: Stacks) -> None:
        super().__init__(Context(collector, tensors, stacks))
        self._calls = Calls(self.context)

    def begin_unit(self, module: Any, name: str) -> None:
        if self.attached:
            self._calls.unit, self.context.apis_paused = (module, label_of(name, module)), True

    def end_unit(self) -> None:
        self._calls.unit, self.context.apis_paused = None, False

    def run_registered(self, label: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if not self.context.active:
            return function(*args, **kwargs)
        return interception.run([self._calls], Api(label), function, args, kwargs)

    def _attach(self, models: Sequence[Any]) -> None:
        settings = self._collector.settings
        self.context.tensors.parameter_names = parameter_names(models)
        if in_graph_mode() or settings.level == "L2":
            return
        for group in settings.extra_apis:
            if not any(sites_of(group)):
                sentence = f"extra_apis: {group.owner} is not imported, or has no function among {group.names}."
                self._collector.output.gap(f"extra_apis {group.owner}", sentence)
        self._calls.follow(models)
        self.context.active = True
        interception.listen(self._calls)

    def _finish_calls(self) -> None:
        self._calls.finish()
        self.context.backward.finish()

    def _remove(self) -> None:
        jit_calls.finish()
        interception.stop_listening(self._calls)
        self._calls.release()
        self.context.backward.release_parameters()
