"""The hooks on cells, parameters and optimizers. They outlast the probes, since graphs are compiled with them.

Every rank has them, whether it records or not: ranks with different graphs might order their collectives differently.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Protocol

from mindspore import nn

from monitor.config.selection import select
from monitor.mindspore.backward import AfterBackward
from monitor.mindspore.compiled_hooks import CompiledHooks
from monitor.mindspore.forward import Modes
from monitor.mindspore.graphs import Groups, Port, Runtime
from monitor.mindspore.hooks import (
    CellHooks,
    Hook,
    ListedCell,
    WrappedConstruct,
    hook_gradient,
    shield,
    unchanged,
    weakly,
)
from monitor.mindspore.instances import Instances
from monitor.mindspore.inventory import Inventory, Weight
from monitor.mindspore.limits import tell_of_stale_graph
from monitor.mindspore.nested import tensors_in
from monitor.mindspore.optimizers import Optimizer, Watched
from monitor.mindspore.scaling import Scaling
from monitor.mindspore.stepping import StepTracker
from monitor.recording.calls import Site
from monitor.recording.nested import MAX_ITEMS
from monitor.recording.patches import remove_all
from monitor.recording.recorder import Recorder


class Listener(Protocol):
    recorder: Recorder
    steps: StepTracker
    scaling: Scaling
    on_host: bool

    def follows(self, site: Site) -> bool: ...
    def enter(self, site: Site, args: Any, kwargs: Any) -> None: ...
    def leave(self, site: Site, output: Any) -> None: ...
    def arrive(self, weight: Weight, gradient: Any) -> None: ...
    def reduced(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None: ...
    def note_loss(self, losses: Sequence[Any]) -> None: ...
    def hear_call(self, site: Site, modes: Modes, groups: Groups, token: int) -> None: ...
    def hear_gradient(self, groups: Groups, token: int) -> None: ...
    def replay_reports(self) -> None: ...


@dataclass(frozen=True)
class Plan:
    """What the settings ask of the hooks."""

    inventory: Inventory
    eps: float
    sites: tuple[Site, ...]
    reported: frozenset[Site]
    """From graphs too."""
    with_gradients: bool
    weights: tuple[Weight, ...]
    hooked_weights: tuple[Weight, ...]
    buffers: tuple[Weight, ...]
    with_state: bool
    with_updates: bool

    @classmethod
    def of(cls, recorder: Recorder, inventory: Inventory) -> Plan:
        settings, features = recorder.settings, recorder.features
        selection = select(settings, inventory.modules)
        sites = [] if settings.leave_graph_alone else inventory.sites
        reported = selection.activations if features.activations or features.activation_gradients else set()
        seen = selection.activations if settings.stack_info else reported
        seen = seen | (selection.attention if features.layer_features else set())
        matrices = selection.matrices if features.layer_features else set()
        chosen = tuple(w for w in inventory.weights if w.key in selection.parameters)
        wanted = set(chosen)
        return cls(
            inventory,
            settings.eps,
            tuple(site for site in sites if not site.name or site.key in seen or settings.print_struct),
            frozenset(site for site in sites if not site.name or site.key in reported),
            features.activation_gradients,
            tuple(w for w in inventory.weights if w in wanted or w.site.key in matrices),
            chosen if features.gradients and not settings.leave_graph_alone else (),
            tuple(b for b in inventory.buffers if features.buffers and b.site.key in selection.subtrees),
            features.optimizer_state or features.momentum_agreement or features.adam_ratio,
            features.updates,
        )


def _listed_in(cell: nn.Cell) -> list[Any]:
    if isinstance(cell, nn.SequentialCell | nn.CellList | nn.CellDict):
        return list(cell._cells.values())
    lists = (value for value in vars(cell).values() if type(value) in (list, tuple) and len(value) <= MAX_ITEMS)
    return [item for items in lists for item in items if isinstance(item, nn.Cell)]


class Wiring:
    def __init__(self, listener: Listener, plan: Plan, optimizers: Sequence[Optimizer]) -> None:
        self.plan = plan
        self._listener = listener
        self._compiled = CompiledHooks(plan.eps, listener.on_host)
        self._ports: list[Port] = []
        self._handles: list[Any] = []
        self._unhooked = list(enumerate(plan.hooked_weights))
        self._model_of_stage = {site.vpp_stage: site.module for site in plan.sites if not site.name}
        self._listed = {id(cell) for site in plan.inventory.sites for cell in _listed_in(site.module)}
        self.unreported: list[str] = []
        """The cells that no graph can report."""
        self._optimizers = {id(optimizer.cell) for optimizer in optimizers}
        self._arrivals = AfterBackward(self._shield(listener.arrive, "gradients"))
        self._port(listener.hear_gradient, "activations")
        Runtime.gradient_ports.add(self._ports[0])
        for site in plan.sites:
            self._hook_cell(site)
        self.hook_weights()
        listener.steps.watched = {None: Watched(None, plan.weights, plan.buffers, False)}
        for optimizer in optimizers:
            others = {key for other in optimizers if other is not optimizer for key in other.places}
            weights = [w for w in plan.weights if id(w.parameter) in optimizer.places or id(w.parameter) not in others]
            self._wrap(optimizer, Watched(optimizer, weights, plan.buffers, plan.with_state))
        if plan.sites:
            self._handles.append(Instances((nn.TrainOneStepCell, nn.DistributedGradReducer), self._found))

    def hook_weights(self) -> None:
        """Only a parameter that needs a gradient can be hooked, so the frozen ones are looked at again later."""
        waiting, self._unhooked = self._unhooked, []
        for place, weight in waiting:
            if weight.parameter.requires_grad:
                port = self._port(partial(self._hear_weight, weight), "gradients")
                eager = weakly(self._on_weight, place)
                self._handles.append(hook_gradient(weight.parameter, eager, self._compiled.for_gradient(port)))
            else:
                self._unhooked.append((place, weight))

    def remove(self) -> None:
        """Compiled graphs keep their reports, which nobody hears."""
        Runtime.gradient_ports.difference_update(self._ports[:1])
        for port in self._ports:
            port.listener, port.redirect = lambda _groups, _token: None, None
        self._ports.clear()
        remove_all(self._handles)

    def _shield(self, callback: Hook, part: str) -> Hook:
        return shield(callback, partial(self._listener.recorder.fail, part), self._listener.on_host)

    def _port(self, callback: Callable[[Groups, int], None], part: str) -> int:
        self._ports.append(Port(self._shield(callback, part)))
        return self._ports[-1].number

    def _port_of_calls(self, site: Site) -> int:
        """A graph runs behind Python, whose flags may have changed by then. So each mode has a port of its own."""
        model = self._model_of_stage.get(site.vpp_stage, site.module)

        @cache
        def port_for(modes: Modes) -> int:
            return self._port(partial(self._listener.hear_call, site, modes), "module calls")

        number = port_for(Modes(model=False, cell=False))
        self._ports[-1].redirect = lambda: port_for(Modes(model.training, site.module.training))
        return number

    def _hook_cell(self, site: Site) -> None:
        listener, plan, compiled = self._listener, self.plan, unchanged
        if site in plan.reported:
            port = self._port_of_calls(site)
            scale = () if site.name else listener.scaling.parameters
            compiled = self._compiled.for_cell(port, plan.with_gradients or not site.name, scale)
            if id(site.module) in self._listed and ListedCell.is_possible(site.module):
                self._handles.append(ListedCell(site.module, compiled))
                compiled = unchanged
            elif id(site.module) in self._listed:
                self.unreported.append(site.name)

        on_enter, on_leave = (self._shield(hook, "module calls") for hook in (listener.enter, listener.leave))

        # A shallow copy shares the hooks.
        def enter(cell: nn.Cell, args: Any, kwargs: Any) -> None:
            if cell is site.module and listener.follows(site):
                on_enter(site, args, kwargs)

        def leave(cell: nn.Cell, output: Any) -> None:
            if cell is site.module and listener.follows(site):
                on_leave(site, output)

        self._handles.append(CellHooks(site.module, enter, leave, compiled))

    def _on_weight(self, place: int, gradient: Any) -> None:
        if self._listener.recorder.active:
            self._arrivals.add(self.plan.hooked_weights[place], gradient)

    def _hear_weight(self, weight: Weight, groups: Groups, _token: int) -> None:
        for gradient in groups[0]:
            self._listener.arrive(weight, gradient)

    def _wrap(self, optimizer: Optimizer, watched: Watched) -> None:
        listener, steps = self._listener, self._listener.steps
        steps.watched[optimizer] = watched
        replay = self._shield(listener.replay_reports, "module calls")

        def eager(call: Callable[[], Any], args: Any, kwargs: Any) -> Any:
            replay()
            return steps.call(optimizer, listener.on_host, call, next(iter((*args, *kwargs.values())), None))

        def hear_before(groups: Groups, _token: int) -> None:
            replay()
            steps.hear_before(optimizer, watched, groups)

        before = self._port(hear_before, "optimizer steps")
        after = self._port(lambda groups, _: steps.hear_after(optimizer, watched, groups), "optimizer steps")
        compiled = self._compiled.for_optimizer((before, after), optimizer, watched, self.plan.with_updates)
        self._handles.append(WrappedConstruct(optimizer.cell, eager, compiled))

    def _found(self, cell: nn.Cell) -> None:
        hook = self._hook_trainer if isinstance(cell, nn.TrainOneStepCell) else self._hook_reducer
        shield(hook, partial(self._listener.recorder.fail, "the cells that train the model"), False)(cell)

    def _hook_trainer(self, trainer: nn.TrainOneStepCell) -> None:
        listener, network = self._listener, trainer._cells.get("network")
        models = set(map(id, self._model_of_stage.values()))
        if network is None or not any(id(cell) in models for _, cell in network.cells_and_names()):
            return
        if self._optimizers and id(trainer._cells.get("optimizer")) not in self._optimizers:
            return
        listener.scaling.trainer = trainer
        if trainer.compile_cache:
            tell_of_stale_graph(listener.recorder)

        def hear(groups: Groups, _token: int) -> None:
            for scale in groups[1]:
                listener.scaling.reported = float(scale.elements.item())
            listener.note_loss(groups[0])

        leave = self._shield(lambda _cell, output: listener.note_loss(tensors_in(output)[:1]), "the model's own loss")
        compiled = self._compiled.for_loss(self._port(hear, "the model's own loss"), trainer)
        self._handles.append(CellHooks(network, lambda *_: None, leave, compiled))

    def _hook_reducer(self, reducer: nn.DistributedGradReducer) -> None:
        listener, inputs = self._listener, list[Any]()

        def leave(_cell: nn.Cell, output: Any) -> None:
            listener.reduced(tensors_in(inputs.pop()), tensors_in(output))

        port = self._port(lambda groups, _: listener.reduced(groups[0], groups[1]), "gradients")
        compiled = self._compiled.for_cell(port, with_gradients=False)
        self._handles.append(
            CellHooks(reducer, lambda _, args, __: inputs.append(args), self._shield(leave, "gradients"), compiled)
        )
